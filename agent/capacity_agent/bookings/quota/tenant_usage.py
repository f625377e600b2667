"""The quota usage of all tenants, and the history of ended bookings that still count toward their quotas."""

import secrets
from collections import OrderedDict
from collections.abc import Callable, Mapping

from msgspec import Struct, field
from msgspec.structs import replace

from capacity_agent.bookings.clock import Clock
from capacity_agent.bookings.intervals.deadline_queue import DeadlineQueue
from capacity_agent.bookings.intervals.timeline import build_step_function
from capacity_agent.bookings.intervals.usage_interval import UsageInterval
from capacity_agent.bookings.intervals.work_budget import WorkBudget
from capacity_agent.bookings.model import BookingRefusalReason, BookingRefusedError
from capacity_agent.bookings.quota.quota import Quota, QuotaUsage
from capacity_agent.core.errors import LimitError
from capacity_agent.core.resources.amounts import ZERO, ResourcePair, format_resources, map_resources
from capacity_agent.registry.storage.journal import Change, Journal

HISTORY_TABLE = "history"
MAX_TENANTS = 10_000
# A quota window is divided into time buckets. With many tenants each has fewer, to keep the total near the target.
MAX_BUCKETS_PER_WINDOW = 480
MIN_BUCKETS_PER_WINDOW = 15
TARGET_TOTAL_BUCKETS = 50_000
EXACT_ENTRIES_PER_BUCKET = 2
_ENTRY_BATCH_SIZE = 100
_OCCURRENCE_BATCH_SIZE = 1500


class UsageHistoryEntry(Struct, frozen=True, gc=False, omit_defaults=True):
    """The past usage of an ended or replaced booking, or the average usage of several over one time bucket."""

    tenant: str
    interval: UsageInterval = field(name="use")
    rounding_error: ResourcePair[int] = field(default=ZERO, name="rounding")  # the area added by rounding an average up


