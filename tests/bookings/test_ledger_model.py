"""The ledger, compared with a brute-force model that keeps all history and sums usage minute by minute.

The simulation adds and removes workers and nodes, disconnects sidecars, shifts the wall clock, and fails, loses or
restores the database. The model uses true time.
"""

from collections import Counter
from copy import deepcopy
from random import Random
from typing import NamedTuple

import pytest

from capacity_agent.bookings import ledger
from capacity_agent.bookings.clock import SKEW_DEBOUNCE_MILLISECONDS
from capacity_agent.bookings.intervals import deadline_queue, step_function
from capacity_agent.bookings.model import BookingRefusalReason
from capacity_agent.bookings.placement import available_workers
from capacity_agent.bookings.quota import quota as quotas
from capacity_agent.bookings.quota import tenant_usage
from capacity_agent.core.resources.amounts import ResourcePair
from tests.bookings.ledger_fixture import DAY, GI, MINUTE, ClusterLedgerFixture, LedgerFixture, build_quota

WINDOW = 8
MAX_BOOKINGS_PER_WORKER = 4
RESOURCES = (0, 1)
HORIZON_MINUTES = 44  # Every booking has begun within 14 minutes and ended within 22, or repeats within 12.
QUOTA_PERCENTAGES = {"x": (50, 20), "y": (30, 30)}
WORKER_NAMES = [f"{node}{index}" for node in "abc" for index in range(3)]
# Outside Kubernetes, the workers of the machine c are in a slice of 4 CPUs, and one has a limit of its own there.
IN_SLICE = {"limit": ResourcePair(4000, None), "cgroup_id": ResourcePair("slice", "")}
CGROUPS = {
    "c0": {
        "limit": ResourcePair(3000, None),
        "cgroup_id": ResourcePair("unit", ""),
        "parent_cgroups": ResourcePair((("slice", 4000),), ()),
    }
}
CGROUPS |= {"c1": IN_SLICE, "c2": IN_SLICE}


class ModelBooking(NamedTuple):
    """A booking in the model. Times are in minutes."""

    amount: tuple[int, int]
    tenant: str
    start: int
    duration: int | None
    period: int | None
    valid_from: int
    has_start_time: bool  # The request has a start_time.
    worker: str = ""

    def is_active(self, minute):
        """Return whether the booking is active in `minute`."""
        age = minute - self.start
        if age < 0 or minute < self.valid_from:
            return False
        return self.duration is None or (age % self.period if self.period else age) < self.duration

    @property
    def requested_times(self):
        return self.has_start_time and self.start, self.duration, self.period

    def is_within(self, other):
        """Return whether no amount exceeds that of `other`."""
        return all(self.amount[resource] <= other.amount[resource] for resource in RESOURCES)


def sum_usage(bookings, minute, resource):
    """Return the amount of `resource` that `bookings` use in `minute`."""
    return sum(model_booking.amount[resource] for model_booking in bookings if model_booking.is_active(minute))


