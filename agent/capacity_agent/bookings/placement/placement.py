"""Selection of a worker for a booking, within the capacity of the worker, its cgroups and its node."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from operator import attrgetter

from capacity_agent.bookings.intervals.usage_interval import UsageInterval
from capacity_agent.bookings.intervals.work_budget import MAX_STEPS, TooComplexError, WorkBudget
from capacity_agent.bookings.model import Booking, BookingRefusalReason, BookingRefusedError
from capacity_agent.bookings.placement.available_workers import AvailableWorkers, get_node_capacity
from capacity_agent.bookings.placement.free_index import Amount
from capacity_agent.bookings.placement.worker_usage import WorkerUsage, compute_free_capacity
from capacity_agent.core.allocation.node_allocation import get_bounding_cgroups
from capacity_agent.core.errors import InputError, quote_value
from capacity_agent.core.model.worker_status import WorkerState, WorkerStatus
from capacity_agent.core.resources.amounts import (
    RESOURCES,
    ZERO,
    ResourcePair,
    fits_within,
    format_resources,
    map_resources,
    min_resources,
    subtract_resources,
    sum_resources,
)
from capacity_agent.registry.state.cluster_cache import ClusterCache
from capacity_agent.registry.state.node_state import NodeState

MAX_SEARCHED_WORKERS = 500
_STEPS_PER_WORKER_CHECK = 30
_MAX_BOOKINGS_PER_SUM = 1000
_PEAK_TTL_MILLISECONDS = 60_000  # A computed peak becomes too high once its time has passed.
_EMPTY_USAGE = WorkerUsage()


class Placement:
    """Tracks the usage of each worker, and selects workers for bookings."""

    def __init__(self, cluster_cache: ClusterCache, max_bookings_per_worker: int) -> None:
        self._cluster_cache = cluster_cache
        self._max_bookings = max_bookings_per_worker
        self._usages: dict[str, WorkerUsage] = {}
        self._keys_at_booking_limit: set[str] = set()
        build_index = partial(
            AvailableWorkers, cluster_cache, usages=self._usages, excluded_keys=self._keys_at_booking_limit
        )
        self._always_available = build_index(get_booked_amount=attrgetter("total_amount"))
        self._available_now = build_index(get_booked_amount=attrgetter("active_amount"))
        self._available_later = build_index(get_booked_amount=attrgetter("open_ended_amount"))

    def get_usage(self, worker_key: str) -> WorkerUsage:
        """Return the usage of `worker_key`, which is empty for an unknown worker. Callers must not modify it."""
        return self._usages.get(worker_key, _EMPTY_USAGE)

    def add_booking(self, booking: Booking, now: int) -> None:
        """Add `booking` to its worker's usage, without checking capacity."""
        if booking.worker not in self._usages:
            self._usages[booking.worker] = WorkerUsage()
        usage = self._usages[booking.worker]
        usage.add_booking(booking.request.id, booking.interval, now)
        if len(usage.intervals) >= self._max_bookings:
            self._keys_at_booking_limit.add(booking.worker)

    def remove_booking(self, booking: Booking) -> None:
        """Remove `booking` from its worker's usage."""
        usage = self._usages[booking.worker]
        usage.remove_booking(booking.request.id)
        if len(usage.intervals) < self._max_bookings:
            self._keys_at_booking_limit.discard(booking.worker)
        if not usage.intervals:
            del self._usages[booking.worker]

    def tighten_peak_bound(self, booking: Booking) -> None:
        """Lower the worker's peak bound, given that `booking` passed the capacity check and was just added."""
        usage = self._usages[booking.worker]
        status = self._cluster_cache.get_status(booking.worker)
        if status is None or fits_within(usage.peak_bound, status.capacity):
            return
        previous_bound = subtract_resources(usage.peak_bound, booking.interval.amount)
        new_bound = map_resources(lambda resource: max(previous_bound[resource], status.capacity[resource]))
        usage.peak_bound = min_resources(usage.peak_bound, new_bound)

    def is_overcommitted(self, status: WorkerStatus, now: int) -> bool:
        """Return whether the worker's bookings may exceed its capacity at any time from `now` on."""
        usage = self.get_usage(status.key)
        if fits_within(usage.peak_bound, status.capacity):
            return False
        is_stale = usage.peak_computed_at is None or now - usage.peak_computed_at >= _PEAK_TTL_MILLISECONDS
        if is_stale and usage.scheduled_ids and fits_within(usage.active_amount, status.capacity):
            usage.recompute_peak(now)
        return not fits_within(usage.peak_bound, status.capacity)

    def select_worker(
        self, interval: UsageInterval, *, worker_name: str, previous: Booking | None, now: int, budget: WorkBudget
    ) -> str:
        """Return the key of a worker on which `interval` fits, or raise BookingRefusedError.

        A non-empty `worker_name` restricts the search to that worker. `previous` is the booking that is being updated,
        which the caller has already removed.
        """
        requested_worker = self._resolve_worker_name(worker_name, interval) if worker_name else None
        current_worker = self._cluster_cache.get_status(previous.worker) if previous else None
        if previous and current_worker and requested_worker in (None, current_worker):
            refusal = self._check_update(current_worker, interval, previous=previous.interval, now=now, budget=budget)
            if refusal is None:
                return current_worker.key
            # A running job does not move with its booking, so only an increase that its worker cannot fit moves it.
            is_running = previous.interval.effective_start <= now and interval.effective_start <= now
            is_increase = not fits_within(interval.amount, previous.interval.amount)
            can_move = not is_running or (is_increase and current_worker.available)
            if requested_worker or not can_move:
                raise refusal
        if requested_worker is None:
            return self._search_all_workers(interval, now, budget)
        refusal = self._check_new_booking(requested_worker, interval, now=now, budget=budget)
        if refusal:
            raise refusal
        return requested_worker.key

    def _resolve_worker_name(self, name: str, interval: UsageInterval) -> WorkerStatus:
        cache = self._cluster_cache
        keys = {name} if name in cache.registrations else cache.keys_by_name.get(name, set())
        statuses = list(filter(None, map(cache.get_status, keys)))
        if len(statuses) > 1:
            raise InputError(
                f"worker name {quote_value(name)} matches {len(statuses)} workers; specify the worker's key"
            )
        if not statuses:
            message = f"no worker {quote_value(name)} has registered"
            raise BookingRefusedError(BookingRefusalReason.WORKER_UNKNOWN, message, requested=interval.amount)
        return statuses[0]

    def _search_all_workers(self, interval: UsageInterval, now: int, budget: WorkBudget) -> str:
        # Workers on which the amount fits even if all bookings overlap come first, since they need no timeline.
        # They are followed by workers on which it may fit between other bookings.
        is_scheduled = interval.effective_start > now or interval.period
        fallback_index = self._available_later if is_scheduled else self._available_now
        candidates_by_node = chain(
            self._always_available.iterate_candidates(interval.amount),
            fallback_index.iterate_candidates(interval.amount),
        )
        rejected = budget.rejected_workers
        initial_rejected_count = len(rejected)
        initial_steps = budget.steps_used
        for candidates in candidates_by_node:
            for status in candidates:
                if status.key in rejected:
                    continue
                # End the time slice early, so that the next worker's check does not exhaust the budget midway.
                if len(rejected) > initial_rejected_count and budget.steps_used - initial_steps > MAX_STEPS // 4:
                    budget.end_time_slice()
                refusal = self._check_new_booking(status, interval, now=now, budget=budget)
                if refusal is None:
                    return status.key
                rejected[status.key] = refusal.free or ZERO
            # The search stops only between nodes, because a retry resumes at the next node.
            if len(rejected) >= MAX_SEARCHED_WORKERS:
                raise TooComplexError(
                    f"{len(rejected)} workers lack free capacity at the requested time; retry to continue the search"
                )
        free_amounts = list(rejected.values()) or fallback_index.refresh_index().root_frontier
        raise self._build_no_worker_error(interval.amount, free_amounts)

    def _build_no_worker_error(self, requested: ResourcePair[int], free_amounts: list[Amount]) -> BookingRefusedError:
        if not free_amounts and self._keys_at_booking_limit:
            message = f"every worker has reached the limit of {self._max_bookings} bookings"
            return BookingRefusedError(BookingRefusalReason.COUNT_LIMIT, message, requested=requested)

        def score_match(free: Amount) -> int:
            return min(free[0] * requested.memory, free[1] * requested.cpu)

        best_free = ResourcePair(*max(free_amounts, key=score_match, default=ZERO))
        detail = f"the closest match has {format_resources(best_free)} free" if free_amounts else "none is bookable"
        message = f"no worker has {format_resources(requested)}: {detail}"
        return BookingRefusedError(BookingRefusalReason.NO_ROOM, message, requested=requested, free=best_free)

    def _check_new_booking(
        self, status: WorkerStatus, interval: UsageInterval, *, now: int, budget: WorkBudget
    ) -> BookingRefusedError | None:
        if not status.available:
            return _build_not_bookable_error(status, interval)
        if status.key in self._keys_at_booking_limit:
            message = f"{status.name} has reached the limit of {self._max_bookings} bookings"
            return BookingRefusedError(BookingRefusalReason.COUNT_LIMIT, message, requested=interval.amount)
        return self._check_capacity(status, interval, now=now, budget=budget)

    def _check_update(
        self, status: WorkerStatus, interval: UsageInterval, *, previous: UsageInterval, now: int, budget: WorkBudget
    ) -> BookingRefusedError | None:
        """Check only what `interval` adds to `previous`. A disconnected worker allows more time, but no larger size."""
        additions = interval.get_additions(previous)
        if not additions:
            return None
        if not status.available and not (any(status.capacity) and fits_within(interval.amount, previous.amount)):
            return _build_not_bookable_error(status, interval)
        refusal = self._check_capacity(status, interval, now=now, budget=budget)
        if refusal is None or additions == [interval]:
            return refusal
        if any(self._check_capacity(status, addition, now=now, budget=budget) for addition in additions):
            return refusal
        return None

    def _check_capacity(
        self, status: WorkerStatus, interval: UsageInterval, *, now: int, budget: WorkBudget
    ) -> BookingRefusedError | None:
        """Return a refusal unless `interval` fits the worker and every limit that it shares with other workers."""
        requested = interval.amount
        usage = self.get_usage(status.key)
        node_state = self._cluster_cache.nodes[status.node]
        worker_free = compute_free_capacity(status.capacity, [usage], interval=interval, now=now, budget=budget)
        worker_peak = subtract_resources(status.capacity, worker_free)
        free = worker_free
        for limit, worker_keys in _iterate_shared_limits(node_state, status.key):
            budget.consume(_STEPS_PER_WORKER_CHECK + len(node_state.statuses))
            others = [self._usages[key] for key in worker_keys if key in self._usages and key != status.key]
            shared_free = subtract_resources(
                limit, sum_resources([worker_peak, *(other.peak_bound for other in others)])
            )
            if not fits_within(requested, shared_free) and not fits_within(worker_free, shared_free):
                _recompute_one_peak_if_needed(others, now, budget)
                shared_free = compute_free_capacity(limit, [usage, *others], interval=interval, now=now, budget=budget)
            free = min_resources(free, shared_free)
        free = ResourcePair(max(0, free.cpu), max(0, free.memory))
        if fits_within(requested, free):
            return None
        if fits_within(requested, worker_free):
            reason = BookingRefusalReason.NODE_FULL
            location = f"the node of {status.name}"
        else:
            reason = BookingRefusalReason.NO_ROOM
            location = status.name
        message = (
            f"{location} has {format_resources(free)} free, but the booking requests {format_resources(requested)}"
        )
        return BookingRefusedError(reason, message, requested=requested, free=free)


