"""The size of a worker's slot, and whether it is free. The sidecar, the registry and `audit` all compute it here."""

from collections import defaultdict
from collections.abc import Callable
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from capacity_agent.core.allocation.node_allocation import (
    Allocation,
    get_allocated_capacity,
    is_shared_resource,
    lower_limits,
)
from capacity_agent.core.allocation.node_allocator import compute_worker_allocation
from capacity_agent.core.model.decision import Policy
from capacity_agent.core.model.node_view import NodeView, SlotCount, Worker
from capacity_agent.core.resources.amounts import RESOURCES, ZERO, Resource, subtract_resources

# This fraction of a slot is taken at once, so that a small pod that is stuck terminating delays no worker.
_FULL_SLOT_FRACTION = 0.99
# The least fraction that is accepted in a vacant slot, and outside Kubernetes.
_MIN_SLOT_FRACTION = 2 / 3
_ROUNDING_TOLERANCE = 1e-9


class SlotState(Enum):
    """Whether a worker can take its slot."""

    FREE = auto()
    RELEASING = auto()  # It will be free when the node's terminating pods are deleted.
    FULL = auto()


class Slot(Struct, frozen=True, gc=False):
    """One resource of a worker's slot."""

    allocation: Allocation
    size: int
    state: SlotState
    capacity: int = 0  # The fixed share to take now. 0 unless the state is FREE.


def compute_slot(
    view: NodeView,
    resource: Resource,
    worker: Worker,
    *,
    policy: Policy,
    slot_count: SlotCount,
    shared_limit: int | None = None,
) -> Slot:
    """Return the slot of `worker`. Its size ignores the shares that are held, which only decide its state."""
    allocation = compute_slot_allocation(
        view, resource, worker, min_worker_count=policy.workers_per_node, shared_limit=shared_limit
    )
    request = worker.resources[resource].request
    size = max(allocation.fair_share, request)
    min_share = slot_count.min_share[resource]
    if slot_count.overcommit:
        return Slot(allocation=allocation, size=size, state=SlotState.FREE, capacity=max(size, min_share))
    # The API server rejects a limit that is below the request.
    min_capacity = max(min_share, min(size, policy.minimum[resource]), request if policy.set_limits[resource] else 0)
    query = _SlotQuery(
        resource=resource,
        worker=worker,
        allocation=allocation,
        size=size,
        min_share=min_share,
        min_capacity=min_capacity,
        shared_limit=shared_limit,
    )
    capacity = query.get_capacity(view)
    if capacity is None or capacity < size * _FULL_SLOT_FRACTION:
        remaining_workers = [other for other in view.workers if not other.terminating]
        later_capacity = query.get_capacity(_remove_terminating_requests(view, remaining_workers))
        if later_capacity is not None and (capacity is None or later_capacity > capacity):
            return Slot(allocation, size, SlotState.RELEASING)
    if capacity is None:
        return Slot(allocation, size, SlotState.FULL)
    return Slot(allocation=allocation, size=size, state=SlotState.FREE, capacity=capacity)


def is_node_full(view: NodeView, worker: Worker, *, policy: Policy, slot_count: SlotCount) -> bool:
    """Return whether `worker` gets no slot on the node, even after the terminating pods are deleted."""
    return any(
        compute_slot(view, resource, worker, policy=policy, slot_count=slot_count).state is SlotState.FULL
        for resource in RESOURCES
        if policy.has_fixed_share(resource)
        and is_shared_resource(worker.resources[resource], view.allocatable[resource])
    )


class _SlotQuery(Struct, frozen=True, gc=False):
    resource: Resource
    worker: Worker
    allocation: Allocation
    size: int
    min_share: int
    min_capacity: int
    shared_limit: int | None

    def get_capacity(self, view: NodeView) -> int | None:
        """Return the share that the worker can take in `view`, or None if that is too small."""
        capacity = min(self.size, self._get_free_capacity(view))
        min_fraction = _FULL_SLOT_FRACTION if self.worker.slots else _MIN_SLOT_FRACTION
        if capacity < max(self.size, self.min_share) and (held_shares := self._list_shares_beside_vacancy(view)):
            # The scheduler has since given a part of the vacant slot to other pods. A successor starts regardless.
            target = max(self.size, min(self.min_share, *held_shares))
            view_without_others = replace(view, other_pod_requests=view.terminating_pod_requests)
            capacity = min(target, self._get_free_capacity(view_without_others))
            min_fraction = _MIN_SLOT_FRACTION
        return capacity if capacity >= max(self.size * min_fraction, self.min_capacity) else None

    def _get_free_capacity(self, view: NodeView) -> int:
        return get_free_slot_capacity(
            view, self.resource, self.worker, slot_allocation=self.allocation, shared_limit=self.shared_limit
        )

    def _list_shares_beside_vacancy(self, view: NodeView) -> list[int]:
        """Return the shares that the worker's group holds on the node, or [] unless they leave it a whole slot."""
        worker = self.worker
        if not worker.slots:
            return []
        shares = []
        held_fraction = 1 / worker.slots
        for other in view.workers:
            share = other.resources[self.resource].fixed_share
            if share and other.slot_group == worker.slot_group and other.key != worker.key:
                shares.append(share)
                held_fraction += 1 / (other.slots or worker.slots)
        return shares if held_fraction <= 1 + _ROUNDING_TOLERANCE else []


