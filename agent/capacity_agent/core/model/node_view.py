"""The node view: the allocation rule's input for one node."""

from collections.abc import Iterable
from enum import StrEnum
from heapq import nlargest
from operator import itemgetter

from msgspec import Struct, field
from msgspec.structs import replace

from capacity_agent.core.resources.amounts import (
    NO_RESOURCES,
    RESOURCES,
    UNSET,
    ZERO,
    Resource,
    ResourcePair,
    min_resources,
    sum_resources,
)
from capacity_agent.core.resources.quantity import INT64_MAX

CgroupLimits = tuple[tuple[str, int], ...]  # (cgroup ID, limit) pairs, from innermost to outermost
_LARGEST_POD_COUNT = 3
_MAX_AMOUNTS = ResourcePair(INT64_MAX, INT64_MAX)


class Source(StrEnum):
    """The origin of a worker's capacity."""

    CONTAINER_LIMIT = "container_limit"
    POD_LIMIT = "pod_limit"
    CGROUP = "cgroup"
    REQUEST = "request"
    NODE_SHARE = "node_share"


class WorkerResource(Struct, frozen=True, gc=False):
    """One worker's request, limit and fixed share in one resource."""

    request: int = 0
    other_container_requests: int = 0  # the requests of the pod's other running containers
    overhead: int = 0
    pod_request: int = 0  # what the scheduler charges for the whole pod
    limit: int | None = None
    source: Source = Source.CONTAINER_LIMIT  # of the limit
    cgroup_id: str = ""  # outside Kubernetes: the cgroup that sets the limit, which workers may share
    fixed_share: int | None = None
    cap: int | None = None  # a maximum that the worker declares, which can only lower its capacity
    parent_cgroups: CgroupLimits = ()  # the ancestors of `cgroup_id` that have limits
    charged_limit: int = 0  # during a resize, the higher of the two limits; `limit` is the lower. Otherwise 0.


class Worker(Struct, frozen=True, gc=False):
    """A worker's entry in a node view."""

    key: str
    name: str
    resources: ResourcePair[WorkerResource]
    refused: bool = False
    terminating: bool = False
    cpuset: str = ""
    slot_group: str = ""  # the namespace, whose workers share a slot count; set only if one on this node has `slots`
    slots: int = 0  # the count that the worker's share comes from, or 0 if it has none
    waiting: bool = False  # the worker needs a fixed share and has none yet

    @property
    def fixed_share(self) -> ResourcePair[int | None]:
        """The fixed share of each resource."""
        return ResourcePair(self.resources.cpu.fixed_share, self.resources.memory.fixed_share)

    def with_resource(self, resource: Resource, worker_resource: WorkerResource) -> Worker:
        """Return a copy whose entry for `resource` is `worker_resource`."""
        return replace(self, resources=self.resources.with_value(resource, worker_resource))

    def with_fixed_share(self, resource: Resource, fixed_share: int | None) -> Worker:
        """Return this worker with `fixed_share` of `resource`. None removes the fixed share."""
        worker_resource = self.resources[resource]
        if worker_resource.fixed_share == fixed_share:
            return self
        return self.with_resource(resource, replace(worker_resource, fixed_share=fixed_share))

    def with_default_fixed_shares(self, fixed_shares: ResourcePair[int | None]) -> Worker:
        """Return this worker with `fixed_shares` for the resources that have no fixed share yet."""
        worker = self
        for resource in RESOURCES:
            if self.resources[resource].fixed_share is None:
                worker = worker.with_fixed_share(resource, fixed_shares[resource])
        return worker

    def with_cap(self, resource: Resource, cap: int | None) -> Worker:
        """Return this worker with `resource` capped at `cap`. None removes the cap."""
        worker_resource = self.resources[resource]
        if worker_resource.cap == cap:
            return self
        return self.with_resource(resource, replace(worker_resource, cap=cap))


class SlotCount(Struct, frozen=True, gc=False, omit_defaults=True):
    """The number of slots that a node has for one namespace. It is stored with a fixed share."""

    slots: int = 0  # 0: there is no count, or it is pending
    description: str = field(default="", name="origin")  # such as "8 slots per node"
    pending: str = ""  # why the count is not known yet
    remedy: str = ""  # what to do if no slot is free, or if there is no count
    # Stored rows may have these two fields, which no calculation uses.
    replicas: int = 0
    exceeds_even_spread: bool = field(default=False, name="crowded")
    min_share: ResourcePair[int] = ZERO  # the worker does not start on less
    overcommit: bool = False  # the worker takes its slot even if that is not free


NO_SLOT_COUNT = SlotCount()


class OtherPod(Struct, frozen=True, gc=False):
    """A pod that is not a worker."""

    name: str
    pod_request: ResourcePair[int]
    terminating: bool = False


class NodeView(Struct, frozen=True, gc=False):
    """A node's allocatable resources, its workers, and the requests of its other pods."""

    name: str
    allocatable: ResourcePair[int]
    workers: tuple[Worker, ...] = ()
    other_pod_requests: ResourcePair[int] = ZERO  # charged for pods that are not workers
    terminating_pod_requests: ResourcePair[int] = (
        ZERO  # the part of `other_pod_requests` that belongs to terminating pods
    )
    largest_other_pods: tuple[OtherPod, ...] = ()
    error: str = ""  # set if the shareable capacity cannot be computed


class WorkerPodInfo(Struct, frozen=True, gc=False):
    """The details of a pod that the registry sends only to that pod's sidecar."""

    key: str
    container_id: str = ""
    spec_limit: ResourcePair[int | None] = UNSET
    error: str = ""
    container: str = ""  # empty outside Kubernetes
    container_reason: str = ""
    slot_count: SlotCount = NO_SLOT_COUNT
    written_limits: ResourcePair[int | None] = UNSET  # the limits that the registry wrote
    resizing: str = ""  # the message of the pod's PendingResize, as sent on the wire
    resize_error: str = ""  # set if the limits cannot be written or applied
    has_dedicated_machine: bool = False  # the machine that the sidecar sees may be the pod's own VM
    unenforced_limits: ResourcePair[bool] = NO_RESOURCES  # the container runtime would not apply such a limit
    workload_kind: str = ""  # empty if the pod has no controller
    workload_name: str = ""


def assemble_node_view(
    name: str, allocatable: ResourcePair[int], workers: Iterable[Worker], *, other_pods: list[OtherPod], error: str = ""
) -> NodeView:
    """Return the view of node `name`. The result does not depend on the order of `workers` or `other_pods`."""
    requests = sum_resources(pod.pod_request for pod in other_pods)
    terminating_requests = sum_resources(pod.pod_request for pod in other_pods if pod.terminating)
    return NodeView(
        name=name,
        allocatable=allocatable,
        workers=tuple(sorted(workers, key=lambda worker: worker.key)),
        other_pod_requests=min_resources(requests, _MAX_AMOUNTS),
        terminating_pod_requests=min_resources(terminating_requests, _MAX_AMOUNTS),
        largest_other_pods=_find_largest_pods(other_pods),
        error=error,
    )


def _find_largest_pods(pods: list[OtherPod]) -> tuple[OtherPod, ...]:
    """Return the pods with the largest nonzero requests of each resource, without duplicates."""
    largest_pods = {}
    for resource in RESOURCES:
        entries = [(pod.pod_request[resource], pod.name, pod) for pod in pods]
        for request, name, pod in nlargest(_LARGEST_POD_COUNT, entries, key=itemgetter(0, 1)):
            if request:
                largest_pods[name] = pod
    return tuple(largest_pods.values())
