"""How the registry reports full nodes: unschedulable pods, and the excess of `on-full: overcommit`."""

import json
import re
import shlex

import pytest

from capacity_agent.kube.objects.slot_settings import CAP_MIN_DOMAINS, HOSTNAME_LABEL
from tests.bookings.client import Scheduler
from tests.support import builders
from tests.support.builders import NODE_CPU, NODE_MEMORY, WORKER_LABELS
from tests.support.metrics import get_sample_values, scrape_metrics
from tests.support.processes import COMMAND, Process, reserve_port, run_cli, wait_until
from tests.telemetry.events import wait_for_events
from tests.telemetry.monitoring import RUNBOOK

NO_SLOT_MESSAGE = "0/1 nodes are available: 1 node(s) didn't match pod topology spread constraints."
NO_CPU_MESSAGE = "0/1 nodes are available: 1 Insufficient cpu."


@pytest.fixture(autouse=True)
def delete_pods(k8s):
    """Delete the test's pods. Otherwise every later registry on this API server would report them."""
    yield
    k8s.api.call("DELETE", f"/api/v1/namespaces/{k8s.namespace}/pods?gracePeriodSeconds=0")


def add_pool_pod(k8s, name, **options):
    """Create a pod of the Deployment `pool`. `options` are those of `build_pod`."""
    pod = builders.build_pod(name, k8s.node, k8s.namespace, **options)
    return k8s.api.add_object(builders.set_deployment_owner(pod))


def add_unschedulable_pod(k8s, name, message=NO_SLOT_MESSAGE):
    """Create a fixed-share pod with a cap of 3, and the condition that the scheduler sets with `message`."""
    cap = {
        "topologyKey": HOSTNAME_LABEL,
        "whenUnsatisfiable": "DoNotSchedule",
        "maxSkew": 3,
        "minDomains": CAP_MIN_DOMAINS,
        "labelSelector": {"matchLabels": WORKER_LABELS},
    }
    condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}
    return add_pool_pod(
        k8s,
        name,
        nodeName="",
        initContainers=[builders.build_sidecar_container(set_limits="cpu,memory")],
        topologySpreadConstraints=[cap],
        status={"phase": "Pending", "conditions": [condition]},
    )


def get_status_text(registry, *flags):
    return " ".join(registry.run_cli("status", *flags).stdout.split())


def get_status_json(registry, *flags):
    return json.loads(registry.run_cli("status", "-o", "json", *flags).stdout)


def run_documented_event_query(k8s, pod_name):
    """Run the `kubectl get events` command of the troubleshooting page, and return its output."""
    arguments = re.search(r"^kubectl (get events -n NAMESPACE .*?) \| tail", RUNBOOK, re.M | re.S)[1]
    arguments = arguments.replace("\\\n", "").replace("NAMESPACE", k8s.namespace).replace("POD", pod_name)
    return k8s.api.run_kubectl(*shlex.split(arguments)).stdout


def test_pod_without_slot_gets_one_event_across_restarts(k8s):
    registry = k8s.start_registry()
    oversized_pod = add_unschedulable_pod(k8s, "oversized", NO_CPU_MESSAGE)
    surge_pod = add_unschedulable_pod(k8s, "surge")
    k8s.api.delete(surge_pod)
    first_pod = add_unschedulable_pod(k8s, "first")
    ((kind, reason, message),) = wait_for_events(k8s.api, first_pod, 1)
    assert (kind, reason) == ("Warning", "CapacityUnschedulable")
    rebalance_command = f"rebalance -n {k8s.namespace} deployment/pool"
    for expected in ("3 slots per node", "add a node", rebalance_command, "on-full", "workers-per-node"):
        assert expected in message
    assert run_documented_event_query(k8s, "first") == f"{message}\n"

    registry.restart().wait_until_ready()
    wait_for_events(k8s.api, add_unschedulable_pod(k8s, "second"), 1)
    assert len(wait_for_events(k8s.api, first_pod)) == 1
    assert wait_for_events(k8s.api, oversized_pod) == []
    assert wait_for_events(k8s.api, surge_pod) == []
    assert registry.get_records("registry.events") == []


