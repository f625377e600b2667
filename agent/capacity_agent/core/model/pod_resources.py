"""Computes a pod's effective requests and limits, with the same arithmetic as the Kubernetes scheduler."""

from collections.abc import Sequence
from enum import Enum

from msgspec import Struct

from capacity_agent.core.errors import InputError
from capacity_agent.core.model.node_view import Source, WorkerResource
from capacity_agent.core.resources.amounts import NO_RESOURCES, UNSET, ZERO, Resource, ResourcePair, map_resources
from capacity_agent.core.resources.quantity import INT64_MAX, round_up

SIDECAR_CONTAINER_NAME = "capacity-agent"
NO_LIMIT_REFERENCES: ResourcePair[tuple[str, ...]] = ResourcePair((), ())
# The kubelet reads applied limits back from cgroups, which round CPU up to 10m and memory down to a page.
_READBACK_ERROR = ResourcePair(range(11), range(-4095, 1))


class ContainerKind(Enum):
    """A container's type. SIDECAR is an init container with restartPolicy Always."""

    APP = "app"
    SIDECAR = "sidecar"
    INIT = "init"


class Requirements(Struct, frozen=True):
    """Requests and limits in billionths of a CPU or of a byte. An unset value is None."""

    requests: ResourcePair[int | None] = UNSET
    limits: ResourcePair[int | None] = UNSET
    error: str = ""  # set for an invalid limit, which is reported only for the worker's container


class ResourceState(Struct, frozen=True):
    """The desired, actual and allocated resources of a container or a pod."""

    desired: Requirements
    actual: Requirements | None = None  # the values that the kubelet reports as applied
    allocated: ResourcePair[int | None] = UNSET


class _LimitRange(Struct, frozen=True):
    """The lower and the higher of a desired and an applied limit. They are equal except during a resize."""

    lower: int
    higher: int  # INT64_MAX for no limit


class ContainerSpec(Struct, frozen=True):
    """A container's input to `compute_pod_resources`."""

    name: str
    kind: ContainerKind
    resources: ResourceState
    written_limits: ResourcePair[bool] = NO_RESOURCES  # the limits that the registry wrote
    limit_references: ResourcePair[tuple[str, ...]] = NO_LIMIT_REFERENCES


class Container(Struct, frozen=True, gc=False):
    """A long-running container, with the resources that the rule would use if it were the worker."""

    name: str
    is_worker_candidate: bool  # could be the worker without the annotation
    spec_limit: ResourcePair[int | None]
    resources: ResourcePair[WorkerResource]
    is_native_sidecar: bool = False
    spec_request: ResourcePair[int] = ZERO  # A missing request defaults to the limit.
    has_request: ResourcePair[bool] = NO_RESOURCES
    # The limits that the registry wrote, which the rule treats as fixed shares.
    written_limits: ResourcePair[int | None] = UNSET
    # The downward API variables and files that refer to a missing limit.
    limit_references: ResourcePair[tuple[str, ...]] = NO_LIMIT_REFERENCES
    error: str = ""

    @property
    def lacks_limits(self) -> bool:
        """Whether CPU or memory has no limit."""
        return self.resources.cpu.limit is None or self.resources.memory.limit is None


class PodResources(Struct, frozen=True, gc=False):
    """A pod's effective request and its long-running containers."""

    pod_request: ResourcePair[int] = ZERO
    containers: tuple[Container, ...] = ()
    has_sidecar: bool = False
    has_cgroup_limit: ResourcePair[bool] = NO_RESOURCES  # whether the kubelet limits the cgroup of the whole pod


