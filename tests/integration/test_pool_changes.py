"""After a pool changes, each pod runs on its slot, or is unschedulable until a node with a free slot joins."""

import pytest

from capacity_agent.core.resources.amounts import MEMORY
from tests.integration.assertions import assert_even_shares, count_pods_by_node
from tests.integration.node_autoscaler import NodeAutoscaler
from tests.integration.slots import (
    get_slot_records,
    start_pool,
    wait_for_slot_record,
    wait_for_slots,
    wait_for_unschedulable_pods,
)
from tests.integration.workloads import (
    DEFAULT_STRATEGY,
    SET_LIMITS_OPTIONS,
    build_worker_deployment,
    build_worker_job,
    build_worker_stateful_set,
)
from tests.support.kubelet import NODE_ALLOCATABLE

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize("pod_options", [{}, SET_LIMITS_OPTIONS], ids=["files", "limits"])
def test_scale_up_on_full_nodes_waits_for_new_node(scenario, pod_options):
    old_pods = start_pool(scenario, replicas=4, node_count=2, slot_count=2, **pod_options)
    replaced_uids = scenario.get_replaced_uids()
    scenario.patch_workload({"replicas": 6})
    event, _ = wait_for_unschedulable_pods(scenario, 2)
    for remedy in "add a node", "rebalance", "on-full: overcommit", "workers-per-node":
        assert remedy in event["message"]

    scenario.add_nodes(1)
    assert set(wait_for_slots(scenario, replicas=6, slot_count=2)) > set(old_pods)
    assert scenario.get_replaced_uids() == replaced_uids


@pytest.mark.parametrize("low_replicas", [0, 2])
def test_rollout_at_low_load_keeps_share(scenario, low_replicas):
    start_pool(scenario, replicas=6, node_count=2, slot_count=3)
    scenario.patch_workload({"replicas": low_replicas})
    scenario.wait_for_scheduled_pods(low_replicas)
    is_new = scenario.start_rollout()
    scenario.wait_until(lambda: list(map(is_new, scenario.list_pods())) == [True] * low_replicas, "the rollout")
    scenario.patch_workload({"replicas": 6})
    wait_for_slots(scenario, replicas=6, slot_count=3)


def test_deployments_on_shared_nodes_roll_out_apart_and_together(scenario):
    replicas_by_name = {"large": 6, "small": 2}
    scenario.set_kubelet_behavior(simulate_sidecars=True, hold_start=True)
    scenario.add_nodes(3)
    for name, replicas in replicas_by_name.items():
        scenario.create_workload(build_worker_deployment(replicas, DEFAULT_STRATEGY, name=name))
    scenario.wait_for_scheduled_pods(8)
    scenario.set_kubelet_behavior(hold_start=False)
    for name, replicas in replicas_by_name.items():
        wait_for_slots(scenario, replicas=replicas, slot_count=3, name=name)
    replaced_uids = scenario.get_replaced_uids()

    for names in ["small"], ["large"], ["small", "large"]:
        is_new = {name: scenario.start_rollout(name) for name in names}
        for name in names:
            assert_even_shares(scenario.wait_for_replicas(replicas_by_name[name], name, predicate=is_new[name]), 3)
    assert scenario.get_replaced_uids() == replaced_uids


def test_second_deployment_uses_node_without_workers(scenario):
    start_pool(scenario, replicas=4, node_count=2, slot_count=2)
    replaced_uids = scenario.get_replaced_uids()
    (free_node,) = scenario.add_nodes(1)
    scenario.add_other_pod(free_node, {"requests": {"cpu": "2"}})
    scenario.create_workload(build_worker_deployment(1, DEFAULT_STRATEGY, name="second"))
    (pod,) = scenario.wait_for_replicas(1, "second")
    assert pod.node is free_node
    assert pod.delivered_capacity.cpu == pytest.approx(5510 / 2, rel=0.01)
    assert scenario.get_replaced_uids() == replaced_uids


@pytest.mark.parametrize(
    "workload",
    [
        build_worker_job(parallelism=2, completions=2, name="second"),
        build_worker_deployment(2, name="second"),
        build_worker_stateful_set(2, "Parallel", name="second"),
    ],
    ids=lambda workload: workload["kind"],
)
def test_second_workload_on_full_node_waits_for_new_node(scenario, workload):
    start_pool(scenario, replicas=4, node_count=1, slot_count=4)
    scenario.create_workload(workload)
    wait_for_unschedulable_pods(scenario, 2)
    scenario.add_nodes(1)
    assert_even_shares(scenario.wait_for_replicas(2, "second"), 4)
    assert not scenario.list_registry_requests("delete")


