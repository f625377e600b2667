"""Pods of Argo Rollouts, Kueue and LeaderWorkerSet. The tests create the objects that those controllers create."""

import time

import pytest

from tests.integration.assertions import assert_even_shares, count_pods_by_node
from tests.integration.slots import list_pod_manifests, wait_for_slots, wait_for_unschedulable_pods
from tests.integration.workloads import (
    DEFAULT_NAME,
    build_worker_deployment,
    build_worker_job,
    build_worker_pod,
    build_worker_stateful_set,
)
from tests.support.builders import build_workload

pytestmark = pytest.mark.timeout(900)

TOPOLOGY_GATES = [{"name": "kueue.x-k8s.io/topology"}]
ADMISSION_GATES = [{"name": "kueue.x-k8s.io/admission"}]


def build_rollout_replica_set(template_hash, *, replicas, rollout_replicas):
    """Return a ReplicaSet as `createDesiredReplicaSet` in Argo Rollouts' rollout/sync.go creates it."""
    labels = {"app": DEFAULT_NAME, "rollouts-pod-template-hash": template_hash}
    replica_set = build_workload(
        "ReplicaSet", build_worker_pod(DEFAULT_NAME), name=DEFAULT_NAME, labels=labels, replicas=replicas
    )
    replica_set["spec"]["selector"]["matchLabels"] = labels
    replica_set["spec"]["template"]["metadata"]["labels"] |= labels
    owner = {"apiVersion": "argoproj.io/v1alpha1", "kind": "Rollout", "name": DEFAULT_NAME, "uid": "0"}
    replica_set["metadata"] |= {
        "name": f"{DEFAULT_NAME}-{template_hash}",
        "annotations": {"rollout.argoproj.io/desired-replicas": str(rollout_replicas)},
        "ownerReferences": [owner | {"controller": True}],
    }
    return replica_set


def wait_for_gated_pods(scenario, count):
    scenario.wait_until(lambda: len(list_pod_manifests(scenario)) == count, f"{count} gated pods")
    return list_pod_manifests(scenario)


def remove_gates(scenario, pod, node=None):
    """Act as Kueue's topology ungater, which adds the assigned `node` to the nodeSelector in the same patch."""
    node_selector = {"kubernetes.io/hostname": node.name} if node else {}
    scenario.cluster.patch(pod, {"spec": {"schedulingGates": None, "nodeSelector": node_selector}})


def test_argo_canary_starts_beside_stable_replicas(scenario):
    scenario.set_kubelet_behavior(simulate_sidecars=True)
    scenario.add_nodes(2)
    scenario.create_workload(build_rollout_replica_set("6f7d8", replicas=10, rollout_replicas=10))
    stable_pods = wait_for_slots(scenario, replicas=10, slot_count=7)
    replaced_uids = scenario.get_replaced_uids()

    scenario.create_workload(build_rollout_replica_set("9c4b5", replicas=3, rollout_replicas=10))
    assert set(wait_for_slots(scenario, replicas=13, slot_count=7)) > set(stable_pods)

    scenario.patch_workload({"replicas": 10}, "pool-9c4b5")
    scenario.patch_workload({"replicas": 0}, "pool-6f7d8")
    assert_even_shares(scenario.wait_for_replicas(10, predicate=lambda pod: pod not in stable_pods), 7)
    assert scenario.get_replaced_uids() == replaced_uids


def test_kueue_pods_pinned_by_hostname_get_slots_of_their_node(scenario):
    nodes = scenario.add_nodes(3)
    scenario.create_workload(build_worker_job(parallelism=12, completions=12, schedulingGates=TOPOLOGY_GATES))
    for index, pod in enumerate(wait_for_gated_pods(scenario, 12)):
        remove_gates(scenario, pod, nodes[index % 3])
        time.sleep(0.2)  # With Kueue's rate limit, the first sidecars of a large Job start before the last ungating.
    assert_even_shares(scenario.wait_for_replicas(12), 4)


def test_kueue_gated_replicas_take_no_slots(scenario):
    scenario.set_kubelet_behavior(simulate_sidecars=True, hold_start=True)
    scenario.add_nodes(2)
    scenario.create_workload(build_worker_deployment(12, schedulingGates=ADMISSION_GATES))
    pods = wait_for_gated_pods(scenario, 12)
    for pod in pods[:2]:
        remove_gates(scenario, pod)
    assert len(count_pods_by_node(scenario.wait_for_scheduled_pods(2))) == 2
    scenario.set_kubelet_behavior(hold_start=False)
    wait_for_slots(scenario, replicas=2, slot_count=1)

    # This pod was created before the record, and so without a cap. Kueue would gate and then admit its replacement.
    remove_gates(scenario, pods[2])
    old_uids = {pod["metadata"]["uid"] for pod in pods}
    (replacement,) = scenario.wait_until(
        lambda: [pod for pod in list_pod_manifests(scenario) if pod["metadata"]["uid"] not in old_uids],
        "the replacement of the pod without a cap",
    )
    remove_gates(scenario, replacement)
    wait_for_unschedulable_pods(scenario, 1)
    scenario.add_nodes(1)
    wait_for_slots(scenario, replicas=3, slot_count=1)


def test_leader_worker_set_pod_is_never_deleted(scenario):
    """Both workloads opt out of the cap, so that their new pods are bound to the full node."""
    annotations = {"capacity-agent/spread": "false"}
    labels = {"leaderworkerset.sigs.k8s.io/name": "model", "leaderworkerset.sigs.k8s.io/group-index": "0"}
    scenario.set_kubelet_behavior(simulate_sidecars=True)
    scenario.add_nodes(1)
    scenario.create_workload(build_worker_stateful_set(2, "Parallel", labels=labels, annotations=annotations))
    wait_for_slots(scenario, replicas=2, slot_count=2)
    scenario.patch_workload({"replicas": 3})
    scenario.wait_for_waiting_records(1, "no_slot")
    (member,) = scenario.list_waiting_pods()
    scenario.create_workload(build_worker_stateful_set(1, name="control", annotations=annotations))
    scenario.wait_for_waiting_records(2, "no_slot")

    scenario.add_nodes(1)
    scenario.wait_for_replicas(1, "control")
    assert scenario.list_waiting_pods() == [member]
    assert {entry["objectRef"]["name"] for entry in scenario.list_registry_requests("delete")} == {"control-0"}
