"""The audit's output for pods that lack a slot. Their cause is the message of the Event, `status` and `explain`."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypedDict

from capacity_agent.cli.commands.audit.pool_report import format_distinct_values
from capacity_agent.cli.terminal import YELLOW, TextBuffer
from capacity_agent.core.formatting import format_count
from capacity_agent.core.messages.slot_messages import format_unschedulable
from capacity_agent.core.model.pods import Pod

_MAX_GROUPS = 10


class UnschedulableGroup(TypedDict):
    """An entry of `unschedulable` in `audit -o json`."""

    pods: list[str]
    cause: str


def group_unschedulable_pods(pods: Iterable[Pod]) -> list[UnschedulableGroup]:
    """Return `pods`, which lack a slot, grouped by their cause."""
    names_by_cause = defaultdict(list)
    for pod in pods:
        cause = format_unschedulable(pod.namespace, pod.workload, pod.slot_settings.cap)
        names_by_cause[cause].append(pod.namespaced_name)
    return [UnschedulableGroup(pods=sorted(names), cause=cause) for cause, names in sorted(names_by_cause.items())]


def add_unschedulable_sections(buffer: TextBuffer, groups: list[UnschedulableGroup], *, wide: bool) -> None:
    """Add one section for each of `groups` to `buffer`."""
    listed_groups = groups if wide else groups[:_MAX_GROUPS]
    for group in listed_groups:
        buffer.add_section(f"Unschedulable: {format_distinct_values(group['pods'])}", YELLOW)
        buffer.add_paragraph(f"{group['cause']}.", indent="  ")
    if omitted_count := len(groups) - len(listed_groups):
        buffer.add_section(f"... and {format_count(omitted_count, 'more workload')}; -o wide shows all.")