def test_unschedulable_pods_count_in_status_and_metrics(k8s):
    def wait_for_watched_count(pod_count):
        def has_expected_count():
            complete_lines = watch.stdout_path.read_text().split("\n")[:-1]
            return complete_lines and json.loads(complete_lines[-1])["unschedulable"]["pod_count"] == pod_count

        wait_until(has_expected_count, watch.get_output)

    address = f"127.0.0.1:{reserve_port()}"
    registry = k8s.start_registry("--metrics-listen", address)
    watch = Process([COMMAND, "status", "--watch", "-o", "json", *registry.client_flags], k8s.directory / "watch")
    k8s.exit_stack.callback(watch.kill)
    wait_for_watched_count(0)
    add_unschedulable_pod(k8s, "oversized", NO_CPU_MESSAGE)
    pods = [add_unschedulable_pod(k8s, name) for name in ("first", "second")]
    wait_for_watched_count(2)

    text = get_status_text(registry)
    assert "2 pods are unschedulable for lack of a slot." in text
    assert f"2 pods of Deployment {k8s.namespace}/pool, such as first" in text
    assert "(3 slots per node). Fix: add a node" in text
    (workload,) = get_status_json(registry)["unschedulable"]["workloads"]
    assert workload["pods"] == ["first", "second"]
    assert workload["slots_per_node"] == 3
    for flags in (["--kubeconfig", k8s.api.kubeconfig], registry.client_flags):
        assert "is unschedulable, because no node" in run_cli("explain", f"{k8s.namespace}/first", *flags).stderr
    assert get_status_json(registry, "--node", k8s.node)["unschedulable"]["pod_count"] == 0
    assert get_sample_values(scrape_metrics(address), "capacity_workers_unschedulable") == {(): 2}
    assert get_sample_values(scrape_metrics(address), "capacity_stuck_age_seconds")["no_slot", "unschedulable"] > 0

    for pod in pods:
        k8s.api.delete(pod)
    wait_for_watched_count(0)
    assert get_sample_values(scrape_metrics(address), "capacity_stuck_age_seconds")["no_slot", "unschedulable"] == 0


def test_overcommit_is_reported_and_bookings_fit_node(k8s):
    def start_worker(name):
        pod = add_pool_pod(k8s, name, annotations={"capacity-agent/on-full": "overcommit"}, nodeSelector=node_labels)
        return k8s.start_sidecar(registry, pod=pod, export="fixed").wait_until_ready()

    node_labels = {"example.com/pool": k8s.namespace}
    k8s.api.call("PATCH", f"/api/v1/nodes/{k8s.node}", {"metadata": {"labels": node_labels}})
    k8s.api.create_namespace(k8s.namespace)
    deployments_path = f"/apis/apps/v1/namespaces/{k8s.namespace}/deployments"
    k8s.api.create(deployments_path, builders.build_deployment(replicas=1, rolling_update={"maxSurge": 0}))
    address = f"127.0.0.1:{reserve_port()}"
    registry = k8s.start_registry("--metrics-listen", address)
    old_sidecar = start_worker("old")
    k8s.api.call("PATCH", f"{deployments_path}/pool", {"spec": {"replicas": 2}})
    new_sidecar = start_worker("new")
    assert old_sidecar.read_exported_capacity()[0] == NODE_CPU
    assert new_sidecar.read_exported_capacity()[0] == NODE_CPU // 2

    excess_text = "3755m CPU and 13.79Gi memory"
    sidecar_record = new_sidecar.wait_for_record("capacity.changed")
    assert sidecar_record["cpu"]["overcommit"]
    status_text = get_status_text(registry, "--node", k8s.node)
    for text in (sidecar_record["message"], registry.wait_for_record("registry.oversold")["message"], status_text):
        assert f"by {excess_text}" in text
        assert "capacity-agent rebalance" in text
        assert "give the workers requests" not in text
    (node,) = get_status_json(registry, "--node", k8s.node)["nodes"]
    assert node["oversold_by"] == {"cpu": NODE_CPU // 2, "memory": NODE_MEMORY // 2}
    assert node["overcommit"]
    ratios = get_sample_values(scrape_metrics(address), "capacity_node_oversold_ratio")
    assert ratios["overcommit", k8s.node, "cpu"] == 0.5
    shares = get_sample_values(scrape_metrics(address), "capacity_workload_share_cpu_cores")
    assert shares["pool", "Deployment", k8s.namespace] == NODE_CPU / 1000

    scheduler = Scheduler(registry, k8s.exit_stack)
    scheduler.book("new", "3", "10Gi", worker=new_sidecar.name)
    assert scheduler.get_refusal_reason("cpu", "4511m", worker=old_sidecar.name) == "NODE_FULL"
    assert scheduler.get_refusal_reason("memory", "1m", "18Gi", worker=old_sidecar.name) == "NODE_FULL"
    scheduler.book("old", "4510m", worker=old_sidecar.name)
    assert scheduler.get_refusal_reason("any", "1m") == "NO_ROOM"
