"""Selects the pods to delete: those that cannot get a slot, but whose replacement would fare better."""

from collections.abc import Callable, Iterator
from itertools import islice

from msgspec import Struct, field

from capacity_agent.core.allocation.slot_allocation import is_node_full
from capacity_agent.core.backoff import compute_backoff_delay
from capacity_agent.core.model.decision import Reason
from capacity_agent.core.model.node_view_builder import build_worker
from capacity_agent.core.model.pods import Pod, Workload
from capacity_agent.core.resources.amounts import fits_within
from capacity_agent.core.slots.namespace_slots import NamespaceSlots
from capacity_agent.core.slots.slot_group import SlotGroup, SlotPod
from capacity_agent.registry.state.cluster_cache import ClusterCache

# Long enough for a roll-out's next deletions to show, and for nodes that join together to be seen together.
STUCK_SECONDS = 1.5
REPLACEMENT_BATCH_SIZE = 200
_INITIAL_BACKOFF_SECONDS = 2.0
_MAX_BACKOFF_SECONDS = 300.0
# The backoff outlives the workload's stuck pods by this long, so that their replacements do not reset it.
_BACKOFF_RETENTION_SECONDS = 60.0


class Replacement(Struct, frozen=True):
    """A pod to delete, and why its replacement is expected to fare better."""

    pod: Pod
    cause: str


class _History(Struct):
    stuck_times: dict[str, float] = field(default_factory=dict)
    last_stuck_time: float = 0.0
    attempt_count: int = 0
    next_attempt_time: float = 0.0
    tried_node_names: set[str] = field(default_factory=set)
    known_uids: set[str] = field(default_factory=set)  # The workload's pods at the last attempt.

    def reset_backoff_after_success(self, group: SlotGroup) -> None:
        """End the backoff if a pod of `group` that was created after the last attempt has taken a slot."""
        if any(slot_pod.holds_slot and slot_pod.pod.uid not in self.known_uids for slot_pod in group.slot_pods):
            self.attempt_count = 0
            self.next_attempt_time = 0.0
            self.tried_node_names = set()


