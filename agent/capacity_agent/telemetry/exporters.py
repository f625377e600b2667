"""Selects exporters from the standard OTEL_* variables, and imports them only when they are used."""

import sys
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from msgspec import Struct

_OTLP = "opentelemetry.exporter.otlp.proto"
_CLASSES = {
    ("TRACES", "grpc"): f"{_OTLP}.grpc.trace_exporter:OTLPSpanExporter",
    ("TRACES", "http/protobuf"): f"{_OTLP}.http.trace_exporter:OTLPSpanExporter",
    ("TRACES", "zipkin"): "opentelemetry.exporter.zipkin.json:ZipkinExporter",
    ("TRACES", "zipkin_json"): "opentelemetry.exporter.zipkin.json:ZipkinExporter",
    ("TRACES", "console"): "opentelemetry.sdk.trace.export:ConsoleSpanExporter",
    ("METRICS", "grpc"): f"{_OTLP}.grpc.metric_exporter:OTLPMetricExporter",
    ("METRICS", "http/protobuf"): f"{_OTLP}.http.metric_exporter:OTLPMetricExporter",
    ("METRICS", "console"): "opentelemetry.sdk.metrics.export:ConsoleMetricExporter",
    ("LOGS", "grpc"): f"{_OTLP}.grpc.log_exporter:OTLPLogExporter",
    ("LOGS", "http/protobuf"): f"{_OTLP}.http.log_exporter:OTLPLogExporter",
    ("LOGS", "console"): "opentelemetry.sdk.logs.export:ConsoleLogRecordExporter",
}


class ExporterSelection(Struct, frozen=True):
    """The import paths of the selected exporter classes, and the configured names that are not supported."""

    classes: tuple[str, ...]
    unknown: tuple[str, ...]

    @property
    def is_configured(self) -> bool:
        """Whether any exporter is named, even an unsupported one."""
        return bool(self.classes or self.unknown)


def select_exporters(signal: str, environment: Mapping[str, str]) -> ExporterSelection:
    """Return the exporters for `signal`: "TRACES", "METRICS" or "LOGS".

    OTLP is the default if an endpoint is set, except for logs, which a cluster usually collects from standard output.
    """

    def get_otlp_setting(setting: str) -> str:
        general = environment.get(f"OTEL_EXPORTER_OTLP_{setting}", "")
        return environment.get(f"OTEL_EXPORTER_OTLP_{signal}_{setting}") or general

    default_name = "otlp" if get_otlp_setting("ENDPOINT") and signal != "LOGS" else "none"
    names = environment.get(f"OTEL_{signal}_EXPORTER") or default_name
    if environment.get("OTEL_SDK_DISABLED", "").lower() == "true":
        names = "none"
    protocol = get_otlp_setting("PROTOCOL") or "grpc"
    kinds = [protocol if name == "otlp" else name for name in map(str.strip, names.lower().split(","))]
    return ExporterSelection(
        tuple(_CLASSES[signal, kind] for kind in kinds if (signal, kind) in _CLASSES),
        tuple(kind for kind in kinds if kind != "none" and (signal, kind) not in _CLASSES),
    )


def build_exporter(path: str) -> Any:
    """Import and instantiate the exporter class at `path` (MODULE:CLASS)."""
    module, _, name = path.partition(":")
    # Standard output is the log, which holds one record a line.
    options = {"out": sys.stderr} if name.startswith("Console") else {}
    return getattr(import_module(module), name)(**options)
