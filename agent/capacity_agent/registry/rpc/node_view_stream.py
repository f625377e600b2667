"""Builds the responses of one WatchNode call."""

from typing import NamedTuple

from capacity_agent.core.errors import UnavailableError
from capacity_agent.registry.state import registration_operations
from capacity_agent.registry.state.cluster_cache import ClusterCache
from capacity_agent.registry.state.registration import Stream
from capacity_agent.wire import views
from capacity_agent.wire.v1 import registry_pb2 as pb


class NodeViewResponse(NamedTuple):
    """A WatchNodeResponse in two parts, so that a node's streams share one serialization of its view."""

    message: pb.WatchNodeResponse  # every field except `view`
    serialized_view: bytes = b""  # a WatchNodeResponse with only `view`

    def serialize(self) -> bytes:
        """Return the whole response. Protobuf parses concatenated messages as one message with all their fields."""
        return self.serialized_view + self.message.SerializeToString()


class NodeViewStream:
    """Tracks the last response sent to one sidecar, so that only changes are sent."""

    __slots__ = ("_admitted", "_cluster_cache", "_last_sent", "_sequence", "_stream")

    def __init__(self, cluster_cache: ClusterCache, stream: Stream) -> None:
        self._cluster_cache = cluster_cache
        self._stream = stream
        self._last_sent: object = None
        self._admitted = False
        self._sequence: int | None = None
        registration = cluster_cache.registrations.get(stream.identity.key)
        if registration is None or registration.request.identity.node != stream.identity.node:
            return
        pod = cluster_cache.pods.get(stream.identity.key)
        # A worker with a new policy is evaluated again, unless it has already started.
        keeps_admission = registration.request.policy == stream.policy or bool(pod and pod.started)
        self._admitted = registration.holds_share or (registration.admitted and keeps_admission)
        if registration.request.instance.id == stream.instance.id:
            self._sequence = registration.request.sequence

    def get_next_response(self) -> NodeViewResponse | None:
        """Return the next response, or None if nothing changed. Raise SupersededError or PermissionDeniedError."""
        previous = self._last_sent
        try:
            node_state, pod_info = registration_operations.get_stream_state(self._cluster_cache, self._stream)
        except UnavailableError as error:
            self._last_sent = str(error)
            return None if self._last_sent == previous else NodeViewResponse(pb.WatchNodeResponse(pending=str(error)))
        self._last_sent = (node_state.version, pod_info)
        if self._last_sent == previous:
            return None
        if not node_state.serialized_view:
            view_message = pb.WatchNodeResponse(view=views.encode_view(node_state.view))
            node_state.serialized_view = view_message.SerializeToString()
        message = pb.WatchNodeResponse(
            view_version=node_state.version,
            subject=views.encode_pod_info(pod_info),
            admitted=self._admitted,
            sequence=self._sequence,
        )
        return NodeViewResponse(message, node_state.serialized_view)
