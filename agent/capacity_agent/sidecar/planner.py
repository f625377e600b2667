"""The sidecar's state machine, as pure functions of the loop's state, an observation and the time.

All times are `time.monotonic()` values in seconds.
"""

from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from capacity_agent.core.errors import CapacityError, InputError, PermissionDeniedError, SupersededError
from capacity_agent.core.model.decision import Decision, Outcome
from capacity_agent.core.model.identity import Identity
from capacity_agent.sidecar.errors import QueuedError, build_error_decision, is_registry_unreachable

# Seconds to wait for the first registry response before a fail-open worker starts.
FAIL_OPEN_DELAY_SECONDS = 3.0
# Seconds that an error must last before it is logged, while the worker waits and while it runs.
WAITING_LOG_DELAY_SECONDS = 1.0
DEGRADED_LOG_DELAY_SECONDS = 3.0
DEFAULT_ONCE_TIMEOUT_SECONDS = 60.0
# The result of --once when the worker may start although nothing was registered.
FAIL_OPEN_DECISION = Decision(Outcome.REGISTER)


class Phase(Enum):
    """The sidecar's lifecycle phase."""

    WAITING = auto()  # The startup gate is closed until the worker has a capacity.
    RUNNING = auto()  # The startup gate is open, and never closes again.
    DEGRADED = auto()  # The startup gate is open, but the capacity cannot be updated.


class Publication(Enum):
    """What a step exports. Each member but NONE also opens the startup gate."""

    NONE = auto()
    CAPACITY = auto()  # The registered capacity.
    REPORTED_VALUES = auto()  # The downward API's values, for --observe.
    CONTAINER_LIMITS = auto()  # The container's own limits, for a fail-open start.


class LoopState(Struct, frozen=True, kw_only=True):
    """The state that the reconcile loop carries from one step to the next."""

    once: bool = False
    observing: bool = False
    explicit_timeout: float | None = None  # The value of --timeout.
    phase: Phase = Phase.WAITING
    start_time: float
    last_success_time: float  # The time of the last step without an error.
    timeout_start_time: float
    converged: bool = False  # True if another step with the same inputs would change nothing.

    @property
    def timeout(self) -> float:
        """The seconds that the worker may wait before the sidecar exits. Only --once has a finite timeout."""
        if not self.once:
            return float("inf")
        return self.explicit_timeout or DEFAULT_ONCE_TIMEOUT_SECONDS


class Observation(Struct, frozen=True, kw_only=True):
    """The result of one synchronization with the registry."""

    identity: Identity
    decision: Decision | None = None  # The decision in effect.
    error: CapacityError | None = None
    resuming: bool = False  # `decision` is from the checkpoint, and the registry has not confirmed it.
    can_fail_open: bool = False  # The worker may start without the registry.
    gate_opened: bool = False  # This step opened the startup gate.

    @property
    def outcome(self) -> Outcome | None:
        """The outcome of `decision`, or None without one."""
        return self.decision.outcome if self.decision else None


class StepPlan(Struct, frozen=True, kw_only=True):
    """The next state, and the effects that complete the step. A change to or from DEGRADED is logged too."""

    state: LoopState
    fatal_error: CapacityError | None = None  # The sidecar logs this error as a refusal, and exits.
    log_decision: Decision | None = None
    status_decision: Decision | None = None  # The reason for waiting, for --status-file.
    exit_decision: Decision | None = None


def is_in_fail_open_delay(state: LoopState, now: float) -> bool:
    """Return whether a fail-open worker still waits for the first registry response at `now`."""
    return now - state.start_time < min(state.timeout, FAIL_OPEN_DELAY_SECONDS)


def plan_publication(state: LoopState, observation: Observation, now: float) -> Publication:
    """Return what to export after `observation`. `now` is the time at which the step began."""
    if isinstance(observation.error, SupersededError) or _must_confirm_checkpoint(state, observation):
        return Publication.NONE
    if state.observing:
        return Publication.REPORTED_VALUES
    if observation.outcome is Outcome.REGISTER:
        return Publication.CAPACITY
    if observation.outcome is Outcome.REFUSE or not observation.can_fail_open:
        return Publication.NONE
    if state.phase is not Phase.WAITING:
        return Publication.CONTAINER_LIMITS
    has_transient_error = observation.error is not None and not _is_permanent(observation.error)
    if has_transient_error and not is_in_fail_open_delay(state, now):
        return Publication.CONTAINER_LIMITS
    return Publication.NONE


def plan_next_step(state: LoopState, observation: Observation, now: float) -> StepPlan:
    """Return the next state, and what to log and whether to exit. `observation` includes the export's result."""
    if isinstance(observation.error, SupersededError):
        return StepPlan(state=state, fatal_error=observation.error)
    if observation.gate_opened and state.phase is Phase.WAITING:
        state = replace(state, phase=Phase.RUNNING)
    if observation.error is None:
        state = replace(state, last_success_time=now)
    # A WAIT decision never converges, because it is logged periodically.
    converged = observation.error is None and observation.outcome not in (None, Outcome.WAIT)
    state = replace(state, converged=converged)
    if state.phase is Phase.WAITING:
        return _plan_waiting_step(state, observation, now)
    return _plan_running_step(state, observation, now)


def _must_confirm_checkpoint(state: LoopState, observation: Observation) -> bool:
    """Outside Kubernetes, a reachable registry may have reallocated the share while the sidecar was stopped."""
    if state.phase is not Phase.WAITING or not observation.resuming:
        return False
    return observation.identity.host is not None and not is_registry_unreachable(observation.error)


def _is_permanent(error: CapacityError | None) -> bool:
    return isinstance(error, InputError | PermissionDeniedError)


def _plan_waiting_step(state: LoopState, observation: Observation, now: float) -> StepPlan:
    error = observation.error
    if _is_permanent(error):
        return StepPlan(state=state, fatal_error=error)
    decision = observation.decision
    if error and observation.outcome is not Outcome.REFUSE:
        decision = build_error_decision(error, observation.identity)
    if decision is None:
        return StepPlan(state=state)
    # The registry will serve a queued or waiting worker, and an exit would lose its position in the queue.
    if isinstance(error, QueuedError) or (error is None and state.explicit_timeout is None):
        state = replace(state, timeout_start_time=now)
    should_exit = decision.outcome is Outcome.REFUSE or now - state.timeout_start_time > state.timeout
    should_log = should_exit or error is None or now - state.last_success_time > WAITING_LOG_DELAY_SECONDS
    return StepPlan(
        state=state,
        log_decision=decision if should_log else None,
        status_decision=decision,
        exit_decision=decision if should_exit else None,
    )


def _plan_running_step(state: LoopState, observation: Observation, now: float) -> StepPlan:
    decision = observation.decision
    if observation.outcome is Outcome.REFUSE and observation.identity.host and not state.observing:
        # The worker resumed during an outage, and the registry has since allocated its share to another.
        return StepPlan(state=state, log_decision=decision, exit_decision=decision)
    if decision and state.once:
        exit_decision = decision if decision.outcome is Outcome.REGISTER else FAIL_OPEN_DECISION
        return StepPlan(state=state, log_decision=decision, exit_decision=exit_decision)
    if observation.error is None:
        return StepPlan(state=replace(state, phase=Phase.RUNNING), log_decision=decision)
    if state.once or observation.resuming or now - state.last_success_time >= DEGRADED_LOG_DELAY_SECONDS:
        state = replace(state, phase=Phase.DEGRADED)
    return StepPlan(state=state, log_decision=decision, exit_decision=FAIL_OPEN_DECISION if state.once else None)
