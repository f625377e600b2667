"""Finds the LimitRanges and ResourceQuotas that would reject a new pod, or the resize that sets its limits."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

from capacity_agent.audit.preflight.model import Check, Finding
from capacity_agent.audit.preflight.plan import PlannedPod, WorkloadPlan
from capacity_agent.core.model.pods import Pod, infer_worker_container
from capacity_agent.core.resources.amounts import CPU, RESOURCE_NAMES, RESOURCES, Resource, format_quantity
from capacity_agent.core.resources.quantity import parse_quantity
from capacity_agent.kube.objects.injection import AdmittedPod, parse_amount
from capacity_agent.kube.objects.namespace_policies import LimitRange, LimitRangeItem, ResourceQuota

_MEBIBYTE = 1 << 20
_OWN_LIMITS_FIX = "give the worker limits of its own"
# The keys of a quota's spec.hard. Each has its resource, and whether it counts limits instead of requests.
_QUOTA_KEYS = {
    prefix + RESOURCE_NAMES[resource]: (resource, prefix == "limits.")
    for prefix in ("", "requests.", "limits.")
    for resource in RESOURCES
}


def check_limit_range(plan: WorkloadPlan, limit_range: LimitRange) -> Iterator[Finding]:
    """Yield at most one finding for each resource and item type of `limit_range`."""
    for resource, item_type in product(RESOURCES, ("Container", "Pod")):
        problems = (
            _find_range_problem(pod, admitted, item, resource=resource)
            for item in limit_range.list_items(item_type)
            for pod, admitted in plan.replacements
        )
        if problem := next(filter(None, problems), None):
            cause, fix = problem
            yield Finding(Check.LIMIT_RANGE, f"LimitRange {limit_range.metadata.name} {cause}", fix)


def _find_range_problem(
    pod: PlannedPod, admitted: AdmittedPod, item: LimitRangeItem, *, resource: Resource
) -> tuple[str, str] | None:
    """Return the cause and the fix if `item` replaces the share of `resource` or rejects the pod or its resize."""
    name = RESOURCE_NAMES[resource]
    if item.type == "Container":
        current_worker = infer_worker_container(pod.current, admitted.worker_name)
        if name in item.default and current_worker and current_worker.resources[resource].limit is None:
            cause = f"gives a new pod the default {name} limit of {item.default[name]}, so it gets no share"
            return cause, f"remove default.{name} and max.{name}, which implies it, from the LimitRange"
        request = admitted.containers[admitted.worker_name].requests[resource] or 0
        limit = admitted.containers[admitted.worker_name].limits[resource] or 0
    else:
        request = admitted.pod.resources.pod_request[resource]
        limit = admitted.pod_level.limits[resource] or _sum_limits(admitted.pod, resource)
    # A pod is validated when it is created, and again when it is resized.
    for subject, total_limit in (("a new pod", limit), ("the resize", limit + pod.get_new_limit(resource))):
        if violation := _find_violation(item, resource, request=request, limit=total_limit):
            field, actual = violation
            cause = f"would reject {subject}: it sets {field} for each {item.type.lower()}, but {actual}"
            return cause, f"change or remove {field.partition(' ')[0]} in the LimitRange, or {_OWN_LIMITS_FIX}"
    return None


def _find_violation(item: LimitRangeItem, resource: Resource, *, request: int, limit: int) -> tuple[str, str] | None:
    """Return the violated field with its value, and the pod's own value. A `request` or `limit` of 0 is unset."""
    name = RESOURCE_NAMES[resource]
    request_text = f"the request is {format_quantity(resource, request) if request else 'unset'}"
    limit_text = f"the limit is {format_quantity(resource, limit) if limit else 'unset'}"
    minimum = parse_amount(item.min, resource)
    if minimum and request < minimum:
        return f"min.{name} {item.min[name]}", request_text
    maximum = parse_amount(item.max, resource)
    if maximum is not None and not 0 < limit <= maximum:
        return f"max.{name} {item.max[name]}", limit_text
    ratio = item.max_limit_request_ratio.get(name)
    if ratio and not 0 < limit * 1000 <= parse_quantity(ratio, CPU) * request:  # CPU is parsed in thousandths.
        return f"maxLimitRequestRatio.{name} {ratio}", f"{limit_text} and {request_text}"
    return None


def check_quota(plans: Sequence[WorkloadPlan], quota: ResourceQuota) -> Iterator[tuple[WorkloadPlan, Finding]]:
    """Yield the findings of `quota` for `plans`, which are all of its namespace and together add to its usage."""
    plans = [plan for plan in plans if plan.replacements and quota.matches(plan.replacements[0][1].quota_scopes)]
    quota_name = f"ResourceQuota {quota.metadata.name}"
    for key in sorted(quota.spec.hard.keys() & _QUOTA_KEYS.keys()):
        resource, _ = _QUOTA_KEYS[key]
        increases = {plan: _compute_usage_increase(plan, key) for plan in plans}
        hard = parse_quantity(quota.spec.hard[key], resource)
        required = parse_quantity(quota.status.used.get(key, "0"), resource) + sum(increases.values())
        for plan, increase in increases.items():
            if names := _list_containers_without(plan.replacements[0][1], key):
                cause = f"{quota_name} would reject a new pod: {key} must be set for container {', '.join(names)}"
                yield plan, Finding(Check.RESOURCE_QUOTA, cause, f"remove {key} from the quota, or set it in the pod")
            elif increase > 0 and required > hard:
                amount = _format_rounded_up(resource, required)
                cause = f"{quota_name} allows {key} of {quota.spec.hard[key]}, but enforcing needs {amount}"
                yield plan, Finding(Check.RESOURCE_QUOTA, cause, f"raise {key} in the quota to at least {amount}")


def _list_containers_without(admitted: AdmittedPod, key: str) -> list[str]:
    """Return the containers that lack the value that the quota's `key` requires. Pod-level resources exempt all."""
    if any(amount is not None for amount in (*admitted.pod_level.requests, *admitted.pod_level.limits)):
        return []
    resource, is_limit = _QUOTA_KEYS[key]
    return [
        name
        for name, container in admitted.containers.items()
        if (container.limits if is_limit else container.requests)[resource] is None
    ]


def _compute_usage_increase(plan: WorkloadPlan, key: str) -> int:
    """Return how much the rollout adds to the usage of `key`, with the surge pods that it cannot begin without."""
    resource, is_limit = _QUOTA_KEYS[key]
    if is_limit:
        current = [_sum_limits(pod.current, resource) for pod, _ in plan.replacements]
        planned = [_sum_limits(new.pod, resource) + pod.get_new_limit(resource) for pod, new in plan.replacements]
    else:
        current = [pod.current.resources.pod_request[resource] for pod, _ in plan.replacements]
        planned = [new.pod.resources.pod_request[resource] for _, new in plan.replacements]
    return sum(planned) - sum(current) + plan.required_surge * max(planned)


def _sum_limits(pod: Pod, resource: Resource) -> int:
    return sum(container.spec_limit[resource] or 0 for container in pod.resources.containers)


def _format_rounded_up(resource: Resource, amount: int) -> str:
    return f"{amount}m" if resource is CPU else f"{math.ceil(amount / _MEBIBYTE)}Mi"
