"""The JSON log matches its schema and the documented jq queries. `get_records` validates every line it reads."""

import json
import re
import subprocess

import pytest

from tests.support import builders
from tests.support.binaries import require_binary
from tests.support.environment import ProcessEnvironment
from tests.support.processes import RECORD_SCHEMA, check_record, reserve_port, run_cli
from tests.telemetry.monitoring import MONITORING_DOCS, RUNBOOK

EVENTS = RECORD_SCHEMA["properties"]["event"]["enum"]


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    """The stopped processes of one host, which have logged every capacity.* and booking.* event."""
    environment = ProcessEnvironment(tmp_path_factory.mktemp("story"))
    with environment.exit_stack:
        registry = environment.start_registry("--default-memory", "1Gi")
        waiting = environment.start_sidecar(
            None, "--registry", f"127.0.0.1:{reserve_port()}", "--once", "--timeout", "200ms"
        )
        first = environment.start_sidecar(registry).wait_until_ready()
        for cpu in ("1", "9"):
            registry.run_cli("book", f"cpus-{cpu}", "--cpu", cpu)
        second = environment.start_sidecar(registry).wait_until_ready()
        first.wait_for_capacity(4000)
        refused = environment.start_sidecar(registry, "--on-unlimited", "refuse")
        assert refused.wait() == 78
        assert waiting.wait() == 69
        assert second.terminate() == 0
    return [registry, waiting, first, second, refused]


def test_capacity_and_booking_events_match_schema(processes):
    logged_events = {record["event"] for process in processes for record in process.get_records()}
    assert logged_events >= {event for event in EVENTS if event.startswith(("capacity.", "booking."))}


def test_explain_and_audit_output_matches_schema(tmp_path):
    misconfigured_pod = builders.build_pod("two")
    misconfigured_pod["metadata"]["annotations"] = {"capacity-agent/container": "nope"}
    dump = builders.write_dump(
        tmp_path / "dump.json", builders.build_node(), builders.build_pod("one"), misconfigured_pod
    )
    records = json.loads(run_cli("audit", "--cluster", dump, "-o", "json").stdout)["workers"]
    records.append(
        json.loads(run_cli("explain", "default/one", "--cluster", dump, "-o", "json", "--on-unlimited=refuse").stdout)
    )
    assert {record.get("reason") for record in records} == {None, "unusable_input", "node_wide"}
    for record in records:
        check_record(record)


@pytest.mark.parametrize(
    "invalid_fields",
    [{"event": "capacity.new"}, {"event": "capacity.changed"}, {"new": 1}, {"cpu": {"value": 1, "unit": "millicores"}}],
)
def test_schema_rejects_invalid_record(processes, invalid_fields):
    with pytest.raises(AssertionError, match="does not allow"):
        check_record(processes[0].wait_for_record("capacity.registered") | invalid_fields)


def test_each_documented_jq_query_matches(processes):
    log = "".join(process.stdout_path.read_text() for process in processes)
    queries = re.findall(r"\bjq (-\w+) '([^']+)'", MONITORING_DOCS + RUNBOOK)
    assert len(queries) == (MONITORING_DOCS + RUNBOOK).count("| jq ") > 0
    for flags, query in queries:
        output = subprocess.check_output([require_binary("jq"), flags, query], input=log, text=True)
        assert output.strip(), query
        assert "null" not in output, query
