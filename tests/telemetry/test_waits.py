"""What a start that has to wait reports, and when."""

from tests.support.processes import reserve_port, wait_until
from tests.telemetry.collector import FAST_EXPORT_VARIABLES
from tests.telemetry.constants import build_constant_environment
from tests.telemetry.events import wait_for_events


def test_long_wait_is_exported_before_start_ends(host, collector):
    variables = build_constant_environment(host, "capacity_agent.sidecar.deferred_tracing", LONG_START_SECONDS=0.5)
    env = collector.build_environment(OTEL_LOGS_EXPORTER="otlp", **FAST_EXPORT_VARIABLES, **variables)
    sidecar = host.start_sidecar(None, "--registry", f"127.0.0.1:{reserve_port()}", env=env)
    record = sidecar.wait_for_record("capacity.waiting")
    span = collector.wait_for_span("capacity.wait registry_unavailable")
    assert span.trace_id == record["trace_id"]
    assert span.resource["k8s.pod.name"] == record["pod"]
    assert wait_until(lambda: collector.logs)[0].message == record["message"]
    assert "capacity.start" not in {span.name for span in collector.spans}


def test_expected_wait_is_info_until_late(k8s):
    env = build_constant_environment(k8s, "capacity_agent.core.messages.log_record", LATE_WAIT_SECONDS=2)
    registry = k8s.start_registry(env=env)
    k8s.api.delete(k8s.add_pod(worker=False, requests={"cpu": "7510m"}), grace_seconds=600)
    pod = k8s.add_pod()
    status_path = k8s.directory / "status"
    sidecar = k8s.start_sidecar(registry, "--status-file", status_path, pod=pod, env=env)
    for process in (sidecar, registry):
        first, late = wait_for_terminating_records(process, 2)
        assert first["severity"] == "INFO"
        assert "Fix" not in first["message"]
        assert late["severity"] == "WARNING"
        assert late["message"] == f"{first['message']}. Fix: {late['remedy']}"
        assert late["trace_id"] == sidecar.get_records()[0]["trace_id"]
    wait_until(lambda: status_path.read_text() == late["message"] + "\n")
    wait_until(lambda: ("Warning", "CapacityWaiting", late["message"]) in wait_for_events(k8s.api, pod))


def wait_for_terminating_records(process, count):
    def find_records():
        records = [record for record in process.get_records() if record.get("reason") == "terminating_pods"]
        return records[:count] if len(records) >= count else None

    return wait_until(find_records, process.get_output)


def test_changed_share_does_not_repeat_warning(start_sidecar):
    sidecar = start_sidecar({})
    assert sidecar.wait_for_record("capacity.registered")["severity"] == "WARNING"
    start_sidecar({})
    assert sidecar.wait_for_record("capacity.changed")["severity"] == "INFO"
