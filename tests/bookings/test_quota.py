"""check_quota, on known examples and compared with a sum over every tick."""

from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from capacity_agent.bookings.intervals import timeline
from capacity_agent.bookings.intervals.timeline import Timeline
from capacity_agent.bookings.intervals.usage_interval import UsageInterval
from capacity_agent.bookings.intervals.work_budget import TooComplexError, WorkBudget
from capacity_agent.bookings.model import BookingRefusalReason
from capacity_agent.bookings.quota.quota import Quota, check_quota
from capacity_agent.core.resources.amounts import ResourcePair
from tests.bookings.ledger_fixture import DAY, HOUR, MIDNIGHT, MINUTE, build_quota

TOTAL_CAPACITY = ResourcePair(100, 100)
INSTANT = BookingRefusalReason.QUOTA_INSTANT
AVERAGE = BookingRefusalReason.QUOTA_AVERAGE


def build_interval(percent, duration=None, *, after=0, period=None):
    """Return an interval of `percent` of the CPU that starts `after` milliseconds after MIDNIGHT."""
    start = MIDNIGHT + after
    return UsageInterval(
        amount=ResourcePair(percent, 1),
        start=start,
        end=start + duration if duration else None,
        period=period,
        valid_from=MIDNIGHT,
    )


def get_refusal_reason(*intervals):
    """Return the refusal reason of the last interval, or None, under a quota of 75% instant and 25% average."""
    violation = check_quota(
        build_quota(75, 25),
        total_capacity=TOTAL_CAPACITY,
        timeline=Timeline(intervals[:-1], WorkBudget()),
        candidate=intervals[-1],
        now=MIDNIGHT,
        budget=WorkBudget(),
    )
    return violation[0] if violation else None


@pytest.mark.parametrize(
    ("intervals", "expected"),
    [
        ([build_interval(25, HOUR)], None),
        ([build_interval(74, MINUTE)], None),
        ([build_interval(25, MINUTE)] * 3, None),
        ([build_interval(76, HOUR)], INSTANT),
        ([build_interval(25, MINUTE)] * 4, INSTANT),
        ([build_interval(26, DAY)], AVERAGE),
        ([build_interval(51, 12 * HOUR)], AVERAGE),
    ],
)
def test_yarn_capacity_over_time_examples(intervals, expected):
    assert get_refusal_reason(*intervals) == expected


@pytest.mark.parametrize(("percent", "duration"), [(75, 8 * HOUR), (50, 12 * HOUR)])
def test_average_quota_boundary_is_inclusive(percent, duration):
    assert get_refusal_reason(build_interval(percent, duration)) is None
    assert get_refusal_reason(build_interval(percent, duration + 1)) is AVERAGE


def test_unbounded_booking_counts_in_every_window():
    assert get_refusal_reason(build_interval(25)) is None
    assert get_refusal_reason(build_interval(26)) is AVERAGE
    assert get_refusal_reason(build_interval(25), build_interval(1, 1, after=3000 * DAY)) is AVERAGE
    assert get_refusal_reason(build_interval(24), build_interval(1)) is None


def test_repeating_booking_counts_across_period_boundary():
    nightly = build_interval(50, 4 * HOUR, after=22 * HOUR, period=DAY)
    assert get_refusal_reason(nightly) is None
    assert get_refusal_reason(nightly, build_interval(26, MINUTE, after=3000 * DAY + HOUR)) is INSTANT
    assert get_refusal_reason(nightly, build_interval(26, MINUTE, after=3000 * DAY + 2 * HOUR)) is None
    assert get_refusal_reason(nightly, build_interval(50, 8 * HOUR, after=2 * HOUR, period=DAY)) is None
    assert get_refusal_reason(nightly, build_interval(50, 8 * HOUR + 1, after=2 * HOUR, period=DAY)) is AVERAGE


def test_past_excess_blocks_only_overlapping_windows():
    excess = UsageInterval(ResourcePair(60, 1), MIDNIGHT - DAY, MIDNIGHT - 12 * HOUR)
    assert get_refusal_reason(excess, build_interval(1, HOUR)) is AVERAGE
    assert get_refusal_reason(excess, build_interval(1, HOUR, after=12 * HOUR)) is None
    assert get_refusal_reason(excess, build_interval(1, HOUR, after=-12 * HOUR, period=DAY)) is None


def test_gap_between_distant_bookings_is_skipped():
    assert (
        get_refusal_reason(
            build_interval(10, 1000, period=MINUTE), build_interval(70, MINUTE, after=3000 * DAY), build_interval(1)
        )
        is INSTANT
    )


def test_window_before_distant_booking_is_checked():
    weekly = build_interval(50, 8 * HOUR, period=7 * DAY)
    distant = build_interval(50, 4 * HOUR, after=700 * DAY + 10 * HOUR)
    assert get_refusal_reason(weekly, distant) is None
    assert get_refusal_reason(weekly, distant, build_interval(1)) is AVERAGE


