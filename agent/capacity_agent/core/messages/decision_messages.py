"""Formats the messages that explain a decision."""

from functools import lru_cache

from capacity_agent.core.allocation.node_allocation import get_charged_limit
from capacity_agent.core.model.decision import Decision, Delivery, Outcome, ResourceDecision
from capacity_agent.core.model.node_view import NodeView, SlotCount, Source
from capacity_agent.core.model.worker_status import NodeExcess
from capacity_agent.core.resources.amounts import (
    RESOURCE_LABELS,
    RESOURCES,
    Resource,
    ResourcePair,
    format_quantity,
    format_resources,
)

LIMIT_FILES = ResourcePair("cpu_limit_milli", "memory_limit_bytes")
UNENFORCED_CAUSE = "gVisor applies only the pod's cgroup, which has no limit unless every container has one"
UNENFORCED_REMEDY = "set limits on every container or in the pod's spec.resources, or use another runtimeClassName"
PLACEHOLDER_WARNING = (
    "The node's allocatable is a placeholder of a virtual cluster, so these figures are upper bounds. "
    "A sidecar divides the real host if that is smaller."
)
OVERSOLD_REMEDY = (
    "the scheduler sees only requests, so give the workers requests close to their shares, and roll out the change"
)
OVERCOMMIT_REMEDY = (
    "capacity-agent/on-full: overcommit started workers without a free slot, so replace the larger shares with "
    "`kubectl rollout restart` or `capacity-agent rebalance`"
)


@lru_cache(maxsize=1)  # A decision's span, log record and Event need the same message consecutively.
def format_decision(decision: Decision, node: str, *, verb: str = "registered") -> str:
    """Return the message of the log record for `decision`. `verb` precedes the capacity of a REGISTER outcome."""
    if decision.outcome is not Outcome.REGISTER or decision.resources is None:
        prefix = "waiting" if decision.outcome is Outcome.WAIT else "refused"
        return f"{prefix}: {format_cause_and_remedy(decision)}"
    resource_decisions = decision.resources
    cpu_source = format_source(resource_decisions.cpu, node)
    memory_source = format_source(resource_decisions.memory, node)
    sources = cpu_source if cpu_source == memory_source else f"CPU: {cpu_source}; memory: {memory_source}"
    message = f"{verb} {format_resources(decision.capacity)}: {sources}"
    if decision.delivery is Delivery.UNENFORCED_LIMITS:
        message += f". The limits are not enforced: {UNENFORCED_CAUSE}; {UNENFORCED_REMEDY}"
    limits = ResourcePair(resource_decisions.cpu.overcommitted_limits, resource_decisions.memory.overcommitted_limits)
    if any(limits):
        limits_text = _format_nonzero_amounts(limits)
        message += f". Other workers' limits of {limits_text} are overcommitted, so each counts as at most a fair share"
    excess = get_node_excess(resource_decisions)
    if not any(excess.amount):
        return message
    if not decision.container:
        return (
            f"{message}. {node} is oversold by {format_excess(excess)}: restart its workers to recompute their shares"
        )
    return f"{message}. {format_oversold_node(node, excess)}"


def get_node_excess(resource_decisions: ResourcePair[ResourceDecision]) -> NodeExcess:
    """Return the node's excess that `resource_decisions` record."""
    cpu, memory = resource_decisions
    return NodeExcess(ResourcePair(cpu.oversold, memory.oversold), cpu.overcommit or memory.overcommit)


def format_excess(excess: NodeExcess) -> str:
    """Return the non-zero amounts of `excess`, such as "2 CPU and 4Gi memory"."""
    return _format_nonzero_amounts(excess.amount)


def _format_nonzero_amounts(amounts: ResourcePair[int]) -> str:
    return " and ".join(
        f"{format_quantity(resource, amounts[resource])} {RESOURCE_LABELS[resource]}"
        for resource in RESOURCES
        if amounts[resource]
    )


def format_oversold_node(node: str, excess: NodeExcess) -> str:
    """Return by how much the Kubernetes node `node` is oversold, and the remedy."""
    remedy = OVERCOMMIT_REMEDY if excess.is_overcommit else OVERSOLD_REMEDY
    return f"{node} is oversold by {format_excess(excess)}: {remedy}"


def format_cause_and_remedy(decision: Decision) -> str:
    """Return the cause of a wait or a refusal, followed by the remedy if there is one."""
    if not decision.remedy:
        return decision.cause
    return f"{decision.cause}. Fix: {decision.remedy}"


def format_source(resource_decision: ResourceDecision, node: str) -> str:
    """Return a phrase that describes the source of the value in `resource_decision`."""
    premise = "no limits" if resource_decision.limit is None else "limits as large as the node"
    match resource_decision.source:
        case Source.NODE_SHARE:
            return f"{premise}, so {_format_node_share(resource_decision, node)}"
        case Source.REQUEST:
            return f"{premise}, so its request"
        case Source.CGROUP if resource_decision.limit == resource_decision.enforced != resource_decision.value:
            return "a share of its cgroup's limit"
        case Source.CGROUP:
            return "its cgroup's limit"
        case Source.POD_LIMIT:
            return "the pod's limit, less its other containers"
    return "the container's limit"


def _format_node_share(resource_decision: ResourceDecision, node: str) -> str:
    if resource_decision.fixed:
        count_suffix = f" ({resource_decision.count_origin})" if resource_decision.count_origin else ""
        written_suffix = ", set as its limit" if resource_decision.written else ""
        return f"a fixed share of {node}{count_suffix}{written_suffix}"
    if resource_decision.request > resource_decision.level:
        return f"its request, which is more than the fair share of {node}"
    fraction = f"1/{resource_decision.workers}"
    if (resource_decision.value or 0) < resource_decision.level:
        return f"at most {fraction} of {node}"
    if resource_decision.reserved:
        return f"{fraction} of the unreserved capacity of {node}"
    return f"{fraction} of {node}"


def format_slot_count(slot_count: SlotCount, min_worker_count: int, total_slots: int) -> str:
    """Return a phrase that explains why the node has `total_slots`. `min_worker_count` is --workers-per-node."""
    if min_worker_count and (min_worker_count >= total_slots or not slot_count.description):
        suffix = f", and the node has {total_slots} workers" if total_slots > min_worker_count else ""
        return f"workers-per-node is {min_worker_count}{suffix}"
    other_slots = total_slots - slot_count.slots
    if slot_count.description and other_slots > 0:
        return f"{slot_count.description}, and {other_slots} more for other workers"
    return slot_count.description


def find_largest_consumers(
    view: NodeView, resource: Resource, excluded_key: str, *, count: int = 3
) -> list[tuple[str, int]]:
    """Return the name and amount of the `count` pods that reserve the most, except the worker with `excluded_key`."""
    amounts = [(pod.name, pod.pod_request[resource]) for pod in view.largest_other_pods]
    for worker in view.workers:
        if worker.key == excluded_key:
            continue
        worker_resource = worker.resources[resource]
        if worker.refused:
            amounts.append((worker.name, worker_resource.pod_request))
            continue
        limit = get_charged_limit(worker_resource, view.allocatable[resource])
        capacity = limit or worker_resource.fixed_share or worker_resource.request
        amounts.append((worker.name, capacity + worker_resource.other_container_requests + worker_resource.overhead))
    consumers = [(name, amount) for name, amount in amounts if amount]
    consumers.sort(key=lambda consumer: (-consumer[1], consumer[0]))
    return consumers[:count]