class Model:
    """The expected bookings and usage history of a ledger."""

    def __init__(self, fixture):
        self.fixture = fixture
        self.bookings = {}
        self.usage_history = Counter()

    @property
    def now(self):
        return self.fixture.now // MINUTE

    def take_snapshot(self):
        """Return a snapshot for `restore_snapshot`."""
        return dict(self.bookings), self.usage_history.copy(), self.now

    def restore_snapshot(self, bookings, usage_history, snapshot_minute):
        """Restore a snapshot, and record its bookings' usage since `snapshot_minute`."""
        self.bookings = dict(bookings)
        self.usage_history = usage_history.copy()
        for minute in range(snapshot_minute, self.now):
            self.record_usage(minute)

    def record_usage(self, minute):
        """Add each tenant's usage in `minute` to the history."""
        for tenant in QUOTA_PERCENTAGES:
            for resource in RESOURCES:
                self.usage_history[tenant, minute, resource] = sum_usage(
                    [model_booking for model_booking in self.bookings.values() if model_booking.tenant == tenant],
                    minute,
                    resource,
                )

    def advance_minute(self, transient_skew=0, step=0):
        """Advance one minute.

        The wall clock is off by `transient_skew` for two seconds, and then shifts permanently by `step` minutes.
        """
        self.record_usage(self.now)
        self.fixture.shift_wall_clock(transient_skew)
        self.fixture.advance_time(2000)
        self.fixture.shift_wall_clock(-transient_skew)
        self.fixture.advance_time(MINUTE - 2000 - SKEW_DEBOUNCE_MILLISECONDS)
        self.fixture.shift_wall_clock(step * MINUTE)
        self.fixture.advance_time(SKEW_DEBOUNCE_MILLISECONDS)
        for key, model_booking in self.bookings.items():
            if model_booking.has_start_time and step:
                self.bookings[key] = model_booking._replace(start=model_booking.start - step, valid_from=self.now)

    def remove_expired(self):
        """Remove the bookings that have ended or whose worker is deregistered."""
        self.bookings = {
            key: model_booking
            for key, model_booking in self.bookings.items()
            if model_booking.worker in self.fixture.cluster_cache.registrations
            and self.get_active_minutes(model_booking)
        }

    def get_active_minutes(self, model_booking):
        """Return the minutes within the horizon in which `model_booking` is active."""
        return [minute for minute in range(self.now, self.now + HORIZON_MINUTES) if model_booking.is_active(minute)]

    def get_added_usage(self, new, old=None):
        """Return the (minute, resource) pairs in which `new` uses more than `old`."""
        pairs = [(minute, resource) for minute in self.get_active_minutes(new) for resource in RESOURCES]
        return [
            (minute, resource)
            for minute, resource in pairs
            if not (old and old.is_active(minute) and new.amount[resource] <= old.amount[resource])
        ]

    def get_quota_reason(self, new, others, added_usage):
        """Return the quota's refusal reason for `new`, or None."""
        if new.tenant not in QUOTA_PERCENTAGES:
            return None
        (instant, average) = QUOTA_PERCENTAGES[new.tenant]
        total_capacity = self.fixture.cluster_cache.capacity
        tenant_bookings = [new, *(model_booking for model_booking in others if model_booking.tenant == new.tenant)]
        if any(
            100 * sum_usage(tenant_bookings, minute, resource) > instant * total_capacity[resource]
            for minute, resource in added_usage
        ):
            return BookingRefusalReason.QUOTA_INSTANT
        for resource in {resource for _, resource in added_usage}:
            minutes = [minute for minute, added_resource in added_usage if added_resource == resource]
            span = range(minutes[0] - WINDOW, minutes[-1] + WINDOW + 1)
            usage_by_minute = [
                self.usage_history[new.tenant, minute, resource]
                if minute < self.now
                else sum_usage(tenant_bookings, minute, resource)
                for minute in span
            ]
            areas = [
                MINUTE * sum(usage_by_minute[offset : offset + WINDOW])
                for offset in range(len(usage_by_minute) - WINDOW + 1)
            ]
            # The first and the last window overlap it by a millisecond.
            areas[0] += usage_by_minute[WINDOW] - usage_by_minute[0]
            areas[-1] += usage_by_minute[-WINDOW - 1] - usage_by_minute[-1]
            if 100 * max(areas) > average * total_capacity[resource] * WINDOW * MINUTE:
                return BookingRefusalReason.QUOTA_AVERAGE
        return None

    def get_node_capacity(self, node):
        """Return the CPU and memory that the workers of `node` can book in total."""
        if not self.fixture.in_cluster:
            return 4000 if node == "c" else 8000, 8 * GI
        if node not in self.fixture.nodes:
            return 0, 0
        other_pod_cpu = 2000 if f"{node}-other" in self.fixture.pods else 0
        return 8000 - other_pod_cpu, 8 * GI

    def get_capacity_reason(self, key, new, *, others, added_usage):
        """Return NO_ROOM or NODE_FULL if `new` does not fit on worker `key`, else None."""
        status = self.fixture.cluster_cache.get_status(key)
        for bookings, capacity, reason in (
            (
                [new, *(model_booking for model_booking in others if model_booking.worker == key)],
                status.capacity,
                BookingRefusalReason.NO_ROOM,
            ),
            (
                [new, *(model_booking for model_booking in others if model_booking.worker[0] == key[0])],
                self.get_node_capacity(key[0]),
                BookingRefusalReason.NODE_FULL,
            ),
        ):
            if any(sum_usage(bookings, minute, resource) > capacity[resource] for minute, resource in added_usage):
                return reason
        return None

    def get_worker_reason(self, key, new, *, others, added_usage):
        """Return the refusal reason of worker `key` for `new`, or None."""
        status = self.fixture.cluster_cache.get_status(key)
        if status is None:
            return BookingRefusalReason.WORKER_UNKNOWN
        if key not in {stream.identity.key for stream in self.fixture.streams.values()} or not status.available:
            return BookingRefusalReason.WORKER_NOT_BOOKABLE
        if sum(model_booking.worker == key for model_booking in others) >= MAX_BOOKINGS_PER_WORKER:
            return BookingRefusalReason.COUNT_LIMIT
        return self.get_capacity_reason(key=key, new=new, others=others, added_usage=added_usage)

    def book(self, booking_id, new):
        """Send `new` to the ledger, check the response against the model, and return the outcome."""
        old = self.bookings.get(booking_id)
        others = [model_booking for key, model_booking in self.bookings.items() if key != booking_id]
        keys = [new.worker] if new.worker else list(self.fixture.cluster_cache.registrations)
        added_usage = self.get_added_usage(new)
        quota_reason = self.get_quota_reason(new, others, added_usage)
        worker_reasons = {
            key: self.get_worker_reason(key=key, new=new, others=others, added_usage=added_usage) for key in keys
        }
        times = {name: getattr(new, name) * MINUTE for name in ("duration", "period") if getattr(new, name)}
        times["start"] = new.start * MINUTE + self.fixture.clock_skew if new.has_start_time else None
        refusal = self.fixture.get_refusal(booking_id, *new.amount, tenant=new.tenant, worker=new.worker, **times)
        reason = refusal.reason if refusal else None
        booking = self.fixture.ledger.bookings.get(booking_id)
        if old and new.worker in ("", old.worker):
            return self.check_update(
                booking_id=booking_id,
                old=old,
                new=new,
                others=others,
                reason=reason,
                quota_reason=quota_reason,
                worker_reasons=worker_reasons,
            )
        if old and not refusal and old.tenant == new.tenant:
            return self.check_move(booking_id=booking_id, old=old, new=new, others=others)
        if quota_reason or new.worker:
            assert reason in (
                {quota_reason, worker_reasons.get(new.worker)} if old else {quota_reason or worker_reasons[new.worker]}
            )
        elif refusal:
            assert reason in (BookingRefusalReason.NO_ROOM, BookingRefusalReason.COUNT_LIMIT)
            assert all(worker_reasons.values())
        if not refusal:
            assert quota_reason is None
            assert worker_reasons[booking.worker] is None
            self.bookings[booking_id] = new._replace(worker=booking.worker)
        return reason

    def check_update(self, booking_id, *, old, new, others, reason, quota_reason, worker_reasons):
        """Check an update against lower and upper bounds, since the ledger may refuse one that is hard to compare."""
        current_worker_reason = worker_reasons[old.worker]
        worker = self.fixture.ledger.bookings[booking_id].worker
        is_disconnected = current_worker_reason is BookingRefusalReason.WORKER_NOT_BOOKABLE
        is_running = max(old.start, new.start) <= self.now
        same_times = new.requested_times == old.requested_times and new.tenant == old.tenant
        is_smaller = new.is_within(old) and new.amount != old.amount and same_times
        must_stay = is_running and (new.is_within(old) or is_disconnected)
        if reason:
            assert not is_smaller, "a smaller booking is always accepted"
            assert quota_reason or (current_worker_reason if must_stay else all(worker_reasons.values()))
            return reason
        if worker != old.worker:
            assert current_worker_reason
            assert not must_stay, "the capacity of running work would be booked twice"
            self.check_move(booking_id=booking_id, old=old, new=new, others=others)
            return "moved"
        new = self.apply_ledger_result(booking_id, old, new)
        assert not self.get_capacity_reason(
            key=worker, new=new, others=others, added_usage=self.get_added_usage(new, old)
        )
        assert not self.get_quota_reason(
            new, others, self.get_added_usage(new, old if old.tenant == new.tenant else None)
        )
        assert not is_disconnected or new.is_within(old)
        self.bookings[booking_id] = new
        if is_disconnected:
            return "kept while disconnected"
        return "kept while overcommitted" if current_worker_reason else None

    def check_move(self, booking_id, *, old, new, others):
        """Check that `new` fits on the worker to which the ledger moved the booking."""
        new = self.apply_ledger_result(booking_id, old, new)
        assert not self.get_worker_reason(key=new.worker, new=new, others=others, added_usage=self.get_added_usage(new))
        assert not self.get_quota_reason(
            new, others, self.get_added_usage(new, old if old.tenant == new.tenant else None)
        )
        self.bookings[booking_id] = new

    def apply_ledger_result(self, booking_id, old, new):
        """Return `new` with the ledger's worker and start. A booking that only shrinks may keep its old end."""
        booking = self.fixture.ledger.convert_to_wall_time(self.fixture.ledger.bookings[booking_id])
        start = (booking.interval.start - self.fixture.clock_skew) // MINUTE
        if start != new.start:
            assert start == old.start
            assert new.requested_times == old.requested_times
            assert new.is_within(old) is True
        return new._replace(worker=booking.worker, start=start)

    def assert_matches_ledger(self):
        """Assert that the ledger's bookings, history and usage equal the model's."""
        ledger = self.fixture.ledger
        assert {key: (booking.worker, booking.interval.amount) for key, booking in ledger.bookings.items()} == {
            key: (model_booking.worker, model_booking.amount) for key, model_booking in self.bookings.items()
        }
        assert all(
            entry.interval.effective_end > ledger.update_time() - WINDOW * MINUTE
            for entry in ledger.tenant_usage.history.values()
        )
        for key in self.fixture.cluster_cache.registrations:
            status = self.fixture.cluster_cache.get_status(key)
            bookings = [model_booking for model_booking in self.bookings.values() if model_booking.worker == key]
            future_minutes = range(self.now, self.now + HORIZON_MINUTES) if bookings else ()
            is_overcommitted = any(
                sum_usage(bookings, minute, resource) > status.capacity[resource]
                for minute in future_minutes
                for resource in RESOURCES
            )
            assert self.fixture.is_overcommitted(key) == is_overcommitted
            non_repeating_cpu = sum_usage(
                [model_booking for model_booking in bookings if not model_booking.period], self.now, 0
            )
            assert ledger.placement.get_usage(key).active_amount.cpu == non_repeating_cpu


