"""The registry's CPU time for bookings and listings, compared with a no-op call, and its longest event loop steps."""

import asyncio
import gc
import itertools
import os
import subprocess
import termios
import time
from collections import defaultdict
from contextlib import AsyncExitStack, asynccontextmanager
from random import Random
from types import SimpleNamespace

import grpc
import uvloop

from benchmarks.measurements import read_cpu_seconds, start_noop_server
from capacity_agent.bookings.intervals.timeline import Timeline
from capacity_agent.bookings.intervals.usage_interval import UsageInterval
from capacity_agent.bookings.intervals.work_budget import WorkBudget
from capacity_agent.bookings.metrics import BookingMetrics
from capacity_agent.core.model.identity import SidecarInstance
from capacity_agent.core.resources.amounts import RESOURCES, ZERO
from capacity_agent.registry.metrics import Metrics
from capacity_agent.registry.process_tuning import GC_THRESHOLDS
from capacity_agent.registry.storage.database import Database
from capacity_agent.telemetry.metric_registry import MetricRegistry
from capacity_agent.wire.registration_requests import encode_identity, encode_instance
from capacity_agent.wire.transport import MAX_CALLS_PER_CONNECTION
from capacity_agent.wire.v1 import admission_pb2
from capacity_agent.wire.v1.admission_pb2_grpc import AdmissionServiceStub
from capacity_agent.wire.v1.registry_pb2 import WatchNodeRequest
from capacity_agent.wire.v1.registry_pb2_grpc import RegistryServiceStub
from tests.bookings import worst_case_scenarios
from tests.bookings.ledger_fixture import DAY, HOUR, MI, MINUTE, LedgerFixture, build_quota
from tests.support.environment import DIRECT_CHANNEL_OPTIONS, ProcessEnvironment
from tests.support.processes import COMMAND, build_clean_environment

_ROUND_COUNT = 3
_CALL_COUNT = 1000
_WORKERS_PER_NODE = 3
_WATCH_SECONDS = 10
# The number of active bookings of each of two tenants. Each tenant has as many history entries.
_BOOKING_COUNTS = {"few": 0, "many": 20_000}
_CLIENT_LABELS = {1: "1 client", 32: "32 clients"}
_LOOSE_TENANT = "loose"
_TIGHT_TENANT = "tight"

# For each kind of call, its differences from a small booking of one hour, and its expected status code.
_OK = grpc.StatusCode.OK
_EXHAUSTED = grpc.StatusCode.RESOURCE_EXHAUSTED
_BASIC_CALLS = {"Book": ({}, _OK), "Book with a quota": ({"tenant": _LOOSE_TENANT}, _OK)}
_NEAR_LIMIT_CALLS = {
    "Book within 2% of the average quota": ({"tenant": _TIGHT_TENANT}, _OK),
    "refusal for capacity": ({"cpu": "8"}, _EXHAUSTED),
    "refusal for the average quota": (
        {"tenant": _TIGHT_TENANT, "cpu": "8", "duration": {"seconds": 43_200}},
        _EXHAUSTED,
    ),
}


def run_benchmark(worker_count, directory, create_database=None):
    """Return one sample for each round. The database is SQLite, unless `create_database` returns another's URL."""
    results = defaultdict(list)
    for label, booking_count in _BOOKING_COUNTS.items():
        environment = ProcessEnvironment(directory / label)
        environment.directory.mkdir(parents=True)
        database_url = create_database() if create_database else f"sqlite:///{environment.directory}/registry.db"
        watch_requests, tight_percentage = _populate_database(database_url, worker_count, booking_count)
        quota_flags = ["--quota", f"{_LOOSE_TENANT}=75,25", "--quota", f"{_TIGHT_TENANT}=75,{tight_percentage:.9f}"]
        with environment.exit_stack:
            registry = environment.start_registry("--database", database_url, "--grace-period", "1h", *quota_flags)
            benchmark = _BookingBenchmark(environment, registry, label=label, results=results)
            uvloop.run(benchmark.run_measurements(watch_requests))
    return results | _measure_longest_steps(worker_count)


def _measure_longest_steps(worker_count):
    """Return the largest CPU time of one event loop iteration, with the registry's handlers in this process."""
    results = defaultdict(list)
    original_thresholds = gc.get_threshold()
    gc.set_threshold(*GC_THRESHOLDS)
    for build_scenario in worst_case_scenarios.SCENARIOS * _ROUND_COUNT:
        fixture, workload = build_scenario(worker_count)
        gc.collect()
        name = build_scenario.__name__.removeprefix("build_").removesuffix("_scenario").replace("_", " ")
        seconds = worst_case_scenarios.measure_longest_iteration(fixture, workload, time.thread_time)
        results[f"longest step: {name} (ms)"].append(1000 * seconds)
        if build_scenario is worst_case_scenarios.build_cold_cache_scenario:
            # The gauges are read on another thread, which can block the loop only through the GIL.
            seconds = worst_case_scenarios.measure_longest_iteration(fixture, _read_gauges, time.perf_counter)
            results["longest step: while the gauges are read (ms of wall time)"].append(1000 * seconds)
    gc.set_threshold(*original_thresholds)
    return results


