"""The state of one node that both modes share: its registrations, its view and its workers' statuses."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from capacity_agent.core.allocation.node_allocation import is_shared_resource
from capacity_agent.core.allocation.node_allocator import NodeAllocator
from capacity_agent.core.model.decision import Policy
from capacity_agent.core.model.identity import Identity
from capacity_agent.core.model.node_view import NodeView, Worker, WorkerPodInfo
from capacity_agent.core.model.pods import Pod
from capacity_agent.core.model.worker_status import NO_EXCESS, NodeExcess, WorkerStatus
from capacity_agent.core.resources.amounts import (
    RESOURCES,
    ZERO,
    ResourcePair,
    map_resources,
    subtract_resources,
    sum_resources,
)
from capacity_agent.registry.state.grant import GrantContext
from capacity_agent.registry.state.registration import Registration, Stream, apply_request
from capacity_agent.registry.state.worker_status_builder import build_worker_status

Streams = Mapping[str, Sequence[Stream]]  # by worker key, oldest first


class NodeState(ABC):
    """A node's view and statuses. Each subclass builds the view from its own source of workers."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.pods: dict[str, Pod] = {}  # empty outside Kubernetes
        self.registrations: dict[str, Registration] = {}
        self.allocator = NodeAllocator(NodeView(name, ZERO))
        self.version = 0
        self.serialized_view = b""  # shared by the node's streams; empty until one of them sends the current view
        self.statuses: dict[str, WorkerStatus] = {}  # replaced and never mutated, because other threads read it
        self.total_capacity = ZERO
        self.excess = NO_EXCESS

    @property
    def view(self) -> NodeView:
        """The view from the last call to `rebuild_view`."""
        return self.allocator.view

    @property
    @abstractmethod
    def is_empty(self) -> bool:
        """Whether the node has no state left, so that the cache can drop it."""

    @abstractmethod
    def get_pod_info(self, stream: Stream) -> WorkerPodInfo:
        """Return what the sidecar of `stream` needs to know about its own pod."""

    @abstractmethod
    def build_grant_context(self, identity: Identity, *, is_recovering: bool) -> GrantContext:
        """Return the registry's own data about the worker `identity`, to check its request against."""

    @abstractmethod
    def _build_view(self, streams: Streams) -> NodeView: ...

    def rebuild_view(self, streams: Streams, changed_key: str = "") -> bool:
        """Recompute the view and the workers' statuses. Return whether the view changed.

        If `changed_key` is set, only that worker's streams or registration changed, which seldom changes the view.
        """
        old_statuses = self.statuses
        if self._try_update_status(changed_key, streams):
            change = subtract_resources(self.statuses[changed_key].capacity, old_statuses[changed_key].capacity)
            self.total_capacity = sum_resources((self.total_capacity, change))
            return False
        view = self._build_view(streams)
        view_changed = view != self.view
        if view_changed:
            self.allocator = NodeAllocator(view)
            self.version += 1
            self.serialized_view = b""
        self.statuses = {worker.key: self._build_status(worker, streams) for worker in view.workers}
        self.excess = self._compute_excess()
        self.total_capacity = sum_resources(status.capacity for status in self.statuses.values())
        return view_changed

    def _compute_excess(self) -> NodeExcess:
        if not any(status.oversold for status in self.statuses.values()):
            return NO_EXCESS
        is_overcommit = any(map(self.allocator.is_overcommitted_by_shares, RESOURCES))
        return NodeExcess(map_resources(self.allocator.get_oversold_amount), is_overcommit)

    def get_policy(self, key: str, streams: Streams) -> Policy | None:
        """Return the policy of worker `key` from its newest stream, else its registration, else its pod's spec."""
        if worker_streams := streams.get(key):
            return worker_streams[-1].policy
        if registration := self.registrations.get(key):
            return registration.request.policy
        pod = self.pods.get(key)
        return pod.sidecar.policy if pod and pod.sidecar else None

    def _try_update_status(self, key: str, streams: Streams) -> bool:
        """Update the status of worker `key` alone. Return False if the whole view must be rebuilt instead."""
        return False

    def _get_resize_error(self, key: str) -> str:
        return ""

    def _apply_sidecar_state(self, worker: Worker, streams: Streams, allocatable: ResourcePair[int]) -> Worker:
        """Return `worker` with its registration applied, and with `waiting` set if it waits for a slot."""
        registration = self.registrations.get(worker.key)
        if registration:
            worker = apply_request(worker, registration.request, registration.fixed_share)
            if registration.admitted or registration.holds_share:
                return worker
        policy = self.get_policy(worker.key, streams)
        if policy is None or not policy.takes_slot or self._is_running(worker.key, streams):
            return worker
        for resource in RESOURCES:
            worker_resource = worker.resources[resource]
            if worker_resource.fixed_share is not None:
                continue
            if policy.has_fixed_share(resource) and is_shared_resource(worker_resource, allocatable[resource]):
                return replace(worker, waiting=True)
        return worker

    def _is_running(self, key: str, streams: Streams) -> bool:
        if worker_streams := streams.get(key):
            return worker_streams[-1].running
        pod = self.pods.get(key)
        return bool(pod and pod.started)

    def _build_status(self, worker: Worker, streams: Streams) -> WorkerStatus:
        registration = self.registrations.get(worker.key)
        instance_id = registration.request.instance.id if registration else None
        return build_worker_status(
            allocator=self.allocator,
            worker=worker,
            pod=self.pods.get(worker.key),
            registration=registration,
            connected=any(stream.instance.id == instance_id for stream in streams.get(worker.key, ())),
            resize_error=self._get_resize_error(worker.key),
        )
