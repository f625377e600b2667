"""The objects that the preflight of a live `audit` needs besides a snapshot."""

from msgspec import Struct, field

from capacity_agent.kube.objects.injection import DEFAULT_SIDECAR_REQUESTS
from capacity_agent.kube.objects.namespace_policies import NamespacePolicies, Quantities


class PreflightInputs(Struct):
    """What was read. A field that could not be read keeps its default, and has an entry in `skipped`."""

    minor_version: int | None = None  # 36 for Kubernetes 1.36
    supports_injection: bool | None = None
    supports_resize: bool | None = None
    sidecar_requests: Quantities = field(default_factory=DEFAULT_SIDECAR_REQUESTS.copy)
    namespaces: dict[str, NamespacePolicies] = {}
    manifests: dict[str, bytes] = {}  # the JSON of sample pods, by UID
    skipped: list[str] = []
