"""Rate and concurrency limits by key, with bounded memory."""

import asyncio
import time
from collections import deque
from collections.abc import Hashable

from cachetools import TLRUCache

_MAX_CACHE_ENTRIES = 500_000


class TtlCache[T]:
    """A cache with a TTL for each entry. Above _MAX_CACHE_ENTRIES, it evicts the least recently used entry."""

    def __init__(self) -> None:
        self._entries: TLRUCache[Hashable, tuple[float, T]] = TLRUCache(
            maxsize=_MAX_CACHE_ENTRIES, ttu=lambda key, entry, now: now + entry[0]
        )

    def get(self, key: Hashable) -> T | None:
        """Return the value of `key`, or None if it is missing or has expired."""
        entry = self._entries.get(key)
        return entry[1] if entry else None

    def put(self, key: Hashable, value: T, seconds: float) -> None:
        """Store `value` with a TTL of `seconds`."""
        self._entries[key] = (seconds, value)


class RateLimiter:
    """A token bucket for each key, which holds `burst` tokens and refills at `per_second`."""

    def __init__(self, per_second: float, burst: int) -> None:
        self.per_second = per_second
        self._max_refill_seconds = (burst - 1) / per_second
        self._refill_times: TtlCache[float] = TtlCache()

    def is_exceeded(self, key: Hashable) -> bool:
        """Return whether the bucket of `key` is empty, without taking a token."""
        return (self._refill_times.get(key) or 0) - time.monotonic() > self._max_refill_seconds

    def try_acquire(self, key: Hashable) -> bool:
        """Take a token from the bucket of `key`. Return False if the bucket is empty."""
        now = time.monotonic()
        refill_seconds = (self._refill_times.get(key) or now) - now
        if refill_seconds > self._max_refill_seconds:
            return False
        refill_seconds += 1 / self.per_second
        self._refill_times.put(key, now + refill_seconds, refill_seconds)
        return True


class KeyedSemaphore:
    """Grants permits to at most `max_concurrent` keys, in FIFO order. A permit expires after `timeout` seconds."""

    def __init__(self, max_concurrent: int, timeout: float) -> None:
        self._max_concurrent = max_concurrent
        self._timeout = timeout
        self._waiters: deque[tuple[Hashable, asyncio.Future[None]]] = deque()
        self._expiry_timers: dict[Hashable, asyncio.TimerHandle] = {}

    @property
    def acquired_count(self) -> int:
        """The number of keys that hold a permit."""
        return len(self._expiry_timers)

    def acquire(self, key: Hashable) -> asyncio.Future[None]:
        """Return a future that is done when `key` has a permit. Cancel the future to leave the queue."""
        acquired = asyncio.get_running_loop().create_future()
        self._waiters.append((key, acquired))
        self._grant_permits()
        return acquired

    def release(self, key: Hashable) -> None:
        """Release the permit of `key`, if it has one."""
        if timer := self._expiry_timers.pop(key, None):
            timer.cancel()
            self._grant_permits()

    def _grant_permits(self) -> None:
        while self._waiters and len(self._expiry_timers) < self._max_concurrent:
            key, acquired = self._waiters.popleft()
            if not acquired.cancelled():
                acquired.set_result(None)
                if key not in self._expiry_timers:
                    self._expiry_timers[key] = acquired.get_loop().call_later(self._timeout, self.release, key)
