"""The in-memory state of all bookings. The ledger does no I/O, and is called only from the event loop.

Its times are those of its Clock. They are converted to wall-clock time for storage and for callers.
"""

from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from capacity_agent.bookings.clock import Clock
from capacity_agent.bookings.intervals.deadline_queue import DeadlineQueue
from capacity_agent.bookings.intervals.usage_interval import UsageInterval
from capacity_agent.bookings.intervals.work_budget import TimeSliceExpiredError, TooComplexError, WorkBudget
from capacity_agent.bookings.model import Booking, BookingRefusalReason, BookingRefusedError, BookingRequest, Size
from capacity_agent.bookings.placement.placement import Placement
from capacity_agent.bookings.quota.quota import Quota
from capacity_agent.bookings.quota.tenant_usage import TenantUsage, UsageHistoryEntry
from capacity_agent.core.model.identity import Identity
from capacity_agent.core.resources.amounts import RESOURCE_LABELS, RESOURCES, ResourcePair, map_resources
from capacity_agent.registry.state.cluster_cache import ClusterCache
from capacity_agent.registry.storage.journal import Change, Journal

BOOKINGS_TABLE = "bookings"
WILDCARD_TENANT = "*"
BOOKING_BATCH_SIZE = 100


class BookingRules(Struct, frozen=True):
    """The operator's settings for bookings."""

    default_size: ResourcePair[Size | None] = ResourcePair(None, None)
    max_bookings_per_worker: int = 1000
    quotas: Mapping[str, Quota] = {}

    def get_quota(self, tenant: str) -> Quota | None:
        """Return the quota of `tenant`, else the wildcard quota, else None."""
        return self.quotas.get(tenant) or self.quotas.get(WILDCARD_TENANT)


