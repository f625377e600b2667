"""The text report of `audit`: the overcommit, each pool with its remedy, then the corrected and skipped workers."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence

from capacity_agent.audit.audit_row import AuditRow
from capacity_agent.audit.protection import CORRECTED, UNCORRECTED, Protection
from capacity_agent.cli.commands.audit.pool_report import (
    OvercommitSummary,
    describe_owners,
    format_distinct_values,
    get_common_slot_count,
    sort_by_overcommit,
    write_pool_report,
)
from capacity_agent.cli.commands.audit.runtime_report import add_runtime_sections
from capacity_agent.cli.commands.audit.system_pod_advice import add_system_pod_advice
from capacity_agent.cli.terminal import BOLD, GREEN, RED, YELLOW, TextBuffer
from capacity_agent.core.formatting import format_count
from capacity_agent.core.messages.decision_messages import (
    OVERCOMMIT_REMEDY,
    OVERSOLD_REMEDY,
    format_cause_and_remedy,
    format_excess,
    get_node_excess,
)
from capacity_agent.core.model.pods import Pod, get_limit_references
from capacity_agent.core.model.system_pods import is_system_pod
from capacity_agent.core.resources.amounts import RESOURCE_LABELS, RESOURCES, Resource, ResourcePair, format_quantity

_MAX_POOLS = 10
_MAX_UNMATCHED_GROUPS = 5
_SMALLER_SHARE_NOTE = (
    "The sidecar's shares can be smaller than these figures, because of its own requests, the capacity registry's "
    "and a surge slot. The preflight, in an audit of the live cluster, predicts them."
)
# The workers of these protections have a section that already lists their limit references.
_PROTECTIONS_WITH_SECTION = (*UNCORRECTED, Protection.BOUNDED, Protection.HELD)
_UNCORRECTED_LABELS = {
    Protection.NONE: "Without the sidecar",
    Protection.OBSERVED: "In observe mode",
    Protection.REGISTERED: "Registered, but with no limits or capacity files",
}


def build_audit_report(
    workers: list[AuditRow],
    unmatched: list[Pod],
    *,
    unscheduled_count: int,
    minimum: ResourcePair[int],
    wide: bool,
    flags: list[str],
) -> TextBuffer:
    """Return the report of `workers` and of the `unmatched` pods. `flags` are copied into the suggested `explain`."""
    buffer = TextBuffer()
    by_protection: defaultdict[Protection | None, list[AuditRow]] = defaultdict(list)
    for worker in workers:
        by_protection[worker.evaluation.protection].append(worker)
    uncorrected = [worker for protection in UNCORRECTED for worker in by_protection[protection]]
    _add_summary(buffer, uncorrected, by_protection)
    max_rows = None if wide else _MAX_POOLS
    pools = sort_by_overcommit(uncorrected, lambda worker: worker.pod.namespaced_pool_name)
    for name, summary in pools[:max_rows]:
        write_pool_report(buffer, name, summary, minimum=minimum, wide=wide)
    if len(pools) > _MAX_POOLS and not wide:
        buffer.add_section(f"... and {format_count(len(pools) - _MAX_POOLS, 'more pool')}; -o wide shows all.")
    misreported = [worker for worker in by_protection[Protection.BOUNDED] if worker.evaluation.limit_references]
    _add_misreported_workers(buffer, misreported, max_rows)
    _add_file_problems(buffer, workers, max_rows)
    _add_blocked_workers(buffer, by_protection[Protection.HELD], max_rows)
    for protection in CORRECTED:
        corrected = [worker for worker in by_protection[protection] if not worker.needs_fix]
        _add_corrected_workers(buffer, corrected, protection, max_rows=max_rows)
    _add_oversold_nodes(buffer, workers, max_rows)
    add_runtime_sections(buffer, workers)
    if wide:
        _add_worker_table(buffer, workers)
    if unscheduled_count:
        buffer.add_section(f"Not evaluated, because not yet scheduled: {format_count(unscheduled_count, 'worker')}.")
    _add_unmatched_pods(buffer, unmatched, wide=wide)
    if any(not is_system_pod(worker.pod) for worker in by_protection[Protection.NONE]):
        buffer.add_section(_SMALLER_SHARE_NOTE)
    worker_pools = (summary for _, summary in pools if not is_system_pod(summary.workers[0].pod))
    if worst_pool := next(worker_pools, None):
        buffer.add_section("For one worker's calculation:")
        buffer.add_line(
            "  " + shlex.join(["capacity-agent", "explain", worst_pool.workers[0].pod.namespaced_name, *flags])
        )
    return buffer


def _add_summary(
    buffer: TextBuffer, uncorrected: list[AuditRow], by_protection: defaultdict[Protection | None, list[AuditRow]]
) -> None:
    if uncorrected:
        buffer.add_paragraph(str(OvercommitSummary(uncorrected)), f"{BOLD};{RED}")
        buffer.add_paragraph("They have no limits, so the downward API reports the node's allocatable to each.")
    if len(uncorrected) > len(by_protection[Protection.NONE]):
        counts = {_UNCORRECTED_LABELS[protection]: len(by_protection[protection]) for protection in UNCORRECTED}
        buffer.add_paragraph(" ".join(f"{label}: {count:,}." for label, count in counts.items() if count))
    bounded_count = sum(not worker.needs_fix for worker in by_protection[Protection.BOUNDED])
    if bounded_count:
        noun = "other worker" if uncorrected else "worker"
        style = "" if uncorrected else GREEN
        buffer.add_line(f"{format_count(bounded_count, noun)}: both CPU and memory have limits.", style)


def _group_by_pool(workers: list[AuditRow]) -> list[tuple[str, list[AuditRow]]]:
    pools = defaultdict(list)
    for worker in workers:
        pools[worker.pod.namespaced_pool_name].append(worker)
    return sorted(pools.items(), key=lambda pool: (-len(pool[1]), pool[0]))


def _add_omitted_count(buffer: TextBuffer, count: int, *, max_rows: int | None, noun: str) -> None:
    if max_rows is not None and count > max_rows:
        buffer.add_line(f"  ... and {format_count(count - max_rows, f'more {noun}')}")


def _add_misreported_workers(buffer: TextBuffer, workers: list[AuditRow], max_rows: int | None) -> None:
    if workers:
        text = "they have pod-level limits, but the downward API reports the node's allocatable to them."
        buffer.add_section(f"{format_count(len(workers), 'worker')}: {text}", YELLOW)
    pools = _group_by_pool(workers)
    for name, members in pools[:max_rows]:
        references = format_distinct_values(
            location for member in members for location in member.evaluation.limit_references
        )
        containers = format_distinct_values(member.evaluation.decision.container for member in members)
        remedy = f"Set the limits on the container {containers} too"
        if location := describe_owners(members):
            remedy = f"Set the limits {location} too"
        buffer.add_paragraph(f"{name} ({len(members):,}): {references}. {remedy}.", indent="  ")
    _add_omitted_count(buffer, len(pools), max_rows=max_rows, noun="pool")


def _add_file_problems(buffer: TextBuffer, workers: list[AuditRow], max_rows: int | None) -> None:
    """List the pools in which the export removed a downward API file, or left one that shows the whole node."""
    affected = [
        worker
        for worker in workers
        if worker.missing_files
        or (worker.uncorrected_files and worker.evaluation.protection not in _PROTECTIONS_WITH_SECTION)
    ]
    if not affected:
        return
    buffer.add_section(f"{format_count(len(affected), 'worker')}: a downward API file is missing or uncorrected.", RED)
    pools = _group_by_pool(affected)
    for name, members in pools[:max_rows]:
        sentences = [f"{name} ({len(members):,}):"]
        if missing := format_distinct_values(path for member in members for path in member.missing_files):
            sentences.append(f"Missing: {missing}.")
        if uncorrected := format_distinct_values(path for member in members for path in member.uncorrected_files):
            sentences.append(f"Reports the node's allocatable: {uncorrected}.")
        buffer.add_paragraph(" ".join(sentences), indent="  ")
    _add_omitted_count(buffer, len(pools), max_rows=max_rows, noun="pool")
    buffer.add_paragraph(
        "Recreate the pods with the current injection policy. With kustomize, set capacity-agent/export-files. "
        "For a mount with subPathExpr, set capacity-agent/set-limits.",
        indent="  ",
    )


def _add_blocked_workers(buffer: TextBuffer, workers: list[AuditRow], max_rows: int | None) -> None:
    if workers:
        buffer.add_section(f"{format_count(len(workers), 'worker')}: the sidecar blocks their start.", YELLOW)
    pools = _group_by_pool(workers)
    for name, members in pools[:max_rows]:
        buffer.add_paragraph(
            f"{name} ({len(members):,}): {format_cause_and_remedy(members[0].evaluation.decision)}.", indent="  "
        )
    _add_omitted_count(buffer, len(pools), max_rows=max_rows, noun="pool")


def _add_corrected_workers(
    buffer: TextBuffer, workers: list[AuditRow], protection: Protection, *, max_rows: int | None
) -> None:
    if workers:
        delivery = (
            "the capacity registry set their shares as limits"
            if protection is Protection.LIMITS
            else "their share is delivered in files"
        )
        buffer.add_section(f"{format_count(len(workers), 'worker')}: {delivery}.", GREEN)
    pools = _group_by_pool(workers)
    for name, members in pools[:max_rows]:
        shares = " and ".join(filter(None, (_format_share_range(resource, members) for resource in RESOURCES)))
        slot_count = get_common_slot_count(members)
        containers = format_distinct_values(member.evaluation.decision.container for member in members)
        text = f"{name} ({len(members):,}): container {containers} gets {shares}"
        text += f" ({slot_count})." if slot_count else "."
        if references := format_distinct_values(
            location for member in members for location in member.evaluation.limit_references
        ):
            text += f" It must use the files, since {references} would still report the node's allocatable."
        buffer.add_paragraph(text, indent="  ")
    _add_omitted_count(buffer, len(pools), max_rows=max_rows, noun="pool")
    if any(worker.evaluation.estimated for worker in workers):
        buffer.add_paragraph(
            "This is the current slot size. `status` shows the shares that the workers hold.", indent="  "
        )


def _format_share_range(resource: Resource, members: list[AuditRow]) -> str:
    values = [
        member.resource_decisions[resource].value or 0
        for member in members
        if member.resource_decisions[resource].node_wide
    ]
    if not values:
        return ""
    bounds = dict.fromkeys(format_quantity(resource, value) for value in (min(values), max(values)))
    return f"{' to '.join(bounds)} {RESOURCE_LABELS[resource]}"


def _add_oversold_nodes(buffer: TextBuffer, workers: list[AuditRow], max_rows: int | None) -> None:
    excesses = [(worker.pod.node, get_node_excess(worker.resource_decisions)) for worker in workers]
    for is_overcommit, remedy in ((False, OVERSOLD_REMEDY), (True, OVERCOMMIT_REMEDY)):
        nodes = {
            node: excess for node, excess in excesses if any(excess.amount) and excess.is_overcommit == is_overcommit
        }
        if nodes:
            buffer.add_section(f"{format_count(len(nodes), 'node')} oversold: {remedy}.", YELLOW)
        for node, excess in list(nodes.items())[:max_rows]:
            buffer.add_line(f"  {node}, by {format_excess(excess)}")
        _add_omitted_count(buffer, len(nodes), max_rows=max_rows, noun="node")


def _add_worker_table(buffer: TextBuffer, workers: list[AuditRow]) -> None:
    rows: list[Sequence[object]] = [("WORKER", "NODE", "CPU", "SOURCE", "MEMORY", "SOURCE", "CONTAINER", "DELIVERY")]
    for worker in workers:
        decision = worker.evaluation.decision
        cells = [cell for resource in RESOURCES for cell in _build_capacity_cells(worker, resource)]
        delivery = "-" if worker.evaluation.protection is Protection.HELD else decision.delivery
        rows.append((worker.pod.namespaced_name, worker.pod.node, *cells, decision.container, delivery))
    buffer.add_line()
    buffer.add_table("<<><><<<", rows)


def _build_capacity_cells(worker: AuditRow, resource: Resource) -> tuple[str, object]:
    """Return the worker's capacity and its source, or "-" and the reason that it has no capacity."""
    decision = worker.resource_decisions[resource]
    if decision.source and decision.value is not None:
        return format_quantity(resource, decision.value), decision.source
    return "-", worker.evaluation.decision.reason


