"""The nodes of a cluster, as the slot groups of one namespace can use them."""

from collections.abc import Callable, Collection, Iterable, Mapping
from statistics import median_high

from msgspec import Struct
from msgspec.structs import replace

from capacity_agent.core.allocation.node_allocation import is_shared_resource
from capacity_agent.core.allocation.slot_allocation import compute_slot_allocation
from capacity_agent.core.model.identity import MAX_WORKERS_PER_NODE
from capacity_agent.core.model.node_view import NodeView, SlotCount, Worker
from capacity_agent.core.model.node_view_builder import build_worker
from capacity_agent.core.model.nodes import Node, SchedulingConstraints
from capacity_agent.core.model.pods import Pod, infer_worker_container
from capacity_agent.core.resources.amounts import (
    RESOURCES,
    UNSET,
    ZERO,
    Resource,
    ResourcePair,
    map_resources,
    sum_resources,
)
from capacity_agent.core.slots.slot_group import SlotGroup

# No worker starts on less than this fraction of its workload's median share.
_MIN_SHARE_DIVISOR = 4
_MAX_CACHED_CONSTRAINTS = 256


class ClusterState(Struct, frozen=True):
    """Read access to the nodes and to what runs on them. The registry and a snapshot both provide it."""

    nodes: Mapping[str, Node]
    list_node_pods: Callable[[str], Iterable[Pod]]
    get_fixed_share: Callable[[Pod], ResourcePair[int | None]]
    # NodePool's cache, which all namespaces share. Clear it whenever `nodes` changes.
    allowed_nodes: dict[SchedulingConstraints, frozenset[str]] = {}


