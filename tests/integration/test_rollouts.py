"""Deployments, with and without a spare slot, keep even shares through rollouts and drains."""

from typing import NamedTuple

import pytest

from tests.integration.assertions import assert_even_shares, count_pods_by_node
from tests.integration.slots import start_pool, wait_for_slots, wait_for_unschedulable_pods
from tests.integration.workloads import DEFAULT_STRATEGY, SUBSTRATE_STRATEGY, build_worker_deployment

pytestmark = pytest.mark.timeout(900)


class PoolLayout(NamedTuple):
    """A Deployment's size, and the expected number of slots on each node."""

    replicas: int
    node_count: int
    slot_count: int


FOUR_PER_NODE = PoolLayout(replicas=8, node_count=2, slot_count=4)
TWO_OR_THREE_PER_NODE = PoolLayout(replicas=8, node_count=3, slot_count=3)
parametrize_layout = pytest.mark.parametrize("layout", [FOUR_PER_NODE, TWO_OR_THREE_PER_NODE], ids=["4", "2-or-3"])


@pytest.mark.parametrize(
    ("layout", "strategy"),
    [
        pytest.param(FOUR_PER_NODE, DEFAULT_STRATEGY, id="4-default"),
        pytest.param(TWO_OR_THREE_PER_NODE, SUBSTRATE_STRATEGY, id="2-or-3-no-surge-one-unavailable"),
        pytest.param(FOUR_PER_NODE, {"maxSurge": 0, "maxUnavailable": 3}, id="4-no-surge-three-unavailable"),
        pytest.param(TWO_OR_THREE_PER_NODE, DEFAULT_STRATEGY, id="2-or-3-default"),
    ],
)
def test_rollouts_keep_even_shares_and_delete_no_pod(scenario, layout, strategy):
    pods = start_pool(scenario, strategy=strategy, **layout._asdict())
    assert pods[0].get_last_record()["cpu"]["count_origin"] == f"{layout.slot_count} slots per node"
    initial_pod_count = len(scenario.list_pod_history())
    replaced_uids = scenario.get_replaced_uids()  # The first pods have no cap.
    for _ in range(2):
        assert_even_shares(scenario.run_rollout(layout.replicas), layout.slot_count)
    assert scenario.get_replaced_uids() == replaced_uids
    assert len(scenario.list_pod_history()) == initial_pod_count + 2 * layout.replicas
    assert not scenario.list_registry_requests("get", "pods")


@parametrize_layout
def test_pod_deletion_and_node_drain_keep_even_shares(scenario, layout):
    replicas, node_count, slot_count = layout
    old_pods = start_pool(scenario, strategy=SUBSTRATE_STRATEGY, **layout._asdict())
    scenario.set_kubelet_behavior(hold_shutdown=True)
    scenario.run_kubectl("delete", "pods", "--all", "--grace-period=3600", "--wait=false")
    scenario.wait_for_scheduled_pods(2 * replicas)
    free_slot_count = node_count * slot_count - replicas

    def are_new_pods_waiting():
        reasons = [pod.get_last_record().get("reason") for pod in scenario.list_waiting_pods()]
        return len(reasons) >= replicas - free_slot_count and set(reasons) == {"terminating_pods"}

    scenario.wait_until(are_new_pods_waiting, "the new pods to wait for the terminating pods")
    scenario.set_kubelet_behavior(hold_shutdown=False)
    assert_even_shares(scenario.wait_for_replicas(replicas, predicate=lambda pod: pod not in old_pods), slot_count)

    ((fullest_node_name, _),) = count_pods_by_node(scenario.list_running_pods()).most_common(1)
    scenario.run_kubectl("drain", "--delete-emptydir-data", fullest_node_name)
    wait_for_unschedulable_pods(scenario, slot_count - free_slot_count)
    scenario.run_kubectl("uncordon", fullest_node_name)
    assert_even_shares(scenario.wait_for_replicas(replicas), slot_count)


@pytest.mark.parametrize("replicas", [1, 3])
def test_small_deployment_reserves_surge_slot(scenario, replicas):
    layout = PoolLayout(replicas=replicas, node_count=1, slot_count=replicas + 1)
    start_pool(scenario, **layout._asdict())
    for _ in range(2):
        assert_even_shares(scenario.run_rollout(replicas), layout.slot_count)
    assert not scenario.get_replaced_uids()


