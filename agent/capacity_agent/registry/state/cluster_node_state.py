"""The state of a Kubernetes node, whose view is built from the Node and its pods."""

from itertools import chain
from typing import NamedTuple, override

from msgspec.structs import replace

from capacity_agent.core.model.identity import Identity
from capacity_agent.core.model.node_view import NO_SLOT_COUNT, NodeView, SlotCount, Worker, WorkerPodInfo
from capacity_agent.core.model.node_view_builder import build_node_view, build_worker, build_worker_pod_info
from capacity_agent.core.model.nodes import Node
from capacity_agent.core.model.pods import Pod
from capacity_agent.core.model.worker_status import WorkerState
from capacity_agent.core.resources.amounts import ZERO
from capacity_agent.registry.state.grant import GrantContext
from capacity_agent.registry.state.node_state import NodeState, Streams
from capacity_agent.registry.state.registration import Stream


class ResizeError(NamedTuple):
    """Why the API server rejected the resize that a sidecar instance requested."""

    instance_id: str
    message: str


class ClusterNodeState(NodeState):
    """A Kubernetes node. Its workers are the pods that are selected, registered or connected."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.node: Node | None = None
        self.slot_counts: dict[str, SlotCount] = {}  # of the pods whose registration has no slot count
        self.resize_errors: dict[str, ResizeError] = {}

    @property
    @override
    def is_empty(self) -> bool:
        return not (self.node or self.pods or self.registrations)

    def remove_pod(self, key: str) -> None:
        """Remove pod `key`, with its slot count and resize error."""
        del self.pods[key]
        self.slot_counts.pop(key, None)
        self.resize_errors.pop(key, None)

    @override
    def get_pod_info(self, stream: Stream) -> WorkerPodInfo:
        pod = self.pods[stream.identity.key]
        error = self.resize_errors.get(stream.identity.key)
        return build_worker_pod_info(
            pod=pod,
            container=stream.identity.container,
            slot_count=self.get_slot_count(pod),
            resize_error=error.message if error and error.instance_id == stream.instance.id else "",
        )

    @override
    def build_grant_context(self, identity: Identity, *, is_recovering: bool) -> GrantContext:
        pod = self.pods[identity.key]
        slot_count = self.get_slot_count(pod)
        return GrantContext(
            allocator=self.allocator,
            worker=build_worker(pod, identity.container, slot_count),
            slot_count=slot_count,
            is_recovering=is_recovering,
        )

    def get_slot_count(self, pod: Pod) -> SlotCount:
        """Return the slot count of `pod`.

        A slot's size also depends on the node's other workers, so it is pending while any of theirs is unknown.
        """
        slot_count = self._get_own_slot_count(pod)
        worker = self.allocator.workers.get(pod.uid)
        if worker is None or not worker.waiting:
            return slot_count
        waiting_pods = (self.pods[other.key] for other in self.view.workers if other.waiting and not other.terminating)
        reasons = (self._get_pending_reason(waiting_pod) for waiting_pod in chain([pod], waiting_pods))
        return replace(slot_count, pending=next(filter(None, reasons), slot_count.pending))

    def build_view_with(self, new_pod: Pod, new_worker: Worker) -> NodeView:
        """Return the view as if `new_pod` were on the node, which puts its workload's older pods in its slot group."""
        workers = {**self.allocator.workers, new_pod.uid: new_worker}
        return build_node_view(
            node=self.node or Node(self.name),
            pods=[*self.pods.values(), new_pod],
            get_worker=lambda pod: workers.get(pod.uid),
            registered_uids=self.registrations,
        )

    def _get_own_slot_count(self, pod: Pod) -> SlotCount:
        registration = self.registrations.get(pod.uid)
        if registration and registration.holds_share and registration.slot_count.slots:
            return registration.slot_count
        return self.slot_counts.get(pod.uid, NO_SLOT_COUNT)

    def _get_pending_reason(self, pod: Pod) -> str:
        """Return why the count of `pod` is unknown, or "". A pod that a rebalance defers has a known count."""
        if slot_count := self.slot_counts.get(pod.uid):
            return "" if slot_count.slots else slot_count.pending
        return f"the capacity registry is counting the slots of namespace {pod.namespace}"

    @override
    def _get_resize_error(self, key: str) -> str:
        error = self.resize_errors.get(key)
        return error.message if error else ""

    @override
    def _try_update_status(self, key: str, streams: Streams) -> bool:
        worker = self.allocator.workers.get(key)
        pod = self.pods.get(key)
        if worker is None or pod is None or worker != self._build_worker(pod, streams):
            return False
        # Until a worker registers, its streams do not affect its status.
        if key in self.registrations or self.statuses[key].state is not WorkerState.MISSING:
            self.statuses = self.statuses | {key: self._build_status(worker, streams)}
        return True

    @override
    def _build_view(self, streams: Streams) -> NodeView:
        return build_node_view(
            node=self.node or Node(self.name, error=f"the API server has no node {self.name}"),
            pods=self.pods.values(),
            get_worker=lambda pod: self._build_worker(pod, streams),
            registered_uids=self.registrations,
        )

    def _build_worker(self, pod: Pod, streams: Streams) -> Worker | None:
        """Return `pod` as a worker, or None if it is an ordinary pod."""
        registration = self.registrations.get(pod.uid)
        worker_streams = streams.get(pod.uid)
        if worker_streams and not (registration and registration.admitted):
            container = worker_streams[-1].identity.container
        elif registration:
            container = registration.request.identity.container
        elif pod.selected:
            container = ""
        else:
            return None
        slot_count = self._get_own_slot_count(pod)
        allocatable = self.node.allocatable if self.node else ZERO
        return self._apply_sidecar_state(build_worker(pod, container, slot_count), streams, allocatable)
