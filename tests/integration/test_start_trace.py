"""What a tracing backend and the logs show of one healthy `set-limits` start."""

from contextlib import closing
from unittest import mock

import pytest

from tests.integration.workloads import SET_LIMITS_OPTIONS, build_worker_deployment, build_worker_job
from tests.telemetry.collector import FAST_EXPORT_VARIABLES, Collector
from tests.telemetry.semantic_conventions import assert_follows_conventions

pytestmark = pytest.mark.timeout(900)
REGISTER_SPAN = "capacity.v1.RegistryService/Register"


@pytest.fixture(scope="module")
def collector(installation):
    """An OTLP receiver to which the registry exports spans and logs."""
    with closing(Collector()) as receiver:
        variables = receiver.build_environment(OTEL_LOGS_EXPORTER="otlp", **FAST_EXPORT_VARIABLES)
        with mock.patch.dict(installation.registry.env, variables):
            installation.restart_registry()
        yield receiver
        installation.restart_registry()


def start_pod(scenario, collector, build_workload):
    """Start one pod whose sidecar exports to `collector`, and make it wait for the kubelet. Return it once it runs."""
    endpoint = collector.build_environment()["OTEL_EXPORTER_OTLP_ENDPOINT"]
    annotations = SET_LIMITS_OPTIONS["annotations"] | {
        "capacity-agent/otlp-endpoint": endpoint,
        "capacity-agent/logs-exporter": "otlp",
    }
    scenario.add_nodes(1)
    scenario.set_kubelet_behavior(resize_outcome="unnoticed")
    scenario.create_workload(build_workload(substrate=False, annotations=annotations))
    (pod,) = scenario.wait_for_scheduled_pods(1)
    scenario.wait_for_waiting_records(1, "setting_limits")
    scenario.wait_for_event("CapacityLimitsSet")
    scenario.set_kubelet_behavior(resize_outcome="applied")
    scenario.wait_for_replicas(1)
    return pod


def wait_for_start_trace(scenario, collector, pod):
    """Wait for the root span and the resize span of `pod`, and return the spans of its start by label."""
    trace_id = pod.sidecar.get_records()[0]["trace_id"]

    def find_spans():
        spans = {span.label: span for span in list(collector.spans) if span.trace_id == trace_id}
        return spans if {"capacity.start", "capacity.resize"} <= spans.keys() else None

    return scenario.wait_until(find_spans, "the spans of the start")


def list_start_records(process, pod, last_event):
    """Return the records of `process` about `pod`, up to the first `last_event`."""
    records = [record for record in process.get_records() if record.get("pod") == pod.name]
    return records[: [record["event"] for record in records].index(last_event) + 1]


def test_start_is_one_trace_with_logs_and_one_warning(exclusive_scenario, collector):
    scenario = exclusive_scenario
    registry = scenario.installation.registry
    pod = start_pod(scenario, collector, lambda **options: build_worker_deployment(1, **options))
    spans = wait_for_start_trace(scenario, collector, pod)
    root = spans["capacity.start"]
    trace = {span.span_id: span for span in list(collector.spans) if span.trace_id == root.trace_id}

    assert [span.name for span in trace.values() if span.parent_id not in trace] == ["capacity.start"]
    assert root.attributes["capacity.outcome"] == "register"
    assert root.attributes["capacity.cpu.value"] == pod.delivered_capacity.cpu
    assert root.resource["k8s.pod.uid"] == pod.uid
    assert root.resource["k8s.deployment.name"] == pod.workload_name
    assert root.resource["k8s.node.name"] == pod.node.name
    assert spans["capacity.wait setting_limits"].parent_id == root.span_id
    for name in ("capacity.commit", "capacity.resize"):
        assert spans[name].service == "capacity-registry"
        assert trace[spans[name].parent_id].name == REGISTER_SPAN
    assert spans["capacity.resize"].attributes["capacity.cpu.limit"] == pod.enforced_limits.cpu
    assert_follows_conventions(trace.values())

    def has_exported_logs():
        exported = {(log.span_id, log.message) for log in list(collector.logs) if log.trace_id == root.trace_id}
        return {(record["span_id"], record["message"]) for record in start_records} <= exported

    start_records = list_start_records(pod.sidecar, pod, "capacity.registered")
    start_records += list_start_records(registry, pod, "registry.limits_set")
    assert {record["span_id"] for record in start_records} <= trace.keys()
    scenario.wait_until(has_exported_logs, "the log records of the start")

    for process in (pod.sidecar, registry):
        records = [record for record in process.get_records() if record.get("pod") == pod.name]
        assert [record["event"] for record in records if record["severity"] != "INFO"] == ["capacity.registered"]
        assert [record["message"] for record in records if "Fix" in record["message"]] == []
    assert pod.sidecar.probe_failures == []
    events = scenario.cluster.call("GET", f"/api/v1/namespaces/{scenario.namespace}/events")["items"]
    assert {event["type"] for event in events if event["reason"].startswith("Capacity")} == {"Normal"}


def test_job_has_one_root_span_that_says_register(exclusive_scenario, collector):
    scenario = exclusive_scenario
    pod = start_pod(scenario, collector, lambda **options: build_worker_job(parallelism=1, completions=1, **options))
    wait_for_start_trace(scenario, collector, pod)
    assert pod.sidecar_exit_codes == [0]
    [root] = [span for span in collector.spans if span.resource.get("k8s.pod.uid") == pod.uid and not span.parent_id]
    assert root.attributes["capacity.outcome"] == "register"
    assert root.resource["k8s.job.name"] == pod.workload_name
