"""Bookings, booking requests and refusal reasons."""

import re
from enum import StrEnum

from msgspec import Struct, field

from capacity_agent.bookings.intervals.usage_interval import UsageInterval
from capacity_agent.core.errors import InputError, RefusedError, quote_value
from capacity_agent.core.resources.amounts import Resource, ResourcePair, fits_within
from capacity_agent.core.resources.quantity import parse_quantity

# A dash after `e` or `E` is the sign of an exponent, as in 1e-3, so 1E-2E is not a range.
_RANGE_SEPARATOR = re.compile(r"(?<=[^eE])-")
_MINUTE_MILLISECONDS = 60_000
_WEEK_MILLISECONDS = 7 * 24 * 60 * _MINUTE_MILLISECONDS
_MAX_TIME_SPAN_MILLISECONDS = 522 * _WEEK_MILLISECONDS


class Size(Struct, frozen=True, gc=False):
    """The range of one resource that a booking requests."""

    minimum: int  # the amount that is reserved
    maximum: int | None  # None means unbounded


def parse_size(text: str, resource: Resource) -> Size:
    """Parse `2` (exactly two), `2+` (at least two) or `2-4` (from two to four). Raise InputError otherwise."""
    if text.endswith("+"):
        return Size(minimum=parse_quantity(text[:-1], resource), maximum=None)
    bounds = _RANGE_SEPARATOR.split(text, maxsplit=1)
    minimum = parse_quantity(bounds[0], resource)
    maximum = parse_quantity(bounds[-1], resource)
    if maximum < minimum:
        raise InputError(f"invalid range {quote_value(text)}: the maximum is below the minimum; write MINIMUM-MAXIMUM")
    return Size(minimum=minimum, maximum=maximum)


class BookingRequest(Struct, frozen=True, gc=False):
    """A booking as the caller requested it. Times are in milliseconds, and `start` is relative to the Unix epoch."""

    id: str
    size: ResourcePair[Size | None]
    tenant: str = "default"
    worker: str = ""
    start: int | None = None
    duration: int | None = None
    period: int | None = None

    def build_interval(self, amount: ResourcePair[int], now: int) -> UsageInterval:
        """Return the interval to book, which excludes time before `now`. Raise InputError for invalid times."""
        start = now if self.start is None else self.start
        if self.duration is not None and not 0 < self.duration <= _MAX_TIME_SPAN_MILLISECONDS:
            raise InputError("duration must be from a millisecond to ten years; omit it for an open-ended booking")
        if abs(start - now) > _MAX_TIME_SPAN_MILLISECONDS:
            raise InputError("start_time must be within ten years of now")
        end = None if self.duration is None else start + self.duration
        if self.period is not None:
            _validate_period(self.period, self.duration)
        elif end is not None and end <= now:
            raise InputError("start_time plus duration is in the past; set a later start_time or a longer duration")
        return UsageInterval(amount=amount, start=start, end=end, period=self.period, valid_from=now)


def _validate_period(period: int, duration: int | None) -> None:
    if period < _MINUTE_MILLISECONDS or _WEEK_MILLISECONDS % period:
        raise InputError("period must divide a week evenly, and be at least one minute")
    if duration is None or duration > period:
        raise InputError("period must come with a duration that is at most the period")


class Booking(Struct, frozen=True, gc=False):
    """An accepted request, with the worker and the interval that were reserved for it."""

    request: BookingRequest = field(name="ask")
    worker: str  # the worker's key
    size: ResourcePair[Size]
    interval: UsageInterval = field(name="use")

    def is_size_reduction(self, update: BookingRequest, amount: ResourcePair[int]) -> bool:
        """Return whether `update` has the same times as this booking's request, and `amount` is smaller."""
        current_times = (self.request.start, self.request.duration, self.request.period)
        if (update.start, update.duration, update.period) != current_times:
            return False
        return amount != self.interval.amount and fits_within(amount, self.interval.amount)


class BookingRefusalReason(StrEnum):
    """The member names map to the proto enum `Obstacle`, and the values appear in logs and metrics."""

    UNSIZED = "unsized"
    NO_ROOM = "no_room"
    NODE_FULL = "node_full"
    COUNT_LIMIT = "count_limit"
    WORKER_UNKNOWN = "worker_unknown"
    WORKER_NOT_BOOKABLE = "worker_not_bookable"
    QUOTA_INSTANT = "quota_instant"
    QUOTA_AVERAGE = "quota_average"
    TOO_COMPLEX = "too_complex"


class BookingRefusedError(RefusedError):
    """A valid request was refused. `free` is None unless the cause is insufficient capacity or quota."""

    def __init__(
        self,
        reason: BookingRefusalReason,
        message: str,
        *,
        requested: ResourcePair[int],
        free: ResourcePair[int] | None = None,
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.requested = requested
        self.free = free
