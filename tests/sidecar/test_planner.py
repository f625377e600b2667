"""Table tests of the sidecar's state machine. Every loop starts at time 0."""

import pytest
from msgspec.structs import replace

from capacity_agent.core.errors import InputError, PermissionDeniedError, SupersededError, UnavailableError
from capacity_agent.core.model.decision import Decision, Outcome, Reason
from capacity_agent.core.model.identity import Host, Identity
from capacity_agent.core.resources.amounts import ResourcePair
from capacity_agent.sidecar.errors import PendingError, QueuedError
from capacity_agent.sidecar.output.atomic_directory import DiskFullError
from capacity_agent.sidecar.planner import (
    FAIL_OPEN_DECISION,
    LoopState,
    Observation,
    Phase,
    Publication,
    plan_next_step,
    plan_publication,
)

POD = Identity(node="node-a", name="worker", namespace="default", uid="uid")
HOST = Identity(node="machine", name="worker", host=Host(ResourcePair(8000, 1 << 30)))

REGISTER = Decision(Outcome.REGISTER, cause="registered")
WAIT = Decision(Outcome.WAIT, reason=Reason.SETTING_LIMITS)
REFUSE = Decision(Outcome.REFUSE, reason=Reason.NODE_WIDE)
UNREACHABLE = UnavailableError("connection refused")

WAITING = LoopState(start_time=0, last_success_time=0, timeout_start_time=0)
RUNNING = replace(WAITING, phase=Phase.RUNNING)
DEGRADED = replace(WAITING, phase=Phase.DEGRADED)
OBSERVING = replace(RUNNING, observing=True)
ONCE = replace(WAITING, once=True)


def build_observation(decision=None, error=None, *, identity=POD, **fields):
    return Observation(identity=identity, decision=decision, error=error, **fields)


def build_fail_open_observation(decision=None, error=None):
    return build_observation(decision, error, can_fail_open=True)


def build_resumed_observation(identity, error=None):
    return build_observation(REGISTER, error, identity=identity, resuming=True)


@pytest.mark.parametrize(
    ("state", "observation", "now", "expected"),
    [
        (WAITING, build_observation(REGISTER), 0, Publication.CAPACITY),
        (WAITING, build_observation(WAIT), 9, Publication.NONE),
        (WAITING, build_observation(error=UNREACHABLE), 9, Publication.NONE),
        (RUNNING, build_observation(REGISTER, UNREACHABLE), 9, Publication.CAPACITY),
        (RUNNING, build_observation(REGISTER, SupersededError("superseded")), 9, Publication.NONE),
        (OBSERVING, build_observation(REFUSE), 0, Publication.REPORTED_VALUES),
        (OBSERVING, build_observation(REGISTER), 0, Publication.REPORTED_VALUES),
        # A fail-open start needs a transient error, and the end of the delay or of a shorter timeout.
        (WAITING, build_fail_open_observation(error=UNREACHABLE), 2.9, Publication.NONE),
        (WAITING, build_fail_open_observation(error=UNREACHABLE), 3, Publication.CONTAINER_LIMITS),
        (
            replace(ONCE, explicit_timeout=1),
            build_fail_open_observation(None, UNREACHABLE),
            1,
            Publication.CONTAINER_LIMITS,
        ),
        (WAITING, build_fail_open_observation(error=PermissionDeniedError("denied")), 9, Publication.NONE),
        (WAITING, build_fail_open_observation(REFUSE, UNREACHABLE), 9, Publication.NONE),
        (WAITING, build_fail_open_observation(WAIT), 9, Publication.NONE),
        (RUNNING, build_fail_open_observation(WAIT), 9, Publication.CONTAINER_LIMITS),
        # A host worker uses its checkpoint only if the registry is unreachable.
        (WAITING, build_resumed_observation(POD, PendingError()), 0, Publication.CAPACITY),
        (WAITING, build_resumed_observation(HOST, PendingError()), 0, Publication.NONE),
        (WAITING, build_resumed_observation(HOST), 0, Publication.NONE),
        (WAITING, build_resumed_observation(HOST, UNREACHABLE), 0, Publication.CAPACITY),
    ],
)
def test_publication(state, observation, now, expected):
    assert plan_publication(state, observation, now) is expected


