"""What the registry knows about one namespace between two evaluations of its slots."""

from collections.abc import Container

from msgspec.structs import replace

from capacity_agent.core.model.node_view import SlotCount
from capacity_agent.core.model.pods import Pod, Workload
from capacity_agent.core.model.slot_settings import NO_SLOT_RECORDS
from capacity_agent.core.model.workload_spec import WorkloadSpec
from capacity_agent.core.slots.namespace_slots import NamespaceSlots
from capacity_agent.core.slots.slot_group import GroupKey, SlotGroup

# Workloads that are applied together get one count, if the first pod of each exists within this time.
SETTLE_SECONDS = 1.0
# When the scheduler places no further pod for this long, the remaining replicas are expected on the usable nodes.
# The count is permanent, so this must outlast a busy controller manager or its leader election.
PLACEMENT_TIMEOUT_SECONDS = 45.0
# Gates are removed pod by pod. The remaining gated pods are left out once no pod has been placed for this long.
UNGATING_TIMEOUT_SECONDS = 5.0
_SPEC_MAX_AGE_SECONDS = 5.0
# The maximum age grows beyond 100 workloads. Otherwise the number of reads would grow with the square of theirs.
_MAX_REREADS_PER_SECOND = 20


class NamespaceState:
    """A namespace's pods and records, the workload specs that were read, and the last evaluation."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.pods: dict[str, Pod] = {}
        self.records = NO_SLOT_RECORDS
        self.slots: NamespaceSlots | None = None  # None: no pod takes a slot.
        self.workloads_to_read: set[Workload] = set()
        self.needs_polling = False  # The next evaluation may differ although no object changes.
        self._slot_counts: dict[GroupKey, int] = {}
        self._derivations: dict[tuple[GroupKey, int], str] = {}
        self._specs: dict[Workload, WorkloadSpec | None] = {}
        self._has_all_specs = False
        self._read_times: dict[Workload, float] = {}
        self._denial_remedies: dict[Workload, str] = {}
        # An overcommitting pod's count follows the replicas, so it needs a read that began after it was created.
        self._unserved_pod_uids: dict[Workload, set[str]] = {}
        self._first_placement_times: dict[GroupKey, float] = {}  # of the groups without a count
        self._placed_pod_count = 0
        self._last_placement_time = 0.0

    def put_pod(self, pod: Pod) -> None:
        """Add or update `pod`."""
        if pod.uid not in self.pods and pod.workload and pod.slot_settings.overcommits:
            self._unserved_pod_uids.setdefault(pod.workload, set()).add(pod.uid)
        self.pods[pod.uid] = pod

    def remove_pod(self, pod: Pod) -> None:
        """Remove `pod`."""
        del self.pods[pod.uid]
        if pod.workload:
            self._mark_served(pod.workload, {pod.uid})

    def list_unserved_pods(self, workload: Workload) -> set[str]:
        """Return the UIDs to pass to `record_spec` for a read of `workload` that begins now."""
        return set(self._unserved_pod_uids.get(workload, ()))

    def record_spec(
        self, workload: Workload, spec: WorkloadSpec | None, *, served_uids: set[str], now: float, denial_remedy: str
    ) -> None:
        """Store the result of a read. `spec` is None if the workload is deleted or the read was denied."""
        self._specs[workload] = spec
        self._read_times[workload] = now
        self._denial_remedies[workload] = denial_remedy
        self._mark_served(workload, served_uids)
        self.workloads_to_read.discard(workload)

    def _mark_served(self, workload: Workload, uids: set[str]) -> None:
        unserved_uids = self._unserved_pod_uids.get(workload, set())
        unserved_uids -= uids
        if not unserved_uids:
            self._unserved_pod_uids.pop(workload, None)

    def evaluate(self, slots: NamespaceSlots, *, now: float, connected_uids: Container[str], can_replace: bool) -> None:
        """Give each group of `slots` its count, and keep `slots` as the last evaluation.

        A count is derived as late as possible: once a sidecar waits for it, or the pods already run. `connected_uids`
        has the pods whose sidecar has a stream.
        """
        slots.resolve_counts(self._slot_counts)
        self._update_required_specs(slots.list_required_workloads(), now)
        uncounted_groups = [group for group in slots.groups.values() if not group.slot_count]
        self._update_timers(uncounted_groups, now)
        has_gated_pods = any(group.gated_pod_count for group in uncounted_groups)
        placement_timeout = UNGATING_TIMEOUT_SECONDS if has_gated_pods else PLACEMENT_TIMEOUT_SECONDS
        slots.derive_counts(
            self._specs,
            is_settled=lambda groups: self._is_settled(groups, connected_uids, now),
            await_placement=now < self._last_placement_time + placement_timeout,
            can_replace=can_replace,
        )
        self._slot_counts = {key: group.slot_count for key, group in slots.groups.items() if group.has_final_count}
        self._derivations = {(key, group.slot_count): self.get_derivation(group) for key, group in slots.groups.items()}
        self.slots = slots if slots.groups else None

    def get_derivation(self, group: SlotGroup) -> str:
        """Return what this registry derived the count of `group` from, or "" if it did not derive it."""
        return group.derivation or self._derivations.get((group.key, group.slot_count), "")

    def _update_required_specs(self, workloads: list[Workload], now: float) -> None:
        for workload in self._specs.keys() - set(workloads):
            del self._specs[workload]
            del self._read_times[workload]
            del self._denial_remedies[workload]
        max_age = max(_SPEC_MAX_AGE_SECONDS, len(workloads) / _MAX_REREADS_PER_SECOND)
        self.workloads_to_read = {
            workload
            for workload in workloads
            if workload not in self._specs
            or workload in self._unserved_pod_uids
            or now > self._read_times[workload] + max_age
        }
        self._has_all_specs = len(self._specs) == len(workloads)
        self.needs_polling = bool(workloads)

    def _is_settled(self, groups: list[SlotGroup], connected_uids: Container[str], now: float) -> bool:
        """Return whether `groups`, which share nodes, need their count and have had SETTLE_SECONDS to appear."""
        waiting_uids = [slot_pod.pod.uid for group in groups for slot_pod in group.waiting_pods]
        if waiting_uids and not any(uid in connected_uids for uid in waiting_uids):
            return False
        return now >= min(self._first_placement_times.get(group.key, now) for group in groups) + SETTLE_SECONDS

    def _update_timers(self, uncounted_groups: list[SlotGroup], now: float) -> None:
        self._first_placement_times = {
            group.key: self._first_placement_times.get(group.key, now) for group in uncounted_groups if group.pod_counts
        }
        placed_pod_count = sum(group.pod_counts.total() for group in uncounted_groups)
        if placed_pod_count > self._placed_pod_count:
            self._last_placement_time = now
        self._placed_pod_count = placed_pod_count

    def get_slot_count(self, slots: NamespaceSlots, group: SlotGroup, pod: Pod) -> SlotCount:
        """Return the count to send to `pod`, which is in `group` and on a node."""
        slot_count = slots.get_slot_count(group, pod.node)
        workload = group.workload
        if workload is None or not group.has_spec:
            return slot_count
        has_specs = self._has_all_specs and workload in self._specs
        is_served = has_specs and pod.uid not in self._unserved_pod_uids.get(workload, ())
        if group.settings.overcommits and not pod.started and not is_served:
            return SlotCount(pending=f"the capacity registry is reading {workload}")
        if not slot_count.slots:
            return replace(slot_count, remedy=self._denial_remedies.get(workload, ""))
        return slot_count