def _add_system_readers(buffer: TextBuffer, pools: dict[str, list[Pod]], max_rows: int | None) -> None:
    for name, pods in sorted(pools.items())[:max_rows]:
        references = format_distinct_values(location for pod in pods for location in get_limit_references(pod))
        buffer.add_section(f"{name} ({len(pods):,}) reads the node's allocatable through {references}.", YELLOW)
        add_system_pod_advice(buffer, pods)
    _add_omitted_count(buffer, len(pools), max_rows=max_rows, noun="pool")


def _add_unmatched_pods(buffer: TextBuffer, pods: list[Pod], *, wide: bool) -> None:
    readers: Counter[tuple[str, str, tuple[str, ...]]] = Counter()
    others: Counter[tuple[str, str]] = Counter()
    system_readers: defaultdict[str, list[Pod]] = defaultdict(list)
    for pod in pods:
        flag = f"-l {pod.suggested_selector}" if pod.suggested_selector else ""
        references = get_limit_references(pod)
        if references and is_system_pod(pod):
            system_readers[pod.namespaced_pool_name].append(pod)
        elif references:
            readers[pod.namespaced_pool_name, flag, references] += 1
        else:
            others[pod.namespaced_pool_name, flag] += 1
    _add_system_readers(buffer, system_readers, None if wide else _MAX_POOLS)
    if readers:
        max_rows = None if wide else _MAX_POOLS
        pod_count = format_count(readers.total(), "pod")
        buffer.add_section(f"No selector matched {pod_count} whose spec reads the node's allocatable:", YELLOW)
        for (pool, flag, references), count in readers.most_common(max_rows):
            hint = f"; add {flag}" if flag else ""
            buffer.add_paragraph(f"{pool} ({count:,}): {format_distinct_values(references)}{hint}", indent="  ")
        _add_omitted_count(buffer, len(readers), max_rows=max_rows, noun="group")
    if others:
        max_rows = None if wide else _MAX_UNMATCHED_GROUPS
        pod_count = format_count(others.total(), "pod")
        buffer.add_section(f"No selector matched {pod_count} without limits. If some are workers, add their selectors:")
        buffer.add_table("><<", [(count, pool, flag) for (pool, flag), count in others.most_common(max_rows)], "  ")
        _add_omitted_count(buffer, len(others), max_rows=max_rows, noun="group")
