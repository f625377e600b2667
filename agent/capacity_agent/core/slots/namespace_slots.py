"""The slot counts of one namespace. The registry, `audit`, `explain` and `rebalance` all get them here."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache, cached_property

from capacity_agent.core.messages.slot_messages import format_derivation, format_full_remedy, format_slots_per_node
from capacity_agent.core.model.identity import MAX_WORKERS_PER_NODE
from capacity_agent.core.model.node_view import NO_SLOT_COUNT, SlotCount
from capacity_agent.core.model.pods import Pod, Workload
from capacity_agent.core.model.slot_settings import SlotRecords
from capacity_agent.core.model.workload_spec import WorkloadSpec
from capacity_agent.core.resources.amounts import ResourcePair
from capacity_agent.core.slots.node_pool import ClusterState, NodePool
from capacity_agent.core.slots.slot_count import (
    Demand,
    build_demand,
    count_placeable_pods,
    derive_slot_count,
    is_fully_placed,
)
from capacity_agent.core.slots.slot_group import GroupKey, SlotGroup, SlotPod, get_group_key

# A workload that is absent has not been read. None: it cannot be read.
WorkloadSpecs = Mapping[Workload, WorkloadSpec | None]


class NamespaceSlots:
    """One namespace at one point in time. Call `resolve_counts` first, and then `derive_counts`."""

    def __init__(self, cluster: ClusterState, pods: Iterable[SlotPod | Pod], records: SlotRecords) -> None:
        """`pods` has a SlotPod for each pod that takes a slot, and may have the namespace's other pods."""
        self.records = records
        self.groups: dict[GroupKey, SlotGroup] = {}
        self.active_pod_counts: Counter[str] = Counter()  # For each node, the pods that the scheduler's cap counts.
        self._holder_counts: Counter[str] = Counter()
        self._specs: WorkloadSpecs = {}
        self._min_shares: dict[tuple[GroupKey, int], ResourcePair[int]] = {}
        self._free_slot_flags: dict[tuple[GroupKey, int], bool] = {}  # By group and cap.
        other_pods = []
        for pod in pods:
            if isinstance(pod, SlotPod):
                self._add_slot_pod(pod)
            else:
                other_pods.append(pod)
        for pod in other_pods:
            if pod.workload and (group := self.groups.get(get_group_key(pod))):
                group.other_pods.append(pod)
        self.node_pool = NodePool(cluster, {pod.uid for group in self.groups.values() for pod in group.pods})

    def _add_slot_pod(self, slot_pod: SlotPod) -> None:
        pod = slot_pod.pod
        key = get_group_key(pod)
        if key not in self.groups:
            self.groups[key] = SlotGroup(key)
        self.groups[key].slot_pods.append(slot_pod)
        if pod.node and not pod.terminating:
            self.active_pod_counts[pod.node] += 1
            self._holder_counts[pod.node] += slot_pod.holds_slot

    def resolve_counts(self, previous_counts: Mapping[GroupKey, int]) -> None:
        """Give each group the count that is already decided for it, if there is one.

        In order, that is its record, its entry in `previous_counts`, the count of its running pods, the count of the
        workloads that it shares nodes with, and the record of its node group.
        """
        for group in self.groups.values():
            group.slot_count = (
                group.get_recorded_count(self.records)
                or previous_counts.get(group.key, 0)
                or group.get_held_count(self._holder_counts)
            )
        if new_groups := self._list_uncounted_groups():
            get_neighbour_counts = self._index_by_node(lambda group: group.slot_count)
            for group in new_groups:
                node_group_count = self.records.counts.get(group.settings.node_group_key, 0)
                neighbour_counts = get_neighbour_counts(self.node_pool.list_related_nodes(group))
                group.slot_count = min(neighbour_counts, default=node_group_count)
        self._apply_min_slot_counts()

    def list_required_workloads(self) -> list[Workload]:
        """Return the workloads whose spec `derive_counts` needs."""
        is_deriving = any(_has_placed_pod(group) for group in self._list_uncounted_groups())
        is_overcommitting = any(group.settings.overcommits and group.waiting_pods for group in self.groups.values())
        return [
            group.workload
            for group in self.groups.values()
            if group.workload and group.has_spec
            if (is_deriving and not group.slot_count) or (is_overcommitting and group.settings.overcommits)
        ]

    def derive_counts(
        self,
        specs: WorkloadSpecs,
        *,
        is_settled: Callable[[list[SlotGroup]], bool] = lambda groups: True,
        await_placement: bool = False,
        can_replace: bool = True,
    ) -> None:
        """Derive the counts that are still unknown, one for each set of groups that share nodes.

        A group gets a `pending_reason` instead while a spec is unread, until `is_settled` accepts its set, and,
        with `await_placement`, until the scheduler has placed the pods. Unless the registry `can_replace` pods, the
        count is large enough for all pods on the fullest node.
        """
        self._specs = specs
        for groups in self.split_by_nodes(self._list_uncounted_groups()):
            has_settled = is_settled(groups)
            reasons = (self._get_pending_reason(group, has_settled, await_placement) for group in groups)
            if pending_reason := next(filter(None, reasons), ""):
                for group in groups:
                    group.pending_reason = pending_reason
            else:
                self._derive_shared_count(groups, can_replace)
        self._apply_min_slot_counts()

    def split_by_nodes(self, groups: Iterable[SlotGroup]) -> list[list[SlotGroup]]:
        """Partition `groups` so that groups which share a node, directly or through others, are in one list."""
        groups_by_nodes: dict[frozenset[str], list[SlotGroup]] = defaultdict(list)
        for group in groups:
            groups_by_nodes[self.node_pool.list_related_nodes(group)].append(group)
        partitions: dict[frozenset[str], list[SlotGroup]] = {}
        for nodes, members in groups_by_nodes.items():
            overlapping = [other for other in partitions if not nodes.isdisjoint(other)]
            merged = [group for other in overlapping for group in partitions.pop(other)]
            partitions[nodes.union(*overlapping)] = merged + members
        return list(partitions.values())

    def _list_uncounted_groups(self) -> list[SlotGroup]:
        return [group for group in self.groups.values() if not group.slot_count]

    def _get_pending_reason(self, group: SlotGroup, is_settled: bool, await_placement: bool) -> str:
        if group.workload is None or not group.has_spec:
            return ""
        if group.workload not in self._specs or not is_settled:
            return f"the capacity registry is reading {group.workload}"
        spec = self._specs[group.workload]
        if spec and await_placement and not is_fully_placed(group, spec):
            return f"the pods of {group.workload} are not all on a node yet, and their placement decides the slot count"
        return ""

    def _derive_shared_count(self, groups: list[SlotGroup], can_replace: bool) -> None:
        if not any(map(_has_placed_pod, groups)):
            return
        slot_count = max(group.min_slot_count for group in groups)
        description = f"workers-per-node is {slot_count}"
        demands = {
            group: build_demand(group, spec, count_placeable_pods(group, spec))
            for group in groups
            if group.workload and (spec := self._specs.get(group.workload))
        }
        if demands:
            derivation = derive_slot_count(demands, self.node_pool, all_nodes=False)
            if derivation.slot_count > slot_count:
                slot_count = derivation.slot_count
                description = format_derivation(derivation.pod_count, derivation.surge, derivation.node_count)
        if slot_count and (occupied_count := self._count_immovable_pods(groups, can_replace)) > slot_count:
            slot_count = occupied_count
            description = f"one node has {occupied_count} pods that cannot be moved"
        for group in groups:
            group.slot_count = min(slot_count, MAX_WORKERS_PER_NODE)
            group.derivation = description if slot_count else ""
            group.is_provisional = slot_count > 0 and self.node_pool.is_below_minimum(group, group.slot_count)

    def _count_immovable_pods(self, groups: list[SlotGroup], can_replace: bool) -> int:
        """Return the most slots that one node needs for running pods, and for pods that cannot be placed again."""
        counts = [0]
        for group in groups:
            is_cappable = group.settings.accepts_cap or group.newest.pod.sidecar is None
            is_movable = can_replace and group.is_replaceable and is_cappable
            pod_counts = self._holder_counts if is_movable else self.active_pod_counts
            counts += [pod_counts[slot_pod.pod.node] for slot_pod in group.slot_pods]
        return max(counts)

    def _apply_min_slot_counts(self) -> None:
        """Raise each known count to the largest workers-per-node on its nodes, so that all keep one cap."""
        get_minimums = self._index_by_node(lambda group: 0 if group.is_observing else group.min_slot_count)
        has_minimums = any(group.min_slot_count for group in self.groups.values())
        for group in self.groups.values():
            if group.slot_count and has_minimums:
                minimums = get_minimums(self.node_pool.list_related_nodes(group))
                group.required_slot_count = max([group.min_slot_count, *minimums])
                group.slot_count = max(group.slot_count, group.required_slot_count)

    def _index_by_node(self, get_value: Callable[[SlotGroup], int]) -> Callable[[frozenset[str]], set[int]]:
        """Return a lookup from nodes to the non-zero values of the groups that are related to those nodes."""
        values_by_node: dict[str, set[int]] = defaultdict(set)
        groups = filter(get_value, self.groups.values())
        for nodes, value in {(self.node_pool.list_related_nodes(group), get_value(group)) for group in groups}:
            for node_name in nodes:
                values_by_node[node_name].add(value)
        return cache(lambda nodes: set().union(*(values_by_node.get(node_name, ()) for node_name in nodes)))

    @cached_property
    def _get_node_counts(self) -> Callable[[frozenset[str]], set[int]]:
        smallest_count = min(filter(None, (group.slot_count for group in self.groups.values())))
        return self._index_by_node(lambda group: group.slot_count if group.slot_count > smallest_count else 0)

    def get_slot_count(self, group: SlotGroup, node_name: str) -> SlotCount:
        """Return the count for a pod of `group` on the node.

        Where groups with different counts share the node, the largest applies, so that each cap is met.
        """
        if not group.slot_count:
            return SlotCount(pending=group.pending_reason) if group.pending_reason else NO_SLOT_COUNT
        slot_count = max([group.slot_count, *self._get_node_counts(frozenset([node_name]))])
        if group.settings.overcommits:
            slot_count = max(slot_count, self._overcommitted_counts[group.key])
        if (group.key, slot_count) not in self._min_shares:
            self._min_shares[group.key, slot_count] = self.node_pool.compute_min_share(group, slot_count)
        return SlotCount(
            slots=slot_count,
            description=format_slots_per_node(slot_count),
            remedy=format_full_remedy(group.newest.pod.namespace, group.workload),
            min_share=self._min_shares[group.key, slot_count],
            overcommit=group.settings.overcommits,
        )

    @cached_property
    def _overcommitted_counts(self) -> dict[GroupKey, int]:
        """For each group, the count at which the present replicas fit on the usable nodes."""
        counts: dict[GroupKey, int] = {}
        for groups in self.split_by_nodes(self.groups.values()):
            demands = {group: Demand(self._count_present_pods(group)) for group in groups}
            slot_count = derive_slot_count(demands, self.node_pool, all_nodes=True).slot_count
            counts |= {group.key: slot_count for group in groups}
        return counts

    def _count_present_pods(self, group: SlotGroup) -> int:
        """Return the group's replicas. During a rollout, the number of its pods is above or below that."""
        if not group.settings.overcommits:
            return group.pod_counts.total()
        return group.count_expected_pods(self._specs.get(group.workload) if group.workload else None)

    @cached_property
    def record_updates(self) -> dict[str, SlotGroup]:
        """Each record that is missing or below workers-per-node, with the group whose count it should get."""
        updates: dict[str, SlotGroup] = {}
        groups = [group for group in self.groups.values() if group.has_final_count]
        for group in sorted(groups, key=lambda group: group.slot_count):
            for key in group.record_keys:
                is_outdated = self.records.counts.get(key, 0) < max(1, group.required_slot_count)
                if is_outdated and key not in self.records.invalid_values:
                    updates.setdefault(key, group)
        return updates

    def lacks_slot(self, pod: Pod) -> bool:
        """Return whether `pod` is unschedulable because no node on which it fits has a free slot.

        The scheduler reports the cap and the pod's own spread constraints with one message, so the nodes decide then.
        """
        group = self.groups.get(get_group_key(pod)) if pod.may_lack_slot else None
        if group is None or pod.lacks_slot:
            return pod.lacks_slot
        cap = pod.slot_settings.cap
        if (group.key, cap) not in self._free_slot_flags:
            self._free_slot_flags[group.key, cap] = any(
                self.active_pod_counts[node_name] < min(cap, self.node_pool.count_fitting_pods(group, node_name))
                for node_name in self.node_pool.list_allowed_nodes(group)
            )
        return not self._free_slot_flags[group.key, cap]

    def count_free_slots(self, group: SlotGroup) -> dict[str, int]:
        """Return the nodes on which the scheduler's cap admits more pods of `group`, and how many on each."""
        free_counts = {
            node_name: group.slot_count - self.active_pod_counts[node_name]
            for node_name in self.node_pool.list_allowed_nodes(group)
        }
        return {node_name: free_count for node_name, free_count in free_counts.items() if free_count > 0}


def _has_placed_pod(group: SlotGroup) -> bool:
    return any(slot_pod.pod.node for slot_pod in group.slot_pods)
