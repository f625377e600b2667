"""Selects the worker's container in a pod that names none. Injection applies the same rules to the same tables."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from capacity_agent.core.model.pod_resources import Container
from capacity_agent.core.resources.amounts import RESOURCES


class Framework(NamedTuple):
    """A framework whose pods have `label`, and run the worker in the first container of `container_names`."""

    label: str
    container_names: tuple[str, ...]  # Empty: any name.


# Each key is also the selection reason.
FRAMEWORKS = {
    "substrate": Framework("ate.dev/worker-pool", ("ateom", "worker")),
    "airflow": Framework("airflow_version", ("base",)),
    "ray": Framework("ray.io/node-type", ()),
    "spark": Framework("spark-role", ("spark-kubernetes-driver", "spark-kubernetes-executor", "executor")),
}
ISTIO_PROXY_NAME = "istio-proxy"
# Containers that a mesh or a framework adds beside the worker.
HELPER_NAMES = (
    ISTIO_PROXY_NAME,
    "linkerd-proxy",
    "linkerd-debug",
    "airflow-xcom-sidecar",
    "queue-proxy",  # Knative
    "wait",  # Argo Workflows
    "sidecar-tekton-log-results",
    "helper",  # GitLab's runner
)
# A container is a helper if the first container is at least this many times as large as each of its requests.
HELPER_SIZE_RATIO = 10


def find_framework(labels: Mapping[str, str]) -> str:
    """Return the key of the first of FRAMEWORKS whose label is in `labels`, or an empty string."""
    for name, framework in FRAMEWORKS.items():
        if framework.label in labels:
            return name
    return ""


def is_istio_default(candidates: Sequence[Container], name: str) -> bool:
    """Return whether `name` is the default container that Istio sets on any pod: its first, other than the proxy."""
    other_names = [container.name for container in candidates if container.name != ISTIO_PROXY_NAME]
    return len(other_names) < len(candidates) and other_names[:1] == [name]


def select_by_convention(candidates: Sequence[Container], framework: str) -> tuple[Container, str]:
    """Return the worker's container and the selection reason. In `candidates`, native sidecars come last."""
    if len(candidates) == 1:
        return candidates[0], "only"
    non_helpers = [container for container in candidates if container.name not in HELPER_NAMES]
    app_containers = [container for container in non_helpers if not container.is_native_sidecar] or candidates
    if framework:
        names = FRAMEWORKS[framework].container_names
        for container in app_containers:
            if container.name in names or not names:
                return container, framework
    first = app_containers[0]
    unlimited_containers = _filter_unlimited(app_containers, first) or _filter_unlimited(non_helpers, first)
    if len(unlimited_containers) == 1:
        return unlimited_containers[0], "unlimited"
    return first, "first"


def _filter_unlimited(containers: Sequence[Container], first: Container) -> list[Container]:
    return [container for container in containers if container.lacks_limits and not _is_far_smaller(container, first)]


def _is_far_smaller(container: Container, first: Container) -> bool:
    """Return whether `container` has requests, each below that of `first` and a small fraction of its size."""
    for resource in RESOURCES:
        request = container.spec_request[resource]
        first_limit = first.spec_limit[resource] or 0
        first_request = first.spec_request[resource] or first_limit
        if request and (request >= first_request or request * HELPER_SIZE_RATIO > max(first_request, first_limit)):
            return False
    return any(container.spec_request)
