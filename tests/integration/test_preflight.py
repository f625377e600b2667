"""`audit` against what the registry does: its prediction before the opt-in, and its answer for a waiting pod."""

import pytest

from tests.integration.workloads import (
    DEFAULT_STRATEGY,
    NO_INJECT_LABELS,
    SET_LIMITS_OPTIONS,
    build_worker_deployment,
)
from tests.support.builders import INJECT_LABELS

pytestmark = pytest.mark.timeout(900)


def run_live_command(scenario, *args):
    kubeconfig = scenario.installation.client_kubeconfig
    return scenario.run_json_command(*args, "--namespace", scenario.namespace, "--kubeconfig", kubeconfig)


def predict_pool(scenario):
    (workload,) = run_live_command(scenario, "audit", "--selector", "app=pool")["preflight"]["workloads"]
    return workload


def test_prediction_equals_limits_after_opt_in(scenario):
    (node,) = scenario.add_nodes(1)
    scenario.add_other_pod(node, {"requests": {"cpu": "300m", "memory": "200Mi"}})
    scenario.set_kubelet_behavior(checked_resources=())
    options = {"substrate": False, "labels": NO_INJECT_LABELS, "resources": {"requests": {"cpu": "100m"}}}
    scenario.create_workload(build_worker_deployment(2, DEFAULT_STRATEGY, **options))
    scenario.wait_for_replicas(2)
    prediction = predict_pool(scenario)
    assert prediction["findings"] == []
    assert prediction["slot_count"] == 3

    metadata = {"labels": INJECT_LABELS, "annotations": SET_LIMITS_OPTIONS["annotations"]}
    scenario.patch_workload({"template": {"metadata": metadata}})
    pods = scenario.wait_for_replicas(2, predicate=lambda pod: pod.sidecar is not None)
    (share,) = prediction["shares"]
    assert [pod.enforced_limits for pod in pods] == [(share["cpu"], share["memory"])] * 2
    result = predict_pool(scenario)
    assert result["enforced"]
    assert result["shares"] == [share]
    assert result["slot_count"] == 3


def test_commands_and_event_agree_on_waiting_pod(scenario):
    """Without a cap, the scheduler places the fourth pod on the full node."""
    annotations = SET_LIMITS_OPTIONS["annotations"] | {"capacity-agent/spread": "false"}
    scenario.add_nodes(1)
    scenario.create_workload(build_worker_deployment(3, substrate=False, annotations=annotations))
    scenario.wait_for_replicas(3)
    scenario.patch_workload({"replicas": 4})
    (record,) = scenario.wait_for_waiting_records(1, "no_slot")
    cause = record["cause"]
    (pod,) = scenario.list_waiting_pods()

    workers = {worker["pod"]: worker for worker in run_live_command(scenario, "audit")["workers"]}
    assert workers[pod.name].get("cause") == cause
    assert run_live_command(scenario, "explain", pod.name).get("cause") == cause
    events_path = f"/api/v1/namespaces/{scenario.namespace}/events?fieldSelector=involvedObject.name={pod.name}"
    scenario.wait_until(
        lambda: any(cause in event["message"] for event in scenario.cluster.call("GET", events_path)["items"]),
        "the Event",
    )
    for command in (["status"], ["explain", f"{scenario.namespace}/{pod.name}"]):
        result = scenario.installation.run_in_registry_pod(*command, "-o", "json")
        assert cause in result.stdout, result.stderr
