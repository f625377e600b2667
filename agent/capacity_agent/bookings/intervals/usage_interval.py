"""An amount of resources used during an interval, which may be open-ended or periodic. Times are milliseconds."""

from collections.abc import Iterator

from msgspec import Struct, field
from msgspec.structs import replace

from capacity_agent.core.resources.amounts import ResourcePair, map_resources, min_optional


class UsageInterval(Struct, frozen=True, gc=False):
    """`amount` is used during [start, end). With a `period`, that interval recurs within [valid_from, valid_until)."""

    amount: ResourcePair[int]
    start: int
    end: int | None = None
    period: int | None = None
    valid_from: int = field(default=0, name="since")
    valid_until: int | None = field(default=None, name="stop")

    @property
    def effective_start(self) -> int:
        """The time before which nothing is used."""
        return max(self.start, self.valid_from)

    @property
    def effective_end(self) -> int | None:
        """The time from which nothing is used, or None if there is no such time."""
        return self.valid_until if self.period else self.end

    def truncate_at(self, time: int) -> UsageInterval:
        """Return the part of this interval that precedes `time`."""
        if self.period:
            return replace(self, valid_until=time)
        return replace(self, end=min_optional(self.end, time))

    def iterate_occurrences(self, since: int, until: int) -> Iterator[tuple[int, int]]:
        """Yield the start and end of each occurrence, clipped to [since, until)."""
        since = max(since, self.effective_start)
        effective_end = self.effective_end
        if effective_end is not None:
            until = min(until, effective_end)
        if since >= until:
            return
        if not self.period or self.end is None:
            yield since, until
            return
        duration = self.end - self.start
        skipped_count = max(0, (since - self.end) // self.period + 1)
        for start in range(self.start + skipped_count * self.period, until, self.period):
            yield max(start, since), min(start + duration, until)

    def get_max_active_time(self, window: int) -> int:
        """Return an upper bound on the time for which `amount` is used in any window of length `window`."""
        if self.end is None:
            return window
        if not self.period:
            return max(0, min(window, self.end - self.effective_start))
        duration = self.end - self.start
        period_count, remainder = divmod(window, self.period)
        return period_count * duration + min(remainder, duration)

    def get_max_occurrence_count(self, since: int, until: int) -> int:
        """Return an upper bound on the number of occurrences in [since, until)."""
        if not self.period:
            return 1
        if self.valid_until is not None:
            until = min(until, self.valid_until)
        since = max(since, self.effective_start)
        return max(0, until - since) // self.period + 2

    def shift_by(self, offset: int) -> UsageInterval:
        """Return this interval with `offset` added to all of its times."""
        if not offset:
            return self
        return UsageInterval(
            amount=self.amount,
            start=self.start + offset,
            end=None if self.end is None else self.end + offset,
            period=self.period,
            valid_from=self.valid_from + offset,
            valid_until=None if self.valid_until is None else self.valid_until + offset,
        )

    def get_additions(self, previous: UsageInterval) -> list[UsageInterval]:
        """Return the parts of this interval that `previous` does not cover, or `[self]` if they have no simple form.

        A part that only increases the amount has zero for each resource that does not increase.
        """
        if self.effective_start < previous.effective_start:
            return [self]
        increased = map_resources(
            lambda resource: self.amount[resource] if self.amount[resource] > previous.amount[resource] else 0
        )
        if previous._covers_times_of(self):
            return [replace(self, amount=increased)] if any(increased) else []
        if self.period or previous.period:
            return [self]
        if previous.end is None or previous.end <= self.effective_start:
            return [self]
        additions = [replace(self, start=previous.end)]
        if any(increased):
            additions.append(replace(self, amount=increased, end=previous.end))
        return additions

    def _covers_times_of(self, other: UsageInterval) -> bool:
        """Return whether this interval is active whenever `other` is. `other` must not start earlier."""
        if self.end is None or other.end is None:
            return self.end is None
        if not self.period:
            return not other.period and other.end <= self.end
        if other.period and other.period % self.period:
            return False
        other_start = other.start if other.period else other.effective_start
        phase = (other_start - self.start) % self.period
        return phase + other.end - other_start <= self.end - self.start
