"""Selects and caches the allocation that determines each worker's capacity."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import cast

from msgspec.structs import replace

from capacity_agent.core.allocation.host_allocation import allocate_host, get_cgroup_limits, has_host_limits
from capacity_agent.core.allocation.node_allocation import (
    Allocation,
    allocate_capacity,
    allocate_node,
    compute_overcommitted_limits,
    get_allocated_capacity,
    get_bounding_cgroups,
    get_effective_limit,
    has_shared_cgroup,
    is_shared_resource,
    lower_limits,
)
from capacity_agent.core.model.node_view import CgroupLimits, NodeView, Worker, WorkerResource
from capacity_agent.core.resources.amounts import CPU, Resource, ResourcePair, map_resources

_ROUNDING_TOLERANCE = 1e-9


def compute_worker_allocation(
    view: NodeView, resource: Resource, worker: Worker, *, min_worker_count: int = 0, shared_limit: int | None = None
) -> Allocation:
    """Return the allocation that determines the capacity of `worker`, which replaces its entry in `view`.

    `min_worker_count` is --workers-per-node. `shared_limit` also applies to other workers, as that of `kubepods` does.
    """
    workers = [other for other in view.workers if other.key != worker.key]
    workers.append(worker)
    present_view = replace(view, workers=tuple(workers))
    worker_resource = worker.resources[resource]
    allocatable = view.allocatable[resource]
    is_adjustable = worker_resource.fixed_share is None and worker_resource.cap is None
    if is_adjustable and is_shared_resource(worker_resource, allocatable):
        missing_worker_count = min_worker_count - sum(not other.refused for other in workers)
        workers += [worker] * missing_worker_count
    allocation = None
    if has_host_limits(worker, resource, allocatable):
        # The worker's own readings are the most recent.
        cgroup_limits = get_cgroup_limits(view, resource) | dict(get_bounding_cgroups(worker_resource, allocatable))
        allocation = allocate_host(view, resource, workers, cgroup_limits=cgroup_limits).get(worker.key)
    if allocation is None:
        allocation = allocate_node(present_view, resource, workers)
    if shared_limit is None:
        return allocation
    peer_resources = _list_peer_resources(worker, resource, workers, allocatable=allocatable)
    limited_allocation = allocate_capacity(shared_limit, peer_resources)
    if not limited_allocation.worker_count or limited_allocation.fair_share >= allocation.fair_share:
        return allocation
    return replace(
        allocation,
        shareable_capacity=limited_allocation.shareable_capacity,
        worker_count=limited_allocation.worker_count,
        fair_share=limited_allocation.fair_share,
    )


def _list_peer_resources(
    worker: Worker, resource: Resource, workers: list[Worker], *, allocatable: int
) -> list[WorkerResource]:
    """Return `resource` of each of `workers` to which the shared limit of `worker` applies."""
    worker_resource = worker.resources[resource]
    if has_shared_cgroup(worker_resource, allocatable):
        peers = [peer for peer in workers if peer.resources[resource].cgroup_id == worker_resource.cgroup_id]
    else:
        peers = [peer for peer in workers if get_effective_limit(peer.resources[resource], allocatable) is None]
    if resource is CPU:
        peers = [peer for peer in peers if peer.cpuset == worker.cpuset]
    return [peer.resources[resource] for peer in peers if not peer.refused]


class NodeAllocator:
    """Caches the allocations of one view, so that evaluating all of its workers takes linear time."""

    def __init__(self, view: NodeView) -> None:
        self.view = view
        self.workers = {worker.key: worker for worker in view.workers}
        self._active_worker_count = sum(not worker.refused for worker in view.workers)
        self._allocations: dict[object, Allocation] = {}
        self._cgroup_limits: dict[Resource, dict[str, int]] = {}
        self._host_allocations: dict[tuple[Resource, CgroupLimits], dict[str, Allocation]] = {}
        self._oversold_amounts: dict[Resource, int] = {}
        self._overcommit_flags: dict[Resource, bool] = {}
        self._allocators_by_capacity: dict[ResourcePair[int], NodeAllocator] = {}
        self._results_by_worker: dict[Hashable, object] = {}

    def limit_to_host(self, host_capacity: ResourcePair[int]) -> NodeAllocator:
        """Return an allocator whose allocatable is at most each nonzero amount of `host_capacity`."""
        if not any(host_capacity):
            return self
        allocatable = self.view.allocatable
        capacity = map_resources(
            lambda resource: min(host_capacity[resource] or allocatable[resource], allocatable[resource])
        )
        if capacity == allocatable:
            return self
        if capacity not in self._allocators_by_capacity:
            # A worker can report any number of capacities, so the cache is bounded.
            if len(self._allocators_by_capacity) > len(self.workers):
                self._allocators_by_capacity.clear()
            self._allocators_by_capacity[capacity] = NodeAllocator(replace(self.view, allocatable=capacity))
        return self._allocators_by_capacity[capacity]

    def get_node_allocation(self, resource: Resource) -> Allocation:
        """Return the allocation of `resource` among the view's workers."""
        if resource not in self._allocations:
            self._allocations[resource] = allocate_node(self.view, resource, self.view.workers)
        return self._allocations[resource]

    def get_worker_allocation(
        self, resource: Resource, worker: Worker, min_worker_count: int = 0, *, shared_limit: int | None = None
    ) -> Allocation:
        """Return the result of `compute_worker_allocation`, cached if `worker` matches its entry in the view."""
        worker_resource = worker.resources[resource]
        entry = self.workers.get(worker.key)
        matches_view = entry is not None and not entry.refused and entry.resources[resource] == worker_resource
        if shared_limit is not None or not matches_view:
            return compute_worker_allocation(
                self.view, resource, worker, min_worker_count=min_worker_count, shared_limit=shared_limit
            )
        if min_worker_count <= self._active_worker_count:
            if has_host_limits(worker, resource, self.view.allocatable[resource]):
                return self._get_host_allocation(resource, worker)
            return self.get_node_allocation(resource)
        cache_key = (resource, worker_resource, worker.cpuset, min_worker_count)
        if cache_key not in self._allocations:
            self._allocations[cache_key] = compute_worker_allocation(
                self.view, resource, worker, min_worker_count=min_worker_count
            )
        return self._allocations[cache_key]

    def compute_for_worker[T](
        self, function: Callable[..., T], resource: Resource, worker: Worker, **options: Hashable
    ) -> T:
        """Return `function(view, resource, worker, **options)`, which must not depend on the worker's key or name.

        The view's workers that are equal in all other fields share one call.
        """
        if worker != self.workers.get(worker.key):
            return function(self.view, resource, worker, **options)
        cache_key = (function, resource, replace(worker, key="", name=""), *options.items())
        if cache_key not in self._results_by_worker:
            self._results_by_worker[cache_key] = function(self.view, resource, worker, **options)
        return cast(T, self._results_by_worker[cache_key])

    def _get_host_allocation(self, resource: Resource, worker: Worker) -> Allocation:
        """Return the allocation of a host worker. Workers that have read the same limits share one cache entry."""
        if resource not in self._cgroup_limits:
            self._cgroup_limits[resource] = get_cgroup_limits(self.view, resource)
        cgroup_limits = self._cgroup_limits[resource]
        worker_cgroups = get_bounding_cgroups(worker.resources[resource], self.view.allocatable[resource])
        differing_limits = tuple(cgroup for cgroup in worker_cgroups if cgroup not in cgroup_limits.items())
        cache_key = (resource, differing_limits)
        if cache_key not in self._host_allocations:
            self._host_allocations[cache_key] = allocate_host(
                self.view, resource, self.view.workers, cgroup_limits=cgroup_limits | dict(differing_limits)
            )
        return self._host_allocations[cache_key].get(worker.key) or self.get_node_allocation(resource)

    def get_capacity(self, resource: Resource, worker: Worker, min_worker_count: int = 0) -> int:
        """Return the amount of `resource` that is allocated to `worker`."""
        worker_resource = worker.resources[resource]
        if worker_resource.fixed_share is None:
            allocation = self.get_worker_allocation(resource, worker, min_worker_count)
        else:
            allocation = self.get_node_allocation(resource)
        return get_allocated_capacity(worker_resource, self.view.allocatable[resource], allocation)

    def get_oversold_amount(self, resource: Resource) -> int:
        """Return the amount by which fixed shares exceed what workers' limits and all other requests leave."""
        if resource not in self._oversold_amounts:
            self._oversold_amounts[resource] = _compute_oversold_amount(self.view, resource)
        return self._oversold_amounts[resource]

    def is_overcommitted_by_shares(self, resource: Resource) -> bool:
        """Return whether `resource` is oversold because workers took slots that were not free."""
        if resource not in self._overcommit_flags:
            is_oversold = self.get_oversold_amount(resource) > 0
            self._overcommit_flags[resource] = is_oversold and _has_excess_shares(self.view, resource)
        return self._overcommit_flags[resource]

    def get_total_limits(self, resource: Resource) -> int:
        """Return the workers' dedicated capacity, in which overcommitted limits count in full."""
        allocation = self.get_node_allocation(resource)
        return max(allocation.dedicated_capacity, allocation.overcommitted_limits)

    def is_overcommitted_by_limits(self, resource: Resource) -> bool:
        """Return whether the workers' dedicated capacity exceeds the node's allocatable `resource`."""
        return self.get_total_limits(resource) > self.view.allocatable[resource]


