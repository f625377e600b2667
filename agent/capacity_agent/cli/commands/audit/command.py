"""`audit`: evaluates every worker of a cluster, with nothing installed in it."""

import sys
from collections import Counter

from capacity_agent.audit.audit_row import AuditRow
from capacity_agent.audit.evaluator import SnapshotEvaluator
from capacity_agent.audit.network_audit import NetworkReport, audit_network
from capacity_agent.audit.node_evaluation import WorkerEvaluation
from capacity_agent.audit.protection import Protection
from capacity_agent.cli import exit_codes
from capacity_agent.cli.commands.audit.audit_report import build_audit_report
from capacity_agent.cli.commands.audit.network_report import add_network_sections, build_network_record
from capacity_agent.cli.commands.audit.unschedulable_report import add_unschedulable_sections, group_unschedulable_pods
from capacity_agent.cli.flags import cluster_flags
from capacity_agent.cli.flags.options import AuditOptions
from capacity_agent.cli.flags.worker_flags import (
    build_policy,
    build_policy_overrides,
)
from capacity_agent.cli.terminal import print_json
from capacity_agent.core.errors import InputError
from capacity_agent.core.formatting import format_count
from capacity_agent.core.model.decision import Reason
from capacity_agent.core.model.owners import find_owner
from capacity_agent.core.model.pods import Pod, Workload, get_limit_references
from capacity_agent.core.model.snapshot import Snapshot
from capacity_agent.core.model.system_pods import is_system_pod
from capacity_agent.core.model.workload_spec import BUILT_IN_KINDS
from capacity_agent.kube.objects.inventory import Inventory
lazy from capacity_agent.audit.preflight.model import PreflightReport
lazy from capacity_agent.audit.preflight.preflight import Preflight
lazy from capacity_agent.cli.commands.audit.preflight_report import add_preflight_section
lazy from capacity_agent.cli.commands.explain.explain_report import build_evaluation_record
lazy from capacity_agent.kube.client.inventory_reader import read_inventory
lazy from capacity_agent.kube.client.snapshot_reader import add_slot_inputs
lazy from capacity_agent.telemetry.log import format_timestamp

_MAX_INPUT_ERRORS = 3
_MAX_SKIPPED_MESSAGES = 10


def run_audit(options: AuditOptions) -> int:
    """Print the audit. Return EXIT_FINDINGS if a worker needs a fix or a NetworkPolicy blocks a sidecar."""
    policy = build_policy(options.rule, for_pod=True)
    inventory = Inventory()
    snapshot, api = cluster_flags.load_snapshot(options.source, inventory)
    if "selector" not in options.source.explicit_flags:
        snapshot.select_detected_workers(options.source.namespace)
    overrides = build_policy_overrides(options.rule)
    evaluator = SnapshotEvaluator(snapshot, policy, options.rule.container, overrides=overrides)
    if api:
        add_slot_inputs(api, snapshot, evaluator.list_slot_pods())
    evaluations = list(evaluator.evaluate_workers(options.source.namespace))
    pods = snapshot.list_pods(options.source.namespace)
    unmatched = [pod for pod in pods if not pod.selected and (pod.lacks_limits or get_limit_references(pod))]
    if not evaluations:
        raise InputError(_format_no_match_error(options, unmatched))
    rows = [
        AuditRow(snapshot.pods[evaluation.identity.key], evaluation, evaluation.decision.resources)
        for evaluation in evaluations
        if evaluation.decision.resources
    ]
    workers = [pod for pod in pods if pod.selected or pod.sidecar]
    if api:
        read_inventory(api, inventory, workers=workers, workloads=_find_workloads_to_fix(rows))
    network_report = audit_network(inventory.network, workers)
    preflight_report: PreflightReport | None = None
    if api:
        preflight = Preflight(api, snapshot, inventory, container=options.rule.container, overrides=overrides)
        preflight_report = preflight.build_report(_list_preflight_pods(rows), network_report.blocked_routes)
    unscheduled_workers = [pod for pod in workers if not pod.node]
    unschedulable = group_unschedulable_pods(filter(evaluator.lacks_slot, unscheduled_workers))
    if options.output == "json":
        report = _build_json_report(evaluations, unmatched, network_report)
        print_json(report | {"unschedulable": unschedulable, "preflight": preflight_report})
    else:
        wide = options.output == "wide"
        buffer = build_audit_report(
            [row._replace(owner=find_owner(row.pod, inventory.owners)) for row in rows],
            unmatched,
            unscheduled_count=sum(pod.selected and not evaluator.lacks_slot(pod) for pod in unscheduled_workers),
            minimum=policy.minimum,
            wide=wide,
            flags=sys.argv[2:],
        )
        add_unschedulable_sections(buffer, unschedulable, wide=wide)
        if preflight_report:
            add_preflight_section(buffer, preflight_report, wide=wide)
        add_network_sections(buffer, network_report, wide=wide)
        buffer.print_lines()
    decisions = (evaluation.decision for evaluation in evaluations)
    input_errors = [decision.cause for decision in decisions if decision.reason is Reason.UNUSABLE_INPUT]
    _print_warnings(network_report, inventory, input_errors)
    _warn_of_unread_records(rows, snapshot)
    has_blocked_sidecars = any(route.sidecar_count for route in network_report.blocked_routes)
    if has_blocked_sidecars or any(row.needs_fix for row in rows):
        return exit_codes.EXIT_FINDINGS
    return exit_codes.EXIT_INVALID_INPUT if input_errors else exit_codes.EXIT_OK


