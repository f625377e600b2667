"""The audit's sections on pods whose container runtime or node is not what their spec suggests."""

from collections import Counter

from capacity_agent.audit.audit_row import AuditRow
from capacity_agent.audit.protection import Protection
from capacity_agent.cli.commands.audit.pool_report import format_distinct_values
from capacity_agent.cli.terminal import YELLOW, TextBuffer
from capacity_agent.core.formatting import format_count
from capacity_agent.core.messages.decision_messages import PLACEHOLDER_WARNING, UNENFORCED_CAUSE, UNENFORCED_REMEDY


def add_runtime_sections(buffer: TextBuffer, workers: list[AuditRow]) -> None:
    """Append the pools whose limits are not enforced, and the nodes whose allocatable is a placeholder."""
    pool_sizes = Counter(
        worker.pod.namespaced_pool_name for worker in workers if worker.evaluation.protection is Protection.UNENFORCED
    )
    if pool_sizes:
        worker_count = format_count(pool_sizes.total(), "worker")
        buffer.add_section(f"{worker_count}: the limits are not enforced, because {UNENFORCED_CAUSE}.", YELLOW)
        pools = format_distinct_values(f"{name} ({count:,})" for name, count in pool_sizes.most_common())
        buffer.add_paragraph(f"{pools}: {UNENFORCED_REMEDY}.", indent="  ")
    nodes = format_distinct_values(worker.pod.node for worker in workers if worker.evaluation.has_placeholder_node)
    if nodes:
        buffer.add_section(f"{nodes}: {PLACEHOLDER_WARNING}", YELLOW)
