"""Pods that serve the node or the cluster. A share of the node is not their size."""

from capacity_agent.core.model.pods import Pod

_NEVER_INJECTED_NAMESPACES = ("kube-system", "capacity-agent")


def is_injectable(pod: Pod) -> bool:
    """Return whether a label could give `pod` the sidecar. A static pod, which a Node owns, bypasses admission."""
    is_static = pod.workload is not None and pod.workload.kind == "Node"
    return not is_static and pod.namespace not in _NEVER_INJECTED_NAMESPACES


def is_system_pod(pod: Pod) -> bool:
    """Return whether `pod` has no sidecar, and either belongs to a DaemonSet or is never injected."""
    if pod.sidecar is not None:
        return False
    is_daemon = pod.workload is not None and pod.workload.kind == "DaemonSet"
    return is_daemon or not is_injectable(pod)
