"""The ledger's monotonic clock. Times are whole milliseconds."""

import time
from collections.abc import Callable

SKEW_TOLERANCE_MILLISECONDS = 1000
SKEW_DEBOUNCE_MILLISECONDS = 10_000


class Clock:
    """Starts at the wall-clock time and then advances monotonically, so wall-clock jumps do not change durations.

    Callers and the database use wall-clock time, which is `now() - skew`. A jump of the wall clock updates `skew` only
    after it has persisted for SKEW_DEBOUNCE_MILLISECONDS, so a transient jump ends no booking.
    """

    def __init__(
        self,
        get_wall_time: Callable[[], int] = lambda: time.time_ns() // 10**6,
        get_monotonic_time: Callable[[], int] = lambda: time.monotonic_ns() // 10**6,
    ) -> None:
        self._get_wall_time = get_wall_time
        self._get_monotonic_time = get_monotonic_time
        self._origin = get_wall_time() - get_monotonic_time()
        self._jump_detected_at: int | None = None
        self.skew = 0

    def now(self) -> int:
        """Return the current ledger time, and update `skew` if a wall-clock jump has persisted."""
        now = self._origin + self._get_monotonic_time()
        observed_skew = now - self._get_wall_time()
        if abs(observed_skew - self.skew) <= SKEW_TOLERANCE_MILLISECONDS:
            self._jump_detected_at = None
        elif self._jump_detected_at is None:
            self._jump_detected_at = now
        elif now - self._jump_detected_at >= SKEW_DEBOUNCE_MILLISECONDS:
            self.skew = observed_skew
            self._jump_detected_at = None
        return now
