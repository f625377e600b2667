"""The recommendations and reports of `audit`, under a real scheduler and the shipped injection policy."""

import pytest

from tests.cli.output_parsers import parse_recommended_resources
from tests.integration.assertions import get_record_capacity
from tests.integration.workloads import NO_INJECT_LABELS, build_worker_deployment
from tests.support.apiserver import STRATEGIC_MERGE_PATCH
from tests.support.processes import run_cli, wait_until

PLAIN_CONTAINER = {"name": "app", "image": "app"}  # The simulated kubelet runs only containers named worker.
READY_STATUS = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}


def get_pod_state(pod):
    """Return "ready", or the reason of the pod's first condition, or None."""
    if pod["status"]["phase"] == "Running":
        return "ready"
    conditions = pod["status"].get("conditions")
    return conditions[0].get("reason") if conditions else None


def sync_pods(scenario):
    """Act as the kubelet for pods without a worker container, and return each pod's revision and state."""
    collection_path = f"/api/v1/namespaces/{scenario.namespace}/pods"
    states = []
    for pod in scenario.cluster.call("GET", collection_path)["items"]:
        path = f"{collection_path}/{pod['metadata']['name']}"
        state = get_pod_state(pod)
        if "deletionTimestamp" in pod["metadata"]:
            scenario.cluster.request("DELETE", f"{path}?gracePeriodSeconds=0")
        elif pod["spec"].get("nodeName") and state != "ready":
            scenario.cluster.request(
                "PATCH", f"{path}/status", {"status": READY_STATUS}, content_type=STRATEGIC_MERGE_PATCH
            )
        states.append((pod["metadata"]["labels"]["revision"], state))
    return states


def wait_for_revision(scenario, revision, replicas):
    wait_until(lambda: sync_pods(scenario) == [(revision, "ready")] * replicas, f"the {revision} revision")


def apply_revision(scenario, revision, resources):
    container = PLAIN_CONTAINER | {"resources": resources}
    template = {"metadata": {"labels": {"revision": revision}}, "spec": {"containers": [container]}}
    scenario.patch_workload({"template": template})


@pytest.mark.parametrize(("replicas", "with_requests"), [(1, True), (8, True), (8, False)])
def test_recommended_requests_leave_capacity_for_surge(scenario, replicas, with_requests):
    scenario.add_nodes(1)
    labels = NO_INJECT_LABELS | {"revision": "first"}
    deployment = build_worker_deployment(replicas, {"maxUnavailable": 0}, substrate=False, labels=labels)
    deployment["spec"]["template"]["spec"] = {"containers": [PLAIN_CONTAINER]}
    scenario.create_workload(deployment)
    wait_for_revision(scenario, "first", replicas)
    flags = ["--kubeconfig", scenario.cluster.kubeconfig, "--namespace", scenario.namespace, "--selector", "app=pool"]
    recommendation = parse_recommended_resources(run_cli("audit", *flags).stdout)
    resources = recommendation if with_requests else {"limits": recommendation["limits"]}

    apply_revision(scenario, "second", resources)
    wait_for_revision(scenario, "second", replicas)
    assert run_cli("audit", *flags).returncode == 0

    apply_revision(scenario, "third", resources)
    if with_requests:
        wait_for_revision(scenario, "third", replicas)
    else:
        wait_until(lambda: ("third", "Unschedulable") in sync_pods(scenario), "an unschedulable pod")
        assert ("third", "ready") not in sync_pods(scenario)


@pytest.mark.parametrize(
    ("annotations", "substrate", "protection"),
    [({}, True, "files"), ({"capacity-agent/set-limits": "cpu,memory"}, False, "limits"), ({}, False, "registered")],
    ids=["files", "limits", "registered"],
)
def test_audit_reports_protection_of_injected_pods(scenario, annotations, substrate, protection):
    is_share_delivered = protection != "registered"
    replicas = 4 if is_share_delivered else 1  # Two workers that read the whole node would overcommit the node.
    scenario.add_nodes(1)
    scenario.create_workload(build_worker_deployment(replicas, substrate=substrate, annotations=annotations))
    capacities = {pod.name: pod.delivered_capacity for pod in scenario.wait_for_replicas(replicas)}
    for flags in scenario.build_cluster_flags():
        report = scenario.run_json_command("audit", "--namespace", scenario.namespace, *flags)
        assert len(report["workers"]) == replicas
        for record in report["workers"]:
            assert record["protection"] == protection
            assert (get_record_capacity(record) == capacities[record["pod"]]) is is_share_delivered
            assert bool(record["reads"]) is not is_share_delivered
