"""Book and Release, through gRPC."""

import time

import pytest
from grpc import StatusCode

from capacity_agent.bookings.messages import extract_refusal
from capacity_agent.wire.v1 import admission_pb2 as pb
from tests.bookings.client import Scheduler, build_sidecars, run_registry_with_workers
from tests.bookings.ledger_fixture import GI, MI
from tests.support.processes import wait_until
from tests.support.simulated_sidecar import SimulatedSidecar, build_pod_identity, run_simulated_sidecars


def get_amounts(message):
    return message.cpu_milli, message.memory_bytes


def test_booking_preserves_sizes_and_unset_fields(scheduler):
    booking = scheduler.book("job", "2+", "512Mi-1Gi", worker="w0-1")
    assert booking.cpu == pb.Size(minimum=2000)
    assert booking.memory == pb.Size(minimum=512 * MI, maximum=GI)
    assert booking.worker == "w0-1"
    assert booking.node == "node-0"
    assert booking.tenant == "default"
    assert not any([booking.cpu.HasField("maximum"), booking.HasField("end_time"), booking.HasField("period")])
    assert scheduler.list_bookings() == {"job": booking}
    assert [(get_amounts(worker.booked), worker.booking_count) for worker in scheduler.list_workers()] == [
        ((0, 0), 0),
        ((2000, 512 * MI), 1),
    ]
    assert scheduler.release("job") is True
    assert scheduler.release("job") is False
    assert scheduler.list_bookings() == {}


def test_booking_times_have_millisecond_precision(scheduler):
    start = {"seconds": int(time.time()) + 3600, "nanos": 123_456_789}
    booking = scheduler.book("job", start_time=start, duration={"seconds": 60}, period={"seconds": 86_400})
    start_milliseconds = start["seconds"] * 1000 + 123
    times = booking.start_time, booking.end_time, booking.period
    assert [value.ToMilliseconds() for value in times] == [start_milliseconds, start_milliseconds + 60_000, 86_400_000]


def test_booking_expires(scheduler):
    scheduler.book("job", "4", worker="w0-0", duration={"nanos": 50_000_000})
    wait_until(lambda: not scheduler.list_bookings())
    assert scheduler.get_refusal_reason("next", "4", worker="w0-0") is None


@pytest.mark.parametrize(
    ("request_fields", "code", "reason", "requested", "free"),
    [
        ({"cpu": ""}, StatusCode.INVALID_ARGUMENT, "unsized", (0, MI), None),
        ({"memory": "0+"}, StatusCode.INVALID_ARGUMENT, "unsized", (500, 0), None),
        ({"cpu": "4001m"}, StatusCode.RESOURCE_EXHAUSTED, "no_room", (4001, MI), (4000, 4 * GI)),
        ({"memory": "5Gi", "worker": "w0-0"}, StatusCode.RESOURCE_EXHAUSTED, "no_room", (500, 5 * GI), (4000, 4 * GI)),
        ({"worker": "nobody"}, StatusCode.NOT_FOUND, "worker_unknown", (500, MI), None),
        ({"cpu": "7", "tenant": "batch"}, StatusCode.RESOURCE_EXHAUSTED, "quota_instant", (7000, MI), (6000, 6 * GI)),
        ({"cpu": "3", "tenant": "batch"}, StatusCode.RESOURCE_EXHAUSTED, "quota_average", (3000, MI), (2000, 2 * GI)),
    ],
)
def test_refusal_reports_reason_requested_and_free(scheduler, request_fields, code, reason, requested, free):
    old_booking = scheduler.book("job")
    error = scheduler.get_book_error("job", **request_fields)
    refusal = extract_refusal(error)
    assert error.code() == code
    assert refusal.reason == pb.Obstacle.Value(f"OBSTACLE_{reason.upper()}")
    assert get_amounts(refusal.asked) == requested
    assert (get_amounts(refusal.free) if refusal.HasField("free") else None) == free
    record = scheduler.registry.get_records("booking.refused")[-1]
    assert record["booking"] == "job"
    assert record["reason"] == reason
    assert record["message"] == error.details()
    assert tuple(record["asked"].values()) == requested
    assert (record["free"] and tuple(record["free"].values())) == free
    assert scheduler.list_bookings() == {"job": old_booking}


def test_max_bookings_flag_limits_count(scheduler):
    reasons = [scheduler.get_refusal_reason(f"job-{index}", "1m") for index in range(7)]
    assert reasons == [None] * 6 + ["COUNT_LIMIT"]


