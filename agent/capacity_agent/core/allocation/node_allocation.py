"""Allocates a node among its workers. The sidecar and the registry share these functions, so their results agree."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from capacity_agent.core.model.decision import Policy
from capacity_agent.core.model.node_view import CgroupLimits, NodeView, Source, Worker, WorkerResource
from capacity_agent.core.resources.amounts import Resource, min_optional

_DEFAULT_MINIMUM = Policy().minimum


class Allocation(Struct, frozen=True, gc=False):
    """The allocation of one resource of a node, or of a cgroup that workers share."""

    total_capacity: int
    other_pod_requests: int = 0  # includes refused workers
    overhead: int = 0  # the requests of worker pods' other containers, and pod overhead
    dedicated_capacity: int = 0  # the capacity of workers that have a limit, a fixed share or a binding cap
    shareable_capacity: int = 0
    worker_count: int = 0  # the number of workers that share `shareable_capacity`
    fair_share: int = 0
    # The total of the workers' limits if they overcommit the node. Those above `fair_share` then count as shares.
    overcommitted_limits: int = 0

    @property
    def reserved(self) -> int:
        """The capacity that is not shareable. It may exceed `total_capacity`."""
        return self.other_pod_requests + self.overhead + self.dedicated_capacity


def get_effective_limit(worker_resource: WorkerResource, allocatable: int) -> int | None:
    """Return the capacity that the worker's limit allows, or None if the limit is unset or at least `allocatable`."""
    limit = worker_resource.limit
    if limit is None or limit >= allocatable:
        return None
    if worker_resource.source is Source.POD_LIMIT:
        return max(0, limit - worker_resource.other_container_requests)
    return limit


def get_charged_limit(worker_resource: WorkerResource, allocatable: int) -> int | None:
    """Return the effective limit that the node is charged, which during a resize is the higher of the two limits."""
    if worker_resource.charged_limit:
        worker_resource = replace(worker_resource, limit=worker_resource.charged_limit)
    return get_effective_limit(worker_resource, allocatable)


def is_shared_resource(worker_resource: WorkerResource, allocatable: int) -> bool:
    """Return whether the worker shares the resource: the whole node's, or outside Kubernetes a cgroup's."""
    return bool(worker_resource.cgroup_id) or get_effective_limit(worker_resource, allocatable) is None


def compute_fair_share(shareable_capacity: int, requests: Sequence[int]) -> int:
    """Return the largest share for which the sum of max(share, request) fits in `shareable_capacity`, or 0."""
    worker_count = len(requests)
    for request in sorted(requests, reverse=True):
        fair_share = shareable_capacity // worker_count
        if request <= fair_share:
            return fair_share
        shareable_capacity -= request
        worker_count -= 1
    return 0


def _apply_cap(amount: int, worker_resource: WorkerResource) -> int:
    return amount if worker_resource.cap is None else min(amount, worker_resource.cap)


def allocate_capacity(
    total_capacity: int,
    worker_resources: list[WorkerResource],
    *,
    other_pod_requests: int = 0,
    overhead: int = 0,
    dedicated_capacity: int = 0,
) -> Allocation:
    """Allocate `total_capacity` among `worker_resources`, after subtracting the other amounts and the fixed shares.

    A binding cap raises the other workers' fair share, which can make another cap binding.
    """
    # Reserve the full fixed share: the worker can withdraw its lower cap.
    dedicated_capacity += sum(entry.fixed_share or 0 for entry in worker_resources)
    sharing = [entry for entry in worker_resources if entry.fixed_share is None]
    fair_share = 0
    while True:
        shareable_capacity = max(0, total_capacity - other_pod_requests - overhead - dedicated_capacity)
        if sharing:
            fair_share = compute_fair_share(shareable_capacity, [entry.request for entry in sharing])
        uncapped = [entry for entry in sharing if entry.cap is None or entry.cap > max(fair_share, entry.request)]
        if len(uncapped) == len(sharing):
            return Allocation(
                total_capacity=total_capacity,
                other_pod_requests=other_pod_requests,
                overhead=overhead,
                dedicated_capacity=dedicated_capacity,
                shareable_capacity=shareable_capacity,
                worker_count=len(sharing),
                fair_share=fair_share,
            )
        dedicated_capacity += sum(entry.cap or 0 for entry in sharing) - sum(entry.cap or 0 for entry in uncapped)
        sharing = uncapped


def compute_overcommitted_limits(view: NodeView, resource: Resource) -> int:
    """Return the total of the workers' limits if it leaves a node-wide worker less than its request or the minimum.

    Return 0 otherwise, or if no limit exceeds its request. Only the pods' specs count, so that no worker can end the
    overcommit, and thereby shrink its neighbours, by what it registers.
    """
    allocatable = view.allocatable[resource]
    total_limits = 0
    required = view.other_pod_requests[resource]
    has_node_wide_worker = False
    has_limit_above_request = False
    for worker in view.workers:
        entry = worker.resources[resource]
        if entry.cgroup_id or (worker.refused and worker.slot_group):
            continue
        required += entry.other_container_requests + entry.overhead
        limit = None if entry.limit is None else get_charged_limit(entry, allocatable)
        if limit is None:
            has_node_wide_worker = True
            required += max(entry.request, _DEFAULT_MINIMUM[resource])
        else:
            has_limit_above_request |= limit > entry.request
            total_limits += limit
    is_overcommitted = has_node_wide_worker and has_limit_above_request and required + total_limits > allocatable
    return total_limits if is_overcommitted else 0


