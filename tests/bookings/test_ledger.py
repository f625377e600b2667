"""The ledger's rules, with one example each."""

import pytest

from capacity_agent.bookings.ledger import BOOKINGS_TABLE
from capacity_agent.bookings.model import BookingRefusalReason, BookingRequest, Size
from capacity_agent.bookings.placement import placement
from capacity_agent.bookings.quota.tenant_usage import HISTORY_TABLE
from capacity_agent.core.errors import InputError
from capacity_agent.core.resources.amounts import ResourcePair
from tests.bookings.ledger_fixture import (
    DAY,
    GI,
    HOUR,
    MI,
    MIDNIGHT,
    MINUTE,
    ClusterLedgerFixture,
    LedgerFixture,
    build_quota,
)


def build_single_worker_ledger(**rules):
    """Return a ledger with the single worker node/a, of 8 CPUs and 8Gi."""
    return LedgerFixture(**rules).add_workers("node", "a")


def is_overcommitted(fixture, name):
    return fixture.is_overcommitted(f"node/{name}")


@pytest.mark.parametrize(("cpu", "memory"), [(None, None), (None, MI), (500, None), (0, MI), (500, 0)])
def test_unsized_booking_and_update_are_refused(cpu, memory):
    fixture = build_single_worker_ledger()
    sized = fixture.book("sized", 500)
    for booking_id in ("new", "sized"):
        refusal = fixture.get_refusal(booking_id, cpu, memory)
        assert refusal.reason == BookingRefusalReason.UNSIZED
        assert refusal.requested == (cpu or 0, memory or 0)
        assert refusal.free is None
    assert fixture.ledger.bookings == {"sized": sized}


def test_default_fills_only_missing_size():
    fixture = build_single_worker_ledger(default_size=ResourcePair(Size(500, None), None))
    assert fixture.book("job", None).size == (Size(500, None), Size(MI, MI))
    assert fixture.book("job", 100).size.cpu == Size(100, 100)
    assert fixture.book("job", None, GI).interval.amount == (500, GI)
    assert fixture.get_refusal("job", None, None).reason is BookingRefusalReason.UNSIZED
    assert fixture.get_refusal("job", 0).reason is BookingRefusalReason.UNSIZED


def test_only_minimum_size_is_charged():
    fixture = build_single_worker_ledger()
    fixture.send_request(BookingRequest("job", ResourcePair(Size(2000, 64_000), Size(GI, None))))
    assert fixture.get_refusal("more", 8000).free == (6000, 7 * GI)


def test_worker_accepts_at_most_1000_bookings():
    fixture = build_single_worker_ledger()
    for index in range(1000):
        fixture.book(f"job-{index}", 1, 1)
    assert {fixture.get_refusal("more", 1, 1, worker=worker).reason for worker in ("", "a")} == {
        BookingRefusalReason.COUNT_LIMIT
    }
    assert fixture.book("job-0", 2, 2).interval.amount == (2, 2)
    fixture.ledger.release_booking("job-1")
    assert fixture.get_refusal("more", 1, 1) is None


def test_update_excludes_previous_version():
    fixture = build_single_worker_ledger()
    fixture.book("job", 6000)
    grown = fixture.book("job", 8000)
    fixture.commit()
    assert fixture.get_refusal("job", 8001).free.cpu == 8000
    assert fixture.ledger.bookings == {"job": grown}
    assert fixture.journal.pending == []


def test_update_moves_only_without_capacity():
    fixture = LedgerFixture().add_workers("small", "a", cpu=1000)
    fixture.book("job", 500)
    fixture.add_workers("large", "b")
    assert [fixture.book("job", cpu).worker for cpu in (1000, 1001, 500)] == ["small/a", "large/b", "large/b"]


def test_retry_is_idempotent():
    fixture = build_single_worker_ledger()
    first = fixture.book("job", 500, duration=HOUR)
    fixture.commit()
    fixture.advance_time(MINUTE)
    assert fixture.book("job", 500, duration=HOUR) == first
    assert fixture.journal.pending == []


def test_update_counts_once_against_quota():
    fixture = build_single_worker_ledger(quotas={"*": build_quota(75, 25)})
    for iteration in range(12):
        fixture.book("job", 4000, MI + iteration, start=MIDNIGHT, duration=12 * HOUR)
        fixture.advance_time(HOUR - 1)
    assert (
        fixture.get_refusal("job", 4000, start=MIDNIGHT, duration=12 * HOUR + 1).reason
        is BookingRefusalReason.QUOTA_AVERAGE
    )


