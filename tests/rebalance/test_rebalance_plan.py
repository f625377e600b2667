"""The plan and the steps for specific namespaces."""

import json
import random

import pytest
from msgspec.structs import replace

from capacity_agent.core.errors import InputError, RefusedError
from capacity_agent.core.model.pods import Workload
from capacity_agent.core.model.rebalance_state import STATE_ANNOTATION
from capacity_agent.core.model.slot_settings import SlotRecords
from capacity_agent.core.resources.amounts import ResourcePair
from capacity_agent.kube.objects.namespaces import parse_slot_records
from capacity_agent.kube.objects.schema import KubeObject, decode_object
from capacity_agent.rebalance.steps import plan_step
from tests.rebalance.simulated_cluster import NAMESPACE, SimulatedCluster
from tests.support.builders import NODE_CPU, NODE_MEMORY

POOL = Workload("Deployment", NAMESPACE, "pool")


def start_cluster(replicas=8, *, node_count=2, slot_count=4, is_injected=True):
    cluster = SimulatedCluster(random.Random(0), node_count, is_injected=is_injected)
    cluster.set_replicas("pool", replicas)
    cluster.start_pool(slot_count)
    return cluster


def scale_pool(cluster, replicas, **spec_fields):
    cluster.set_replicas("pool", replicas, **spec_fields)
    cluster.settle()


def taint_node(cluster, name, key):
    cluster.nodes[name] = replace(cluster.nodes[name], taints=((key, "NoSchedule"),))


def test_plan_has_old_and_new_shares():
    cluster = start_cluster()
    scale_pool(cluster, 10)
    plan = cluster.build_plan()
    (workload,) = plan.workloads
    assert plan.records == {"pool": 5, "nodes_all": 5}
    assert {share.cpu for share in workload.previous_shares} == {NODE_CPU // 4}
    assert {share.cpu for share in workload.new_shares} == {NODE_CPU // 5}
    assert len(workload.pods_to_evict) == 8
    assert len(workload.pods_to_recreate) == 2


@pytest.mark.parametrize(("own_value", "flag", "expected"), [(0, 0, 1), (3, 0, 3), (3, 2, 2)])
def test_max_unavailable_defaults_to_workload_value(own_value, flag, expected):
    cluster = start_cluster()
    scale_pool(cluster, 10, max_unavailable=own_value)
    assert cluster.build_plan(max_unavailable=flag).workloads[0].max_unavailable == expected


def test_count_below_replicas_refused():
    with pytest.raises(RefusedError, match="at least 4 are needed for 8 pods on 2 nodes"):
        start_cluster().build_plan(slot_count=3)


def test_count_below_minimum_share_refused():
    with pytest.raises(RefusedError, match="7m CPU on 2 nodes, which is below its minimum of 10m"):
        start_cluster().build_plan(slot_count=1000)


def test_unknown_target_lists_workloads():
    with pytest.raises(InputError, match="the workloads that do are: deployment/pool"):
        start_cluster().build_plan(target=Workload("Deployment", NAMESPACE, "other"))


def test_visible_share_overrides_edited_record():
    cluster = start_cluster()
    share = ResourcePair(NODE_CPU // 4, NODE_MEMORY // 4)
    cluster.pods = {uid: replace(pod, termination_message_share=share) for uid, pod in cluster.pods.items()}
    assert not cluster.build_plan().has_work
    cluster.records = SlotRecords({"pool": 5, "nodes_all": 5})
    assert len(cluster.build_plan(slot_count=5).workloads[0].pods_to_evict) == 8


@pytest.mark.parametrize(("manager", "expected_count"), [("kubectl-annotate", 8), ("capacity-agent", 0)])
def test_first_pods_are_outdated_after_record_edit(manager, expected_count):
    cluster = start_cluster()
    fields = {"f:metadata": {"f:annotations": {".": {}, "f:slots.capacity-agent/pool": {}}}}
    managed_fields = [{"manager": manager, "fieldsV1": fields}]
    metadata = {"annotations": {"slots.capacity-agent/pool": "5"}, "managedFields": managed_fields}
    namespace = json.dumps({"metadata": metadata}).encode()
    cluster.records = parse_slot_records(decode_object(namespace), namespace)
    assert len(cluster.build_plan(slot_count=5).workloads[0].pods_to_evict) == expected_count


def test_resumed_plan_keeps_count_and_availability():
    cluster = start_cluster()
    plan = cluster.build_plan(slot_count=6)
    cluster.records = SlotRecords(plan.records, rebalance=plan.state)
    cluster.pods.popitem()
    resumed_plan = cluster.build_plan()
    assert resumed_plan.records == plan.records
    assert resumed_plan.state.workloads == plan.state.workloads
    assert len(resumed_plan.workloads[0].pods_to_evict) == 7


def test_pods_without_cap_are_evicted_once():
    cluster = start_cluster(is_injected=False)
    old_uids = list(cluster.pods)
    scale_pool(cluster, 10)
    assert cluster.run_rebalance(kill_probability=0.5) == []
    assert sorted(cluster.evicted_uids) == old_uids
    assert not cluster.build_plan().has_work


def test_job_pod_is_awaited():
    cluster = start_cluster(7)
    job = cluster.set_replicas("batch", 1, kind="Job")
    cluster.settle()
    (job_pod,) = cluster.list_pods(job)
    (wait,) = cluster.run_rebalance(slot_count=5)
    assert f"({job_pod.name}) to end" in wait.message
    assert job_pod.uid not in cluster.evicted_uids


def test_cordoned_node_is_evicted_last():
    cluster = start_cluster(6, node_count=3, slot_count=2)
    cordoned_uids = {pod.uid for pod in cluster.pods.values() if pod.node == "node-0"}
    taint_node(cluster, "node-0", "node.kubernetes.io/unschedulable")
    assert cluster.run_rebalance() == []
    assert set(cluster.evicted_uids[-2:]) == cordoned_uids
    assert cluster.lowest_ready_counts[POOL] == 5


def test_pod_terminating_on_lost_node_delays_no_eviction():
    cluster = start_cluster(6, node_count=3, slot_count=2)
    taint_node(cluster, "node-0", "node.kubernetes.io/unreachable")
    cluster.pods = {uid: replace(pod, terminating=pod.node == "node-0") for uid, pod in cluster.pods.items()}
    plan = cluster.build_plan()
    cluster.records = SlotRecords(plan.records, rebalance=plan.state)
    assert len(plan_step(plan, cluster.observe(), is_idle=True).evictions) == 1


def test_unready_replacement_stops_evictions():
    cluster = start_cluster()
    plan = cluster.build_plan(slot_count=5)
    cluster.records = SlotRecords(plan.records, rebalance=plan.state)
    (evicted_pod,) = plan_step(plan, cluster.observe(), is_idle=True).evictions
    del cluster.pods[evicted_pod.uid]
    cluster.settle()
    cluster.ready_uids.remove(max(cluster.pods))
    step = plan_step(plan, cluster.observe(), is_idle=True)
    assert step.evictions == []
    assert "8 run and 7 are ready" in step.waits[0].message


@pytest.mark.parametrize("value", ['"{"', '"[]"', "3", r'"{\"pods\": {\"0\": \"a\"}}"'])
def test_malformed_state_ignored(value):
    namespace = f'{{"metadata": {{"annotations": {{"{STATE_ANNOTATION}": {value}}}}}}}'
    assert parse_slot_records(KubeObject(), namespace.encode()).rebalance is None