def _list_preflight_pods(rows: list[AuditRow]) -> list[Pod]:
    """Return the workers that have or need a share."""
    pods = (row.pod for row in rows if row.evaluation.protection is not Protection.BOUNDED)
    return [pod for pod in pods if not is_system_pod(pod)]


def _build_json_report(
    evaluations: list[WorkerEvaluation], unmatched: list[Pod], network_report: NetworkReport
) -> dict[str, object]:
    timestamp = format_timestamp()
    readers = [
        {"pod": pod.name, "namespace": pod.namespace, "reads": references}
        for pod in unmatched
        if (references := get_limit_references(pod))
    ]
    return {
        "workers": [build_evaluation_record(evaluation, timestamp) for evaluation in evaluations],
        "unmatched_readers": readers,
        "network_policies": build_network_record(network_report),
    }


def _print_warnings(network_report: NetworkReport, inventory: Inventory, input_errors: list[str]) -> None:
    for message in network_report.skipped[:_MAX_SKIPPED_MESSAGES]:
        exit_codes.print_error(f"the NetworkPolicy check skipped {message}")
    if inventory.owner_error:
        exit_codes.print_error(f"the advice may not name the owner of {inventory.owner_error}")
    for message in list(dict.fromkeys(input_errors))[:_MAX_INPUT_ERRORS]:
        exit_codes.print_error(message)
    if input_errors:
        exit_codes.print_error(f"{format_count(len(input_errors), 'worker')} could not be evaluated")


def _warn_of_unread_records(rows: list[AuditRow], snapshot: Snapshot) -> None:
    """Name the namespaces in which the slot of a waiting pod may differ from the one that `status` shows."""
    waiting_pods = (row.pod for row in rows if row.evaluation.decision.reason is Reason.NO_SLOT)
    namespaces = {pod.namespace for pod in waiting_pods if not pod.slot_settings.cap} - snapshot.slot_records.keys()
    if namespaces:
        exit_codes.print_error(
            f"the slot count of namespace {', '.join(sorted(namespaces))} was not read, so a waiting pod's slot may "
            "differ from that in `status`; add namespaces to the dump, or allow `get` on them"
        )


def _find_workloads_to_fix(rows: list[AuditRow]) -> set[Workload]:
    workloads = {worker.pod.workload for worker in rows if worker.needs_fix}
    return {workload for workload in workloads if workload and workload.kind in BUILT_IN_KINDS}


def _format_no_match_error(options: AuditOptions, unmatched: list[Pod]) -> str:
    scope = f" in namespace {options.source.namespace}" if options.source.namespace else ""
    selectors = " or ".join(selector.text for selector in options.source.selector)
    message = f"no pod on a node{scope} matches {selectors}"
    labels = Counter(pod.suggested_selector for pod in unmatched if pod.suggested_selector and pod.node)
    hints = ", ".join(f"{label} ({format_count(count, 'pod')})" for label, count in labels.most_common(3))
    return f"{message}; name the workers with --selector" + (f". Pods without limits have: {hints}" if hints else "")
