"""The audit's section for the preflight: what enforcing would give each workload, and what would go wrong."""

from capacity_agent.audit.preflight.model import PreflightReport, WorkloadPrediction
from capacity_agent.cli.terminal import BOLD, RED, YELLOW, TextBuffer
from capacity_agent.core.formatting import format_count
from capacity_agent.core.messages.slot_messages import format_slots_per_node
from capacity_agent.core.resources.amounts import CPU, MEMORY, Resource, ResourcePair, format_quantity, format_resources

_MAX_WORKLOADS = 10


def add_preflight_section(buffer: TextBuffer, report: PreflightReport, *, wide: bool) -> None:
    """Add the workloads that do not enforce yet or that have a finding, and what was not checked."""
    workloads = [workload for workload in report.workloads if workload.findings or not workload.enforced]
    if workloads:
        buffer.add_section("Preflight: the result of enforcing with the sidecar", BOLD)
    listed_workloads = workloads if wide else workloads[:_MAX_WORKLOADS]
    for workload in listed_workloads:
        _add_workload(buffer, workload)
    if omitted_count := len(workloads) - len(listed_workloads):
        buffer.add_line(f"  ... and {format_count(omitted_count, 'more workload')}; -o wide shows all.")
    if report.assumptions:
        buffer.add_paragraph(f"These shares assume that {', and that '.join(report.assumptions)}.", indent="  ")
    if report.skipped:
        buffer.add_section("The preflight skipped:", YELLOW)
    for message in report.skipped:
        buffer.add_paragraph(f"{message}.", indent="  ")


def _add_workload(buffer: TextBuffer, workload: WorkloadPrediction) -> None:
    name = f"Pods without a controller in {workload.namespace}"
    if workload.kind:
        name = f"{workload.kind} {workload.namespace}/{workload.name}"
    buffer.add_paragraph(f"{name}: {_format_shares(workload)}{_format_slot_count(workload)}.", indent="  ")
    if share := workload.share_beside_registry:
        amounts = format_resources(ResourcePair(share.cpu, share.memory))
        buffer.add_paragraph(f"On the node that gets the capacity registry: {amounts} or more.", indent="    ")
    for finding in workload.findings:
        buffer.add_paragraph(f"Problem: {finding.cause}.", RED, indent="    ")
        buffer.add_paragraph(f"Fix: {finding.fix}.", indent="      ")


def _format_shares(workload: WorkloadPrediction) -> str:
    if not workload.shares:
        return "no share"
    cpu = _format_range(CPU, [share.cpu for share in workload.shares])
    memory = _format_range(MEMORY, [share.memory for share in workload.shares])
    return f"{cpu} CPU and {memory} memory, as {workload.delivery}"


def _format_range(resource: Resource, amounts: list[int]) -> str:
    return " to ".join(dict.fromkeys(format_quantity(resource, amount) for amount in (min(amounts), max(amounts))))


def _format_slot_count(workload: WorkloadPrediction) -> str:
    if not workload.slot_count:
        return ""
    origin = f": {workload.slot_count_origin}" if workload.slot_count_origin else ""
    return f" ({format_slots_per_node(workload.slot_count)}{origin})"
