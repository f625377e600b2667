"""`on-full: overcommit`: no worker waits for a slot, the excess is reported, and bookings still fit the node."""

import json
from contextlib import ExitStack

import pytest
import yaml

from tests.bookings.client import Scheduler
from tests.integration.assertions import assert_even_shares, count_pods_by_node
from tests.integration.slots import wait_for_slot_record, wait_for_slots
from tests.integration.workloads import DEFAULT_STRATEGY, SET_LIMITS_OPTIONS, build_worker_deployment
from tests.support.binaries import require_binary
from tests.support.commands import run_command
from tests.support.kubelet import NODE_ALLOCATABLE
from tests.telemetry.monitoring import MONITORING_DIRECTORY

pytestmark = pytest.mark.timeout(900)

OVERCOMMIT_ANNOTATIONS = {"capacity-agent/on-full": "overcommit"}


def create_pool(scenario, replicas, name="pool", **pod_options):
    annotations = pod_options.pop("annotations", {}) | OVERCOMMIT_ANNOTATIONS
    deployment = build_worker_deployment(replicas, DEFAULT_STRATEGY, name=name, annotations=annotations, **pod_options)
    scenario.create_workload(deployment)


def wait_for_new_pods(scenario, replicas, old_pods):
    """Wait until all workloads together have `replicas` ready pods, and return those that are not in `old_pods`."""
    return [pod for pod in scenario.wait_for_replicas(replicas, None) if pod not in old_pods]


def drain_under_budget(scenario, node):
    """Evict the pods of `node` under a budget that allows one unavailable pod, so each needs its replacement."""
    selector = {"matchLabels": {"capacity-agent/worker": "true"}}
    budget = {"metadata": {"name": "workers"}, "spec": {"maxUnavailable": 1, "selector": selector}}
    scenario.cluster.create(f"/apis/policy/v1/namespaces/{scenario.namespace}/poddisruptionbudgets", budget)
    scenario.set_unschedulable(node.name, True)
    while pods := [pod for pod in scenario.list_pods() if pod.node is node]:
        scenario.wait_until(lambda: scenario.evict_pod(pods[0].name), "the budget to allow an eviction")
        scenario.wait_until(lambda: pods[0].deleted, "the evicted pod to terminate")


def assert_alert_fires(installation, alert_name, metric_name):
    """Assert that the shipped alert fires if the registry's metric keeps its present value for 20 minutes."""
    series = {"series": metric_name, "values": f"{installation.get_registry_metric(metric_name)}x20"}
    check = {
        "expr": f'count(ALERTS{{alertname="{alert_name}", alertstate="firing"}})',
        "eval_time": "20m",
        "exp_samples": [{"labels": "{}", "value": 1}],
    }
    rule_test = {"interval": "1m", "input_series": [series], "promql_expr_test": [check]}
    path = installation.directory / f"{alert_name}.yaml"
    path.write_text(yaml.safe_dump({"rule_files": [str(MONITORING_DIRECTORY / "alerts.yaml")], "tests": [rule_test]}))
    run_command(require_binary("promtool"), "test", "rules", path)


def get_oversold_ratio(scenario, node):
    labels = {"node": node.name, "resource": "cpu", "cause": "overcommit"}
    return scenario.installation.get_registry_metric("capacity_node_oversold_ratio", **labels)


def overcommit_node(scenario):
    """Scale from two workers to three on one node, and return the node and the new pod."""
    scenario.set_kubelet_behavior(checked_resources=())
    (node,) = scenario.add_nodes(1)
    create_pool(scenario, 2, annotations={"capacity-agent/workers-per-node": "2"})
    old_pods = wait_for_slots(scenario, replicas=2, slot_count=2)
    scenario.patch_workload({"replicas": 3})
    (new_pod,) = wait_for_new_pods(scenario, 3, old_pods)
    assert_even_shares([new_pod], 3)
    return node, new_pod


