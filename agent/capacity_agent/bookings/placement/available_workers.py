"""An index of the workers that have free capacity, kept current with the cluster cache."""

from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter

from capacity_agent.bookings.intervals.work_budget import TimeSliceExpiredError
from capacity_agent.bookings.placement.free_index import Amount, FreeIndex, compute_frontier
from capacity_agent.bookings.placement.worker_usage import WorkerUsage
from capacity_agent.core.model.worker_status import WorkerStatus
from capacity_agent.core.resources.amounts import CPU, MEMORY, ZERO, ResourcePair
from capacity_agent.registry.state.cluster_cache import ClusterCache
from capacity_agent.registry.state.node_state import NodeState

NODE_BATCH_SIZE = 200


class AvailableWorkers:
    """Indexes each worker's capacity minus the part of its usage that `get_booked_amount` returns."""

    def __init__(
        self,
        cluster_cache: ClusterCache,
        *,
        usages: Mapping[str, WorkerUsage],
        excluded_keys: set[str],
        get_booked_amount: Callable[[WorkerUsage], Amount],
    ) -> None:
        self._nodes = cluster_cache.nodes
        self._usages = usages
        self._excluded_keys = excluded_keys
        self._get_booked_amount = get_booked_amount
        self._index = FreeIndex()
        # Nodes are indexed only when a booking needs them, so that sidecars' calls do not pay for it.
        # A dict keeps them ordered, which makes placement deterministic.
        self._stale_nodes = dict.fromkeys(cluster_cache.nodes)
        cluster_cache.subscribe(self._mark_node_stale)

    def iterate_candidates(self, amount: ResourcePair[int]) -> Iterator[list[WorkerStatus]]:
        """Yield, for each node, the workers that have `amount` free, in descending order of free capacity."""
        for node_name in self.refresh_index().iterate_matching_nodes(amount):
            workers = self._list_free_capacity(self._nodes[node_name])
            workers.sort(key=itemgetter(0), reverse=True)
            yield [status for (cpu, memory), status in workers if cpu >= amount.cpu and memory >= amount.memory]

    def refresh_index(self) -> FreeIndex:
        """Index the stale nodes and return the index. Raise TimeSliceExpiredError if one batch is not enough."""
        batch_cost = 0
        while self._stale_nodes:
            if batch_cost >= NODE_BATCH_SIZE:
                raise TimeSliceExpiredError
            node_name, _ = self._stale_nodes.popitem()
            node_state = self._nodes.get(node_name)
            batch_cost += 1
            free_amounts = []
            if node_state:
                free_amounts = [free for free, _ in self._list_free_capacity(node_state)]
                batch_cost += len(node_state.statuses) // 10
            self._index.update_node(node_name, compute_frontier(free_amounts))
        return self._index

    def _mark_node_stale(self, node_name: str) -> None:
        if node_name in self._nodes:
            self._stale_nodes[node_name] = None
            return
        self._stale_nodes.pop(node_name, None)
        self._index.update_node(node_name, [])

    def _list_free_capacity(self, node_state: NodeState) -> list[tuple[Amount, WorkerStatus]]:
        """Return each bookable worker with its free capacity, limited to that of the node."""
        node_cpu, node_memory = get_node_capacity(node_state)
        workers = []
        for worker_key, status in node_state.statuses.items():
            usage = self._usages.get(worker_key)
            booked_cpu, booked_memory = self._get_booked_amount(usage) if usage else ZERO
            node_cpu -= booked_cpu
            node_memory -= booked_memory
            if status.available and not status.terminating and worker_key not in self._excluded_keys:
                workers.append((status.capacity.cpu - booked_cpu, status.capacity.memory - booked_memory, status))
        return [
            ((max(0, min(cpu, node_cpu)), max(0, min(memory, node_memory))), status) for cpu, memory, status in workers
        ]


def get_node_capacity(node_state: NodeState) -> ResourcePair[int]:
    """Return the node's capacity minus the requests of non-worker pods and the overhead of worker pods."""
    cpu = node_state.allocator.get_node_allocation(CPU)
    memory = node_state.allocator.get_node_allocation(MEMORY)
    return ResourcePair(
        cpu.total_capacity - cpu.other_pod_requests - cpu.overhead,
        memory.total_capacity - memory.other_pod_requests - memory.overhead,
    )
