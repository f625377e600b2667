"""How far one workload is in a rebalance, and how many of its pods may be evicted now."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from capacity_agent.core.model.pods import Pod
from capacity_agent.core.model.rebalance_state import WorkloadState
from capacity_agent.core.slots.slot_count import is_fully_placed
from capacity_agent.rebalance.model import Observation, WorkloadPlan
from capacity_agent.rebalance.projection import Projection


class WorkloadProgress:
    """One workload at one point in time. `pods` includes its terminating pods, and `held_counts` is by UID."""

    def __init__(
        self,
        plan: WorkloadPlan,
        state: WorkloadState,
        *,
        pods: Sequence[Pod],
        held_counts: Mapping[str, int],
        observation: Observation,
        projection: Projection,
    ) -> None:
        workload = plan.key[0]
        self.plan = plan
        self.group = projection.slots.groups.get(plan.key)  # None while it has no pod, as a StatefulSet may.
        self._projection = projection
        self._spec = observation.snapshot.workload_specs.get(workload) if workload else None
        self._active_pods = [pod for pod in pods if not pod.terminating]
        self.outdated_pods = [
            pod for pod in self._active_pods if held_counts.get(pod.uid, state.slot_count) != state.slot_count
        ]
        self.unstarted_pods = [pod for pod in self._active_pods if not pod.started]
        # A pod on a lost node stays terminating until the node returns or is deleted.
        self.terminating_pods = [
            pod for pod in pods if pod.terminating and pod.started and observation.is_on_live_node(pod)
        ]
        self.running_count = sum(map(observation.is_running, pods))
        self.ready_count = sum(map(observation.is_ready, pods))
        self.expected_count = self._count_expected_pods(state)
        self._initial_running_count = min(state.running_count, self.expected_count)
        self._initial_unready_count = state.running_count - state.ready_count
        self.min_running_count = max(0, self._initial_running_count - plan.max_unavailable)
        self.min_ready_count = max(0, min(state.ready_count, self.expected_count) - plan.max_unavailable)

    def _count_expected_pods(self, state: WorkloadState) -> int:
        if self._spec is None or self.plan.protection:
            return 0
        if self._spec.is_per_node:
            return max(state.running_count, len(self._active_pods))
        return self.group.count_expected_pods(self._spec) if self.group else self._spec.replicas

    @property
    def is_evictable(self) -> bool:
        """Whether a controller recreates its pods. That ends if the workload is deleted during the run."""
        return not self.plan.protection and self._spec is not None

    @cached_property
    def stuck_pods(self) -> list[Pod]:
        """Its pods that wait on a node until a further pod there is evicted."""
        return self._projection.list_stuck_pods(self.group) if self.group else []

    @property
    def pods_without_slot(self) -> list[Pod]:
        """Its pods that their cap makes unschedulable."""
        return list(filter(self._projection.slots.lacks_slot, self.unstarted_pods))

    @property
    def is_scheduling(self) -> bool:
        """Whether its controller has yet to create a pod, or the scheduler to place one."""
        if any(not pod.node and not pod.is_blocked for pod in self.unstarted_pods):
            return True
        if self.group is None or self._spec is None:
            return self.expected_count > 0
        return not is_fully_placed(self.group, self._spec)

    @property
    def has_starting_pod(self) -> bool:
        """Whether a pod that has not started has a slot, or gets one without a further eviction."""
        return sum(bool(pod.node) for pod in self.unstarted_pods) > len(self.stuck_pods)

    @property
    def is_rolling_out(self) -> bool:
        """Whether its pods are of more than one revision."""
        return len({pod.revision for pod in self._active_pods}) > 1

    @property
    def is_degraded(self) -> bool:
        """Whether fewer of its pods run than when the rebalance began."""
        return self.running_count < self._initial_running_count

    @property
    def is_recovering(self) -> bool:
        """Whether an earlier eviction has yet to take its full effect."""
        return bool(self.terminating_pods) or (self.is_degraded and self.has_starting_pod)

    @property
    def is_available(self) -> bool:
        """Whether every replica runs, and no more are unready than when the rebalance began."""
        min_ready_count = self.expected_count - self._initial_unready_count
        return self.running_count >= self.expected_count and self.ready_count >= min_ready_count

    def count_allowed_evictions(self) -> int:
        """Return how many running pods may be evicted now, regardless of their readiness."""
        allowed_count = min(
            self.running_count - self.min_running_count, self.plan.max_unavailable - len(self.terminating_pods)
        )
        if allowed_count <= 0 or not self.is_rolling_out:
            return max(0, allowed_count)
        # A roll-out's controller also deletes running pods, when a new pod has become ready.
        is_rollout_progressing = self.terminating_pods or self.has_starting_pod
        return 0 if is_rollout_progressing else 1
