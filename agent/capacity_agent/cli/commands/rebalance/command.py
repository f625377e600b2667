"""`rebalance`: derives a namespace's slot counts again, and replaces the pods that have another count."""

import asyncio
import gc
import sys
from contextlib import closing

from capacity_agent.audit.evaluator import SnapshotEvaluator
from capacity_agent.cli import exit_codes
from capacity_agent.cli.commands.rebalance import preflight
from capacity_agent.cli.commands.rebalance.lease import RebalanceLease
from capacity_agent.cli.commands.rebalance.progress import ProgressReporter
from capacity_agent.cli.commands.rebalance.report import build_json_report, build_plan_report, build_summary
from capacity_agent.cli.commands.rebalance.runner import RebalanceRunner, Result
from capacity_agent.cli.flags import cluster_flags
from capacity_agent.cli.flags.options import RebalanceOptions
from capacity_agent.cli.terminal import print_json
from capacity_agent.core.errors import UsageError, quote_value
from capacity_agent.core.model.decision import Policy
from capacity_agent.core.model.pods import Pod, Workload
from capacity_agent.core.model.workload_spec import COUNTED_KINDS
from capacity_agent.kube.client.api_client import KubeClient
from capacity_agent.kube.client.snapshot_reader import add_slot_inputs
from capacity_agent.kube.client.snapshot_watcher import SnapshotWatcher
from capacity_agent.kube.objects.pods import is_pod_ready
from capacity_agent.kube.objects.schema import KubeObject
from capacity_agent.rebalance.model import Observation, RebalanceRequest, parse_workload
from capacity_agent.rebalance.planner import build_plan

_EXIT_CODES = {Result.UNSCHEDULABLE: exit_codes.EXIT_FINDINGS, Result.TIMEOUT: exit_codes.EXIT_UNAVAILABLE}
_RESUME_HINT = "run the same command again to resume"


def run_rebalance(options: RebalanceOptions) -> int:
    """Print the plan, ask for confirmation, and apply it. Return the exit code for the Result."""
    is_json = options.output == "json"
    if not (options.yes or options.dry_run) and (is_json or not (sys.stdin.isatty() and sys.stdout.isatty())):
        raise UsageError("rebalance evicts pods, and asks only on a terminal without -o json; pass --yes or --dry-run")
    api = cluster_flags.create_api_client(options)
    namespace = options.namespace or api.get_default_namespace()
    request = RebalanceRequest(
        namespace=namespace,
        target=_parse_target(options.workload, namespace) if options.workload else None,
        slot_count=options.workers_per_node or 0,
        max_unavailable=options.max_unavailable or 0,
    )
    observation = _read_cluster(api, options, namespace)
    plan = build_plan(request, observation)
    warnings = [] if options.disable_eviction else asyncio.run(preflight.list_blocking_budgets(api, plan))
    if not is_json:
        build_plan_report(plan, warnings, wide=options.output == "wide").print_lines()
        sys.stdout.flush()
    reporter = ProgressReporter(sys.stderr if is_json else sys.stdout)
    result = Result.DRY_RUN if plan.has_work else Result.UNCHANGED
    if plan.has_work and not options.dry_run:
        if not options.yes and not _ask_for_confirmation():
            exit_codes.print_error("cancelled; nothing was changed")
            return exit_codes.EXIT_FINDINGS
        gc.enable()
        runner = RebalanceRunner(
            api,
            SnapshotWatcher(api, options.selector, namespace),
            lease=RebalanceLease(api, namespace),
            snapshot=observation.snapshot,
            reporter=reporter,
            disable_eviction=options.disable_eviction,
        )
        try:
            with closing(reporter):
                result = asyncio.run(runner.run(request, plan, options.timeout))
        except KeyboardInterrupt:
            exit_codes.print_error(f"interrupted; {_RESUME_HINT}")
            raise
        if not is_json:
            build_summary(plan, reporter).print_lines()
    if is_json:
        print_json(build_json_report(plan, reporter, result=result, warnings=warnings))
    sys.stdout.flush()
    _print_failure(result, reporter.wait_messages)
    return _EXIT_CODES.get(result, exit_codes.EXIT_OK)


def _parse_target(text: str, namespace: str) -> Workload:
    if workload := parse_workload(text, namespace):
        return workload
    kinds = ", ".join(kind.lower() for kind in COUNTED_KINDS)
    raise UsageError(f"{quote_value(text)} is not KIND/NAME, such as deployment/pool; the kinds are {kinds}")


def _read_cluster(api: KubeClient, options: RebalanceOptions, namespace: str) -> Observation:
    """Read the nodes, pods, records and workloads. Raise PermissionDeniedError if the run would lack a permission."""
    ready_uids = set()

    def record_readiness(uid: str, _: Pod, item: KubeObject) -> None:
        if is_pod_ready(item):
            ready_uids.add(uid)

    snapshot = cluster_flags.read_live_snapshot(api, options.selector, on_pod=record_readiness)
    slot_pods = SnapshotEvaluator(snapshot, Policy(), "").list_slot_pods()
    permissions = preflight.list_read_permissions(namespace, slot_pods)
    if not options.dry_run:
        permissions += preflight.list_write_permissions(namespace, disable_eviction=options.disable_eviction)
    asyncio.run(preflight.check_permissions(api, permissions))
    add_slot_inputs(api, snapshot, slot_pods)
    return Observation(snapshot, ready_uids)


def _ask_for_confirmation() -> bool:
    print("\nContinue? [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _print_failure(result: Result, wait_messages: list[str]) -> None:
    if result not in _EXIT_CODES:
        return
    for message in wait_messages:
        exit_codes.print_error(message)
    if result is Result.TIMEOUT:
        exit_codes.print_error(f"--timeout expired; {_RESUME_HINT}")
    else:
        exit_codes.print_error("every running pod has the new count; `kubectl describe pod` shows why others wait")
