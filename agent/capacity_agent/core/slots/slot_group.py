"""The pods that take slots, grouped by workload."""

from collections import Counter
from functools import cached_property
from statistics import median_high

from msgspec import Struct

from capacity_agent.core.model.decision import Policy
from capacity_agent.core.model.pods import Pod, SchedulingState, Workload, infer_worker_container
from capacity_agent.core.model.slot_settings import SlotRecords, SlotSettings
from capacity_agent.core.model.workload_spec import COUNTED_KINDS, REPLACEABLE_KINDS, WorkloadSpec

# A workload, and the node group key where one workload's pods may select different nodes.
GroupKey = tuple[Workload | None, str]


class SlotPod(Struct, frozen=True, gc=False):
    """A pod that holds a fixed share or will take one. It may be unscheduled."""

    pod: Pod
    policy: Policy
    holds_slot: bool = False
    held_slot_count: int = 0  # The count that its share came from. 0: unknown.
    is_observing: bool = False


def requires_slot(pod: Pod, policy: Policy, container_name: str = "") -> bool:
    """Return whether `policy` gives the pod's worker a fixed share."""
    if not policy.takes_slot:
        return False
    container = infer_worker_container(pod, container_name)
    return container is not None and container.lacks_limits


def get_group_key(pod: Pod) -> GroupKey:
    """Return the key of the SlotGroup that `pod` belongs to."""
    if pod.workload and pod.workload.kind in COUNTED_KINDS:
        return pod.workload, ""
    return pod.workload, pod.slot_settings.node_group_key


class SlotGroup:
    """The pods of one workload, which have one slot count. Add all pods before reading a property."""

    def __init__(self, key: GroupKey) -> None:
        self.key = key
        self.workload = key[0]
        self.slot_pods: list[SlotPod] = []
        self.other_pods: list[Pod] = []  # The workload's pods that take no slot, such as those without the sidecar.
        self.slot_count = 0  # 0: unknown.
        self.required_slot_count = 0  # The largest workers-per-node on the group's nodes.
        self.derivation = ""  # What the count was derived from, if it was derived in this evaluation.
        self.is_provisional = False  # The derived count would refuse the workers, so it is neither kept nor recorded.
        self.pending_reason = ""  # Why the count cannot be derived yet.

    @cached_property
    def newest(self) -> SlotPod:
        """The pod that stands for the workload's current template."""
        waiting = (slot_pod for slot_pod in reversed(self.slot_pods) if not slot_pod.holds_slot)
        return next(waiting, self.slot_pods[-1])

    @property
    def settings(self) -> SlotSettings:
        """The slot settings of the current template."""
        return self.newest.pod.slot_settings

    @cached_property
    def pods(self) -> list[Pod]:
        """All pods of the workload."""
        return [slot_pod.pod for slot_pod in self.slot_pods] + self.other_pods

    @cached_property
    def pod_counts(self) -> Counter[str]:
        """The number of the workload's pods on each node, without terminating pods."""
        return Counter(pod.node for pod in self.pods if pod.node and not pod.terminating)

    @cached_property
    def waiting_pods(self) -> list[SlotPod]:
        """The pods that are on a node and have no share yet."""
        return [slot_pod for slot_pod in self.slot_pods if slot_pod.pod.node and not slot_pod.holds_slot]

    @cached_property
    def gated_pod_count(self) -> int:
        """The number of pods that a scheduling gate holds back, as Kueue's does until it admits them."""
        return sum(pod.scheduling_state is SchedulingState.GATED for pod in self.pods)

    @cached_property
    def min_slot_count(self) -> int:
        """The largest `workers-per-node` among the pods."""
        return max(slot_pod.policy.workers_per_node for slot_pod in self.slot_pods)

    @cached_property
    def is_observing(self) -> bool:
        """Whether no sidecar of the group enforces its decision."""
        return all(slot_pod.is_observing for slot_pod in self.slot_pods)

    @property
    def has_final_count(self) -> bool:
        """Whether the group has a count that must be kept and recorded."""
        return self.slot_count > 0 and not (self.is_provisional or self.is_observing)

    @property
    def has_spec(self) -> bool:
        """Whether the workload is of a kind whose replicas can be read."""
        return self.workload is not None and self.workload.kind in COUNTED_KINDS

    @property
    def is_replaceable(self) -> bool:
        """Whether a controller recreates a deleted pod without side effects, possibly on another node."""
        if self.settings.is_pinned or self.settings.is_leader_worker_set_member:
            return False
        return self.workload is not None and self.workload.kind in REPLACEABLE_KINDS

    @property
    def has_own_record(self) -> bool:
        """Whether the count is recorded under the workload's name. A Job's name is rarely used twice."""
        return self.has_spec and self.workload is not None and self.workload.kind != "Job"

    @property
    def record_keys(self) -> list[str]:
        """The keys under which the count is recorded."""
        keys = [self.settings.workload_key if self.has_own_record else "", self.settings.node_group_key]
        return [key for key in keys if key]

    def count_expected_pods(self, spec: WorkloadSpec | None) -> int:
        """Return how many pods should run. A pod with a scheduling gate has not been admitted."""
        pod_count = sum(not pod.terminating for pod in self.pods) if spec is None or spec.is_per_node else spec.replicas
        return max(0, pod_count - self.gated_pod_count)

    def get_recorded_count(self, records: SlotRecords) -> int:
        """Return the count that `records` has for this workload, or 0."""
        count = records.counts.get(self.settings.workload_key, 0)
        if count or self.has_own_record:
            return count
        return records.counts.get(self.settings.node_group_key, 0)

    def get_held_count(self, holder_counts: Counter[str]) -> int:
        """Return the count that the running pods' shares came from, or 0 if that is unknown.

        `holder_counts` has the number of the namespace's shares on each node, which is a lower bound.
        """
        counts = [
            max(slot_pod.held_slot_count, holder_counts[slot_pod.pod.node])
            for slot_pod in self.slot_pods
            if slot_pod.held_slot_count and not slot_pod.is_observing
        ]
        return median_high(counts) if counts else 0