def test_named_quota_overrides_wildcard_per_tenant():
    fixture = build_single_worker_ledger(quotas={"*": build_quota(25, 25), "large": build_quota(50, 50)})
    for tenant, cpu in (("x", 2000), ("y", 2000), ("large", 4000)):
        assert fixture.get_refusal(tenant, cpu + 1, tenant=tenant).reason is BookingRefusalReason.QUOTA_INSTANT
        assert fixture.get_refusal(tenant, cpu, tenant=tenant) is None


def test_history_counts_until_window_passes():
    fixture = build_single_worker_ledger(quotas={"batch": build_quota(75, 25)})
    fixture.book("job", 6000, tenant="batch", duration=8 * HOUR)
    fixture.book("no-quota", 1000, duration=8 * HOUR)
    fixture.advance_time(8 * HOUR)
    assert fixture.get_refusal("next", 1, tenant="batch", duration=1).reason is BookingRefusalReason.QUOTA_AVERAGE
    fixture.advance_time(DAY - 1)
    fixture.commit()
    assert len(fixture.rows[BOOKINGS_TABLE]) == 0
    assert len(fixture.rows[HISTORY_TABLE]) == 1
    fixture.advance_time(1)
    fixture.commit()
    assert (
        fixture.rows[HISTORY_TABLE]
        == fixture.ledger.tenant_usage.history
        == fixture.ledger.tenant_usage._usage_by_tenant
        == {}
    )


def test_released_bookings_do_not_accumulate_deadlines():
    fixture = build_single_worker_ledger()
    fixture.book("kept", 1, start=fixture.now + HOUR, duration=HOUR)
    for index in range(3000):
        fixture.book(f"job-{index}", 1, duration=DAY)
        fixture.ledger.release_booking(f"job-{index}")
    assert len(fixture.ledger._deadlines) < 1100
    fixture.advance_time(HOUR)
    assert fixture.ledger.placement.get_usage("node/a").active_amount.cpu == 1
    fixture.advance_time(HOUR)
    assert not fixture.ledger.bookings


def test_shrunk_share_keeps_bookings_and_node_capacity():
    fixture = build_single_worker_ledger()
    fixture.book("job", 7000)
    fixture.add_workers("node", "b")
    assert is_overcommitted(fixture, "a") is True
    assert is_overcommitted(fixture, "b") is False
    assert list(fixture.ledger.bookings) == ["job"]
    refusals = [fixture.get_refusal("more", 1001, worker=worker) for worker in ("a", "b", "")]
    expected = [
        (BookingRefusalReason.NO_ROOM, 0),
        (BookingRefusalReason.NODE_FULL, 1000),
        (BookingRefusalReason.NO_ROOM, 1000),
    ]
    assert [(refusal.reason, refusal.free.cpu) for refusal in refusals] == expected
    assert fixture.book("more", 1000).worker == "node/b"
    fixture.book("job", 4000)
    assert not is_overcommitted(fixture, "a")
    assert fixture.get_refusal("more", 4000) is None


def test_shared_cgroup_limit_is_not_overbooked():
    cgroup = {"limit": ResourcePair(2000, None), "cgroup_id": ResourcePair("shared", "")}
    fixture = LedgerFixture().add_workers("node", "a", **cgroup)
    fixture.book("job", 1800)
    fixture.add_workers("node", "b", **cgroup)
    assert [fixture.get_refusal("more", 201, worker=worker).free.cpu for worker in ("b", "")] == [200, 200]


def test_parent_cgroup_limit_is_not_overbooked():
    def build_unit_cgroup(name):
        return {
            "limit": ResourcePair(3000, None),
            "cgroup_id": ResourcePair(name, ""),
            "parent_cgroups": ResourcePair((("slice", 4000),), ()),
        }

    fixture = LedgerFixture().add_workers("node", "a", **build_unit_cgroup("a"))
    fixture.book("job", 3000)
    fixture.add_workers("node", "b", **build_unit_cgroup("b"))
    assert [fixture.get_refusal("more", 1001, worker=worker).free.cpu for worker in ("b", "")] == [1000, 1000]
    assert fixture.book("more", 1000).worker == "node/b"


@pytest.mark.parametrize("last_pod", ["b", "daemon"])
def test_node_deleted_before_last_pod_is_removed(last_pod):
    fixture = ClusterLedgerFixture().add_workers("stays", "a").add_workers("goes", "b")
    fixture.add_pod("goes", "daemon", worker=False)
    fixture.book("lost", 1000, worker="b")
    fixture.delete_node("goes")
    fixture.remove_worker("daemon" if last_pod == "b" else "b")
    fixture.remove_worker(last_pod)
    assert fixture.get_refusal("large", 8001, start=MIDNIGHT + HOUR).free.cpu == 8000
    assert fixture.get_refusal("large", 8001).free.cpu == 8000
    assert fixture.book("job", 8000).worker == "a"
    assert list(fixture.ledger.bookings) == ["job"]


