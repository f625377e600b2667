"""A ClusterCache and its Ledger in this process, on a manually advanced clock."""

from collections import defaultdict
from contextlib import suppress
from fractions import Fraction

import msgspec

from capacity_agent.bookings.clock import Clock
from capacity_agent.bookings.intervals.work_budget import TimeSliceExpiredError, WorkBudget
from capacity_agent.bookings.ledger import BOOKINGS_TABLE, BookingRules, Ledger
from capacity_agent.bookings.metrics import BookingMetrics
from capacity_agent.bookings.model import Booking, BookingRefusedError, BookingRequest, Size
from capacity_agent.bookings.quota.quota import Quota
from capacity_agent.bookings.quota.tenant_usage import HISTORY_TABLE, UsageHistoryEntry
from capacity_agent.bookings.service import BookingService
from capacity_agent.core.errors import UnavailableError
from capacity_agent.core.model.decision import ObservedResources
from capacity_agent.core.model.identity import Host, Identity
from capacity_agent.core.model.nodes import Node
from capacity_agent.core.resources.amounts import ResourcePair
from capacity_agent.registry.state import registration_operations
from capacity_agent.registry.state.cluster_cache import REGISTRATIONS_TABLE, ClusterCache
from capacity_agent.registry.state.registration import Registration, Stream
from capacity_agent.registry.storage.journal import Journal
from capacity_agent.sidecar.session import Mode, Session
from capacity_agent.telemetry.metric_registry import MetricRegistry
from tests.core.decision_helpers import read_pod
from tests.support import builders
from tests.support.cluster_cache import populate_cluster_cache

MI = 1 << 20
GI = 1 << 30
MINUTE = 60_000
HOUR = 3_600_000
DAY = 86_400_000
MIDNIGHT = 20_000 * DAY


def build_quota(instant, average, window=DAY):
    """Return a Quota from two percentages and a window in milliseconds."""
    return Quota(Fraction(instant, 100), Fraction(average, 100), window)


