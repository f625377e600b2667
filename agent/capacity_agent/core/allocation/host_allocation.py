"""Allocates a machine outside Kubernetes, whose workers may share cgroups and cpusets."""

from collections.abc import Sequence

from msgspec.structs import replace

from capacity_agent.core.allocation.max_min_fairness import SharedLimit, allocate_max_min_fair
from capacity_agent.core.allocation.node_allocation import (
    Allocation,
    allocate_node,
    get_bounding_cgroups,
    has_shared_cgroup,
    is_shared_resource,
)
from capacity_agent.core.model.identity import MAX_NAME_LENGTH
from capacity_agent.core.model.node_view import NodeView, Worker, WorkerResource
from capacity_agent.core.resources.amounts import CPU, Resource
from capacity_agent.core.resources.cpusets import count_millicores, find_enclosing_masks, parse_cpu_mask


def has_host_limits(worker: Worker, resource: Resource, allocatable: int) -> bool:
    """Return whether a cgroup or a cpuset limits `worker`. Only workers outside Kubernetes report them."""
    return has_shared_cgroup(worker.resources[resource], allocatable) or (resource is CPU and bool(worker.cpuset))


def get_cgroup_limits(view: NodeView, resource: Resource) -> dict[str, int]:
    """Return the limit of each cgroup in `view`, by cgroup ID.

    If workers report different limits, the larger is used, because it leaves less of the parent cgroup.
    """
    limits: dict[str, int] = {}
    for worker in view.workers:
        for cgroup_id, limit in get_bounding_cgroups(worker.resources[resource], view.allocatable[resource]):
            limits[cgroup_id] = max(limit, limits.get(cgroup_id, 0))
    return limits


def allocate_host(
    view: NodeView, resource: Resource, workers: Sequence[Worker], *, cgroup_limits: dict[str, int]
) -> dict[str, Allocation]:
    """Return the allocation of each worker's bottleneck (a cgroup, a cpuset or the machine), by worker key."""
    allocatable = view.allocatable[resource]
    node_allocation = allocate_node(view, resource, workers)
    workers = [
        worker
        for worker in workers
        if not worker.refused and is_shared_resource(worker.resources[resource], allocatable)
    ]
    machine = SharedLimit(node_allocation.shareable_capacity)
    cgroups = {cgroup_id: SharedLimit(limit) for cgroup_id, limit in cgroup_limits.items()}
    masks = [_get_cpu_mask(worker) if resource is CPU else 0 for worker in workers]
    enclosing_masks = find_enclosing_masks(
        frozenset(mask for mask in masks if 0 < count_millicores(mask) < allocatable)
    )
    cpusets = {mask: SharedLimit(count_millicores(mask)) for mask in set().union(*enclosing_masks.values())}

    def list_limits(worker_resource: WorkerResource, mask: int) -> list[SharedLimit]:
        limits = [cgroups[cgroup_id] for cgroup_id, _ in get_bounding_cgroups(worker_resource, allocatable)]
        # Cgroup limits apply even if their sum exceeds the machine. The machine's limit already excludes fixed shares.
        if not limits and worker_resource.fixed_share is None:
            limits.append(machine)
        for enclosing_mask in enclosing_masks.get(mask, ()):
            if cpusets[enclosing_mask].limit < allocatable:
                limits.append(cpusets[enclosing_mask])
        return limits

    def build_allocation(bottleneck: SharedLimit | None) -> Allocation:
        if bottleneck is None:
            return node_allocation
        base = node_allocation if bottleneck is machine else Allocation(total_capacity=bottleneck.limit)
        return replace(
            base,
            dedicated_capacity=base.dedicated_capacity + bottleneck.allocated,
            shareable_capacity=bottleneck.shareable_capacity,
            worker_count=bottleneck.sharing_worker_count,
            fair_share=bottleneck.fair_share,
        )

    worker_limits = [
        (worker.resources[resource].fixed_share, list_limits(worker.resources[resource], mask))
        for worker, mask in zip(workers, masks, strict=True)
    ]
    bottlenecks = allocate_max_min_fair(worker_limits)
    return {worker.key: build_allocation(bottlenecks.get(index)) for index, worker in enumerate(workers)}


def _get_cpu_mask(worker: Worker) -> int:
    """Return the mask of the worker's cpuset, or 0 if the list has the maximum length and so may be truncated."""
    return parse_cpu_mask(worker.cpuset) if len(worker.cpuset) < MAX_NAME_LENGTH else 0