@pytest.mark.parametrize("pod_options", [{}, SET_LIMITS_OPTIONS], ids=["files", "limits"])
def test_scale_up_second_workload_and_drain_never_wait_for_slot(scenario, pod_options):
    scenario.set_kubelet_behavior(checked_resources=())
    drained_node, remaining_node = scenario.add_nodes(2)
    create_pool(scenario, 4, **pod_options)
    pods = wait_for_slots(scenario, replicas=4, slot_count=2)

    scenario.patch_workload({"replicas": 5})
    assert_even_shares(wait_for_new_pods(scenario, 5, pods), 3)
    pods = scenario.list_pods()
    create_pool(scenario, 2, "second", **pod_options)
    assert_even_shares(wait_for_new_pods(scenario, 7, pods), 4)
    pods = scenario.list_pods()
    drain_under_budget(scenario, drained_node)
    assert_even_shares(wait_for_new_pods(scenario, 7, pods), 7)
    assert count_pods_by_node(scenario.list_pods()) == {remaining_node.name: 7}
    assert get_oversold_ratio(scenario, remaining_node) > 0

    is_new = {name: scenario.start_rollout(name) for name in ("pool", "second")}
    pods = scenario.wait_for_replicas(7, None, predicate=lambda pod: is_new[pod.workload_name](pod))
    assert_even_shares(pods, 7)
    scenario.wait_until(lambda: get_oversold_ratio(scenario, remaining_node) == 0, "the excess to end")
    assert wait_for_slot_record(scenario) == 2
    records = [record for pod in scenario.list_pod_history() for record in pod.sidecar.get_records("capacity.waiting")]
    assert {record.get("reason") for record in records}.isdisjoint({"no_slot", "terminating_pods"})
    assert not scenario.list_registry_requests("delete")


def test_excess_is_in_log_status_metric_and_alert(scenario):
    installation = scenario.installation
    node, new_pod = overcommit_node(scenario)
    excess_cpu = sum(pod.delivered_capacity.cpu + 5 for pod in scenario.list_pods()) - NODE_ALLOCATABLE.cpu
    assert excess_cpu == pytest.approx(NODE_ALLOCATABLE.cpu / 3, rel=0.01)  # Each sidecar requests 5m.

    expected_text = f"{node.name} is oversold by {excess_cpu}m CPU"
    scenario.wait_until(lambda: expected_text in new_pod.get_last_record()["message"], "the sidecar's record")
    scenario.wait_until(
        lambda: expected_text in json.dumps(installation.registry.get_records("registry.oversold")),
        "the registry's record",
    )
    status = json.loads(installation.run_in_registry_pod("status", "--node", node.name, "-o", "json").stdout)
    (node_status,) = status["nodes"]
    assert node_status["oversold_by"]["cpu"] == excess_cpu
    assert node_status["overcommit"]
    assert get_oversold_ratio(scenario, node) == pytest.approx(excess_cpu / NODE_ALLOCATABLE.cpu)
    assert_alert_fires(installation, "CapacityNodesOversold", "capacity_nodes_oversold")


def test_bookings_do_not_exceed_overcommitted_node(scenario):
    overcommit_node(scenario)
    with ExitStack() as stack:
        scheduler = Scheduler(scenario.installation, stack)
        pods = sorted(scenario.list_pods(), key=lambda pod: pod.delivered_capacity.cpu)
        reasons = [
            scheduler.get_refusal_reason(pod.uid, f"{pod.delivered_capacity.cpu}m", worker=pod.uid) for pod in pods
        ]
        assert reasons == [None, None, "NODE_FULL"]
        remaining_cpu = NODE_ALLOCATABLE.cpu - sum(pod.delivered_capacity.cpu for pod in pods[:2])
        assert scheduler.get_refusal_reason(pods[2].uid, f"{remaining_cpu + 1}m", worker=pods[2].uid) == "NODE_FULL"
        assert scheduler.get_refusal_reason(pods[2].uid, f"{remaining_cpu - 100}m", worker=pods[2].uid) is None
