"""Exact sums of usage intervals over time. Times are whole milliseconds."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from math import lcm

from capacity_agent.bookings.intervals.step_function import StepFunction, find_max_sum, iterate_increasing_areas
from capacity_agent.bookings.intervals.usage_interval import UsageInterval
from capacity_agent.bookings.intervals.work_budget import WorkBudget
from capacity_agent.core.resources.amounts import Resource, ResourcePair, map_resources, min_optional

IntervalCounts = Sequence[tuple[UsageInterval, int]]  # each interval with its multiplicity
_MAX_TIME = 2**62
# WorkBudget costs. An occurrence costs one step.
_STEPS_PER_INTERVAL = 1
_STEPS_PER_STEP_FUNCTION = 25
_STEPS_PER_BOUNDARY_LOOKUP = 5


class Timeline:
    """The sum of a multiset of intervals. One-time intervals are indexed; periodic ones are expanded for each query."""

    def __init__(self, intervals: Sequence[UsageInterval], budget: WorkBudget) -> None:
        budget.consume(len(intervals))
        self._periodic_counts = dict(Counter(interval for interval in intervals if interval.period))
        one_time = [(interval, 1) for interval in intervals if not interval.period]
        self._one_time_usage = map_resources(
            lambda resource: build_step_function(one_time, resource, since=0, until=_MAX_TIME, budget=budget)
        )

    def add_interval(self, interval: UsageInterval, count: int = 1) -> None:
        """Add `count` copies of `interval`. A negative `count` removes copies."""
        if interval.period:
            new_count = self._periodic_counts.pop(interval, 0) + count
            if new_count:
                self._periodic_counts[interval] = new_count
            return
        for start, end in interval.iterate_occurrences(0, _MAX_TIME):
            for function, amount in zip(self._one_time_usage, interval.amount, strict=True):
                function.add_delta(start, count * amount)
                if end < _MAX_TIME:
                    function.add_delta(end, -count * amount)

    def compute_peak(self, candidate: UsageInterval, now: int, budget: WorkBudget) -> ResourcePair[int]:
        """Return the maximum usage at any time from `now` on at which `candidate` is active, excluding `candidate`.

        Intervals with long periods are expanded like one-time intervals. Between their boundaries, the rest have a
        short cycle, so combining periods of a minute and a week costs a few occurrences rather than ten thousand.
        """
        budget.consume(2 * _STEPS_PER_INTERVAL * len(self._periodic_counts))
        since = max(now, candidate.effective_start)
        periodic = [
            (interval, count)
            for interval, count in self._periodic_counts.items()
            if interval.valid_until is None or interval.valid_until > since
        ]
        all_intervals = [candidate, *(interval for interval, _ in periodic)]
        max_short_period = _choose_max_short_period([interval.period for interval in all_intervals if interval.period])
        short_counts = [(interval, count) for interval, count in periodic if (interval.period or 0) <= max_short_period]
        long_counts = [(interval, count) for interval, count in periodic if (interval.period or 0) > max_short_period]
        candidate_is_long = (candidate.period or 0) > max_short_period
        short_intervals = [interval for interval, _ in short_counts]
        short_intervals += [] if candidate_is_long else [candidate]
        full_cycle = _Cycle(all_intervals, budget) if long_counts or candidate_is_long else None
        short_cycle = _Cycle(short_intervals, budget)

        def iterate_segments(resource: Resource) -> Iterator[tuple[list[StepFunction], int, int | None]]:
            """Yield the one-time and long-period usage, with the first and last time of each segment to search."""
            one_time = self._one_time_usage[resource]
            if full_cycle is None:
                yield [one_time], since, candidate.effective_end
                return
            for first, last in full_cycle.iterate_ranges([one_time], since=since, until=candidate.effective_end):
                long_usage = build_step_function(long_counts, resource, since=first, until=last + 1, budget=budget)
                ranges = candidate.iterate_occurrences(first, last + 1) if candidate_is_long else [(first, last + 1)]
                for start, end in ranges:
                    yield [one_time, long_usage], start, end - 1

        def compute_resource_peak(resource: Resource) -> int:
            peak = 0
            for base_functions, segment_start, segment_end in iterate_segments(resource):
                for first, last in short_cycle.iterate_ranges(base_functions, since=segment_start, until=segment_end):
                    functions = base_functions
                    if short_counts:
                        usage = build_step_function(short_counts, resource, since=first, until=last + 1, budget=budget)
                        functions = [*base_functions, usage]
                    for start, end in candidate.iterate_occurrences(first, last + 1):
                        peak = find_max_sum(functions, since=start, until=end, lower_bound=peak, budget=budget)
            return peak

        return map_resources(compute_resource_peak)

    def iterate_areas_above(
        self, resource: Resource, *, threshold: int, candidate: UsageInterval, window: int, now: int, budget: WorkBudget
    ) -> Iterator[int]:
        """Yield increasing areas (amount x time) above `threshold`, with `candidate` added.

        Only windows of length `window` that overlap the time range of `candidate` from `now` on are searched.
        """
        candidate_start, _ = next(candidate.iterate_occurrences(now, _MAX_TIME))
        since = candidate_start - window + 1
        until = None if candidate.effective_end is None else candidate.effective_end - 1
        one_time = self._one_time_usage[resource]
        counts = list(self._periodic_counts.items())
        if candidate.amount[resource]:
            counts.append((candidate, 1))
        cycle = _Cycle([*self._periodic_counts, candidate], budget)
        for first, last in cycle.iterate_ranges([one_time], since=since, until=until, window=window):
            functions = [one_time]
            if counts:
                functions.append(build_step_function(counts, resource, since=first, until=last + window, budget=budget))
            areas = iterate_increasing_areas(
                functions, window=window, first_start=first, last_start=last, threshold=threshold, budget=budget
            )
            for area in areas:
                threshold = area
                yield area


class _Cycle:
    """Between two interval boundaries, a sum of intervals repeats with the least common multiple of their periods."""

    def __init__(self, intervals: Sequence[UsageInterval], budget: WorkBudget) -> None:
        budget.consume(_STEPS_PER_INTERVAL * len(intervals))
        periods = {interval.period for interval in intervals if interval.period}
        self._budget = budget
        self._length = lcm(*periods) if periods else None
        self._boundaries = {
            time: 1
            for interval in intervals
            for time in (interval.effective_start, interval.effective_end)
            if time is not None
        }
        self._boundary_index = StepFunction(self._boundaries) if periods else None

    def iterate_ranges(
        self, other_functions: list[StepFunction], *, since: int, until: int | None, window: int = 0
    ) -> Iterator[tuple[int, int]]:
        """Yield finite inclusive ranges that contain the start of every distinct window that starts in [since, until].

        A window that starts more than one cycle after a boundary and ends before the next is a duplicate. The steps of
        `other_functions` also count as boundaries.
        """
        if self._length is None or self._boundary_index is None:
            if until is None:
                last_steps = [function.get_step_bounds(_MAX_TIME)[0] for function in other_functions]
                until = max([since, *self._boundaries, *last_steps])
            yield since, until
            return
        end = _MAX_TIME if until is None else until
        first = since
        last = since + self._length
        while first <= end:
            self._budget.consume(_STEPS_PER_BOUNDARY_LOOKUP)
            steps = [function.get_step_bounds(last + window) for function in (self._boundary_index, *other_functions)]
            cycle_end = max(step_start for step_start, _ in steps) + self._length
            if last < min(cycle_end, end):
                last = cycle_end
                continue
            yield first, min(last, end)
            next_boundary = min_optional(*(step_end for _, step_end in steps))
            if next_boundary is None:
                return
            first = next_boundary - window
            last = next_boundary + self._length


def _choose_max_short_period(periods: list[int]) -> int:
    """Return the threshold between short and long periods that has the lowest estimated cost."""
    counts = Counter(periods)
    full_cycle_length = lcm(*counts)
    total_frequency = sum(count / period for period, count in counts.items())
    short_cycle_length = 1
    short_frequency = 0.0
    costs = []
    for period in sorted(counts):
        short_cycle_length = lcm(short_cycle_length, period)
        short_frequency += counts[period] / period
        long_boundary_count = 2 * round(full_cycle_length * (total_frequency - short_frequency))
        segment_cost = short_cycle_length * short_frequency + 4 * _STEPS_PER_STEP_FUNCTION
        costs.append((segment_cost * (long_boundary_count + 1), period))
    _, best_period = min(costs, default=(0, 0))
    return best_period


def build_step_function(
    interval_counts: IntervalCounts, resource: Resource, *, since: int, until: int, budget: WorkBudget
) -> StepFunction:
    """Return the total usage of `resource` by `interval_counts` in [since, until)."""
    budget.consume(_STEPS_PER_STEP_FUNCTION + _STEPS_PER_INTERVAL * len(interval_counts))
    budget.consume(sum([interval.get_max_occurrence_count(since, until) for interval, _ in interval_counts]))
    deltas_by_time: dict[int, int] = defaultdict(int)
    for interval, count in interval_counts:
        amount = count * interval.amount[resource]
        for start, end in interval.iterate_occurrences(since, until):
            deltas_by_time[start] += amount
            deltas_by_time[end] -= amount
    deltas_by_time.pop(_MAX_TIME, None)
    return StepFunction(deltas_by_time)
