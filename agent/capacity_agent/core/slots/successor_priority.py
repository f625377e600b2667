"""During a rebalance, reserves the capacity that an eviction frees for the evicted pod's own workload.

Otherwise another workload's new pod could take it. The first workload would then stay at its lowest allowed
availability, and the rebalance could evict no further pod.
"""

from collections import defaultdict

from msgspec.structs import replace

from capacity_agent.core.model.node_view import SlotCount
from capacity_agent.core.slots.namespace_slots import NamespaceSlots
from capacity_agent.core.slots.slot_group import GroupKey, SlotGroup

_DEFERRED_REASON = (
    "`capacity-agent rebalance` is replacing another workload's pods on this node, and their replacements start "
    "first; if it was interrupted, run it again"
)


class SuccessorPriority:
    """Decides which waiting pods are deferred. The counts of `slots` must be resolved."""

    def __init__(self, slots: NamespaceSlots) -> None:
        self._degraded_keys: set[GroupKey] = set()  # The groups with fewer shares than when the rebalance began.
        self._oversized_keys: dict[str, set[GroupKey]] = defaultdict(set)  # By node, the groups yet to be evicted.
        state = slots.records.rebalance
        if state is None:
            return
        for group in slots.groups.values():
            workload_state = state.workloads.get(group.workload.kind_and_name) if group.workload else None
            if workload_state is None:
                continue
            holders = [slot_pod for slot_pod in group.slot_pods if slot_pod.holds_slot]
            if sum(not holder.pod.terminating for holder in holders) < workload_state.running_count:
                self._degraded_keys.add(group.key)
            for holder in holders:
                if 0 < holder.held_slot_count < group.slot_count:
                    self._oversized_keys[holder.pod.node].add(group.key)

    def apply_to(self, slot_count: SlotCount, group: SlotGroup, node_name: str) -> SlotCount:
        """Return `slot_count`, as pending if a pod of `group` must wait for other workloads' evictions on the node."""
        if not slot_count.slots or not self._is_deferred(group, node_name):
            return slot_count
        return replace(slot_count, pending=_DEFERRED_REASON)

    def _is_deferred(self, group: SlotGroup, node_name: str) -> bool:
        if group.key in self._degraded_keys or group.settings.overcommits:
            return False
        return any(key != group.key for key in self._oversized_keys.get(node_name, ()))
