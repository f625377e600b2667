"""The sidecar's loop. Each step reads, decides, registers, exports and logs; `planner` chooses the effects.

It runs on asyncio, because each thread that waits in gRPC's blocking API wakes five times a second.
"""

import asyncio
import time
from contextlib import suppress
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from capacity_agent.core.errors import CapacityError, InputError, StaleViewError, SupersededError, UnavailableError
from capacity_agent.core.messages.log_record import omit_remedy
from capacity_agent.core.model.decision import Decision, ObservedResources, Outcome
from capacity_agent.core.model.identity import Identity, SidecarInstance
from capacity_agent.core.model.node_view import Source
from capacity_agent.core.resources.amounts import ResourcePair
from capacity_agent.sidecar.decision_logger import DecisionLogger, ExpectedWaitTimer
from capacity_agent.sidecar.errors import CredentialsError, build_error_decision
from capacity_agent.sidecar.fail_open import can_start_without_registry
from capacity_agent.sidecar.output.atomic_directory import DiskFullError
from capacity_agent.sidecar.output.capacity_publisher import CapacityPublisher
from capacity_agent.sidecar.planner import (
    LoopState,
    Observation,
    Phase,
    Publication,
    StepPlan,
    is_in_fail_open_delay,
    plan_next_step,
    plan_publication,
)
from capacity_agent.sidecar.registration.registry_sync import RegistrySync
from capacity_agent.sidecar.session import Mode, Session
from capacity_agent.wire.v1 import registry_pb2 as pb

_FAST_POLL_SECONDS = 0.25  # The longest poll interval while the worker waits or traces are pending.


class Options(Struct, frozen=True):
    """The settings of a Reconciler."""

    mode: Mode
    limited: ResourcePair[bool]
    poll_seconds: float
    timeout: float | None  # The value of --timeout, which applies to --once.
    run: SidecarInstance | None  # The run whose WatchNode stream is already open, if any.


