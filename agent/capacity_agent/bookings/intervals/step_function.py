"""Step functions with fast updates and range queries."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from operator import add, mul

from capacity_agent.bookings.intervals.work_budget import WorkBudget

BLOCK_SIZE = 128
_MIN_TIME = -(2**62)


class _Block:
    """Consecutive deltas. Its prefix sums start at zero, so an update to another block does not invalidate them."""

    __slots__ = ("deltas", "moments", "summary", "times", "values")

    def __init__(self, times: list[int], deltas: list[int]) -> None:
        self.times = times
        self.deltas = deltas
        self.summary: tuple[int, int, int, int] | None = None

    def compute_summary(self) -> tuple[int, int, int, int]:
        """Update the prefix sums. Return the total delta, the total delta x time, and the minimum and maximum value."""
        self.values: list[int] = list(accumulate(self.deltas))
        self.moments: list[int] = list(accumulate(map(mul, self.deltas, self.times, strict=True)))
        self.summary = self.values[-1], self.moments[-1], min(self.values), max(self.values)
        return self.summary


class StepFunction:
    """A value that starts at zero and changes by a delta at given times. Prefix sums are computed lazily."""

    def __init__(self, deltas_by_time: Mapping[int, int]) -> None:
        self._blocks: list[_Block] = []
        self._block_starts: list[int] = []
        self._prefix_sums_valid = False
        self._base_values: list[int] = []  # the sum of all deltas before each block
        self._base_moments: list[int] = []  # the same for delta x time
        times = sorted(time for time, delta in deltas_by_time.items() if delta)
        deltas = map(deltas_by_time.__getitem__, times)
        self._replace_blocks(slice(0, 0), [_MIN_TIME, *times], [0, *deltas])

    @property
    def query_cost(self) -> int:
        """The cost of one `get_value_range` call, in WorkBudget steps."""
        return 4 + len(self._blocks) // 32

    def add_delta(self, time: int, delta: int) -> None:
        """Add `delta` to the value at `time` and at all later times."""
        block_index = bisect_right(self._block_starts, time) - 1
        block = self._blocks[block_index]
        block.summary = None
        self._prefix_sums_valid = False
        index = bisect_right(block.times, time) - 1
        if block.times[index] != time:
            block.times.insert(index + 1, time)
            block.deltas.insert(index + 1, delta)
            if len(block.times) >= 2 * BLOCK_SIZE:
                self._replace_blocks(slice(block_index, block_index + 1), block.times, block.deltas)
        elif block.deltas[index] + delta:
            block.deltas[index] += delta
        else:
            self._remove_step(block_index, index)

    def get_step_bounds(self, time: int) -> tuple[int, int | None]:
        """Return the start and end of the step that contains `time`. The last step's end is None."""
        block_index = bisect_right(self._block_starts, time) - 1
        times = self._blocks[block_index].times
        index = bisect_right(times, time)
        if index < len(times):
            return times[index - 1], times[index]
        if block_index + 1 < len(self._blocks):
            return times[-1], self._block_starts[block_index + 1]
        return times[-1], None

    def compute_area(self, since: int, until: int) -> int:
        """Return the integral of the value over [since, until)."""
        if not self._prefix_sums_valid:
            self._update_prefix_sums()
        return self._compute_area_until(until) - self._compute_area_until(since)

    def get_value_range(self, since: int, until: int, *, approximate: bool = False) -> tuple[int, int, int]:
        """Return the minimum and maximum in [since, until) and, if they differ, a step boundary near the midpoint.

        With `approximate`, the first and last blocks are included in full, so the two values are only bounds.
        """
        if not self._prefix_sums_valid:
            self._update_prefix_sums()
        head_index = bisect_right(self._block_starts, since) - 1
        tail_index = bisect_left(self._block_starts, until) - 1
        split_time = self._block_starts[(head_index + tail_index + 1) // 2]
        if approximate and head_index != tail_index:
            blocks = slice(head_index, tail_index + 1)
            return min(self._block_minima[blocks]), max(self._block_maxima[blocks]), split_time
        head = self._blocks[head_index]
        tail = self._blocks[tail_index]
        head_base = self._base_values[head_index]
        first_index = bisect_right(head.times, since) - 1
        last_index = bisect_left(tail.times, until) - 1
        if head_index == tail_index:
            values = head.values[first_index : last_index + 1]
            split_time = head.times[(first_index + last_index + 1) // 2]
            return head_base + min(values), head_base + max(values), split_time
        tail_base = self._base_values[tail_index]
        head_values = head.values[first_index:]
        tail_values = tail.values[: last_index + 1]
        inner_blocks = slice(head_index + 1, tail_index)
        minima = [head_base + min(head_values), tail_base + min(tail_values), *self._block_minima[inner_blocks]]
        maxima = [head_base + max(head_values), tail_base + max(tail_values), *self._block_maxima[inner_blocks]]
        return min(minima), max(maxima), split_time

    def _remove_step(self, block_index: int, index: int) -> None:
        block = self._blocks[block_index]
        del block.times[index]
        del block.deltas[index]
        if block_index == 0 or len(block.times) > BLOCK_SIZE // 4:
            self._block_starts[block_index] = block.times[0]
            return
        previous = self._blocks[block_index - 1]
        merged_blocks = slice(block_index - 1, block_index + 1)
        self._replace_blocks(merged_blocks, previous.times + block.times, previous.deltas + block.deltas)

    def _compute_area_until(self, time: int) -> int:
        block_index = bisect_right(self._block_starts, time) - 1
        block = self._blocks[block_index]
        index = bisect_right(block.times, time) - 1
        value = self._base_values[block_index] + block.values[index]
        return value * time - self._base_moments[block_index] - block.moments[index]

    def _update_prefix_sums(self) -> None:
        summaries = [block.summary or block.compute_summary() for block in self._blocks]
        deltas, moments, minima, maxima = zip(*summaries, strict=True)
        self._base_values = list(accumulate(deltas, initial=0))
        self._base_moments = list(accumulate(moments, initial=0))
        self._block_minima: list[int] = list(map(add, self._base_values, minima, strict=False))
        self._block_maxima: list[int] = list(map(add, self._base_values, maxima, strict=False))
        self._prefix_sums_valid = True

    def _replace_blocks(self, block_range: slice, times: list[int], deltas: list[int]) -> None:
        self._blocks[block_range] = [
            _Block(times[offset : offset + BLOCK_SIZE], deltas[offset : offset + BLOCK_SIZE])
            for offset in range(0, len(times), BLOCK_SIZE)
        ]
        self._block_starts[block_range] = times[::BLOCK_SIZE]


def find_max_sum(
    functions: Sequence[StepFunction], *, since: int, until: int, lower_bound: int, budget: WorkBudget
) -> int:
    """Return the maximum of the sum of `functions` in [since, until), or `lower_bound` if that is greater."""
    maximum = lower_bound
    range_cost = sum([function.query_cost for function in functions])
    pending_ranges = [(since, until)]
    while pending_ranges:
        start, end = pending_ranges.pop()
        budget.consume(range_cost)
        value_ranges = [function.get_value_range(start, end) for function in functions]
        upper_bound = sum(high for _, high, _ in value_ranges)
        if upper_bound <= maximum:
            continue
        split_times = [split_time for low, high, split_time in value_ranges if low < high]
        if len(split_times) > 1:  # The maxima of several varying functions may not coincide.
            pending_ranges += (split_times[-1], end), (start, split_times[-1])
        else:
            maximum = upper_bound
    return maximum


def iterate_increasing_areas(
    functions: Sequence[StepFunction],
    *,
    window: int,
    first_start: int,
    last_start: int,
    threshold: int,
    budget: WorkBudget,
) -> Iterator[int]:
    """Yield increasing areas above `threshold` of windows that start in [first_start, last_start], up to the maximum.

    This is a branch-and-bound search. The slope of a sliding window's area is the value at its end minus the value at
    its start. Bounds on those two values therefore bound the area over a range of starts, and only a range that could
    contain a new maximum is split.
    """

    def compute_window_area(window_start: int) -> int:
        area = 0
        for function in functions:
            area += function.compute_area(window_start, window_start + window)
        return area

    range_cost = 3 * sum([function.query_cost for function in functions])
    pending_ranges = [(first_start, compute_window_area(first_start), last_start, compute_window_area(last_start))]
    while pending_ranges:
        start, start_area, end, end_area = pending_ranges.pop()
        budget.consume(range_cost)
        if start_area > threshold or end_area > threshold:
            threshold = max(start_area, end_area)
            yield threshold
        if start >= end:
            continue
        max_rise, max_fall, split_time = _compute_slope_bounds(functions, window=window, start=start, end=end)
        if max_rise <= 0 or max_fall <= 0:
            continue
        # The intersection of the line that rises from `start` with the line that falls to `end`.
        max_increase = max_rise * (end_area - start_area + max_fall * (end - start)) // (max_rise + max_fall)
        if start_area + max_increase <= threshold:
            continue
        split_area = compute_window_area(split_time)
        halves = [(start, start_area, split_time, split_area), (split_time, split_area, end, end_area)]
        pending_ranges += halves if end_area > start_area else reversed(halves)


def _compute_slope_bounds(
    functions: Sequence[StepFunction], *, window: int, start: int, end: int
) -> tuple[int, int, int]:
    """Return the maximum rates of increase and decrease of the area for starts in [start, end), and a split time."""
    max_rise = 0
    max_fall = 0
    max_spread = 0
    split_time = 0
    for function in functions:
        left_min, left_max, left_split = function.get_value_range(start, end, approximate=True)
        right_min, right_max, right_split = function.get_value_range(start + window, end + window, approximate=True)
        max_rise += right_max - left_min
        max_fall += left_max - right_min
        if left_max - left_min > max_spread:
            max_spread = left_max - left_min
            split_time = left_split
        if right_max - right_min > max_spread:
            max_spread = right_max - right_min
            split_time = right_split - window
    return max_rise, max_fall, split_time
