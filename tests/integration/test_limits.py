"""`set-limits`: an unmodified worker finds its share in its own limits, or does not start."""

import json

import pytest

from capacity_agent.core.resources.amounts import CPU, MEMORY, RESOURCE_NAMES, RESOURCES
from tests.integration.assertions import assert_even_shares, get_record_capacity
from tests.integration.control_plane import get_request_resource
from tests.integration.sidecar_process import build_client_flags
from tests.integration.slots import wait_for_unschedulable_pods
from tests.integration.workloads import DEFAULT_STRATEGY, SET_LIMITS_OPTIONS, build_worker_deployment, build_worker_job
from tests.support.apiserver import STRATEGIC_MERGE_PATCH, get_minor_version
from tests.support.kubelet import NODE_ALLOCATABLE
from tests.support.processes import run_cli

pytestmark = pytest.mark.timeout(900)


def get_worker_resources(pod):
    return pod.manifest["spec"]["containers"][0]["resources"]


def list_resized_names(scenario):
    """Return the sorted pod names of the registry's resize requests, with one entry for each request."""
    return sorted(entry["objectRef"]["name"] for entry in scenario.list_registry_requests("patch", "pods/resize"))


def assert_even_limits(pods, slot_count):
    assert_even_shares(pods, slot_count)
    for pod in pods:
        assert pod.enforced_limits == pod.delivered_capacity
        assert pod.manifest["status"]["qosClass"] == "Burstable"


def create_policy(scenario, resource, spec):
    """Create a LimitRange or a ResourceQuota named `rule`. `resource` is the plural name in the API."""
    path = f"/api/v1/namespaces/{scenario.namespace}/{resource}"
    scenario.cluster.create(path, {"metadata": {"name": "rule"}, "spec": spec})
    if resource == "resourcequotas":
        scenario.wait_until(
            lambda: scenario.cluster.call("GET", f"{path}/rule")["status"].get("used"), "the quota's status"
        )


def create_unstarted_pod(scenario, **pod_options):
    """Return a scheduled pod whose sidecar does not start until `hold_start` is unset."""
    scenario.add_nodes(1)
    scenario.set_kubelet_behavior(hold_start=True)
    scenario.create_workload(build_worker_deployment(1, **SET_LIMITS_OPTIONS, **pod_options))
    (pod,) = scenario.wait_for_scheduled_pods(1)
    return pod


def start_and_expect_refusal(scenario, pod):
    """Start the sidecar of `pod`, check that it refuses to start the worker, and return the record."""
    scenario.set_kubelet_behavior(hold_start=False)
    scenario.wait_until(lambda: pod.sidecar_exit_codes or pod.delivered_capacity, "the sidecar to exit")
    assert pod.delivered_capacity is None
    record = pod.sidecar.get_records("capacity.refused")[0]
    assert record["reason"] == "cannot_set_limits"
    assert record["remedy"]
    return record


def test_limits_are_set_with_one_resize_per_pod(scenario):
    scenario.add_nodes(2)
    scenario.create_workload(build_worker_deployment(4, DEFAULT_STRATEGY, **SET_LIMITS_OPTIONS))
    pods = scenario.wait_for_replicas(4)
    assert_even_limits(pods, 2)
    assert list_resized_names(scenario) == sorted(pod.name for pod in pods)
    for pod in pods:
        assert get_worker_resources(pod)["requests"] == {"cpu": "0", "memory": "0"}
        assert pod.get_last_record()["delivery"] == "limits"

    assert_even_limits(scenario.run_rollout(4), 2)
    resized_names = list_resized_names(scenario)
    assert len(set(resized_names)) == len(resized_names)
    assert "set limits of" in scenario.wait_for_event("CapacityLimitsSet")["message"]


def test_large_workload_needs_few_api_requests(scenario):
    scenario.set_kubelet_behavior(simulate_sidecars=True)
    scenario.add_nodes(6)
    scenario.create_workload(build_worker_deployment(48, **SET_LIMITS_OPTIONS))
    pods = scenario.wait_for_replicas(48)
    assert_even_limits(pods, 8)
    assert list_resized_names(scenario) == sorted(pod.name for pod in pods)
    # The Deployment is read once, and again only when scheduling stalls, as it may on a busy machine.
    reads = [entry for entry in scenario.list_registry_requests() if entry["verb"] in ("get", "list", "watch")]
    assert set(map(get_request_resource, reads)) == {"deployments"}
    assert len(reads) <= 12


