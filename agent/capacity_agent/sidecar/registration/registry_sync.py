"""Synchronizes a session with the worker's environment and the registry, and retries failed calls."""

import time

from capacity_agent.core.backoff import compute_backoff_delay
from capacity_agent.core.errors import CapacityError, InputError, StaleViewError, UnavailableError
from capacity_agent.core.messages.log_record import LogRecord, build_deregistration_record
from capacity_agent.core.model.decision import Outcome
from capacity_agent.core.model.identity import RegistrationRequest
from capacity_agent.sidecar.deferred_tracing import DeferredTracing
from capacity_agent.sidecar.errors import PendingError, QueuedError
from capacity_agent.sidecar.registration.client import REGISTER_TIMEOUT_SECONDS, Client, StreamState
from capacity_agent.sidecar.session import Session
from capacity_agent.system.worker_environment import WorkerEnvironment

_SHORT_REGISTER_TIMEOUT_SECONDS = 4  # The longest that one call may delay a fail-open worker.


class RegistrySync:
    """Applies the environment's values and the registry's views to a session, and registers its decision."""

    def __init__(self, environment: WorkerEnvironment, client: Client, traces: DeferredTracing) -> None:
        self.environment = environment
        self.client = client
        self.traces = traces
        self.trace_ids: LogRecord = {}  # The IDs of the latest decision's trace, for its log record.
        self._stream_state = StreamState()
        self._last_error: CapacityError | None = None
        self._failure_count = 0
        self._retry_time = 0.0

    @property
    def has_stream_result(self) -> bool:
        """Whether the WatchNode stream has produced a response or an error."""
        return self._stream_state.last_result is not None

    async def wait_for_update(self, timeout: float) -> bool:
        """Wait for a stream update, a due retry, or `timeout` seconds. Return whether the stream has an update."""
        retry_delay = self._retry_time - time.monotonic()
        if 0 < retry_delay < timeout:
            timeout = retry_delay
        previous_state = self._stream_state
        self._stream_state = await self.client.wait(timeout)
        return self._stream_state is not previous_state

    def are_readings_unchanged(self, session: Session) -> bool:
        """Read the environment, and return whether it still matches `session`. Invalid input counts as a change."""
        try:
            return self.environment.read(session.pod_info) == (session.identity, session.observed)
        except InputError:
            return False

    async def synchronize(self, session: Session, *, use_short_timeout: bool) -> CapacityError | None:
        """Evaluate the latest inputs, and register the result if it changed. Return the error, if any."""
        read_start_time = time.time_ns()
        stream_error = self._apply_stream_state(session)
        try:
            identity, observed = self.environment.read(session.pod_info)
            session.update_inputs(identity, observed)
            read_end_time = time.time_ns()
            request = session.build_request()
        except InputError as error:
            return stream_error or error
        if request and (stream_error or self._should_back_off(request)):
            session.handle_registration_failure(request)
            self.trace_ids = {}
            return stream_error or self._last_error
        self._last_error = None
        if request is None:
            return stream_error
        timestamps = [read_start_time, read_end_time, time.time_ns()]
        timeout = _SHORT_REGISTER_TIMEOUT_SECONDS if use_short_timeout else REGISTER_TIMEOUT_SECONDS
        return await self._register(session, request, timestamps=timestamps, timeout=timeout)

    async def deregister(self, session: Session) -> tuple[LogRecord, bool]:
        """Deregister the worker. Return the log record, and whether the registry acknowledged the call."""
        root_span = self.traces.begin_trace("capacity.stop", time.time_ns())
        record = build_deregistration_record(session.identity, "its sidecar stopped")
        call_error = None
        try:
            with self.traces.record_call(root_span, "Deregister", self.client.connected_address) as metadata:
                await self.client.deregister(session.identity, session.instance, metadata)
        except CapacityError as error:
            call_error = error
            record |= {"severity": "WARNING", "message": f"stopped, but could not deregister: {error}"}
        record |= self.traces.end_trace(root_span, None, call_error)
        return record, call_error is None

    def _apply_stream_state(self, session: Session) -> CapacityError | None:
        """Pass the latest node view to `session`, or return the reason why there is none."""
        result = self._stream_state.last_result
        if result is None:
            return UnavailableError(f"the capacity registry at {self.client.addresses} does not respond")
        if isinstance(result, CapacityError):
            return result
        if not result.HasField("view"):
            return QueuedError(result.pending) if result.queued else PendingError(result.pending)
        session.apply_node_view(result, self._stream_state.attempt)
        self.traces.pod_info = session.pod_info
        return None

    def _should_back_off(self, request: RegistrationRequest) -> bool:
        if request.decision.outcome is Outcome.REFUSE:  # The sidecar exits after a refusal, so it cannot retry later.
            return False
        return self._last_error is not None and time.monotonic() < self._retry_time

    async def _register(
        self, session: Session, request: RegistrationRequest, *, timestamps: list[int], timeout: float
    ) -> CapacityError | None:
        root_span = self.traces.begin_decision(request.decision, timestamps)
        call_error: CapacityError | None = None
        try:
            with self.traces.record_call(root_span, "Register", self.client.connected_address) as metadata:
                response = await self.client.register(request, metadata, timeout)
                session.apply_response(request, response)
            self._failure_count = 0
        except StaleViewError as error:
            call_error = error  # The stream will deliver a newer view, which starts the next step.
        except CapacityError as error:
            call_error = error
            session.handle_registration_failure(request)
            self._last_error = error
            self._retry_time = time.monotonic() + compute_backoff_delay(self._failure_count)
            self._failure_count += 1
        decision = request.decision if call_error else session.current_decision
        self.trace_ids = self.traces.end_trace(root_span, decision, call_error)
        return call_error
