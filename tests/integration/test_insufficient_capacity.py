"""Workload kinds and node sizes, and the behavior when a node has no free slot or the registry lacks a permission."""

import pytest

from capacity_agent.core.resources.amounts import ResourcePair
from tests.integration.assertions import assert_even_shares, count_pods_by_node, get_record_capacity
from tests.integration.slots import get_slot_records, start_pool, wait_for_slots
from tests.integration.workloads import (
    SUBSTRATE_STRATEGY,
    build_worker_daemon_set,
    build_worker_deployment,
    build_worker_job,
    build_worker_stateful_set,
)
from tests.support.kubelet import NODE_ALLOCATABLE

pytestmark = pytest.mark.timeout(900)


def scale_up_before_adding_node(scenario):
    """Return two pods without a cap that wait on a full node, although a new node has capacity for them."""
    annotations = {"capacity-agent/spread": "false"}
    start_pool(scenario, replicas=2, node_count=1, slot_count=2, strategy=SUBSTRATE_STRATEGY, annotations=annotations)
    scenario.patch_workload({"replicas": 4})
    scenario.wait_for_waiting_records(2, "no_slot")
    scenario.add_nodes(1)
    return scenario.list_waiting_pods()


def test_count_outlives_neighbour_workload(scenario):
    scenario.add_nodes(1)
    scenario.set_kubelet_behavior(simulate_sidecars=True, hold_start=True)
    for name in "pool", "neighbour":
        scenario.create_workload(build_worker_deployment(1, name=name))
    scenario.wait_for_scheduled_pods(2)
    scenario.set_kubelet_behavior(hold_start=False)
    for name in "pool", "neighbour":
        wait_for_slots(scenario, replicas=1, slot_count=2, name=name)

    scenario.patch_workload({"replicas": 0}, "neighbour")
    scenario.wait_until(lambda: not scenario.list_pods("neighbour"), "the deletion of the neighbour's pod")
    assert_even_shares(scenario.run_rollout(1), 2)


