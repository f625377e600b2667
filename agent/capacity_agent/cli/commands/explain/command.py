"""`explain`: one worker's decision, from the cluster, a dump, this machine or the registry."""

from msgspec.structs import replace

from capacity_agent.audit.evaluator import SnapshotEvaluator
from capacity_agent.audit.node_evaluation import WorkerEvaluation
from capacity_agent.cli import exit_codes
from capacity_agent.cli.commands.explain.explain_report import build_evaluation_record, build_explain_report
from capacity_agent.cli.flags import cluster_flags
from capacity_agent.cli.flags.options import ExplainOptions
from capacity_agent.cli.flags.worker_flags import (
    build_environment,
    build_policy,
    build_policy_overrides,
    get_node_name,
    get_root,
    is_in_pod,
)
from capacity_agent.cli.terminal import print_json
from capacity_agent.core.allocation.evaluation_context import EvaluationContext
from capacity_agent.core.allocation.node_allocator import NodeAllocator
from capacity_agent.core.errors import InputError, UsageError
from capacity_agent.core.messages.decision_messages import format_decision
from capacity_agent.core.model.decision import ObservedResources
from capacity_agent.core.model.identity import build_host_worker
from capacity_agent.core.model.node_view import WorkerPodInfo, assemble_node_view
from capacity_agent.core.model.node_view_builder import build_worker_pod_info
from capacity_agent.core.model.pods import Pod, get_limit_references
from capacity_agent.core.model.snapshot import Snapshot
from capacity_agent.core.pod_reference import (
    MISSING_REFERENCE_MESSAGE,
    POD_KIND,
    PodReference,
    parse_pod_references,
    resolve_first,
    select_pod,
)
from capacity_agent.core.rule import compute_decision
from capacity_agent.system.downward_api import read_podinfo
from capacity_agent.system.worker_environment import PodEnvironment
from capacity_agent.telemetry.log import format_timestamp
lazy from capacity_agent.cli.commands.explain.explain_registry import evaluate_from_registry
lazy from capacity_agent.kube.client.snapshot_reader import add_slot_inputs, read_namespace_pods, read_node_snapshot


def run_explain(options: ExplainOptions) -> int:
    """Print one worker's decision, and return the exit code for its outcome."""
    evaluation, remark = _evaluate_worker(options)
    exit_code = exit_codes.get_decision_exit_code(evaluation.decision)
    if options.output == "json":
        print_json(build_evaluation_record(evaluation, format_timestamp()))
    elif evaluation.decision.resources or exit_code != exit_codes.EXIT_INVALID_INPUT:
        build_explain_report(evaluation, remark).print_lines()
    if exit_code and (options.output == "json" or exit_code == exit_codes.EXIT_INVALID_INPUT):
        exit_codes.print_error(format_decision(evaluation.decision, evaluation.identity.node))
    return exit_code


def _evaluate_worker(options: ExplainOptions) -> tuple[WorkerEvaluation, str]:
    """Return the worker's evaluation from the source that `options` selects, and a remark for the report."""
    if options.client.registry:
        return evaluate_from_registry(options)
    if options.pod or is_in_pod(options.readings) or (options.readings.root and options.source.cluster):
        return _evaluate_pod(options), ""
    if options.source.cluster or options.source.kubeconfig or options.source.context:
        raise UsageError(MISSING_REFERENCE_MESSAGE)
    return _evaluate_host_worker(options), "This assumes that the worker is the only one on this machine."


def _evaluate_pod(options: ExplainOptions) -> WorkerEvaluation:
    references = parse_pod_references(options.pod or "", options.source.namespace)
    info = read_podinfo(get_root(options.readings)) if options.readings.root or not options.pod else None
    if info:
        if not any(item.name in ("", info.name) and item.namespace in ("", info.namespace) for item in references):
            raise UsageError(
                f"{options.readings.root}/etc/podinfo describes {info.namespace}/{info.name}; omit the pod's name"
            )
        references = [PodReference(POD_KIND, info.namespace, info.name)]
    if dump := cluster_flags.read_dump(options.source):
        snapshot = dump
        pod = resolve_first(references, lambda reference: _select_worker(options, dump, reference))
    else:
        snapshot, pod = resolve_first(references, lambda reference: _read_live_snapshot(options, reference))
    observed = ObservedResources()
    if info:
        node_name = get_node_name(options.readings)
        if node_name not in ("", pod.node):
            raise InputError(f"NODE_NAME is {node_name}, but pod {pod.namespaced_name} is on {pod.node}")
        environment = PodEnvironment(
            root=get_root(options.readings),
            node=pod.node,
            container=options.rule.container,
            host_cgroup=options.readings.host_cgroup,
        )
        _, observed = environment.read(build_worker_pod_info(pod, options.rule.container))
    return _build_evaluator(options, snapshot).evaluate_pod(pod, observed)


def _build_evaluator(options: ExplainOptions, snapshot: Snapshot) -> SnapshotEvaluator:
    policy = build_policy(options.rule, for_pod=True)
    return SnapshotEvaluator(snapshot, policy, options.rule.container, overrides=build_policy_overrides(options.rule))


def _select_worker(options: ExplainOptions, snapshot: Snapshot, reference: PodReference) -> Pod:
    """Return the pod of `reference`, and mark it as a worker, as its registration would, even if unselected."""
    pod = select_pod(reference, snapshot.pods.values())
    if "selector" not in options.source.explicit_flags and get_limit_references(pod):
        # Select the same workers as `audit`, so that both commands compute the same share.
        snapshot.select_detected_workers(options.source.namespace)
    snapshot.select_pods([pod])
    return pod


def _read_live_snapshot(options: ExplainOptions, reference: PodReference) -> tuple[Snapshot, Pod]:
    """Return a snapshot of the referenced pod's node and of its slot count's inputs, and the pod."""
    api = cluster_flags.create_api_client(options.source)
    selectors = options.source.selector
    namespace = reference.namespace or api.get_default_namespace()
    reference = replace(reference, namespace=namespace)
    snapshot = Snapshot({}, {})
    if reference.kind == POD_KIND:
        snapshot = read_node_snapshot(api, selectors, namespace=namespace, name=reference.name)
    if not snapshot.pods:  # The namespace's pods give a workload's pod, or the suggestions for a mistyped name.
        name = select_pod(reference, read_namespace_pods(api, selectors, namespace)).name
        reference = PodReference(POD_KIND, namespace, name)
        snapshot = read_node_snapshot(api, selectors, namespace=namespace, name=name)
    pod = _select_worker(options, snapshot, reference)
    add_slot_inputs(
        api=api,
        snapshot=snapshot,
        slot_pods=_build_evaluator(options, snapshot).list_slot_pods(),
        selectors=selectors,
    )
    return snapshot, pod


def _evaluate_host_worker(options: ExplainOptions) -> WorkerEvaluation:
    identity, observed = build_environment(options.readings, options.rule.container).read()
    assert identity.host is not None
    worker = build_host_worker(identity, identity.host)
    view = assemble_node_view(
        name=identity.node, allocatable=identity.host.allocatable, workers=[worker], other_pods=[]
    )
    policy = build_policy(options.rule, for_pod=False)
    context = EvaluationContext(worker=worker, pod_info=WorkerPodInfo(worker.key), observed=observed, policy=policy)
    decision = compute_decision(NodeAllocator(view), context)
    return WorkerEvaluation(identity, decision, view)
