"""Predicts which waiting pods get a slot once the terminating pods are deleted."""

from collections.abc import Mapping

from msgspec.structs import replace

from capacity_agent.audit.evaluator import SnapshotEvaluator
from capacity_agent.core.allocation.slot_allocation import is_node_full
from capacity_agent.core.model.decision import ObservedResources, Policy, Reason
from capacity_agent.core.model.node_view_builder import build_worker
from capacity_agent.core.model.pods import Pod
from capacity_agent.core.model.snapshot import Snapshot
from capacity_agent.core.slots.slot_group import SlotGroup

_BLOCKING_REASONS = (Reason.NO_SLOT, Reason.COUNTING)


class Projection:
    """The cluster without its terminating pods. `held_counts` has the slot count of running pods, by UID."""

    def __init__(self, snapshot: Snapshot, namespace: str, held_counts: Mapping[str, int]) -> None:
        pods = {uid: _apply_count(pod, held_counts.get(uid, 0)) for uid, pod in snapshot.pods.items()}
        remaining_pods = {uid: pod for uid, pod in pods.items() if not pod.terminating}
        self._evaluator = SnapshotEvaluator(replace(snapshot, pods=remaining_pods), Policy(), "")
        self.slots = self._evaluator.get_namespace_slots(namespace)

    def list_stuck_pods(self, group: SlotGroup) -> list[Pod]:
        """Return the pods of `group` that are bound to a node, and start there only after a further eviction."""
        evaluations = self._evaluator.evaluate_pods(slot_pod.pod for slot_pod in group.waiting_pods)
        uids = {entry.identity.uid for entry in evaluations if entry.decision.reason in _BLOCKING_REASONS}
        return [slot_pod.pod for slot_pod in group.waiting_pods if slot_pod.pod.uid in uids]

    def count_usable_slots(self, group: SlotGroup) -> int:
        """Return the number of nodes on which the scheduler admits a new pod of `group`, and that pod would start."""
        groups = self.slots.groups.values()
        pods_by_node = {slot_pod.pod.node: slot_pod.pod for other in groups for slot_pod in other.slot_pods}
        node_names = self.slots.count_free_slots(group)
        return sum(name not in pods_by_node or self._has_free_slot(group, pods_by_node[name]) for name in node_names)

    def _has_free_slot(self, group: SlotGroup, neighbour: Pod) -> bool:
        view = self._evaluator.evaluate_pod(neighbour, ObservedResources()).view
        slot_count = self._evaluator.get_slot_count(group, neighbour.node)
        worker = replace(build_worker(group.newest.pod, "", slot_count), key="new")
        if slot_count.pending:
            return False
        return not is_node_full(view, worker, policy=group.newest.policy, slot_count=slot_count)


def _apply_count(pod: Pod, slot_count: int) -> Pod:
    """Return `pod` with `slot_count` as its cap, from which the evaluator estimates a share that is not visible."""
    if slot_count in (0, pod.slot_settings.cap):
        return pod
    return replace(pod, slot_settings=replace(pod.slot_settings, cap=slot_count))
