"""The registry's cache of nodes, pods and workers. It does no I/O, and only the event loop calls it."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from capacity_agent.core.errors import UnavailableError
from capacity_agent.core.model.identity import Identity
from capacity_agent.core.model.nodes import Node
from capacity_agent.core.model.pods import Pod
from capacity_agent.core.model.worker_status import WorkerStatus
from capacity_agent.core.resources.amounts import ZERO, subtract_resources, sum_resources
from capacity_agent.registry.state.cluster_node_state import ClusterNodeState, ResizeError
from capacity_agent.registry.state.host_node_state import HostNodeState
from capacity_agent.registry.state.node_state import NodeState
from capacity_agent.registry.state.registration import Registration, Stream
from capacity_agent.registry.state.share_recovery import ShareRecovery
from capacity_agent.registry.state.slots.slot_cache import SlotCache
from capacity_agent.registry.storage.journal import Change, Journal

REGISTRATIONS_TABLE = "registrations"
# In journal changes. Removing a large pool with its bookings must not block the event loop.
_REMOVAL_BATCH_SIZE = 200


class ClusterCache:
    """Indexes nodes, pods, registrations and streams, and keeps each node's view current.

    Outside a cluster, a disconnected worker stays registered for `grace_seconds`.
    """

    def __init__(self, *, journal: Journal, in_cluster: bool, grace_seconds: float, clock: Callable[[], float]) -> None:
        self.in_cluster = in_cluster
        self.cluster_nodes: dict[str, ClusterNodeState] = {}
        self._host_nodes: dict[str, HostNodeState] = {}
        self.nodes: Mapping[str, NodeState] = self.cluster_nodes if in_cluster else self._host_nodes
        self.pods: dict[str, Pod] = {}  # including unscheduled pods
        self.registrations: dict[str, Registration] = {}
        self.keys_by_name: dict[str, set[str]] = {}  # of registered workers
        self.streams: dict[str, list[Stream]] = {}
        self.capacity = ZERO
        self.synced = not in_cluster  # whether the initial list of nodes and pods is complete
        self.share_recovery = ShareRecovery(clock)
        self.slots = SlotCache(self.cluster_nodes, self.streams, clock)
        self._journal = journal
        self._clock = clock
        self._grace_seconds = 0 if in_cluster else grace_seconds
        self._views_enabled = not in_cluster  # Views built during the initial list would be wasted work.
        self._outage_cause: str | None = None
        self._node_listeners: list[Callable[[str], None]] = []
        self._removal_listeners: list[Callable[[str], None]] = []
        self._removal_deadlines: dict[str, float] = {}
        self._replacing_pod_uids: set[str] = set()

    def subscribe(self, listener: Callable[[str], None]) -> None:
        """Call `listener` with a node's name whenever the node's workers change."""
        self._node_listeners.append(listener)

    def unsubscribe(self, listener: Callable[[str], None]) -> None:
        """Remove a `listener` that was passed to `subscribe`."""
        self._node_listeners.remove(listener)

    def subscribe_to_removals(self, listener: Callable[[str], None]) -> None:
        """Call `listener` with a worker's key just before its registration is removed."""
        self._removal_listeners.append(listener)

    def notify_node_changed(self, node_name: str) -> None:
        """Call each listener that was passed to `subscribe` with `node_name`."""
        for listener in self._node_listeners:
            listener(node_name)

    def notify_streams(self, key: str) -> None:
        """Make each stream of worker `key` check whether it has a new response to send."""
        for stream in self.streams.get(key, ()):
            stream.notify()

    @property
    def has_outage(self) -> bool:
        """Whether a watch is down, so that the views may be stale."""
        return self._outage_cause is not None

    @property
    def outage_cause(self) -> str | None:
        """The cause that was passed to `begin_outage`, for error messages."""
        return self._outage_cause

    def begin_outage(self, cause: str) -> None:
        """Mark the views as stale. No grant grows until `end_outage` is called."""
        self._outage_cause = cause

    def end_outage(self) -> None:
        """Mark the views as current."""
        self._outage_cause = None

    def begin_pod_replacement(self, uid: str) -> None:
        """Block the admission of pod `uid` until it is deleted or `cancel_pod_replacement` is called."""
        self._replacing_pod_uids.add(uid)

    def cancel_pod_replacement(self, uid: str) -> None:
        """Allow the admission of pod `uid` again."""
        self._replacing_pod_uids.discard(uid)

    def is_being_replaced(self, uid: str) -> bool:
        """Return whether the registry is deleting pod `uid`."""
        return uid in self._replacing_pod_uids

    def load_registrations(self, registrations: Iterable[Registration]) -> None:
        """Index stored `registrations`. Those of the other mode stay stored, in case the mode is a mistake."""
        node_names = set()
        for registration in registrations:
            identity = registration.request.identity
            is_pod = identity.host is None
            if is_pod == self.in_cluster:
                self._index_registration(identity, registration)
                node_names.add(identity.node)
        self._refresh_nodes(node_names)

    def update_nodes(self, changes: Iterable[tuple[str, Node | None]]) -> None:
        """Apply each (name, node) in `changes`. A node of None is a deletion."""
        changed_names = []
        for name, node in changes:
            node_state = self.cluster_nodes.get(name)
            old_node = node_state.node if node_state else None
            if old_node != node:
                self._ensure_cluster_node(name).node = node
                self.slots.put_node(name, node)
                changed_names.append(name)
        self._refresh_nodes(changed_names)

    def update_pods(self, changes: Iterable[tuple[str, Pod | None]]) -> None:
        """Apply each (UID, pod) in `changes`. A pod of None is a deletion."""
        changed_names = set()
        for key, pod in changes:
            old_pod = self.pods.get(key)
            if old_pod == pod:
                continue
            if old_pod and old_pod.node:
                changed_names.add(old_pod.node)
                if pod is None or pod.node != old_pod.node:
                    self.cluster_nodes[old_pod.node].remove_pod(key)
            if pod:
                self.pods[key] = pod
                if pod.node:
                    self._ensure_cluster_node(pod.node).pods[key] = pod
                    changed_names.add(pod.node)
            else:
                del self.pods[key]
                self.share_recovery.forget_pod(key)
                self._replacing_pod_uids.discard(key)
            self.slots.put_pod(old_pod, pod)
            self._update_removal_deadline(key)
            self.notify_streams(key)
        self._refresh_nodes(changed_names)

    def rebuild_views(self) -> Iterator[str]:
        """Rebuild each node's view and then yield its name, so that the caller can let other tasks run."""
        self._views_enabled = True
        for name in list(self.nodes):
            self._refresh_node(name)
            yield name

    def mark_synced(self) -> None:
        """Record that the initial list is complete, and build the views unless `rebuild_views` has."""
        if not self._views_enabled:
            self._views_enabled = True
            self._refresh_nodes(list(self.nodes))
        self.synced = True
        admitted_keys = {key for key, registration in self.registrations.items() if registration.admitted}
        self.share_recovery.start(self.pods.keys() - admitted_keys)
        for key in self.registrations.keys() - self.pods.keys():
            self._update_removal_deadline(key)
        self.slots.mark_all_stale()

    def update_slot_counts(self) -> Iterator[str]:
        """Update the stale slot counts, and yield the name of each node on which a count changed.

        Other tasks may run between two nodes. A node's counts and its view therefore change together: a sidecar that
        received its count with an older view would divide the node by one more than that count.
        """
        if not self.synced:
            return
        for name, slot_counts in self.slots.evaluate_stale_namespaces():
            node_state = self.cluster_nodes.get(name)
            if node_state is None:
                continue
            node_state.slot_counts |= {key: count for key, count in slot_counts.items() if key in node_state.pods}
            self._refresh_node(name)
            for key in node_state.slot_counts:
                self.notify_streams(key)
            yield name

    def record_resize_error(self, key: str, instance_id: str, message: str) -> bool:
        """Report to sidecar `instance_id` why the limits of pod `key` cannot be set. Return whether the pod exists."""
        pod = self.pods.get(key)
        if pod is None or pod.terminating:
            return False
        self.cluster_nodes[pod.node].resize_errors[key] = ResizeError(instance_id, message)
        self._refresh_node(pod.node)
        self.notify_streams(key)
        return True

    def is_connected(self, key: str) -> bool:
        """Return whether worker `key` has an open stream."""
        return key in self.streams

    def add_stream(self, stream: Stream) -> None:
        """Index `stream`, and refresh its worker's node."""
        self.streams.setdefault(stream.identity.key, []).append(stream)
        self._handle_stream_change(stream.identity)

    def remove_stream(self, stream: Stream) -> None:
        """Remove `stream` from the index, and refresh its worker's node."""
        streams = self.streams[stream.identity.key]
        streams.remove(stream)
        if not streams:
            del self.streams[stream.identity.key]
        self._handle_stream_change(stream.identity)

    def remove_departed_workers(self) -> list[Registration]:
        """Remove and return one batch of the registrations whose pod is deleted or whose grace period is over."""
        now = self._clock()
        expired_keys = [key for key, deadline in self._removal_deadlines.items() if deadline <= now]
        max_pending_changes = len(self._journal.pending) + _REMOVAL_BATCH_SIZE
        removed = []
        for key in expired_keys:
            if len(self._journal.pending) >= max_pending_changes:
                break
            registration = self.registrations[key]
            self.store_registration(registration.request.identity, None)
            removed.append(registration)
        return removed

    def get_status(self, key: str) -> WorkerStatus | None:
        """Return the status of worker `key`, or None if it is not registered."""
        registration = self.registrations.get(key)
        if registration is None:
            return None
        return self.nodes[registration.request.identity.node].statuses.get(key)

    def require_synced(self) -> None:
        """Raise UnavailableError until the initial list is complete."""
        if not self.synced:
            cause = self._outage_cause or "the initial list is in progress"
            raise UnavailableError(f"the capacity registry has not synced with the cluster yet: {cause}")

    def store_registration(self, identity: Identity, registration: Registration | None) -> None:
        """Store `registration` for `identity`, or remove it if None. A failed commit rolls the change back."""
        key = identity.key
        if registration is None:
            for listener in self._removal_listeners:
                listener(key)
        previous = self.registrations.get(key)

        def apply_registration(value: Registration | None) -> None:
            self._index_registration(identity, value)
            self._refresh_node(identity.node, changed_key=key)
            epoch_changed = value and previous and value.epoch != previous.epoch
            if epoch_changed or len(self.streams.get(key, ())) > 1:
                self.notify_streams(key)  # An earlier sidecar instance must learn that it is superseded.

        apply_registration(registration)
        change = Change(
            table=REGISTRATIONS_TABLE, key=key, value=registration, undo=lambda: apply_registration(previous)
        )
        self._journal.pending.append(change)

    def _index_registration(self, identity: Identity, registration: Registration | None) -> None:
        key = identity.key
        ensure_node = self._ensure_cluster_node if self.in_cluster else self._ensure_host_node
        node_state = ensure_node(identity.node)
        keys_with_name = self.keys_by_name.setdefault(identity.namespaced_name, set())
        if registration:
            self.registrations[key] = registration
            node_state.registrations[key] = registration
            keys_with_name.add(key)
        else:
            del self.registrations[key]
            del node_state.registrations[key]
            keys_with_name.discard(key)
            if not keys_with_name:
                del self.keys_by_name[identity.namespaced_name]
        self._update_removal_deadline(key)

    def _handle_stream_change(self, identity: Identity) -> None:
        key = identity.key
        if not self.in_cluster:
            self._ensure_host_node(identity.node).update_connection(key, self.streams)
            self._update_removal_deadline(key)
            self._refresh_node(identity.node)
            return
        pod = self.pods.get(key)
        if pod and pod.node:
            self._refresh_node(pod.node, changed_key=key)

    def _update_removal_deadline(self, key: str) -> None:
        registration = self.registrations.get(key)
        if registration is None or self._is_worker_present(key, registration.request.identity.node):
            self._removal_deadlines.pop(key, None)
        else:
            self._removal_deadlines[key] = self._clock() + self._grace_seconds

    def _is_worker_present(self, key: str, node_name: str) -> bool:
        if not self.in_cluster:
            return key in self.streams
        if not self.synced:
            return True
        pod = self.pods.get(key)
        return pod is not None and pod.node in ("", node_name)

    def _ensure_cluster_node(self, name: str) -> ClusterNodeState:
        if name not in self.cluster_nodes:
            self.cluster_nodes[name] = ClusterNodeState(name)
        return self.cluster_nodes[name]

    def _ensure_host_node(self, name: str) -> HostNodeState:
        if name not in self._host_nodes:
            self._host_nodes[name] = HostNodeState(name)
        return self._host_nodes[name]

    def _refresh_nodes(self, names: Iterable[str]) -> None:
        for name in names:
            self._refresh_node(name)

    def _refresh_node(self, name: str, changed_key: str = "") -> None:
        """Rebuild the view of node `name`, and notify its streams and the listeners of any change."""
        node_state = self.nodes.get(name)
        if node_state is None or not self._views_enabled:
            return
        old_capacity = node_state.total_capacity
        old_statuses = node_state.statuses
        view_changed = node_state.rebuild_view(self.streams, changed_key)
        capacity_change = subtract_resources(node_state.total_capacity, old_capacity)
        self.capacity = sum_resources((self.capacity, capacity_change))
        if node_state.is_empty:
            self.cluster_nodes.pop(name, None)
            self._host_nodes.pop(name, None)
        if view_changed:
            if isinstance(node_state, ClusterNodeState):
                self.slots.observe_view(node_state)
            for key in node_state.statuses:
                self.notify_streams(key)
        if view_changed or node_state.is_empty or old_statuses != node_state.statuses:
            self.notify_node_changed(name)
