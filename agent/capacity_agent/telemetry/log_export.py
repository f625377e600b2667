"""Exports log records as OpenTelemetry log records."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import msgspec
from opentelemetry.context import Context
from opentelemetry.logs import Logger, NoOpLogger, SeverityNumber
from opentelemetry.sdk.logs import LoggerProvider, ReadableLogRecord
from opentelemetry.sdk.logs.export import BatchLogRecordProcessor, LogRecordExporter, LogRecordExportResult
from opentelemetry.sdk.resources import Resource
from opentelemetry.trace import NonRecordingSpan, SpanContext, set_span_in_context

from capacity_agent import __version__
from capacity_agent.telemetry import exporters

_SEVERITY_NUMBERS = {"INFO": SeverityNumber.INFO, "WARNING": SeverityNumber.WARN, "ERROR": SeverityNumber.ERROR}
# These have their own fields in an OTLP record. `event` is also an attribute, because not every backend indexes names.
_NON_ATTRIBUTE_FIELDS = ("timestamp", "severity", "message", "trace_id", "span_id")


class _LazyLogExporter(LogRecordExporter):
    """Imports the exporter on the SDK's thread, where an invalid setting is logged and not raised."""

    def __init__(self, path: str) -> None:
        self.load: Callable[[], LogRecordExporter] = cache(lambda: exporters.build_exporter(path))

    def export(self, batch: Sequence[ReadableLogRecord]) -> LogRecordExportResult:
        return self.load().export(batch)

    def shutdown(self, *args: object, **kwargs: object) -> None:
        """Do nothing: the process exits without shutting the SDK down."""

    def force_flush(self, timeout_millis: int = 0) -> bool:
        return True


class LogExport:
    """Queues log records for the exporter classes at `paths`. Raises ValueError for an invalid OTEL_BLRP_* value."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.exporters = [_LazyLogExporter(path) for path in paths]
        self.processors = [BatchLogRecordProcessor(exporter) for exporter in self.exporters]
        self._logger: Logger = NoOpLogger("capacity_agent")

    def set_resource(self, resource: Resource) -> None:
        """Attribute the records that follow to `resource`."""
        provider = LoggerProvider(resource, shutdown_on_exit=False)
        for processor in self.processors:
            provider.add_log_record_processor(processor)
        self._logger = provider.get_logger("capacity_agent", __version__)

    def export(self, record: Mapping[str, object], timestamp: int) -> None:
        """Queue `record` without blocking. `timestamp` is a `time.time_ns()` value."""
        fields = msgspec.to_builtins(record)
        self._logger.emit(
            timestamp=timestamp,
            context=_build_context(fields),
            severity_number=_SEVERITY_NUMBERS[fields["severity"]],
            severity_text=fields["severity"],
            body=fields["message"],
            event_name=fields["event"],
            attributes={
                name: value for name, value in fields.items() if name not in _NON_ATTRIBUTE_FIELDS and value is not None
            },
        )


def _build_context(fields: Mapping[str, Any]) -> Context:
    if not fields["trace_id"]:
        return Context()
    span_context = SpanContext(int(fields["trace_id"], 16), int(fields["span_id"], 16), is_remote=False)
    return set_span_in_context(NonRecordingSpan(span_context))
