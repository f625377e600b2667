"""Reports the decisions that sidecars register: in the log, as Events and in the metrics."""

import asyncio
from typing import Protocol

from capacity_agent.core.messages.log_record import (
    EXPECTED_WAIT_REASONS,
    LATE_WAIT_SECONDS,
    build_log_record,
    has_significant_change,
)
from capacity_agent.core.model.decision import Decision, Outcome
from capacity_agent.core.model.identity import Identity
from capacity_agent.registry.metrics import Metrics
from capacity_agent.registry.state.cluster_cache import ClusterCache
from capacity_agent.registry.state.registration import Registration
from capacity_agent.telemetry import tracing
from capacity_agent.telemetry.log import Log


class RecordDecision(Protocol):
    """The callback for a significant change of a worker's decision."""

    def __call__(
        self, identity: Identity, previous: Decision | None, decision: Decision, *, observing: bool, is_expected: bool
    ) -> None:
        """Record the change from `previous` to `decision`. `is_expected` marks an expected wait that is not late."""


class DecisionReporter:
    """Reports each significant change. An expected wait is reported again, as a warning, once it is late."""

    def __init__(
        self, *, cluster_cache: ClusterCache, log: Log, metrics: Metrics, record_decision: RecordDecision
    ) -> None:
        self._cluster_cache = cluster_cache
        self._log = log
        self._metrics = metrics
        self._record_decision = record_decision
        self._late_timers: dict[str, asyncio.TimerHandle] = {}  # by worker key

    def report(self, old: Registration | None, new: Registration) -> None:
        """Report the change from `old` to `new`, if it is significant."""
        decision = new.decision
        previous = old.decision if old and old.epoch == new.epoch else None
        if not has_significant_change(previous, decision):
            return
        key = new.request.identity.key
        is_expected = self._update_late_timer(key, previous, decision)
        self._write_decision(new, previous, is_expected=is_expected)
        if decision.outcome is Outcome.REFUSE:
            counter = self._metrics.observed_refusals if new.request.observing else self._metrics.refusals
            counter.add(1, {"reason": str(decision.reason)})

    def _update_late_timer(self, key: str, previous: Decision | None, decision: Decision) -> bool:
        """Start, keep or cancel the timer of worker `key`. Return whether `decision` is an expected wait in time."""
        if previous and previous.reason is decision.reason:
            return key in self._late_timers
        if timer := self._late_timers.pop(key, None):
            timer.cancel()
        if decision.reason not in EXPECTED_WAIT_REASONS:
            return False
        self._late_timers[key] = asyncio.get_running_loop().call_later(LATE_WAIT_SECONDS, self._report_late_wait, key)
        return True

    def _report_late_wait(self, key: str) -> None:
        del self._late_timers[key]
        if self._metrics.active_cache is not self._cluster_cache:  # The leader's term has ended.
            return
        registration = self._cluster_cache.registrations.get(key)
        if registration and not registration.ended and registration.decision.outcome is Outcome.WAIT:
            self._write_decision(registration, None, is_expected=False)

    def _write_decision(self, registration: Registration, previous: Decision | None, *, is_expected: bool) -> None:
        identity = registration.request.identity
        observing = registration.request.observing
        decision = registration.decision
        record = build_log_record(identity, decision, previous, observing=observing, is_expected=is_expected)
        self._log.write(record | {"epoch": registration.epoch, **tracing.parse_trace_ids(registration.traceparent)})
        self._record_decision(identity, previous, decision, observing=observing, is_expected=is_expected)
