"""RpcHandlers and events that could block the registry's event loop, for tests and benchmarks.

Each scenario builds a ledger of about `worker_count` workers, and returns the ledger and the workload to measure.
"""

import asyncio
from types import SimpleNamespace

from google.rpc.status_pb2 import Status
from opentelemetry.trace import INVALID_SPAN

from capacity_agent.bookings.clock import SKEW_DEBOUNCE_MILLISECONDS
from capacity_agent.bookings.messages import REFUSAL_REASONS
from capacity_agent.bookings.model import BookingRefusalReason
from capacity_agent.registry.rpc import worker_list
from capacity_agent.registry.rpc.interceptors import DetailedError
from capacity_agent.registry.storage.store import Committer, Store
from capacity_agent.telemetry.log import SilentLog
from capacity_agent.wire.v1 import admission_pb2 as pb
from tests.bookings.ledger_fixture import DAY, HOUR, MIDNIGHT, MINUTE, LedgerFixture, build_quota

WEEK = 7 * DAY


class RpcHandlers:
    """The registry's RPC handlers, without gRPC or a database."""

    def __init__(self, fixture):
        async def authorize_call(*call):
            return "scheduler"

        self.fixture = fixture
        self.booking_service = fixture.booking_service
        self.committer = Committer(Store(), fixture.journal, print)
        services = SimpleNamespace(
            committer=self.committer, log=SilentLog(), build_unary_handler=lambda name, kind, method: method
        )
        self._book = self.booking_service.build_handlers(services, authorize_call)["Book"]

    async def book(self, cpu, **options):
        """Call Book and return the refusal reason, or None on success."""
        try:
            await self._book(pb.BookRequest(id="measured", cpu=f"{cpu}m", memory="1Mi", **options), None, INVALID_SPAN)
        except DetailedError as error:
            status = Status.FromString(dict(error.status.trailing_metadata)["grpc-status-details-bin"])
            return REFUSAL_REASONS.get_member(pb.BookingRefusal.FromString(status.details[0].value).reason)
        return None

    async def list_pages(self, **fields):
        """Return all ListWorkers pages, serializing each as the server would."""
        request = pb.ListWorkersRequest(page_size=worker_list.MAX_PAGE_SIZE, **fields)
        pages = []
        while not pages or request.page_token:
            pages.append(await worker_list.list_workers(self.fixture.cluster_cache, self.booking_service, request))
            request.page_token = pages[-1].next_page_token
            pages[-1].SerializeToString()
            await asyncio.sleep(0)
        return pages

    async def watch_until_synced(self):
        """Consume a watch until its initial snapshot is complete."""
        subscription = worker_list.Subscription(self.fixture.cluster_cache, self.booking_service)
        while not (await subscription.get_next_response()).synced:
            await asyncio.sleep(0)

    async def run_maintenance_until(self, condition):
        """Run periodic maintenance until `condition()` is true."""
        while not condition():
            self.booking_service.collect_expired()
            await asyncio.sleep(0)


def measure_longest_iteration(fixture, workload, read_meter):
    """Run `workload`, and return the largest increase of `read_meter()` within one event loop iteration."""

    async def measure_iterations():
        handlers = RpcHandlers(fixture)
        max_increase = 0
        task = asyncio.create_task(workload(handlers))
        while not task.done():
            before = read_meter()
            await asyncio.sleep(0)
            max_increase = max(max_increase, read_meter() - before)
        handlers.booking_service.stop()
        handlers.committer.close()
        task.result()
        return max_increase

    return asyncio.run(measure_iterations())


def _build_ledger(worker_count, workers_per_node=1, **rules):
    fixture = LedgerFixture(**rules)
    for first_index in range(0, worker_count, workers_per_node):
        fixture.add_workers(
            f"node-{first_index}", *(f"w{index}" for index in range(first_index, first_index + workers_per_node))
        )
    return fixture


def _restart_ledger(fixture):
    """Restart the ledger, which discards the cached peaks and indexes, and return the fixture."""
    fixture.commit()
    fixture.restart()
    fixture.commit()
    return fixture


def _build_repeating_scenario(worker_count, periods, expected_reason):
    fixture = _build_ledger(worker_count)
    for index in range(worker_count):
        for period_index, period in enumerate(periods):
            # Each booking occupies a different second of every five, so no two overlap.
            times = {"start": MIDNIGHT + 1000 * period_index, "duration": 1000, "period": period}
            fixture.book(f"job-{index}-{period_index}", 5000, worker=f"w{index}", **times)

    async def run_workload(handlers):
        assert await handlers.book(4000) is expected_reason
        assert not any(worker.overcommitted for page in await handlers.list_pages() for worker in page.workers)
        await handlers.watch_until_synced()

    return _restart_ledger(fixture), run_workload


def build_minutely_and_weekly_scenario(worker_count):
    """Combine periods of a minute and a week on every worker."""
    return _build_repeating_scenario(min(worker_count, 200), (MINUTE, MINUTE, WEEK), BookingRefusalReason.NO_ROOM)


