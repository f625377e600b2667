"""Records spans and log records as plain data, and exports them after the worker is released.

Importing the OpenTelemetry SDK would add a fifth to the start time. It is never imported without an exporter.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from capacity_agent.core.errors import CapacityError, StaleViewError
from capacity_agent.core.messages.log_record import LogRecord
from capacity_agent.core.model.decision import Decision
from capacity_agent.core.model.identity import Identity
from capacity_agent.core.model.node_view import WorkerPodInfo
from capacity_agent.telemetry.exporters import select_exporters
from capacity_agent.telemetry.log import Log
from capacity_agent.wire.transport import Metadata
lazy from capacity_agent.sidecar.record_exporter import RecordExporter

# Importing the SDK immediately would compete for CPU with the startup probe, and with the retry after a stale view.
_EXPORT_DELAY_SECONDS = 0.2
# A start that lasts this long is exported while the worker still waits.
LONG_START_SECONDS = 10.0
# Further decisions of one start get their own traces, because tracing backends limit the size of a trace.
_MAX_START_DECISIONS = 100
_MAX_PENDING_RECORDS = 2048


class SpanRecord(Struct, kw_only=True):
    """A span as plain data. Times are `time.time_ns()` values."""

    name: str
    trace_id: int
    span_id: int
    parent_id: int | None = None
    sampled: bool = True
    start_time: int | None  # None: the time at which the process started
    end_time: int = 0
    decision: Decision | None = None
    error: CapacityError | None = None
    outcome: str = ""  # overrides the outcome of `decision`
    server_address: str | None = None  # set if the span is a call to the registry
    link: SpanRecord | None = None

    @property
    def log_fields(self) -> LogRecord:
        """The fields that attach a log record to this span."""
        return {"trace_id": f"{self.trace_id:032x}", "span_id": f"{self.span_id:016x}"}

    def create_child(self, name: str, start_time: int | None) -> SpanRecord:
        """Return an open child span."""
        return SpanRecord(
            name=name,
            trace_id=self.trace_id,
            span_id=_generate_id(byte_count=8),
            parent_id=self.span_id,
            sampled=self.sampled,
            start_time=start_time,
        )


class DeferredTracing:
    """Records one trace for the sidecar's start, and a trace that links to it for each later operation."""

    def __init__(self, environment: Mapping[str, str], observing: bool) -> None:
        self.pending: deque[SpanRecord | tuple[Mapping[str, object], int]] = deque(maxlen=_MAX_PENDING_RECORDS)
        self.identity = Identity(node="", name="")
        self.pod_info: WorkerPodInfo | None = None
        self._environment = environment
        self._observing = observing
        self._has_trace_exporter = select_exporters("TRACES", environment).is_configured
        self._export_lock = threading.Lock()
        self._creation_time = time.monotonic()
        self._pending_since = self._creation_time
        self._next_split_time = self._creation_time + LONG_START_SECONDS
        self._start_span = self._create_root_span("capacity.start", start_time=None)
        self._start_decision_count = 0
        # The open child of the start span. These children are consecutive, and the last one ends with the start.
        self._phase_span: SpanRecord | None = self._start_span.create_child("capacity.initialize", None)

    @cached_property
    def exporter(self) -> RecordExporter:
        """The adapter to the OpenTelemetry SDK, which is imported on first use."""
        return RecordExporter(self._environment, observing=self._observing)

    def attach_log(self, log: Log) -> None:
        """Make the start the default trace of `log`, and queue its records if OTEL_LOGS_EXPORTER is set."""
        log.default_trace_ids = self._start_span.log_fields
        if select_exporters("LOGS", self._environment).is_configured:
            log.export_record = lambda record, timestamp: self._enqueue((record, timestamp))

    def begin_connect(self) -> None:
        """End the initialization, and begin the wait for the first node view."""
        self._begin_phase("capacity.connect")

    def record_wait(self, decision: Decision) -> None:
        """Begin a span for the reason of `decision`, or update the open span if it has the same reason."""
        name = f"capacity.wait {decision.reason}"
        if self._phase_span is None or self._phase_span.name != name:
            self._begin_phase(name)
        if self._phase_span:
            self._phase_span.decision = decision

    def end_start(self, decision: Decision | None, error: CapacityError | None = None, *, outcome: str = "") -> None:
        """End the start trace, unless it has ended. `outcome` overrides the outcome of `decision`."""
        if self._start_span.end_time:
            return
        self._end_phase(time.time_ns())
        self._start_span.outcome = outcome
        self._end_root_span(self._start_span, decision, error)

    def begin_trace(self, name: str, start_time: int) -> SpanRecord:
        """Return the root span of a new trace, which links to the start."""
        root_span = self._create_root_span(name, start_time=start_time)
        root_span.link = self._start_span
        return root_span

    def begin_decision(self, decision: Decision, timestamps: Sequence[int]) -> SpanRecord:
        """Record the evaluation of `decision`, and return its root span: the start's, unless that has ended.

        `timestamps` are the start of the read, its end, and the end of the evaluation.
        """
        read_start_time, read_end_time, decide_end_time = timestamps
        if self._phase_span and self._phase_span.name == "capacity.connect":
            self._end_phase(read_start_time)
        root_span = self._start_span
        self._start_decision_count += 1
        if root_span.end_time or self._start_decision_count > _MAX_START_DECISIONS:
            root_span = self.begin_trace("capacity.decision", read_start_time)
        self._end_span(root_span.create_child("capacity.read", read_start_time), read_end_time)
        decide_span = root_span.create_child("capacity.decide", read_end_time)
        decide_span.decision = decision
        self._end_span(decide_span, decide_end_time)
        return root_span

    @contextmanager
    def record_call(self, parent: SpanRecord, method: str, address: str) -> Iterator[Metadata]:
        """Record a call of `method`. Yield the W3C header that makes the registry's span a child of the call."""
        span = parent.create_child(f"capacity.v1.RegistryService/{method}", time.time_ns())
        span.server_address = address
        try:
            yield (("traceparent", f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.sampled:02x}"),)
        except CapacityError as error:
            span.error = error
            raise
        except BaseException:
            span.outcome = "interrupted"
            raise
        finally:
            self._end_span(span, time.time_ns())

    def end_trace(self, root_span: SpanRecord, decision: Decision | None, error: CapacityError | None) -> LogRecord:
        """End the trace of `root_span`, unless it is the start. Return its IDs as log fields."""
        if root_span is not self._start_span:
            self._end_root_span(root_span, decision, error)
        return root_span.log_fields

    def record_refusal(self, decision: Decision) -> LogRecord:
        """End the start with `decision`, or record a new trace if it has ended. Return the IDs as log fields."""
        if self._start_span.end_time:
            return self.end_trace(self.begin_trace("capacity.decision", time.time_ns()), decision, None)
        self.end_start(decision)
        return self._start_span.log_fields

    def export_if_due(self) -> None:
        """Start a thread that exports the pending records, unless they are recent or a short start is in progress."""
        now = time.monotonic()
        if not self._start_span.end_time:
            if now - self._creation_time < LONG_START_SECONDS:
                return
            self._split_phase_if_due(now)
        if self.pending and now - self._pending_since > _EXPORT_DELAY_SECONDS and not self._export_lock.locked():
            threading.Thread(target=self._export_pending, daemon=True).start()

    def flush(self) -> None:
        """End the start as interrupted if it is open, export all pending records, and flush the SDK if it is loaded."""
        self.end_start(self._phase_span.decision if self._phase_span else None, outcome="interrupted")
        self._export_pending()
        if "exporter" in vars(self):
            self.exporter.tracing.flush()

    def _export_pending(self) -> None:
        with self._export_lock:
            if self.pending:
                self.exporter.set_worker(self.identity, self.pod_info)
            while self.pending:
                self.exporter.export(self.pending.popleft())

    def _split_phase_if_due(self, now: float) -> None:
        """Continue the open phase in a new span whenever the start's age has doubled. Only ended spans are exported."""
        span = self._phase_span
        if span is None or now < self._next_split_time:
            return
        self._next_split_time = now + (now - self._creation_time)
        self._end_phase(time.time_ns())
        self._phase_span = replace(span, span_id=_generate_id(byte_count=8), start_time=span.end_time, end_time=0)

    def _begin_phase(self, name: str) -> None:
        if self._start_span.end_time:
            return
        now = time.time_ns()
        self._end_phase(now)
        self._phase_span = self._start_span.create_child(name, now)

    def _end_phase(self, end_time: int) -> None:
        if self._phase_span:
            self._end_span(self._phase_span, end_time)
        self._phase_span = None

    def _create_root_span(self, name: str, *, start_time: int | None) -> SpanRecord:
        trace_id = _generate_id(byte_count=16)
        return SpanRecord(
            name=name,
            trace_id=trace_id,
            span_id=_generate_id(byte_count=8),
            sampled=is_trace_sampled(trace_id, self._environment),
            start_time=start_time,
        )

    def _end_root_span(self, span: SpanRecord, decision: Decision | None, error: CapacityError | None) -> None:
        span.decision = decision
        span.error = error
        if isinstance(error, StaleViewError):
            span.outcome = "stale"
        self._end_span(span, time.time_ns())

    def _end_span(self, span: SpanRecord, end_time: int) -> None:
        span.end_time = end_time
        if self._has_trace_exporter and span.sampled:
            self._enqueue(span)

    def _enqueue(self, record: SpanRecord | tuple[Mapping[str, object], int]) -> None:
        if not self.pending or record is self._start_span:
            self._pending_since = time.monotonic()
        self.pending.append(record)


def is_trace_sampled(trace_id: int, environment: Mapping[str, str]) -> bool:
    """Return whether the SDK's sampler for OTEL_TRACES_SAMPLER will sample `trace_id`, without importing the SDK."""
    sampler = environment.get("OTEL_TRACES_SAMPLER", "").lower().removeprefix("parentbased_")
    if sampler != "traceidratio":
        return sampler != "always_off"
    with suppress(ValueError):
        ratio = float(environment.get("OTEL_TRACES_SAMPLER_ARG", ""))
        if 0 <= ratio <= 1:
            return trace_id % 2**64 < round(ratio * 2**64)
    return True


def _generate_id(*, byte_count: int) -> int:
    return int.from_bytes(os.urandom(byte_count)) or 1  # 0 is not a valid trace or span ID.
