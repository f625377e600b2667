"""`explain --registry`: evaluates a worker from the registry's state."""

import grpc
from msgspec.structs import replace

from capacity_agent.audit.decision_refresh import refresh_allocation, remove_enforcement_notes
from capacity_agent.audit.node_evaluation import WorkerEvaluation
from capacity_agent.cli.flags.connection import call_registry
from capacity_agent.cli.flags.options import ExplainOptions
from capacity_agent.cli.flags.worker_flags import (
    build_environment,
    build_policy,
    is_in_pod,
)
from capacity_agent.core.errors import InputError, UsageError
from capacity_agent.core.model.decision import Decision, Outcome
from capacity_agent.core.model.identity import Identity
from capacity_agent.core.model.node_view import NodeView
from capacity_agent.core.pod_reference import (
    MISSING_REFERENCE_MESSAGE,
    POD_KIND,
    PodNotFoundError,
    PodReference,
    find_similar_names,
    parse_pod_references,
    resolve_first,
)
from capacity_agent.core.resources.amounts import format_resources
from capacity_agent.sidecar.session import Mode, Session
from capacity_agent.wire.decisions import DELIVERIES, decode_amounts, decode_decision
from capacity_agent.wire.transport import Metadata
from capacity_agent.wire.v1 import admission_pb2 as pb
from capacity_agent.wire.v1.admission_pb2_grpc import AdmissionServiceStub
from capacity_agent.wire.v1.registry_pb2_grpc import RegistryServiceStub
from capacity_agent.wire.views import decode_view
from capacity_agent.wire.workers import STATES

_SUGGESTION_PAGE_SIZE = 5000


def evaluate_from_registry(options: ExplainOptions) -> tuple[WorkerEvaluation, str]:
    """Return the worker's evaluation, and a remark that says how recent it is."""
    name = options.pod or options.readings.worker_name
    if name:
        references = parse_pod_references(name, options.source.namespace)
        return _evaluate_registered_worker(*resolve_first(references, lambda item: _fetch_worker(options, item)))
    if is_in_pod(options.readings):
        return _evaluate_own_pod(options), "This decision uses the capacity registry's current view of the node."
    raise UsageError(MISSING_REFERENCE_MESSAGE)


def _evaluate_registered_worker(worker: pb.Worker, view: NodeView) -> tuple[WorkerEvaluation, str]:
    identity = _build_identity(worker)
    decision = decode_decision(worker.decision)
    if identity.namespace:  # The registry has the pod's current state.
        decision = replace(decision, delivery=DELIVERIES.get_member(worker.delivery))
        if decision.outcome is Outcome.REGISTER:
            decision = remove_enforcement_notes(decision)
    if decision.outcome is Outcome.REGISTER:
        decision = refresh_allocation(decision, view, worker.key)
        remark = "The calculation uses the node's current pods."
    else:
        # The decision's cause describes the node's earlier state, so the current pods must not be listed under it.
        view = NodeView(view.name, view.allocatable)
        remark = "This is the sidecar's last decision."
    return WorkerEvaluation(identity, decision, view), f"{remark} {_describe_worker_state(worker, decision)}"


def _list_workers(options: ExplainOptions, request: pb.ListWorkersRequest) -> pb.ListWorkersResponse:
    response: pb.ListWorkersResponse = call_registry(
        options.client, lambda channel, *call: AdmissionServiceStub(channel).ListWorkers(request, *call)
    )
    return response


def _fetch_worker(options: ExplainOptions, reference: PodReference) -> tuple[pb.Worker, NodeView]:
    """Return the worker of `reference` and its node's view. Raise InputError unless it exists and has a decision."""
    is_workload = reference.kind != POD_KIND
    if is_workload and not reference.namespace:
        raise UsageError(f"specify the namespace of {reference.kind} {reference.name} with --namespace")
    response = _list_workers(options, pb.ListWorkersRequest(worker=str(reference), detail=True))
    if not response.workers:
        raise _build_not_found_error(options, reference)
    if len(response.workers) > 1 and not is_workload:
        keys = ", ".join(worker.key for worker in response.workers)
        raise InputError(f"the capacity registry has several workers named {reference}; specify one key: {keys}")
    worker = max(response.workers, key=lambda worker: worker.HasField("decision"))
    if worker.HasField("decision"):
        return worker, decode_view(next(node.view for node in response.nodes if node.name == worker.node))
    capacity = decode_amounts(worker.capacity)
    if any(capacity):
        raise InputError(
            f"the capacity registry recovered the share of {worker.name}, {format_resources(capacity)}, from its pod, "
            "and has no record of the decision; run explain without --registry"
        )
    raise InputError(
        f"no sidecar has registered {worker.name}: the pod has no sidecar, or the sidecar cannot reach the capacity "
        "registry; read the sidecar's log, or run explain without --registry"
    )


def _build_not_found_error(options: ExplainOptions, reference: PodReference) -> InputError:
    """Return the cause if the referenced pod or workload is unschedulable, and otherwise suggest similar names."""
    response = _list_workers(options, pb.ListWorkersRequest(page_size=_SUGGESTION_PAGE_SIZE))
    for workload in response.unschedulable.workloads:
        names = workload.pods if reference.kind == POD_KIND else [workload.name]
        if workload.namespace == reference.namespace and reference.name in names:
            return InputError(f"{reference} is unschedulable, because {workload.cause}")
    message = f"the capacity registry has no worker that matches {reference}"
    if suggestions := find_similar_names(reference.name, (worker.name for worker in response.workers)):
        return PodNotFoundError(f"{message}; did you mean {' or '.join(suggestions)}?")
    return PodNotFoundError(f"{message}; `capacity-agent status` lists the workers")


def _build_identity(worker: pb.Worker) -> Identity:
    if "/" in worker.key:  # Only a worker outside Kubernetes has such a key, and it has no namespace.
        return Identity(node=worker.node, name=worker.name, namespace="", uid=worker.key)
    namespace, _, name = worker.name.rpartition("/")
    return Identity(node=worker.node, name=name, namespace=namespace, uid=worker.key)


def _describe_worker_state(worker: pb.Worker, decision: Decision) -> str:
    text = f"The worker is {STATES.get_member(worker.state) or 'unknown'}"
    capacity = decode_amounts(worker.capacity)
    if capacity != decision.capacity:
        text += f", and its current capacity is {format_resources(capacity)}"
    if worker.unprotected:
        text += ". It is unprotected: it reports the whole node as its capacity"
    return f"{text}."


def _evaluate_own_pod(options: ExplainOptions) -> WorkerEvaluation:
    """Evaluate this pod from its node's view. A worker's token permits WatchNode, but not ListWorkers."""
    environment = build_environment(options.readings, options.rule.container)
    mode = Mode(policy=build_policy(options.rule, for_pod=True), observing=options.readings.observe)
    identity, observed = environment.read()
    session = Session(identity, observed, mode)

    def fetch_node_view(channel: grpc.Channel, timeout: float, metadata: Metadata) -> None:
        responses = RegistryServiceStub(channel).WatchNode(session.build_watch_request(), timeout, metadata)
        session.apply_node_view(next(responses), channel)

    call_registry(options.client, fetch_node_view)
    session.update_inputs(*environment.read(session.pod_info))
    decision = session.compute_decision()
    assert decision
    assert session.allocator
    return WorkerEvaluation(session.identity, decision, session.allocator.view)