def compute_pod_resources(
    containers: Sequence[ContainerSpec], pod: ResourceState, overhead: ResourcePair[int | None], *, infeasible: bool
) -> PodResources:
    """Return the effective resources of a pod. Raise InputError if its request overflows int64.

    Init containers must be in startup order. `infeasible` is whether the kubelet rejected the pod's pending resize.
    """
    requests = map_resources(
        lambda resource: [_get_container_request(container, resource, infeasible) for container in containers]
    )
    pod_level_requests = map_resources(lambda resource: _get_pod_level_request(pod, resource, infeasible))
    running_indexes = [index for index, container in enumerate(containers) if container.kind is not ContainerKind.INIT]

    def compute_pod_request(resource: Resource) -> int:
        request = pod_level_requests[resource]
        if request is None:
            request = _aggregate_requests(containers, requests[resource])
        request += overhead[resource] or 0
        # Only the pod's allocatedResources, which includes the overhead, covers containers that are not yet created.
        return round_up(max(request, pod.allocated[resource] or 0), resource)

    pod_request = map_resources(compute_pod_request)
    if max(pod_request) > INT64_MAX:
        raise InputError("the sum of its requests does not fit in 64 bits")

    pod_limits = map_resources(
        lambda resource: _get_limit_range(pod, resource, infeasible=infeasible, overhead=overhead[resource] or 0)
    )

    def build_worker_resource(index: int, resource: Resource) -> WorkerResource:
        container = containers[index]
        other_nanos = sum(requests[resource][other] for other in running_indexes if other != index)
        other_requests = round_up(other_nanos, resource)
        own_request = round_up(requests[resource][index], resource)
        pod_level_remainder = round_up(pod_level_requests[resource] or 0, resource) - other_requests
        own_limits = _get_limit_range(container.resources, resource, infeasible=infeasible)
        limits = own_limits or pod_limits[resource]
        charged_limit = _get_charged_limit(limits, pod_limits[resource])
        # The registry writes a limit once, before the container exists, so a limit that is being resized is the user's.
        is_written = container.written_limits[resource] and not charged_limit
        fixed_share = own_limits.lower if own_limits and is_written else None
        limit = limits.lower if limits and not fixed_share else None
        return WorkerResource(
            request=max(own_request, pod_level_remainder),
            other_container_requests=other_requests,
            overhead=round_up(overhead[resource] or 0, resource),
            pod_request=pod_request[resource],
            limit=limit,
            source=Source.POD_LIMIT if limit and not own_limits else Source.CONTAINER_LIMIT,
            fixed_share=fixed_share,
            charged_limit=charged_limit,
        )

    def build_container(index: int) -> Container:
        spec = containers[index]
        desired = spec.resources.desired
        resources = map_resources(lambda resource: build_worker_resource(index, resource))
        return Container(
            name=spec.name,
            is_worker_candidate=spec.name != SIDECAR_CONTAINER_NAME,
            is_native_sidecar=spec.kind is ContainerKind.SIDECAR,
            spec_request=map_resources(lambda resource: _get_spec_request(desired, resource)),
            spec_limit=map_resources(lambda resource: round_up(desired.limits[resource] or 0, resource) or None),
            resources=resources,
            has_request=map_resources(lambda resource: desired.requests[resource] is not None),
            written_limits=map_resources(lambda resource: resources[resource].fixed_share),
            # The downward API ignores a pod-level limit.
            limit_references=map_resources(
                lambda resource: (
                    ()
                    if _get_limit_range(spec.resources, resource, infeasible=infeasible)
                    else spec.limit_references[resource]
                )
            ),
            error=desired.error or pod.desired.error,
        )

    return PodResources(
        pod_request=pod_request,
        containers=tuple(map(build_container, running_indexes)),
        has_sidecar=any(container.name == SIDECAR_CONTAINER_NAME for container in containers),
        has_cgroup_limit=map_resources(lambda resource: _has_cgroup_limit(containers, pod, resource)),
    )


def _has_cgroup_limit(containers: Sequence[ContainerSpec], pod: ResourceState, resource: Resource) -> bool:
    """Return whether the pod has a pod-level limit, or all of its containers have one, init containers included."""
    if pod.desired.limits[resource]:
        return True
    return all(container.resources.desired.limits[resource] for container in containers)