def test_too_many_occurrences_raise_too_complex():
    frequent_intervals = [build_interval(1, 1 + index, period=MINUTE) for index in range(20)]
    with pytest.raises(TooComplexError):
        get_refusal_reason(*frequent_intervals, build_interval(1, HOUR, period=7 * DAY))


NOW = 30
HORIZON = 130  # Every interval has started by 70, and the periods' least common multiple is 24


@st.composite
def generate_interval(draw, is_candidate=False):
    amount = ResourcePair(draw(st.integers(1, 40)), draw(st.integers(1, 40)))
    start = draw(st.integers(0, 70))
    period = draw(st.sampled_from([None, None, 2, 3, 4, 8, 12]))
    duration = draw(st.integers(1, period) if period else st.none() | st.integers(1, 25))
    end = start + duration if duration else None
    if is_candidate:
        return UsageInterval(
            amount=amount,
            start=start,
            end=end if period or not end else max(end, NOW + 1),
            period=period,
            valid_from=NOW,
        )
    interval = UsageInterval(amount=amount, start=start, end=end, period=period, valid_from=draw(st.integers(0, NOW)))
    if draw(st.integers(0, 3)) == 0:
        return interval.truncate_at(draw(st.integers(0, NOW)))
    return interval


def is_active(interval, tick):
    if tick < max(interval.start, interval.valid_from) or (
        interval.valid_until is not None and tick >= interval.valid_until
    ):
        return False
    if interval.period:
        return (tick - interval.start) % interval.period < interval.end - interval.start
    return interval.end is None or tick < interval.end


def compute_brute_force_usage(others, new, *, amount, window):
    """Return the peak and the largest window area, per resource, that include `new` with `amount`."""
    ticks = range(HORIZON + window)
    active_ticks = [tick for tick in range(NOW, HORIZON) if is_active(new, tick)]
    starts = range(active_ticks[0] - window + 1, active_ticks[-1] + 1)
    peaks = []
    max_areas = []
    for resource in (0, 1):
        usage_by_tick = [
            sum(interval.amount[resource] for interval in others if is_active(interval, tick))
            + amount[resource] * is_active(new, tick)
            for tick in ticks
        ]
        peaks.append(max(usage_by_tick[tick] for tick in active_ticks))
        max_areas.append(max(sum(usage_by_tick[start : start + window]) for start in starts))
    return peaks, max_areas


@settings(max_examples=400)
@given(
    st.lists(generate_interval(), max_size=6),
    generate_interval(is_candidate=True),
    st.integers(1, 25),
    st.integers(-1, 0),
    st.integers(-1, 0),
)
def test_quota_boundary_matches_brute_force(others, new, window, instant_slack, average_slack):
    peaks, max_areas = compute_brute_force_usage(others=others, new=new, amount=new.amount, window=window)
    limits = Quota(
        Fraction(max(peaks) + instant_slack, 100), Fraction(max(max_areas) + average_slack, 100 * window), window
    )
    violation = check_quota(
        limits,
        total_capacity=TOTAL_CAPACITY,
        timeline=Timeline(others, WorkBudget()),
        candidate=new,
        now=NOW,
        budget=WorkBudget(),
    )
    if not instant_slack and not average_slack:
        assert violation is None
        return
    reason, free_amounts = violation
    assert reason == (INSTANT if instant_slack else AVERAGE)
    if reason is INSTANT:
        expected_free = [max(peaks) - 1 - peak + requested for peak, requested in zip(peaks, new.amount, strict=True)]
        assert list(free_amounts) == expected_free
    else:
        areas_with_free = compute_brute_force_usage(others=others, new=new, amount=free_amounts, window=window)[1]
        assert all(area < max(max_areas) for area, free in zip(areas_with_free, free_amounts, strict=True) if free)


@settings(max_examples=200)
@given(st.lists(generate_interval(), max_size=6), generate_interval(is_candidate=True), st.integers(0, 4))
def test_peak_is_independent_of_short_period_threshold(others, new, period_index):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            timeline, "_choose_max_short_period", lambda periods: max(sorted(periods)[: period_index + 1], default=0)
        )
        assert (
            list(Timeline(others, WorkBudget()).compute_peak(new, NOW, WorkBudget()))
            == compute_brute_force_usage(others=others, new=new, amount=(0, 0), window=1)[0]
        )


@settings(max_examples=200)
@given(generate_interval(is_candidate=True), generate_interval(is_candidate=True))
def test_additions_cover_all_new_usage(old, new):
    for tick in range(NOW, HORIZON):
        for resource in (0, 1):
            if is_active(new, tick) and not (is_active(old, tick) and new.amount[resource] <= old.amount[resource]):
                assert any(
                    is_active(part, tick) and part.amount[resource] == new.amount[resource]
                    for part in new.get_additions(old)
                )
