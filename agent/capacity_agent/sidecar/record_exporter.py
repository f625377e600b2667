"""Converts the sidecar's recorded spans and log records, and passes them to the OpenTelemetry SDK."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import grpc
from opentelemetry.trace import Link, NonRecordingSpan, Span, SpanContext, SpanKind, TraceFlags, set_span_in_context

from capacity_agent.core.errors import StaleViewError
from capacity_agent.core.model.decision import Outcome
from capacity_agent.core.model.identity import Identity
from capacity_agent.core.model.node_view import WorkerPodInfo
from capacity_agent.system.process_start import read_process_start_time
from capacity_agent.telemetry import span_attributes
from capacity_agent.telemetry.tracing import Tracing, set_error_status
from capacity_agent.wire.transport import get_status_code

if TYPE_CHECKING:
    from capacity_agent.sidecar.deferred_tracing import SpanRecord

_OPERAND_FIELDS = (
    "reported", "node_wide", "request", "limit", "enforced", "allocatable", "reserved", "workers", "level",
)  # fmt: skip


class RecordExporter:
    """Exports the records of one sidecar as the service `capacity-agent`."""

    def __init__(self, environment: Mapping[str, str], *, observing: bool) -> None:
        self.tracing = Tracing("capacity-agent", environment)
        self._observing = observing
        self._node = ""
        self._process_start_time = read_process_start_time()

    def set_worker(self, identity: Identity, pod_info: WorkerPodInfo | None) -> None:
        """Put the worker's pod, node and workload on the resource of the records that follow."""
        self._node = identity.node
        attributes = span_attributes.build_pod_attributes(identity)
        if pod_info:
            attributes |= span_attributes.build_workload_attributes(pod_info.workload_kind, pod_info.workload_name)
        self.tracing.set_resource_attributes(attributes)

    def export(self, record: SpanRecord | tuple[Mapping[str, object], int]) -> None:
        """Export a span, or a log record with its timestamp."""
        if isinstance(record, tuple):
            self.tracing.export_log_record(*record)
            return
        span = self._start_span(record)
        if record.decision:
            span.set_attributes(span_attributes.build_decision_attributes(record.decision, self._node))
        if record.name == "capacity.decide":
            span.set_attributes(span_attributes.build_capacity_attributes(record.decision, _OPERAND_FIELDS))
        if record.decision and record.decision.outcome is Outcome.REFUSE:
            set_error_status(span, record.decision.cause, error_type=str(record.decision.reason))
        if record.server_address is not None:
            _describe_call(span, record, record.server_address)
        if record.parent_id is None:
            self._describe_result(span, record)
        span.end(record.end_time)

    def _start_span(self, record: SpanRecord) -> Span:
        context = None
        if record.parent_id is None:
            self.tracing.ids.use(record.trace_id, record.span_id)
        else:
            self.tracing.ids.use(record.span_id)
            context = set_span_in_context(NonRecordingSpan(_build_span_context(record, record.parent_id)))
        return self.tracing.tracer.start_span(
            record.name,
            context=context,
            kind=SpanKind.INTERNAL if record.server_address is None else SpanKind.CLIENT,
            links=[Link(_build_span_context(record.link, record.link.span_id))] if record.link else None,
            start_time=record.start_time or min(self._process_start_time, record.end_time),
        )

    def _describe_result(self, span: Span, record: SpanRecord) -> None:
        """Set the outcome of a root span. It is never `wait`, because a wait is not a result."""
        decision_outcome = record.decision.outcome if record.decision else None
        outcome = record.outcome
        if self._observing:
            span.set_attribute("capacity.observing", True)
        if record.error and decision_outcome is not Outcome.REFUSE:
            # The decision did not take effect, so a search for registrations must not match it.
            outcome = outcome or "failed"
            prefix = "not deregistered" if record.name == "capacity.stop" else "not registered"
            span.set_attribute("capacity.message", f"{prefix}: {record.error}")
            if outcome == "failed":
                set_error_status(span, str(record.error), error_type=outcome)
        if outcome == "timeout" and record.decision:
            set_error_status(span, record.decision.cause, error_type=outcome)
        if decision_outcome is Outcome.WAIT:
            outcome = outcome or "would_wait"
        if outcome:
            span.set_attribute("capacity.outcome", outcome)


def _describe_call(span: Span, record: SpanRecord, address: str) -> None:
    error = record.error
    code = grpc.StatusCode.CANCELLED if record.outcome == "interrupted" else grpc.StatusCode.OK
    if error:
        code = error.__cause__.code() if isinstance(error.__cause__, grpc.RpcError) else get_status_code(error)
    span.set_attributes(span_attributes.build_rpc_attributes(record.name))
    span.set_attributes(span_attributes.build_server_attributes(address))
    span.set_attribute(span_attributes.RPC_STATUS_CODE, code.name)
    # A stale view is expected when workers start concurrently, so it is not an error.
    if error and not isinstance(error, StaleViewError):
        set_error_status(span, str(error), error_type=code.name)


def _build_span_context(record: SpanRecord, span_id: int) -> SpanContext:
    return SpanContext(record.trace_id, span_id, is_remote=False, trace_flags=TraceFlags(record.sampled))