def compute_slot_allocation(
    view: NodeView, resource: Resource, worker: Worker, *, min_worker_count: int, shared_limit: int | None = None
) -> Allocation:
    """Return the node's allocation as if no pod were terminating, no share were held, and every slot were in use.

    Each slot of the worker's own group is filled with a copy of the worker, so every pod takes an equal part of the
    node whatever its other containers request.
    """
    worker = worker.with_fixed_share(resource, None)
    groups: dict[str, list[Worker]] = defaultdict(list)
    for other in view.workers:
        if other.key != worker.key and not (other.refused and other.slot_group):
            groups[other.slot_group].append(other)
    peers = [peer for peer in groups.pop(worker.slot_group, ()) if not peer.terminating] if worker.slots else []
    other_workers = [other for other in groups.pop("", ()) if not other.terminating]
    # workers-per-node counts the workers of all groups, and the allocation adds those that are absent.
    is_count_explicit = min_worker_count >= worker.slots
    for members in groups.values():
        other_workers += _fill_group(members, only_present=is_count_explicit and min_worker_count > 0)
    other_workers = [other.with_fixed_share(resource, None) for other in other_workers]
    peer_count = max(0, worker.slots - 1)
    if is_count_explicit:
        peer_count = min(peer_count, len(peers))

    def allocate_shares(large_peers: list[Worker]) -> Allocation:
        copies = [replace(worker, key="")] * (peer_count - len(large_peers))
        return compute_worker_allocation(
            view=_remove_terminating_requests(view, other_workers + large_peers + copies),
            resource=resource,
            worker=worker,
            min_worker_count=min_worker_count,
            shared_limit=shared_limit,
        )

    allocation = allocate_shares([])
    # A peer whose request exceeds a slot takes its request, which leaves less for each other slot.
    size = max(allocation.fair_share, worker.resources[resource].request)
    large_peers = [peer for peer in peers if peer.slots and peer.resources[resource].request > size]
    if not large_peers:
        return allocation
    return allocate_shares([peer.with_fixed_share(resource, None) for peer in large_peers[:peer_count]])


def _fill_group(members: list[Worker], *, only_present: bool) -> list[Worker]:
    """Return the workers that stand for another group's slots on the node."""
    present = [member for member in members if not member.terminating]
    if only_present:
        return present
    # A waiting worker has the group's newest count. Among the others, the largest count is the safest.
    example = max(members, key=lambda member: (member.waiting, member.slots))
    return [replace(example, key="")] * example.slots or present


def get_free_slot_capacity(
    view: NodeView, resource: Resource, worker: Worker, *, slot_allocation: Allocation, shared_limit: int | None = None
) -> int:
    """Return the capacity that is free after reserving one slot for each worker whose share can shrink.

    A worker of the same group that has a limit and no fixed share is charged at most one slot. Otherwise a roll-out
    from limits that total more than the node could never begin.
    """

    def limit_to_slot(other: Worker) -> Worker:
        other_resource = other.resources[resource]
        if other.slot_group != worker.slot_group or other_resource.fixed_share is not None:
            return other
        if (other_resource.limit or 0) <= slot_allocation.fair_share:
            return other
        limit = max(slot_allocation.fair_share, other_resource.request, 1)
        return other.with_resource(resource, replace(other_resource, limit=limit, charged_limit=0))

    def get_reservation(other: Worker) -> int:
        return get_allocated_capacity(other.resources[resource], view.allocatable[resource], slot_allocation)

    if slot_allocation.overcommitted_limits:
        view = lower_limits(view, resource, slot_allocation.fair_share)
    if worker.slot_group:
        view = replace(view, workers=tuple(map(limit_to_slot, view.workers)))
    return get_unallocated_capacity(view, resource, worker, get_reservation=get_reservation, shared_limit=shared_limit)


def get_unallocated_capacity(
    view: NodeView,
    resource: Resource,
    worker: Worker,
    *,
    get_reservation: Callable[[Worker], int],
    shared_limit: int | None = None,
) -> int:
    """Return the largest fixed share available to `worker`.

    `get_reservation` gives the amount to reserve for each worker without one. Workers that wait for a slot get none.
    """
    other_workers = []
    is_within_requests = True
    for other in view.workers:
        other_resource = other.resources[resource]
        if other.key == worker.key or (other.waiting and other_resource.fixed_share is None):
            continue
        if not other.refused and is_shared_resource(other_resource, view.allocatable[resource]):
            share = get_reservation(other) if other_resource.fixed_share is None else other_resource.fixed_share
            is_within_requests &= share <= other_resource.request
            other = other.with_fixed_share(resource, share)
        other_workers.append(other)
    # Without a request, the worker's fair share is exactly the remainder.
    worker_resource = worker.resources[resource]
    allocation = compute_worker_allocation(
        view=replace(view, workers=tuple(other_workers)),
        resource=resource,
        worker=worker.with_resource(resource, replace(worker_resource, fixed_share=None, request=0)),
        min_worker_count=0,
        shared_limit=shared_limit,
    )
    # The scheduler has checked that the requests fit, even where limits total more than the node.
    return max(allocation.fair_share, worker_resource.request) if is_within_requests else allocation.fair_share


def _remove_terminating_requests(view: NodeView, workers: list[Worker]) -> NodeView:
    """Return `view` with `workers`, and without the requests of terminating pods that are not workers."""
    return replace(
        view,
        workers=tuple(workers),
        other_pod_requests=subtract_resources(view.other_pod_requests, view.terminating_pod_requests),
        terminating_pod_requests=ZERO,
    )
