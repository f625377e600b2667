"""Booking metrics. They persist across leader terms, and an exporter's thread reads the gauges."""

from collections.abc import Iterator

from opentelemetry.metrics import Observation

from capacity_agent.bookings.ledger import Ledger
from capacity_agent.bookings.model import BookingRefusalReason
from capacity_agent.core.resources.amounts import RESOURCE_NAMES, RESOURCES, ResourcePair, fits_within, sum_resources
from capacity_agent.telemetry.metric_registry import MetricRegistry


class BookingMetrics:
    """The gauges report nothing while `ledger` is None, which is whenever this registry is not the leader."""

    def __init__(self, meters: MetricRegistry) -> None:
        self.ledger: Ledger | None = None
        self.refusals = meters.meter.create_counter("capacity.booking.refusals", description="Bookings refused")
        for reason in BookingRefusalReason:  # Prometheus shows no increase for a counter that first appears at 1.
            self.refusals.add(0, {"reason": reason.value})
        meters.add_gauge(
            name="capacity.fleet.booked_ratio",
            unit="",
            description="Booked over registered",
            observe=self._observe_booked_ratio,
        )
        meters.add_gauge(
            name="capacity.workers.overcommitted",
            unit="",
            description="Workers with more booked than they have",
            observe=self._observe_overcommitted,
        )

    def _observe_booked_ratio(self) -> Iterator[Observation]:
        ledger = self.ledger
        if ledger is None:
            return
        booked = sum_resources(usage for usage, _ in _iterate_usage_and_capacity(ledger))
        for resource in RESOURCES:
            ratio = booked[resource] / max(1, ledger.cluster_cache.capacity[resource])
            yield Observation(ratio, {"resource": RESOURCE_NAMES[resource]})

    def _observe_overcommitted(self) -> Iterator[Observation]:
        ledger = self.ledger
        if ledger is None:
            return
        yield Observation(
            sum(not fits_within(usage, capacity) for usage, capacity in _iterate_usage_and_capacity(ledger))
        )


def _iterate_usage_and_capacity(ledger: Ledger) -> Iterator[tuple[ResourcePair[int], ResourcePair[int]]]:
    for node_state in list(ledger.cluster_cache.nodes.values()):
        for worker_key, status in node_state.statuses.items():
            yield ledger.placement.get_usage(worker_key).active_amount, status.capacity