class Reconciler:
    """Runs the sidecar's loop: synchronizes with the registry, plans the next step, and applies it."""

    def __init__(
        self,
        options: Options,
        *,
        registry_sync: RegistrySync,
        publisher: CapacityPublisher,
        decision_logger: DecisionLogger,
    ) -> None:
        self._options = options
        self._mode = options.mode
        self._registry_sync = registry_sync
        self._publisher = publisher
        self._decision_logger = decision_logger
        self._traces = registry_sync.traces
        self._wait_timer = ExpectedWaitTimer()
        now = time.monotonic()
        self._state = LoopState(
            once=self._mode.once,
            observing=self._mode.observing,
            explicit_timeout=options.timeout,
            start_time=now,
            last_success_time=now,
            timeout_start_time=now,
        )
        self._session: Session | None = None
        self._reconcile_task: asyncio.Task[Decision] | None = None

    async def run(self) -> Decision:
        """Run the loop and return its final decision. It returns only with --once, or if the worker is refused."""
        await self._publisher.gate.start()
        session = await self._initialize_session()
        if isinstance(session, Decision):
            return session
        self._traces.begin_connect()
        watch_task = asyncio.create_task(self._registry_sync.client.keep_watching(partial(prepare_watch, session)))
        self._reconcile_task = asyncio.create_task(self._reconcile_until_exit(session))
        for completed_task in asyncio.as_completed([watch_task, self._reconcile_task]):
            with suppress(asyncio.CancelledError):  # stop() cancels the reconcile task, but still needs the connection.
                await completed_task
                break
        return self._reconcile_task.result()

    async def stop(self) -> None:
        """Stop the loop, and deregister the worker if this run registered it and --once is not set."""
        if self._reconcile_task:
            self._reconcile_task.cancel()
        session = self._session
        if session is None or session.instance.epoch is None or self._mode.once:
            return
        record, acknowledged = await self._registry_sync.deregister(session)
        if acknowledged:
            self._publisher.clear_host_checkpoint(session.identity)
        self._decision_logger.log.write(record)

    async def _initialize_session(self) -> Session | Decision:
        """Return the session, or a refusal if the inputs are invalid. A long-running observer retries instead."""
        while True:
            identity = Identity(node="", name="")
            try:
                identity, observed = self._registry_sync.environment.read()
                self._traces.identity = identity
                self._prepare_directories()
            except InputError as error:
                refusal = self._report_fatal_error(identity, error)
                if self._mode.once or not self._mode.observing:
                    return refusal
                await self._publisher.gate.open()
                await asyncio.sleep(self._options.poll_seconds)
                self._traces.export_if_due()
            else:
                return await self._create_session(identity, observed)

    def _prepare_directories(self) -> None:
        if not self._mode.observing:
            with suppress(DiskFullError):  # The first step reports a full disk, and waits for free space.
                self._publisher.prepare_directories()

    async def _create_session(self, identity: Identity, observed: ObservedResources) -> Session:
        checkpoint = self._publisher.checkpoint
        saved_decision = checkpoint.load(identity.key) if checkpoint else None
        self._decision_logger.last_decision = saved_decision
        session = Session(identity, observed, self._mode, saved_decision=saved_decision, instance=self._options.run)
        self._session = session
        if self._mode.observing:
            await self._publish(session, Observation(identity=identity), Publication.REPORTED_VALUES)
            self._state = replace(self._state, phase=Phase.RUNNING)
        return session

    async def _reconcile_until_exit(self, session: Session) -> Decision:
        while True:
            has_update = await self._wait_for_next_step()
            if not has_update and self._is_up_to_date(session):
                self._state = replace(self._state, last_success_time=time.monotonic())
                continue
            now = time.monotonic()
            if not self._registry_sync.has_stream_result and is_in_fail_open_delay(self._state, now):
                continue
            exit_decision = await self._reconcile(session, step_start_time=now)
            if exit_decision is None:
                continue
            if exit_decision is session.current_decision and exit_decision.outcome is Outcome.REFUSE:
                self._publisher.clear_host_checkpoint(session.identity)
            return exit_decision

    async def _wait_for_next_step(self) -> bool:
        """Export due traces, then wait for one poll interval. Return whether the registry's stream has an update."""
        self._traces.export_if_due()
        interval = self._options.poll_seconds
        if self._state.phase is Phase.WAITING or self._traces.pending:
            interval = min(interval, _FAST_POLL_SECONDS)
        return await self._registry_sync.wait_for_update(interval)

    def _is_up_to_date(self, session: Session) -> bool:
        return (
            self._state.converged
            and self._registry_sync.are_readings_unchanged(session)
            and self._publisher.is_intact()
        )

    async def _reconcile(self, session: Session, *, step_start_time: float) -> Decision | None:
        observation = await self._synchronize(session)
        publication = plan_publication(self._state, observation, step_start_time)
        observation = await self._publish(session, observation, publication)
        plan = plan_next_step(self._state, observation, time.monotonic())
        return self._apply_plan(session, observation, plan)

    async def _synchronize(self, session: Session) -> Observation:
        was_resuming = session.resuming
        can_fail_open = self._mode.observing or can_start_without_registry(
            mode=self._mode,
            limited=self._options.limited,
            environment=self._registry_sync.environment,
            observed=session.observed,
        )
        is_blocking_worker = self._state.phase is Phase.WAITING or self._mode.once
        error = await self._registry_sync.synchronize(session, use_short_timeout=can_fail_open and is_blocking_worker)
        if was_resuming and not session.resuming:
            self._decision_logger.last_decision = None  # Each run logs its own registration.
        if can_fail_open and isinstance(error, CredentialsError):
            error = UnavailableError(str(error))
        return Observation(
            identity=session.identity,
            decision=session.current_decision,
            error=error,
            resuming=session.resuming,
            can_fail_open=can_fail_open,
        )

    async def _publish(self, session: Session, observation: Observation, publication: Publication) -> Observation:
        """Write the files, then open the startup gate. Return `observation` with `gate_opened` and any write error."""
        if publication is Publication.NONE:
            return observation
        should_open_gate = self._mode.observing  # An observer never blocks its worker, even if the export fails.
        error = observation.error
        try:
            try:
                self._export_files(session, observation.decision, publication)
                should_open_gate = True
                if publication is Publication.CAPACITY and observation.decision and self._publisher.checkpoint:
                    self._publisher.checkpoint.save(session.identity.key, observation.decision)
            finally:
                if should_open_gate:
                    await self._publisher.gate.open()
        except CapacityError as write_error:
            error = write_error
        return replace(observation, error=error, gate_opened=should_open_gate)

    def _export_files(self, session: Session, decision: Decision | None, publication: Publication) -> None:
        if publication is Publication.CAPACITY:
            assert decision is not None
            self._publisher.export_capacity(decision)
        elif publication is Publication.CONTAINER_LIMITS:
            self._publisher.export_reported_values(session.identity, session.observed, Source.CONTAINER_LIMIT)
        else:
            self._publisher.export_reported_values(session.identity, session.observed)

    def _apply_plan(self, session: Session, observation: Observation, plan: StepPlan) -> Decision | None:
        was_degraded = self._state.phase is Phase.DEGRADED
        is_degraded = plan.state.phase is Phase.DEGRADED
        self._state = plan.state
        if plan.fatal_error:
            return self._report_fatal_error(session.identity, plan.fatal_error)
        self._report_decision(session.identity, observation, plan)
        self._end_start_trace_if_complete(observation, plan)
        if is_degraded and not was_degraded:
            self._decision_logger.log_degraded(session, str(observation.error))
        if was_degraded and not is_degraded:
            self._decision_logger.log_recovered(session)
        return plan.exit_decision

    def _report_decision(self, identity: Identity, observation: Observation, plan: StepPlan) -> None:
        """Write the step's decision to the log, and the reason for a wait to the status file and the trace."""
        decision = plan.log_decision or plan.status_decision
        if decision is None:
            return
        is_expected = self._wait_timer.is_expected(decision, observation.error, time.monotonic())
        is_expected &= decision is not plan.exit_decision
        if plan.log_decision:
            # A decision that only describes an error gets the log's default trace, which is the start.
            trace_ids = self._registry_sync.trace_ids if decision is observation.decision else {}
            self._decision_logger.report(identity, decision, trace_ids, is_expected=is_expected)
        if plan.status_decision is None:
            return
        is_healthy = is_expected or plan.log_decision is None  # An error is not logged until it has lasted.
        if is_healthy:
            self._publisher.write_starting_status(decision)
        else:
            self._publisher.write_blocked_status(decision)
        if decision.outcome is Outcome.WAIT and not isinstance(observation.error, StaleViewError):
            self._traces.record_wait(omit_remedy(decision) if is_healthy else decision)

    def _end_start_trace_if_complete(self, observation: Observation, plan: StepPlan) -> None:
        """End the start at the first step after which the startup gate is open or the sidecar exits."""
        if plan.state.phase is Phase.WAITING:
            if plan.exit_decision:
                outcome = "timeout" if plan.exit_decision.outcome is Outcome.WAIT else ""
                self._traces.end_start(plan.exit_decision, outcome=outcome)
            return
        if plan.exit_decision or not isinstance(observation.error, StaleViewError):
            self._traces.end_start(observation.decision, observation.error)

    def _report_fatal_error(self, identity: Identity, error: CapacityError) -> Decision:
        decision = build_error_decision(error, identity)
        if self._decision_logger.last_decision != decision:
            self._decision_logger.report(identity, decision, self._traces.record_refusal(decision))
        # After a SupersededError, the newer run owns the status file.
        if not (self._mode.observing or isinstance(error, SupersededError)):
            self._publisher.write_blocked_status(decision)
        return decision


def prepare_watch(session: Session) -> pb.WatchNodeRequest:
    """Update `session` for a new WatchNode stream, and return the stream's request."""
    session.discard_undelivered_share()
    return session.build_watch_request()
