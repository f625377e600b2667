"""Formats a decision as the table of figures that `explain` prints."""

from collections.abc import Callable

from msgspec.structs import replace

from capacity_agent.audit.node_evaluation import WorkerEvaluation
from capacity_agent.audit.protection import Protection
from capacity_agent.cli.terminal import BOLD, RED, YELLOW, TextBuffer
from capacity_agent.core.messages.decision_messages import PLACEHOLDER_WARNING, find_largest_consumers, format_decision
from capacity_agent.core.messages.log_record import build_log_record
from capacity_agent.core.model.decision import Decision, Delivery, Outcome, ResourceDecision
from capacity_agent.core.model.node_view import NodeView, Source
from capacity_agent.core.resources.amounts import RESOURCE_LABELS, RESOURCES, Resource, ResourcePair, format_quantity
from capacity_agent.telemetry.log import add_standard_fields

Row = tuple[str, str, str]
_STYLES = {Outcome.REGISTER: BOLD, Outcome.WAIT: YELLOW, Outcome.REFUSE: RED}
_WARNINGS = {
    Protection.NONE: "The pod has no sidecar, so this capacity is not applied.",
    Protection.OBSERVED: "The sidecar is in observe mode, so this capacity is not applied.",
}


def build_evaluation_record(evaluation: WorkerEvaluation, timestamp: str) -> dict[str, object]:
    """Return the log record of `evaluation`, with the protection and limit references from the pod's spec."""
    record = build_log_record(
        evaluation.identity, evaluation.decision, observing=evaluation.protection is Protection.OBSERVED
    )
    if evaluation.protection:
        record |= {"protection": evaluation.protection, "reads": evaluation.limit_references}
    return add_standard_fields(record, timestamp)


def build_explain_report(evaluation: WorkerEvaluation, remark: str) -> TextBuffer:
    """Return the report of `evaluation`, with `remark` as its last paragraph."""
    buffer = TextBuffer()
    decision = evaluation.decision
    node = evaluation.identity.node
    buffer.add_line(f"{evaluation.identity.namespaced_name} on {node}", BOLD)
    buffer.add_paragraph(format_decision(decision, node, verb="gets"), _STYLES[decision.outcome])
    if decisions := decision.resources:
        buffer.add_line()
        buffer.add_table(
            "<>>",
            [
                ("", "CPU", "MEMORY"),
                *_build_input_rows(decisions),
                *_build_allocation_rows(decisions),
                *_build_result_rows(decisions),
            ],
        )
        _add_largest_consumers(buffer, evaluation, decisions)
        _add_container_and_slot_count(buffer, decision, decisions)
        _add_visibility_warnings(buffer, evaluation, decisions)
        _add_notes(buffer, decisions)
    if evaluation.has_placeholder_node:
        buffer.add_section(PLACEHOLDER_WARNING, YELLOW)
    if remark:
        buffer.add_section(remark)
    return buffer


def _add_notes(buffer: TextBuffer, decisions: ResourcePair[ResourceDecision]) -> None:
    notes = dict.fromkeys(note for decision in decisions for note in decision.notes)
    if notes:
        buffer.add_line()
    for note in notes:
        labels = [RESOURCE_LABELS[resource] for resource in RESOURCES if note in decisions[resource].notes]
        prefix = f"{labels[0]}: " if len(labels) == 1 else ""
        buffer.add_paragraph(f"Note: {prefix}{note}.")


def _build_row(
    label: str, decisions: ResourcePair[ResourceDecision], get_cell: Callable[[ResourceDecision], int | str | None]
) -> Row:
    def format_cell(resource: Resource) -> str:
        value = get_cell(decisions[resource])
        return format_quantity(resource, value) if isinstance(value, int) else value or ""

    return label, format_cell(RESOURCES[0]), format_cell(RESOURCES[1])


def _build_input_rows(decisions: ResourcePair[ResourceDecision]) -> list[Row]:
    rows = [
        _build_row("Reported to the worker", decisions, lambda decision: decision.reported),
        _build_row("Declared limit", decisions, lambda decision: decision.limit or "none"),
    ]
    if any(map(_get_charged_limit, decisions)):
        rows.append(_build_row("Limit charged during the resize", decisions, _get_charged_limit))
    if any(map(_get_written_limit, decisions)):
        rows.append(_build_row("Limit set by the capacity registry", decisions, _get_written_limit))
    return [
        *rows,
        _build_row("Enforced by its cgroup", decisions, lambda decision: decision.enforced or "unknown"),
        _build_row("Request", decisions, lambda decision: decision.request or "none"),
        _build_row("The node's allocatable", decisions, lambda decision: decision.allocatable),
        _build_row("Node-wide", decisions, lambda decision: "yes" if decision.node_wide else "no"),
    ]


def _get_charged_limit(decision: ResourceDecision) -> int | None:
    return decision.charged_limit or None


