"""Derives the slot count of workloads that have none yet."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice

from msgspec import Struct

from capacity_agent.core.model.workload_spec import WorkloadSpec
from capacity_agent.core.resources.amounts import RESOURCES
from capacity_agent.core.slots.node_pool import NodePool
from capacity_agent.core.slots.slot_group import SlotGroup


class Demand(Struct, frozen=True):
    """The number of slots that one group needs."""

    pod_count: int
    surge: int = 0  # The slots that must be free for a roll-out to begin.


class Derivation(Struct, frozen=True, order=True):
    """A slot count, and the figures that it was derived from."""

    slot_count: int
    pod_count: int
    surge: int
    node_count: int


def compute_slot_count(pod_count: int, node_limits: Sequence[int]) -> int:
    """Return the least count at which the nodes hold `pod_count` pods, or the largest useful count if none does.

    A node holds the count, or its entry in `node_limits` if that is less.
    """
    candidates = range(1, max(node_limits, default=1))
    return 1 + bisect_left(candidates, pod_count, key=lambda count: sum(min(count, limit) for limit in node_limits))


def build_demand(group: SlotGroup, spec: WorkloadSpec, pod_count: int) -> Demand:
    """Return the demand of `group` for `pod_count` pods. An explicit workers-per-node reserves no surge."""
    surge = 0 if group.min_slot_count else spec.required_surge
    if spec.is_per_node:
        node_count = len(group.pod_counts)
        return Demand(node_count, surge * node_count)
    return Demand(pod_count, surge)


def count_placeable_pods(group: SlotGroup, spec: WorkloadSpec) -> int:
    """Return how many replicas belong on the present nodes, including those that are not created or placed yet.

    A gated or unschedulable pod is left out. Unless the workload is ordered, its unplaced replicas are then expected to
    be blocked too, and only the placed ones count.
    """
    blocked_count = sum(pod.is_blocked for pod in group.pods)
    if spec.ordered or not blocked_count:
        return max(1, spec.replicas - blocked_count)
    placed_count = sum(bool(pod.node) for pod in group.pods)
    return max(1, min(spec.replicas, placed_count))


def is_fully_placed(group: SlotGroup, spec: WorkloadSpec) -> bool:
    """Return whether every pod that the controller creates at once is on a node, or is unschedulable."""
    if spec.ordered or spec.is_per_node:
        return True
    decided_count = sum(not pod.terminating and (bool(pod.node) or pod.is_blocked) for pod in group.pods)
    return decided_count - group.gated_pod_count >= spec.replicas


def derive_slot_count(demands: Mapping[SlotGroup, Demand], node_pool: NodePool, *, all_nodes: bool) -> Derivation:
    """Return the least count that serves the groups, which share nodes, both together and each alone.

    With `all_nodes`, the pods are divided among all usable nodes. Otherwise the nodes that the scheduler chose are
    used, and empty ones only for pods that are not placed yet, because it knows constraints that a pod does not show.
    """
    derivations = [_derive_jointly(demands, node_pool, all_nodes=all_nodes)]
    if len(demands) > 1:
        derivations += [
            _derive_jointly({group: demand}, node_pool, all_nodes=all_nodes)
            for group, demand in demands.items()
            if demand.pod_count + demand.surge > derivations[0].slot_count
        ]
    return max(derivations)


def _derive_jointly(demands: Mapping[SlotGroup, Demand], node_pool: NodePool, *, all_nodes: bool) -> Derivation:
    pod_count = sum(demand.pod_count for demand in demands.values())
    surge = max(demand.surge for demand in demands.values())
    usable_nodes = _UsableNodes(demands, node_pool)
    node_limits = usable_nodes.get_occupied_limits()
    unplaced_count = max(0, pod_count - sum(usable_nodes.pod_counts[name] for name in node_limits))
    node_limits |= usable_nodes.get_empty_limits(None if all_nodes else unplaced_count + surge)
    # With every node cordoned, the pods still have to share the nodes that they are on.
    node_limits = node_limits or dict(usable_nodes.pod_counts)
    namespace = next(iter(demands)).newest.pod.namespace
    for node_name in node_limits:
        prospective_count = node_pool.count_prospective_workers(namespace, node_name)
        node_limits[node_name] += prospective_count
        pod_count += prospective_count
    slot_count = compute_slot_count(pod_count + surge, list(node_limits.values()))
    return Derivation(slot_count=slot_count, pod_count=pod_count, surge=surge, node_count=len(node_limits))


class _UsableNodes:
    """The nodes on which some groups' pods fit and get at least their minimum share, with the limit for each."""

    def __init__(self, demands: Mapping[SlotGroup, Demand], node_pool: NodePool) -> None:
        self._groups = list(demands)
        self._node_pool = node_pool
        self.pod_counts: Counter[str] = Counter()
        for group in demands:
            self.pod_counts.update(group.pod_counts)
        pod_count = sum(demand.pod_count for demand in demands.values())
        self._even_count = max(1, -(-pod_count // max(1, len(self.pod_counts))))
        self._min_shares = {group: node_pool.compute_min_share(group, self._even_count) for group in demands}

    def get_occupied_limits(self) -> dict[str, int]:
        limits: dict[str, int] = {}
        for group in self._groups:
            for node_name in self._node_pool.list_allowed_nodes(group).intersection(group.pod_counts):
                if limit := self._get_limit(group, node_name):
                    limits[node_name] = max(limit, limits.get(node_name, 0))
        return limits

    def get_empty_limits(self, max_node_count: int | None) -> dict[str, int]:
        groups_by_nodes = {self._node_pool.list_allowed_nodes(group): group for group in self._groups}
        limits = (
            (node_name, limit)
            for allowed_nodes, group in groups_by_nodes.items()
            for node_name in sorted(allowed_nodes - self.pod_counts.keys())
            if (limit := self._get_limit(group, node_name))
        )
        return dict(islice(limits, max_node_count))

    def _get_limit(self, group: SlotGroup, node_name: str) -> int:
        capacity = self._node_pool.get_capacity(node_name)
        min_share = self._min_shares[group]
        if any(capacity[resource] // self._even_count < min_share[resource] for resource in RESOURCES):
            return 0
        return self._node_pool.count_fitting_pods(group, node_name)