class LedgerFixture:
    """A ledger with workers outside Kubernetes. `now` is the true time; the wall clock is `now + clock_skew`."""

    in_cluster = False

    def __init__(self, now=MIDNIGHT, grace_seconds=30, **rules):
        self.now = now
        self.clock_skew = 0
        self.grace = grace_seconds
        self.streams = {}
        self.rules = BookingRules(**rules)
        self.rows = defaultdict(dict)
        self.restart()

    @property
    def booking_service(self):
        """A new BookingService for the current ledger."""
        return BookingService(self.ledger, BookingMetrics(MetricRegistry()))

    def restart(self):
        """Reload the ledger from the committed rows, and register the connected sidecars again."""

        def decode_rows(table, row_type):
            return {key: msgspec.json.decode(row, type=row_type) for key, row in self.rows[table].items()}

        self.journal = Journal()
        clock = Clock(lambda: self.now + self.clock_skew, lambda: self.now)
        self.cluster_cache = ClusterCache(
            journal=self.journal, in_cluster=self.in_cluster, grace_seconds=self.grace, clock=lambda: self.now / 1000
        )
        self.cluster_cache.load_registrations(decode_rows(REGISTRATIONS_TABLE, Registration).values())
        self.ledger = Ledger(self.cluster_cache, journal=self.journal, rules=self.rules, clock=clock)
        self.ledger.load_state(
            decode_rows(BOOKINGS_TABLE, Booking).values(), decode_rows(HISTORY_TABLE, UsageHistoryEntry)
        )
        self.sync_cluster_cache()
        self.register([stream.identity for stream in self.streams.values()])

    def sync_cluster_cache(self):
        """Copy the nodes and pods into the cache. Outside Kubernetes there are none."""

    def add_workers(self, node, *names, cpu=8000, memory=8 * GI, **host):
        """Register the workers `names` on `node`, and return self."""
        self.register([Identity(node, name, host=Host(ResourcePair(cpu, memory), **host)) for name in names])
        return self

    def register(self, identities):
        """Open all streams before the first registration, so that each worker registers its final share."""
        sessions = [Session(identity, ObservedResources(), Mode()) for identity in identities]
        for session in sessions:
            self.reconnect(Stream(identity=session.identity, instance=session.instance, owner="", notify=lambda: None))
        for session in sessions:
            with suppress(UnavailableError):  # Its node is gone.
                node_state, session.pod_info = registration_operations.get_stream_state(
                    self.cluster_cache, self.streams[session.identity.name]
                )
                session.allocator = node_state.allocator
                registration_operations.register_worker(self.cluster_cache, session.build_request(), "")

    def disconnect(self, name):
        """Close and return the stream of worker `name`."""
        stream = self.streams.pop(name)
        self.cluster_cache.remove_stream(stream)
        return stream

    def reconnect(self, stream):
        """Open `stream`."""
        self.streams[stream.identity.name] = stream
        registration_operations.open_stream(self.cluster_cache, stream)

    def remove_worker(self, name):
        """Disconnect and deregister worker `name`."""
        stream = self.disconnect(name)
        registration_operations.deregister_worker(
            cluster_cache=self.cluster_cache, identity=stream.identity, instance=stream.instance, owner=""
        )

    def book(self, booking_id, cpu, memory=MI, **options):
        """Book exact amounts and return the Booking. An amount of None is left unspecified."""
        sizes = ResourcePair(*(None if amount is None else Size(amount, amount) for amount in (cpu, memory)))
        return self.send_request(BookingRequest(booking_id, sizes, **options))

    def send_request(self, request):
        """Apply `request`, resuming after each expired time slice, and return the Booking in wall time."""
        budget = WorkBudget()
        while True:
            with suppress(TimeSliceExpiredError):
                return self.ledger.convert_to_wall_time(self.ledger.upsert_booking(request, budget))

    def get_refusal(self, *args, **options):
        """Call `book`, and return its BookingRefusedError, or None on success."""
        try:
            self.book(*args, **options)
        except BookingRefusedError as refusal:
            return refusal
        return None

    def is_overcommitted(self, key):
        """Return whether the bookings of worker `key` exceed its capacity."""
        return self.ledger.placement.is_overcommitted(self.cluster_cache.get_status(key), self.ledger.update_time())

    def advance_time(self, milliseconds):
        """Advance the true time, and run all maintenance that is due."""
        self.now += milliseconds
        while self.cluster_cache.remove_departed_workers() or self.ledger.run_maintenance():
            pass

    def shift_wall_clock(self, milliseconds):
        """Shift the wall clock without advancing the true time."""
        self.clock_skew += milliseconds
        self.advance_time(0)

    def commit(self):
        """Apply the journal's pending changes to `rows`."""
        for change in self.journal.take_pending():
            self.rows[change.table].pop(change.key, None)
            if change.value is not None:
                self.rows[change.table][change.key] = msgspec.json.encode(change.value)


class ClusterLedgerFixture(LedgerFixture):
    """A ledger whose workers are pods, on nodes of 8 CPUs and 8Gi. A pod's UID is its name."""

    in_cluster = True

    def __init__(self, **settings):
        self.nodes = set()
        self.pods = {}
        super().__init__(**settings)

    def sync_cluster_cache(self):
        populate_cluster_cache(
            self.cluster_cache, {name: Node(name, ResourcePair(8000, 8 * GI)) for name in self.nodes}, self.pods
        )
        if not self.cluster_cache.synced:
            self.cluster_cache.mark_synced()

    def add_pod(self, node, name, **options):
        """Add a pod to the cache without registering a sidecar."""
        manifest = builders.build_pod(name, node, **options)
        manifest["metadata"]["uid"] = name
        self.pods[name] = read_pod(manifest)
        self.sync_cluster_cache()

    def add_workers(self, node, *names):
        self.nodes.add(node)
        for name in names:
            self.add_pod(node, name)
        self.register([Identity(node=node, name=name, namespace="default", uid=name) for name in names])
        return self

    def remove_worker(self, name):
        if name in self.streams:
            self.disconnect(name)
        del self.pods[name]
        self.sync_cluster_cache()
        self.advance_time(0)

    def delete_node(self, node):
        """Remove `node` from the cache, but not its pods."""
        self.nodes.discard(node)
        self.sync_cluster_cache()
