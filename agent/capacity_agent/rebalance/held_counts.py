"""Infers the slot count of each pod from its pod object, since only the registry stores it."""

from collections import Counter

from msgspec.structs import replace

from capacity_agent.audit.evaluator import SnapshotEvaluator
from capacity_agent.core.allocation.slot_allocation import compute_slot
from capacity_agent.core.model.node_view import NodeView, SlotCount
from capacity_agent.core.model.node_view_builder import build_worker
from capacity_agent.core.model.pods import Pod
from capacity_agent.core.model.rebalance_state import RebalanceState, get_uid_prefix
from capacity_agent.core.resources.amounts import ResourcePair, map_resources
from capacity_agent.core.slots.namespace_slots import NamespaceSlots
from capacity_agent.core.slots.slot_group import SlotGroup, SlotPod

# Other pods' requests change a slot's size, so a visible share overrides the record only beyond this fraction.
_SHARE_TOLERANCE = 0.1


def get_injected_cap(pod: Pod) -> int:
    """Return the record that `pod` was created under, or 0. A cap in the workload's own template is not a record."""
    return pod.slot_settings.cap if pod.slot_settings.accepts_cap else 0


class SlotSizes:
    """Computes and caches the size of a slot on a node, for any count."""

    def __init__(self, evaluator: SnapshotEvaluator) -> None:
        self._evaluator = evaluator
        self._views: dict[str, NodeView] = {}
        self._sizes: dict[tuple[object, ...], ResourcePair[int]] = {}

    def compute_size(self, slot_pod: SlotPod, node_name: str, slot_count: int) -> ResourcePair[int]:
        """Return the share that a pod like `slot_pod` gets on the node, if that has `slot_count` slots."""
        pod = slot_pod.pod
        key = (pod.workload or pod.uid, pod.revision, node_name, slot_count)
        if key in self._sizes:
            return self._sizes[key]
        if node_name not in self._views:
            self._views[node_name] = self._evaluator.build_node_view(node_name)
        view = self._views[node_name]
        count = SlotCount(slots=slot_count)
        worker = replace(build_worker(pod, "", count), terminating=False)
        self._sizes[key] = map_resources(
            lambda resource: compute_slot(view, resource, worker, policy=slot_pod.policy, slot_count=count).size
        )
        return self._sizes[key]


class HeldCounts:
    """The counts that the pods of one namespace have, before its records are changed."""

    def __init__(self, slots: NamespaceSlots, sizes: SlotSizes) -> None:
        self._sizes = sizes
        self._stored_counts = (slots.records.rebalance or RebalanceState()).index_pod_counts()
        self._edited_keys = slots.records.edited_keys
        slot_pods = (slot_pod for group in slots.groups.values() for slot_pod in group.slot_pods)
        self._holder_counts = Counter(slot_pod.pod.node for slot_pod in slot_pods if slot_pod.holds_slot)

    def infer_count(self, group: SlotGroup, slot_pod: SlotPod, new_count: int) -> int:
        """Return the count of the pod's share, or for a pod without one, the count that it was created under.

        The sources are, in order: an interrupted run's state, a visible share that equals a slot of `new_count`, the
        cap, any other visible share, and the workload's present count.
        """
        pod = slot_pod.pod
        if stored_count := self._stored_counts.get(get_uid_prefix(pod.uid)):
            return stored_count
        cap = get_injected_cap(pod)
        if cap == new_count:
            return cap
        estimates = self._estimate_counts(slot_pod, new_count)
        if estimates == {new_count}:
            return new_count
        if cap:
            return cap
        assumed_count = self._get_assumed_count(group, slot_pod) or new_count
        if estimates and all(abs(count - assumed_count) > assumed_count * _SHARE_TOLERANCE for count in estimates):
            return min(estimates)
        return assumed_count

    def _estimate_counts(self, slot_pod: SlotPod, new_count: int) -> set[int]:
        """Return the count that each share in the pod's limits or termination message corresponds to."""
        pod = slot_pod.pod
        shares = build_worker(pod, "").fixed_share
        if not any(shares):
            return set()
        sizes = self._sizes.compute_size(slot_pod, pod.node, new_count)
        return {max(1, round(new_count * size / share)) for size, share in zip(sizes, shares, strict=True) if share}

    def _get_assumed_count(self, group: SlotGroup, slot_pod: SlotPod) -> int:
        """Return the count of a pod without a cap: the group's, unless the pod is known to predate that.

        Then the result is a lower bound, which is the number of shares on its node.
        """
        pod = slot_pod.pod
        own_minimum = slot_pod.policy.workers_per_node
        lower_bound = max(1, own_minimum, self._holder_counts[pod.node])
        # Injection found no record for this pod, so the registry derived its count, and that was then overwritten.
        if pod.slot_settings.accepts_cap and pod.slot_settings.workload_key in self._edited_keys:
            return lower_bound + 1 if lower_bound == group.slot_count else lower_bound
        is_raised_by_template = own_minimum < group.min_slot_count == group.slot_count
        # Without a record, the group's count is derived again, and includes the pods that got no slot.
        is_derived_again = bool(group.derivation and group.waiting_pods)
        return lower_bound if is_raised_by_template or is_derived_again else group.slot_count
