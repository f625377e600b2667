"""Bounds on SQL statements and function calls per booking, which do not depend on the machine's speed."""

import asyncio
import sys
from functools import partial
from random import Random

import pytest

from capacity_agent.bookings.model import BookingRefusalReason
from capacity_agent.registry.storage.database import Database
from capacity_agent.registry.storage.store import Committer
from tests.bookings.ledger_fixture import DAY, GI, HOUR, MIDNIGHT, MINUTE, LedgerFixture, build_quota


def test_sql_statements_per_booking_batch_retry_and_refusal(tmp_path):
    statements = []

    def trace_statements(store):
        store._connection.cursor.connection.set_trace_callback(lambda text: statements.append(text.split()[0]))

    async def run_scenario():
        fixture = LedgerFixture(quotas={"*": build_quota(75, 25)}).add_workers("node", "a")
        store = Database(f"sqlite:///{tmp_path}/db", 60)
        committer = Committer(store, fixture.journal, pytest.fail)
        await committer.call(store.acquire)
        await committer.call(lambda: trace_statements(store))
        await committer.flush()

        async def record_statements(*changes):
            async def apply_and_flush(change):
                change()
                await committer.flush()

            statements.clear()
            await asyncio.gather(*map(apply_and_flush, changes))
            return statements

        assert await record_statements(lambda: fixture.book("job", 1)) == ["INSERT"]
        fixture.advance_time(MINUTE)
        assert await record_statements(lambda: fixture.book("job", 1), lambda: fixture.get_refusal("job", 8000)) == []
        assert await record_statements(lambda: fixture.book("job", 2)) == ["BEGIN", "INSERT", "INSERT", "COMMIT"]
        concurrent_bookings = [partial(fixture.book, f"job-{index}", 1) for index in range(32)]
        assert await record_statements(*concurrent_bookings) == ["INSERT", "BEGIN", *["INSERT"] * 31, "COMMIT"]
        committer.close()

    asyncio.run(run_scenario())


def count_booking_calls(fixture, expected, *size, **options):
    """Return the mean function call count of a booking, after a first booking has built the indexes."""
    call_count = 0

    def count_call(frame, event, argument):
        nonlocal call_count
        call_count += event in ("call", "c_call")

    for iteration in range(21):
        sys.setprofile(count_call if iteration else None)
        try:
            refusal = fixture.get_refusal(f"counted-{len(fixture.ledger.bookings)}", *size, **options)
        finally:
            sys.setprofile(None)
        assert getattr(refusal, "reason", None) == expected
    return call_count / 20


def count_calls_by_cluster_size(node_count):
    """Return call counts on `node_count` nodes.

    Each node lacks CPU or memory, and all but the last 25 are booked for tomorrow.
    """
    fixture = LedgerFixture()
    tomorrow = {"start": MIDNIGHT + DAY, "duration": DAY}
    for index in range(node_count):
        size = (7000, GI) if index % 2 else (1000, 7 * GI)
        fixture.add_workers(f"node-{index}", f"w{index}")
        fixture.book(f"job-{index}", *size, worker=f"w{index}")
    call_counts = [
        count_booking_calls(fixture, None, 1),
        count_booking_calls(fixture, None, 1, worker="w0"),
        count_booking_calls(fixture, BookingRefusalReason.NO_ROOM, 2000, 2 * GI),
        count_booking_calls(fixture, BookingRefusalReason.NO_ROOM, 2000, 2 * GI, **tomorrow),
    ]
    for index in range(node_count - 25):
        fixture.book(f"tomorrow-{index}", 900, GI * 9 // 10, worker=f"w{index}", **tomorrow)
    return [*call_counts, count_booking_calls(fixture, None, 900, GI * 9 // 10, **tomorrow)]


def test_call_count_is_nearly_independent_of_worker_count():
    for small_count, large_count in zip(
        count_calls_by_cluster_size(100), count_calls_by_cluster_size(1000), strict=True
    ):
        assert large_count < 1.25 * small_count


def count_calls_by_history_size(entry_count):
    """Return call counts for a tenant whose nightly booking and `entry_count` short ones fill its average quota."""
    fixture = LedgerFixture(max_bookings_per_worker=10**6, quotas={"*": build_quota(75, 25)}).add_workers(
        "node", "a", cpu=10**7
    )
    random = Random(0)
    fixture.book("nightly", 10**5, duration=HOUR, period=DAY)
    for index in range(entry_count):
        fixture.advance_time(DAY // entry_count)
        fixture.book(f"job-{index}", 4 * 10**7 // entry_count, 1, duration=random.randint(HOUR // 2, 3 * HOUR // 2))
    free = fixture.get_refusal("large", 5 * 10**6, duration=12 * HOUR).free.cpu
    refusal_call_count = count_booking_calls(fixture, BookingRefusalReason.QUOTA_AVERAGE, 5 * 10**6, duration=12 * HOUR)
    return refusal_call_count, count_booking_calls(fixture, None, free // 21, duration=12 * HOUR)


def test_call_count_at_most_doubles_with_tenfold_history():
    for small_count, large_count in zip(
        count_calls_by_history_size(1000), count_calls_by_history_size(10_000), strict=True
    ):
        assert large_count < 2 * small_count


def test_tenant_near_quota_rarely_needs_exact_check():
    """Past and future usage each fill most of a window, so their sum far exceeds the quota."""
    fixture = LedgerFixture(quotas={"*": build_quota(75, 25)}).add_workers("node", "a")
    for day in range(2):
        fixture.advance_time(day * DAY)
        fixture.book(f"day-{day}", 1900, duration=DAY)
    assert count_booking_calls(fixture, None, 1) < 1.5 * count_booking_calls(fixture, None, 1, tenant="idle")
