"""The metrics' values and labels."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry.sdk.resources import Resource

from capacity_agent.core.model.selector import parse_selector
from capacity_agent.kube.objects.nodes import parse_node
from capacity_agent.kube.objects.pods import parse_pod
from capacity_agent.kube.objects.schema import decode_object
from capacity_agent.registry.metrics import Metrics
from capacity_agent.registry.state.cluster_cache import ClusterCache
from capacity_agent.registry.storage.journal import Journal
from capacity_agent.telemetry.metrics import create_metric_registry
from tests.support import builders
from tests.support.builders import RUNNING_STATUS
from tests.support.cluster_cache import populate_cluster_cache
from tests.support.metrics import get_sample_values, parse_metric_families, scrape_metrics
from tests.support.processes import reserve_port, wait_until
from tests.telemetry.collector import PROTOCOLS
from tests.telemetry.monitoring import STARTED_CONTAINER_STATUS

LIMIT_VARIABLE = {"name": "CPUS", "valueFrom": {"resourceFieldRef": {"resource": "limits.cpu"}}}


def scrape_values(address, name):
    """Scrape `address`, and return the samples of metric `name` by their label values."""
    return get_sample_values(scrape_metrics(address), name)


def drop_zero_samples(series):
    return {labels: value for labels, value in series.items() if value}


class MetricsEndpoint:
    """A real ClusterCache and its metrics endpoint, in this process."""

    def __init__(self):
        journal = Journal()
        self._address = f"127.0.0.1:{reserve_port()}"
        self.cluster_cache = ClusterCache(journal=journal, in_cluster=True, grace_seconds=0, clock=lambda: 0)
        self.cluster_cache.mark_synced()
        metrics = Metrics(create_metric_registry(Resource({}), self._address, {}))
        metrics.active_cache = self.cluster_cache

    def set_pods(self, *manifests):
        """Replace the cache's contents with the pods `manifests` and their nodes."""

        def decode_manifest(manifest):
            return decode_object(json.dumps(manifest).encode())

        node_names = {manifest["spec"]["nodeName"] for manifest in manifests}
        nodes = {name: parse_node(decode_manifest(builders.build_node(name))) for name in node_names}
        selectors = [parse_selector("capacity-agent/worker=true")]
        pods = [parse_pod(decode_manifest(manifest), selectors) for manifest in manifests]
        populate_cluster_cache(self.cluster_cache, nodes, {pod.uid: pod for pod in pods})

    def scrape_text(self):
        return scrape_metrics(self._address)

    def scrape_values(self, name):
        return scrape_values(self._address, name)


@pytest.fixture
def endpoint():
    return MetricsEndpoint()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_metrics_are_exported_over_otlp(host, collector, protocol):
    registry = host.start_registry(env=collector.build_environment(protocol))
    host.start_sidecar(registry, "--workers-per-node", "4").wait_until_ready()
    assert registry.terminate() == 0
    assert collector.get_data_points("capacity.node.registered_ratio") == {
        ("machine", "cpu"): 0.25,
        ("machine", "memory"): 0.25,
    }
    assert collector.get_data_points("capacity.workers")["node_share", "node_share", "registered"] == 1
    assert collector.metrics["capacity.rpc.duration"].histogram.data_points[0].count == 1


def test_invalid_otlp_setting_is_logged_and_endpoint_serves(host, collector):
    address = f"127.0.0.1:{reserve_port()}"
    registry = host.start_registry(
        "--metrics-listen", address, env=collector.build_environment(OTEL_EXPORTER_OTLP_COMPRESSION="zip")
    )
    assert "OTEL_EXPORTER_OTLP_COMPRESSION" in registry.wait_for_record("library.warning")["message"]
    assert "capacity_registry_active 1" in scrape_metrics(address)


def test_only_running_unlimited_worker_is_unprotected(endpoint):
    endpoint.set_pods(
        builders.build_pod("believes", status=RUNNING_STATUS),
        builders.build_pod("limited", status=RUNNING_STATUS, limits={"cpu": "1", "memory": "1Gi"}),
        builders.build_pod("no-worker", status=RUNNING_STATUS, worker=False),
        builders.build_pod("pulling-its-image"),
    )
    assert endpoint.scrape_values("capacity_workers_unprotected") == {
        ("missing",): 1,
        ("observing",): 0,
        ("registered",): 0,
    }
    assert endpoint.scrape_values("capacity_node_unprotected_workers") == {("node-a",): 1}