class Ledger:
    """Creates, updates and expires bookings, and records each change in the journal."""

    def __init__(self, cluster_cache: ClusterCache, *, journal: Journal, rules: BookingRules, clock: Clock) -> None:
        self.cluster_cache = cluster_cache
        self.placement = Placement(cluster_cache, rules.max_bookings_per_worker)
        self.tenant_usage = TenantUsage(rules.get_quota, journal, clock)
        self.bookings: dict[str, Booking] = {}
        self.current_time = clock.now()  # as of the last `update_time`
        self._journal = journal
        self._rules = rules
        self._clock = clock
        self._skew = clock.skew
        self._deadlines = DeadlineQueue()  # each booking's start or, once it has started, its end
        self._ids_to_rewrite: list[str] = []  # bookings that were stored before a wall-clock jump
        cluster_cache.subscribe_to_removals(self._end_worker_bookings)

    def load_state(self, bookings: Iterable[Booking], history: Mapping[str, UsageHistoryEntry]) -> None:
        """Add stored bookings and history. Bookings of workers without a registration are skipped."""
        now = self.update_time()
        self.tenant_usage.load_history(history, now)
        for booking in bookings:
            if booking.worker not in self.cluster_cache.registrations:
                continue
            time_ahead = booking.interval.valid_from - now
            if time_ahead > 0:  # The wall clock was set back, so treat the booking as created now.
                booking = replace(booking, interval=booking.interval.shift_by(-time_ahead))
                self._ids_to_rewrite.append(booking.request.id)
            self._apply_booking(booking.request.id, booking)

    def update_time(self) -> int:
        """Update and return `current_time`. If the clock skew has changed, schedule a rewrite of all stored times."""
        self.current_time = self._clock.now()
        if self._skew != self._clock.skew:
            self._skew = self._clock.skew
            self._ids_to_rewrite = list(self.bookings)
            self.tenant_usage.schedule_full_rewrite()
        return self.current_time

    def convert_to_wall_time(self, booking: Booking) -> Booking:
        """Return `booking` with wall-clock times instead of ledger times."""
        if not self._skew:
            return booking
        return replace(booking, interval=booking.interval.shift_by(-self._skew))

    def get_worker_identity(self, booking: Booking) -> Identity:
        """Return the identity of the worker on which `booking` is placed."""
        return self.cluster_cache.registrations[booking.worker].request.identity

    def upsert_booking(self, request: BookingRequest, budget: WorkBudget) -> Booking:
        """Create or update the booking `request.id`. An identical request returns the existing booking.

        Raises BookingRefusedError and changes nothing if it does not fit. After TimeSliceExpiredError, call again with
        the same `budget`.
        """
        self.cluster_cache.require_synced()
        budget.steps_used = 0
        now = self.update_time()
        if self._process_deadlines(now):
            raise TimeSliceExpiredError
        previous = self.bookings.get(request.id)
        if previous and previous.request == request:
            return previous
        size = self._resolve_size(request)
        amount = ResourcePair(size.cpu.minimum, size.memory.minimum)
        interval = request.build_interval(amount, now - self._skew).shift_by(self._skew)
        savepoint = len(self._journal.pending)
        try:
            if previous:
                self._end_booking(previous)
            worker_key, interval = self._place_with_fallback(request, interval, previous=previous, budget=budget)
        except Exception as error:
            self._journal.roll_back(savepoint)
            if isinstance(error, TooComplexError):
                raise BookingRefusedError(BookingRefusalReason.TOO_COMPLEX, str(error), requested=amount) from None
            raise
        booking = Booking(request=request, worker=worker_key, size=size, interval=interval)
        self._write_booking(request.id, booking)
        if previous is None:
            self.placement.tighten_peak_bound(booking)
        return booking

    def release_booking(self, booking_id: str) -> bool:
        """End the booking `booking_id`, and return whether it existed."""
        self._process_deadlines(self.update_time())
        booking = self.bookings.get(booking_id)
        if booking is None:
            return False
        self._end_booking(booking)
        return True

    def run_maintenance(self) -> bool:
        """Process one batch of booking deadlines or history entries. Return whether work may remain."""
        now = self.update_time()
        return self._process_deadlines(now) or self.tenant_usage.run_maintenance(now)

    def _process_deadlines(self, now: int) -> bool:
        """Rewrite, start or end one batch of bookings. Return whether work may remain."""
        for _ in range(BOOKING_BATCH_SIZE):
            if self._ids_to_rewrite:
                self._rewrite_booking(self._ids_to_rewrite[-1])
                self._ids_to_rewrite.pop()
                continue
            booking_id = self._deadlines.peek_expired_key(now)
            if booking_id is None:
                return False
            booking = self.bookings[booking_id]
            end = booking.interval.effective_end
            if end is not None and end <= now:
                self._end_booking(booking)
            else:
                self._apply_booking(booking_id, booking)
        return True

    def _rewrite_booking(self, booking_id: str) -> None:
        """Store a booking again after a wall-clock jump. One with a `start_time` moves with the wall clock."""
        booking = self.bookings.get(booking_id)
        if booking is None:
            return
        interval = booking.interval
        requested_start = booking.request.start
        offset = 0 if requested_start is None else requested_start + self._skew - interval.start
        if offset:
            self.tenant_usage.record_history(booking.request.tenant, interval, self.current_time)
            interval = replace(interval.shift_by(offset), valid_from=self.current_time)
        self._write_booking(booking_id, replace(booking, interval=interval))

    def _resolve_size(self, request: BookingRequest) -> ResourcePair[Size]:
        """Return the requested size with defaults applied. Raise BookingRefusedError if a minimum is missing or 0."""
        cpu, memory = map_resources(lambda resource: request.size[resource] or self._rules.default_size[resource])
        if cpu and memory and cpu.minimum and memory.minimum:
            return ResourcePair(cpu, memory)
        requested = ResourcePair(cpu.minimum if cpu else 0, memory.minimum if memory else 0)
        missing_resources = " and ".join(RESOURCE_LABELS[resource] for resource in RESOURCES if not requested[resource])
        message = (
            f"the booking has no size for {missing_resources}; "
            "specify a size above zero, or start the registry with --default-cpu and --default-memory"
        )
        raise BookingRefusedError(BookingRefusalReason.UNSIZED, message, requested=requested)

    def _place_with_fallback(
        self, request: BookingRequest, interval: UsageInterval, *, previous: Booking | None, budget: WorkBudget
    ) -> tuple[str, UsageInterval]:
        """Return the worker's key and the interval to book.

        An update restarts the duration. If that does not fit and the update only reduces the size, the booking keeps
        its previous end.
        """
        try:
            return self._place_interval(request, interval, previous=previous, budget=budget), interval
        except BookingRefusedError, TooComplexError:
            if previous is None or not previous.is_size_reduction(request, interval.amount):
                raise
        reduced = replace(previous.interval, amount=interval.amount, valid_from=self.current_time)
        return self._place_interval(request, reduced, previous=previous, budget=budget), reduced

    def _place_interval(
        self, request: BookingRequest, interval: UsageInterval, *, previous: Booking | None, budget: WorkBudget
    ) -> str:
        """Check the quota and return the selected worker's key. Usage that `previous` covers is never refused."""

        def check_quota(candidate: UsageInterval) -> BookingRefusedError | None:
            return self.tenant_usage.check_quota(
                request.tenant,
                candidate,
                total_capacity=self.cluster_cache.capacity,
                now=self.current_time,
                budget=budget,
            )

        additions = [interval]
        if previous and previous.request.tenant == request.tenant:
            additions = interval.get_additions(previous.interval)
        refusal = check_quota(interval) if additions else None
        if refusal:
            # An update that increases only one resource is exempt from the quota of the other. An update that only adds
            # time has no such exemption, because the average also includes its earlier time.
            increases_one_resource = not all(additions[0].amount)
            if not increases_one_resource or check_quota(additions[0]):
                raise refusal
        return self.placement.select_worker(
            interval, worker_name=request.worker, previous=previous, now=self.current_time, budget=budget
        )

    def _end_worker_bookings(self, worker_key: str) -> None:
        self.update_time()
        for booking_id in list(self.placement.get_usage(worker_key).intervals):
            self._end_booking(self.bookings[booking_id])

    def _end_booking(self, booking: Booking) -> None:
        self._write_booking(booking.request.id, None)
        self.tenant_usage.record_history(booking.request.tenant, booking.interval, self.current_time)

    def _write_booking(self, booking_id: str, booking: Booking | None) -> None:
        """Apply the change in memory and append it to the journal. A `booking` of None deletes `booking_id`."""
        previous = self.bookings.get(booking_id)
        skew = self._skew
        is_rewriting = bool(self._ids_to_rewrite)

        def undo_write() -> None:
            self._apply_booking(booking_id, previous)
            if is_rewriting or skew != self._skew:
                self._ids_to_rewrite.append(booking_id)

        self._apply_booking(booking_id, booking)
        stored_booking = self.convert_to_wall_time(booking) if booking else None
        self._journal.pending.append(
            Change(table=BOOKINGS_TABLE, key=booking_id, value=stored_booking, undo=undo_write)
        )

    def _apply_booking(self, booking_id: str, booking: Booking | None) -> None:
        previous = self.bookings.pop(booking_id, None)
        if previous:
            self.placement.remove_booking(previous)
            self._deadlines.set_deadline(booking_id, None)
            self.tenant_usage.add_interval(previous.request.tenant, previous.interval, count=-1)
            self._notify_node_changed(previous)
        if booking is None:
            return
        interval = booking.interval
        self.bookings[booking_id] = booking
        self.placement.add_booking(booking, self.current_time)
        starts_later = interval.effective_start > self.current_time and not interval.period
        self._deadlines.set_deadline(booking_id, interval.effective_start if starts_later else interval.effective_end)
        self.tenant_usage.add_interval(booking.request.tenant, interval, count=1)
        self._notify_node_changed(booking)

    def _notify_node_changed(self, booking: Booking) -> None:
        node_name = self.get_worker_identity(booking).node
        self.cluster_cache.notify_node_changed(node_name)
