"""An update never frees the capacity of running work, and is never blocked by its own previous version."""

import pytest

from capacity_agent.bookings.model import BookingRefusalReason
from capacity_agent.registry.state import registration_operations
from tests.bookings.ledger_fixture import (
    DAY,
    GI,
    HOUR,
    MIDNIGHT,
    MINUTE,
    ClusterLedgerFixture,
    LedgerFixture,
    build_quota,
)


@pytest.mark.parametrize("worker", ["", "a"])
def test_disconnected_worker_allows_extension_but_not_growth(worker):
    fixture = LedgerFixture().add_workers("home", "a")
    fixture.book("job", 4000, duration=HOUR)
    stream = fixture.add_workers("other", "b").disconnect("a")
    extended = fixture.book("job", 4000, duration=2 * HOUR, worker=worker)
    assert extended.worker == "home/a"
    assert extended.interval.end == MIDNIGHT + 2 * HOUR
    assert (
        fixture.get_refusal("job", 4001, duration=2 * HOUR, worker=worker).reason
        is BookingRefusalReason.WORKER_NOT_BOOKABLE
    )
    fixture.reconnect(stream)
    assert fixture.get_refusal("next", 4001, worker="a").free.cpu == 4000


def test_deregistered_worker_refuses_extension():
    fixture = ClusterLedgerFixture().add_workers("home", "a")
    old_booking = fixture.book("job", 4000, duration=HOUR)
    stream = fixture.add_workers("other", "b").disconnect("a")
    registration_operations.deregister_worker(
        cluster_cache=fixture.cluster_cache, identity=stream.identity, instance=stream.instance, owner=""
    )
    assert fixture.get_refusal("job", 4000, duration=2 * HOUR).reason is BookingRefusalReason.WORKER_NOT_BOOKABLE
    assert fixture.ledger.bookings == {"job": old_booking}


def test_extension_without_capacity_moves_only_future_booking():
    fixture = LedgerFixture().add_workers("home", "a")
    in_one_hour = {"start": MIDNIGHT + HOUR}
    fixture.book("running", 8000, duration=HOUR)
    fixture.book("later", 8000, duration=HOUR, **in_one_hour)
    fixture.book("last", 8000, start=MIDNIGHT + 2 * HOUR)
    fixture.add_workers("other", "b")
    assert fixture.get_refusal("running", 8000, duration=2 * HOUR).reason is BookingRefusalReason.NO_ROOM
    assert fixture.book("later", 8000, duration=2 * HOUR, **in_one_hour).worker == "other/b"


def build_overcommitted_ledger(**times):
    """Return a ledger with 7000m booked on a worker that now has 4000m, and free capacity on another node."""
    fixture = LedgerFixture().add_workers("node", "a")
    fixture.book("job", 7000, **times)
    fixture.add_workers("node", "b").add_workers("other", "c").advance_time(MINUTE)
    return fixture


@pytest.mark.parametrize(
    "times",
    [{}, {"duration": HOUR}, {"start": MIDNIGHT, "duration": HOUR}, {"duration": HOUR, "period": DAY}],
    ids=["endless", "for an hour", "dated", "daily"],
)
def test_overcommitted_booking_can_shrink_in_place(times):
    fixture = build_overcommitted_ledger(**times)
    smaller = fixture.book("job", 6000, **times)
    assert smaller.worker == "node/a"
    assert smaller.interval.amount.cpu == 6000
    assert fixture.is_overcommitted("node/a") is True
    assert smaller.interval.end == (MIDNIGHT + HOUR if times else None), "shrinking must not extend the booking"
    assert fixture.get_refusal("job", 6001, worker="a", **times).reason is BookingRefusalReason.NO_ROOM


def test_overcommitted_booking_can_shorten_but_not_extend():
    fixture = build_overcommitted_ledger(duration=HOUR)
    assert fixture.get_refusal("job", 7000, duration=2 * HOUR).reason is BookingRefusalReason.NO_ROOM
    assert fixture.book("job", 7000, duration=30 * MINUTE).worker == "node/a"
    assert fixture.book("job", 6000, GI, duration=20 * MINUTE).worker == "node/a"
    assert (
        fixture.get_refusal("job", 5000, 5 * GI, duration=10 * MINUTE, worker="a").reason
        is BookingRefusalReason.NO_ROOM
    )


def test_extension_needs_capacity_only_for_added_time():
    fixture = LedgerFixture().add_workers("node", "a")
    fixture.book("short", 4000, duration=MINUTE)
    fixture.book("job", 4000, duration=HOUR)
    fixture.add_workers("node", "b")
    assert fixture.book("job", 4000, duration=2 * HOUR).worker == "node/a"


def test_tenant_over_quota_can_shrink_but_not_transfer():
    fixture = LedgerFixture(quotas={"*": build_quota(50, 50)}).add_workers("node", "a").add_workers("other", "b")
    fixture.book("job", 8000, worker="a")
    fixture.remove_worker("b")
    assert fixture.book("job", 7000, GI).interval.amount == (7000, GI)
    assert fixture.get_refusal("job", 6000, tenant="next").reason is BookingRefusalReason.QUOTA_INSTANT


def test_update_is_allowed_above_max_bookings():
    fixture = LedgerFixture().add_workers("node", "a")
    for name in "xyz":
        fixture.book(name, 1000)
    fixture.commit()
    fixture.rules = LedgerFixture(max_bookings_per_worker=1).rules
    fixture.restart()
    assert [fixture.book("x", cpu).interval.amount.cpu for cpu in (500, 2000)] == [500, 2000]
