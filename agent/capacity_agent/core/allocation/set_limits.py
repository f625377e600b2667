"""--set-limits: the limits that the registry writes, and the wait until the kubelet applies them."""

from msgspec.structs import replace

from capacity_agent.core.model.decision import Decision, ObservedResources, Outcome, Policy, Reason
from capacity_agent.core.model.node_view import Source, WorkerPodInfo
from capacity_agent.core.resources.amounts import (
    RESOURCE_LABELS,
    RESOURCES,
    UNSET,
    Resource,
    ResourcePair,
    format_quantity,
    map_resources,
)

_RESIZE_ERROR_REMEDY = (
    "remove the cause, give the worker's container limits, or remove the annotation capacity-agent/set-limits "
    'and export the share in files with capacity-agent/export: "true"'
)


def get_limits_to_write(policy: Policy, decision: Decision) -> ResourcePair[int | None]:
    """Return the limits that the registry writes: only fixed node shares, and never over an existing limit."""
    resource_decisions = decision.resources
    if resource_decisions is None or decision.outcome is not Outcome.REGISTER:
        return UNSET

    def get_limit(resource: Resource) -> int | None:
        resource_decision = resource_decisions[resource]
        is_fixed_share = resource_decision.fixed and resource_decision.source is Source.NODE_SHARE
        if policy.set_limits[resource] and is_fixed_share and not resource_decision.limit:
            return resource_decision.value
        return None

    return map_resources(get_limit)


def apply_resize_status(
    decision: Decision, policy: Policy, pod_info: WorkerPodInfo, *, observed: ObservedResources | None
) -> Decision:
    """Return `decision` if the kubelet has applied its limits, and otherwise a wait or a refusal.

    The kubelet updates the downward API files last, so a sidecar passes their values in `observed`.
    """
    limits = get_limits_to_write(policy, decision)
    if limits == UNSET or pod_info.container_id:
        return decision
    resources = [resource for resource in RESOURCES if limits[resource]]
    limits_text = " and ".join(
        f"{format_quantity(resource, limits[resource] or 0)} {RESOURCE_LABELS[resource]}" for resource in resources
    )
    if pod_info.resize_error:
        cause = f"the limits of {limits_text} cannot be set: {pod_info.resize_error}"
        return replace(
            decision, outcome=Outcome.REFUSE, reason=Reason.CANNOT_SET_LIMITS, cause=cause, remedy=_RESIZE_ERROR_REMEDY
        )
    written_limits = pod_info.written_limits
    has_stale_files = observed is not None and any(
        observed.reported[resource] not in (None, written_limits[resource]) for resource in resources
    )
    if not all(written_limits[resource] for resource in resources):
        pending_step = "the capacity registry has not written them yet"
        remedy = "check the capacity registry's log"
    elif pod_info.resizing or has_stale_files:
        pending_step = pod_info.resizing or "the kubelet has not applied them yet"
        remedy = "check the node's kubelet"
    else:
        return decision
    cause = f"the worker starts once it has limits of {limits_text}, and {pending_step}"
    return replace(decision, outcome=Outcome.WAIT, reason=Reason.SETTING_LIMITS, cause=cause, remedy=remedy)