def generate_booking(random, model, iteration):
    """Return a random new booking."""
    period = random.choice([None] * 6 + [2, 3, 4])
    duration = random.randint(1, period) if period else random.choice([None, *range(1, 9)])
    start = model.now + random.choice([0, 0, 0, 1, 3, 8, -1 if period or duration != 1 else 0])
    name = random.choice([*WORKER_NAMES, *sorted(model.fixture.streams), *[""] * 9])
    worker = name if model.fixture.in_cluster or not name else f"{name[0]}/{name}"
    # Subtracting the iteration makes each request unique, so that none is a retry.
    amount = random.choice([500, 1000, 2000, 4000]), random.choice([GI // 4, GI, 2 * GI, 3 * GI]) - iteration
    tenant = random.choice(["x", "x", "y", "free"])
    has_start_time = start != model.now or random.random() < 0.3
    return ModelBooking(
        amount=amount,
        tenant=tenant,
        start=start,
        duration=duration,
        period=period,
        valid_from=model.now,
        has_start_time=has_start_time,
        worker=worker,
    )


def generate_update(random, now, old):
    """Return `old` with a smaller amount or a longer duration."""
    new = old._replace(
        valid_from=now, start=old.start if old.has_start_time else now, worker=random.choice(["", "", old.worker])
    )
    if old.period or not old.duration or old.duration > 7 or random.random() < 0.5:
        return new._replace(amount=(max(1, old.amount[0] - 100), old.amount[1] - 1))
    return new._replace(duration=old.duration + 1)


class LedgerSimulation:
    """Applies seeded random actions to a ledger and its model, and compares the two after each action."""

    def __init__(self, seed, fixture_class):
        tenant_quotas = {
            name: build_quota(*percentages, WINDOW * MINUTE) for name, percentages in QUOTA_PERCENTAGES.items()
        }
        self.random = Random(seed)
        self.fixture = fixture_class(
            grace_seconds=120, max_bookings_per_worker=MAX_BOOKINGS_PER_WORKER, quotas=tenant_quotas
        )
        self.fixture.add_workers("a", "a0").add_workers("b", "b0")
        self.model = Model(self.fixture)
        self.outcomes = Counter()
        self.closed_streams = {}
        self.backup = None
        self._commit()

    def run(self):
        """Run 250 actions, and return the count of each booking outcome."""
        weights = {
            self._book: 44,
            self._fill_worker: 8,
            self._update_booking: 16,
            self._release_booking: 5,
            self._advance_time: 7,
            self._skew_clock_briefly: 2,
            self._shift_clock: 2,
            self._change_workers: 11,
            self._disconnect_worker: 3,
            self._delete_node: 1.5,
            self._fail_commit: 4,
            self._restart: 1.5,
            self._back_up_database: 2,
            self._restore_database: 1,
            self._lose_database: 0.3,
        }
        for iteration in range(250):
            (action,) = self.random.choices(list(weights), list(weights.values()))
            self.iteration = iteration
            self.booking_id = f"job-{self.random.randrange(25)}"
            action()
            self.fixture.advance_time(0)
            self.model.remove_expired()
            self.model.assert_matches_ledger()
            may_stay_pending = action in (self._book, self._update_booking, self._release_booking)
            if not may_stay_pending or self.random.random() < 0.4:
                self._commit()
        return self.outcomes

    def _commit(self):
        self.fixture.commit()
        self.committed_snapshot = self.model.take_snapshot()

    def _send_booking(self, booking_id, model_booking):
        self.outcomes[self.model.book(booking_id, model_booking)] += 1

    def _book(self):
        self._send_booking(self.booking_id, generate_booking(self.random, self.model, self.iteration))

    def _fill_worker(self):
        """Book most of one worker, so that a new worker on its node makes that worker overcommitted."""
        if not self.fixture.cluster_cache.registrations:
            return
        key = self.random.choice(sorted(self.fixture.cluster_cache.registrations))
        cpu = max(1, self.fixture.cluster_cache.get_status(key).capacity.cpu - 500)
        model_booking = ModelBooking(
            amount=(cpu, GI // 8 - self.iteration),
            tenant="free",
            start=self.model.now,
            duration=None,
            period=None,
            valid_from=self.model.now,
            has_start_time=False,
            worker=key,
        )
        self._send_booking(f"fill-{key}", model_booking)

    def _update_booking(self):
        if not self.model.bookings:
            return
        booking_id = self.random.choice(sorted(self.model.bookings))
        self._send_booking(booking_id, generate_update(self.random, self.model.now, self.model.bookings[booking_id]))

    def _release_booking(self):
        existed = self.model.bookings.pop(self.booking_id, None) is not None
        assert self.fixture.ledger.release_booking(self.booking_id) == existed

    def _advance_time(self):
        self.model.advance_minute()

    def _skew_clock_briefly(self):
        self.model.advance_minute(transient_skew=self.random.choice([DAY, -DAY]))

    def _shift_clock(self):
        self.model.advance_minute(step=self.random.choice([-3, 0, 3]) - self.fixture.clock_skew // MINUTE)
        self.backup = None

    def _change_workers(self):
        name = self.random.choice(WORKER_NAMES)
        node = name[0]
        if name in self.closed_streams:
            self.fixture.reconnect(self.closed_streams.pop(name))
        elif self.fixture.in_cluster and self.random.random() < 0.2:
            self._toggle_other_pod(node)
        elif name in self.fixture.streams or (self.fixture.in_cluster and name in self.fixture.pods):
            self.fixture.remove_worker(name)
        elif self.fixture.in_cluster:
            self.fixture.add_workers(node, name)
        else:
            self.fixture.add_workers(node, name, **CGROUPS.get(name, {}))

    def _toggle_other_pod(self, node):
        name = f"{node}-other"
        if name in self.fixture.pods:
            self.fixture.remove_worker(name)
        else:
            self.fixture.add_pod(node, name, worker=False, requests={"cpu": "2"})

    def _disconnect_worker(self):
        if not self.fixture.streams:
            return
        name = self.random.choice(sorted(self.fixture.streams))
        self.closed_streams[name] = self.fixture.disconnect(name)

    def _delete_node(self):
        """Delete a node, and then its pods with a probability of 0.7."""
        if not self.fixture.in_cluster:
            return
        node = self.random.choice("abc")
        self.fixture.delete_node(node)
        if self.random.random() >= 0.7:
            return
        pod_names = [name for name in self.fixture.pods if name[0] == node]
        for name in pod_names:
            self.closed_streams.pop(name, None)
            self.fixture.remove_worker(name)

    def _fail_commit(self):
        self.fixture.journal.roll_back_batch(self.fixture.journal.take_pending())
        self.model.restore_snapshot(*self.committed_snapshot)

    def _restart(self):
        self.fixture.commit()
        self.closed_streams.clear()
        self.fixture.restart()

    def _back_up_database(self):
        self.fixture.commit()
        self.backup = deepcopy(self.fixture.rows), self.model.take_snapshot()

    def _restore_database(self):
        self.fixture.commit()
        if self.backup:
            rows, snapshot = self.backup
            self.fixture.rows = deepcopy(rows)
            self.model.restore_snapshot(*snapshot)
        self._restart()

    def _lose_database(self):
        self.fixture.commit()
        self.fixture.rows.clear()
        self.model = Model(self.fixture)
        self._restart()


SMALL_CONSTANTS = [
    (step_function, "BLOCK_SIZE", 2),
    (quotas, "BOOKINGS_PER_SEARCH", 1),
    (deadline_queue, "BLOCK_SIZE", 2),
    (ledger, "BOOKING_BATCH_SIZE", 2),
    (available_workers, "NODE_BATCH_SIZE", 2),
    # All history is merged, into spans of a minute. Here those are exact.
    (tenant_usage, "MAX_BUCKETS_PER_WINDOW", WINDOW),
    (tenant_usage, "MIN_BUCKETS_PER_WINDOW", WINDOW),
    (tenant_usage, "EXACT_ENTRIES_PER_BUCKET", 0),
]


@pytest.mark.parametrize("fixture_class", [LedgerFixture, ClusterLedgerFixture])
@pytest.mark.parametrize("constants", [[], SMALL_CONSTANTS], ids=["shipped", "small"])
def test_ledger_matches_model(fixture_class, constants, monkeypatch):
    """With small constants, a small ledger takes the code paths of a large ledger."""
    for constant in constants:
        monkeypatch.setattr(*constant)
    outcomes = sum((LedgerSimulation(f"{len(constants)}-{seed}", fixture_class).run() for seed in range(10)), Counter())
    updates = {"moved", "kept while disconnected", "kept while overcommitted"}
    assert set(outcomes) == {None, *BookingRefusalReason, *updates} - {
        BookingRefusalReason.UNSIZED,
        BookingRefusalReason.TOO_COMPLEX,
    }
