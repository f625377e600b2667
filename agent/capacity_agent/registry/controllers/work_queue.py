"""The keyed, rate-limited work queue that every controller uses."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress

from capacity_agent.core.backoff import compute_backoff_delay
from capacity_agent.core.errors import CapacityError
from capacity_agent.kube.client.errors import ApiError
from capacity_agent.registry.rate_limit import RateLimiter
from capacity_agent.registry.storage.store import LeadershipLostError
from capacity_agent.registry.task_supervisor import log_unhandled_exception
from capacity_agent.runtime.task_group import open_task_group
from capacity_agent.telemetry.log import Log

MAX_BACKOFF_SECONDS = 10.0
FAILURES_PER_SECOND = 10
FAILURE_BURST = 100


class WorkQueue[K: Hashable]:
    """Calls `reconcile(key)` for each added key, on `worker_count` workers, and never twice at once for one key.

    `reconcile` reads the current state of its key. It returns None when it is done, or the seconds after which it must
    run again. If it raises, the worker takes the next key, and the failed key is retried after an exponential backoff
    of at most MAX_BACKOFF_SECONDS, or after the response's Retry-After if that is longer. `reconcile` logs its own
    CapacityErrors; the queue logs other exceptions as faults. It sends requests with `max_retries=0`, so that no worker
    sleeps for a Retry-After.

    Retries pause while the queue's failures exceed FAILURES_PER_SECOND after a burst of FAILURE_BURST. First attempts
    are not limited, and run before retries.
    """

    def __init__(self, *, name: str, reconcile: Callable[[K], Awaitable[float | None]], worker_count: int, log: Log):
        self._name = name
        self._reconcile = reconcile
        self._worker_count = worker_count
        self._log = log
        self._pending_keys: set[K] = set()  # Ready or delayed, or added while being processed.
        self._processing_keys: set[K] = set()
        self._ready_keys: deque[K] = deque()
        self._ready_retry_keys: deque[K] = deque()
        self._failure_counts: dict[K, int] = {}
        self._failure_limit = RateLimiter(per_second=FAILURES_PER_SECOND, burst=FAILURE_BURST)
        self._key_ready = asyncio.Event()

    def add(self, key: K) -> None:
        """Schedule one more call of `reconcile(key)`, unless one is pending. A pending delay is not shortened."""
        if key in self._pending_keys:
            return
        self._pending_keys.add(key)
        if key not in self._processing_keys:
            self._mark_ready(key)

    async def run(self) -> None:
        """Process keys until cancelled. A DeposedError from `reconcile` cancels all workers, and is raised."""
        async with open_task_group() as workers:
            for _ in range(self._worker_count):
                workers.create_task(self._run_worker())

    async def _run_worker(self) -> None:
        while True:
            key = await self._wait_for_key()
            self._pending_keys.remove(key)
            self._processing_keys.add(key)
            requeue_delay: float | None = 0  # A cancelled key stays queued for the next call of run().
            try:
                requeue_delay = await self._process_key(key)
            finally:
                self._release_key(key, requeue_delay)
            await asyncio.sleep(0)  # `reconcile` may return without suspending, and must not block the event loop.

    async def _wait_for_key(self) -> K:
        while True:
            if self._ready_keys:
                return self._ready_keys.popleft()
            if self._ready_retry_keys and not self._failure_limit.is_exceeded(self._name):
                return self._ready_retry_keys.popleft()
            self._key_ready.clear()
            timeout = 1 / FAILURES_PER_SECOND if self._ready_retry_keys else None
            with suppress(TimeoutError):
                await asyncio.wait_for(self._key_ready.wait(), timeout)

    async def _process_key(self, key: K) -> float | None:
        """Reconcile `key`, and return the seconds until it must be reconciled again, or None."""
        try:
            requeue_delay = await self._reconcile(key)
        except LeadershipLostError:
            raise
        except Exception as error:
            return self._record_failure(key, error)
        self._failure_counts.pop(key, None)
        return requeue_delay

    def _record_failure(self, key: K, error: Exception) -> float:
        """Count a failure of `key`, and return the seconds until its retry."""
        if not isinstance(error, CapacityError):
            log_unhandled_exception(self._log, self._name, error)
        self._failure_limit.try_acquire(self._name)
        failure_count = self._failure_counts.get(key, 0) + 1
        self._failure_counts[key] = failure_count
        backoff = compute_backoff_delay(failure_count, max_delay=MAX_BACKOFF_SECONDS)
        retry_after = error.retry_after if isinstance(error, ApiError) else 0
        return max(backoff, retry_after)

    def _release_key(self, key: K, requeue_delay: float | None) -> None:
        self._processing_keys.remove(key)
        if requeue_delay is not None:
            self._pending_keys.add(key)
            asyncio.get_running_loop().call_later(requeue_delay, self._mark_ready, key)
        elif key in self._pending_keys:
            self._mark_ready(key)

    def _mark_ready(self, key: K) -> None:
        ready_keys = self._ready_retry_keys if key in self._failure_counts else self._ready_keys
        ready_keys.append(key)
        self._key_ready.set()
