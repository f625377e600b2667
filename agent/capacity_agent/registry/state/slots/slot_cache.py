"""Keeps the slot counts of all namespaces current."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from capacity_agent.core.model.node_view import SlotCount
from capacity_agent.core.model.nodes import Node
from capacity_agent.core.model.pods import Pod
from capacity_agent.core.model.slot_settings import NO_SLOT_RECORDS, SlotRecords
from capacity_agent.core.resources.amounts import UNSET, ResourcePair
from capacity_agent.core.slots.namespace_slots import NamespaceSlots
from capacity_agent.core.slots.node_pool import ClusterState
from capacity_agent.core.slots.slot_group import SlotPod, requires_slot
from capacity_agent.core.slots.successor_priority import SuccessorPriority
from capacity_agent.registry.state.cluster_node_state import ClusterNodeState
from capacity_agent.registry.state.node_state import Streams
from capacity_agent.registry.state.slots.namespace_state import NamespaceState
from capacity_agent.registry.state.slots.workload_index import WorkloadIndex


class SlotCache:
    """Evaluates namespaces in batches, because one pod's event may change the counts on many nodes."""

    def __init__(
        self, node_states: Mapping[str, ClusterNodeState], streams: Streams, clock: Callable[[], float]
    ) -> None:
        self.namespaces: dict[str, NamespaceState] = {}
        self.active_namespaces: dict[str, NamespaceState] = {}  # Those in which a pod takes a slot.
        self.can_replace = False  # Whether pods without a slot are replaced.
        self.workloads = WorkloadIndex()
        self._node_states = node_states
        self._streams = streams
        self._clock = clock
        self._nodes: dict[str, Node] = {}
        self._cluster = ClusterState(
            nodes=self._nodes, list_node_pods=self._list_node_pods, get_fixed_share=self._get_fixed_share
        )
        self._stale_names: dict[str, None] = {}
        self._stale_listeners: list[Callable[[], None]] = []
        self._evaluation_listeners: list[Callable[[NamespaceState], None]] = [self.workloads.handle_evaluation]

    def subscribe_to_staleness(self, listener: Callable[[], None]) -> None:
        """Call `listener` whenever `evaluate_stale_namespaces` has work to do."""
        self._stale_listeners.append(listener)

    def subscribe(self, listener: Callable[[NamespaceState], None]) -> None:
        """Call `listener` after each evaluation of a namespace."""
        self._evaluation_listeners.append(listener)

    def put_pod(self, old_pod: Pod | None, pod: Pod | None) -> None:
        """Apply a pod's creation (`old_pod` is None), update or deletion (`pod` is None)."""
        if old_pod and pod is None:
            state = self.namespaces[old_pod.namespace]
            state.remove_pod(old_pod)
            self._handle_change(state)
        if pod:
            state = self._ensure_namespace(pod.namespace)
            state.put_pod(pod)
            if pod.sidecar and requires_slot(pod, pod.sidecar.policy):
                self.active_namespaces[state.name] = state
            self._handle_change(state)

    def put_node(self, name: str, node: Node | None) -> None:
        """Store `node`, or remove it if None."""
        if node:
            self._nodes[name] = node
        else:
            self._nodes.pop(name, None)
        self._cluster.allowed_nodes.clear()
        self.mark_all_stale()

    def update_records(self, changes: Iterable[tuple[str, SlotRecords | None]]) -> None:
        """Apply each (namespace, records) in `changes`. Records of None are a deletion."""
        for name, records in changes:
            state = self._ensure_namespace(name)
            state.records = records or NO_SLOT_RECORDS
            self._handle_change(state)

    def observe_view(self, node_state: ClusterNodeState) -> None:
        """Mark the namespaces of the node's fixed-share workers as stale, after the node's view has changed."""
        for worker in node_state.view.workers:
            if worker.waiting or worker.fixed_share != UNSET:
                name = node_state.pods[worker.key].namespace
                self.active_namespaces[name] = self.namespaces[name]
                self.mark_stale(name)

    def mark_stale(self, name: str) -> None:
        """Schedule an evaluation of namespace `name`."""
        self._stale_names[name] = None
        for listener in self._stale_listeners:
            listener()

    def mark_all_stale(self) -> None:
        """Schedule an evaluation of each namespace in which a pod takes a slot."""
        for name in self.active_namespaces:
            self.mark_stale(name)

    def evaluate_stale_namespaces(self) -> Iterator[tuple[str, dict[str, SlotCount]]]:
        """Evaluate the stale namespaces. Yield each node on which a count changed, with the new counts by pod UID."""
        stale_names = self._stale_names
        self._stale_names = {}
        for name in stale_names:
            if state := self.active_namespaces.get(name):
                yield from self._evaluate_namespace(state).items()

    def _evaluate_namespace(self, state: NamespaceState) -> dict[str, dict[str, SlotCount]]:
        pods = [self._build_slot_pod(pod) or pod for pod in state.pods.values()]
        slots = NamespaceSlots(self._cluster, pods, state.records)
        state.evaluate(slots, now=self._clock(), connected_uids=self._streams, can_replace=self.can_replace)
        changed_counts = self._find_changed_counts(state, slots)
        if not slots.groups:
            del self.active_namespaces[state.name]
            self._handle_change(state)
        for listener in self._evaluation_listeners:
            listener(state)
        return changed_counts

    def _find_changed_counts(self, state: NamespaceState, slots: NamespaceSlots) -> dict[str, dict[str, SlotCount]]:
        """Return the new count of each placed pod that has none in its registration, by node name and pod UID."""
        changed_counts: dict[str, dict[str, SlotCount]] = defaultdict(dict)
        priority = SuccessorPriority(slots)
        for group in slots.groups.values():
            for slot_pod in group.slot_pods:
                pod = slot_pod.pod
                if not pod.node or slot_pod.held_slot_count:
                    continue
                slot_count = priority.apply_to(state.get_slot_count(slots, group, pod), group, pod.node)
                if self._node_states[pod.node].slot_counts.get(pod.uid) != slot_count:
                    changed_counts[pod.node][pod.uid] = slot_count
        return changed_counts

    def _build_slot_pod(self, pod: Pod) -> SlotPod | None:
        """Return `pod` as a SlotPod, or None if it takes no slot."""
        sidecar = pod.sidecar
        is_observing = bool(sidecar and sidecar.observing)
        node_state = self._node_states.get(pod.node)
        registration = node_state.registrations.get(pod.uid) if node_state else None
        if registration and registration.holds_share:
            request = registration.request
            return SlotPod(
                pod=pod,
                policy=request.policy,
                holds_slot=True,
                held_slot_count=registration.slot_count.slots,
                is_observing=request.observing,
            )
        worker = node_state.allocator.workers.get(pod.uid) if node_state else None
        if node_state and worker and worker.waiting and (policy := node_state.get_policy(pod.uid, self._streams)):
            return SlotPod(pod=pod, policy=policy, is_observing=is_observing)
        if sidecar is None or registration or not requires_slot(pod, sidecar.policy):
            return None
        # The pod is unscheduled, or runs on a share that the database has lost.
        holds_slot = bool(pod.started) or self._get_fixed_share(pod) != UNSET
        return SlotPod(pod=pod, policy=sidecar.policy, holds_slot=holds_slot, is_observing=is_observing)

    def _list_node_pods(self, node_name: str) -> Iterable[Pod]:
        node_state = self._node_states.get(node_name)
        return node_state.pods.values() if node_state else ()

    def _get_fixed_share(self, pod: Pod) -> ResourcePair[int | None]:
        node_state = self._node_states.get(pod.node)
        worker = node_state.allocator.workers.get(pod.uid) if node_state else None
        return worker.fixed_share if worker else UNSET

    def _ensure_namespace(self, name: str) -> NamespaceState:
        if name not in self.namespaces:
            self.namespaces[name] = NamespaceState(name)
        return self.namespaces[name]

    def _handle_change(self, state: NamespaceState) -> None:
        if state.name in self.active_namespaces:
            self.mark_stale(state.name)
        elif not state.pods and state.records is NO_SLOT_RECORDS:
            del self.namespaces[state.name]
