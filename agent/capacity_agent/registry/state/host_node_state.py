"""The state of a machine outside Kubernetes, whose view is built from what its workers report."""

from typing import override

from capacity_agent.core.allocation.node_allocator import NodeAllocator
from capacity_agent.core.model.identity import Identity, build_host_worker
from capacity_agent.core.model.node_view import NO_SLOT_COUNT, NodeView, WorkerPodInfo, assemble_node_view
from capacity_agent.core.resources.amounts import ZERO
from capacity_agent.registry.state.grant import GrantContext
from capacity_agent.registry.state.node_state import NodeState, Streams
from capacity_agent.registry.state.registration import Stream


class HostNodeState(NodeState):
    """A machine outside Kubernetes. Its workers are those that are registered or have an open stream."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._connected_workers: dict[str, Identity] = {}

    @property
    @override
    def is_empty(self) -> bool:
        return not (self._connected_workers or self.registrations)

    def update_connection(self, key: str, streams: Streams) -> None:
        """Record the identity in the newest stream of worker `key`, or that the worker has no stream left."""
        if key in streams:
            self._connected_workers[key] = streams[key][-1].identity
        else:
            del self._connected_workers[key]

    @override
    def get_pod_info(self, stream: Stream) -> WorkerPodInfo:
        return WorkerPodInfo(stream.identity.key)

    @override
    def build_grant_context(self, identity: Identity, *, is_recovering: bool) -> GrantContext:
        assert identity.host is not None
        allocator = self.allocator
        if not self.view.workers:
            allocator = NodeAllocator(NodeView(self.name, identity.host.allocatable))
        return GrantContext(
            allocator=allocator,
            worker=build_host_worker(identity, identity.host),
            slot_count=NO_SLOT_COUNT,
            is_recovering=is_recovering,
        )

    @override
    def _build_view(self, streams: Streams) -> NodeView:
        registrations = sorted(self.registrations.values(), key=lambda registration: registration.arrival_index)
        identities = [registration.request.identity for registration in registrations]
        identities += [identity for key, identity in self._connected_workers.items() if key not in self.registrations]
        hosts = [(identity, identity.host) for identity in identities if identity.host]
        # The first worker to arrive sets the machine's size, so no later request can shrink it.
        allocatable = hosts[0][1].allocatable if hosts else ZERO
        workers = [
            self._apply_sidecar_state(build_host_worker(identity, host), streams, allocatable)
            for identity, host in hosts
        ]
        return assemble_node_view(name=self.name, allocatable=allocatable, workers=workers, other_pods=[])
