"""The registry's instruments: OpenTelemetry's meter for counters and histograms, and a list of gauges.

The SDK's own gauges remember every set of labels that they ever saw, up to a limit of 2,000. With a label for the
node, a large cluster passes that limit at once, and one that replaces its nodes passes any limit in time.
"""

from collections.abc import Callable, Iterable

from opentelemetry.metrics import Meter, NoOpMeter, Observation


class MetricRegistry:
    """Nothing is recorded or read until telemetry.metrics connects it to a reader."""

    def __init__(self) -> None:
        self.meter: Meter = NoOpMeter("")
        self.gauges: list[tuple[str, str, str, Callable[[], Iterable[Observation]]]] = []
        self.flush: Callable[[], None] = lambda: None

    def add_gauge(
        self, *, name: str, unit: str, description: str, observe: Callable[[], Iterable[Observation]]
    ) -> None:
        """Register a gauge. An exporter's thread calls `observe` at each collection."""
        self.gauges.append((name, unit, description, observe))
