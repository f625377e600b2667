"""The sections of `status` that list problems: those of workers, unschedulable pods and oversold nodes."""

from collections.abc import Callable, Collection, Mapping
from heapq import nsmallest
from operator import attrgetter
from typing import NamedTuple

from capacity_agent.cli.commands.status.status_schema import ListedWorker, UnschedulablePods
from capacity_agent.cli.terminal import RED, YELLOW, TextBuffer
from capacity_agent.core.formatting import format_count
from capacity_agent.core.messages.decision_messages import (
    OVERCOMMIT_REMEDY,
    OVERSOLD_REMEDY,
    UNENFORCED_CAUSE,
    UNENFORCED_REMEDY,
    format_excess,
)
from capacity_agent.core.model.decision import Delivery
from capacity_agent.core.model.worker_status import NodeExcess, WorkerState

WORKER_SORT_KEY = attrgetter("node", "name", "key")
_MAX_LISTED_ITEMS = 10


class ProblemCategory(NamedTuple):
    """A section that lists the workers for which `applies` is true."""

    heading: str
    applies: Callable[[ListedWorker], bool]
    style: str = YELLOW
    with_cause: bool = False


PROBLEM_CATEGORIES = [
    ProblemCategory("Refused:", lambda worker: worker.state is WorkerState.REFUSED, RED, with_cause=True),
    ProblemCategory(
        "Unprotected: these workers report their whole node as their capacity. Set limits, or deliver their shares "
        "with the annotation capacity-agent/set-limits or capacity-agent/export.",
        lambda worker: worker.unprotected,
        RED,
    ),
    ProblemCategory(
        f"Limits not enforced: {UNENFORCED_CAUSE}; {UNENFORCED_REMEDY}.",
        lambda worker: worker.delivery is Delivery.UNENFORCED_LIMITS,
    ),
    ProblemCategory(
        "Would be refused: these workers run because their sidecars are in observe mode.",
        lambda worker: worker.would_refuse,
        with_cause=True,
    ),
    ProblemCategory("Waiting:", lambda worker: worker.state is WorkerState.WAITING, with_cause=True),
    ProblemCategory(
        "Missing: no sidecar has registered these workers.", lambda worker: worker.state is WorkerState.MISSING
    ),
    ProblemCategory(
        "Disconnected: these workers' sidecars have no connection to the capacity registry, so they take no bookings.",
        lambda worker: worker.state is WorkerState.DISCONNECTED,
    ),
    ProblemCategory(
        "Overbooked: these workers' bookings exceed their current capacity.", lambda worker: worker.overcommitted
    ),
]


def render_category(category: ProblemCategory, workers: Collection[ListedWorker], *, wide: bool) -> list[str]:
    """Return the section for the `workers` of `category`."""
    buffer = TextBuffer()
    max_listed = len(workers) if wide else _MAX_LISTED_ITEMS
    buffer.add_line()
    buffer.add_paragraph(category.heading, category.style)
    for worker in nsmallest(max_listed, workers, key=WORKER_SORT_KEY):
        reason = f" ({worker.reason})" if category.with_cause and worker.reason else ""
        buffer.add_line(f"  {worker.name} on {worker.node}{reason}")
        if category.with_cause:
            buffer.add_paragraph(worker.cause, indent="    ")
    _add_omitted_count(buffer, len(workers) - max_listed)
    return buffer.lines


def render_unschedulable_pods(unschedulable: UnschedulablePods, *, wide: bool) -> list[str]:
    """Return the section for the pods that lack a slot, or [] if there are none."""
    if not unschedulable.pod_count:
        return []
    buffer = TextBuffer()
    buffer.add_line()
    buffer.add_paragraph("Unschedulable:", YELLOW)
    workloads = unschedulable.workloads if wide else unschedulable.workloads[:_MAX_LISTED_ITEMS]
    for workload in workloads:
        pod_count = format_count(workload.pod_count, "pod")
        examples = f", such as {workload.pods[0]}" if workload.pods else ""
        buffer.add_line(f"  {pod_count} of {workload.kind} {workload.namespace}/{workload.name}{examples}")
        buffer.add_paragraph(workload.cause, indent="    ")
    if omitted_count := unschedulable.pod_count - sum(workload.pod_count for workload in workloads):
        buffer.add_line(f"  ... and {format_count(omitted_count, 'pod')} of other workloads")
    return buffer.lines


def render_oversold_nodes(excesses: Mapping[str, NodeExcess], *, wide: bool) -> list[str]:
    """Return one section for each cause among `excesses`, which has the oversold nodes by name."""
    buffer = TextBuffer()
    for is_overcommit, remedy in ((True, OVERCOMMIT_REMEDY), (False, OVERSOLD_REMEDY)):
        names = [name for name, excess in excesses.items() if excess.is_overcommit == is_overcommit]
        if not names:
            continue
        max_listed = len(names) if wide else _MAX_LISTED_ITEMS
        buffer.add_line()
        buffer.add_paragraph(f"Oversold: fixed shares and requests exceed these nodes; {remedy}.", YELLOW)
        for name in nsmallest(max_listed, names):
            amounts = format_excess(excesses[name])
            buffer.add_line(f"  {name}, by {amounts}" if amounts else f"  {name}")
        _add_omitted_count(buffer, len(names) - max_listed)
    return buffer.lines


def _add_omitted_count(buffer: TextBuffer, omitted_count: int) -> None:
    if omitted_count > 0:
        buffer.add_line(f"  ... and {omitted_count:,} more; -o wide shows all")