async def _read_gauges(calls):
    metric_registry = MetricRegistry()
    Metrics(metric_registry).active_cache = calls.fixture.cluster_cache
    BookingMetrics(metric_registry).ledger = calls.fixture.ledger
    await asyncio.to_thread(lambda: [list(observe()) for *_, observe in metric_registry.gauges])


def _populate_database(url, worker_count, booking_count):
    """Store workers and a day of bookings. Return their watch requests, and a quota 2% above the tight tenant's use."""
    fixture = LedgerFixture(time.time_ns() // 10**6 - 23 * HOUR, quotas={"*": build_quota(100, 100)})
    for indexes in itertools.batched(range(worker_count), _WORKERS_PER_NODE, strict=False):
        fixture.add_workers(f"node-{indexes[0]}", *(f"worker-{index}" for index in indexes))
    random = Random(0)
    phases = ("expired", 22 * HOUR, (MINUTE, HOUR)), ("active", HOUR, (2 * HOUR, 12 * HOUR))
    for phase, phase_duration, duration_range in phases:
        for index in range(booking_count):
            fixture.advance_time(phase_duration // booking_count)
            for tenant in (_LOOSE_TENANT, _TIGHT_TENANT):
                duration = random.randint(*duration_range)
                fixture.book(f"{tenant}-{phase}-{index}", 10, 8 * MI, tenant=tenant, duration=duration)
    database = Database(url, lease=600)
    database.acquire()
    database.write(fixture.journal.take_pending())
    database.release()
    watch_requests = [
        WatchNodeRequest(
            identity=encode_identity(registration.request.identity),
            run=encode_instance(SidecarInstance(registration.request.instance.id, registration.epoch)),
            running=True,  # bypasses the registration queue
        )
        for registration in fixture.cluster_cache.registrations.values()
    ]
    return watch_requests, 102 * _compute_average_usage(fixture, _TIGHT_TENANT)


def _compute_average_usage(fixture, tenant):
    """Return the largest fraction of a resource that `tenant` uses on average over any window of one day."""
    ledger = fixture.ledger
    intervals = [booking.interval for booking in ledger.bookings.values() if booking.request.tenant == tenant]
    intervals += [entry.interval for entry in ledger.tenant_usage.history.values() if entry.tenant == tenant]
    unlimited_budget = WorkBudget(steps_used=-(10**12))
    timeline = Timeline(intervals, unlimited_budget)
    fractions = []
    for resource in RESOURCES:
        areas = timeline.iterate_areas_above(
            resource,
            threshold=-1,
            candidate=UsageInterval(ZERO, fixture.now),
            window=DAY,
            now=fixture.now,
            budget=unlimited_budget,
        )
        fractions.append(max(areas) / (DAY * fixture.cluster_cache.capacity[resource]))
    return max(fractions)


class _BookingBenchmark:
    """Measures one registry. `label` is a key of _BOOKING_COUNTS."""

    def __init__(self, environment, registry, *, label, results):
        self._registry = registry
        self._label = label
        self._results = results
        self._noop_server, self._noop_address = start_noop_server(environment)

    async def run_measurements(self, watch_requests):
        has_bookings = _BOOKING_COUNTS[self._label] > 0
        calls = _BASIC_CALLS | _NEAR_LIMIT_CALLS if has_bookings else _BASIC_CALLS
        async with (
            _open_streams(self._registry.address, watch_requests),
            grpc.aio.insecure_channel(self._registry.address, DIRECT_CHANNEL_OPTIONS) as channel,
            grpc.aio.insecure_channel(self._noop_address, DIRECT_CHANNEL_OPTIONS) as noop_channel,
        ):
            stub = AdmissionServiceStub(channel)
            await asyncio.wait_for(noop_channel.channel_ready(), 60)
            await self._measure_bookings(stub, AdmissionServiceStub(noop_channel), calls)
            await self._measure_listing(stub, len(watch_requests))
            if has_bookings:
                await self._measure_watch(stub)

    async def _measure_bookings(self, stub, noop_stub, calls):
        release_requests = [admission_pb2.ReleaseRequest(id=request.id) for request in _build_requests({})]
        for overrides, expected_code in calls.values():  # The first call builds an index.
            await _send_requests(stub.Book, _build_requests(overrides)[:1], expected_code=expected_code)
        await stub.Release(release_requests[0])
        for client_count, client_label in list(_CLIENT_LABELS.items()) * _ROUND_COUNT:
            for description, (overrides, expected_code) in calls.items():
                requests = _build_requests(overrides)
                noop_calls = _send_requests(noop_stub.Book, requests, client_count=client_count)
                noop_cost = await _measure_cpu_milliseconds(self._noop_server, noop_calls)
                real_calls = _send_requests(stub.Book, requests, client_count=client_count, expected_code=expected_code)
                cost = await _measure_cpu_milliseconds(self._registry, real_calls)
                name = f"{description}, {client_label}, {self._label} bookings"
                self._results[f"no-op call, {client_label} (µs of server CPU)"].append(1000 * noop_cost / _CALL_COUNT)
                self._results[f"{name} (µs of server CPU)"].append(1000 * cost / _CALL_COUNT)
                self._results[f"{name} (x a no-op call)"].append(cost / noop_cost)
                if expected_code is _OK:
                    await _send_requests(stub.Release, release_requests, client_count=32)

    async def _measure_listing(self, stub, worker_count):
        name = f"ListWorkers, every page, {self._label} bookings"
        for _ in range(_ROUND_COUNT):
            start_time = time.perf_counter()
            cost = await _measure_cpu_milliseconds(self._registry, _list_workers(stub, worker_count))
            self._results[f"{name} (ms)"].append(1000 * (time.perf_counter() - start_time))
            self._results[f"{name} (ms of server CPU)"].append(cost)
            start_time = time.perf_counter()
            process = await asyncio.to_thread(self._registry.run_cli, "status")
            process.check_returncode()
            self._results[f"status, {self._label} bookings (ms)"].append(1000 * (time.perf_counter() - start_time))

    async def _measure_watch(self, stub):
        """Measure `status --watch` while nothing changes, and while one booking is made each second."""
        requests_by_name = {"idle": [], "one change a second": _build_requests({})[:_WATCH_SECONDS]}
        async with _run_status_watch(self._registry) as watch_process:
            processes = {"client": watch_process, "server": self._registry}
            for name, requests in requests_by_name.items():
                start_cpu = {role: read_cpu_seconds(process) for role, process in processes.items()}
                for second in range(_WATCH_SECONDS):
                    await _send_requests(stub.Book, requests[second : second + 1])
                    await asyncio.sleep(1)
                for role, process in processes.items():
                    cost = 1000 * (read_cpu_seconds(process) - start_cpu[role]) / _WATCH_SECONDS
                    self._results[f"status --watch, {name} (ms of {role} CPU a second)"].append(cost)


@asynccontextmanager
async def _open_streams(address, watch_requests):
    """Keep each worker's stream open, which makes the worker bookable. Streams share connections to save files."""
    async with AsyncExitStack() as stack:
        open_calls = []
        for batch in itertools.batched(watch_requests, MAX_CALLS_PER_CONNECTION, strict=False):
            channel = await stack.enter_async_context(grpc.aio.insecure_channel(address, DIRECT_CHANNEL_OPTIONS))
            stub = RegistryServiceStub(channel)
            calls = [stub.WatchNode(request) for request in batch]
            open_calls += calls  # A call is cancelled when it is garbage collected.
            await asyncio.gather(*(call.read() for call in calls))
        yield


@asynccontextmanager
async def _run_status_watch(registry):
    """Run `status --watch` on a pseudoterminal, and yield its process after its first output."""
    primary_fd, terminal_fd = os.openpty()
    termios.tcsetwinsize(terminal_fd, (50, 120))
    argv = [COMMAND, "status", "--watch", *registry.client_flags]
    popen = subprocess.Popen(argv, stdout=terminal_fd, env=build_clean_environment())
    os.close(terminal_fd)
    has_output = asyncio.Event()

    def discard_output():
        if os.read(primary_fd, 1 << 16):
            has_output.set()

    loop = asyncio.get_running_loop()
    loop.add_reader(primary_fd, discard_output)
    try:
        await asyncio.wait_for(has_output.wait(), 60)
        yield SimpleNamespace(popen=popen)
    finally:
        loop.remove_reader(primary_fd)
        popen.kill()
        popen.wait()
        os.close(primary_fd)


def _build_requests(overrides):
    fields = {"cpu": "10m", "memory": "8Mi", "duration": {"seconds": 3600}} | overrides
    return [admission_pb2.BookRequest(id=f"job-{index}", **fields) for index in range(_CALL_COUNT)]


async def _send_requests(method, requests, *, client_count=1, expected_code=_OK):
    remaining_requests = iter(requests)

    async def run_client():
        for request in remaining_requests:
            call = method(request, timeout=60)
            if await call.code() is not expected_code:
                raise RuntimeError(f"expected {expected_code.name}, got {await call.code()}: {await call.details()}")

    await asyncio.gather(*(run_client() for _ in range(client_count)))


async def _list_workers(stub, expected_count):
    request = admission_pb2.ListWorkersRequest(page_size=5000)
    bookable_count = 0
    while True:
        page = await stub.ListWorkers(request, timeout=60)
        bookable_count += sum(worker.bookable for worker in page.workers)
        if not page.next_page_token:
            break
        request.page_token = page.next_page_token
    if bookable_count != expected_count:
        raise RuntimeError(f"only {bookable_count} of {expected_count} workers are bookable")


async def _measure_cpu_milliseconds(server, awaitable):
    start_cpu = read_cpu_seconds(server)
    await awaitable
    return 1000 * (read_cpu_seconds(server) - start_cpu)
