"""Computes the capacity to grant for a registration request: never more than the allocation rule gives."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from capacity_agent.core.allocation.host_capacity import scale_min_share
from capacity_agent.core.allocation.node_allocation import is_shared_resource
from capacity_agent.core.allocation.node_allocator import NodeAllocator
from capacity_agent.core.allocation.slot_allocation import SlotState, compute_slot, get_unallocated_capacity
from capacity_agent.core.model.decision import Outcome, Policy
from capacity_agent.core.model.node_view import NodeView, SlotCount, Worker
from capacity_agent.core.model.worker_status import WorkerStatus
from capacity_agent.core.resources.amounts import RESOURCES, UNSET, ZERO, Resource, ResourcePair
from capacity_agent.registry.state.registration import Registration, apply_request


class GrantContext(Struct, frozen=True, gc=False):
    """The registry's own data about the worker that sends a registration request."""

    allocator: NodeAllocator
    worker: Worker  # before any request is applied
    slot_count: SlotCount
    is_recovering: bool  # The worker runs on a fixed share that the database has lost.


def compute_grant(
    registration: Registration, context: GrantContext, statuses: Mapping[str, WorkerStatus]
) -> tuple[Registration, str]:
    """Return `registration` with `granted` and `fixed_share` set, and why its fixed share must wait, or ""."""
    request = registration.request
    resource_decisions = request.decision.resources
    if request.decision.outcome is not Outcome.REGISTER or resource_decisions is None:
        return registration, ""
    view = context.allocator.view
    min_worker_count = request.policy.workers_per_node
    worker = apply_request(context.worker, request, registration.fixed_share)
    is_recovering_remainder = context.is_recovering and registration.partially_recovered
    contexts = _list_grant_contexts(context, request.decision.host_capacity)
    granted = ZERO
    fixed_share = UNSET
    wait_reason = ""
    for resource in RESOURCES:
        worker_resource = worker.resources[resource]
        requested = resource_decisions[resource].value or 0
        share = worker_resource.fixed_share
        needs_slot = resource_decisions[resource].fixed and (share is None or is_recovering_remainder)
        if needs_slot and is_shared_resource(worker_resource, view.allocatable[resource]):
            # A slot that is not free has a capacity of 0, so the minimum has its wait reason.
            available, slot_wait_reason = min(
                _compute_available_share(
                    context=entry, resource=resource, worker=worker, policy=request.policy, statuses=statuses
                )
                for entry in contexts
            )
            wait_reason = wait_reason or slot_wait_reason
            share = min(requested, available)
        else:
            available = min(entry.allocator.get_capacity(resource, worker, min_worker_count) for entry in contexts)
        granted = granted.with_value(resource, min(requested, available))
        fixed_share = fixed_share.with_value(resource, share)
    slot_count = registration.slot_count
    if fixed_share != registration.fixed_share:
        slot_count = replace(context.slot_count, pending="", remedy="", min_share=ZERO)
    registration = replace(
        registration,
        granted=granted,
        fixed_share=fixed_share,
        slot_count=slot_count,
        partially_recovered=context.is_recovering and granted != request.decision.capacity,
    )
    return registration, wait_reason


def _list_grant_contexts(context: GrantContext, host_capacity: ResourcePair[int]) -> list[GrantContext]:
    """Return `context`, and a copy for the smaller host that the worker reports, if any. A grant must fit both."""
    host_allocator = context.allocator.limit_to_host(host_capacity)
    if host_allocator is context.allocator:
        return [context]
    slot_count = scale_min_share(context.slot_count, context.allocator.view, host_allocator.view)
    return [context, replace(context, allocator=host_allocator, slot_count=slot_count)]


def _compute_available_share(
    *,
    context: GrantContext,
    resource: Resource,
    worker: Worker,
    policy: Policy,
    statuses: Mapping[str, WorkerStatus],
) -> tuple[int, str]:
    """Return the largest fixed share of `resource` for `worker`, and why the worker must wait for it, or ""."""
    view = context.allocator.view
    slot = compute_slot(view, resource, worker, policy=policy, slot_count=context.slot_count)
    if context.is_recovering:
        # A recovered share may exceed the current slot size, but takes nothing that another worker was granted.
        unallocated = get_unallocated_capacity(
            view=view,
            resource=resource,
            worker=worker,
            get_reservation=lambda other: max(
                statuses[other.key].capacity[resource], other.resources[resource].request
            ),
        )
        return max(slot.capacity, unallocated), ""
    if context.slot_count.pending:
        return slot.capacity, context.slot_count.pending
    if slot.state is not SlotState.FREE:
        return slot.capacity, f"{view.name} has no free slot"
    return slot.capacity, ""


def takes_share(registration: Registration, worker: Worker, view: NodeView) -> bool:
    """Return whether `registration` has a fixed share, or more than the pod's request of a shared resource."""
    return registration.holds_share or any(
        registration.granted[resource] > worker.resources[resource].request
        for resource in RESOURCES
        if is_shared_resource(worker.resources[resource], view.allocatable[resource])
    )
