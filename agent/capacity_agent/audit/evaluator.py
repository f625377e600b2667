"""Evaluates the workers of a cluster snapshot without a registry, for `explain` and `audit`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from capacity_agent.audit.node_evaluation import WorkerConfig, WorkerEvaluation, build_configured_view, evaluate_node
from capacity_agent.core.messages.slot_messages import format_slots_per_node
from capacity_agent.core.model.decision import ObservedResources, Policy
from capacity_agent.core.model.node_view import NodeView, SlotCount
from capacity_agent.core.model.node_view_builder import build_worker
from capacity_agent.core.model.nodes import Node
from capacity_agent.core.model.pods import Pod, Workload
from capacity_agent.core.model.policy_overrides import NO_OVERRIDES, PolicyOverrides
from capacity_agent.core.model.slot_settings import NO_SLOT_RECORDS
from capacity_agent.core.model.snapshot import Snapshot
from capacity_agent.core.model.workload_spec import WorkloadSpec, infer_workload_spec
from capacity_agent.core.resources.amounts import UNSET, ResourcePair
from capacity_agent.core.slots.namespace_slots import NamespaceSlots
from capacity_agent.core.slots.node_pool import ClusterState
from capacity_agent.core.slots.slot_group import SlotGroup, SlotPod, get_group_key, requires_slot
from capacity_agent.core.slots.successor_priority import SuccessorPriority


class SnapshotEvaluator:
    """Evaluates a snapshot's workers. `container` is the value of --container.

    `default_policy` applies to pods without a sidecar, and `overrides` to the settings of pods that have one.
    """

    def __init__(
        self, snapshot: Snapshot, default_policy: Policy, container: str, *, overrides: PolicyOverrides = NO_OVERRIDES
    ) -> None:
        self._snapshot = snapshot
        self._default_policy = default_policy
        self._container = container
        self._overrides = overrides
        self._pods_by_node: dict[str, list[Pod]] = defaultdict(list)
        self._pods_by_namespace: dict[str, list[Pod]] = defaultdict(list)
        self._slots_by_namespace: dict[str, NamespaceSlots] = {}
        self._priorities: dict[str, SuccessorPriority] = {}
        for pod in snapshot.pods.values():
            self._pods_by_node[pod.node].append(pod)
            self._pods_by_namespace[pod.namespace].append(pod)

    def evaluate_pod(self, pod: Pod, observed: ObservedResources) -> WorkerEvaluation:
        """Return the evaluation of `pod`, as if its sidecar had read `observed`."""
        return next(self._evaluate_node(pod.node, [pod], observed))

    def evaluate_workers(self, namespace: str = "") -> Iterator[WorkerEvaluation]:
        """Yield the evaluation of each scheduled worker in `namespace` ("" for all), by node and then by name."""
        observed = ObservedResources()
        for node_name, pods in sorted(self._pods_by_node.items()):
            target_pods = [pod for pod in pods if pod.selected and namespace in ("", pod.namespace)]
            if node_name and target_pods:
                target_pods.sort(key=lambda pod: (pod.namespace, pod.name))
                yield from self._evaluate_node(node_name, target_pods, observed)

    def evaluate_pods(self, pods: Iterable[Pod]) -> Iterator[WorkerEvaluation]:
        """Yield the evaluation of each of `pods`, which are scheduled workers. Each node is evaluated once."""
        pods_by_node = defaultdict(list)
        for pod in pods:
            pods_by_node[pod.node].append(pod)
        for node_name, target_pods in pods_by_node.items():
            yield from self._evaluate_node(node_name, target_pods, ObservedResources())

    def build_node_view(self, node_name: str) -> NodeView:
        """Return the view of a node, with only the fixed shares that its pods show."""
        return build_configured_view(*self._get_node_inputs(node_name))

    def list_slot_pods(self) -> list[Pod]:
        """Return the pods that take a slot. Their namespaces and workloads decide the slot counts."""
        return [pod for pod in self._snapshot.pods.values() if _is_worker(pod) and self._takes_slot(pod)]

    def build_namespace_slots(self, namespace: str) -> NamespaceSlots:
        """Return the slot groups of `namespace`, without counts."""
        cluster = ClusterState(
            nodes=self._snapshot.nodes,
            list_node_pods=lambda node_name: self._pods_by_node.get(node_name, ()),
            get_fixed_share=self._get_fixed_share,
        )
        pods = [self._build_slot_pod(pod) or pod for pod in self._pods_by_namespace[namespace]]
        return NamespaceSlots(cluster, pods, self._snapshot.slot_records.get(namespace, NO_SLOT_RECORDS))

    def get_namespace_slots(self, namespace: str) -> NamespaceSlots:
        """Return the slot groups of `namespace`, with the counts that the registry has or would derive."""
        if namespace not in self._slots_by_namespace:
            slots = self.build_namespace_slots(namespace)
            slots.resolve_counts({})
            slots.derive_counts(self.get_workload_specs(slots))
            self._slots_by_namespace[namespace] = slots
            self._priorities[namespace] = SuccessorPriority(slots)
        return self._slots_by_namespace[namespace]

    def get_slot_count(self, group: SlotGroup, node_name: str) -> SlotCount:
        """Return the count that the registry sends to a pod of `group` on the node."""
        namespace = group.newest.pod.namespace
        slot_count = self.get_namespace_slots(namespace).get_slot_count(group, node_name)
        return self._priorities[namespace].apply_to(slot_count, group, node_name)

    def lacks_slot(self, pod: Pod) -> bool:
        """Return whether `pod` is unschedulable because no node on which it fits has a free slot."""
        return pod.may_lack_slot and self.get_namespace_slots(pod.namespace).lacks_slot(pod)

    def get_workload_specs(self, slots: NamespaceSlots) -> dict[Workload, WorkloadSpec | None]:
        """Return the spec of each workload in `slots`. One that the snapshot lacks is inferred from its pods."""
        read_specs = self._snapshot.workload_specs
        return {
            group.workload: read_specs.get(group.workload) or infer_workload_spec(group.workload, group.pods)
            for group in slots.groups.values()
            if group.workload and group.has_spec
        }

    def _evaluate_node(
        self, node_name: str, target_pods: list[Pod], observed: ObservedResources
    ) -> Iterator[WorkerEvaluation]:
        return evaluate_node(*self._get_node_inputs(node_name), target_pods=target_pods, observed=observed)

    def _get_node_inputs(self, node_name: str) -> tuple[Node, list[Pod], dict[str, WorkerConfig]]:
        """Return the node, its pods, and the configuration of each worker by pod UID."""
        node = self._snapshot.nodes.get(node_name)
        if node is None:
            node = Node(node_name, error=f"node {node_name} is not among the nodes that were read")
        pods = self._pods_by_node[node_name]
        worker_configs = {pod.uid: self._build_worker_config(pod) for pod in pods if _is_worker(pod)}
        return node, pods, worker_configs

    def _get_policy(self, pod: Pod) -> Policy:
        """Return the policy of the pod's sidecar with the overrides applied, or the default if it has no sidecar."""
        if pod.sidecar is None:
            return self._default_policy
        return self._overrides.apply_to(pod.sidecar)

    def _takes_slot(self, pod: Pod) -> bool:
        policy = self._get_policy(pod)
        if not (policy.fixed or any(policy.set_limits)):
            return pod.sidecar is not None and _holds_slot(pod)
        return requires_slot(pod, policy, self._container)

    def _build_worker_config(self, pod: Pod) -> WorkerConfig:
        policy = self._get_policy(pod)
        if not self._takes_slot(pod):
            return WorkerConfig(pod, policy, self._container)
        slots = self.get_namespace_slots(pod.namespace)
        group = slots.groups[get_group_key(pod)]
        slot_count = self.get_slot_count(group, pod.node)
        if _holds_slot(pod) and (cap := pod.slot_settings.cap):
            slot_count = replace(slot_count, slots=cap, description=format_slots_per_node(cap))
        return WorkerConfig(
            pod=pod,
            policy=policy,
            container=self._container,
            takes_slot=True,
            holds_slot=_holds_slot(pod),
            slot_count=slot_count,
            is_count_from_pods=bool(group.derivation and group.has_spec)
            and pod.workload not in self._snapshot.workload_specs,
        )

    def _build_slot_pod(self, pod: Pod) -> SlotPod | None:
        if not (_is_worker(pod) and self._takes_slot(pod)):
            return None
        holds_slot = _holds_slot(pod)
        return SlotPod(
            pod=pod,
            policy=self._get_policy(pod),
            holds_slot=holds_slot,
            # Only the registry has a share's count, but a pod's cap was the record at its creation.
            held_slot_count=pod.slot_settings.cap if holds_slot else 0,
            is_observing=pod.sidecar is None or pod.sidecar.observing,
        )

    def _get_fixed_share(self, pod: Pod) -> ResourcePair[int | None]:
        return build_worker(pod, self._container).fixed_share if pod.sidecar else UNSET


def _holds_slot(pod: Pod) -> bool:
    """Return whether `pod` shows a fixed share, or has started with a sidecar that requires one."""
    if pod.termination_message_share != UNSET:
        return True
    if any(container.written_limits != UNSET for container in pod.resources.containers):
        return True
    return bool(pod.started and pod.sidecar and pod.sidecar.policy.takes_slot and not pod.sidecar.observing)


def _is_worker(pod: Pod) -> bool:
    """Return whether the registry counts `pod`. It counts every pod that has a sidecar, regardless of labels."""
    return pod.selected or pod.sidecar is not None
