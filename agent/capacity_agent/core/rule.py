"""The allocation rule. Its seven steps are numbered as in docs/rule.md."""

from msgspec.structs import replace

from capacity_agent.core.allocation.evaluation_context import EvaluationContext, PartialDecision
from capacity_agent.core.allocation.host_capacity import detect_host_capacity, scale_min_share
from capacity_agent.core.allocation.node_allocation import Allocation, get_effective_limit
from capacity_agent.core.allocation.node_allocator import NodeAllocator
from capacity_agent.core.allocation.share_assignment import KERNEL_ROUNDING, assign_share
from capacity_agent.core.allocation.slot_allocation import get_free_slot_capacity
from capacity_agent.core.messages import decision_messages, decision_notes, refusal_messages
from capacity_agent.core.model.decision import (
    Decision,
    OnUnlimited,
    Outcome,
    Reason,
    ResourceDecision,
    build_invalid_input_decision,
    get_delivery,
)
from capacity_agent.core.model.node_view import NodeView, Source
from capacity_agent.core.resources.amounts import (
    CPU,
    MEMORY,
    RESOURCE_UNITS,
    RESOURCES,
    Resource,
    ResourcePair,
    map_resources,
    min_optional,
    subtract_resources,
)

_WRONG_DIVISORS = ResourcePair((1000,), (1000, 1 << 10, 10**6, 1 << 20, 10**9, 1 << 30))
_WAIT_REASONS = (Reason.COUNTING, Reason.NO_SLOT, Reason.TERMINATING_PODS)  # in order of precedence


def compute_decision(allocator: NodeAllocator, context: EvaluationContext) -> Decision:
    """Return the decision for the worker in `context`: to register a capacity, to wait, or to refuse."""
    if context.worker.refused:
        context = replace(context, worker=replace(context.worker, refused=False))
    input_error = context.pod_info.error or _find_input_error(allocator.view, context)
    if input_error:
        return build_invalid_input_decision(input_error)
    allocator, context = _limit_to_host(allocator, context)
    pod_info = context.pod_info
    cpu, cpu_reason = _evaluate_resource(allocator, context, CPU)
    memory, memory_reason = _evaluate_resource(allocator, context, MEMORY)
    resource_decisions = ResourcePair(cpu, memory)
    limited = ResourcePair(_is_limited(cpu), _is_limited(memory))
    decision = Decision(
        outcome=Outcome.REGISTER,
        resources=resource_decisions,
        container=pod_info.container,
        container_reason=pod_info.container_reason,
        delivery=get_delivery(
            limited, exported=context.policy.exports and not context.observing, unenforced=pod_info.unenforced_limits
        ),
    )
    if cpu_reason is None and memory_reason is None:
        warning = any(
            _needs_warning(allocator, context, resource, resource_decision=resource_decisions[resource])
            for resource in RESOURCES
        )
        return replace(decision, warning=warning)
    reasons = ResourcePair(cpu_reason, memory_reason)
    # Outside Kubernetes, no controller would replace a waiting worker or show why it waits.
    wait_reasons = _WAIT_REASONS if pod_info.container else ()
    if set(reasons) <= {None, *wait_reasons}:
        reason = next(reason for reason in wait_reasons if reason in reasons)
    elif _fits_after_termination(allocator.view, context, reasons):
        reason = Reason.TERMINATING_PODS
    else:
        reasons = ResourcePair(*(None if reason in wait_reasons else reason for reason in reasons))
        cause, remedy = refusal_messages.format_refusal(
            allocator.view, context, resource_decisions=resource_decisions, reasons=reasons
        )
        return replace(
            decision, outcome=Outcome.REFUSE, reason=reasons.cpu or reasons.memory, cause=cause, remedy=remedy
        )
    cause, remedy = refusal_messages.format_wait(
        allocator.view, pod_info.slot_count, resource_decisions=resource_decisions, reasons=reasons, reason=reason
    )
    return replace(decision, outcome=Outcome.WAIT, reason=reason, cause=cause, remedy=remedy)


def _limit_to_host(allocator: NodeAllocator, context: EvaluationContext) -> tuple[NodeAllocator, EvaluationContext]:
    """Return the inputs for dividing the host, if that is smaller than the node's allocatable."""
    host_capacity = detect_host_capacity(allocator.view, context)
    host_allocator = allocator.limit_to_host(host_capacity)
    if host_allocator is allocator:
        return allocator, context
    slot_count = scale_min_share(context.pod_info.slot_count, allocator.view, host_allocator.view)
    pod_info = replace(context.pod_info, slot_count=slot_count)
    return host_allocator, replace(context, pod_info=pod_info, host_capacity=host_capacity)


