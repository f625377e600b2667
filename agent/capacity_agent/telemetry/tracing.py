"""Sets up the OpenTelemetry SDK for spans and log records, and carries trace contexts between processes."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from capacity_agent import __version__
from capacity_agent.telemetry import exporters
from capacity_agent.telemetry.span_attributes import Attributes
lazy from capacity_agent.telemetry.log_export import LogExport

FLUSH_SECONDS = 1.0
_LOGGER = logging.getLogger(__name__)
_PROPAGATOR = TraceContextTextMapPropagator()


class _LazySpanExporter(SpanExporter):
    """Keeps an exporter's import, about 40 ms and 5 MiB, off the path to registration."""

    def __init__(self, path: str) -> None:
        self.load: Callable[[], SpanExporter] = cache(lambda: exporters.build_exporter(path))

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        return self.load().export(spans)


class _PresetIdGenerator(RandomIdGenerator, threading.local):
    """Returns the IDs passed to `use`, and then random IDs. The sidecar logs a span's ID before creating the span."""

    _preset_ids: Iterator[int] = iter(())

    def use(self, *ids: int) -> None:
        self._preset_ids = iter(ids)

    def generate_trace_id(self) -> int:
        return next(self._preset_ids, 0) or super().generate_trace_id()

    def generate_span_id(self) -> int:
        return next(self._preset_ids, 0) or super().generate_span_id()


class Tracing:
    """The tracer and the exporters of `service`, configured by the OTEL_* variables in `environment`."""

    def __init__(self, service: str, environment: Mapping[str, str]) -> None:
        attributes = environment.get("OTEL_RESOURCE_ATTRIBUTES", "")
        has_service_name = environment.get("OTEL_SERVICE_NAME") or "service.name=" in attributes
        default_attributes = {"service.version": __version__}
        if not has_service_name:
            default_attributes["service.name"] = service
        self._configured_resource = Resource.create(default_attributes)
        self.resource = self._configured_resource
        self.tracer: trace.Tracer = trace.NoOpTracer()
        self.ids = _PresetIdGenerator()
        self._exporters: list[_LazySpanExporter] = []
        self._processors: list[BatchSpanProcessor] = []
        self._log_export: LogExport | None = None
        self._create_span_processors(environment)
        self._create_log_export(environment)
        self._create_providers()

    @property
    def exports_spans(self) -> bool:
        """Whether spans have an exporter."""
        return bool(self._processors)

    @property
    def exports_logs(self) -> bool:
        """Whether log records have an exporter."""
        return self._log_export is not None

    def set_resource_attributes(self, attributes: Attributes) -> None:
        """Add `attributes` to the resource, and replace `tracer`. OTEL_RESOURCE_ATTRIBUTES takes precedence."""
        resource = Resource(attributes).merge(self._configured_resource)
        if resource != self.resource:
            self.resource = resource
            self._create_providers()

    def export_log_record(self, record: Mapping[str, object], timestamp: int) -> None:
        """Queue `record` for the log exporters, if there are any."""
        if self._log_export:
            self._log_export.export(record, timestamp)

    def _create_span_processors(self, environment: Mapping[str, str]) -> None:
        selection = exporters.select_exporters("TRACES", environment)
        for name in selection.unknown:
            _LOGGER.warning("no traces go to %r: use otlp (grpc or http/protobuf) or zipkin", name)
        self._exporters = [_LazySpanExporter(path) for path in selection.classes]
        with _log_invalid_setting("nothing is traced"):
            self._processors = [BatchSpanProcessor(exporter) for exporter in self._exporters]

    def _create_log_export(self, environment: Mapping[str, str]) -> None:
        selection = exporters.select_exporters("LOGS", environment)
        for name in selection.unknown:
            _LOGGER.warning("no logs go to %r: use otlp (grpc or http/protobuf)", name)
        if selection.classes:
            with _log_invalid_setting("no logs are exported"):
                self._log_export = LogExport(selection.classes)

    def _create_providers(self) -> None:
        """A provider's resource is immutable, so each resource has new providers. They share the processors."""
        with _log_invalid_setting("nothing is traced"):
            provider = TracerProvider(resource=self.resource, shutdown_on_exit=False, id_generator=self.ids)
            for processor in self._processors:
                provider.add_span_processor(processor)
            self.tracer = provider.get_tracer("capacity_agent", __version__)
        if self._log_export:
            with _log_invalid_setting("no logs are exported"):
                self._log_export.set_resource(self.resource)

    def flush(self, *extra_flushes: Callable[[], object]) -> None:
        """Flush the spans and log records, and run `extra_flushes`, for at most FLUSH_SECONDS.

        The SDK's own timeout does not apply while a collector is down.
        """
        loaders: list[Callable[[], object]] = [exporter.load for exporter in self._exporters]
        flush_functions = [*(processor.force_flush for processor in self._processors), *extra_flushes]
        if self._log_export:
            loaders += [exporter.load for exporter in self._log_export.exporters]
            flush_functions += [processor.force_flush for processor in self._log_export.processors]
        for load_exporter in loaders:
            # Under a small CPU limit the import alone could use up the time. The export reports a failure.
            with suppress(Exception):
                load_exporter()
        threads = [threading.Thread(target=function, daemon=True) for function in flush_functions]
        deadline = time.monotonic() + FLUSH_SECONDS
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))


@contextmanager
def _log_invalid_setting(effect: str) -> Iterator[None]:
    """Log the SDK's ValueError with `effect`, because an invalid setting must not keep a worker from starting."""
    try:
        yield
    except ValueError as error:
        _LOGGER.warning("%s: %s; check the OTEL_* variables", effect, error)


def get_trace_ids(span: trace.Span) -> dict[str, object]:
    """Return the log fields `trace_id` and `span_id` of `span`, or {} if its context is invalid."""
    context = span.get_span_context()
    return {"trace_id": f"{context.trace_id:032x}", "span_id": f"{context.span_id:016x}"} if context.is_valid else {}


def extract_trace_context(metadata: Mapping[str, str]) -> Context | None:
    """Return the W3C trace context in `metadata`, or None if there is no `traceparent`."""
    return _PROPAGATOR.extract(metadata) if "traceparent" in metadata else None


def format_traceparent(span: trace.Span) -> str:
    """Return the W3C `traceparent` of `span`, or "" if its context is invalid."""
    carrier: dict[str, str] = {}
    _PROPAGATOR.inject(carrier, trace.set_span_in_context(span))
    return carrier.get("traceparent", "")


def parse_traceparent(traceparent: str) -> Context:
    """Return the context in which the span of `traceparent` is current. It is empty if `traceparent` is invalid."""
    return _PROPAGATOR.extract({"traceparent": traceparent})


def parse_trace_ids(traceparent: str) -> dict[str, object]:
    """Return the log fields `trace_id` and `span_id` of `traceparent`, or {} if it is invalid."""
    return get_trace_ids(trace.get_current_span(parse_traceparent(traceparent)))


def set_error_status(span: trace.Span, description: str, *, error_type: str) -> None:
    """Set the status of `span` to ERROR, and its attribute `error.type`."""
    span.set_status(trace.StatusCode.ERROR, description)
    span.set_attribute("error.type", error_type)
