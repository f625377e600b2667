"""A tenant's quota: fractions of the total capacity at any instant, and on average over any window."""

from contextlib import suppress
from fractions import Fraction

from msgspec import Struct
from msgspec.structs import replace

from capacity_agent.bookings.intervals.timeline import Timeline
from capacity_agent.bookings.intervals.usage_interval import UsageInterval
from capacity_agent.bookings.intervals.work_budget import MAX_STEPS, TooComplexError, WorkBudget
from capacity_agent.bookings.model import BookingRefusalReason
from capacity_agent.core.resources.amounts import (
    RESOURCES,
    ZERO,
    Resource,
    ResourcePair,
    fits_within,
    map_resources,
    min_resources,
    subtract_resources,
)

BOOKINGS_PER_SEARCH = 32
QuotaViolation = tuple[BookingRefusalReason, ResourcePair[int]]  # the reason, and the amount that would fit


class Quota(Struct, frozen=True):
    """The fractions of the total capacity that a tenant may use at any instant, and on average over `window`."""

    instant: Fraction
    average: Fraction
    window: int  # milliseconds

    def compute_instant_limit(self, total_capacity: ResourcePair[int]) -> ResourcePair[int]:
        """Return the maximum amount that the tenant may use at any instant."""
        return map_resources(
            lambda resource: total_capacity[resource] * self.instant.numerator // self.instant.denominator
        )

    def compute_area_limit(self, total_capacity: ResourcePair[int]) -> ResourcePair[int]:
        """Return the maximum area (amount x milliseconds) that the tenant may use in any window."""
        numerator = self.window * self.average.numerator
        return map_resources(lambda resource: total_capacity[resource] * numerator // self.average.denominator)


def check_quota(
    quota: Quota,
    *,
    total_capacity: ResourcePair[int],
    timeline: Timeline,
    candidate: UsageInterval,
    now: int,
    budget: WorkBudget,
) -> QuotaViolation | None:
    """Return the violation that adding `candidate` to `timeline` would cause, if any. Usage equal to a limit passes.

    `timeline` is the tenant's past and future usage, without the future of a booking that `candidate` replaces. Only
    the time range and resources of `candidate` are checked, so an excess elsewhere, after `total_capacity` has
    decreased, does not block it.
    """
    peak = timeline.compute_peak(candidate, now, budget)
    free = _compute_remaining(quota.compute_instant_limit(total_capacity), peak)
    if not fits_within(candidate.amount, free):
        return BookingRefusalReason.QUOTA_INSTANT, free
    area_limit = quota.compute_area_limit(total_capacity)

    def exceeds_area_limit(resource: Resource) -> bool:
        areas = timeline.iterate_areas_above(
            resource, threshold=area_limit[resource], candidate=candidate, window=quota.window, now=now, budget=budget
        )
        return any(areas)

    def compute_max_area(resource: Resource) -> int:
        empty_candidate = replace(candidate, amount=ZERO)
        areas = timeline.iterate_areas_above(
            resource, threshold=0, candidate=empty_candidate, window=quota.window, now=now, budget=budget
        )
        return max(areas, default=0)

    if not any(exceeds_area_limit(resource) for resource in RESOURCES if candidate.amount[resource]):
        return None
    # Report an amount that is guaranteed to fit at the same times.
    try:
        free_area = _compute_remaining(area_limit, map_resources(compute_max_area))
    except TooComplexError:
        free_area = ZERO
    active_time = candidate.get_max_active_time(quota.window)
    average_free = map_resources(lambda resource: free_area[resource] // active_time)
    return BookingRefusalReason.QUOTA_AVERAGE, min_resources(free, average_free)


class QuotaUsage:
    """One tenant's usage, with upper bounds that let most bookings skip `check_quota`."""

    def __init__(self, quota: Quota) -> None:
        self.interval_count = 0
        self._quota = quota
        self._timeline = Timeline((), WorkBudget())
        self._peak_bound = ZERO  # an upper bound on the usage at any time from now on
        self._total_area = ZERO  # the sum of each interval's maximum area in any window
        self._area_bound = ZERO  # an upper bound on the area of any window

    def add_interval(self, interval: UsageInterval, count: int, *, is_history: bool) -> None:
        """Add `interval` if `count` is 1, or remove it if `count` is -1. History counts only toward the average."""
        self._timeline.add_interval(interval, count)
        self.interval_count += count
        active_time = count * interval.get_max_active_time(self._quota.window)
        self._total_area = _add_scaled(self._total_area, interval.amount, active_time)
        self._area_bound = min_resources(
            self._total_area, _add_scaled(self._area_bound, interval.amount, max(0, active_time))
        )
        if not is_history:
            self._peak_bound = _add_scaled(self._peak_bound, interval.amount, count)

    def check_interval(
        self, candidate: UsageInterval, *, total_capacity: ResourcePair[int], now: int, budget: WorkBudget
    ) -> QuotaViolation | None:
        """Return the result of `check_quota` for `candidate`, using the upper bounds where they suffice."""
        instant_limit = self._quota.compute_instant_limit(total_capacity)
        area_limit = self._quota.compute_area_limit(total_capacity)
        active_time = candidate.get_max_active_time(self._quota.window)
        is_within_average = fits_within(_add_scaled(self._area_bound, candidate.amount, active_time), area_limit)
        is_within_instant = fits_within(_add_scaled(self._peak_bound, candidate.amount, 1), instant_limit)
        if is_within_average and is_within_instant:
            return None
        if is_within_average:
            free = _compute_remaining(instant_limit, self._timeline.compute_peak(candidate, now, budget))
            return None if fits_within(candidate.amount, free) else (BookingRefusalReason.QUOTA_INSTANT, free)
        # One search that proves enough quota for BOOKINGS_PER_SEARCH such bookings lets the others skip theirs.
        target_bound = _add_scaled(area_limit, candidate.amount, -BOOKINGS_PER_SEARCH * active_time)
        if is_within_instant and self._try_lower_area_bound(target_bound, now):
            return None
        return check_quota(
            self._quota,
            total_capacity=total_capacity,
            timeline=self._timeline,
            candidate=candidate,
            now=now,
            budget=budget,
        )

    def _try_lower_area_bound(self, target_bound: ResourcePair[int], now: int) -> bool:
        """Lower the area bound and return True if no window exceeds `target_bound`. Uses a fifth of a time slice."""
        if min(target_bound) < 0:
            return False
        budget = WorkBudget(steps_used=MAX_STEPS * 4 // 5)

        def exceeds_target(resource: Resource) -> bool:
            if self._area_bound[resource] <= target_bound[resource]:
                return False
            areas = self._timeline.iterate_areas_above(
                resource,
                threshold=target_bound[resource],
                candidate=UsageInterval(ZERO, now),
                window=self._quota.window,
                now=now,
                budget=budget,
            )
            return any(areas)

        with suppress(TooComplexError):
            if not any(map(exceeds_target, RESOURCES)):
                self._area_bound = min_resources(self._area_bound, target_bound)
                return True
        return False


def _compute_remaining(limit: ResourcePair[int], used: ResourcePair[int]) -> ResourcePair[int]:
    remaining = subtract_resources(limit, used)
    return ResourcePair(max(0, remaining.cpu), max(0, remaining.memory))


def _add_scaled(base: ResourcePair[int], amount: ResourcePair[int], factor: int) -> ResourcePair[int]:
    return ResourcePair(base.cpu + amount.cpu * factor, base.memory + amount.memory * factor)