def lower_limits(view: NodeView, resource: Resource, fair_share: int) -> NodeView:
    """Return `view` with each worker's limit lowered to `fair_share`, or to its request if that is more."""

    def lower_limit(worker: Worker) -> Worker:
        entry = worker.resources[resource]
        limit = get_charged_limit(entry, view.allocatable[resource])
        if limit is None:
            return worker
        limit = min(limit, max(fair_share, entry.request))
        return worker.with_resource(
            resource, replace(entry, limit=limit, source=Source.CONTAINER_LIMIT, charged_limit=0)
        )

    return replace(view, workers=tuple(map(lower_limit, view.workers)))


def allocate_node(view: NodeView, resource: Resource, workers: Sequence[Worker]) -> Allocation:
    """Allocate `resource` of the node among `workers`. `view.workers` only decides whether limits overcommit it."""
    allocatable = view.allocatable[resource]
    overcommitted_limits = compute_overcommitted_limits(view, resource)
    other_pod_requests = view.other_pod_requests[resource]
    overhead = 0
    dedicated_capacity = 0
    sharing_resources: list[WorkerResource] = []
    # For each outermost cgroup and its limit, the limits of the workers' cgroups within it.
    nested_limits: dict[tuple[str, int], dict[str, int]] = {}
    for worker in workers:
        worker_resource = worker.resources[resource]
        if worker.refused:
            other_pod_requests += worker_resource.pod_request
            continue
        overhead += worker_resource.other_container_requests + worker_resource.overhead
        limit = get_charged_limit(worker_resource, allocatable)
        if limit is None:
            if worker_resource.charged_limit:
                worker_resource = _reserve_lower_limit(worker_resource, allocatable)
            sharing_resources.append(worker_resource)
        elif worker_resource.cgroup_id:
            outermost_cgroup = get_bounding_cgroups(worker_resource, allocatable)[-1]
            nested_limits.setdefault(outermost_cgroup, {})[worker_resource.cgroup_id] = limit
        elif overcommitted_limits:
            sharing_resources.append(replace(worker_resource, cap=_apply_cap(limit, worker_resource), fixed_share=None))
        else:
            dedicated_capacity += _apply_cap(limit, worker_resource)
    for (_, outer_limit), inner_limits in nested_limits.items():
        dedicated_capacity += min(outer_limit, sum(inner_limits.values()))
    allocation = allocate_capacity(
        allocatable,
        sharing_resources,
        other_pod_requests=other_pod_requests,
        overhead=overhead,
        dedicated_capacity=dedicated_capacity,
    )
    return replace(allocation, overcommitted_limits=overcommitted_limits)


def _reserve_lower_limit(worker_resource: WorkerResource, allocatable: int) -> WorkerResource:
    """Return a copy with a share of at least the lower limit, for a resize to or from a node-wide limit."""
    lower_limit = get_effective_limit(worker_resource, allocatable) or 0
    fixed_share = worker_resource.fixed_share
    if fixed_share:
        fixed_share = max(fixed_share, lower_limit)
    return replace(worker_resource, request=max(worker_resource.request, lower_limit), fixed_share=fixed_share)


def get_bounding_cgroups(worker_resource: WorkerResource, allocatable: int) -> CgroupLimits:
    """Return a host worker's cgroups whose limits are below `allocatable`, from innermost to outermost."""
    if not has_shared_cgroup(worker_resource, allocatable):
        return ()
    cgroups = ((worker_resource.cgroup_id, worker_resource.limit or 0), *worker_resource.parent_cgroups)
    return tuple((cgroup_id, limit) for cgroup_id, limit in cgroups if limit < allocatable)


def has_shared_cgroup(worker_resource: WorkerResource, allocatable: int) -> bool:
    """Return whether the effective limit comes from a host cgroup, which other workers may share."""
    return bool(worker_resource.cgroup_id) and get_effective_limit(worker_resource, allocatable) is not None


def get_allocated_capacity(worker_resource: WorkerResource, allocatable: int, allocation: Allocation) -> int:
    """Return one worker's capacity under `allocation`, which must include that worker."""
    limit = get_effective_limit(worker_resource, allocatable)
    if not is_shared_resource(worker_resource, allocatable):
        capacity = limit or 0
    elif worker_resource.fixed_share is None:
        capacity = max(allocation.fair_share, worker_resource.request)
    else:
        capacity = min_optional(worker_resource.fixed_share, limit) or 0
    return _apply_cap(capacity, worker_resource)
