"""The bookings of one worker, with running totals that answer most queries without building a timeline."""

from collections.abc import Sequence
from contextlib import suppress

from capacity_agent.bookings.intervals.timeline import Timeline
from capacity_agent.bookings.intervals.usage_interval import UsageInterval
from capacity_agent.bookings.intervals.work_budget import TooComplexError, WorkBudget
from capacity_agent.core.resources.amounts import (
    ZERO,
    ResourcePair,
    fits_within,
    min_resources,
    subtract_resources,
    sum_resources,
)


class WorkerUsage:
    """The booked intervals of one worker, by booking ID."""

    __slots__ = (
        "active_amount",
        "intervals",
        "open_ended_amount",
        "peak_bound",
        "peak_computed_at",
        "scheduled_ids",
        "total_amount",
    )

    def __init__(self) -> None:
        self.intervals: dict[str, UsageInterval] = {}
        self.scheduled_ids: set[str] = set()  # bookings that are periodic or have not started
        self.total_amount = ZERO
        self.active_amount = ZERO  # of the bookings that are not in `scheduled_ids`
        self.open_ended_amount = ZERO  # the part of `active_amount` that has no end time
        self.peak_bound = ZERO  # an upper bound on the usage at any time from now on
        self.peak_computed_at: int | None = None  # None if the bookings have changed since `recompute_peak`

    def add_booking(self, booking_id: str, interval: UsageInterval, now: int) -> None:
        """Add `interval` to the totals. It counts as scheduled if it is periodic or starts after `now`."""
        self.intervals[booking_id] = interval
        if interval.period or interval.effective_start > now:
            self.scheduled_ids.add(booking_id)
        self._update_totals(booking_id, interval, interval.amount)
        self.peak_bound = sum_resources((self.peak_bound, interval.amount))

    def remove_booking(self, booking_id: str) -> None:
        """Subtract the interval of `booking_id` from the totals."""
        interval = self.intervals.pop(booking_id)
        self._update_totals(booking_id, interval, subtract_resources(ZERO, interval.amount))
        self.scheduled_ids.discard(booking_id)
        self.peak_bound = min_resources(self.peak_bound, self.total_amount)

    def recompute_peak(self, now: int) -> None:
        """Lower `peak_bound` to the exact peak, unless computing that takes more than one time slice."""
        self.peak_computed_at = now
        with suppress(TooComplexError):
            self.peak_bound = _compute_peak([self], UsageInterval(ZERO, now), now=now, budget=WorkBudget())

    def _update_totals(self, booking_id: str, interval: UsageInterval, delta: ResourcePair[int]) -> None:
        self.total_amount = sum_resources((self.total_amount, delta))
        self.peak_computed_at = None
        if booking_id in self.scheduled_ids:
            return
        self.active_amount = sum_resources((self.active_amount, delta))
        if interval.end is None:
            self.open_ended_amount = sum_resources((self.open_ended_amount, delta))


def compute_free_capacity(
    capacity: ResourcePair[int], usages: Sequence[WorkerUsage], *, interval: UsageInterval, now: int, budget: WorkBudget
) -> ResourcePair[int]:
    """Return the minimum of `capacity` that `usages` leave free during `interval`.

    If a lower bound already shows that `interval` fits, that bound is returned instead.
    """
    free = subtract_resources(capacity, sum_resources([usage.peak_bound for usage in usages]))
    if fits_within(interval.amount, free):
        return free
    is_active_now = interval.effective_start <= now and not interval.period
    if is_active_now and not any(usage.scheduled_ids for usage in usages):
        return free
    return subtract_resources(capacity, _compute_peak(usages, interval, now=now, budget=budget))


def _compute_peak(
    usages: Sequence[WorkerUsage], interval: UsageInterval, *, now: int, budget: WorkBudget
) -> ResourcePair[int]:
    budget.consume(sum(len(usage.intervals) for usage in usages) // 4)
    start = interval.effective_start
    end = interval.effective_end
    overlapping = [
        other
        for usage in usages
        for other in usage.intervals.values()
        if (end is None or other.start < end) and (other.period or other.end is None or other.end > start)
    ]
    return Timeline(overlapping, budget).compute_peak(interval, now, budget)
