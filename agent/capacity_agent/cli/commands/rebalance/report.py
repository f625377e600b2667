"""The plan and the summary of a rebalance, as text and as JSON."""

from collections.abc import Sequence

from capacity_agent.cli.commands.rebalance.progress import Action, ProgressReporter
from capacity_agent.cli.terminal import BOLD, YELLOW, TextBuffer
from capacity_agent.core.formatting import format_count
from capacity_agent.core.messages.slot_messages import format_slots_per_node
from capacity_agent.core.resources.amounts import CPU, MEMORY, Resource, ResourcePair, format_quantity
from capacity_agent.rebalance.model import Plan, WorkloadPlan

_MAX_LISTED_PODS = 10


def build_plan_report(plan: Plan, warnings: Sequence[str], *, wide: bool) -> TextBuffer:
    """Return the text of `plan`. With `wide`, it lists every pod that is evicted."""
    buffer = TextBuffer()
    if plan.is_resumed:
        buffer.add_section("Resuming an interrupted rebalance.")
    for pool in plan.pools:
        buffer.add_section(f"{plan.namespace}: {format_slots_per_node(pool.slot_count)}, for {pool.derivation}", BOLD)
        rows = [("WORKLOAD", "RUNNING", "SLOTS", "CPU", "MEMORY")]
        rows += [_build_row(workload, pool.slot_count) for workload in pool.workloads]
        buffer.add_table("<><<<", rows, indent="  ")
        for workload in pool.workloads:
            _add_actions(buffer, workload, wide=wide)
    for warning in warnings:
        buffer.add_section(f"{warning}.", YELLOW)
    if not plan.has_work:
        buffer.add_section("Nothing to do: the count is recorded, and every pod has it.")
    return buffer


def _build_row(workload: WorkloadPlan, slot_count: int) -> tuple[str, str, str, str, str]:
    return (
        workload.name,
        str(workload.running_count),
        _format_change(",".join(map(str, workload.previous_counts)), str(slot_count)),
        _format_change(_format_range(workload.previous_shares, CPU), _format_range(workload.new_shares, CPU)),
        _format_change(_format_range(workload.previous_shares, MEMORY), _format_range(workload.new_shares, MEMORY)),
    )


def _format_change(previous: str, new: str) -> str:
    return new if previous in ("", new) else f"{previous} -> {new}"


def _format_range(shares: Sequence[ResourcePair[int]], resource: Resource) -> str:
    amounts = [share[resource] for share in shares]
    bounds = (min(amounts), max(amounts)) if amounts else ()
    return "..".join(dict.fromkeys(format_quantity(resource, amount) for amount in bounds))


def _add_actions(buffer: TextBuffer, workload: WorkloadPlan, *, wide: bool) -> None:
    actions = []
    if pods := workload.pods_to_recreate:
        actions.append(f"recreates {format_count(len(pods), 'pod')} that never started")
    if pods := workload.pods_to_await:
        actions.append(f"waits for {format_count(len(pods), 'pod')} to end, because {workload.protection}")
    if pods := workload.pods_to_evict:
        actions.append(f"evicts {format_count(len(pods), 'pod')}, {min(len(pods), workload.max_unavailable)} at a time")
    if not actions:
        return
    buffer.add_section(f"{workload.name}: {', and '.join(actions)}{':' if pods else '.'}")
    listed_pods = sorted(pods, key=lambda pod: (pod.node, pod.name))[: None if wide else _MAX_LISTED_PODS]
    if listed_pods:
        buffer.add_table("<<", [(pod.name, pod.node) for pod in listed_pods], indent="  ")
    if len(listed_pods) < len(pods):
        buffer.add_line(f"  and {len(pods) - len(listed_pods):,} more; -o wide lists them")


def build_summary(plan: Plan, reporter: ProgressReporter) -> TextBuffer:
    """Return the number of evictions, and each workload's lowest availability."""
    buffer = TextBuffer()
    evicted_count = reporter.action_counts[Action.EVICTED]
    buffer.add_line(
        f"Evicted {format_count(evicted_count, 'pod')}, and recreated {reporter.action_counts[Action.RECREATED]:,}."
    )
    for workload in plan.workloads:
        if workload.name in reporter.ready_counts:
            ready_count = reporter.ready_counts[workload.name]
            lowest_count = reporter.lowest_ready_counts[workload.name]
            buffer.add_line(f"{workload.name}: {ready_count:,} ready; the lowest observed was {lowest_count:,}.")
    return buffer


def build_json_report(plan: Plan, reporter: ProgressReporter, *, result: str, warnings: Sequence[str]) -> object:
    """Return the document of `-o json`."""
    return {
        "namespace": plan.namespace,
        "result": result,
        "resumed": plan.is_resumed,
        "records": plan.records,
        "evicted": reporter.action_counts[Action.EVICTED],
        "recreated": reporter.action_counts[Action.RECREATED],
        "warnings": warnings,
        "waiting_for": reporter.wait_messages,
        "workloads": [
            _build_workload_record(workload, pool.slot_count, reporter)
            for pool in plan.pools
            for workload in pool.workloads
        ],
    }


def _build_workload_record(workload: WorkloadPlan, slot_count: int, reporter: ProgressReporter) -> object:
    return {
        "name": workload.name,
        "previous_slots": workload.previous_counts,
        "slots": slot_count,
        "previous_share": _build_share_record(workload.previous_shares),
        "share": _build_share_record(workload.new_shares),
        "running": workload.running_count,
        "max_unavailable": workload.max_unavailable,
        "evict": [pod.name for pod in workload.pods_to_evict],
        "recreate": [pod.name for pod in workload.pods_to_recreate],
        "wait_for": [pod.name for pod in workload.pods_to_await],
        "ready": reporter.ready_counts.get(workload.name),
        "lowest_ready": reporter.lowest_ready_counts.get(workload.name),
    }


def _build_share_record(shares: Sequence[ResourcePair[int]]) -> object:
    if not shares:
        return None
    cpu_amounts, memory_amounts = zip(*shares, strict=True)
    return {
        "cpu_milli": {"min": min(cpu_amounts), "max": max(cpu_amounts)},
        "memory_bytes": {"min": min(memory_amounts), "max": max(memory_amounts)},
    }
