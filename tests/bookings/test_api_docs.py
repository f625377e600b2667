"""The examples of docs/api.md run, and its tables match the code."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from capacity_agent.bookings import clock
from capacity_agent.bookings.intervals.work_budget import MAX_STEPS
from capacity_agent.bookings.placement.placement import MAX_SEARCHED_WORKERS
from capacity_agent.bookings.quota import tenant_usage
from capacity_agent.registry.rpc import operator_service, worker_list
from capacity_agent.wire.v1 import admission_pb2, registry_pb2
from tests.support.binaries import require_binary
from tests.support.processes import COMMAND, REPO, build_clean_environment

API_DOCS = (REPO / "docs/api.md").read_text()
CLI_EXAMPLE, GRPCURL_EXAMPLE, PYTHON_EXAMPLE = re.findall(r"^```\w+\n(.*?)^```", API_DOCS, re.DOTALL | re.MULTILINE)


def run_example(scheduler, *argv, binary_directory=Path(COMMAND).parent):
    """Run `argv`, check that the command succeeds and leaves no booking, and return its output."""
    environment = build_clean_environment(REGISTRY=scheduler.registry.address, no_proxy="127.0.0.1")
    environment["PATH"] = f"{binary_directory}:{environment['PATH']}"
    result = subprocess.run(
        argv, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=60
    )
    assert result.returncode == 0, result.stdout
    assert scheduler.list_bookings() == {}, result.stdout
    return result.stdout


def test_cli_example(scheduler):
    output = run_example(scheduler, "sh", "-ec", CLI_EXAMPLE)
    assert output == "booked job-1 on w0-0: 500m CPU and 512Mi memory\nreleased job-1\n"


def test_grpcurl_example(scheduler):
    output = run_example(
        scheduler, "sh", "-ec", GRPCURL_EXAMPLE, binary_directory=Path(require_binary("grpcurl")).parent
    )
    for part in ('"minimum": "500"', '"cpu_milli": "500"', '"released": true', '"OBSTACLE_UNSIZED"', "refused: it"):
        assert part in output


def test_python_example(scheduler):
    assert run_example(scheduler, sys.executable, "-c", PYTHON_EXAMPLE).splitlines() == [
        "w0-0 has 4000m",
        "w0-1 has 4000m",
        "booked 500m on w0-0",
        "OBSTACLE_NO_ROOM: 4000m is free",
    ]


@pytest.mark.parametrize("module", [admission_pb2, registry_pb2])
def test_every_rpc_is_documented(module):
    ((name, service),) = module.DESCRIPTOR.services_by_name.items()
    section = API_DOCS.partition(f"\n## {name}\n")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE)) == set(service.methods_by_name)


def test_every_refusal_reason_is_documented():
    reasons = re.findall(r"^\| `(OBSTACLE_\w+)` \|", API_DOCS, re.MULTILINE)
    assert ["OBSTACLE_UNSPECIFIED", *reasons] == admission_pb2.Obstacle.keys()


def test_documented_limits_match_constants():
    for text in (
        f"{worker_list.DEFAULT_PAGE_SIZE} workers by default, {worker_list.MAX_PAGE_SIZE:,} at most",
        f"and {worker_list.MAX_DETAILED_PAGE_SIZE} with `detail`",
        f"{operator_service.CALLS_PER_SECOND:,} calls a second after a burst of {operator_service.CALL_BURST:,}",
        f"and {operator_service.MAX_WATCHES} watches",
        f"| {MAX_STEPS:,} steps",
        f"| {tenant_usage.MAX_TENANTS:,} |",
        f"newest {tenant_usage.EXACT_ENTRIES_PER_BUCKET * tenant_usage.MAX_BUCKETS_PER_WINDOW} are kept",
        f"has lasted {clock.SKEW_DEBOUNCE_MILLISECONDS // 1000} s",
        f"| {MAX_SEARCHED_WORKERS} a call",
    ):
        assert text in API_DOCS
