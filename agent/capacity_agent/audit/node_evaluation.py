"""Evaluates the workers of one node from their pod objects, as their sidecars and the registry would."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from capacity_agent.audit.protection import Protection, get_protection
from capacity_agent.core.allocation.evaluation_context import EvaluationContext
from capacity_agent.core.allocation.node_allocation import is_shared_resource
from capacity_agent.core.allocation.node_allocator import NodeAllocator
from capacity_agent.core.allocation.set_limits import apply_resize_status
from capacity_agent.core.allocation.slot_allocation import compute_slot_allocation
from capacity_agent.core.model.decision import (
    Decision,
    ObservedResources,
    OnUnlimited,
    Outcome,
    Policy,
    ResourceDecision,
    build_invalid_input_decision,
)
from capacity_agent.core.model.identity import Identity
from capacity_agent.core.model.node_view import NO_SLOT_COUNT, NodeView, SlotCount, Worker
from capacity_agent.core.model.node_view_builder import (
    build_node_view,
    build_worker,
    build_worker_pod_info,
)
from capacity_agent.core.model.nodes import Node
from capacity_agent.core.model.pods import Pod, get_limit_references
from capacity_agent.core.resources.amounts import RESOURCES, ResourcePair
from capacity_agent.core.rule import compute_decision

_INFERRED_SPEC_NOTE = "its workload was not read, so its pods were counted, and the default strategy assumed"
_ESTIMATED_SHARE_NOTE = (
    "estimated from the current slot size; "
    "only the capacity registry has the share that was fixed at startup: see explain --registry"
)


class WorkerConfig(Struct, frozen=True, gc=False):
    """A worker's pod, with the settings that come from its workload and from the command's flags."""

    pod: Pod
    policy: Policy
    container: str
    takes_slot: bool = False
    holds_slot: bool = False  # The worker has already acquired its slot.
    slot_count: SlotCount = NO_SLOT_COUNT
    is_count_from_pods: bool = False  # The count comes from the workload's pods, and not from its spec.

    @property
    def has_slot_count(self) -> bool:
        """Whether --workers-per-node or the workload provides a slot count."""
        return bool(self.policy.workers_per_node or self.slot_count.slots)


class WorkerEvaluation(Struct, frozen=True, gc=False):
    """A worker's decision, with the node view that it was computed from."""

    identity: Identity
    decision: Decision
    view: NodeView
    protection: Protection | None = None  # None if the pod was not read or could not be evaluated.
    limit_references: tuple[str, ...] = ()
    estimated: bool = False  # The pod does not show its fixed share, so the decision has the current slot size.
    has_placeholder_node: bool = False  # The node's allocatable is a constant, and no host's was read.


def evaluate_node(
    node: Node,
    pods: Sequence[Pod],
    worker_configs: Mapping[str, WorkerConfig],
    *,
    target_pods: Sequence[Pod],
    observed: ObservedResources,
) -> Iterator[WorkerEvaluation]:
    """Yield the evaluation of each of `target_pods`. `worker_configs` has every worker of `node`, by pod UID."""
    view = build_configured_view(node, pods, worker_configs)
    decisions: dict[str, Decision] = {}
    estimated_uids: set[str] = set()
    if not node.error and _has_slot_contention(worker_configs.values()):
        estimated_uids = {
            worker.key for worker in view.workers if worker.waiting and worker_configs[worker.key].holds_slot
        }
        allocator = NodeAllocator(view)
        workers = tuple(
            _estimate_fixed_share(allocator, worker, worker_configs[worker.key])
            if worker.key in estimated_uids
            else worker
            for worker in view.workers
        )
        observed_by_uid = {pod.uid: observed for pod in target_pods}
        view, decisions = _assign_slots(replace(view, workers=workers), worker_configs, observed_by_uid)
    allocator = NodeAllocator(view)
    for pod in target_pods:
        config = worker_configs[pod.uid]
        if node.error:
            decision = build_invalid_input_decision(node.error)
        else:
            decision = decisions.get(pod.uid) or _compute_worker_decision(allocator, config, observed)
        if config.is_count_from_pods:
            decision = _add_fixed_share_note(decision, _INFERRED_SPEC_NOTE)
        if pod.uid in estimated_uids:
            decision = _add_fixed_share_note(decision, _ESTIMATED_SHARE_NOTE)
        yield WorkerEvaluation(
            identity=Identity(node=node.name, name=pod.name, namespace=pod.namespace, uid=pod.uid),
            decision=decision,
            view=view,
            protection=get_protection(pod, decision),
            limit_references=get_limit_references(pod, decision.container),
            estimated=pod.uid in estimated_uids,
            has_placeholder_node=node.has_placeholder_size and not any(decision.host_capacity),
        )


def build_configured_view(node: Node, pods: Sequence[Pod], worker_configs: Mapping[str, WorkerConfig]) -> NodeView:
    """Return the view of `node`, with only the fixed shares that its pods show."""

    def get_worker(pod: Pod) -> Worker | None:
        config = worker_configs.get(pod.uid)
        return _build_configured_worker(config, node) if config else None

    return build_node_view(node, pods, get_worker)


