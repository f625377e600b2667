"""Computes the next actions of a rebalance from its plan and the cluster's present state."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from msgspec import Struct, field

from capacity_agent.core.formatting import format_count
from capacity_agent.core.model.pods import Pod
from capacity_agent.core.model.rebalance_state import WorkloadState, get_uid_prefix
from capacity_agent.core.slots.slot_group import GroupKey, get_group_key
from capacity_agent.rebalance.eviction_order import select_evictions
from capacity_agent.rebalance.held_counts import get_injected_cap
from capacity_agent.rebalance.model import Observation, Plan
from capacity_agent.rebalance.projection import Projection
from capacity_agent.rebalance.workload_progress import WorkloadProgress

_MAX_LISTED_PODS = 3


class Wait(Struct, frozen=True):
    """Something that the rebalance waits for."""

    message: str
    is_unschedulable: bool = False  # No action of the rebalance can end this wait.


class Step(Struct):
    """The actions to take now. The rebalance is complete when there are no `waits`."""

    recreations: list[Pod] = field(default_factory=list)  # Never started, and created under another count.
    relocations: list[Pod] = field(default_factory=list)  # Never started, and on a full node while another is not.
    evictions: list[Pod] = field(default_factory=list)
    waits: list[Wait] = field(default_factory=list)
    workloads: list[WorkloadProgress] = field(default_factory=list)


def plan_step(plan: Plan, observation: Observation, *, is_idle: bool, blocked_keys: Collection[GroupKey] = ()) -> Step:
    """Return the next step. The records in `observation` must be those of `plan`.

    `is_idle` means that the namespace's pods have not changed for a few seconds, so that no controller is about to
    act. No pod of the groups in `blocked_keys` is evicted.
    """
    pods_by_key: dict[GroupKey, list[Pod]] = defaultdict(list)
    for pod in observation.snapshot.pods.values():
        if pod.namespace == plan.namespace:
            pods_by_key[get_group_key(pod)].append(pod)
    held_counts = _get_held_counts(plan, pods_by_key)
    projection = Projection(observation.snapshot, plan.namespace, held_counts)
    step = Step()
    for pool in plan.pools:
        default_state = WorkloadState(pool.slot_count, running_count=0, ready_count=0)
        workloads = [
            WorkloadProgress(
                workload,
                plan.state.workloads.get(workload.name, default_state),
                pods=pods_by_key[workload.key],
                held_counts=held_counts,
                observation=observation,
                projection=projection,
            )
            for workload in pool.workloads
        ]
        step.workloads += workloads
        step.waits += [wait for workload in workloads for wait in _list_waits(workload)]
        evictable = [workload for workload in workloads if workload.is_evictable]
        # The waiting pods are placed first, since their nodes decide the order of the evictions.
        if recreations := [pod for workload in evictable for pod in workload.outdated_pods if not pod.started]:
            step.recreations += recreations
            continue
        if not is_idle and any(workload.is_scheduling for workload in evictable):
            continue
        unblocked = [workload for workload in evictable if workload.plan.key not in blocked_keys]
        evictions = select_evictions(unblocked, projection.slots, observation)
        step.evictions += evictions
        if is_idle and not evictions:
            step.relocations += _select_relocations(evictable, projection)
    return step


def _get_held_counts(plan: Plan, pods_by_key: dict[GroupKey, list[Pod]]) -> dict[str, int]:
    """Return the count of each planned pod by UID. A pod that is neither stored nor capped has the new count."""
    stored_counts = plan.state.index_pod_counts()
    return {
        pod.uid: stored_counts.get(get_uid_prefix(pod.uid)) or get_injected_cap(pod) or pool.slot_count
        for pool in plan.pools
        for workload in pool.workloads
        for pod in pods_by_key[workload.key]
    }


def _select_relocations(workloads: Sequence[WorkloadProgress], projection: Projection) -> list[Pod]:
    """Return stuck pods of one workload, as many as there are nodes on which their replacements would start."""
    for workload in sorted(workloads, key=lambda workload: not workload.is_degraded):
        group = workload.group
        if group is None or not group.is_replaceable or not workload.stuck_pods:
            continue
        if slot_count := projection.count_usable_slots(group):
            return workload.stuck_pods[:slot_count]
    return []


def _list_waits(workload: WorkloadProgress) -> Iterator[Wait]:
    name = workload.plan.name
    unschedulable_pods = [pod for pod in workload.unstarted_pods if pod.is_blocked]
    if workload.terminating_pods and workload.plan.outdated_pods:
        yield Wait(f"{name}: waiting for {_format_pods(workload.terminating_pods)} to terminate")
    elif workload.outdated_pods and not workload.is_evictable:
        yield Wait(
            f"{name}: waiting for {_format_pods(workload.outdated_pods)} to end. They are not evicted, because "
            f"{workload.plan.protection or 'their controller is deleted'}"
        )
    elif workload.outdated_pods:
        yield Wait(f"{name}: {_format_availability(workload)}")
    elif not workload.is_available:
        is_unschedulable = bool(unschedulable_pods) and unschedulable_pods == workload.unstarted_pods
        message = f"{name}: {workload.ready_count} of {workload.expected_count} pods are ready"
        if workload.unstarted_pods:
            problem = "cannot be scheduled" if is_unschedulable else "did not start yet"
            message += f"; {_format_pods(workload.unstarted_pods)} {problem}"
        yield Wait(message, is_unschedulable)
    elif not workload.is_evictable and (capped_pods := workload.pods_without_slot):
        message = f"{name}: {_format_pods(capped_pods)} cannot be scheduled under the cap that they were created with"
        yield Wait(message, is_unschedulable=True)


def _format_availability(workload: WorkloadProgress) -> str:
    message = f"{format_count(len(workload.outdated_pods), 'pod')} left to replace"
    if workload.is_rolling_out and workload.has_starting_pod:
        return f"{message}, but a roll-out is in progress; {_format_pods(workload.unstarted_pods)} did not start yet"
    if workload.ready_count > workload.min_ready_count and workload.running_count > workload.min_running_count:
        return message
    message += (
        f", but only {workload.running_count} run and {workload.ready_count} are ready, which is the least that "
        f"--max-unavailable {workload.plan.max_unavailable} allows"
    )
    if workload.unstarted_pods:
        message += f"; {_format_pods(workload.unstarted_pods)} did not start yet"
    return message


def _format_pods(pods: Sequence[Pod]) -> str:
    """Return a phrase such as "5 pods (a, b, c, ...)"."""
    names = sorted(pod.name for pod in pods)
    listed_names = names if len(names) <= _MAX_LISTED_PODS else [*names[:_MAX_LISTED_PODS], "..."]
    return f"{format_count(len(pods), 'pod')} ({', '.join(listed_names)})"
