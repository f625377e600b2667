"""Usage history stays bounded in size and counts in full against the quota."""

from random import Random

import pytest

from capacity_agent.bookings.model import BookingRefusalReason
from capacity_agent.bookings.quota import tenant_usage
from capacity_agent.bookings.quota.tenant_usage import HISTORY_TABLE
from capacity_agent.core.errors import LimitError
from tests.bookings.ledger_fixture import DAY, HOUR, MINUTE, LedgerFixture, build_quota


def sum_cpu_time(fixture):
    """Return the CPU time in the usage history, in millicore-milliseconds."""
    history = fixture.ledger.tenant_usage.history.values()
    return sum(
        entry.interval.amount.cpu * entry.interval.get_max_active_time(DAY) - entry.rounding_error.cpu
        for entry in history
    )


def test_short_bookings_merge_losslessly_and_expire():
    fixture = LedgerFixture(quotas={"*": build_quota(100, 25)}).add_workers("node", "a")
    random = Random(0)
    expected_cpu_time = 0
    for index in range(5000):
        cpu = random.randint(1, 900)
        duration = random.randint(1, 400)
        fixture.book(f"job-{index}", cpu, duration=duration)
        expected_cpu_time += cpu * duration
        fixture.advance_time(50)
    fixture.advance_time(MINUTE)
    fixture.commit()
    assert sum_cpu_time(fixture) == expected_cpu_time
    assert len(fixture.rows[HISTORY_TABLE]) < 1000

    fixture.restart()
    free = fixture.get_refusal("long", 8000, duration=12 * HOUR).free.cpu
    assert 0 <= (2000 * DAY - expected_cpu_time) // (12 * HOUR) - free <= 1
    fixture.advance_time(DAY)
    fixture.commit()
    assert not fixture.rows[HISTORY_TABLE]


@pytest.mark.parametrize("times", [{"duration": 6 * HOUR}, {"duration": 1000, "period": MINUTE}], ids=str)
def test_long_and_repeating_bookings_merge_losslessly(times, monkeypatch):
    monkeypatch.setattr(tenant_usage, "MAX_BUCKETS_PER_WINDOW", 24)
    fixture = LedgerFixture(quotas={"*": build_quota(100, 100)}).add_workers("node", "a")
    for index in range(400):
        fixture.ledger.release_booking(f"job-{index - 50}")
        fixture.book(f"job-{index}", 10, **times)
        fixture.advance_time(3 * MINUTE)
    assert len(fixture.ledger.tenant_usage.history) <= 3 * 24
    active_time = 50 * (1000 * 3 if "period" in times else 3 * MINUTE)
    merged_entries = [entry for entry in fixture.ledger.tenant_usage.history.values() if not entry.interval.period]
    exact_entries = [entry for entry in fixture.ledger.tenant_usage.history.values() if entry.interval.period]
    merged_cpu_time = sum(
        entry.interval.amount.cpu * (entry.interval.end - entry.interval.effective_start) - entry.rounding_error.cpu
        for entry in merged_entries
    )
    assert merged_cpu_time == 10 * active_time * (350 - len(exact_entries))


def test_failed_commit_rolls_back_merge(monkeypatch):
    monkeypatch.setattr(tenant_usage, "MAX_BUCKETS_PER_WINDOW", 16)
    fixture = LedgerFixture(quotas={"*": build_quota(100, 100)}).add_workers("node", "a")
    fixture.commit()
    for index in range(200):
        fixture.book(f"job-{index}", 7, duration=333)
        fixture.advance_time(MINUTE)
        if index % 7 == 0:
            fixture.journal.roll_back_batch(fixture.journal.take_pending())
            fixture.book(f"job-{index}", 7, duration=333)
            fixture.advance_time(MINUTE)
        fixture.commit()
    assert sum_cpu_time(fixture) == 200 * 7 * 333
    assert fixture.rows[HISTORY_TABLE].keys() == fixture.ledger.tenant_usage.history.keys()


def test_history_size_and_tenant_count_are_bounded(monkeypatch):
    monkeypatch.setattr(tenant_usage, "TARGET_TOTAL_BUCKETS", 300)
    monkeypatch.setattr(tenant_usage, "MAX_TENANTS", 20)
    fixture = LedgerFixture(quotas={"*": build_quota(50, 50)}).add_workers("node", "a")
    for index in range(2000):
        fixture.book(f"job-{index}", 1, tenant=f"tenant-{index % 20}", duration=1000)
        fixture.advance_time(DAY // 2000)
    assert len(fixture.ledger.tenant_usage.history) <= 20 * 3 * tenant_usage.MIN_BUCKETS_PER_WINDOW + 20
    with pytest.raises(LimitError, match="20 tenants"):
        fixture.book("job", 1, tenant="one-more")
    assert fixture.get_refusal("job", 4001, tenant="tenant-0").reason is BookingRefusalReason.QUOTA_INSTANT
