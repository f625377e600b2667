"""Parses the requests and limits of a pod and its containers from Kubernetes' JSON."""

import re
from functools import lru_cache

from msgspec.structs import replace

from capacity_agent.core.errors import InputError
from capacity_agent.core.model.pod_resources import (
    ContainerKind,
    ContainerSpec,
    PodResources,
    Requirements,
    ResourceState,
    compute_pod_resources,
)
from capacity_agent.core.resources.amounts import MEMORY, NO_RESOURCES, RESOURCE_NAMES, Resource, map_resources
from capacity_agent.core.resources.quantity import round_up
from capacity_agent.kube.objects.limit_references import LimitReference, find_limit_references
from capacity_agent.kube.objects.managed_fields import WrittenLimits
from capacity_agent.kube.objects.schema import Amounts, ResourceFields, Spec, Status, parse_amounts

_ContainerKey = tuple[str, ResourceFields | None, ContainerKind]
_RejectedLimits = frozenset[tuple[str, int]]  # container name, or "" for the pod, and memory limit in bytes
_BELOW_USAGE_PATTERN = re.compile(
    r'set (?:pod|container "([^"]{1,63})") memory limit \(([0-9]{1,19})\) below current usage'
)
_NO_REJECTED_LIMITS: _RejectedLimits = frozenset()


def parse_pod_resources(spec: Spec, status: Status, *, infeasible: bool, written: WrittenLimits) -> PodResources:
    """Return a pod's resources. Raise InputError for an invalid request, or a pod with no containers.

    `infeasible` is whether the kubelet rejected a pending resize, and `written` has the limits that the registry wrote.
    """
    statuses = (status.container_statuses or ()) + (status.init_container_statuses or ())
    return _build_pod_resources(
        containers=tuple(
            [(container.name, container.resources, ContainerKind.APP) for container in spec.containers or ()]
        ),
        init_containers=tuple(
            [
                (container.name, container.resources, _get_init_container_kind(container.restart_policy))
                for container in spec.init_containers or ()
            ]
        ),
        pod_level=(spec.resources, status.resources, status.allocated_resources),
        overhead=spec.overhead,
        statuses=tuple([(entry.name, entry.resources, entry.allocated_resources) for entry in statuses]),
        infeasible=infeasible,
        written=written,
        limit_references=find_limit_references(spec),
        rejected_limits=_parse_rejected_limits(status),
    )


def _parse_rejected_limits(status: Status) -> _RejectedLimits:
    """Return the memory limits that the kubelet does not apply because they are below the current usage."""
    for condition in status.conditions or ():
        if condition.type == "PodResizeInProgress" and condition.message:
            return frozenset((name, int(limit)) for name, limit in _BELOW_USAGE_PATTERN.findall(condition.message))
    return _NO_REJECTED_LIMITS


def _drop_rejected_limit(resources: ResourceState, *, name: str, rejected_limits: _RejectedLimits) -> ResourceState:
    """Return `resources` without an applied memory limit that is in `rejected_limits`.

    For a cgroup that has no limit, the kubelet reports the desired limit as applied, even after it has rejected it.
    """
    applied = resources.actual
    if applied is None or (name, round_up(applied.limits.memory or 0, MEMORY)) not in rejected_limits:
        return resources
    return replace(resources, actual=replace(applied, limits=applied.limits.with_value(MEMORY, None)))


def _get_init_container_kind(restart_policy: str | None) -> ContainerKind:
    return ContainerKind.SIDECAR if restart_policy == "Always" else ContainerKind.INIT


@lru_cache(maxsize=4096)  # The pods of one template share the result.
def _build_pod_resources(
    *,
    containers: tuple[_ContainerKey, ...],
    init_containers: tuple[_ContainerKey, ...],
    pod_level: tuple[ResourceFields | None, ResourceFields | None, Amounts | None],
    overhead: Amounts | None,
    statuses: tuple[tuple[str, ResourceFields | None, Amounts | None], ...],
    infeasible: bool,
    written: WrittenLimits,
    limit_references: tuple[LimitReference, ...],
    rejected_limits: _RejectedLimits,
) -> PodResources:
    if not containers:
        raise InputError("spec.containers is empty")
    status_by_name = {name: (actual, allocated) for name, actual, allocated in statuses}
    pod = _parse_resource_state(*pod_level, spec_prefix="spec.", status_prefix="status.")
    pod = _drop_rejected_limit(pod, name="", rejected_limits=rejected_limits)

    def get_reference_locations(name: str, resource: Resource) -> tuple[str, ...]:
        """Return the variables and files that expose the limit of `resource` for container `name`.

        A variable falls back to the pod-level limit, but a file falls back directly to the node's allocatable.
        """
        key = (name, f"limits.{RESOURCE_NAMES[resource]}")
        locations = [location for container, field, location in limit_references if (container, field) == key]
        if pod.desired.limits[resource]:
            return tuple(location for location in locations if not location.startswith("$"))
        return tuple(locations)

    def build_container_spec(name: str, desired: ResourceFields | None, kind: ContainerKind) -> ContainerSpec:
        list_name = "containers" if kind is ContainerKind.APP else "initContainers"
        actual, allocated = status_by_name.get(name, (None, None))
        resources = _parse_resource_state(
            desired,
            actual,
            allocated,
            spec_prefix=f"spec.{list_name}[{name}].",
            status_prefix=f"the status of container {name}: ",
        )
        return ContainerSpec(
            name=name,
            kind=kind,
            resources=_drop_rejected_limit(resources, name=name, rejected_limits=rejected_limits),
            written_limits=dict(written).get(name, NO_RESOURCES),
            limit_references=map_resources(lambda resource: get_reference_locations(name, resource)),
        )

    specs = [build_container_spec(*container) for container in init_containers + containers]
    return compute_pod_resources(
        containers=specs, pod=pod, overhead=parse_amounts(overhead, "spec.overhead"), infeasible=infeasible
    )


def _parse_resource_state(
    desired: ResourceFields | None,
    actual: ResourceFields | None,
    allocated: Amounts | None,
    *,
    spec_prefix: str,
    status_prefix: str,
) -> ResourceState:
    """Parse the resources of a pod or a container. The prefixes precede field names in error messages."""
    return ResourceState(
        _parse_requirements(desired, f"{spec_prefix}resources"),
        None if actual is None else _parse_requirements(actual, f"{status_prefix}resources"),
        parse_amounts(allocated, f"{status_prefix}allocatedResources"),
    )


def _parse_requirements(resources: ResourceFields | None, field: str) -> Requirements:
    if resources is None:
        return Requirements()
    requests = parse_amounts(resources.requests, f"{field}.requests")
    try:
        # A limit that is too large to represent has no effect, like any limit at or above the node's allocatable.
        return Requirements(requests, parse_amounts(resources.limits, f"{field}.limits", saturate=True))
    except InputError as error:
        return Requirements(requests, error=str(error))
