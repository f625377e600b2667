"""An OTLP receiver, for gRPC and for HTTP."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span as SpanMessage
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from tests.support.processes import wait_until

PROTOCOLS = ("grpc", "http/protobuf")


@dataclass
class Span:
    """A received span. `error` is its status message if the status is ERROR, else None."""

    service: str
    name: str
    trace_id: str
    span_id: str
    parent_id: str
    attributes: dict
    error: str | None
    resource: dict
    is_client: bool
    links: list[tuple[str, str]]  # trace ID and span ID
    start_time: int
    end_time: int

    @property
    def label(self):
        """The name, with a prefix for a client's span, whose name equals that of the server's."""
        return f"client {self.name}" if self.is_client else self.name


@dataclass
class LogRecord:
    """A received log record."""

    resource: dict
    event: str
    severity: str
    message: str
    trace_id: str
    span_id: str
    attributes: dict


def decode_attributes(attributes):
    """Return OTLP `attributes` as a dictionary."""
    return {attribute.key: _decode_value(attribute.value) for attribute in attributes}


def _decode_value(value):
    match value.WhichOneof("value"):
        case None:
            return None
        case "kvlist_value":
            return decode_attributes(value.kvlist_value.values)
        case "array_value":
            return [_decode_value(item) for item in value.array_value.values]
        case field:
            return getattr(value, field)


def _build_export_handler(receive):
    def handle_export(body, context):
        receive(body)
        return b""

    return grpc.unary_unary_rpc_method_handler(handle_export)


class Collector:
    """Receives spans, metrics and logs on loopback. With `keep=False`, spans are discarded."""

    def __init__(self, keep=True):
        self._keep = keep
        self.spans = []
        self.logs = []
        self.metrics = {}  # The latest export of each metric.
        self._grpc = grpc.server(ThreadPoolExecutor(2))
        receivers = {
            "/v1/traces": self._receive_spans,
            "/v1/metrics": self._receive_metrics,
            "/v1/logs": self._receive_logs,
        }
        services = "trace.v1.Trace", "metrics.v1.Metrics", "logs.v1.Logs"
        for service, receive in zip(services, receivers.values(), strict=True):
            export = _build_export_handler(receive)
            name = f"opentelemetry.proto.collector.{service}Service"
            self._grpc.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, {"Export": export})])

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                receivers[self.path](self.rfile.read(int(self.headers["Content-Length"])))
                self.send_response(200)
                self.send_header("Content-Length", "0")
                self.end_headers()

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._ports = {"grpc": self._grpc.add_insecure_port("127.0.0.1:0"), "http/protobuf": self._http.server_port}
        self._grpc.start()
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        """Stop both servers."""
        self._grpc.stop(None)
        self._http.shutdown()
        self._http.server_close()

    def build_environment(self, protocol="grpc", **extra_variables):
        """Return the environment variables that export to this collector, plus `extra_variables`."""
        return build_otlp_environment(self._ports[protocol], protocol) | extra_variables

    def wait_for_trace(self, record, span_count):
        """Wait for `span_count` spans in the trace of log record `record`, and return them by label."""

        def find_spans():
            return {span.label: span for span in list(self.spans) if span.trace_id == record["trace_id"]}

        wait_until(lambda: len(find_spans()) >= span_count, lambda: f"{span_count} spans, not {list(find_spans())}")
        return find_spans()

    def wait_for_span(self, name):
        """Wait for a span called `name`, and return the first."""
        return wait_until(lambda: next((span for span in list(self.spans) if span.name == name), None), name)

    def get_data_points(self, name):
        """Return the latest values of a counter or gauge, keyed by label values in the order of the label names."""
        metric = self.metrics[name]
        return {
            tuple(value for _, value in sorted(decode_attributes(point.attributes).items())): point.as_int
            or point.as_double
            for point in getattr(metric, metric.WhichOneof("data")).data_points
        }

    def _receive_spans(self, body):
        if not self._keep:
            return
        for source in ExportTraceServiceRequest.FromString(body).resource_spans:
            resource = decode_attributes(source.resource.attributes)
            for span in (span for scope in source.scope_spans for span in scope.spans):
                error = span.status.message if span.status.code == Status.STATUS_CODE_ERROR else None
                self.spans.append(
                    Span(
                        service=resource["service.name"],
                        name=span.name,
                        trace_id=span.trace_id.hex(),
                        span_id=span.span_id.hex(),
                        parent_id=span.parent_span_id.hex(),
                        attributes=decode_attributes(span.attributes),
                        error=error,
                        resource=resource,
                        is_client=span.kind == SpanMessage.SPAN_KIND_CLIENT,
                        links=[(link.trace_id.hex(), link.span_id.hex()) for link in span.links],
                        start_time=span.start_time_unix_nano,
                        end_time=span.end_time_unix_nano,
                    )
                )

    def _receive_logs(self, body):
        if not self._keep:
            return
        for source in ExportLogsServiceRequest.FromString(body).resource_logs:
            self.logs += [
                LogRecord(
                    resource=decode_attributes(source.resource.attributes),
                    event=record.event_name,
                    severity=record.severity_text,
                    message=record.body.string_value,
                    trace_id=record.trace_id.hex(),
                    span_id=record.span_id.hex(),
                    attributes=decode_attributes(record.attributes),
                )
                for scope in source.scope_logs
                for record in scope.log_records
            ]

    def _receive_metrics(self, body):
        for source in ExportMetricsServiceRequest.FromString(body).resource_metrics:
            self.metrics |= {metric.name: metric for scope in source.scope_metrics for metric in scope.metrics}


def build_otlp_environment(port, protocol="grpc"):
    """Return the variables for OTLP export to `port`. Periodic export is off, so data is only flushed at exit."""
    return {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        "OTEL_BSP_SCHEDULE_DELAY": 3_600_000,
        "OTEL_BLRP_SCHEDULE_DELAY": 3_600_000,
        "OTEL_METRIC_EXPORT_INTERVAL": 3_600_000,
    }


FAST_EXPORT_VARIABLES = {"OTEL_BSP_SCHEDULE_DELAY": 50, "OTEL_BLRP_SCHEDULE_DELAY": 50}