class TenantUsage:
    """Keeps each tenant's newest history exact, and compacts older entries into one average for each time bucket."""

    def __init__(self, get_quota: Callable[[str], Quota | None], journal: Journal, clock: Clock) -> None:
        self.history: dict[str, UsageHistoryEntry] = {}
        self._get_quota = get_quota
        self._journal = journal
        self._clock = clock
        self._usage_by_tenant: dict[str, QuotaUsage] = {}
        self._deadlines = DeadlineQueue()
        self._compactable_keys: dict[str, OrderedDict[str, None]] = {}  # by tenant, oldest first
        self._tenants_to_compact: set[str] = set()
        self._keys_to_rewrite: list[str] = []
        # Identifies the buckets of this leader term. Those of earlier terms are compacted like any other entry.
        self._bucket_key_suffix = f"-span-{secrets.token_hex(4)}"

    def load_history(self, history: Mapping[str, UsageHistoryEntry], now: int) -> None:
        """Add stored entries. One that ends after `now`, because the clock was set back, is shifted to end at `now`."""
        for key, entry in history.items():
            time_ahead = (entry.interval.effective_end or 0) - now
            if time_ahead > 0:
                entry = replace(entry, interval=entry.interval.shift_by(-time_ahead))
                self._keys_to_rewrite.append(key)
            self._apply_entry(key, entry)

    def schedule_full_rewrite(self) -> None:
        """Make `run_maintenance` write every entry again, with the current clock skew."""
        self._keys_to_rewrite = list(self.history)

    def check_quota(
        self, tenant: str, interval: UsageInterval, *, total_capacity: ResourcePair[int], now: int, budget: WorkBudget
    ) -> BookingRefusedError | None:
        """Return a refusal if `interval` would exceed the quota of `tenant`. Raise LimitError above MAX_TENANTS."""
        quota = self._get_quota(tenant)
        if quota is None:
            return None
        if tenant not in self._usage_by_tenant and len(self._usage_by_tenant) >= MAX_TENANTS:
            raise LimitError(f"the limit of {MAX_TENANTS} tenants with usage in the quota window has been reached")
        usage = self._usage_by_tenant.get(tenant) or QuotaUsage(quota)
        violation = usage.check_interval(interval, total_capacity=total_capacity, now=now, budget=budget)
        if violation is None:
            return None
        reason, free = violation
        quota_kind = "instant" if reason is BookingRefusalReason.QUOTA_INSTANT else "average"
        message = (
            f"tenant {tenant} has {format_resources(free)} of its {quota_kind} quota remaining, "
            f"but the booking requests {format_resources(interval.amount)}"
        )
        return BookingRefusedError(reason, message, requested=interval.amount, free=free)

    def add_interval(self, tenant: str, interval: UsageInterval, *, count: int, is_history: bool = False) -> None:
        """Add `interval` to the usage of `tenant` if `count` is 1, or remove it if `count` is -1."""
        quota = self._get_quota(tenant)
        if quota is None:
            return
        if tenant not in self._usage_by_tenant:
            self._usage_by_tenant[tenant] = QuotaUsage(quota)
        usage = self._usage_by_tenant[tenant]
        usage.add_interval(interval, count, is_history=is_history)
        if not usage.interval_count:
            del self._usage_by_tenant[tenant]

    def record_history(self, tenant: str, interval: UsageInterval, now: int) -> None:
        """Store the part of `interval` before `now`, unless that is empty or `tenant` has no quota."""
        if self._get_quota(tenant) is None:
            return
        if next(interval.iterate_occurrences(0, now), None) is None:
            return
        key = f"{now:x}-{secrets.token_hex(8)}"  # Increasing keys give the database's writes locality.
        self._write_entry(key, UsageHistoryEntry(tenant=tenant, interval=interval.truncate_at(now)))

    def run_maintenance(self, now: int) -> bool:
        """Expire, rewrite or compact one batch of history entries. Return whether work may remain."""
        for _ in range(_ENTRY_BATCH_SIZE):
            expired_key = self._deadlines.peek_expired_key(now)
            if expired_key is not None:
                self._write_entry(expired_key, None)
            elif self._keys_to_rewrite:
                key = self._keys_to_rewrite[-1]
                self._write_entry(key, self.history.get(key))
                self._keys_to_rewrite.pop()
            else:
                if self._tenants_to_compact:
                    self._compact_history(self._tenants_to_compact.pop(), now)
                return bool(self._tenants_to_compact)
        return True

    def _compute_bucket_count(self) -> int:
        excess_factor = MAX_BUCKETS_PER_WINDOW * len(self._usage_by_tenant) // TARGET_TOTAL_BUCKETS
        return max(MIN_BUCKETS_PER_WINDOW, MAX_BUCKETS_PER_WINDOW >> excess_factor.bit_length())

    def _compact_history(self, tenant: str, now: int) -> None:
        """Replace one batch of the oldest exact entries of `tenant` with bucket averages."""
        quota = self._get_quota(tenant)
        bucket_count = self._compute_bucket_count()
        keys = self._compactable_keys.get(tenant)
        if not quota or not keys or len(keys) <= EXACT_ENTRIES_PER_BUCKET * bucket_count:
            return
        window_start = now - quota.window
        batch_size = min(bucket_count, _ENTRY_BATCH_SIZE)
        batch: list[tuple[UsageInterval, int]] = []
        occurrence_count = 0
        while keys and len(batch) < batch_size and occurrence_count < _OCCURRENCE_BATCH_SIZE:
            key = next(iter(keys))
            interval = self.history[key].interval
            batch.append((interval, 1))
            occurrence_count += interval.get_max_occurrence_count(window_start, now)
            self._write_entry(key, None)
        bucket_length = max(1, quota.window // bucket_count)
        batch_start = min(interval.effective_start for interval, _ in batch)
        batch_end = max(interval.effective_end or 0 for interval, _ in batch)
        since = max(window_start, batch_start) // bucket_length * bucket_length
        usage = map_resources(
            lambda resource: build_step_function(batch, resource, since=since, until=now, budget=WorkBudget())
        )
        for start in range(since, batch_end, bucket_length):
            end = min(now, start + bucket_length)
            area = ResourcePair(usage.cpu.compute_area(start, end), usage.memory.compute_area(start, end))
            if any(area):
                key = f"{start:x}-{bucket_length:x}-{tenant}{self._bucket_key_suffix}"
                self._add_to_bucket(key, tenant=tenant, added_area=area, start=start, end=end)
        self._tenants_to_compact.add(tenant)

    def _add_to_bucket(self, key: str, *, tenant: str, added_area: ResourcePair[int], start: int, end: int) -> None:
        length = end - start
        area = added_area
        previous = self.history.get(key)
        if previous:
            active_time = previous.interval.get_max_active_time(length)
            rounded_area = map_resources(lambda resource: previous.interval.amount[resource] * active_time)
            area = map_resources(
                lambda resource: area[resource] + rounded_area[resource] - previous.rounding_error[resource]
            )
        rounding_error = map_resources(lambda resource: -area[resource] % length)
        average = map_resources(lambda resource: (area[resource] + rounding_error[resource]) // length)
        interval = UsageInterval(amount=average, start=start, end=end)
        self._write_entry(key, UsageHistoryEntry(tenant=tenant, interval=interval, rounding_error=rounding_error))

    def _write_entry(self, key: str, entry: UsageHistoryEntry | None) -> None:
        """Apply the change in memory and append it to the journal. An `entry` of None deletes `key`."""
        previous = self.history.get(key)
        skew = self._clock.skew
        is_rewriting = bool(self._keys_to_rewrite)

        def undo_write() -> None:
            self._apply_entry(key, previous)
            if is_rewriting or skew != self._clock.skew:
                self._keys_to_rewrite.append(key)

        self._apply_entry(key, entry)
        stored_entry = entry
        if entry and skew:
            stored_entry = replace(entry, interval=entry.interval.shift_by(-skew))
        self._journal.pending.append(Change(table=HISTORY_TABLE, key=key, value=stored_entry, undo=undo_write))

    def _apply_entry(self, key: str, entry: UsageHistoryEntry | None) -> None:
        if key in self.history:
            self._remove_entry(key)
        if entry:
            self._insert_entry(key, entry)

    def _remove_entry(self, key: str) -> None:
        entry = self.history.pop(key)
        self.add_interval(entry.tenant, entry.interval, count=-1, is_history=True)
        self._deadlines.set_deadline(key, None)
        keys = self._compactable_keys.get(entry.tenant)
        if keys is None:
            return
        keys.pop(key, None)
        if not keys:
            del self._compactable_keys[entry.tenant]

    def _insert_entry(self, key: str, entry: UsageHistoryEntry) -> None:
        self.history[key] = entry
        quota = self._get_quota(entry.tenant)
        end = entry.interval.effective_end or 0
        self.add_interval(entry.tenant, entry.interval, count=1, is_history=True)
        self._deadlines.set_deadline(key, end + (quota.window if quota else 0))
        if quota is None or key.endswith(self._bucket_key_suffix):
            return
        # An entry with more occurrences than one batch stays exact. Such entries are rare, since each spans over a day.
        if entry.interval.get_max_occurrence_count(end - quota.window, end) > _OCCURRENCE_BATCH_SIZE:
            return
        keys = self._compactable_keys.setdefault(entry.tenant, OrderedDict())
        keys[key] = None
        if len(keys) > EXACT_ENTRIES_PER_BUCKET * self._compute_bucket_count():
            self._tenants_to_compact.add(entry.tenant)
