"""The inputs of the rebalance planner, and the plan that it shows before anything is changed."""

from collections.abc import Set

from msgspec import Struct

from capacity_agent.core.model.pods import Pod, Workload
from capacity_agent.core.model.rebalance_state import RebalanceState
from capacity_agent.core.model.snapshot import Snapshot
from capacity_agent.core.model.workload_spec import COUNTED_KINDS
from capacity_agent.core.pod_reference import parse_kind
from capacity_agent.core.resources.amounts import ResourcePair
from capacity_agent.core.slots.slot_group import GroupKey

_LOST_NODE_TAINTS = ("node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready")


def parse_workload(text: str, namespace: str) -> Workload | None:
    """Parse KIND/NAME with any of kubectl's names for the kind. Return None if `text` is invalid."""
    kind_name, _, name = text.partition("/")
    kind = parse_kind(kind_name)
    return Workload(kind, namespace, name) if kind in COUNTED_KINDS and name else None


class RebalanceRequest(Struct, frozen=True):
    """The operator's arguments."""

    namespace: str
    target: Workload | None = None  # None: every workload of the namespace.
    slot_count: int = 0  # 0: derive it.
    max_unavailable: int = 0  # 0: each workload's own.


class Observation(Struct, frozen=True):
    """A snapshot that has the namespace's records and workload specs, and the UIDs of the pods that are ready."""

    snapshot: Snapshot
    ready_uids: Set[str]

    def is_on_live_node(self, pod: Pod) -> bool:
        """Return whether the node of `pod` exists, and its kubelet is not known to be down."""
        node = self.snapshot.nodes.get(pod.node)
        return node is not None and not any(key in _LOST_NODE_TAINTS for key, _ in node.taints)

    def is_running(self, pod: Pod) -> bool:
        """Return whether the worker of `pod` has started on a live node, and is not terminating."""
        return bool(pod.started) and not pod.terminating and self.is_on_live_node(pod)

    def is_ready(self, pod: Pod) -> bool:
        """Return whether `pod` is running and has the condition Ready."""
        return pod.uid in self.ready_uids and self.is_running(pod)


class WorkloadPlan(Struct, frozen=True):
    """What happens to the pods of one slot group."""

    key: GroupKey
    name: str
    max_unavailable: int
    previous_counts: list[int] = []  # The distinct counts of its running pods.
    previous_shares: list[ResourcePair[int]] = []
    new_shares: list[ResourcePair[int]] = []  # One for each node that it runs on.
    running_count: int = 0
    protection: str = ""  # Why its pods are never evicted or deleted. Empty if they may be.
    outdated_pods: list[Pod] = []  # The pods whose share or cap is not of the new count.

    @property
    def pods_to_evict(self) -> list[Pod]:
        """The outdated pods that have started."""
        return [] if self.protection else [pod for pod in self.outdated_pods if pod.started]

    @property
    def pods_to_recreate(self) -> list[Pod]:
        """The outdated pods that have never started."""
        return [] if self.protection else [pod for pod in self.outdated_pods if not pod.started]

    @property
    def pods_to_await(self) -> list[Pod]:
        """The outdated pods that must end by themselves."""
        return self.outdated_pods if self.protection else []


class PoolPlan(Struct, frozen=True):
    """The new slot count of workloads that share nodes."""

    slot_count: int
    derivation: str
    workloads: list[WorkloadPlan]


class Plan(Struct, frozen=True):
    """Everything that a rebalance changes in one namespace."""

    namespace: str
    pools: list[PoolPlan]
    records: dict[str, int]  # The new value of each record, by key.
    state: RebalanceState
    changes_records: bool
    is_resumed: bool

    @property
    def workloads(self) -> list[WorkloadPlan]:
        """The workloads of all pools."""
        return [workload for pool in self.pools for workload in pool.workloads]

    @property
    def has_work(self) -> bool:
        """Whether a record or a pod must change, or an interrupted run must be completed."""
        return self.changes_records or self.is_resumed or any(workload.outdated_pods for workload in self.workloads)
