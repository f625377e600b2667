"""Concurrent clients that compete for the remaining capacity, also during a restart_registry of the registry."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

import grpc

from capacity_agent.bookings.messages import extract_refusal
from capacity_agent.wire.v1 import admission_pb2 as pb
from capacity_agent.wire.v1.admission_pb2_grpc import AdmissionServiceStub
from tests.bookings.client import Scheduler, build_sidecars, run_registry_with_workers
from tests.support.environment import DIRECT_CHANNEL_OPTIONS
from tests.support.processes import wait_until
from tests.support.simulated_sidecar import run_simulated_sidecars

WORKER_COUNT = 4
SHARE_MILLICORES = 4000
CLIENT_COUNT = 8


class ConcurrentClient:
    """Books, resizes and releases its own IDs. After a call without a response, the client switches to new IDs."""

    def __init__(self, number, addresses, stop):
        self.number = number
        self.addresses = addresses
        self.stop = stop
        self.random = Random(number)
        self.acknowledged = {}
        self.unacknowledged = {}
        self.outcomes = Counter()

    def run(self):
        """Send requests until `stop` is set, reconnecting after each UNAVAILABLE status."""
        while not self.stop.is_set():
            with grpc.insecure_channel(self.random.choice(self.addresses), DIRECT_CHANNEL_OPTIONS) as channel:
                try:
                    stub = AdmissionServiceStub(channel)
                    stub.ListWorkers(pb.ListWorkersRequest(), 30)
                    while not self.stop.is_set():
                        self.send_request(stub)
                except grpc.RpcError as error:
                    if error.code() is not grpc.StatusCode.UNAVAILABLE:
                        raise
            time.sleep(0.05)

    def send_request(self, stub):
        """Send one random Book or Release request, and record the outcome."""
        booking_id = f"{self.number}-{len(self.unacknowledged)}-{self.random.randrange(4)}"
        cpu = self.random.choice([None, 300, 700, 1500])
        self.unacknowledged[booking_id] = cpu
        try:
            if cpu is None:
                stub.Release(pb.ReleaseRequest(id=booking_id), 30)
                self.acknowledged.pop(booking_id, None)
            else:
                booking = stub.Book(pb.BookRequest(id=booking_id, cpu=f"{cpu}m", memory="1Mi"), 30).booking
                self.acknowledged[booking_id] = booking
            self.outcomes["done"] += 1
        except grpc.RpcError as error:
            if extract_refusal(error) is None:
                raise
            self.outcomes["refused"] += 1
        del self.unacknowledged[booking_id]


def run_with_faults(addresses, *faults):
    """Inject each fault under load, and check the bookings. A fault returns a Scheduler of the active registry."""
    stop = threading.Event()
    clients = [ConcurrentClient(number, addresses, stop) for number in range(CLIENT_COUNT)]

    def wait_for_contention():
        def count_outcomes(outcome):
            return sum(client.outcomes[outcome] for client in clients)

        success_count = count_outcomes("done")
        refusal_count = count_outcomes("refused")
        wait_until(
            lambda: count_outcomes("done") > success_count + 150 and count_outcomes("refused") > refusal_count + 20,
            "contention",
            interval=0.01,
        )

    with ThreadPoolExecutor(CLIENT_COUNT) as executor:
        futures = [executor.submit(client.run) for client in clients]
        try:
            for inject_fault in faults:
                wait_for_contention()
                scheduler = inject_fault()
                assert_not_overbooked(scheduler)
                scheduler.wait_for_workers(WORKER_COUNT)
            wait_for_contention()
        finally:
            stop.set()
            for future in futures:
                future.result()
    assert_not_overbooked(scheduler)
    assert_acknowledged_are_stored(scheduler.list_bookings(), clients)


def assert_not_overbooked(scheduler):
    booked = [sum(booking.cpu.minimum for booking in worker.bookings) for worker in scheduler.list_workers(detail=True)]
    assert len(booked) == WORKER_COUNT
    assert max(booked) <= SHARE_MILLICORES


def assert_acknowledged_are_stored(stored, clients):
    """Assert that `stored` equals the acknowledged bookings, except for calls that got no response."""
    acknowledged = {key: booking for client in clients for key, booking in client.acknowledged.items()}
    unacknowledged = {key: cpu for client in clients for key, cpu in client.unacknowledged.items()}
    assert unacknowledged
    for key in stored.keys() | acknowledged.keys():
        if stored.get(key) != acknowledged.get(key):
            assert (stored[key].cpu.minimum if key in stored else None) == unacknowledged[key]


def test_concurrent_bookings_fill_capacity_exactly(host):
    with (
        run_registry_with_workers(host, "--quota", "batch=25,25", node_count=2, workers_per_node=2) as scheduler,
        ThreadPoolExecutor(32) as executor,
    ):
        in_quota = Counter(
            executor.map(lambda index: scheduler.get_refusal_reason(f"batch-{index}", tenant="batch"), range(100))
        )
        assert in_quota == {None: 8, "QUOTA_INSTANT": 92}
        assert Counter(executor.map(lambda index: scheduler.get_refusal_reason(f"job-{index}"), range(100))) == {
            None: 24,
            "NO_ROOM": 76,
        }
        assert [worker.booked.cpu_milli for worker in scheduler.list_workers()] == [SHARE_MILLICORES] * WORKER_COUNT


def test_no_overbooking_across_sigkill(host, database):
    with run_registry_with_workers(host, "--database", database, node_count=2, workers_per_node=2) as scheduler:

        def restart_registry():
            scheduler.registry.restart().wait_until_ready()
            scheduler.reconnect()
            return scheduler

        run_with_faults([scheduler.registry.address], restart_registry)


def test_no_overbooking_across_failover(host, postgres):
    url = postgres.create_database()
    first = host.start_registry("--database", url)
    second = host.start_registry("--database", url, wait=False)
    second.wait_for_record("registry.standby")

    def fail_over():
        first.kill()
        return Scheduler(second.wait_until_ready(), host.exit_stack)

    with run_simulated_sidecars(build_sidecars(first.address, second.address, node_count=2, workers_per_node=2)):
        Scheduler(first, host.exit_stack).wait_for_workers(WORKER_COUNT, SHARE_MILLICORES)
        run_with_faults([first.address, second.address], fail_over)
