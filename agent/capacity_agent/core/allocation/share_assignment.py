"""Step 6 of the rule: assigns a worker its share of an allocation, either adjustable or fixed as a slot."""

from msgspec.structs import replace

from capacity_agent.core.allocation.evaluation_context import EvaluationContext, PartialDecision
from capacity_agent.core.allocation.node_allocation import Allocation, get_allocated_capacity
from capacity_agent.core.allocation.node_allocator import NodeAllocator
from capacity_agent.core.allocation.slot_allocation import Slot, SlotState, compute_slot, compute_slot_allocation
from capacity_agent.core.model.decision import Reason
from capacity_agent.core.model.node_view import Worker
from capacity_agent.core.resources.amounts import MEMORY, Resource, ResourcePair

# Runtimes round a CPU quota up to the next 10m, and the kernel rounds memory down to a page.
KERNEL_ROUNDING = ResourcePair(10, 4096)


def assign_share(
    allocator: NodeAllocator, context: EvaluationContext, resource: Resource, *, partial_decision: PartialDecision
) -> tuple[Worker, Allocation]:
    """Set the share, if any, in `partial_decision`. Return the worker as allocated, and the allocation."""
    view = allocator.view
    worker_resource = context.worker.resources[resource]
    min_worker_count = context.policy.workers_per_node
    if partial_decision.value is not None and not worker_resource.cgroup_id:
        # The view does not show a value from a request or a cgroup. As a cap, it leaves more for the other workers.
        cap = None if partial_decision.source is worker_resource.source else partial_decision.value
        worker = context.worker.with_cap(resource, cap)
        return worker, allocator.get_worker_allocation(resource, worker, min_worker_count)
    worker = context.worker.with_cap(resource, None)
    shared_limit = context.observed.cgroup[resource].shared_limit
    holds_fixed_share = worker_resource.fixed_share is not None
    needs_fixed_share = context.policy.has_fixed_share(resource) and not context.running
    partial_decision.fixed = holds_fixed_share or needs_fixed_share
    slot = None
    if holds_fixed_share:
        allocation = allocator.compute_for_worker(
            compute_slot_allocation, resource, worker, min_worker_count=min_worker_count, shared_limit=shared_limit
        )
    elif needs_fixed_share:
        # These messages name the workload, which would prevent workers of different workloads from sharing a call.
        slot_count = replace(context.pod_info.slot_count, description="", remedy="")
        slot = allocator.compute_for_worker(
            compute_slot, resource, worker, policy=context.policy, slot_count=slot_count, shared_limit=shared_limit
        )
        allocation = slot.allocation
    else:
        allocation = allocator.get_worker_allocation(resource, worker, min_worker_count, shared_limit=shared_limit)
    partial_decision.value = get_allocated_capacity(worker.resources[resource], view.allocatable[resource], allocation)
    if holds_fixed_share:
        return worker, allocation
    partial_decision.contested = (
        partial_decision.node_wide or allocation.worker_count > 1 or allocation.dedicated_capacity > 0
    )
    if slot and partial_decision.reason is None:
        partial_decision.value = slot.capacity
        partial_decision.reason = _check_slot(slot, context, resource, is_contested=partial_decision.contested)
    if partial_decision.node_wide:
        partial_decision.value = _get_usable_share(context, resource, partial_decision.value)
    return worker, allocation


def _check_slot(slot: Slot, context: EvaluationContext, resource: Resource, *, is_contested: bool) -> Reason | None:
    """Return the reason why the worker cannot take `slot`, or None.

    The only worker in a cgroup needs no slot count, but other workers may still hold the parent cgroup's capacity.
    """
    slot_count = context.pod_info.slot_count
    if is_contested and not context.has_slot_count:
        return Reason.FIXED_SHARE
    if slot_count.pending:
        return Reason.COUNTING
    minimum = context.policy.minimum[resource]
    # Where the workload's other nodes meet the minimum, the pod waits to be replaced instead.
    if is_contested and max(slot.size, slot_count.min_share[resource]) < minimum:
        return Reason.BELOW_MINIMUM
    if slot.state is SlotState.RELEASING or context.worker.terminating:
        return Reason.TERMINATING_PODS
    return Reason.NO_SLOT if slot.state is SlotState.FULL else None


def _get_usable_share(context: EvaluationContext, resource: Resource, share: int) -> int:
    """Return `share` limited to the pod's machine. A memory limit is page-aligned, but at least the request."""
    share = min(share, context.observed.machine[resource] or share)
    if resource is not MEMORY or not context.policy.set_limits[resource]:
        return share
    page_aligned_share = share - share % KERNEL_ROUNDING[resource]
    request = context.worker.resources[resource].request
    return max(page_aligned_share, min(share, request))
