"""Publishes an immutable summary of each workload after each evaluation of its namespace."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import chain

from capacity_agent.core.model.workload_status import NODE_GROUP_KIND, WorkloadStatus
from capacity_agent.core.slots.namespace_slots import NamespaceSlots
from capacity_agent.core.slots.slot_group import SlotGroup
from capacity_agent.registry.state.slots.namespace_state import NamespaceState

_PINNED_GROUP_NAME = "pinned"  # Pods that name their node have no node group key.


class WorkloadIndex:
    """The workloads whose pods take slots. Any thread may call the `list_` methods."""

    def __init__(self) -> None:
        self._statuses: dict[str, tuple[WorkloadStatus, ...]] = {}  # by namespace
        self._unschedulable_statuses: dict[str, tuple[WorkloadStatus, ...]] = {}  # by namespace
        self._listeners: list[Callable[[], None]] = []

    def subscribe_to_unschedulable(self, listener: Callable[[], None]) -> None:
        """Call `listener` whenever the result of `list_unschedulable_workloads` changes."""
        self._listeners.append(listener)

    def unsubscribe(self, listener: Callable[[], None]) -> None:
        """Remove a `listener` that was passed to `subscribe_to_unschedulable`."""
        self._listeners.remove(listener)

    def list_workloads(self) -> list[WorkloadStatus]:
        """Return all workloads."""
        return list(chain.from_iterable(self._statuses.copy().values()))

    def list_unschedulable_workloads(self) -> list[WorkloadStatus]:
        """Return the workloads that have a pod which lacks a slot."""
        return list(chain.from_iterable(self._unschedulable_statuses.copy().values()))

    def handle_evaluation(self, state: NamespaceState) -> None:
        """Replace the summaries of the namespace of `state`."""
        statuses = tuple(_build_statuses(state.name, state.slots)) if state.slots else ()
        _store_statuses(self._statuses, state.name, statuses)
        unschedulable_statuses = tuple(status for status in statuses if status.unschedulable_pods)
        if unschedulable_statuses == self._unschedulable_statuses.get(state.name, ()):
            return
        _store_statuses(self._unschedulable_statuses, state.name, unschedulable_statuses)
        for listener in self._listeners:
            listener()


def _store_statuses(
    index: dict[str, tuple[WorkloadStatus, ...]], namespace: str, statuses: tuple[WorkloadStatus, ...]
) -> None:
    if statuses:
        index[namespace] = statuses
    else:
        index.pop(namespace, None)


def _build_statuses(namespace: str, slots: NamespaceSlots) -> Iterator[WorkloadStatus]:
    """Yield one status for each record. A status for each Job would add new metric series at every run of a CronJob."""
    groups_by_name: dict[tuple[str, str], list[SlotGroup]] = defaultdict(list)
    for group in slots.groups.values():
        if group.workload and group.has_own_record:
            groups_by_name[group.workload.kind, group.workload.name].append(group)
        else:
            groups_by_name[NODE_GROUP_KIND, group.settings.node_group_key or _PINNED_GROUP_NAME].append(group)
    sum_free_slots = cache(partial(_sum_free_slots, slots))
    for (kind, name), groups in groups_by_name.items():
        pods = [slot_pod.pod for group in groups for slot_pod in group.slot_pods]
        largest_group = max(groups, key=lambda group: group.slot_count)
        allowed_nodes = slots.node_pool.list_allowed_nodes(largest_group)
        yield WorkloadStatus(
            namespace=namespace,
            kind=kind,
            name=name,
            slot_count=largest_group.slot_count,
            pod_count=len(pods),
            share=slots.node_pool.compute_median_share(pods),
            free_slot_count=sum_free_slots(allowed_nodes, largest_group.slot_count),
            unschedulable_pods=tuple(filter(slots.lacks_slot, pods)),
        )


def _sum_free_slots(slots: NamespaceSlots, node_names: frozenset[str], slot_count: int) -> int:
    """Return the free slots on `node_names`. Unlike `count_free_slots`, this does not iterate over all empty nodes."""
    pod_counts = slots.active_pod_counts
    candidates = node_names if len(node_names) < len(pod_counts) else node_names.intersection(pod_counts)
    used_count = sum(min(slot_count, pod_counts[node_name]) for node_name in candidates)
    return slot_count * len(node_names) - used_count