class ReplacementPlanner:
    """Tracks how long pods have been stuck, and backs off for each workload."""

    def __init__(self, cluster_cache: ClusterCache, clock: Callable[[], float]) -> None:
        self._cluster_cache = cluster_cache
        self._clock = clock
        self._histories: dict[Workload, _History] = {}

    def refresh_workloads(self) -> list[Workload]:
        """Update which pods are stuck, and return the workloads that have one."""
        now = self._clock()
        workloads = []
        for state in self._cluster_cache.slots.active_namespaces.values():
            for group in state.slots.groups.values() if state.slots else ():
                if group.workload and group.is_replaceable and self._refresh_group(group.workload, group, now):
                    workloads.append(group.workload)
        for workload, history in list(self._histories.items()):
            if history.last_stuck_time < now:
                history.stuck_times = {}
            if now > history.last_stuck_time + _BACKOFF_RETENTION_SECONDS:
                del self._histories[workload]
        return workloads

    def _refresh_group(self, workload: Workload, group: SlotGroup, now: float) -> bool:
        candidates = (slot_pod for slot_pod in group.slot_pods if not slot_pod.holds_slot)
        stuck_uids = [slot_pod.pod.uid for slot_pod in candidates if self._is_stuck(group, slot_pod)]
        if not stuck_uids:
            return False
        history = self._histories.setdefault(workload, _History())
        history.stuck_times = {uid: history.stuck_times.get(uid, now) for uid in stuck_uids}
        history.last_stuck_time = now
        return True

    def is_still_stuck(self, replacement: Replacement) -> bool:
        """Return whether the pod of `replacement` may still be deleted."""
        pod = replacement.pod
        found = self._find_group(pod.workload) if pod.workload else None
        if found is None or self._cluster_cache.has_outage:
            return False
        _, group = found
        slot_pods = (slot_pod for slot_pod in group.slot_pods if slot_pod.pod.uid == pod.uid)
        return any(self._is_stuck(group, slot_pod) for slot_pod in slot_pods)

    def _is_stuck(self, group: SlotGroup, slot_pod: SlotPod) -> bool:
        """Return whether the pod's worker has never started, and cannot start while its neighbours run."""
        cache = self._cluster_cache
        pod = cache.pods.get(slot_pod.pod.uid)
        if pod is None or pod.started or pod.terminating or slot_pod.is_observing or not pod.resource_version:
            return False
        if not pod.node:
            return pod.may_lack_slot and _has_stale_cap(pod, group) and pod.slot_settings.cap < group.slot_count
        node_state = cache.cluster_nodes[pod.node]
        worker = node_state.allocator.workers.get(pod.uid)
        registration = cache.registrations.get(pod.uid)
        if worker is None or not worker.waiting or (registration and registration.request.observing):
            return False
        # A new count reaches a whole pool at once. Most of its pods then take a slot, and need no check here.
        if registration and registration.request.decision.reason is Reason.COUNTING:
            return False
        slot_count = node_state.get_slot_count(pod)
        if not slot_count.slots or slot_count.pending or not cache.is_connected(pod.uid):
            return False
        return is_node_full(node_state.view, worker, policy=slot_pod.policy, slot_count=slot_count)

    def select_pods(self, workload: Workload) -> list[Replacement]:
        """Return the pods of `workload` to delete now, and start the next backoff if there are any."""
        history = self._histories.get(workload)
        found = self._find_group(workload)
        if history is None or found is None or self._cluster_cache.has_outage:
            return []
        slots, group = found
        now = self._clock()
        stuck_pods = [
            slot_pod
            for slot_pod in group.slot_pods
            if now - history.stuck_times.get(slot_pod.pod.uid, now) >= STUCK_SECONDS
        ]
        # Pods that are being scheduled will take the free slots first.
        is_scheduling = any(not (pod.node or pod.is_blocked or pod.terminating) for pod in group.pods)
        if not stuck_pods or is_scheduling:
            return []
        free_node_names = list(islice(self._iterate_free_slots(slots, group, stuck_pods[0]), REPLACEMENT_BATCH_SIZE))
        history.reset_backoff_after_success(group)
        if now < history.next_attempt_time and history.tried_node_names.issuperset(free_node_names):
            return []
        replacements = _plan_replacements(slots, group, stuck_pods=stuck_pods, free_node_names=free_node_names)
        if replacements:
            history.attempt_count += 1
            delay = compute_backoff_delay(history.attempt_count, _INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)
            history.next_attempt_time = now + delay
            history.tried_node_names.update(free_node_names)
            history.known_uids = {pod.uid for pod in group.pods}
        return replacements

    def _find_group(self, workload: Workload) -> tuple[NamespaceSlots, SlotGroup] | None:
        state = self._cluster_cache.slots.active_namespaces.get(workload.namespace)
        if state is None or state.slots is None or (workload, "") not in state.slots.groups:
            return None
        return state.slots, state.slots.groups[workload, ""]

    def _iterate_free_slots(self, slots: NamespaceSlots, group: SlotGroup, slot_pod: SlotPod) -> Iterator[str]:
        """Yield a node's name for each slot in which a pod like `slot_pod` would start."""
        pod = slot_pod.pod
        for node_name, free_count in sorted(slots.count_free_slots(group).items()):
            node_state = self._cluster_cache.cluster_nodes.get(node_name)
            if node_state is None or node_state.view.error or node_name == pod.node:
                continue
            if not fits_within(pod.resources.pod_request, slots.node_pool.get_capacity(node_name)):
                continue
            slot_count = slots.get_slot_count(group, node_name)
            worker = build_worker(pod, "", slot_count)
            view = node_state.build_view_with(pod, worker)
            if not is_node_full(view, worker, policy=slot_pod.policy, slot_count=slot_count):
                yield from [node_name] * free_count


def _has_stale_cap(pod: Pod, group: SlotGroup) -> bool:
    return pod.slot_settings.accepts_cap and pod.slot_settings.cap != group.slot_count


def _plan_replacements(
    slots: NamespaceSlots, group: SlotGroup, *, stuck_pods: list[SlotPod], free_node_names: list[str]
) -> list[Replacement]:
    """Replace each placed pod whose replacement gets the recorded cap, and other pods while slots are free."""
    recorded_count = max(group.get_recorded_count(slots.records), group.min_slot_count)
    is_recorded = group.settings.workload_key in slots.records.counts and recorded_count == group.slot_count
    replacements = []
    free_slots = iter(free_node_names)
    # A spread constraint sends a replacement back unless its node has more pods than the node with the free slot.
    for slot_pod in sorted(stuck_pods, key=lambda slot_pod: -slots.active_pod_counts[slot_pod.pod.node]):
        pod = slot_pod.pod
        if not pod.node and not is_recorded:
            continue
        problem = f"{pod.node} has no free slot for it" if pod.node else f"its cap of {pod.slot_settings.cap} is stale"
        if free_node_name := next(free_slots, ""):
            replacements.append(Replacement(pod, f"{problem}, and {free_node_name} has a free slot"))
        elif pod.node and is_recorded and _has_stale_cap(pod, group):
            cause = f"{problem}, and the scheduler will enforce the recorded slot count for its replacement"
            replacements.append(Replacement(pod, cause))
    return replacements[:REPLACEMENT_BATCH_SIZE]
