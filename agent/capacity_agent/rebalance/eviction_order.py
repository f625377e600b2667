"""Selects the pods to evict next, so that each eviction lets another pod of the same workload start."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from capacity_agent.core.model.pods import Pod
from capacity_agent.core.slots.namespace_slots import NamespaceSlots
from capacity_agent.core.slots.slot_group import SlotGroup
from capacity_agent.rebalance.model import Observation
from capacity_agent.rebalance.workload_progress import WorkloadProgress


def select_evictions(
    workloads: Sequence[WorkloadProgress], slots: NamespaceSlots, observation: Observation
) -> list[Pod]:
    """Return the pods to evict now. `workloads` share nodes, so only one of them is disrupted at a time."""
    recovering_workloads = [workload for workload in workloads if workload.is_recovering]
    queues = [
        _EvictionQueue(workload, workload.group, slots=slots, observation=observation)
        for workload in recovering_workloads or workloads
        if workload.group and workload.outdated_pods and workload.count_allowed_evictions()
    ]
    for queue in sorted(queues, key=_EvictionQueue.rank_first_node):
        if pods := queue.select_pods():
            return pods
    return []


class _EvictionQueue:
    """The outdated pods of one workload, by node."""

    def __init__(
        self, workload: WorkloadProgress, group: SlotGroup, *, slots: NamespaceSlots, observation: Observation
    ) -> None:
        self._workload = workload
        self._observation = observation
        self._slot_count = group.slot_count
        self._allowed_nodes = slots.node_pool.list_allowed_nodes(group)
        self._pod_counts = slots.active_pod_counts
        self._stuck_counts = Counter(pod.node for pod in workload.stuck_pods)
        self._evicted_counts: Counter[str] = Counter()
        self._pods_by_node: dict[str, list[Pod]] = defaultdict(list)
        newest_revision = group.newest.pod.revision

        def rank_pod(pod: Pod) -> tuple[bool, bool, str]:
            return observation.is_ready(pod), pod.revision == newest_revision, pod.name

        for pod in sorted(workload.outdated_pods, key=rank_pod):
            self._pods_by_node[pod.node].append(pod)

    def rank_first_node(self) -> tuple[bool, bool, bool, int, str]:
        """Return the rank of the node on which the next pod would be evicted."""
        return min(map(self._rank_node, self._pods_by_node))

    def _rank_node(self, node_name: str) -> tuple[bool, bool, bool, int, str]:
        """Return the sort key of a node. The lowest is evicted from first.

        A cordoned node is last, because no pod can use the capacity that is freed there. A node on which a pod of the
        workload waits is first, since that pod then starts. A node above the new count is next. Among the others, the
        one with the fewest pods is where the scheduler's spreading returns the replacement.
        """
        evicted_count = self._evicted_counts[node_name]
        pod_count = self._pod_counts[node_name] - evicted_count
        return (
            node_name not in self._allowed_nodes,
            self._stuck_counts[node_name] <= evicted_count,
            pod_count <= self._slot_count,
            pod_count,
            node_name,
        )

    def select_pods(self) -> list[Pod]:
        """Remove and return as many pods as the workload's availability allows."""
        workload = self._workload
        allowed_count = workload.count_allowed_evictions()
        allowed_ready_count = workload.ready_count - workload.min_ready_count
        pods: list[Pod] = []
        while self._pods_by_node and len(pods) < allowed_count:
            node_name = min(self._pods_by_node, key=self._rank_node)
            pod = self._pods_by_node[node_name].pop(0)
            if not self._pods_by_node[node_name]:
                del self._pods_by_node[node_name]
            if self._observation.is_ready(pod):
                if allowed_ready_count <= 0:
                    continue
                allowed_ready_count -= 1
            self._evicted_counts[node_name] += 1
            pods.append(pod)
        return pods