class NodePool:
    """Answers which nodes a group may use, and how much of each is left for the namespace. Results are cached."""

    def __init__(self, cluster: ClusterState, group_pod_uids: Collection[str]) -> None:
        """`group_pod_uids` has the pods of all groups of the namespace."""
        self._cluster = cluster
        self._group_pod_uids = group_pod_uids
        self._capacities: dict[str, ResourcePair[int]] = {}
        self._allowed_nodes: dict[SchedulingConstraints, frozenset[str]] = {}
        self._tainted_nodes: dict[frozenset[str], frozenset[str]] = {}
        self._slot_sizes: dict[tuple[NodeView, Worker], ResourcePair[int]] = {}

    def list_allowed_nodes(self, group: SlotGroup) -> frozenset[str]:
        """Return the nodes on which the scheduler may place a new pod of `group`."""
        nodes = self._cluster.nodes
        if group.settings.is_pinned:
            return frozenset(name for name in group.pod_counts if name in nodes)
        constraints = group.newest.pod.scheduling_constraints
        if constraints not in self._allowed_nodes:
            self._allowed_nodes[constraints] = self._select_nodes(constraints)
        allowed_nodes = self._allowed_nodes[constraints]
        if not group.pod_counts or not all(name in allowed_nodes and nodes[name].taints for name in group.pod_counts):
            return allowed_nodes
        # Pods that run only on tainted nodes select them by other means, such as a request for a GPU.
        if allowed_nodes not in self._tainted_nodes:
            self._tainted_nodes[allowed_nodes] = frozenset(name for name in allowed_nodes if nodes[name].taints)
        return self._tainted_nodes[allowed_nodes]

    def _select_nodes(self, constraints: SchedulingConstraints) -> frozenset[str]:
        cached_nodes = self._cluster.allowed_nodes
        if constraints not in cached_nodes:
            if len(cached_nodes) >= _MAX_CACHED_CONSTRAINTS:
                cached_nodes.clear()
            nodes = self._cluster.nodes.items()
            names = (name for name, node in nodes if not node.error and constraints.allows_node(node))
            cached_nodes[constraints] = frozenset(names)
        return cached_nodes[constraints]

    def list_related_nodes(self, group: SlotGroup) -> frozenset[str]:
        """Return the allowed nodes of `group`, and any other node on which one of its slot pods still runs."""
        allowed_nodes = self.list_allowed_nodes(group)
        other_nodes = {slot_pod.pod.node for slot_pod in group.slot_pods} - allowed_nodes - {""}
        return allowed_nodes | other_nodes if other_nodes else allowed_nodes

    def get_capacity(self, node_name: str) -> ResourcePair[int]:
        """Return the node's allocatable, less the requests and fixed shares of pods outside the groups."""
        if node_name not in self._capacities:
            self._capacities[node_name] = self._compute_capacity(node_name)
        return self._capacities[node_name]

    def _compute_capacity(self, node_name: str) -> ResourcePair[int]:
        node = self._cluster.nodes.get(node_name)
        allocatable = node.allocatable if node else ZERO
        reserved = sum_resources(map(self._get_reservation, self._list_outside_pods(node_name)))
        return ResourcePair(max(0, allocatable.cpu - reserved.cpu), max(0, allocatable.memory - reserved.memory))

    def _get_reservation(self, pod: Pod) -> ResourcePair[int]:
        request = pod.resources.pod_request
        share = self._cluster.get_fixed_share(pod)
        return ResourcePair(max(request.cpu, share.cpu or 0), max(request.memory, share.memory or 0))

    def _list_outside_pods(self, node_name: str) -> list[Pod]:
        pods = self._cluster.list_node_pods(node_name)
        return [pod for pod in pods if not pod.terminating and pod.uid not in self._group_pod_uids]

    def count_fitting_pods(self, group: SlotGroup, node_name: str) -> int:
        """Return how many pods of `group` fit on the node, by their requests and by its maximum number of pods."""
        capacity = self.get_capacity(node_name)
        request = group.newest.pod.resources.pod_request
        limits = [capacity[resource] // request[resource] for resource in RESOURCES if request[resource]]
        max_pods = self._cluster.nodes[node_name].max_pods
        if max_pods is not None:
            limits.append(max(0, max_pods - len(self._list_outside_pods(node_name))))
        return min([MAX_WORKERS_PER_NODE, *limits])

    def count_prospective_workers(self, namespace: str, node_name: str) -> int:
        """Return how many pods of the namespace's other workloads on the node would take a slot with the sidecar."""
        return sum(pod.namespace == namespace and _may_become_worker(pod) for pod in self._list_outside_pods(node_name))

    def compute_median_share(self, pods: Iterable[Pod]) -> ResourcePair[int]:
        """Return the median of the fixed shares that `pods` hold, or 0 for a resource of which none holds one."""
        shares = [self._cluster.get_fixed_share(pod) for pod in pods]
        return map_resources(
            lambda resource: median_high(list(filter(None, (share[resource] for share in shares))) or [0])
        )

    def _build_outside_view(self, node_name: str) -> NodeView:
        """Return the node without the groups' pods. Other fixed shares count as requests, since they do not change."""
        node = self._cluster.nodes.get(node_name)
        workers = []
        other_requests = []
        for pod in self._list_outside_pods(node_name):
            if (pod.selected or pod.sidecar) and self._cluster.get_fixed_share(pod) == UNSET:
                workers.append(build_worker(pod, ""))
            else:
                other_requests.append(self._get_reservation(pod))
        allocatable = node.allocatable if node else ZERO
        return NodeView("", allocatable, tuple(workers), other_pod_requests=sum_resources(other_requests))

    def _get_slot_size(self, node_name: str, worker: Worker) -> ResourcePair[int]:
        """Return the slot size of `worker` on the node. Equal workers on equal nodes share one calculation."""
        view = self._build_outside_view(node_name)
        cache_key = (view, replace(worker, key="", name=""))
        if cache_key not in self._slot_sizes:
            self._slot_sizes[cache_key] = _compute_slot_size(view, worker)
        return self._slot_sizes[cache_key]

    def _compute_median_slot_size(self, group: SlotGroup, slot_count: int) -> ResourcePair[int]:
        """Return the median over the group's placed pods, or 0 for a resource in which its worker has a limit."""
        worker = build_worker(group.newest.pod, "", SlotCount(slots=slot_count))
        sizes_by_node = {name: self._get_slot_size(name, worker) for name in group.pod_counts}
        sizes = [sizes_by_node[name] for name in group.pod_counts.elements()]
        return map_resources(lambda resource: median_high(size[resource] for size in sizes))

    def is_below_minimum(self, group: SlotGroup, slot_count: int) -> bool:
        """Return whether the median share of `group`, with `slot_count` slots on each node, is below its minimum."""
        policy = group.newest.policy
        container = infer_worker_container(group.newest.pod, "")
        if container is None or not group.pod_counts:
            return False
        slot_size = self._compute_median_slot_size(group, slot_count)
        for resource in RESOURCES:
            worker_resource = container.resources[resource]
            if worker_resource.limit or not policy.has_fixed_share(resource):
                continue
            if max(slot_size[resource], worker_resource.request) < policy.minimum[resource]:
                return True
        return False

    def compute_min_share(self, group: SlotGroup, slot_count: int) -> ResourcePair[int]:
        """Return the smallest share on which a worker of `group` may start, with `slot_count` slots on each node.

        That is a quarter of the median share over the workload's pods, or the pod's own min-cpu or min-memory. A
        minimum above the median gives 0, since no other node would help, and the rule then refuses the worker.
        """
        if not group.pod_counts:
            return ZERO
        sidecar = group.newest.pod.sidecar
        median_share = self._compute_median_slot_size(group, slot_count)

        def compute_for(resource: Resource) -> int:
            if sidecar is None or not sidecar.has_explicit_minimum[resource]:
                return median_share[resource] // _MIN_SHARE_DIVISOR
            minimum = sidecar.policy.minimum[resource]
            return minimum if minimum <= median_share[resource] else 0

        return map_resources(compute_for)


def _compute_slot_size(view: NodeView, worker: Worker) -> ResourcePair[int]:
    def compute_for(resource: Resource) -> int:
        if not is_shared_resource(worker.resources[resource], view.allocatable[resource]):
            return 0
        return compute_slot_allocation(view, resource, worker, min_worker_count=0).fair_share

    return map_resources(compute_for)


def _may_become_worker(pod: Pod) -> bool:
    if pod.workload is None or pod.workload.kind == "DaemonSet":
        return False
    return pod.sidecar is None and pod.lacks_limits and not pod.slot_settings.is_opted_out