def _build_configured_worker(config: WorkerConfig, node: Node) -> Worker:
    """Return the view's entry for a worker, capped or refused if its own policy does not allow a share."""
    pod = config.pod
    policy = config.policy
    worker = build_worker(pod, config.container, config.slot_count)
    if config.takes_slot and config.has_slot_count and all(entry.fixed_share is None for entry in worker.resources):
        worker = replace(worker, waiting=True)
    if pod.sidecar is None:
        return worker
    for resource in RESOURCES:
        worker_resource = worker.resources[resource]
        on_unlimited = policy.on_unlimited[resource]
        lacks_slot_count = policy.has_fixed_share(resource) and not config.has_slot_count
        if on_unlimited is OnUnlimited.DIVIDE and not lacks_slot_count:
            continue
        if worker_resource.fixed_share is not None:
            continue
        if not is_shared_resource(worker_resource, node.allocatable[resource]):
            continue
        if worker_resource.request and on_unlimited is not OnUnlimited.REFUSE:
            worker = worker.with_cap(resource, worker_resource.request)
        elif _is_gated(pod):
            worker = replace(worker, refused=True)
    return worker


def _has_slot_contention(configs: Iterable[WorkerConfig]) -> bool:
    """Return whether a slot is held or there are too few. Otherwise the order of slot assignment has no effect."""
    slot_configs = [config for config in configs if config.takes_slot]
    pod_counts = Counter(config.pod.namespace for config in slot_configs)
    return any(
        config.holds_slot or 0 < config.slot_count.slots < pod_counts[config.pod.namespace] for config in slot_configs
    )


def _is_gated(pod: Pod) -> bool:
    """Return whether the sidecar of `pod` still controls the worker's startup."""
    return pod.sidecar is not None and not pod.sidecar.observing and not pod.started


def _estimate_fixed_share(allocator: NodeAllocator, worker: Worker, config: WorkerConfig) -> Worker:
    """Return `worker` with a slot as its fixed share. A long-running sidecar does not record its share in the pod."""
    policy = config.policy
    estimated_worker = replace(worker, waiting=False)
    for resource in RESOURCES:
        worker_resource = worker.resources[resource]
        if (
            policy.has_fixed_share(resource)
            and worker_resource.cap is None
            and is_shared_resource(worker_resource, allocator.view.allocatable[resource])
        ):
            allocation = allocator.compute_for_worker(
                compute_slot_allocation, resource, worker, min_worker_count=policy.workers_per_node
            )
            slot_size = max(allocation.fair_share, worker_resource.request)
            estimated_worker = estimated_worker.with_fixed_share(resource, slot_size)
    return estimated_worker


def _assign_slots(
    view: NodeView, worker_configs: Mapping[str, WorkerConfig], observed_by_uid: Mapping[str, ObservedResources]
) -> tuple[NodeView, dict[str, Decision]]:
    """Assign the free slots to the waiting workers in name order. Return the new view, and the decisions by pod UID."""
    decisions = {}
    allocator = NodeAllocator(view)
    waiting_workers = [worker for worker in view.workers if worker.waiting]
    for worker in sorted(waiting_workers, key=lambda worker: worker.name):
        observed = observed_by_uid.get(worker.key, ObservedResources())
        decision = _compute_worker_decision(allocator, worker_configs[worker.key], observed)
        decisions[worker.key] = decision
        if not decision.resources or not all(entry.value for entry in decision.resources):
            continue
        assigned_worker = replace(worker, waiting=False)
        for resource, resource_decision in zip(RESOURCES, decision.resources, strict=True):
            if resource_decision.fixed:
                assigned_worker = assigned_worker.with_fixed_share(resource, resource_decision.value)
        view = replace(view, workers=tuple(assigned_worker if other is worker else other for other in view.workers))
        allocator = NodeAllocator(view)
    return view, decisions


def _compute_worker_decision(allocator: NodeAllocator, config: WorkerConfig, observed: ObservedResources) -> Decision:
    pod = config.pod
    sidecar = pod.sidecar
    pod_info = build_worker_pod_info(pod, config.container, config.slot_count)
    # Regardless of the command's flags, only the pod's own sidecar exports files or has let the worker start.
    exports = False
    running = False
    if sidecar is not None and not sidecar.observing:
        exports = sidecar.policy.exports
        running = bool(pod.started) and config.policy == sidecar.policy and not allocator.view.error
    context = EvaluationContext(
        worker=allocator.workers[pod.uid],
        pod_info=pod_info,
        observed=observed,
        policy=config.policy,
        running=running,
        observing=not exports,
    )
    decision = compute_decision(allocator, context)
    if sidecar and _is_gated(pod) and decision.outcome is Outcome.REGISTER:
        return apply_resize_status(decision, sidecar.policy, pod_info, observed=None)
    return decision


def _add_fixed_share_note(decision: Decision, note: str) -> Decision:
    """Return `decision` with `note` added to each resource whose share is fixed."""

    def add_note(resource_decision: ResourceDecision) -> ResourceDecision:
        if not resource_decision.fixed:
            return resource_decision
        return replace(resource_decision, notes=(*resource_decision.notes, note))

    if decision.resources is None:
        return decision
    return replace(decision, resources=ResourcePair(*map(add_note, decision.resources)))