def _get_spec_request(desired: Requirements, resource: Resource) -> int:
    request = desired.requests[resource]
    if request is None:
        request = desired.limits[resource] or 0
    return round_up(request, resource)


def _aggregate_requests(containers: Sequence[ContainerSpec], requests: Sequence[int]) -> int:
    """Return the peak sum of `requests`, during initialization or after it."""
    sidecar_total = app_total = init_peak = 0
    for container, request in zip(containers, requests, strict=True):
        if container.kind is ContainerKind.APP:
            app_total += request
        elif container.kind is ContainerKind.SIDECAR:
            sidecar_total += request
        else:
            init_peak = max(init_peak, sidecar_total + request)
    return max(app_total + sidecar_total, init_peak)


def _get_limit_range(
    resources: ResourceState, resource: Resource, *, infeasible: bool, overhead: int = 0
) -> _LimitRange | None:
    """Return the range between the desired and the applied limit, or None if neither is a limit.

    Only the spec declares a limit. A status also has limits that the spec lacks: a pod's has the sum of its
    containers' limits, and a container's has the pod-level limit. `overhead` is included in a pod's applied limit.
    """
    declared_limit = resources.desired.limits[resource]
    if declared_limit is None:
        return None
    desired = min(round_up(declared_limit, resource), INT64_MAX) or INT64_MAX
    applied = desired
    if resources.actual is not None:
        applied = _get_applied_limit(resources.actual.limits[resource], resource, desired=desired, overhead=overhead)
    if not declared_limit and applied == INT64_MAX:
        return None
    lower = min(desired, applied)
    return _LimitRange(lower=lower, higher=applied if infeasible else max(desired, applied))


def _get_applied_limit(reported: int | None, resource: Resource, *, desired: int, overhead: int) -> int:
    """Return the limit that a status reports, without `overhead` and cgroup rounding, or INT64_MAX for none."""
    if not reported:
        return INT64_MAX
    # A kubelet that cannot read the pod's cgroup reports the spec's limit, without the overhead.
    for expected in (desired, desired + round_up(overhead, resource)):
        if round_up(reported, resource) - expected in _READBACK_ERROR[resource]:
            return desired
    return min(round_up(reported - overhead if reported > overhead else reported, resource), INT64_MAX)


def _get_charged_limit(limits: _LimitRange | None, pod_limits: _LimitRange | None) -> int:
    """Return the higher of `limits`, bounded by `pod_limits`, or 0 if that does not exceed the lower."""
    if limits is None:
        return 0
    higher = min(limits.higher, pod_limits.higher) if pod_limits else limits.higher
    return higher if higher > limits.lower else 0


def _get_container_request(container: ContainerSpec, resource: Resource, infeasible: bool) -> int:
    resources = container.resources
    if resources.actual is None:
        return resources.desired.requests[resource] or 0
    return _get_request_during_resize(resources, resource, infeasible)


def _get_pod_level_request(pod: ResourceState, resource: Resource, infeasible: bool) -> int | None:
    """Return the pod-level request, or None. From Kubernetes 1.36, the status also reports the applied value."""
    desired_request = pod.desired.requests[resource]
    if desired_request is None:
        return None
    actual_request = pod.actual.requests[resource] if pod.actual else None
    if actual_request or pod.allocated[resource]:
        return _get_request_during_resize(pod, resource, infeasible)
    return desired_request


def _get_request_during_resize(resources: ResourceState, resource: Resource, infeasible: bool) -> int:
    """Return the largest of the desired, actual and allocated requests. An `infeasible` desired request is ignored."""
    actual_request = resources.actual.requests[resource] if resources.actual else None
    applied_request = max(actual_request or 0, resources.allocated[resource] or 0)
    if infeasible:
        return applied_request
    return max(resources.desired.requests[resource] or 0, applied_request)