def build_long_hyperperiod_scenario(worker_count):
    """Combine periods with a large least common multiple."""
    return _build_repeating_scenario(
        min(worker_count, 200) // 20, (70_000, 75_000, 80_000, 135_000), BookingRefusalReason.NO_ROOM
    )


def build_too_many_occurrences_scenario(worker_count):
    """Exceed the step budget of the quota check."""
    fixture = _build_ledger(2, quotas={"*": build_quota(100, 50)})
    for index in range(20):
        fixture.book(f"often-{index}", 100, duration=1000 + index, period=MINUTE)
    fixture.book("weekly", 100, duration=HOUR, period=WEEK)

    async def run_workload(handlers):
        assert await handlers.book(7990) is BookingRefusalReason.TOO_COMPLEX

    return _restart_ledger(fixture), run_workload


def build_uniform_load_scenario(worker_count):
    """Spread the load evenly, so that the search for the largest window can prune nothing."""
    node_count = worker_count // 100
    fixture = _build_ledger(node_count)
    for index in range(2 * worker_count):
        fixture.book(f"job-{index}", node_count, start=MIDNIGHT + index * MINUTE, duration=MINUTE // 2)
    fixture.rules = LedgerFixture(quotas={"*": build_quota(100, 1, HOUR)}).rules

    async def run_workload(handlers):
        assert await handlers.book(node_count * 159 // 2) in (None, BookingRefusalReason.TOO_COMPLEX)

    return _restart_ledger(fixture), run_workload


def build_future_bookings_scenario(worker_count):
    """Put 999 future bookings on each worker of one node."""
    workers_per_node = min(8, worker_count // 200)
    fixture = _build_ledger(workers_per_node, workers_per_node)
    for index in range(workers_per_node * 999):
        times = {
            "start": MIDNIGHT + index // workers_per_node * MINUTE,
            "duration": MINUTE,
            "period": DAY if index % 10 == 0 else None,
        }
        fixture.book(f"job-{index}", 4000 // workers_per_node, worker=f"w{index % workers_per_node}", **times)

    async def run_workload(handlers):
        assert await handlers.book(4000 // workers_per_node) is None
        assert (
            sum(len(worker.bookings) for page in await handlers.list_pages(detail=True) for worker in page.workers)
            > 999
        )

    return _restart_ledger(fixture), run_workload


def build_cold_cache_scenario(worker_count):
    """Make the first calls, which build the indexes."""

    async def run_workload(handlers):
        assert await handlers.book(8000) is BookingRefusalReason.NO_ROOM
        assert (
            await handlers.book(8000, start_time={"seconds": (MIDNIGHT + HOUR) // 1000}) is BookingRefusalReason.NO_ROOM
        )
        assert sum(len(page.workers) for page in await handlers.list_pages()) == len(
            handlers.fixture.cluster_cache.registrations
        )
        assert [len(page.workers) for page in await handlers.list_pages(worker="w1")] == [1]
        await handlers.watch_until_synced()

    fixture = _build_ledger(worker_count, 3)
    fixture.commit()
    return fixture, run_workload


def build_mass_expiry_scenario(worker_count):
    """Shift the wall clock, and then let all bookings expire together."""
    fixture = _build_ledger(worker_count // 50, quotas={"*": build_quota(100, 100)})
    for index in range(2 * worker_count):
        fixture.book(f"job-{index}", 1, start=MIDNIGHT - index, duration=12 * HOUR + index)
        fixture.now += 1
    fixture.commit()

    async def run_workload(handlers):
        fixture.clock_skew = HOUR
        handlers.booking_service.collect_expired()
        fixture.now += SKEW_DEBOUNCE_MILLISECONDS
        assert await handlers.book(1, duration={"seconds": 1}) is None
        fixture.now += 12 * HOUR
        await handlers.run_maintenance_until(
            lambda: not fixture.ledger.bookings and len(fixture.ledger.tenant_usage.history) < 1500
        )
        fixture.now += 2 * DAY
        await handlers.run_maintenance_until(lambda: not fixture.ledger.tenant_usage.history)

    return fixture, run_workload


def build_deregistration_scenario(worker_count):
    """Deregister a worker that has 1000 bookings."""
    fixture = _build_ledger(1, quotas={"*": build_quota(100, 100)})
    for index in range(1000):
        fixture.book(f"job-{index}", 1)
    fixture.advance_time(MINUTE)
    fixture.commit()

    async def run_workload(handlers):
        fixture.remove_worker("w0")
        assert not fixture.ledger.bookings

    return fixture, run_workload


SCENARIOS = [
    build_minutely_and_weekly_scenario,
    build_long_hyperperiod_scenario,
    build_too_many_occurrences_scenario,
    build_uniform_load_scenario,
    build_future_bookings_scenario,
    build_cold_cache_scenario,
    build_mass_expiry_scenario,
    build_deregistration_scenario,
]