def test_rollout_to_new_node_selector(scenario):
    start_pool(scenario, replicas=6, node_count=2, slot_count=3, strategy=SUBSTRATE_STRATEGY)
    new_nodes = scenario.add_nodes(2, group="new")
    scenario.patch_workload({"template": {"spec": {"nodeSelector": scenario.get_node_selector("new")}}})
    assert_even_shares(scenario.wait_for_replicas(6, predicate=lambda pod: pod.node in new_nodes), 3)


def test_rollout_from_cordoned_nodes(scenario):
    start_pool(scenario, replicas=6, node_count=2, slot_count=3)
    old_node_names = [node.name for node in scenario.nodes]
    new_nodes = scenario.add_nodes(2)
    scenario.run_kubectl("cordon", *old_node_names)
    scenario.start_rollout()
    assert_even_shares(scenario.wait_for_replicas(6, predicate=lambda pod: pod.node in new_nodes), 3)


def test_rollout_with_required_spread_constraint(scenario):
    constraint = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {"matchLabels": {"app": "pool"}},
    }
    start_pool(scenario, replicas=6, node_count=3, slot_count=2, topologySpreadConstraints=[constraint])
    assert_even_shares(scenario.run_rollout(6), 2)


def test_rollout_without_cap_keeps_even_shares(scenario):
    """The registry replaces the surge pods on the full node. The scheduler has only one node to choose at each step."""
    annotations = {"capacity-agent/spread": "false"}
    start_pool(scenario, replicas=2, node_count=1, slot_count=2, strategy=SUBSTRATE_STRATEGY, annotations=annotations)
    scenario.patch_workload({"strategy": {"rollingUpdate": {"maxSurge": 2, "maxUnavailable": 0}}})
    is_new = scenario.start_rollout()
    scenario.wait_for_waiting_records(2, "no_slot")
    waiting_uids = {pod.uid for pod in scenario.list_waiting_pods()}

    scenario.run_kubectl("cordon", scenario.nodes[0].name)
    scenario.add_nodes(1)
    assert_even_shares(scenario.wait_for_replicas(2, predicate=is_new), 2)
    assert scenario.get_replaced_uids() == waiting_uids


def test_node_that_admits_few_pods_raises_count(scenario):
    """One node admits only two pods, so every placement is 4 and 2."""
    scenario.set_kubelet_behavior(simulate_sidecars=True)
    _, small_node = scenario.add_nodes(2)
    patch = {"status": {"allocatable": {"pods": "2"}}}
    scenario.cluster.call("PATCH", f"/api/v1/nodes/{small_node.name}/status", patch)
    scenario.create_workload(build_worker_deployment(6))
    wait_for_slots(scenario, replicas=6, slot_count=4)
    assert_even_shares(scenario.run_rollout(6), 4)


def test_rollout_survives_registry_restart(exclusive_scenario):
    scenario = exclusive_scenario
    layouts = {"four": FOUR_PER_NODE, "three": TWO_OR_THREE_PER_NODE}
    strategies = {"four": SUBSTRATE_STRATEGY, "three": DEFAULT_STRATEGY}
    for name, layout in layouts.items():
        scenario.add_nodes(layout.node_count, group=name)
        scenario.create_workload(build_worker_deployment(layout.replicas, strategies[name], name=name), group=name)
    for name, layout in layouts.items():
        scenario.wait_for_replicas(layout.replicas, name)
    is_new = {name: scenario.start_rollout(name) for name in layouts}
    scenario.wait_until(lambda: any(map(is_new["four"], scenario.list_running_pods("four"))), "the first new worker")

    # Workers that do not terminate keep both rollouts from completing before the restart.
    scenario.set_kubelet_behavior(hold_shutdown=True)
    scenario.installation.restart_registry()
    assert not all(map(is_new["four"], scenario.list_running_pods("four")))
    scenario.set_kubelet_behavior(hold_shutdown=False)
    for name, layout in layouts.items():
        pods = scenario.wait_for_replicas(layout.replicas, name, predicate=is_new[name])
        assert_even_shares(pods, layout.slot_count)
        assert len(count_pods_by_node(pods)) == layout.node_count