def test_waiting_oversold_and_unprotected_metrics(k8s):
    def wait_for_samples(name, expected):
        return wait_until(
            lambda: drop_zero_samples(scrape_values(address, name)) == expected,
            lambda: f"{name}: {scrape_values(address, name)}",
        )

    def add_started_pod(name, **options):
        return k8s.add_pod(name, status={"containerStatuses": [STARTED_CONTAINER_STATUS]}, **options)

    address = f"127.0.0.1:{reserve_port()}"
    slot_flags = ("--workers-per-node", "1")
    registry = k8s.start_registry("--metrics-listen", address, "-l", "nothing=else")
    k8s.start_sidecar(registry, *slot_flags, pod=k8s.add_pod(), export="fixed").wait_until_ready()
    k8s.start_sidecar(registry, *slot_flags, pod=k8s.add_pod(), export="fixed").wait_for_record("capacity.waiting")
    wait_for_samples("capacity_workers_waiting", {("no_slot",): 1})
    assert scrape_values(address, "capacity_stuck_age_seconds")["no_slot", "waiting"] > 0
    wait_for_samples("capacity_nodes_oversold", {})
    k8s.add_pod("big", worker=False, requests={"cpu": "2"})
    wait_for_samples("capacity_nodes_oversold", {(): 1})

    other_node = f"{k8s.node}-b"
    k8s.api.add_object(builders.build_node(other_node))
    reader_pod = builders.build_pod(
        "reader", other_node, k8s.namespace, containers=[builders.build_container(env=[LIMIT_VARIABLE])]
    )
    reader_pod = k8s.api.add_object(reader_pod | {"status": {"containerStatuses": [STARTED_CONTAINER_STATUS]}})
    k8s.start_sidecar(registry, "--node-name", other_node, pod=reader_pod, export=False).wait_until_ready()
    wait_for_samples("capacity_workers_unprotected", {("registered",): 1})
    wait_for_samples("capacity_workers_delivered", {("files",): 1, ("none",): 1})

    k8s.start_sidecar(
        registry, "--observe", "--on-unlimited", "refuse", pod=add_started_pod("observed")
    ).wait_until_ready()
    wait_for_samples("capacity_workers_would_refuse", {(): 1})
    wait_for_samples("capacity_observed_refusals_total", {("node_wide",): 1})
    wait_for_samples("capacity_refusals_total", {})


def test_stuck_age_resets_for_new_worker(endpoint):
    def get_stuck_age():
        return endpoint.scrape_values("capacity_stuck_age_seconds")["none", "missing"]

    endpoint.set_pods(builders.build_pod("first"))
    assert get_stuck_age() == 0
    assert get_stuck_age() > 0
    endpoint.set_pods(builders.build_pod("first", status=RUNNING_STATUS), builders.build_pod("second"))
    assert get_stuck_age() == 0


def test_node_series_scale_to_5000_nodes_and_drop_deleted(endpoint):
    endpoint.set_pods(builders.build_pod("old", "old-node"))
    assert "old-node" in endpoint.scrape_text()
    endpoint.set_pods(*(builders.build_pod(f"worker-{index}", f"node-{index}") for index in range(5000)))
    with ThreadPoolExecutor() as executor:  # as a pair of Prometheus servers would
        scrapes = list(executor.map(lambda _: endpoint.scrape_text(), range(2)))
    for text in scrapes:
        series = [line for line in text.splitlines() if line.startswith("capacity_")]
        by_node = [line for line in series if 'node="node-' in line]
        assert len(by_node) == len(set(by_node)) == 10_000
        assert len(series) < 10_100
        assert "old-node" not in text


def test_standby_reports_no_workers_until_active(host, postgres):
    def scrape_gauges():
        families = [family for family in parse_metric_families(scrape_metrics(address)) if family.type == "gauge"]
        return {family.name: family.samples[0].value for family in families if family.name.startswith("capacity_")}

    address = f"127.0.0.1:{reserve_port()}"
    database = ("--database", postgres.create_database())
    active = host.start_registry(*database)
    standby = host.start_registry(*database, "--metrics-listen", address, wait=False)
    standby.wait_for_record("registry.standby")
    assert scrape_gauges() == {"capacity_registry_active": 0}
    active.kill()
    standby.wait_for_record("registry.active")
    assert scrape_gauges().items() >= {"capacity_registry_active": 1, "capacity_workers": 0}.items()