def test_disjoint_bookings_share_capacity():
    fixture = build_single_worker_ledger()
    fixture.book("now", 8000, duration=HOUR)
    fixture.book("nightly", 8000, start=MIDNIGHT + HOUR, duration=HOUR, period=DAY)
    assert not is_overcommitted(fixture, "a")
    assert (
        fixture.get_refusal("next-week", 1, start=MIDNIGHT + 7 * DAY, duration=HOUR + 1).reason
        is BookingRefusalReason.NO_ROOM
    )
    assert fixture.get_refusal("next-week", 8000, start=MIDNIGHT + 7 * DAY, duration=HOUR) is None


def test_unbounded_booking_survives_disconnect_until_grace_period():
    fixture = build_single_worker_ledger()
    fixture.book("job", 500)
    fixture.advance_time(3000 * DAY)
    fixture.disconnect("a")
    fixture.advance_time(29_000)
    assert list(fixture.ledger.bookings) == ["job"]
    assert fixture.get_refusal("more", 1, worker="a").reason is BookingRefusalReason.WORKER_NOT_BOOKABLE
    assert "none is bookable" in str(fixture.get_refusal("more", 1))
    fixture.advance_time(1000)
    assert not fixture.ledger.bookings
    assert fixture.get_refusal("more", 1, worker="a").reason is BookingRefusalReason.WORKER_UNKNOWN


def test_refusal_free_amount_fits_one_worker():
    fixture = LedgerFixture().add_workers("node", "a", "b")
    fixture.book("cpu", 3900, worker="a")
    fixture.book("memory", 1, 3 * GI, worker="b")
    free = fixture.get_refusal("both", 2000, 2 * GI).free
    assert free == (3999, GI)
    assert fixture.get_refusal("both", *free) is None


@pytest.mark.parametrize("free_worker_index", range(10))
def test_bounded_search_reaches_every_worker_on_retry(free_worker_index, monkeypatch):
    monkeypatch.setattr(placement, "MAX_SEARCHED_WORKERS", 3)
    fixture = LedgerFixture()
    later = {"start": MIDNIGHT + 2 * HOUR, "duration": HOUR}
    for index in range(0, 10, 2):
        fixture.add_workers(f"node-{index}", f"w{index}", f"w{index + 1}")
    for index in range(10):
        fixture.book(f"job-{index}", 4000, duration=HOUR if index == free_worker_index else DAY, worker=f"w{index}")
    refusals = [fixture.get_refusal("late", 4000, **later) for _ in range(3)]
    assert {refusal.reason for refusal in refusals if refusal} <= {BookingRefusalReason.TOO_COMPLEX}
    assert fixture.ledger.bookings["late"].worker.endswith(f"/w{free_worker_index}")
    assert fixture.get_refusal("none", 4000, **later).reason is BookingRefusalReason.TOO_COMPLEX


def test_ambiguous_worker_name_requires_key():
    fixture = LedgerFixture().add_workers("x", "a").add_workers("y", "a")
    with pytest.raises(InputError, match="specify the worker's key"):
        fixture.book("job", 1, worker="a")
    assert fixture.book("job", 1, worker="y/a").worker == "y/a"


def test_backward_clock_jump_frees_nothing():
    fixture = build_single_worker_ledger()
    fixture.book("job", 8000)
    fixture.shift_wall_clock(-HOUR)
    fixture.advance_time(MINUTE)
    assert fixture.get_refusal("short", 1, duration=MINUTE).reason is BookingRefusalReason.NO_ROOM


@pytest.mark.parametrize(
    ("times", "expected_message"),
    [
        ({"duration": 0}, "duration must be"),
        ({"duration": -1}, "duration must be"),
        ({"duration": 4000 * DAY}, "duration must be"),
        ({"start": 0}, "within ten years"),
        ({"start": MIDNIGHT - HOUR, "duration": HOUR}, "is in the past"),
        ({"period": DAY}, "period must"),
        ({"period": 0, "duration": 1}, "period must"),
        ({"period": 1000, "duration": 1}, "period must"),
        ({"period": 5 * DAY, "duration": 1}, "period must"),
        ({"period": HOUR, "duration": HOUR + 1}, "period must"),
    ],
)
def test_invalid_times_keep_existing_booking(times, expected_message):
    fixture = build_single_worker_ledger()
    old_booking = fixture.book("job", 500)
    with pytest.raises(InputError, match=expected_message):
        fixture.book("job", 500, **times)
    assert fixture.ledger.bookings == {"job": old_booking}
