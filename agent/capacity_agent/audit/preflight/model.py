"""The result of the preflight. The field names are the keys of `preflight` in `audit -o json`."""

from enum import StrEnum

from msgspec import Struct

from capacity_agent.core.model.decision import Delivery


class Check(StrEnum):
    """The kind of a finding."""

    NETWORK_POLICY = "network_policy"
    RESOURCE_QUOTA = "resource_quota"
    LIMIT_RANGE = "limit_range"
    INJECTION = "injection"
    RESIZE = "resize"
    AUTOSCALER = "autoscaler"
    MEMORY_USAGE = "memory_usage"
    SHARE = "share"


class Finding(Struct, frozen=True):
    """One thing that would go wrong, and its fix."""

    check: Check
    cause: str
    fix: str


class NodeShare(Struct, frozen=True, order=True):
    """The capacity of a worker on one node, in millicores and bytes."""

    node: str
    cpu: int
    memory: int


class WorkloadPrediction(Struct, frozen=True):
    """What enforcing gives one workload. `kind` and `name` are empty for pods without a controller."""

    namespace: str
    kind: str
    name: str
    enforced: bool  # All of its pods already have their share.
    delivery: Delivery
    slot_count: int | None  # None: it takes no slot, or has no count.
    slot_count_origin: str  # what the count would be derived from, or "" if it is already decided
    shares: list[NodeShare]
    share_beside_registry: NodeShare | None  # the smallest share, if the uninstalled registry goes to its node
    findings: list[Finding]


class PreflightReport(Struct, frozen=True):
    """The predictions, the requests that they assume, and one message for each input that could not be read."""

    workloads: list[WorkloadPrediction] = []
    assumptions: list[str] = []
    skipped: list[str] = []