def _get_written_limit(decision: ResourceDecision) -> int | None:
    return decision.value if decision.written else None


def _is_shared(decision: ResourceDecision) -> bool:
    return decision.node_wide and decision.source is not Source.REQUEST and decision.workers > 0


def _build_allocation_rows(decisions: ResourcePair[ResourceDecision]) -> list[Row]:
    def build_shared_row(label: str, get_cell: Callable[[ResourceDecision], int | str]) -> Row:
        return _build_row(label, decisions, lambda decision: get_cell(decision) if _is_shared(decision) else None)

    if not any(map(_is_shared, decisions)):
        return []
    rows = [
        ("", "", ""),
        build_shared_row("  Allocatable", lambda decision: decision.allocatable),
        build_shared_row("- Requests of other pods", lambda decision: decision.other_pods),
        build_shared_row("- Worker pods' other containers", lambda decision: decision.overhead),
        build_shared_row("- Workers with dedicated capacity", lambda decision: decision.undivided),
        build_shared_row("= Pool", lambda decision: decision.pool),
        build_shared_row(
            "/ Slots" if any(decision.fixed for decision in decisions) else "/ Workers that share",
            lambda decision: str(decision.workers),
        ),
    ]
    uneven = any(_is_shared(decision) and decision.level != decision.pool // decision.workers for decision in decisions)
    return [
        *rows,
        build_shared_row(
            "= Fair share, after larger requests" if uneven else "= Fair share", lambda decision: decision.level
        ),
    ]


def _build_result_rows(decisions: ResourcePair[ResourceDecision]) -> list[Row]:
    rows = [
        ("", "", ""),
        _build_row("Capacity", decisions, lambda decision: "none" if decision.value is None else decision.value),
        _build_row(
            "  in millicores and bytes",
            decisions,
            lambda decision: "-" if decision.value is None else str(decision.value),
        ),
        _build_row("Source", decisions, lambda decision: decision.source or "-"),
    ]
    if any(decision.oversold for decision in decisions):
        rows.append(_build_row("The node is oversold by", decisions, lambda decision: decision.oversold or None))
    return rows


def _add_largest_consumers(
    buffer: TextBuffer, evaluation: WorkerEvaluation, decisions: ResourcePair[ResourceDecision]
) -> None:
    for resource in RESOURCES:
        if not _is_shared(decisions[resource]):
            continue
        view = _build_slot_view(evaluation.view, resource) if decisions[resource].fixed else evaluation.view
        if consumers := find_largest_consumers(view, resource, evaluation.identity.key):
            buffer.add_section(f"The pods that reserve the most {RESOURCE_LABELS[resource]}:")
            buffer.add_table("><", [(format_quantity(resource, amount), name) for name, amount in consumers], "  ")


def _build_slot_view(view: NodeView, resource: Resource) -> NodeView:
    """Return `view` without terminating pods and fixed shares, which the slot allocation also excludes."""
    workers = [
        replace(
            worker,
            resources=worker.resources.with_value(resource, replace(worker.resources[resource], fixed_share=None)),
        )
        for worker in view.workers
        if not worker.terminating
    ]
    return replace(
        view,
        workers=tuple(workers),
        largest_other_pods=tuple(pod for pod in view.largest_other_pods if not pod.terminating),
    )


def _add_container_and_slot_count(
    buffer: TextBuffer, decision: Decision, decisions: ResourcePair[ResourceDecision]
) -> None:
    if decision.container:
        buffer.add_section(f"The worker is the container {decision.container}: {decision.container_reason}.")
    if decision.container and decision.outcome is Outcome.REGISTER:
        buffer.add_line(f"Delivery: {decision.delivery}.")
    if origin := decisions.cpu.count_origin or decisions.memory.count_origin:
        buffer.add_paragraph(f"Slot count: {origin}. A fixed share does not change while the pod runs.")


def _add_visibility_warnings(
    buffer: TextBuffer, evaluation: WorkerEvaluation, decisions: ResourcePair[ResourceDecision]
) -> None:
    if evaluation.protection is Protection.HELD or not evaluation.decision.container:
        return
    decision = evaluation.decision
    unlimited = [
        RESOURCE_LABELS[resource]
        for resource in RESOURCES
        if decisions[resource].node_wide and not decisions[resource].written
    ]
    uncorrected = unlimited if decision.delivery is Delivery.NONE else []
    sentences = [_WARNINGS[evaluation.protection]] if uncorrected and evaluation.protection in _WARNINGS else []
    if uncorrected and (sentences or decision.outcome is Outcome.REGISTER):
        sentences.append(f"The worker still reports all of the node's {' and '.join(uncorrected)}.")
    if evaluation.limit_references:
        sentences.append(f"The pod reads the node's allocatable through {', '.join(evaluation.limit_references)}.")
    if sentences:
        buffer.add_section(" ".join(sentences), YELLOW)
