"""Exports metrics over OTLP, as configured by the OTEL_* variables, and on a Prometheus endpoint."""

import logging
import time
from collections.abc import Iterable, Mapping

from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider, export
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from capacity_agent.telemetry import exporters
from capacity_agent.telemetry.metric_registry import MetricRegistry
lazy from capacity_agent.telemetry import prometheus

_LOGGER = logging.getLogger(__name__)
# The gauges need a scope apart from the meter's, because the OTLP encoder keeps only one scope of each name.
_GAUGE_SCOPE = InstrumentationScope("capacity_agent.telemetry.gauges")


class _GaugeProducer(export.MetricProducer):
    def __init__(self, meters: MetricRegistry) -> None:
        self._meters = meters

    def produce(self, timeout_millis: float = 10_000) -> Iterable[export.ScopeMetrics]:
        now = time.time_ns()
        metrics = []
        for name, unit, description, observe in self._meters.gauges:
            points = [export.NumberDataPoint(point.attributes or {}, now, now, point.value) for point in observe()]
            if points:
                metrics.append(export.Metric(name, description, unit, export.Gauge(points)))
        return [export.ScopeMetrics(_GAUGE_SCOPE, metrics, "")] if metrics else []


def create_metric_registry(resource: Resource, listen: str, environment: Mapping[str, str]) -> MetricRegistry:
    """Return a MetricRegistry connected to the exporters in `environment`, and to Prometheus if `listen` is set."""
    selection = exporters.select_exporters("METRICS", environment)
    meters = MetricRegistry()
    unknown_names = set(selection.unknown)
    if listen:
        unknown_names.discard("prometheus")
    for name in unknown_names:
        _LOGGER.warning("no metrics go to %r: use otlp (grpc or http/protobuf), or --metrics-listen", name)
    readers: list[export.MetricReader] = []
    gauges = _GaugeProducer(meters)
    for path in selection.classes:
        try:
            readers.append(
                export.PeriodicExportingMetricReader(exporters.build_exporter(path), metric_producers=[gauges])
            )
        except Exception as error:  # each exporter has its own types for a bad setting
            _LOGGER.warning("no metrics are pushed: %s; check the OTEL_* variables", error)
    if listen:
        readers.append(prometheus.serve_metrics(listen, gauges))
    if readers:
        # No span is ever current when a value is recorded, so there are no exemplars to take.
        provider = MeterProvider(readers, resource, AlwaysOffExemplarFilter(), shutdown_on_exit=False)
        meters.meter = provider.get_meter("capacity_agent")
        meters.flush = lambda: _flush_metrics(provider)
    return meters


def _flush_metrics(provider: MeterProvider) -> None:
    try:
        provider.force_flush()
    except Exception as error:  # the SDK raises no narrower type
        _LOGGER.warning("the last metrics were not sent: %s", error)
