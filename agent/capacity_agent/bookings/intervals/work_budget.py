"""A limit on the work of one call, which blocks the event loop and so every sidecar and probe.

Work is counted in steps rather than timed, so results do not depend on the machine's load. One step is about the cost
of summing one occurrence of a periodic booking for one resource.
"""

from capacity_agent.core.errors import CapacityError

MAX_STEPS = 40_000
MAX_TIME_SLICES = 50


class TooComplexError(CapacityError):
    """The computation exceeds the work budget of one call."""


class TimeSliceExpiredError(Exception):
    """The call's time slice has ended, and its progress is saved. Yield to the event loop, then call again."""


class WorkBudget:
    """Allows a call up to MAX_TIME_SLICES time slices on the event loop, each of up to MAX_STEPS steps."""

    __slots__ = ("rejected_workers", "steps_used", "time_slice_count")

    def __init__(self, steps_used: int = 0) -> None:
        self.steps_used = steps_used
        self.time_slice_count = 1
        self.rejected_workers: dict[str, tuple[int, int]] = {}  # free capacity by worker key

    def consume(self, step_count: int) -> None:
        """Add `step_count` to the steps used. Raise TooComplexError above MAX_STEPS."""
        self.steps_used += step_count
        if self.steps_used > MAX_STEPS:
            raise TooComplexError(
                f"summing the periodic and overlapping bookings in the requested time range exceeds {MAX_STEPS} steps"
            )

    def end_time_slice(self) -> None:
        """Raise TimeSliceExpiredError, or TooComplexError if this was the last time slice."""
        if self.time_slice_count == MAX_TIME_SLICES:
            raise TooComplexError(
                f"the search for free capacity exceeded {MAX_TIME_SLICES} time slices; retry to continue it"
            )
        self.time_slice_count += 1
        raise TimeSliceExpiredError
