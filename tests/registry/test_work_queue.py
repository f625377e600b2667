"""The controllers' work queue, on an event loop with a virtual clock."""

import asyncio
import selectors
import time
from itertools import pairwise

import pytest

from capacity_agent.kube.client.errors import build_api_error
from capacity_agent.registry.controllers.work_queue import (
    FAILURE_BURST,
    FAILURES_PER_SECOND,
    MAX_BACKOFF_SECONDS,
    WorkQueue,
)
from capacity_agent.registry.storage.store import LeadershipLostError
from capacity_agent.telemetry.log import Log

SERVER_ERROR = 500


class VirtualTimeSelector(selectors.DefaultSelector):
    """Advances the clock by the timeout instead of blocking."""

    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "the event loop would block forever"
        self.now += timeout
        return []


class RecordingLog(Log):
    def __init__(self):
        super().__init__("registry")
        self.records = []

    def write(self, record):
        self.records.append(record)


class QueueFixture:
    """A queue that records each call of `reconcile`, and then awaits `handler(key)`."""

    def __init__(self, loop):
        self.loop = loop
        self.log = RecordingLog()
        self.calls = []
        self.handler = return_success
        self.queue = WorkQueue(name="the test controller", reconcile=self.reconcile, worker_count=2, log=self.log)
        self.task = loop.create_task(self.queue.run())

    async def reconcile(self, key):
        self.calls.append((key, self.loop.time()))
        return await self.handler(key)

    def add_keys(self, *keys):
        for key in keys:
            self.queue.add(key)

    def advance_clock(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))

    def get_call_times(self, key):
        return [call_time for called_key, call_time in self.calls if called_key == key]

    def cancel_workers(self):
        self.task.cancel()
        self.loop.run_until_complete(asyncio.wait([self.task]))


async def return_success(key):
    return None


async def succeed_after_one_second(key):
    await asyncio.sleep(1)


async def raise_failure(key):
    raise build_api_error(b"", SERVER_ERROR)


@pytest.fixture
def fixture(monkeypatch):
    selector = VirtualTimeSelector()
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: selector.now)
        loop = asyncio.SelectorEventLoop(selector)
        queue_fixture = QueueFixture(loop)
        yield queue_fixture
        queue_fixture.cancel_workers()
        loop.close()


def test_duplicate_keys_are_reconciled_once(fixture):
    fixture.add_keys("a", "b", "a", "a")
    fixture.advance_clock(60)
    assert fixture.calls == [("a", 0), ("b", 0)]


def test_key_added_during_reconcile_runs_again_afterwards(fixture):
    fixture.handler = succeed_after_one_second
    fixture.add_keys("a")
    fixture.advance_clock(0.5)
    fixture.add_keys("a", "a")
    fixture.advance_clock(60)
    assert fixture.get_call_times("a") == [0, 1]


def test_concurrency_is_limited_to_worker_count(fixture):
    fixture.handler = succeed_after_one_second
    fixture.add_keys("a", "b", "c")
    fixture.advance_clock(60)
    assert fixture.calls == [("a", 0), ("b", 0), ("c", 1)]


def test_returned_delay_requeues_key(fixture):
    delays = [5, None]

    async def request_requeue(key):
        return delays.pop(0)

    fixture.handler = request_requeue
    fixture.add_keys("a")
    fixture.advance_clock(60)
    assert fixture.get_call_times("a") == [0, 5]


def test_failed_keys_release_their_workers(fixture):
    fixture.handler = raise_failure
    fixture.add_keys(*range(8), "last")
    fixture.advance_clock(0.01)
    assert fixture.get_call_times("last") == [0]


def test_backoff_grows_to_maximum(fixture):
    fixture.handler = raise_failure
    fixture.add_keys("a")
    fixture.advance_clock(300)
    delays = [later - earlier for earlier, later in pairwise(fixture.get_call_times("a"))]
    assert delays[0] < 0.2
    assert min(delays[10:]) >= MAX_BACKOFF_SECONDS / 2
    assert max(delays) <= MAX_BACKOFF_SECONDS


def test_success_resets_backoff(fixture):
    fixture.handler = raise_failure
    fixture.add_keys("a")
    fixture.advance_clock(300)
    fixture.handler = return_success
    fixture.advance_clock(MAX_BACKOFF_SECONDS)
    fixture.calls.clear()
    fixture.handler = raise_failure
    fixture.add_keys("a")
    fixture.advance_clock(0.2)
    assert len(fixture.calls) >= 2


def test_retry_after_is_honoured_when_key_is_added_again(fixture):
    async def throttle_request(key):
        raise build_api_error(b"", 429, "30")

    fixture.handler = throttle_request
    fixture.add_keys("a")
    fixture.advance_clock(1)
    fixture.add_keys("a")
    fixture.advance_clock(40)
    assert fixture.get_call_times("a") == [0, 30]


def test_failure_rate_limits_retries_but_not_first_attempts(fixture):
    fixture.handler = raise_failure
    fixture.add_keys(*range(1000))
    fixture.advance_clock(60)
    retry_count = len(fixture.calls) - 1000
    assert 30 * FAILURES_PER_SECOND < retry_count <= FAILURE_BURST + 60 * FAILURES_PER_SECOND
    fixture.add_keys("new")
    fixture.advance_clock(0.01)
    assert fixture.get_call_times("new") == [60]


def test_successful_retries_are_not_rate_limited(fixture):
    fixture.handler = raise_failure
    fixture.add_keys(*range(1000))
    fixture.advance_clock(60)
    fixture.calls.clear()
    fixture.handler = return_success
    fixture.advance_clock(MAX_BACKOFF_SECONDS)
    assert sorted(key for key, _ in fixture.calls) == list(range(1000))


def test_unexpected_exception_is_logged_and_retried(fixture):
    async def raise_once(key):
        fixture.handler = return_success
        raise ZeroDivisionError

    fixture.handler = raise_once
    fixture.add_keys("a")
    fixture.advance_clock(60)
    assert len(fixture.calls) == 2
    assert [record["event"] for record in fixture.log.records] == ["registry.fault"]


def test_lost_leadership_cancels_all_workers(fixture):
    async def lose_leadership(key):
        if key == "fails":
            raise LeadershipLostError("the lock is lost")
        await asyncio.sleep(3600)

    fixture.handler = lose_leadership
    fixture.add_keys("blocks", "fails")
    fixture.advance_clock(1)
    assert isinstance(fixture.task.exception(), LeadershipLostError)
    assert asyncio.all_tasks(fixture.loop) == set()


def test_cancelled_key_is_reconciled_by_next_run(fixture):
    fixture.handler = succeed_after_one_second
    fixture.add_keys("a")
    fixture.advance_clock(0.5)
    fixture.cancel_workers()
    assert asyncio.all_tasks(fixture.loop) == set()
    fixture.task = fixture.loop.create_task(fixture.queue.run())
    fixture.advance_clock(60)
    assert fixture.get_call_times("a") == [0, 0.5]
