"""`capacity-agent book` and `release`."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.processes import reserve_port, run_cli

SIZE_FLAGS = ["--cpu", "500m", "--memory", "1Gi"]


def test_book_update_and_release(scheduler):
    steps = [
        (["book", "job", *SIZE_FLAGS, "--worker", "w0-1"], "booked job on w0-1: 500m CPU and 1Gi memory\n"),
        (["book", "job", "--cpu", "2+", "--memory", "512Mi-1Gi"], "booked job on w0-1: 2000m CPU and 512Mi memory\n"),
        (["release", "job"], "released job\n"),
        (["release", "job"], "there is no booking job\n"),
    ]
    for args, expected_output in steps:
        result = scheduler.registry.run_cli(*args)
        assert result.returncode == 0
        assert result.stdout == expected_output
        assert result.stderr == ""


def test_json_output_has_times_and_omits_unset_maximum(scheduler):
    start = datetime.now(UTC).replace(microsecond=0) + timedelta(days=2)
    times = ["--start", start.isoformat(), "--duration", "1h30m", "--period", "1d"]
    result = scheduler.registry.run_cli(
        "book", "job", "--cpu", "1e-3+", "--memory", "1Ki", "--tenant", "x", *times, "-o", "json"
    )
    booking = json.loads(result.stdout)["booking"]
    assert booking["cpu"] == {"minimum": "1"}
    assert booking["memory"] == {"minimum": "1024", "maximum": "1024"}
    assert booking["tenant"] == "x"
    assert booking["period"] == "86400s"
    actual_times = [datetime.fromisoformat(booking[key]) for key in ("start_time", "end_time")]
    assert actual_times == [start, start + timedelta(minutes=90)]
    assert json.loads(scheduler.registry.run_cli("release", "job", "-o", "json").stdout) == {"released": True}


@pytest.mark.parametrize(
    ("args", "reason", "expected_message"),
    [
        ([], "OBSTACLE_UNSIZED", "no size for CPU and memory"),
        (["--cpu", "5", "--memory", "1Gi"], "OBSTACLE_NO_ROOM", "the closest match has 4000m CPU and 4Gi memory free"),
        ([*SIZE_FLAGS, "--worker", "nobody"], "OBSTACLE_WORKER_UNKNOWN", "no worker 'nobody'"),
    ],
)
def test_refusal_exits_78_with_reason(scheduler, args, reason, expected_message):
    result = scheduler.registry.run_cli("book", "job", *args, "-o", "json")
    assert result.returncode == 78
    assert json.loads(result.stdout)["refusal"]["reason"] == reason
    assert expected_message in result.stderr


@pytest.mark.parametrize(
    ("args", "exit_code", "expected_message"),
    [
        (["book", *SIZE_FLAGS], 2, "ID"),
        (["release", ""], 2, "ID is empty"),
        (["book", "two\nlines", *SIZE_FLAGS], 2, "printable"),
        (["book", "job", "--cpu", "lots"], 2, "--cpu: 'lots' is not a quantity"),
        (["book", "job", "--memory", "2Gi-1Gi"], 2, "--memory: invalid range '2Gi-1Gi'"),
        (["book", "job", *SIZE_FLAGS, "--start", "2030-01-02T15:00"], 2, "--start"),
        (["book", "job", *SIZE_FLAGS, "--duration", "soon"], 2, "--duration"),
        (["book", "job", *SIZE_FLAGS, "--period", "1d"], 65, "come with a duration"),
        (["book", "job", *SIZE_FLAGS, "--start", "9998-01-01T00:00Z"], 65, "within ten years"),
    ],
)
def test_invalid_input_is_reported_without_booking(scheduler, args, exit_code, expected_message):
    result = scheduler.registry.run_cli(*args)
    assert result.returncode == exit_code
    assert result.stdout == ""
    assert scheduler.list_bookings() == {}
    assert expected_message in result.stderr


def test_unavailable_registry_exits_69_unless_fallback_responds(scheduler):
    closed_address = f"127.0.0.1:{reserve_port()}"
    result = run_cli("release", "job", "--registry", closed_address)
    assert result.returncode == 69
    assert closed_address in result.stderr
    assert (
        run_cli("book", "job", *SIZE_FLAGS, "--registry", f"{closed_address},{scheduler.registry.address}").returncode
        == 0
    )
