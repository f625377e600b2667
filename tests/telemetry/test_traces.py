"""Spans as a collector receives them from real processes."""

import socket
import time

import pytest

from tests.support.processes import reserve_port, wait_until
from tests.support.releases import build_release_environment
from tests.telemetry.collector import FAST_EXPORT_VARIABLES, PROTOCOLS, build_otlp_environment
from tests.telemetry.constants import build_constant_environment
from tests.telemetry.monitoring import parse_table_names
from tests.telemetry.semantic_conventions import assert_follows_conventions

REGISTER_SPAN = "capacity.v1.RegistryService/Register"
REGISTER_CLIENT_SPAN = f"client {REGISTER_SPAN}"
REFUSE_FLAGS = ("--on-unlimited", "refuse")


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_sidecar_and_registry_share_trace(host, collector, protocol):
    env = collector.build_environment(protocol, **FAST_EXPORT_VARIABLES)
    registry = host.start_registry(env=env)
    launch_time = time.time_ns()
    record = host.start_sidecar(registry, env=env).wait_for_record("capacity.registered")
    spans = collector.wait_for_trace(record, 8)
    labels = {span.span_id: label for label, span in spans.items()}
    assert {label: (span.service, labels.get(span.parent_id)) for label, span in spans.items()} == {
        "capacity.start": ("capacity-agent", None),
        "capacity.initialize": ("capacity-agent", "capacity.start"),
        "capacity.connect": ("capacity-agent", "capacity.start"),
        "capacity.read": ("capacity-agent", "capacity.start"),
        "capacity.decide": ("capacity-agent", "capacity.start"),
        REGISTER_CLIENT_SPAN: ("capacity-agent", "capacity.start"),
        REGISTER_SPAN: ("capacity-registry", REGISTER_CLIENT_SPAN),
        "capacity.commit": ("capacity-registry", REGISTER_SPAN),
    }
    assert [span.error for span in spans.values() if span.error] == []
    registry_record = registry.wait_for_record("capacity.registered")
    assert registry_record["trace_id"] == record["trace_id"]
    assert labels[record["span_id"]] == "capacity.start"
    assert labels[registry_record["span_id"]] == REGISTER_SPAN
    root = spans["capacity.start"]
    assert root.attributes["capacity.cpu.value"] == 8000
    assert root.attributes["capacity.message"] == record["message"]
    assert spans["capacity.decide"].attributes["capacity.cpu.workers"] == 1
    clock_tick = 10**7  # the resolution of a process's start time
    assert launch_time - 2 * clock_tick <= root.start_time < spans["capacity.initialize"].end_time
    client_attributes = spans[REGISTER_CLIENT_SPAN].attributes
    assert f"{client_attributes['server.address']}:{client_attributes['server.port']}" == registry.address
    assert client_attributes["rpc.status_code"] == "OK"
    assert collector.logs == []


def test_later_traces_link_to_start(start_sidecar, collector):
    sidecar = start_sidecar(collector.build_environment())
    start_record = sidecar.wait_for_record("capacity.registered")
    start_sidecar({})
    change_record = sidecar.wait_for_record("capacity.changed")
    assert sidecar.terminate() == 0
    expected_links = [(start_record["trace_id"], start_record["span_id"])]
    assert change_record["trace_id"] != start_record["trace_id"]
    assert collector.wait_for_trace(change_record, 4)["capacity.decision"].links == expected_links
    assert collector.wait_for_span("capacity.stop").links == expected_links


def test_previous_sidecar_shares_trace_with_registry(host, collector):
    env = collector.build_environment(**FAST_EXPORT_VARIABLES)
    sidecar = host.start_sidecar(host.start_registry(env=env), env=env | build_release_environment())
    spans = collector.wait_for_trace(sidecar.wait_for_record("capacity.registered"), 6)
    assert spans[REGISTER_SPAN].parent_id == spans["client capacity.register"].span_id
    assert spans["capacity.commit"].parent_id == spans[REGISTER_SPAN].span_id