@pytest.mark.parametrize(
    ("state", "observation", "now", "expected"),
    [
        (WAITING, build_observation(WAIT), 9, Phase.WAITING),
        (WAITING, build_observation(REGISTER, DiskFullError()), 9, Phase.WAITING),
        (WAITING, build_observation(REGISTER, gate_opened=True), 0, Phase.RUNNING),
        (WAITING, build_observation(error=UNREACHABLE, gate_opened=True), 3, Phase.DEGRADED),
        (RUNNING, build_observation(WAIT), 9, Phase.RUNNING),
        (RUNNING, build_observation(REGISTER, UNREACHABLE), 2.9, Phase.RUNNING),
        (RUNNING, build_observation(REGISTER, UNREACHABLE), 3, Phase.DEGRADED),
        (RUNNING, build_resumed_observation(POD, UNREACHABLE), 0, Phase.DEGRADED),
        (DEGRADED, build_observation(REGISTER, UNREACHABLE, gate_opened=True), 1, Phase.DEGRADED),
        (DEGRADED, build_observation(REGISTER), 9, Phase.RUNNING),
    ],
)
def test_phase_transition(state, observation, now, expected):
    assert plan_next_step(state, observation, now).state.phase is expected


@pytest.mark.parametrize(
    ("state", "observation", "expected"),
    [
        (WAITING, build_observation(REFUSE), REFUSE),
        (WAITING, build_observation(REFUSE, UNREACHABLE), REFUSE),
        (WAITING, build_observation(error=UNREACHABLE), None),
        (RUNNING, build_observation(REGISTER), None),
        (RUNNING, build_observation(REFUSE), None),
        (RUNNING, build_observation(REFUSE, identity=HOST), REFUSE),
        (OBSERVING, build_observation(REFUSE, identity=HOST), None),
        (ONCE, build_observation(REGISTER, gate_opened=True), REGISTER),
        (ONCE, build_observation(error=UNREACHABLE, gate_opened=True), FAIL_OPEN_DECISION),
        (replace(OBSERVING, once=True), build_observation(REFUSE), FAIL_OPEN_DECISION),
    ],
)
def test_exit_decision(state, observation, expected):
    assert plan_next_step(state, observation, 1000).exit_decision == expected


@pytest.mark.parametrize(
    ("explicit_timeout", "observation", "now", "expected_exit"),
    [
        (None, build_observation(error=UNREACHABLE), 60, False),
        (None, build_observation(error=UNREACHABLE), 61, True),
        (None, build_observation(WAIT), 61, False),
        (5, build_observation(WAIT), 5, False),
        (5, build_observation(WAIT), 6, True),
        (5, build_observation(error=PendingError()), 6, True),
        (5, build_observation(error=QueuedError()), 6, False),
    ],
)
def test_once_timeout(explicit_timeout, observation, now, expected_exit):
    plan = plan_next_step(replace(ONCE, explicit_timeout=explicit_timeout), observation, now)
    assert (plan.exit_decision is not None) is expected_exit


def test_time_in_the_queue_does_not_count_toward_the_timeout():
    state = plan_next_step(ONCE, build_observation(error=QueuedError()), 100).state
    assert plan_next_step(state, build_observation(error=UNREACHABLE), 160).exit_decision is None
    assert plan_next_step(state, build_observation(error=UNREACHABLE), 161).exit_decision.outcome is Outcome.WAIT


@pytest.mark.parametrize(
    ("state", "error", "expected_fatal"),
    [
        (WAITING, InputError(), True),
        (WAITING, PermissionDeniedError("denied"), True),
        (WAITING, UNREACHABLE, False),
        (RUNNING, InputError(), False),
        (RUNNING, PermissionDeniedError("denied"), False),
        (RUNNING, SupersededError("superseded"), True),
    ],
)
def test_fatal_error(state, error, expected_fatal):
    plan = plan_next_step(state, build_observation(error=error), 9)
    assert plan.fatal_error is (error if expected_fatal else None)


@pytest.mark.parametrize(("now", "expected_log"), [(1, False), (1.1, True)])
def test_waiting_error_updates_the_status_immediately_and_is_logged_after_a_delay(now, expected_log):
    plan = plan_next_step(WAITING, build_observation(error=UNREACHABLE), now)
    assert plan.status_decision.reason is Reason.REGISTRY_UNAVAILABLE
    assert plan.log_decision == (plan.status_decision if expected_log else None)


@pytest.mark.parametrize(
    ("observation", "expected"),
    [
        (build_observation(REGISTER), True),
        (build_observation(REGISTER, UNREACHABLE), False),
        (build_observation(WAIT), False),
        (build_observation(), False),
    ],
)
def test_convergence(observation, expected):
    assert plan_next_step(RUNNING, observation, 1).state.converged is expected
