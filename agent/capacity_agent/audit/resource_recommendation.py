"""Recommends limits for a pool, with requests that leave capacity for a rollout."""

from collections.abc import Sequence
from typing import NamedTuple

from capacity_agent.core.model.decision import ResourceDecision
from capacity_agent.core.resources.amounts import CPU, Resource

_MEBI = 1 << 20
_PODS_PER_SURGE_POD = 4  # A Deployment's default maxSurge is 25%, rounded up.


class ResourceRecommendation(NamedTuple):
    """The recommended request and limit of one resource."""

    request: int
    limit: int


def get_recommended_capacity(resource_decision: ResourceDecision) -> int:
    """Return the worker's capacity, or the share that it would get if it were not refused."""
    if resource_decision.value is None:
        return max(resource_decision.level, resource_decision.request)
    return resource_decision.value


def recommend_resources(resource: Resource, resource_decisions: Sequence[ResourceDecision]) -> ResourceRecommendation:
    """Return one recommendation for a pool. Its workers share a template, so the smallest capacity is used."""
    # A limit as large as the node has no effect, and Kubernetes rejects a limit below the request.
    max_limit = min(decision.allocatable for decision in resource_decisions) - 1
    limit = _round_down(resource, min(max_limit, *map(get_recommended_capacity, resource_decisions)))
    current_request = max(decision.request for decision in resource_decisions)
    if 0 < current_request <= max_limit:
        return ResourceRecommendation(request=current_request, limit=max(limit, current_request))
    request = min(limit, *map(_compute_rollout_request, resource_decisions))
    return ResourceRecommendation(request=_round_down(resource, request), limit=limit)


def _compute_rollout_request(resource_decision: ResourceDecision) -> int:
    """Return the largest request with which a rollout's surge pods can be scheduled.

    An unset request defaults to the limit, which would fill the node and keep the surge pods Pending.
    """
    worker_count = max(1, resource_decision.workers)
    surge_count = -(-worker_count // _PODS_PER_SURGE_POD)
    overhead_per_pod = -(-resource_decision.overhead // worker_count)
    available_capacity = resource_decision.level * worker_count - surge_count * overhead_per_pod
    return max(0, available_capacity // (worker_count + surge_count))


def _round_down(resource: Resource, amount: int) -> int:
    """Round a memory `amount` of at least 1Mi down to a multiple of 1Mi."""
    if resource is CPU or amount < _MEBI:
        return amount
    return amount // _MEBI * _MEBI


def format_manifest_quantity(resource: Resource, amount: int) -> str:
    """Return `amount` as an exact Kubernetes quantity, in millicores, Mi or bytes."""
    if resource is CPU:
        return f"{amount}m"
    return str(amount) if amount % _MEBI else f"{amount // _MEBI}Mi"