def _has_excess_shares(view: NodeView, resource: Resource) -> bool:
    """Return whether the fixed shares alone exceed the node, or one namespace holds more than all of its slots."""
    total_share = 0
    held_fractions: dict[str, float] = defaultdict(float)
    for worker in view.workers:
        share = worker.resources[resource].fixed_share
        if share and worker.slots and not worker.terminating:
            total_share += share
            held_fractions[worker.slot_group] += 1 / worker.slots
    largest_fraction = max(held_fractions.values(), default=0)
    return total_share > view.allocatable[resource] or largest_fraction > 1 + _ROUNDING_TOLERANCE


def _compute_oversold_amount(view: NodeView, resource: Resource) -> int:
    allocatable = view.allocatable[resource]
    active_workers = [worker for worker in view.workers if not (worker.waiting or worker.terminating)]
    unmet_requests = 0
    shares_above_requests = 0
    for worker in active_workers:
        worker_resource = worker.resources[resource]
        if worker.refused or get_effective_limit(worker_resource, allocatable) is not None:
            continue
        surplus = (worker_resource.fixed_share or 0) - worker_resource.request
        unmet_requests += max(0, -surplus)
        shares_above_requests += max(0, surplus)
    active_view = replace(view, workers=tuple(active_workers))
    if compute_overcommitted_limits(active_view, resource):
        # Overcommitted limits are reported as such, and guarantee only their requests.
        active_view = lower_limits(active_view, resource, 0)
    reserved = allocate_node(active_view, resource, active_view.workers).reserved
    reserved -= view.terminating_pod_requests[resource]
    excess = reserved + unmet_requests - allocatable
    return max(0, min(excess, shares_above_requests))