@pytest.mark.parametrize("resource", RESOURCES, ids=RESOURCE_NAMES)
def test_only_named_resource_is_limited(scenario, resource):
    resource_name = RESOURCE_NAMES[resource]
    other_name = RESOURCE_NAMES[MEMORY if resource is CPU else CPU]
    annotations = {"capacity-agent/set-limits": resource_name}
    scenario.set_kubelet_behavior(checked_resources=(resource_name,))
    scenario.add_nodes(1)
    scenario.create_workload(build_worker_deployment(2, substrate=False, annotations=annotations))
    for pods in scenario.wait_for_replicas(2), scenario.run_rollout(2):
        assert_even_shares(pods, 2, [resource])
        for pod in pods:
            assert pod.enforced_limits[resource] == pod.delivered_capacity[resource]
            names_by_kind = {kind: list(quantities) for kind, quantities in get_worker_resources(pod).items()}
            assert names_by_kind == {"limits": [resource_name], "requests": [resource_name]}
            record = pod.get_last_record()
            assert record[resource_name]["written"]
            assert not record[other_name].get("written")
            assert record["delivery"] == "none"


def test_job_starts_with_limits(scenario):
    scenario.add_nodes(1)
    scenario.create_workload(build_worker_job(parallelism=2, completions=3, **SET_LIMITS_OPTIONS))
    first_pod, _ = scenario.wait_for_replicas(2)
    scenario.complete_worker(first_pod)
    scenario.wait_until(lambda: len(scenario.list_pod_history()) == 3, "the third pod")
    scenario.wait_for_replicas(2)
    assert_even_limits(scenario.list_pod_history(), 2)


def test_declared_limit_and_requests_are_preserved(scenario):
    resources = {"limits": {"cpu": "500m"}, "requests": {"cpu": "100m", "memory": "1Gi"}}
    scenario.add_nodes(1)
    scenario.create_workload(build_worker_deployment(2, resources=resources, **SET_LIMITS_OPTIONS))
    pods = scenario.wait_for_replicas(2)
    assert_even_shares(pods, 2, [MEMORY])
    for pod in pods:
        assert pod.enforced_limits == pod.delivered_capacity
        assert pod.delivered_capacity.cpu == 500
        assert get_worker_resources(pod)["requests"] == resources["requests"]


def test_limits_satisfy_limit_range_and_quota(scenario):
    minimum = {"cpu": "1m", "memory": "1Mi"}
    create_policy(scenario, "limitranges", {"limits": [{"type": "Container", "min": minimum}]})
    create_policy(scenario, "resourcequotas", {"hard": {"requests.cpu": "100m", "requests.memory": "512Mi"}})
    scenario.add_nodes(1)
    scenario.create_workload(build_worker_deployment(2, **SET_LIMITS_OPTIONS))
    pods = scenario.wait_for_replicas(2)
    assert_even_limits(pods, 2)
    assert [get_worker_resources(pod)["requests"] for pod in pods] == [minimum] * 2


def test_limit_range_default_counts_as_declared_limit(scenario):
    default_limits = {"cpu": "1", "memory": "1Gi"}
    create_policy(scenario, "limitranges", {"limits": [{"type": "Container", "default": default_limits}]})
    scenario.add_nodes(1)
    scenario.create_workload(build_worker_deployment(2, **SET_LIMITS_OPTIONS))
    assert [pod.delivered_capacity for pod in scenario.wait_for_replicas(2)] == [(1000, 1 << 30)] * 2
    assert not list_resized_names(scenario)


@pytest.mark.parametrize(
    ("resource", "spec", "expected_text"),
    [
        ("limitranges", {"limits": [{"type": "Pod", "max": {"cpu": "1"}}]}, "limitrange"),
        ("resourcequotas", {"hard": {"limits.cpu": "1"}}, "quota"),
    ],
    ids=["LimitRange", "quota"],
)
def test_forbidding_policy_blocks_worker_until_deleted(scenario, resource, spec, expected_text):
    """The policy is created after the pod, because it would reject a pod without limits."""
    pod = create_unstarted_pod(scenario)
    create_policy(scenario, resource, spec)

    def is_resize_forbidden():
        patch = {"spec": {"containers": [{"name": "worker", "resources": {"limits": {"cpu": "2"}}}]}}
        path = f"/api/v1/namespaces/{scenario.namespace}/pods/{pod.name}/resize?dryRun=All"
        return scenario.cluster.request("PATCH", path, patch, content_type=STRATEGIC_MERGE_PATCH).status == 403

    scenario.wait_until(is_resize_forbidden, "the API server to enforce the policy")
    assert expected_text in start_and_expect_refusal(scenario, pod)["message"].lower()
    scenario.run_kubectl("delete", resource, "rule")
    assert_even_limits(scenario.wait_for_replicas(1), 1)


def test_pod_level_resources_need_api_server_support(scenario):
    """From Kubernetes 1.36, the API server allows the resize of a pod that has pod-level resources."""
    pod = create_unstarted_pod(scenario, pod_resources={"requests": {"cpu": "1", "memory": "1Gi"}})
    if get_minor_version() < 36:
        assert "pod-level" in start_and_expect_refusal(scenario, pod)["message"]
        return
    scenario.set_kubelet_behavior(hold_start=False)
    assert_even_limits(scenario.wait_for_replicas(1), 1)