def test_ordered_stateful_set_counts_only_nodes_that_fit_its_requests(scenario):
    scenario.set_kubelet_behavior(simulate_sidecars=True)
    for node in scenario.add_nodes(3)[1:]:
        scenario.add_other_pod(node, {"requests": {"cpu": "7"}})
    scenario.create_workload(build_worker_stateful_set(3, resources={"requests": {"cpu": "1"}}))
    wait_for_slots(scenario, replicas=3, slot_count=3)


def test_successor_starts_after_other_pod_oversells_node(scenario):
    old_pods = start_pool(scenario, replicas=8, node_count=1, slot_count=8)
    scenario.add_other_pod(scenario.nodes[0], {"requests": {"cpu": "400m"}})
    scenario.evict_pod(old_pods[0].name)
    pods = scenario.wait_for_replicas(8, predicate=lambda pod: pod is not old_pods[0])
    (successor,) = set(pods) - set(old_pods)
    assert successor.delivered_capacity.cpu == pytest.approx((NODE_ALLOCATABLE.cpu - 400) / 8, rel=0.01)
    assert_even_shares(pods, 8, [MEMORY])
    assert not scenario.get_replaced_uids()


def test_nearly_full_node_gets_no_worker(scenario):
    scenario.set_kubelet_behavior(simulate_sidecars=True)
    full_node, *_ = scenario.add_nodes(3)
    scenario.add_other_pod(full_node, {"requests": {"cpu": "7400m", "memory": "27Gi"}})
    scenario.create_workload(build_worker_deployment(6, DEFAULT_STRATEGY, **SET_LIMITS_OPTIONS))
    assert full_node.name not in count_pods_by_node(wait_for_slots(scenario, replicas=6, slot_count=3))

    pods = scenario.run_rollout(6)
    assert full_node.name not in count_pods_by_node(pods)
    assert_even_shares(pods, 3)


def test_simultaneous_jobs_share_node(scenario):
    names = [f"job-{index}" for index in range(5)]
    scenario.set_kubelet_behavior(hold_start=True)
    scenario.add_nodes(1)
    for name in names:
        scenario.create_workload(build_worker_job(parallelism=1, completions=1, name=name))
    scenario.wait_for_scheduled_pods(5)
    scenario.set_kubelet_behavior(hold_start=False)
    assert_even_shares(scenario.wait_for_replicas(5, None), 5)


def test_consecutive_jobs_queue_until_workers_per_node_is_set(scenario):
    def create_jobs(indexes, **pod_options):
        for index in indexes:
            scenario.create_workload(build_worker_job(parallelism=1, completions=1, name=f"job-{index}", **pod_options))

    scenario.add_nodes(1)
    create_jobs([0])
    scenario.wait_for_replicas(1, None)
    scenario.wait_until(lambda: get_slot_records(scenario), "the record of the node group")
    create_jobs(range(1, 5))
    assert "workers-per-node" in wait_for_unschedulable_pods(scenario, 4)[0]["message"]
    for _ in range(5):
        (pod,) = scenario.wait_for_replicas(1, None)
        assert_even_shares([pod], 1)
        scenario.complete_worker(pod)

    create_jobs(range(5, 10), annotations={"capacity-agent/workers-per-node": "5"})
    assert_even_shares(scenario.wait_for_replicas(5, None), 5)
    assert not scenario.list_registry_requests("delete")


def test_node_autoscaler_keeps_share_and_fewest_nodes(scenario):
    start_pool(scenario, replicas=4, node_count=2, slot_count=2)
    replaced_uids = scenario.get_replaced_uids()
    autoscaler = NodeAutoscaler(scenario)

    def run_autoscaler(replicas, predicate=lambda pod: True):
        """Run the autoscaler until it is idle and `replicas` ready pods match `predicate`. Return the node count."""

        def is_settled():
            pods = scenario.list_pods()
            was_complete = len(pods) == replicas and all(pod.ready and predicate(pod) for pod in pods)
            return autoscaler.run_once() and was_complete

        scenario.wait_until(is_settled, f"{replicas} ready pods and an idle autoscaler")
        return len(autoscaler.node_names)

    scenario.patch_workload({"replicas": 6})
    assert run_autoscaler(6) == 3
    assert run_autoscaler(6, scenario.start_rollout()) == 3
    # Every slot is in use, so these rollouts cannot begin without another node.
    scenario.patch_workload({"strategy": {"rollingUpdate": {"maxUnavailable": 0}}})
    for _ in range(2):
        assert run_autoscaler(6, scenario.start_rollout()) == 3
    assert len(scenario.nodes) >= 5
    scenario.patch_workload({"replicas": 3})
    assert run_autoscaler(3) == 2

    assert_even_shares([pod for pod in scenario.list_pod_history() if pod.delivered_capacity], 2)
    assert wait_for_slot_record(scenario) == 2
    assert scenario.get_replaced_uids() == replaced_uids