@pytest.mark.parametrize(
    ("booking_id", "fields", "expected_message"),
    [
        ("", {}, "id must be 1 to 253"),
        ("x" * 254, {}, "id must be 1 to 253"),
        ("job", {"tenant": "two\nlines"}, "tenant must be"),
        ("job", {"cpu": "lots"}, "cpu: 'lots' is not a quantity"),
        ("job", {"memory": "2Gi-1Gi"}, "memory: invalid range '2Gi-1Gi'"),
        ("job", {"duration": {}}, "duration must be"),
        ("job", {"duration": {"seconds": 2**63 - 1}}, "duration must be"),
        ("job", {"start_time": {"seconds": -(2**63)}}, "within ten years"),
        ("job", {"period": {}}, "period must"),
    ],
)
def test_malformed_request_is_invalid_argument(scheduler, booking_id, fields, expected_message):
    error = scheduler.get_book_error(booking_id, **fields)
    assert error.code() == StatusCode.INVALID_ARGUMENT
    assert extract_refusal(error) is None
    assert scheduler.list_bookings() == {}
    assert expected_message in error.details()


def test_default_size_is_applied_returned_and_logged_once(host):
    with run_registry_with_workers(host, "--default-cpu", "250m+", "--default-memory", "1Gi") as scheduler:
        for _ in ("first attempt", "retry"):
            booking = scheduler.book("job", "", "")
        assert booking.cpu == pb.Size(minimum=250)
        assert booking.memory == pb.Size(minimum=GI, maximum=GI)
        assert booking.cpu_defaulted is True
        assert booking.memory_defaulted is True
        updated = scheduler.book("job", "1", "")
        assert updated.cpu.minimum == 1000
        assert updated.cpu_defaulted is False
        assert updated.memory_defaulted is True
        scheduler.book("sized")
        logged = [
            (record["asked"], record["defaulted"]) for record in scheduler.registry.get_records("booking.defaulted")
        ]
        assert logged == [({"cpu": 250, "memory": GI}, ["cpu", "memory"]), ({"cpu": 1000, "memory": GI}, ["memory"])]
        assert "by the registry's default" in scheduler.registry.run_cli("book", "shell").stdout


def test_new_worker_overcommits_existing_worker(host):
    with run_registry_with_workers(host) as scheduler:
        scheduler.book("job", "7")
        with run_simulated_sidecars(build_sidecars(scheduler.registry.address, workers_per_node=2)[1:]):
            scheduler.wait_for_workers(2, 4000)
            assert [(worker.booked.cpu_milli, worker.overcommitted) for worker in scheduler.list_workers()] == [
                (7000, True),
                (0, False),
            ]
            assert scheduler.get_refusal_reason("more", "1001m", worker="w0-1") == "NODE_FULL"
            assert scheduler.book("more", "1").worker == "w0-1"
        scheduler.wait_for_workers(1)
        error = scheduler.get_book_error("late", "1m", worker="w0-1")
        assert error.code() is StatusCode.FAILED_PRECONDITION
        assert extract_refusal(error).reason == pb.OBSTACLE_WORKER_NOT_BOOKABLE


def test_oversubscribed_limits_are_capped_by_node_free_capacity(k8s):
    k8s.add_pod(worker=False, requests={"cpu": "1"})
    pods = [k8s.add_pod(limits={"cpu": "6"}) for _ in range(2)]
    first_worker, second_worker = map(build_pod_identity, pods)
    scheduler = Scheduler(k8s.start_registry(), k8s.exit_stack)
    with run_simulated_sidecars(
        [SimulatedSidecar(identity, scheduler.registry.address) for identity in (first_worker, second_worker)]
    ):
        scheduler.wait_for_workers(2, 6000)
        scheduler.book("job", "6", worker=first_worker.namespaced_name)
        refusal = extract_refusal(scheduler.get_book_error("more", "511m", worker=second_worker.key))
        assert refusal.reason == pb.OBSTACLE_NODE_FULL
        assert refusal.free.cpu_milli == 510
        assert scheduler.book("more", "10m").worker == second_worker.namespaced_name
        k8s.api.delete(pods[1], grace_seconds=600)
        wait_until(lambda: scheduler.get_refusal_reason("last", "10m") or not scheduler.release("last"))
        assert scheduler.get_refusal_reason("last", "10m", worker=second_worker.namespaced_name) is None