def test_infeasible_resize_is_refused(scenario):
    scenario.set_kubelet_behavior(resize_outcome="infeasible")
    pod = create_unstarted_pod(scenario)
    assert "infeasible" in start_and_expect_refusal(scenario, pod)["message"].lower()


@pytest.mark.parametrize(
    "behavior",
    [{"resize_outcome": "unnoticed"}, {"resize_outcome": "deferred"}, {"hold_downward_files": True}],
    ids=["unnoticed", "deferred", "stale-files"],
)
def test_worker_waits_until_kubelet_applies_limits(scenario, behavior):
    scenario.set_kubelet_behavior(**behavior)
    pod = create_unstarted_pod(scenario)
    scenario.set_kubelet_behavior(hold_start=False)
    scenario.wait_until(lambda: "limits" in get_worker_resources(pod), "the resize")
    scenario.wait_for_waiting_records(1, "setting_limits")
    # A restarted sidecar has seen every update that the first process could have mistaken for a completed resize.
    scenario.restart_sidecar(pod, "capacity.waiting")
    scenario.wait_for_waiting_records(1, "setting_limits")

    scenario.set_kubelet_behavior(resize_outcome="applied", hold_downward_files=False)
    assert_even_limits(scenario.wait_for_replicas(1), 1)
    assert list_resized_names(scenario) == [pod.name]


def test_resize_request_for_another_pod_is_denied(scenario):
    scenario.add_nodes(1)
    scenario.set_kubelet_behavior(hold_start=True)
    scenario.create_workload(build_worker_deployment(2, **SET_LIMITS_OPTIONS))
    caller_pod, target_pod = scenario.wait_for_scheduled_pods(2)
    ca_file = caller_pod.sidecar.root / "var/run/capacity-agent/ca.crt"
    token_file = ca_file.with_name("token")
    scenario.wait_until(lambda: token_file.exists() and ca_file.exists(), "the pod's volumes")
    flags = build_client_flags(scenario.installation.registry_address)
    flags += ["--tls-ca", ca_file, "--token-file", token_file]
    flags += ["--root", target_pod.sidecar.root, "--node-name", target_pod.node.name]
    result = run_cli("run", "--once", "--set-limits", "cpu,memory", *flags)
    assert result.returncode == 77
    assert "another pod" in result.stderr
    assert not list_resized_names(scenario)

    scenario.set_kubelet_behavior(hold_start=False)
    assert_even_limits(scenario.wait_for_replicas(2), 2)


def test_written_limit_is_distinguished_from_declared_limit(exclusive_scenario):
    scenario = exclusive_scenario
    installation = scenario.installation
    scenario.add_nodes(1)
    scenario.create_workload(build_worker_deployment(3, resources={"limits": {"cpu": "500m"}}, **SET_LIMITS_OPTIONS))
    first_pod, second_pod, _ = scenario.wait_for_replicas(3)

    def assert_limit_sources(record):
        assert get_record_capacity(record) == first_pod.delivered_capacity
        assert record["cpu"]["source"] == "container_limit"
        assert not record["cpu"].get("written")
        assert record["memory"]["source"] == "node_share"
        assert record["memory"]["written"] is True
        assert record["delivery"] == "limits"

    namespaced_name = f"{scenario.namespace}/{first_pod.name}"
    assert_limit_sources(scenario.restart_sidecar(first_pod))
    for lose_database in False, True:
        installation.restart_registry(lose_database=lose_database)
        assert_limit_sources(scenario.restart_sidecar(first_pod))
        result = installation.run_in_registry_pod("explain", namespaced_name, "-o", "json")
        assert_limit_sources(json.loads(result.stdout))
    for flags in scenario.build_cluster_flags():
        assert_limit_sources(scenario.run_json_command("explain", namespaced_name, *flags))
        report = scenario.run_json_command("audit", "--namespace", scenario.namespace, *flags)
        assert_limit_sources(next(record for record in report["workers"] if record["pod"] == first_pod.name))

    # A declared limit would reduce the shareable capacity. A slot does not, so the replacement's slot is equally large.
    scenario.run_kubectl("delete", "pod", second_pod.name)
    assert_even_shares(scenario.wait_for_replicas(3), 3, [MEMORY])
    scenario.patch_workload({"replicas": 4})
    wait_for_unschedulable_pods(scenario, 1)
    assert len(list_resized_names(scenario)) == 4


def test_missing_resize_permission_blocks_worker(exclusive_scenario):
    scenario = exclusive_scenario
    with scenario.installation.revoke_permissions("resize"):
        pod = create_unstarted_pod(scenario)
        assert "pods/resize" in start_and_expect_refusal(scenario, pod)["message"]
        scenario.wait_for_permission_record("pods/resize")
    (pod,) = scenario.wait_for_replicas(1)
    assert pod.enforced_limits == pod.delivered_capacity
    assert pod.delivered_capacity.cpu < NODE_ALLOCATABLE.cpu
