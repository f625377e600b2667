"""A duration is measured in true time, and a start_time follows the wall clock after the skew debounce."""

import pytest

from capacity_agent.bookings.clock import SKEW_DEBOUNCE_MILLISECONDS
from capacity_agent.bookings.model import BookingRefusalReason
from tests.bookings.ledger_fixture import DAY, HOUR, MIDNIGHT, MINUTE, LedgerFixture, build_quota

parametrize_jump = pytest.mark.parametrize("jump", [DAY, -DAY])


def advance_and_get_expired(fixture, milliseconds):
    """Advance the time by `milliseconds`, and return the IDs of the bookings that expire in the last one."""
    fixture.advance_time(milliseconds - 1)
    booking_ids = set(fixture.ledger.bookings)
    fixture.advance_time(1)
    return booking_ids - set(fixture.ledger.bookings)


def commit_and_restart(fixture):
    fixture.commit()
    fixture.restart()


@parametrize_jump
@pytest.mark.parametrize("restarts", [False, True])
def test_transient_clock_skew_changes_nothing(jump, restarts):
    fixture = LedgerFixture().add_workers("node", "a")
    fixture.book("before", 1, duration=HOUR)
    fixture.book("dated", 1, start=MIDNIGHT, duration=HOUR)
    fixture.shift_wall_clock(jump)
    assert fixture.book("during", 1, duration=HOUR).interval.start == MIDNIGHT
    fixture.advance_time(2000)
    fixture.shift_wall_clock(-jump)
    if restarts:
        commit_and_restart(fixture)
    fixture.book("after", 1, start=fixture.now, duration=HOUR - 2000)
    assert advance_and_get_expired(fixture, HOUR - 2000) == {"before", "dated", "during", "after"}


@parametrize_jump
@pytest.mark.parametrize("restarts", [False, True])
def test_durations_and_history_survive_permanent_clock_jump(jump, restarts):
    fixture = LedgerFixture(quotas={"*": build_quota(100, 25)}).add_workers("node", "a")
    fixture.book("past", 8000, duration=5 * HOUR)
    fixture.advance_time(5 * HOUR)
    fixture.book("job", 8000, duration=HOUR)
    fixture.shift_wall_clock(jump)
    fixture.advance_time(SKEW_DEBOUNCE_MILLISECONDS)
    if restarts:
        commit_and_restart(fixture)
    assert fixture.book("job", 8000, duration=HOUR).interval.end == MIDNIGHT + 6 * HOUR + jump
    assert advance_and_get_expired(fixture, HOUR - SKEW_DEBOUNCE_MILLISECONDS) == {"job"}
    assert fixture.get_refusal("more", 1, duration=MINUTE).reason is BookingRefusalReason.QUOTA_AVERAGE


def test_start_time_follows_clock_after_failed_commit():
    fixture = LedgerFixture().add_workers("node", "a")
    fixture.book("job", 8000, start=MIDNIGHT + 3 * HOUR, duration=HOUR)
    fixture.commit()
    fixture.shift_wall_clock(2 * HOUR)
    fixture.advance_time(SKEW_DEBOUNCE_MILLISECONDS)
    fixture.journal.roll_back_batch(fixture.journal.take_pending())
    assert fixture.get_refusal("long", 1, duration=HOUR).reason is BookingRefusalReason.NO_ROOM
    assert advance_and_get_expired(fixture, 2 * HOUR - SKEW_DEBOUNCE_MILLISECONDS) == {"job"}


def test_future_timestamps_are_clamped_at_restart():
    fixture = LedgerFixture(quotas={"*": build_quota(100, 100)}).add_workers("node", "a")
    fixture.clock_skew = DAY
    commit_and_restart(fixture)
    fixture.book("past", 1, duration=1000)
    fixture.book("job", 7000, duration=HOUR)
    fixture.book("dated", 999, start=MIDNIGHT, duration=2 * DAY)
    fixture.advance_time(2000)
    fixture.clock_skew = 0
    commit_and_restart(fixture)
    assert fixture.get_refusal("more", 2, tenant="other", duration=MINUTE).reason is BookingRefusalReason.NO_ROOM
    fixture.advance_time(MINUTE)
    commit_and_restart(fixture)
    assert advance_and_get_expired(fixture, HOUR - MINUTE) == {"job"}
    fixture.advance_time(DAY)
    assert not fixture.ledger.tenant_usage.history
    assert advance_and_get_expired(fixture, MIDNIGHT + 2 * DAY - fixture.now) == {"dated"}
