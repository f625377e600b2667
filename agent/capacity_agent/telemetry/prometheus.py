"""The Prometheus endpoint."""

import errno
import threading
from collections.abc import Iterable
from typing import Any

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics.export import MetricProducer, MetricReader
from prometheus_client import CollectorRegistry, Metric, ProcessCollector, start_http_server

from capacity_agent.core.errors import UsageError


class _SerializedCollectorRegistry(CollectorRegistry):
    """The reader has one buffer: of two scrapes at once, one would get every series twice, and the other none."""

    _scrape_lock = threading.Lock()

    def collect(self) -> Iterable[Metric]:
        with self._scrape_lock:
            return list(super().collect())


def serve_metrics(listen: str, producer: MetricProducer) -> MetricReader:
    """Serve Prometheus metrics on `listen`, and return the reader. `producer` supplies the gauges."""

    class ReaderWithProducer(MetricReader):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options, metric_producers=[producer])

    class Reader(PrometheusMetricReader, ReaderWithProducer):
        """PrometheusMetricReader passes no producers to its base class, so ReaderWithProducer adds `producer`."""

    registry = _SerializedCollectorRegistry()
    ProcessCollector(registry=registry)
    reader = Reader(scope_info_enabled=False, registry=registry)
    host, _, port = listen.rpartition(":")
    try:
        _start_server(host.strip("[]"), int(port), registry)
    except OSError as error:
        raise UsageError(f"cannot listen on {listen}: {error.strerror}; check --metrics-listen") from None
    return reader


def _start_server(host: str, port: int, registry: CollectorRegistry) -> None:
    try:
        start_http_server(port, host, registry)
    except OSError as error:
        if (host, error.errno) != ("::", errno.EAFNOSUPPORT):
            raise
        start_http_server(port, "0.0.0.0", registry)  # a kernel without IPv6; gRPC's ports do the same