def _recompute_one_peak_if_needed(usages: list[WorkerUsage], now: int, budget: WorkBudget) -> None:
    """If `usages` have too many bookings to sum in one time slice, recompute one peak and end the time slice.

    If the exact peaks leave enough capacity, the bookings never need to be summed together.
    """
    if sum(len(usage.scheduled_ids) for usage in usages) <= _MAX_BOOKINGS_PER_SUM:
        return
    stale_usages = [usage for usage in usages if usage.scheduled_ids and usage.peak_computed_at is None]
    if not stale_usages:
        return
    largest_usage = max(stale_usages, key=lambda usage: len(usage.scheduled_ids))
    largest_usage.recompute_peak(now)
    budget.end_time_slice()


def _build_not_bookable_error(status: WorkerStatus, interval: UsageInterval) -> BookingRefusedError:
    state = "registered, but has no open stream" if status.state is WorkerState.REGISTERED else status.state
    message = f"{status.name} is not bookable: it is {state}"
    return BookingRefusedError(BookingRefusalReason.WORKER_NOT_BOOKABLE, message, requested=interval.amount)


def _iterate_shared_limits(node_state: NodeState, worker_key: str) -> Iterator[tuple[ResourcePair[int], list[str]]]:
    """Yield the limit of the node and of each cgroup that contains `worker_key`, with the keys of its workers.

    Checking these prevents capacity that one worker has overcommitted from being booked again on another.
    """
    node_capacity = get_node_capacity(node_state)
    view = node_state.view
    yield node_capacity, list(node_state.statuses)
    for resource, worker_resource in zip(RESOURCES, node_state.allocator.workers[worker_key].resources, strict=True):
        if not worker_resource.cgroup_id:
            continue
        for cgroup_id, limit in get_bounding_cgroups(worker_resource, view.allocatable[resource]):
            member_keys = [
                worker.key
                for worker in view.workers
                if worker.resources[resource].cgroup_id == cgroup_id
                or cgroup_id in dict(worker.resources[resource].parent_cgroups)
            ]
            yield node_capacity.with_value(resource, limit), member_keys
