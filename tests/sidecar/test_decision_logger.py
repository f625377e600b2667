"""The rate and severity with which the sidecar logs its decisions."""

import json
import time

import pytest

from capacity_agent.core.errors import StaleViewError
from capacity_agent.core.messages.log_record import EXPECTED_WAIT_REASONS, LATE_WAIT_SECONDS, build_log_record
from capacity_agent.core.model.decision import Decision, Outcome, Reason
from capacity_agent.core.model.identity import Identity
from capacity_agent.sidecar import decision_logger
from capacity_agent.sidecar.errors import PendingError, QueuedError
from capacity_agent.telemetry.log import Log


def test_wait_decision_logged_every_30_seconds(capfd, monkeypatch):
    decision = Decision(
        outcome=Outcome.WAIT, resources=None, reason=Reason.REGISTRY_UNAVAILABLE, cause="away", remedy="wait"
    )
    logger = decision_logger.DecisionLogger(Log("sidecar"), False)
    for second in range(70):
        monkeypatch.setattr(time, "monotonic", lambda second=second: second)
        logger.report(Identity("node", "w"), decision, {"second": second})
    assert [json.loads(line)["second"] for line in capfd.readouterr().out.splitlines()] == [0, 30, 60]


@pytest.mark.parametrize("reason", EXPECTED_WAIT_REASONS)
def test_expected_wait_becomes_late(reason):
    timer = decision_logger.ExpectedWaitTimer()
    decision = Decision(Outcome.WAIT, reason=reason)
    assert timer.is_expected(decision, None, 0)
    assert timer.is_expected(decision, None, LATE_WAIT_SECONDS - 1)
    assert not timer.is_expected(decision, None, LATE_WAIT_SECONDS)


def test_missing_limits_warning_is_logged_with_registration_and_not_with_wait():
    identity = Identity("node", "w")
    wait = Decision(Outcome.WAIT, reason=Reason.SETTING_LIMITS, cause="resizing", remedy="check", warning=True)
    wait_record = build_log_record(identity, wait, is_expected=True)
    assert wait_record["severity"] == "INFO"
    assert wait_record["message"] == "waiting: resizing"
    assert build_log_record(identity, Decision(Outcome.REGISTER, warning=True), wait)["severity"] == "WARNING"


def test_expected_wait_after_other_wait_is_not_late():
    timer = decision_logger.ExpectedWaitTimer()
    terminating = Decision(Outcome.WAIT, reason=Reason.TERMINATING_PODS)
    timer.is_expected(terminating, None, 0)
    assert not timer.is_expected(Decision(Outcome.WAIT, reason=Reason.NO_SLOT), None, 1)
    assert timer.is_expected(terminating, None, 3600)


@pytest.mark.parametrize(
    ("error_type", "expected"), [(QueuedError, True), (StaleViewError, True), (PendingError, False)]
)
def test_only_queue_and_stale_view_are_expected_errors(error_type, expected):
    decision = Decision(Outcome.WAIT, reason=Reason.REGISTRY_UNAVAILABLE)
    assert decision_logger.ExpectedWaitTimer().is_expected(decision, error_type("cause"), 0) is expected
