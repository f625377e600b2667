"""Cooperative yielding: long work on the event loop runs in time slices, so that calls are served in between."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable

SLICE_SECONDS = 0.01


class TimeSlicer:
    """Splits one task's work into slices of `slice_seconds`, and sums the time of the completed slices."""

    def __init__(self, slice_seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.busy_seconds = 0.0
        self._slice_seconds = slice_seconds
        self._clock = clock
        self._slice_start = clock()

    def is_slice_expired(self) -> bool:
        """Return whether to call `yield_to_event_loop`. The check is synchronous to keep tight loops cheap."""
        return self._clock() - self._slice_start >= self._slice_seconds

    async def yield_to_event_loop(self) -> None:
        """Let other tasks run, and start a new slice."""
        self.busy_seconds += self._clock() - self._slice_start
        await asyncio.sleep(0)
        self._slice_start = self._clock()


async def iterate_cooperatively[T](items: Iterable[T]) -> AsyncIterator[T]:
    """Yield each of `items`, and let other tasks run after every SLICE_SECONDS, the caller's work included."""
    slicer = TimeSlicer(SLICE_SECONDS)
    for item in items:
        yield item
        if slicer.is_slice_expired():
            await slicer.yield_to_event_loop()
