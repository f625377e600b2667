"""A real Prometheus discovers a real registry through deploy/monitoring/scrape.yaml, and evaluates our queries."""

import json
import re

import pytest
import urllib3
import yaml

from tests.support import builders
from tests.support.binaries import require_binary
from tests.support.environment import ProcessEnvironment
from tests.support.processes import REPO, Process, reserve_port, wait_until
from tests.telemetry.monitoring import (
    ALERTS,
    DASHBOARD_TARGETS,
    MONITORING_DIRECTORY,
    STARTED_CONTAINER_STATUS,
    parse_table_names,
)


class Prometheus:
    """A Prometheus server with the shipped scrape configuration and alert rules."""

    def __init__(self, environment):
        config = yaml.safe_load((MONITORING_DIRECTORY / "scrape.yaml").read_text())
        [discovery] = config["scrape_configs"][0]["kubernetes_sd_configs"]
        discovery |= {
            "kubeconfig_file": str(environment.api.kubeconfig),
            "namespaces": {"names": [environment.namespace]},
        }
        config |= {"rule_files": [str(MONITORING_DIRECTORY / "alerts.yaml")]}
        config |= {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}}
        (environment.directory / "prometheus.yml").write_text(json.dumps(config))
        self._address = f"127.0.0.1:{reserve_port()}"
        self.process = Process(
            [
                require_binary("prometheus"),
                "--config.file=prometheus.yml",
                "--storage.tsdb.path=tsdb",
                "--web.listen-address",
                self._address,
            ],
            environment.directory / "prometheus",
            cwd=environment.directory,
        )
        environment.exit_stack.callback(self.process.kill)

    def run_query(self, query):
        """Return the labels and value of each result of `query` other than NaN, or [] if the server is not ready."""
        try:
            response = urllib3.request(
                "GET", f"http://{self._address}/api/v1/query", fields={"query": query}, retries=0
            )
        except urllib3.exceptions.HTTPError:
            return []
        assert response.status in (200, 503), response.data
        results = response.json()["data"]["result"] if response.status == 200 else []
        return [(result["metric"], float(result["value"][1])) for result in results if result["value"][1] != "NaN"]

    def wait_for_results(self, query):
        """Wait until `query` has results, and return them."""
        return wait_until(lambda: self.run_query(query), lambda: f"{query}:\n{self.process.get_output()}", interval=0.2)


def add_registry_pod(environment, metrics_port):
    """Create a pod with the Deployment's labels and port names, and a loopback address."""
    template = yaml.safe_load((REPO / "deploy/registry/deployment.yaml").read_text())["spec"]["template"]
    pod = builders.build_pod("registry", "elsewhere", environment.namespace, status={"podIP": "127.0.0.1"})
    pod["metadata"]["labels"] = template["metadata"]["labels"]
    pod["spec"]["containers"][0]["ports"] = [
        {"name": port["name"], "containerPort": metrics_port if port["containerPort"] == 9464 else reserve_port()}
        for port in template["spec"]["containers"][0]["ports"]
    ]
    environment.api.add_object(pod)


def add_oversold_node(environment, registry):
    """Add a node on which another pod is scheduled after a worker has taken the only slot."""
    node_name = environment.add_node(f"{environment.node}-oversold")["metadata"]["name"]
    pod = environment.add_pod(node=node_name)
    environment.start_sidecar(registry, "--workers-per-node", "1", pod=pod, export="fixed").wait_until_ready()
    environment.add_pod(node=node_name, worker=False, requests={"cpu": "2"})


@pytest.fixture(scope="module")
def monitored_cluster(tmp_path_factory, api):
    """The environment and Prometheus for an oversold node, and a node with nine workers in several states."""
    environment = ProcessEnvironment(tmp_path_factory.mktemp("scene"), api)
    port = reserve_port()
    with environment.exit_stack:
        environment.add_node()
        add_registry_pod(environment, port)
        prometheus = Prometheus(environment)
        # Other tests leave workers on the API server.
        registry = environment.start_registry(
            "--metrics-listen", f"127.0.0.1:{port}", "-l", f"test={environment.namespace}", tls=True
        )
        pods = [
            environment.add_pod(status={"containerStatuses": [STARTED_CONTAINER_STATUS]} if index > 2 else None)
            for index in range(9)
        ]
        for pod in pods:
            api.patch(pod, {"metadata": {"labels": {"test": environment.namespace}}})
        add_oversold_node(environment, registry)
        environment.start_sidecar(registry, pod=pods[0]).wait_until_ready()
        environment.start_sidecar(registry, "--observe", pod=pods[1]).wait_for_record("capacity.registered")
        prometheus.wait_for_results("capacity_rpc_duration_seconds_count")  # A rate needs a call between two scrapes.
        environment.start_sidecar(registry, "--on-unlimited", "refuse", pod=pods[2]).wait()
        prometheus.wait_for_results("increase(capacity_refusals_total[1m]) > 0")
        yield environment, prometheus


def test_unprotected_workers_trigger_alert(monitored_cluster):
    environment, prometheus = monitored_cluster
    [(labels, worker_count)] = prometheus.wait_for_results("capacity_node_unprotected_workers")
    assert labels["node"] == environment.node
    assert labels["pod"] == "registry"
    assert worker_count == 7
    assert prometheus.wait_for_results('capacity_workers_unprotected{state="missing"} == 6')
    assert prometheus.wait_for_results('ALERTS{alertname="CapacityWorkersBelieveWholeNode"}')
    assert [value for _, value in prometheus.run_query("up")] == [1]


def test_each_dashboard_query_returns_data(monitored_cluster):
    _, prometheus = monitored_cluster
    expressions = [target["expr"] for target in DASHBOARD_TARGETS if "expr" in target]
    queries = [expression.replace("$__rate_interval", "1m").replace("$namespace", ".+") for expression in expressions]
    assert queries
    assert [query for query in queries if not prometheus.run_query(query)] == []


def test_each_alert_expression_returns_data(monitored_cluster):
    _, prometheus = monitored_cluster
    queries = [re.sub(r"^absent| [<>] [\d *]+$", "", alert["expr"].strip()) for alert in ALERTS]
    assert [query for query in queries if not prometheus.run_query(query)] == []


def test_documented_metrics_and_labels_match(monitored_cluster):
    _, prometheus = monitored_cluster
    series = [labels for labels, _ in prometheus.run_query('{__name__=~"capacity_.+"}')]
    assert {re.sub("_(bucket|count|sum)$", "", labels["__name__"]) for labels in series} == parse_table_names("Metrics")
    assert set().union(*series) - {"__name__", "instance", "job", "pod", "le"} == parse_table_names("Metrics", 1)
