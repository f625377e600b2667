"""The registry's storage interface, and the group commit in front of it."""

import asyncio
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from capacity_agent.core.errors import UnavailableError
from capacity_agent.registry.storage.journal import Change, Journal

_Callback = Callable[[Any, Exception | None], None]


class LeadershipLostError(UnavailableError):
    """The lock is lost, and another registry may be active."""


class ReadOnlyError(LeadershipLostError):
    """The database rejects writes. A standby's locks are independent of the primary's."""


class Store:
    """A store that persists nothing, for `run --local`. Each leader term calls all methods on its own thread."""

    description = "memory"
    lease: float | None = None  # The lock expires after this many seconds with no call.

    def acquire(self) -> bool:
        """Try to acquire the lock that makes this registry active. Return whether it was acquired."""
        return True

    def load(self, table: str) -> Mapping[str, str]:
        """Return the JSON rows of `table`, by key."""
        return {}

    def write(self, changes: Sequence[Change]) -> None:
        """Commit `changes` atomically. Raise UnavailableError on failure."""

    def renew(self) -> None:
        """Renew the lease. Raise LeadershipLostError if the lock is lost."""

    def release(self) -> None:
        """Release the lock and close the connection."""


class Committer:
    """Commits all changes made during the previous commit as one transaction."""

    def __init__(self, store: Store, journal: Journal, on_failure: Callable[[Exception], None]) -> None:
        self._store = store
        self._journal = journal
        self._on_failure = on_failure
        # A plain queue feeds the thread, because an executor's futures and locks would make each commit slower.
        self._jobs: SimpleQueue[tuple[asyncio.AbstractEventLoop, Callable[[], object], _Callback] | None] = (
            SimpleQueue()
        )
        threading.Thread(target=self._run_jobs, name="database", daemon=True).start()
        self._current_waiters: list[asyncio.Future[None]] | None = None
        self._next_waiters: list[asyncio.Future[None]] = []
        self._commit_requested = False  # The next commit is to start as soon as it can.
        self._linger_timer: asyncio.TimerHandle | None = None
        self._lease_renewed_at = time.monotonic()

    async def call[T](self, method: Callable[[], T]) -> T:
        """Run `method` on the database thread, and return its result. A success also renews the lease."""
        start_time = time.monotonic()
        loop = asyncio.get_running_loop()
        future: asyncio.Future[T] = loop.create_future()
        self._jobs.put((loop, method, partial(_resolve_future, future)))
        result = await future
        self._lease_renewed_at = start_time
        return result

    def check_lease(self) -> None:
        """Raise LeadershipLostError if the lease has not been renewed in time."""
        if self._store.lease is not None and time.monotonic() - self._lease_renewed_at > self._store.lease:
            raise LeadershipLostError("the database has not confirmed this registry's lock in time")

    async def flush(self, linger: float = 0) -> None:
        """Wait until all changes so far are committed, including those that the caller has only read.

        The commit waits at most `linger` seconds for further changes.
        """
        self.check_lease()
        waiters = self._next_waiters if self._journal.pending else self._current_waiters
        if waiters is None:
            return
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        waiters.append(waiter)
        if waiters is self._next_waiters:
            if not linger:
                self._request_commit()
            elif self._linger_timer is None:
                self._linger_timer = loop.call_later(linger, self._request_commit)
        await waiter

    def _request_commit(self) -> None:
        if self._linger_timer:
            self._linger_timer.cancel()
        self._commit_requested = True
        self._linger_timer = None
        self._start_requested_commit()

    def _start_requested_commit(self) -> None:
        if self._commit_requested and self._next_waiters and self._current_waiters is None:
            changes = self._journal.take_pending()
            self._current_waiters = self._next_waiters
            self._next_waiters = []
            self._commit_requested = False
            write = partial(self._store.write, changes)
            self._jobs.put((asyncio.get_running_loop(), write, partial(self._finish_commit, changes)))

    def _finish_commit(self, changes: list[Change], result: None, error: Exception | None) -> None:
        waiters = self._current_waiters or []
        self._current_waiters = None
        if error:
            self._journal.roll_back_batch(changes)
            waiters = waiters + self._next_waiters
            self._next_waiters = []
            self._on_failure(error)
        for waiter in waiters:
            _resolve_future(waiter, None, UnavailableError(str(error)) if error else None)
        self._start_requested_commit()

    def close(self) -> None:
        """Release the store after the queued jobs have finished."""
        self._jobs.put(None)

    def _run_jobs(self) -> None:
        for loop, job, callback in iter(self._jobs.get, None):
            try:
                outcome: tuple[object, Exception | None] = job(), None
            except Exception as error:
                outcome = None, error
            with suppress(RuntimeError):  # The loop has closed, so no caller waits for the result.
                loop.call_soon_threadsafe(callback, *outcome)
        self._store.release()


def _resolve_future[T](future: asyncio.Future[T], result: T, error: Exception | None) -> None:
    if future.done():  # The caller has cancelled it.
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(result)