def _evaluate_resource(
    allocator: NodeAllocator, context: EvaluationContext, resource: Resource
) -> tuple[ResourceDecision, Reason | None]:
    """Return the decision for `resource`, and the reason if the worker must wait or be refused."""
    view = allocator.view
    worker_resource = context.worker.resources[resource]
    allocatable = view.allocatable[resource]

    # 1. Reported: the value that the downward API gives the worker.
    expected = context.pod_info.spec_limit[resource] or allocatable
    reported = context.observed.reported[resource] or expected

    # 2. Declared, and 3. Detect: the resource is node-wide if its limit is unset, or at or above allocatable.
    limit = get_effective_limit(worker_resource, allocatable)
    source = worker_resource.source

    # 4. Enforced: a cgroup limit below the declared limit or the fixed share takes precedence.
    declared = worker_resource.fixed_share if limit is None else limit
    threshold = allocatable if declared is None else declared - KERNEL_ROUNDING[resource]
    cgroup_limit = context.observed.cgroup[resource].limit
    if isinstance(cgroup_limit, int) and cgroup_limit < threshold:
        limit = cgroup_limit
        source = Source.CGROUP

    # 5. Policy, for a resource that is still node-wide.
    if limit is None:
        partial_decision = _apply_policy(context, resource)
    else:
        partial_decision = PartialDecision(value=limit, source=source, node_wide=False)

    # 6. Divide: the node, or outside Kubernetes a limited cgroup, which other workers may share.
    worker, allocation = assign_share(allocator, context, resource, partial_decision=partial_decision)

    # 7. Refuse or wait, unless the worker is already running.
    if context.running:
        reason = _check_resumed_share(view, context, resource, slot_allocation=allocation)
    else:
        reason = _find_blocking_reason(view, context, resource, partial_decision=partial_decision)

    resource_decision = _build_resource_decision(
        allocator, context, resource, partial_decision=partial_decision, allocation=allocation, reported=reported
    )
    notes = decision_notes.build_notes(
        allocator, context, resource, worker=worker, resource_decision=resource_decision, expected=expected
    )
    if reason is not None:
        return replace(resource_decision, value=None, source=None, notes=notes), reason
    if notes:
        resource_decision = replace(resource_decision, notes=notes)
    return resource_decision, None


def _apply_policy(context: EvaluationContext, resource: Resource) -> PartialDecision:
    """Apply --on-unlimited to a node-wide resource. An existing fixed share is kept under every policy."""
    worker_resource = context.worker.resources[resource]
    if worker_resource.fixed_share is not None:
        return PartialDecision()
    on_unlimited = context.policy.on_unlimited[resource]
    if on_unlimited is OnUnlimited.REFUSE:
        return PartialDecision(reason=Reason.NODE_WIDE)
    lacks_slot_count = context.policy.has_fixed_share(resource) and not context.has_slot_count
    if worker_resource.request and (on_unlimited is OnUnlimited.REQUEST or lacks_slot_count):
        value = min_optional(worker_resource.request, context.observed.machine[resource])
        return PartialDecision(value=value, source=Source.REQUEST)
    if on_unlimited is OnUnlimited.REQUEST:
        return PartialDecision(reason=Reason.NO_REQUEST)
    return PartialDecision()


def _find_blocking_reason(
    view: NodeView, context: EvaluationContext, resource: Resource, *, partial_decision: PartialDecision
) -> Reason | None:
    """Return the reason why the worker cannot start with `partial_decision`, or None."""
    if partial_decision.reason in (Reason.NODE_WIDE, Reason.NO_REQUEST):
        return partial_decision.reason
    if view.error and partial_decision.contested and partial_decision.node_wide:
        return Reason.UNUSABLE_INPUT
    if partial_decision.reason:
        return partial_decision.reason
    value = partial_decision.value
    if not value or (partial_decision.contested and value < context.policy.minimum[resource]):
        return Reason.BELOW_MINIMUM
    return None


def _check_resumed_share(
    view: NodeView, context: EvaluationContext, resource: Resource, *, slot_allocation: Allocation
) -> Reason | None:
    """Return NO_SLOT if a fixed share that was restored from --state-dir no longer fits, otherwise None."""
    fixed_share = context.worker.resources[resource].fixed_share
    if not context.resuming or not fixed_share:
        return None
    free_capacity = get_free_slot_capacity(view, resource, context.worker, slot_allocation=slot_allocation)
    return Reason.NO_SLOT if free_capacity < fixed_share else None