def test_shares_scale_with_node_size(scenario):
    scenario.set_kubelet_behavior(simulate_sidecars=True)
    scenario.add_nodes(1)
    scenario.add_nodes(1, ResourcePair(NODE_ALLOCATABLE.cpu // 2, NODE_ALLOCATABLE.memory // 2))
    scenario.create_workload(build_worker_deployment(6))
    wait_for_slots(scenario, replicas=6, slot_count=3)
    assert_even_shares(scenario.run_rollout(6), 3)


@pytest.mark.parametrize("management_policy", ["Parallel", "OrderedReady"])
def test_stateful_set_gets_even_shares(scenario, management_policy):
    """With OrderedReady, the first pod must start before any other is scheduled."""
    scenario.set_kubelet_behavior(simulate_sidecars=True)
    scenario.add_nodes(2)
    scenario.create_workload(build_worker_stateful_set(4, management_policy))
    assert_even_shares(scenario.wait_for_replicas(4), 2)
    assert_even_shares(scenario.run_rollout(4), 2)


def test_daemon_set_gets_node_minus_other_requests(scenario):
    shared_node, dedicated_node = scenario.add_nodes(2)
    scenario.add_other_pod(shared_node, {"requests": {"cpu": "2", "memory": "4Gi"}})
    scenario.create_workload(build_worker_daemon_set())
    for pods in scenario.wait_for_replicas(2), scenario.run_rollout(2):
        capacities = {pod.node.name: pod.delivered_capacity for pod in pods}
        dedicated_capacity = capacities[dedicated_node.name]
        shared_capacity = capacities[shared_node.name]
        assert 0.97 * NODE_ALLOCATABLE.cpu < dedicated_capacity.cpu < NODE_ALLOCATABLE.cpu
        assert shared_capacity.cpu == dedicated_capacity.cpu - 2000
        assert shared_capacity.memory == dedicated_capacity.memory - (4 << 30)


def test_parallel_job_completes_in_even_slots(scenario):
    scenario.add_nodes(2)
    scenario.create_workload(build_worker_job(parallelism=4, completions=8))
    # The first pods have no cap and cannot be placed again, so the fullest node decides the count.
    slot_count = max(count_pods_by_node(scenario.wait_for_replicas(4)).values())
    scenario.wait_until(lambda: get_slot_records(scenario), "the record of the node group")
    for _ in range(8):
        running_pods = scenario.wait_until(scenario.list_running_pods, "a running worker")
        scenario.complete_worker(running_pods[0])
    scenario.run_kubectl("wait", "--for=condition=Complete", "job/pool", "--timeout=120s")
    pods = scenario.list_pod_history()
    assert [pod.sidecar_exit_codes for pod in pods] == [[0]] * 8
    assert_even_shares(pods, slot_count)
    assert not scenario.list_registry_requests("delete")


def test_audit_and_explain_match_delivered_capacity(scenario):
    scenario.add_nodes(3)
    scenario.create_workload(build_worker_deployment(8))
    pods = wait_for_slots(scenario, replicas=8, slot_count=3)
    capacities = {pod.name: pod.delivered_capacity for pod in pods}
    pod_on_emptiest_node = min(pods, key=lambda pod: len(pod.node.pod_history))
    namespaced_name = f"{scenario.namespace}/{pod_on_emptiest_node.name}"
    for flags in scenario.build_cluster_flags():
        report = scenario.run_json_command("audit", "--namespace", scenario.namespace, *flags)
        assert {record["pod"]: get_record_capacity(record) for record in report["workers"]} == capacities
        record = scenario.run_json_command("explain", namespaced_name, *flags)
        assert get_record_capacity(record) == pod_on_emptiest_node.delivered_capacity
        assert record["cpu"]["count_origin"] == "3 slots per node"
        assert record["delivery"] == "files"
    result = scenario.installation.run_in_registry_pod("explain", namespaced_name)
    assert "3 slots per node" in result.stdout


def test_registry_cannot_delete_started_pod(scenario):
    scenario.add_nodes(1)
    scenario.create_workload(build_worker_deployment(1))
    (pod,) = scenario.wait_for_replicas(1)
    registry_flags = ["--kubeconfig", scenario.installation.registry_kubeconfig, "--namespace", scenario.namespace]
    result = scenario.cluster.run_kubectl(*registry_flags, "delete", "pod", pod.name, "--wait=false")
    assert "ValidatingAdmissionPolicy" in result.stderr
    assert scenario.wait_for_replicas(1) == [pod]


def test_fixed_share_survives_annotation_change_and_database_loss(exclusive_scenario):
    scenario = exclusive_scenario
    workloads = {
        "pool": build_worker_deployment(2),
        "batch": build_worker_job(parallelism=2, completions=2, name="batch"),
    }
    for group, workload in workloads.items():
        scenario.add_nodes(1, group=group)
        scenario.create_workload(workload, group=group)
    pods = scenario.wait_for_replicas(2) + scenario.wait_for_replicas(2, "batch")
    scenario.run_kubectl("annotate", "pod", pods[0].name, "capacity-agent/workers-per-node=10")
    scenario.installation.restart_registry(lose_database=True)
    assert get_record_capacity(scenario.restart_sidecar(pods[0])) == pods[0].delivered_capacity

    # Without a cap, these pods are bound to the full nodes, so only the recovered shares keep them from starting.
    for group in workloads:
        workload = build_worker_deployment(1, name=f"after-{group}", annotations={"capacity-agent/spread": "false"})
        scenario.create_workload(workload, group=group)
    scenario.wait_for_waiting_records(2, "no_slot")
    assert set(scenario.list_running_pods()) == set(pods)


def test_no_replace_leaves_pod_waiting_until_deleted(exclusive_scenario):
    scenario = exclusive_scenario
    installation = scenario.installation
    installation.restart_registry("--no-replace")
    first_pod, second_pod = scale_up_before_adding_node(scenario)
    scenario.run_kubectl("delete", "pod", first_pod.name)
    scenario.wait_until(lambda: len(scenario.list_running_pods()) == 3, "the replacement pod to start")
    assert scenario.list_waiting_pods() == [second_pod]
    assert not scenario.list_registry_requests("delete")

    installation.restart_registry()
    assert_even_shares(scenario.wait_for_replicas(4), 2)
    assert scenario.get_replaced_uids() == {second_pod.uid}
    (record,) = installation.registry.get_records("registry.replaced")
    assert record["pod"] == second_pod.name
    assert scenario.wait_for_event("CapacityReplaced")["involvedObject"]["name"] == second_pod.name
    assert installation.get_registry_metric("capacity_replacements_total") == 1


def test_missing_workloads_permission_requires_explicit_count(exclusive_scenario):
    scenario = exclusive_scenario
    with scenario.installation.revoke_permissions("workloads", "replace"):
        scenario.installation.restart_registry("--no-replace")  # The chart sets this when it omits the permission.
        scenario.add_nodes(1, group="uncounted")
        scenario.create_workload(build_worker_deployment(1, name="uncounted"), group="uncounted")
        (pod,) = scenario.wait_for_scheduled_pods(1)
        refusals = scenario.wait_until(lambda: pod.sidecar.get_records("capacity.refused"), "a refusal")
        assert "workers-per-node" in refusals[0]["remedy"]
        scenario.wait_for_permission_record("deployments")
        assert pod.delivered_capacity is None

        scenario.add_nodes(1)
        scenario.set_kubelet_behavior(hold_start=True)
        annotations = {"capacity-agent/workers-per-node": "2"}
        scenario.create_workload(build_worker_deployment(2, annotations=annotations))
        scenario.create_workload(build_worker_deployment(1, name="neighbour", annotations=annotations))
        scenario.wait_for_scheduled_pods(4)
        scenario.set_kubelet_behavior(hold_start=False)
        assert_even_shares(scenario.wait_for_replicas(2), 3)
        assert_even_shares(scenario.wait_for_replicas(1, "neighbour"), 3)
        assert_even_shares(scenario.run_rollout(2), 3)
        assert not scenario.get_replaced_uids()
    # The refused pod starts once the permission is granted, without a restart of the registry.
    assert_even_shares(scenario.wait_for_replicas(1, "uncounted"), 1)


def test_missing_delete_permission_leaves_pods_waiting(exclusive_scenario):
    scenario = exclusive_scenario
    with scenario.installation.revoke_permissions("replace"):
        waiting_pods = scale_up_before_adding_node(scenario)
        scenario.wait_for_permission_record("delete")
        assert scenario.list_waiting_pods() == waiting_pods
    scenario.installation.restart_registry()  # Otherwise the registry would retry only after a minute.
    assert_even_shares(scenario.wait_for_replicas(4), 2)
