"""Logs the sidecar's decisions when they change, and repeats a WAIT decision periodically."""

from msgspec.structs import replace

from capacity_agent.core.errors import CapacityError, StaleViewError
from capacity_agent.core.messages.log_record import (
    EXPECTED_WAIT_REASONS,
    LATE_WAIT_SECONDS,
    LogRecord,
    build_identity_fields,
    build_log_record,
    has_significant_change,
)
from capacity_agent.core.model.decision import Decision, Outcome, Reason
from capacity_agent.core.model.identity import Identity
from capacity_agent.core.resources.amounts import RESOURCE_NAMES, format_resources
from capacity_agent.sidecar.errors import QueuedError
from capacity_agent.sidecar.session import Session
from capacity_agent.telemetry.log import Log

_WAIT_LOG_INTERVAL_SECONDS = 30


class ExpectedWaitTimer:
    """Distinguishes the waits of a healthy start from those that are late or have another cause."""

    def __init__(self) -> None:
        self._start_times: dict[Reason | None, float] = {}

    def is_expected(self, decision: Decision, error: CapacityError | None, now: float) -> bool:
        """Return whether `decision` is an expected wait that is not late at `now`. Call this for each decision.

        `error` is the step's error, if any. The registry's queue and a stale view are expected too.
        """
        is_retrying = decision.outcome is Outcome.WAIT and isinstance(error, QueuedError | StaleViewError)
        if not is_retrying and decision.reason not in EXPECTED_WAIT_REASONS:
            self._start_times.clear()
            return False
        start_time = self._start_times.setdefault(decision.reason, now)
        return now - start_time < LATE_WAIT_SECONDS


class DecisionLogger:
    """Writes the sidecar's decision records to the log."""

    def __init__(self, log: Log, observing: bool, expiry_note: str = "") -> None:
        """`expiry_note` says when the registry stops counting a share, if that can be before its worker exits."""
        self.log = log
        self.last_decision: Decision | None = None  # The baseline against which a change is detected.
        self._observing = observing
        self._expiry_note = expiry_note

    def report(
        self, identity: Identity, decision: Decision, extra_fields: LogRecord, *, is_expected: bool = False
    ) -> None:
        """Log `decision` with `extra_fields` if it changed significantly, or if a repeat of WAIT is due.

        With `is_expected`, a wait is INFO and has no remedy.
        """
        rate_limit_key = decision.reason, decision.remedy, is_expected
        should_repeat = decision.outcome is Outcome.WAIT and self.log.should_log(
            rate_limit_key, _WAIT_LOG_INTERVAL_SECONDS
        )
        if should_repeat or has_significant_change(self.last_decision, decision):
            self.log.write(self._build_record(identity, decision, is_expected=is_expected) | extra_fields)
        self.last_decision = decision

    def log_degraded(self, session: Session, cause: str) -> None:
        """Log that the worker's capacity cannot be updated because of `cause`."""
        decision = session.current_decision
        effect = "is not held"
        if not self._observing and decision and decision.outcome is Outcome.REGISTER:
            effect = f"keeps {format_resources(decision.capacity)}"
        message = f"the worker {effect} while {cause}"
        self.log.write_event(
            "WARNING", "sidecar.degraded", message, **build_identity_fields(session.identity), cause=cause
        )

    def log_recovered(self, session: Session) -> None:
        """Log that the worker's capacity is being updated again."""
        self.log.write_event(
            "INFO", "sidecar.recovered", "the capacity is current again", **build_identity_fields(session.identity)
        )

    def _build_record(self, identity: Identity, decision: Decision, *, is_expected: bool) -> LogRecord:
        record = build_log_record(
            identity=identity,
            decision=decision,
            previous=self.last_decision,
            observing=self._observing,
            is_expected=is_expected,
        )
        if self._expiry_note and decision.outcome is Outcome.REGISTER and decision.resources:
            record["message"] = f"{record['message']}; {self._expiry_note}"
            for name, resource_decision in zip(RESOURCE_NAMES, decision.resources, strict=True):
                record[name] = replace(resource_decision, notes=(*resource_decision.notes, self._expiry_note))
        return record