def _build_resource_decision(
    allocator: NodeAllocator,
    context: EvaluationContext,
    resource: Resource,
    *,
    partial_decision: PartialDecision,
    allocation: Allocation,
    reported: int,
) -> ResourceDecision:
    worker_resource = context.worker.resources[resource]
    allocatable = allocator.view.allocatable[resource]
    count_origin = ""
    if partial_decision.fixed:
        count_origin = decision_messages.format_slot_count(
            context.pod_info.slot_count, context.policy.workers_per_node, allocation.worker_count
        )
    return ResourceDecision(
        value=partial_decision.value,
        unit=RESOURCE_UNITS[resource],
        source=partial_decision.source,
        reported=reported,
        node_wide=partial_decision.node_wide,
        enforced=context.observed.cgroup[resource].limit,
        allocatable=allocatable,
        reserved=allocation.reserved,
        workers=allocation.worker_count,
        request=worker_resource.request,
        limit=worker_resource.limit,
        other_pods=allocation.other_pod_requests,
        overhead=allocation.overhead,
        undivided=allocation.dedicated_capacity,
        pool=allocation.shareable_capacity,
        level=allocation.fair_share,
        fixed=partial_decision.fixed,
        notes=(),
        written=bool(context.pod_info.written_limits[resource]),
        count_origin=count_origin,
        oversold=allocator.get_oversold_amount(resource) if worker_resource.fixed_share else 0,
        overcommit=bool(worker_resource.fixed_share) and allocator.is_overcommitted_by_shares(resource),
        charged_limit=0 if partial_decision.node_wide else min(worker_resource.charged_limit, allocatable),
        overcommitted_limits=allocation.overcommitted_limits if partial_decision.node_wide else 0,
        host_capacity=context.host_capacity[resource],
    )


def _is_limited(resource_decision: ResourceDecision) -> bool:
    """Return whether a limit enforces the value. A shared cgroup's limit does not: each worker could use all of it."""
    is_cgroup_share = (
        resource_decision.source is Source.CGROUP and resource_decision.value != resource_decision.enforced
    )
    return resource_decision.written or not (resource_decision.node_wide or is_cgroup_share)


def _find_input_error(view: NodeView, context: EvaluationContext) -> str:
    """Return the error for a node without allocatable resources or for a wrong downward API divisor, or ""."""
    if not all(view.allocatable):
        return view.error
    if context.running:
        return ""
    for resource in RESOURCES:
        reported = context.observed.reported[resource]
        expected = context.pod_info.spec_limit[resource] or view.allocatable[resource]
        if reported is None or reported == expected:
            continue
        if any(reported == -(-expected // divisor) for divisor in _WRONG_DIVISORS[resource]):
            return refusal_messages.format_divisor_error(resource, reported, expected)
    return ""


def _needs_warning(
    allocator: NodeAllocator, context: EvaluationContext, resource: Resource, *, resource_decision: ResourceDecision
) -> bool:
    return (
        resource_decision.node_wide
        or resource_decision.charged_limit > 0
        or context.pod_info.unenforced_limits[resource]
        or resource_decision.source is not context.worker.resources[resource].source
        or (resource_decision.value or 0) < context.policy.minimum[resource]
        or allocator.is_overcommitted_by_limits(resource)
    )


def _fits_after_termination(view: NodeView, context: EvaluationContext, reasons: ResourcePair[Reason | None]) -> bool:
    """Return whether a share below the minimum would be sufficient after the terminating pods are deleted."""
    if not set(reasons) <= {None, Reason.BELOW_MINIMUM}:
        return False
    remaining_workers = tuple(worker for worker in view.workers if not worker.terminating)
    remaining_requests = subtract_resources(view.other_pod_requests, view.terminating_pod_requests)
    allocator = NodeAllocator(replace(view, workers=remaining_workers, other_pod_requests=remaining_requests))
    return all(_evaluate_resource(allocator, context, resource)[1] is None for resource in RESOURCES)


def clamp_decision(decision: Decision, granted: ResourcePair[int]) -> Decision:
    """Return `decision` with the capacity that the registry `granted`, and a note for each value that differs."""
    resource_decisions = decision.resources
    if resource_decisions is None or decision.outcome is not Outcome.REGISTER or granted == decision.capacity:
        return decision

    def clamp_resource(resource: Resource) -> ResourceDecision:
        resource_decision = resource_decisions[resource]
        if granted[resource] == resource_decision.value:
            return resource_decision
        note = decision_notes.format_clamp_note(resource, resource_decision.value or 0)
        return replace(resource_decision, value=granted[resource], notes=(*resource_decision.notes, note))

    return replace(decision, resources=map_resources(clamp_resource), warning=True)