def test_start_that_times_out_has_wait_span(host, collector):
    flags = "--registry", f"127.0.0.1:{reserve_port()}", "--once", "--timeout", "200ms"
    sidecar = host.start_sidecar(None, *flags, env=collector.build_environment())
    assert sidecar.wait() == 69
    record = sidecar.wait_for_record("capacity.waiting")
    spans = collector.wait_for_trace(record, 4)
    assert spans["capacity.start"].attributes["capacity.outcome"] == "timeout"
    assert spans["capacity.start"].error == record["cause"]
    assert spans["capacity.wait registry_unavailable"].attributes["capacity.message"] == record["message"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_log_records_are_exported_with_trace(start_sidecar, collector, protocol):
    resource_attributes = "k8s.node.name=configured"
    env = collector.build_environment(protocol, OTEL_LOGS_EXPORTER="otlp", OTEL_RESOURCE_ATTRIBUTES=resource_attributes)
    sidecar = start_sidecar(env, *REFUSE_FLAGS)
    assert sidecar.wait() == 78
    [record] = sidecar.get_records()
    [exported] = wait_until(lambda: collector.logs)
    for field in ("event", "severity", "message", "trace_id", "span_id"):
        assert getattr(exported, field) == record[field]
    assert exported.attributes["reason"] == "node_wide"
    assert exported.attributes["cpu"]["reported"] == 8000
    assert exported.resource["k8s.pod.name"] == record["pod"]
    assert exported.resource["k8s.node.name"] == "configured"


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_refusal_span_is_error_and_flushed_at_exit(start_sidecar, collector, protocol):
    sidecar = start_sidecar(collector.build_environment(protocol), *REFUSE_FLAGS)
    assert sidecar.wait() == 78
    record = sidecar.wait_for_record("capacity.refused")
    spans = collector.wait_for_trace(record, 6)
    root = spans["capacity.start"]
    assert root.error == spans["capacity.decide"].error == record["cause"]
    assert root.attributes["capacity.outcome"] == "refuse"
    assert root.attributes["capacity.reason"] == "node_wide"


def test_refusal_is_not_registry_error(host, collector):
    sidecar = host.start_sidecar(
        host.start_registry(env=collector.build_environment(**FAST_EXPORT_VARIABLES)), *REFUSE_FLAGS
    )
    span = collector.wait_for_trace(sidecar.wait_for_record("capacity.refused"), 2)[REGISTER_SPAN]
    assert span.attributes["capacity.outcome"] == "refuse"
    assert span.error is None


def test_invalid_input_is_traced(host, plain_registry, collector):
    sidecar = host.start_sidecar(plain_registry, files={"/proc/meminfo": "junk"}, env=collector.build_environment())
    assert sidecar.wait() == 65
    record = sidecar.wait_for_record("capacity.refused")
    assert collector.wait_for_trace(record, 2)["capacity.start"].error == record["cause"]


def test_bookings_are_traced_and_spans_follow_docs_and_conventions(host, collector):
    env = collector.build_environment(**FAST_EXPORT_VARIABLES)
    registry = host.start_registry(env=env)
    sidecar = host.start_sidecar(registry, env=env).wait_until_ready()
    assert registry.run_cli("book", "big", "--cpu", "9", "--memory", "1Gi").returncode == 78
    [span] = collector.wait_for_trace(registry.wait_for_record("booking.refused"), 1).values()
    assert span.attributes["capacity.booking.id"] == "big"
    assert span.attributes["capacity.booking.reason"] == "no_room"
    assert span.error == registry.wait_for_record("booking.refused")["message"]

    registry.run_cli("release", "big")
    registry.list_workers()
    assert sidecar.terminate() == 0
    assert registry.terminate() == 0
    assert {
        labels: count for labels, count in collector.get_data_points("capacity.booking.refusals").items() if count
    } == {("no_room",): 1}
    # Other tests cover these: a wait, a resize and a later change.
    other_names = {"capacity.wait REASON", "capacity.resize", "capacity.decision"}
    assert {span.name for span in collector.spans} == parse_table_names("Spans") - other_names
    assert_follows_conventions(collector.spans)


def test_otel_service_name_is_used(start_sidecar, collector):
    sidecar = start_sidecar(collector.build_environment(OTEL_SERVICE_NAME="pool-a"), *REFUSE_FLAGS)
    assert {
        span.service for span in collector.wait_for_trace(sidecar.wait_for_record("capacity.refused"), 4).values()
    } == {"pool-a"}


@pytest.mark.parametrize(
    "setting", [{"OTEL_TRACES_SAMPLER": "always_off"}, {"OTEL_TRACES_EXPORTER": "none"}, {"OTEL_SDK_DISABLED": "true"}]
)
def test_otel_variables_disable_export(start_sidecar, collector, setting):
    sidecar = start_sidecar(collector.build_environment(**setting), *REFUSE_FLAGS)
    assert sidecar.wait() == 78
    assert sidecar.get_event_names() == ["capacity.refused"]
    assert collector.spans == []


def test_sdk_is_not_imported_while_worker_waits(host, collector):
    variables = {"OTEL_LOGS_EXPORTER": "otlp", "OTEL_TRACES_SAMPLER": "traceidratio", "PYTHONPROFILEIMPORTTIME": 1}
    variables |= build_constant_environment(host, "capacity_agent.sidecar.deferred_tracing", LONG_START_SECONDS=3600)
    address = f"127.0.0.1:{reserve_port()}"
    sidecar = host.start_sidecar(None, "--registry", address, env=collector.build_environment(**variables))
    sidecar.wait_for_record("capacity.waiting")
    assert "opentelemetry" not in sidecar.stderr_path.read_text()
    assert sidecar.terminate() == 0
    assert "opentelemetry" in sidecar.stderr_path.read_text()
    root = collector.wait_for_span("capacity.start")
    assert root.attributes["capacity.outcome"] == "interrupted"
    assert root.attributes["capacity.reason"] == "registry_unavailable"


def test_exporter_not_imported_by_default(host):
    env = {"PYTHONPROFILEIMPORTTIME": 1}
    registry = host.start_registry(env=env)
    sidecar = host.start_sidecar(registry, env=env)
    assert sidecar.wait_for_record("capacity.registered")["trace_id"]
    for process in (sidecar, registry):
        assert process.terminate() == 0
        imports = process.stderr_path.read_text()
        assert "capacity_agent.wire" in imports
        assert "opentelemetry.exporter" not in imports


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("frozen", [False, True], ids=["down", "frozen"])
def test_sidecar_runs_and_exits_without_collector(start_sidecar, protocol, frozen):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_socket:
        port = unresponsive_socket.getsockname()[1] if frozen else reserve_port()
        # An exit that waited for the exporter would outlast the test.
        variables = {"OTEL_EXPORTER_OTLP_TIMEOUT": 3600, "OTEL_LOGS_EXPORTER": "otlp"}
        sidecar = start_sidecar(build_otlp_environment(port, protocol) | FAST_EXPORT_VARIABLES | variables)
        assert sidecar.wait_until_ready().read_exported_capacity() == (8000, 16 << 30)
        assert sidecar.terminate() == 0
        assert sidecar.get_event_names() == ["capacity.registered", "capacity.deregistered"]


@pytest.mark.parametrize(
    ("invalid_setting", "expected_text"),
    [
        ({"OTEL_TRACES_EXPORTER": "jaeger"}, "jaeger"),
        ({"OTEL_BSP_MAX_QUEUE_SIZE": 1}, "queue"),
        ({"OTEL_LOGS_EXPORTER": "loki"}, "loki"),
    ],
)
def test_invalid_tracing_setting_is_logged_and_ignored(start_sidecar, collector, invalid_setting, expected_text):
    sidecar = start_sidecar(collector.build_environment(**invalid_setting)).wait_until_ready()
    assert expected_text in sidecar.wait_for_record("library.warning")["message"]


def test_console_exporter_writes_to_stderr(start_sidecar):
    sidecar = start_sidecar({"OTEL_TRACES_EXPORTER": "console"}, *REFUSE_FLAGS)
    assert sidecar.wait() == 78
    [record] = sidecar.get_records()
    assert record["trace_id"] in sidecar.stderr_path.read_text()
