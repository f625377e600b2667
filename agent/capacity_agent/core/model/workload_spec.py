"""The fields of a workload's spec that determine its slot count."""

from collections.abc import Sequence

from msgspec import Struct

from capacity_agent.core.model.pods import Pod, Workload

BUILT_IN_KINDS = ("Deployment", "ReplicaSet", "StatefulSet", "DaemonSet", "Job")
# Kinds whose replicas can be read. An Argo Rollout's are read from its ReplicaSet.
COUNTED_KINDS = (*BUILT_IN_KINDS, "Rollout")
# Kinds that recreate a deleted pod, possibly on another node, and count no failure.
REPLACEABLE_KINDS = ("Deployment", "Rollout", "ReplicaSet", "StatefulSet")


class WorkloadSpec(Struct, frozen=True, gc=False):
    """A workload's desired replica count and update strategy."""

    replicas: int  # For a DaemonSet, the count on each node.
    required_surge: int = 0  # The free slots without which a roll-out cannot begin.
    max_unavailable: int = 0  # The pods that a roll-out may take out of service at once.
    ordered: bool = False  # The controller creates a pod only when the previous pod is ready.
    is_per_node: bool = False  # It is a DaemonSet.


def build_rolling_update_spec(replicas: int, max_surge: int | str, max_unavailable: int | str) -> WorkloadSpec:
    """Return the spec of a rolling update. As the controllers do, it rounds the surge up and the unavailable down."""
    surge = -(-_to_hundredths(max_surge, replicas) // 100)
    unavailable = _to_hundredths(max_unavailable, replicas) // 100
    # With one free slot, a roll-out replaces one pod at a time.
    return WorkloadSpec(replicas, required_surge=0 if unavailable else min(surge, 1), max_unavailable=unavailable)


def build_unknown_strategy_spec(replicas: int) -> WorkloadSpec:
    """Return the spec of a ReplicaSet's controller whose strategy is unknown. A canary needs all of its surge."""
    return WorkloadSpec(replicas, required_surge=-(-replicas // 4))


def infer_workload_spec(workload: Workload, pods: Sequence[Pod]) -> WorkloadSpec:
    """Return the spec of a workload that was not read, from its `pods` and Kubernetes' default strategy."""
    replicas = sum(not pod.terminating for pod in pods)
    match workload.kind:
        case "DaemonSet":
            return WorkloadSpec(1, max_unavailable=1, is_per_node=True)
        case "Deployment":
            return build_rolling_update_spec(replicas, "25%", "25%")
        case "Rollout":
            return build_unknown_strategy_spec(replicas)
    return WorkloadSpec(replicas)


def _to_hundredths(amount: int | str, replicas: int) -> int:
    if isinstance(amount, str) and amount.endswith("%"):
        return int(amount.removesuffix("%")) * replicas
    return int(amount) * 100
