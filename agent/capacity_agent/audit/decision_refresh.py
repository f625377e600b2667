"""Updates a registered decision to the node's current state, for `explain --registry`."""

from msgspec.structs import replace

from capacity_agent.core.allocation.node_allocation import Allocation
from capacity_agent.core.allocation.node_allocator import NodeAllocator
from capacity_agent.core.allocation.slot_allocation import compute_slot_allocation
from capacity_agent.core.messages.decision_notes import ENFORCEMENT_UNKNOWN_PREFIX
from capacity_agent.core.model.decision import Decision, ResourceDecision
from capacity_agent.core.model.node_view import NodeView, Worker
from capacity_agent.core.resources.amounts import Resource, ResourcePair, map_resources


def refresh_allocation(decision: Decision, view: NodeView, worker_key: str) -> Decision:
    """Return `decision` with the allocation figures of `view`, or unchanged if `view` lacks the worker.

    A sidecar registers again only when its result changes, so the figures that it sent may be stale.
    """
    resource_decisions = decision.resources
    allocator = NodeAllocator(view).limit_to_host(decision.host_capacity)
    if resource_decisions is None or worker_key not in allocator.workers:
        return decision
    worker = allocator.workers[worker_key]

    def refresh_resource(resource: Resource) -> ResourceDecision:
        registered = resource_decisions[resource]
        allocation = _compute_allocation(allocator, worker, resource, registered=registered)
        has_fixed_share = bool(worker.resources[resource].fixed_share)
        return replace(
            registered,
            allocatable=allocator.view.allocatable[resource],
            reserved=allocation.reserved,
            other_pods=allocation.other_pod_requests,
            overhead=allocation.overhead,
            undivided=allocation.dedicated_capacity,
            pool=allocation.shareable_capacity,
            workers=allocation.worker_count,
            level=allocation.fair_share,
            oversold=allocator.get_oversold_amount(resource) if has_fixed_share else 0,
            overcommitted_limits=allocation.overcommitted_limits if registered.node_wide else 0,
            overcommit=has_fixed_share and allocator.is_overcommitted_by_shares(resource),
        )

    return replace(decision, resources=map_resources(refresh_resource))


def remove_enforcement_notes(decision: Decision) -> Decision:
    """Return `decision` without the notes on why a cgroup was not visible.

    A sidecar decides before its worker's container starts, so those notes become stale.
    """

    def filter_notes(resource_decision: ResourceDecision) -> ResourceDecision:
        notes = tuple(note for note in resource_decision.notes if not note.startswith(ENFORCEMENT_UNKNOWN_PREFIX))
        return replace(resource_decision, notes=notes)

    if decision.resources is None:
        return decision
    return replace(decision, resources=ResourcePair(*map(filter_notes, decision.resources)))


def _compute_allocation(
    allocator: NodeAllocator, worker: Worker, resource: Resource, *, registered: ResourceDecision
) -> Allocation:
    # The registry does not list a worker's --workers-per-node or its shared cgroup limit. `registered` implies both.
    has_shared_limit = 0 < registered.pool < registered.allocatable - registered.reserved
    shared_limit = registered.pool if has_shared_limit else None
    if registered.fixed:
        return compute_slot_allocation(
            view=allocator.view,
            resource=resource,
            worker=worker,
            min_worker_count=registered.workers,
            shared_limit=shared_limit,
        )
    has_min_worker_count = registered.workers > allocator.get_node_allocation(resource).worker_count
    return allocator.get_worker_allocation(
        resource=resource,
        worker=worker,
        min_worker_count=registered.workers if has_min_worker_count else 0,
        shared_limit=shared_limit,
    )
