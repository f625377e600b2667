"""The notes that qualify the decision for one resource."""

from collections.abc import Iterator

from capacity_agent.core.allocation.evaluation_context import EvaluationContext
from capacity_agent.core.allocation.node_allocation import get_effective_limit
from capacity_agent.core.allocation.node_allocator import NodeAllocator
from capacity_agent.core.messages.decision_messages import UNENFORCED_CAUSE
from capacity_agent.core.model.decision import ResourceDecision
from capacity_agent.core.model.node_view import Source, Worker
from capacity_agent.core.resources.amounts import Resource, format_quantity

ENFORCEMENT_UNKNOWN_PREFIX = "enforcement unknown: "


def build_notes(
    allocator: NodeAllocator,
    context: EvaluationContext,
    resource: Resource,
    *,
    worker: Worker,
    resource_decision: ResourceDecision,
    expected: int,
) -> tuple[str, ...]:
    """Return the notes for `resource_decision`. `expected` is the value that the downward API should report."""
    worker_resource = worker.resources[resource]
    policy = context.policy
    source = resource_decision.source
    reported = resource_decision.reported
    has_own_limit = not resource_decision.node_wide and not worker_resource.cgroup_id
    notes = list(_generate_runtime_notes(context, resource, resource_decision, has_own_limit=has_own_limit))
    if resource_decision.charged_limit:
        notes.append(_format_resize_note(resource, resource_decision))
    elif reported != expected or (has_own_limit and reported != worker_resource.limit):
        notes.append(f"the reported {format_quantity(resource, reported)} is not the effective limit")
    if not resource_decision.node_wide and allocator.is_overcommitted_by_limits(resource):
        notes.append(_format_overcommit_note(allocator, resource))
    if source is Source.NODE_SHARE:
        notes.extend(_generate_node_share_notes(resource, resource_decision, context.observed.machine[resource]))
    elif source is Source.REQUEST and policy.has_fixed_share(resource) and policy.takes_slot:
        notes.append(
            "the worker reads its capacity once, and neither a workload nor workers-per-node gives a slot count"
        )
    elif source is Source.CGROUP and not worker_resource.cgroup_id:
        notes.extend(_generate_cgroup_notes(allocator, worker, resource, resource_decision=resource_decision))
    value = resource_decision.value or 0
    if 0 < value < policy.minimum[resource] or (not value and not resource_decision.fixed):
        minimum = format_quantity(resource, policy.minimum[resource])
        notes.append(f"{format_quantity(resource, value)} is below the minimum of {minimum}")
    return tuple(notes)


def format_clamp_note(resource: Resource, requested: int) -> str:
    """Return the note for a grant that is less than the `requested` amount."""
    return f"the capacity registry granted less than the {format_quantity(resource, requested)} that was requested"


def _generate_runtime_notes(
    context: EvaluationContext, resource: Resource, resource_decision: ResourceDecision, *, has_own_limit: bool
) -> Iterator[str]:
    cgroup = context.observed.cgroup[resource]
    if cgroup.limit is None:
        yield ENFORCEMENT_UNKNOWN_PREFIX + cgroup.unknown_reason
    if context.pod_info.unenforced_limits[resource] and (has_own_limit or resource_decision.written):
        yield f"the limit is not enforced: {UNENFORCED_CAUSE}"
    if resource_decision.host_capacity:
        host_capacity = format_quantity(resource, resource_decision.host_capacity)
        yield f"the host has only {host_capacity}, which is divided instead of the Node's allocatable"


def _format_resize_note(resource: Resource, resource_decision: ResourceDecision) -> str:
    if resource_decision.charged_limit >= resource_decision.allocatable:
        charge = "a share, as for a worker without a limit"
    else:
        charge = f"a limit of {format_quantity(resource, resource_decision.charged_limit)}"
    return (
        f"the kubelet has not applied a resize, so the node is charged {charge}; "
        "see the pod's PodResizePending and PodResizeInProgress conditions"
    )


def _format_overcommit_note(allocator: NodeAllocator, resource: Resource) -> str:
    total_limits = format_quantity(resource, allocator.get_total_limits(resource))
    allocatable = format_quantity(resource, allocator.view.allocatable[resource])
    return f"the workers' limits total {total_limits}, more than the node's {allocatable}"


def _generate_node_share_notes(
    resource: Resource, resource_decision: ResourceDecision, machine_capacity: int | None
) -> Iterator[str]:
    if resource_decision.pool < resource_decision.allocatable - resource_decision.reserved:
        yield f"a cpuset or a parent cgroup caps the pool at {format_quantity(resource, resource_decision.pool)}"
    value = resource_decision.value
    slot_size = max(resource_decision.level, resource_decision.request)
    if machine_capacity and machine_capacity < resource_decision.level:
        yield f"the pod runs on a dedicated machine that has only {format_quantity(resource, machine_capacity)}"
    elif resource_decision.fixed and value and abs(value - slot_size) * 1000 > value:
        yield f"the share is fixed at the {format_quantity(resource, value)} that was available when the pod started"


def _generate_cgroup_notes(
    allocator: NodeAllocator, worker: Worker, resource: Resource, *, resource_decision: ResourceDecision
) -> Iterator[str]:
    if get_effective_limit(worker.resources[resource], resource_decision.allocatable) is not None:
        return
    share = allocator.get_capacity(resource, worker.with_cap(resource, None))
    if share < (resource_decision.value or 0):
        share_text = format_quantity(resource, share)
        yield f"the capacity registry cannot verify a cgroup, and grants at most this worker's share, {share_text}"
