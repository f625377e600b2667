"""Builds a worker's status from its pod, its registration and its node."""

from msgspec.structs import replace

from capacity_agent.core.allocation.node_allocation import get_effective_limit
from capacity_agent.core.allocation.node_allocator import NodeAllocator
from capacity_agent.core.allocation.set_limits import apply_resize_status
from capacity_agent.core.messages.decision_messages import format_cause_and_remedy
from capacity_agent.core.model.decision import Delivery, Outcome, get_delivery
from capacity_agent.core.model.node_view import Source, Worker
from capacity_agent.core.model.node_view_builder import build_worker_pod_info
from capacity_agent.core.model.pods import Pod, infer_worker_container
from capacity_agent.core.model.worker_status import WorkerState, WorkerStatus
from capacity_agent.core.resources.amounts import (
    CPU,
    MEMORY,
    NO_RESOURCES,
    RESOURCES,
    UNSET,
    ZERO,
    ResourcePair,
    map_resources,
    min_resources,
)
from capacity_agent.registry.state.registration import Registration

_NO_SOURCES: ResourcePair[Source | None] = ResourcePair(None, None)
_RUNNING_STATES = (WorkerState.REGISTERED, WorkerState.DISCONNECTED)


def build_worker_status(
    *,
    allocator: NodeAllocator,
    worker: Worker,
    pod: Pod | None,
    registration: Registration | None,
    connected: bool,
    resize_error: str,
) -> WorkerStatus:
    """Return the status of `worker`. `connected` is whether the registered sidecar instance has an open stream."""
    view = allocator.view
    resources = worker.resources
    node_wide = map_resources(
        lambda resource: get_effective_limit(resources[resource], view.allocatable[resource]) is None
    )
    delivery, reads_node_capacity = _evaluate_delivery(pod, registration, node_wide)
    oversold = any(
        resources[resource].fixed_share and allocator.get_oversold_amount(resource) for resource in RESOURCES
    )
    status = WorkerStatus(
        key=worker.key,
        name=worker.name,
        node=view.name,
        state=WorkerState.MISSING,
        capacity=ZERO,
        sources=_NO_SOURCES,
        node_wide=any(node_wide),
        available=False,
        terminating=False,
        delivery=delivery,
        oversold=oversold,
    )
    if registration is None:
        return _build_unregistered_status(
            allocator=allocator, worker=worker, pod=pod, status=status, reads_node_capacity=reads_node_capacity
        )
    request = registration.request
    decision = request.decision
    if pod and request.policy.set_limits != NO_RESOURCES and not request.observing:
        pod_info = build_worker_pod_info(pod, request.identity.container, resize_error=resize_error)
        decision = apply_resize_status(
            decision=registration.decision, policy=request.policy, pod_info=pod_info, observed=None
        )
    state = _get_worker_state(registration, decision.outcome, connected)
    if state is WorkerState.OBSERVING:
        unprotected = any(node_wide) or reads_node_capacity
    else:
        unprotected = reads_node_capacity and state in _RUNNING_STATES
    status = replace(
        status,
        state=state,
        version=request.version,
        cause=format_cause_and_remedy(decision),
        reason=decision.reason,
        unprotected=unprotected,
        oversold=oversold or registration.partially_recovered,
        would_refuse=request.observing and decision.outcome is Outcome.REFUSE,
    )
    if not registration.admitted or registration.ended or decision.resources is None:
        return status
    # `granted` already reflects workers_per_node. On a host, applying it again would reallocate once per worker.
    min_worker_count = request.policy.workers_per_node if pod else 0
    capacity = registration.granted
    for each_allocator in {allocator, allocator.limit_to_host(decision.host_capacity)}:
        cpu = each_allocator.get_capacity(CPU, worker, min_worker_count)
        memory = each_allocator.get_capacity(MEMORY, worker, min_worker_count)
        capacity = min_resources(capacity, ResourcePair(cpu, memory))
    return replace(
        status,
        capacity=capacity,
        sources=ResourcePair(decision.resources.cpu.source, decision.resources.memory.source),
        available=connected and decision.outcome is Outcome.REGISTER,
        terminating=worker.terminating,
    )


def _build_unregistered_status(
    *, allocator: NodeAllocator, worker: Worker, pod: Pod | None, status: WorkerStatus, reads_node_capacity: bool
) -> WorkerStatus:
    if pod and pod.termination_message_share != UNSET:
        # The --once sidecar has exited, so nothing registers the worker again after the database was lost.
        resources = worker.resources
        sources: ResourcePair[Source | None] = map_resources(
            lambda resource: Source.NODE_SHARE if resources[resource].fixed_share else resources[resource].source
        )
        capacity = map_resources(lambda resource: allocator.get_capacity(resource, worker))
        return replace(
            status, state=WorkerState.REGISTERED, capacity=capacity, sources=sources, unprotected=reads_node_capacity
        )
    # A worker that has not started has read no capacity yet, and its sidecar may still connect.
    return replace(
        status, unprotected=bool(pod and pod.started) and (reads_node_capacity or status.delivery is Delivery.NONE)
    )


def _evaluate_delivery(
    pod: Pod | None, registration: Registration | None, node_wide: ResourcePair[bool]
) -> tuple[Delivery, bool]:
    """Return the delivery, and whether a `resourceFieldRef` gives the worker the whole node with no exports."""
    if pod is None:
        reported_delivery = registration.request.decision.delivery if registration else None
        return reported_delivery or Delivery.NONE, False
    exports = bool(pod.sidecar and pod.sidecar.policy.exports and not pod.sidecar.observing)
    if registration:
        exports = (exports or registration.request.policy.exports) and not registration.request.observing
        exports &= registration.admitted or registration.holds_share
    else:
        exports &= bool(pod.started)
    container = infer_worker_container(pod, registration.request.identity.container if registration else "")
    if container is None:
        return Delivery.NONE, False
    has_limit = map_resources(lambda resource: not node_wide[resource] or bool(container.written_limits[resource]))
    delivery = get_delivery(has_limit, exports, unenforced=pod.unenforced_limits)
    return delivery, not exports and any(container.limit_references)


def _get_worker_state(registration: Registration, outcome: Outcome, connected: bool) -> WorkerState:
    request = registration.request
    if outcome is Outcome.REFUSE and not request.observing:
        return WorkerState.REFUSED
    if registration.ended:
        return WorkerState.STOPPED
    if request.observing:
        return WorkerState.OBSERVING
    if outcome is Outcome.WAIT:
        return WorkerState.WAITING
    return WorkerState.REGISTERED if connected or request.once else WorkerState.DISCONNECTED
