"""Formats the cause and the remedy of a refusal or a wait."""

from capacity_agent.core.allocation.evaluation_context import EvaluationContext
from capacity_agent.core.messages.decision_messages import LIMIT_FILES, find_largest_consumers
from capacity_agent.core.model.decision import Reason, ResourceDecision
from capacity_agent.core.model.node_view import NodeView, SlotCount, Worker
from capacity_agent.core.resources.amounts import (
    CPU,
    MEMORY,
    RESOURCE_LABELS,
    RESOURCE_NAMES,
    RESOURCES,
    Resource,
    ResourcePair,
    format_quantity,
)

_HOST_REMEDIES = {
    Reason.NODE_WIDE: "give the worker's cgroup a limit, or use --on-unlimited divide",
    Reason.NO_REQUEST: "give the worker's cgroup a limit, or use --on-unlimited divide",
    Reason.FIXED_SHARE: "set --workers-per-node; or, if it rereads its exported files, --worker-rereads",
    Reason.BELOW_MINIMUM: "run fewer workers on the machine, or lower {minimum_flags}",
    Reason.NO_SLOT: "stop another worker, or restart them all with a larger --workers-per-node",
}
# An injected sidecar is configured with annotations, not flags.
_POD_REMEDIES = {
    Reason.NODE_WIDE: "set {limits} on the worker's container, or the annotation capacity-agent/on-unlimited: divide",
    Reason.NO_REQUEST: "set {requests}, or limits, on the worker's container",
    Reason.FIXED_SHARE: "set {requests}, limits, or the annotation capacity-agent/workers-per-node; "
    'or, if it rereads its exported files, capacity-agent/worker-rereads: "true"',
    Reason.BELOW_MINIMUM: "set {requests}, add a node, or lower the annotation {minimums}",
}
_OPT_OUT_REMEDY = 'a pod that is not a worker opts out with the label capacity-agent/inject: "false"'
_PLACEHOLDER_PREFIXES = {
    "limits": "resources.limits.",
    "requests": "resources.requests.",
    "minimums": "capacity-agent/min-",
    "minimum_flags": "--min-",
}


def format_refusal(
    view: NodeView,
    context: EvaluationContext,
    *,
    resource_decisions: ResourcePair[ResourceDecision],
    reasons: ResourcePair[Reason | None],
) -> tuple[str, str]:
    """Return the cause and the remedy of a refusal. A reason that applies to both resources is stated once."""
    pod_info = context.pod_info
    remedy_templates = _POD_REMEDIES if pod_info.container else _HOST_REMEDIES
    causes = []
    remedies = []
    for reason in dict.fromkeys(filter(None, reasons)):
        if reason is Reason.UNUSABLE_INPUT:
            causes.append(f"{view.name} cannot be divided: {view.error}")
            continue
        refused = {resource: resource_decisions[resource] for resource in RESOURCES if reasons[resource] is reason}
        reported_clause = _format_reported_values(view, context.worker, refused)
        reason_clause = _format_reason(view, context, refused, reason=reason)
        causes.append(reported_clause + reason_clause)
        placeholders = {
            key: " and ".join(prefix + RESOURCE_NAMES[resource] for resource in refused)
            for key, prefix in _PLACEHOLDER_PREFIXES.items()
        }
        if reason is Reason.FIXED_SHARE and pod_info.slot_count.remedy:
            remedies.append(pod_info.slot_count.remedy)
        remedies.append(remedy_templates[reason].format_map(placeholders))
    if remedies and pod_info.container:
        remedies.append(_OPT_OUT_REMEDY)
    return "; ".join(causes), "; ".join(remedies)


def _format_reported_values(view: NodeView, worker: Worker, refused: dict[Resource, ResourceDecision]) -> str:
    """Return the reported value of each `refused` resource, and why that value is not the worker's capacity."""

    def format_explanation(resource: Resource, labels: list[str]) -> str:
        worker_resource = worker.resources[resource]
        if refused[resource].node_wide and worker_resource.limit is None:
            missing_limits = " and ".join(f"no {label} limit" for label in labels)
            return f", all of {view.name}, because the worker has {missing_limits}"
        if refused[resource].node_wide:
            return f", but a limit at or above the allocatable of {view.name} has no effect"
        noun = "limits" if len(labels) > 1 else "limit"
        limits = f"{' and '.join(labels)} {noun}"
        if worker_resource.cgroup_id:
            return f", and other workers share this cgroup's {limits}"
        return f", but the pod's other containers request all of its {limits}"

    amounts = {resource: format_quantity(resource, refused[resource].reported) for resource in refused}
    if len(refused) == len(RESOURCES):
        explanation = format_explanation(CPU, list(RESOURCE_LABELS))
        if explanation == format_explanation(MEMORY, list(RESOURCE_LABELS)):
            return f"CPU is reported as {amounts[CPU]} and memory as {amounts[MEMORY]}{explanation}"
    clauses = []
    for resource, amount in amounts.items():
        label = RESOURCE_LABELS[resource]
        clauses.append(f"{label} is reported as {amount}{format_explanation(resource, [label])}")
    return "; ".join(clauses)


