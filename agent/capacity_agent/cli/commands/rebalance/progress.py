"""Reports the progress of a rebalance: one line for each action, and on a terminal a status line below them."""

import shutil
import sys
import time
from collections import Counter
from enum import StrEnum
from typing import TextIO

from capacity_agent.core.formatting import format_count
from capacity_agent.core.messages.slot_messages import format_slots_per_node
from capacity_agent.core.model.pods import Pod
from capacity_agent.rebalance.model import Plan
from capacity_agent.rebalance.steps import Step
from capacity_agent.telemetry.text import escape_control_characters

_CLEAR_LINE = "\r\x1b[K"
_WAIT_DELAY_SECONDS = 5
_WAIT_REPEAT_SECONDS = 60


class Action(StrEnum):
    """What was done to a pod."""

    EVICTED = "evicted"
    RECREATED = "recreated"


class ProgressReporter:
    """Writes to `stream`, and keeps the figures of the summary."""

    def __init__(self, stream: TextIO) -> None:
        self.action_counts: Counter[Action] = Counter()
        self.lowest_ready_counts: dict[str, int] = {}  # By workload name.
        self.ready_counts: dict[str, int] = {}
        self.wait_messages: list[str] = []
        self._stream = stream
        self._status_line = ""
        self._due_times: dict[str, float] = {}

    def report_records(self, plan: Plan) -> None:
        """Report that the counts of `plan` are recorded."""
        for pool in plan.pools:
            names = ", ".join(workload.name for workload in pool.workloads)
            self._write_line(f"recorded {format_slots_per_node(pool.slot_count)} for {names}")

    def report_action(self, pod: Pod, action: Action) -> None:
        """Report that `pod` was evicted, or was deleted before it started."""
        self.action_counts[action] += 1
        if action is Action.EVICTED:
            self._write_line(f"evicted pod/{pod.name} from {pod.node}")
        else:
            self._write_line(f"recreating pod/{pod.name}, which has not started")

    def report_step(self, step: Step, wait_messages: list[str]) -> None:
        """Update the figures and the status line, and report `wait_messages`."""
        for workload in step.workloads:
            name = workload.plan.name
            self.ready_counts[name] = workload.ready_count
            self.lowest_ready_counts[name] = min(workload.ready_count, self.lowest_ready_counts.get(name, sys.maxsize))
        outdated_count = sum(len(workload.outdated_pods) for workload in step.workloads)
        expected_count = sum(workload.expected_count or workload.running_count for workload in step.workloads)
        self._set_status_line(
            f"{self.action_counts[Action.EVICTED]:,} evicted, {format_count(outdated_count, 'pod')} left, "
            f"{sum(self.ready_counts.values()):,} of {expected_count:,} ready"
        )
        self.report_waits(wait_messages)

    def report_waits(self, messages: list[str]) -> None:
        """Write each of `messages` that has applied for a few seconds, and then again every minute."""
        now = time.monotonic()
        self.wait_messages = messages
        self._due_times = {message: self._due_times.get(message, now + _WAIT_DELAY_SECONDS) for message in messages}
        for message, due_time in self._due_times.items():
            if now >= due_time:
                self._due_times[message] = now + _WAIT_REPEAT_SECONDS
                self._write_line(message)

    def close(self) -> None:
        """Remove the status line."""
        self._set_status_line("")

    def _set_status_line(self, text: str) -> None:
        if self._stream.isatty():
            self._status_line = text[: shutil.get_terminal_size().columns - 1]
            print(_CLEAR_LINE + self._status_line, end="", file=self._stream, flush=True)

    def _write_line(self, text: str) -> None:
        prefix = _CLEAR_LINE if self._status_line else ""
        print(f"{prefix}{escape_control_characters(text)}\n{self._status_line}", end="", file=self._stream, flush=True)
