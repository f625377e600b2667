"""A change is acknowledged only after its commit to the database."""

import asyncio
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from capacity_agent.bookings.ledger import BOOKINGS_TABLE
from capacity_agent.core.errors import UnavailableError
from capacity_agent.registry.state.cluster_cache import REGISTRATIONS_TABLE
from capacity_agent.registry.storage.database import Database
from capacity_agent.registry.storage.store import Committer, LeadershipLostError
from tests.bookings.client import run_registry_with_workers
from tests.bookings.ledger_fixture import LedgerFixture
from tests.support.processes import wait_until

HOUR = {"seconds": 3600}


def test_bookings_and_history_survive_sigkill(host, database):
    with run_registry_with_workers(
        host, "--database", database, "--quota", "batch=75,25", "--default-memory", "1Gi+"
    ) as scheduler:
        scheduler.book("spent", "6", tenant="batch", duration=HOUR)
        scheduler.book("updated", "100m")
        later = {"seconds": int(time.time()) + 7200}
        expected_bookings = [
            scheduler.book("updated", "200m-1", "512Mi-1Gi"),
            scheduler.book("defaulted", "300m+", ""),
            scheduler.book("repeating", "1", start_time=later, duration=HOUR, period={"seconds": 86_400}),
        ]
        scheduler.release("spent")
        scheduler.registry.restart().wait_until_ready()
        scheduler.reconnect()
        assert scheduler.list_bookings() == {booking.id: booking for booking in expected_bookings}
        assert scheduler.book("defaulted", "300m+", "") == expected_bookings[1]
        scheduler.wait_for_workers(1)
        assert (
            scheduler.get_refusal_reason("the-whole-average", "6", tenant="batch", duration={"seconds": 8 * 3600})
            == "QUOTA_AVERAGE"
        )
        assert scheduler.get_refusal_reason("more-than-is-left", "6501m") == "NO_ROOM"
        last = scheduler.book("what-is-left", "6500m")
        scheduler.registry.restart().wait_until_ready()  # No later call may trigger the commit.
        scheduler.reconnect()
        assert scheduler.list_bookings()[last.id] == last


def add_failing_constraint(url):
    """Make the database at `url` reject the booking ID "bad"."""
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            trigger_body = "WHEN NEW.key = 'bad' BEGIN SELECT RAISE(ABORT, 'no'); END"
            connection.execute(f"CREATE TRIGGER refuse BEFORE INSERT ON bookings {trigger_body}")
    else:
        with psycopg.connect(url) as connection:
            connection.execute("ALTER TABLE bookings ADD CHECK (key <> 'bad')")


def test_failed_commit_rolls_back_pending_changes(database):
    async def run_scenario():
        fixture = LedgerFixture().add_workers("node", "a")
        store = Database(database, 60)
        failures = []
        committer = Committer(store, fixture.journal, failures.append)
        await committer.call(store.acquire)
        add_failing_constraint(database)
        old = fixture.book("kept", 1000)
        await committer.flush()

        async def create_booking(*booking_ids):
            for booking_id in booking_ids:
                fixture.book(booking_id, 2000)
            await committer.flush()

        for first_batch in (["bad"], ["kept", "bad"]):
            outcomes = await asyncio.gather(
                create_booking(*first_batch), create_booking("bad"), create_booking("later"), return_exceptions=True
            )
            assert [type(outcome) for outcome in outcomes] == [UnavailableError] * 3
            assert fixture.ledger.bookings == {"kept": old}
        await create_booking("next")
        stored = await committer.call(lambda: store.load(BOOKINGS_TABLE))
        committer.close()
        assert sorted(stored) == ["kept", "next"]
        assert '"amount":[1000,' in stored["kept"]
        assert len(failures) == 2

    asyncio.run(run_scenario())


def test_deposed_leader_cannot_write_or_release_lock(postgres):
    url = postgres.create_database()
    store = Database(url, 60)
    changes = LedgerFixture().add_workers("node", "a").journal.take_pending()
    with ThreadPoolExecutor(1) as old_leader, ThreadPoolExecutor(1) as new_leader:
        assert old_leader.submit(store.acquire).result()
        other_backends = "datname = current_database() AND pid <> pg_backend_pid()"
        postgres.execute(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {other_backends}", url)
        wait_until(lambda: new_leader.submit(store.acquire).result())
        for _ in range(2):
            with pytest.raises(LeadershipLostError):
                old_leader.submit(store.write, changes).result()
        old_leader.submit(store.release).result()
        assert new_leader.submit(store.load, REGISTRATIONS_TABLE).result() == {}
        new_leader.submit(store.release).result()