def _format_reason(
    view: NodeView, context: EvaluationContext, refused: dict[Resource, ResourceDecision], *, reason: Reason
) -> str:
    """Return the clause for `reason` that follows the reported values, or "" if they are sufficient."""
    worker = context.worker

    def format_share_below_minimum(resource: Resource, resource_decision: ResourceDecision) -> str:
        share = format_quantity(resource, max(resource_decision.level, resource_decision.request))
        shareable_capacity = format_quantity(resource, resource_decision.pool)
        minimum = format_quantity(resource, context.policy.minimum[resource])
        return (
            f"; its share is {share} ({shareable_capacity} among {resource_decision.workers}), "
            f"below the minimum of {minimum}{_format_largest_consumers(view, resource, worker)}"
        )

    match reason:
        case Reason.NO_REQUEST:
            return ", and it has no request to register instead"
        case Reason.FIXED_SHARE:
            return ", and a share that is read once cannot shrink for later workers, whose count is unknown"
        case Reason.NO_SLOT:
            consumers = _format_largest_consumers(view, next(iter(refused)), worker)
            return f", and other workers hold the capacity for its fixed share{consumers}"
        case Reason.BELOW_MINIMUM:
            return "".join(
                format_share_below_minimum(resource, resource_decision)
                for resource, resource_decision in refused.items()
                if resource_decision.node_wide or worker.resources[resource].cgroup_id
            )
    return ""


def _format_largest_consumers(view: NodeView, resource: Resource, worker: Worker) -> str:
    consumers = find_largest_consumers(view, resource, worker.key)
    if not consumers:
        return ""
    consumer_list = ", ".join(f"{name} {format_quantity(resource, amount)}" for name, amount in consumers)
    return f"; the largest consumers are {consumer_list}"


def format_wait(
    view: NodeView,
    slot_count: SlotCount,
    *,
    resource_decisions: ResourcePair[ResourceDecision],
    reasons: ResourcePair[Reason | None],
    reason: Reason,
) -> tuple[str, str]:
    """Return the cause and the remedy of a wait for `reason`."""
    if reason is Reason.COUNTING:
        return slot_count.pending, ""
    if reason is Reason.NO_SLOT:
        resource = RESOURCES[reasons.index(reason)]
        return _format_no_slot(view, slot_count, resource, resource_decision=resource_decisions[resource])
    terminating_names = [worker.name for worker in view.workers if worker.terminating]
    terminating_names += [pod.name for pod in view.largest_other_pods if pod.terminating]
    name_list = f" ({', '.join(terminating_names[:3])})" if terminating_names else ""
    return (
        f"terminating pods{name_list} hold the capacity on {view.name}",
        "wait for them to exit; `kubectl describe pod` shows why one does not",
    )


def _format_no_slot(
    view: NodeView, slot_count: SlotCount, resource: Resource, *, resource_decision: ResourceDecision
) -> tuple[str, str]:
    size = max(resource_decision.level, resource_decision.request)
    slot = f"slot of {format_quantity(resource, size)} {RESOURCE_LABELS[resource]} ({resource_decision.count_origin})"
    min_share = slot_count.min_share[resource]
    if size < min_share:
        cause = (
            f"other pods leave {view.name} only a {slot}, which is below the workload's minimum share of "
            f"{format_quantity(resource, min_share)}"
        )
        annotation = f"capacity-agent/min-{RESOURCE_NAMES[resource]}"
        return cause, f"add a node, or accept a smaller share with the annotation {annotation}"
    cause = f"{view.name} has no free {slot}, because the shares of running workers cannot shrink"
    return cause, slot_count.remedy or "add a node, or wait for a worker on that node to exit"


def format_divisor_error(resource: Resource, reported: int, expected: int) -> str:
    """Return the error for a downward API file that is mounted with the wrong divisor."""
    divisor = "1m" if resource is CPU else "1"
    return (
        f"/etc/podinfo/{LIMIT_FILES[resource]} holds {reported} where {expected} is expected, so it is mounted with "
        f"the wrong divisor; set divisor: {divisor} on that downwardAPI item"
    )
