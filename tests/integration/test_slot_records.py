"""How a namespace gets its slot records, and how pools behave without a valid one."""

import pytest

from tests.integration.assertions import assert_even_shares
from tests.integration.slots import (
    get_slot_records,
    set_slot_record,
    start_pool,
    wait_for_slot_record,
    wait_for_slots,
    wait_for_unschedulable_pods,
)
from tests.integration.workloads import add_previous_release_sidecar, build_worker_deployment

pytestmark = pytest.mark.timeout(900)


def test_pools_on_separate_nodes_get_separate_counts(scenario):
    """The incident's pools have 320 workers on 40 nodes, and 2,000 on 783."""
    scenario.set_kubelet_behavior(simulate_sidecars=True)
    scenario.add_nodes(2, group="dense")
    scenario.add_nodes(3, group="sparse")
    scenario.create_workload(build_worker_deployment(16, name="dense"), group="dense")
    scenario.create_workload(build_worker_deployment(8, name="sparse"), group="sparse")
    wait_for_slots(scenario, replicas=16, slot_count=8, name="dense")
    wait_for_slots(scenario, replicas=8, slot_count=3, name="sparse")


def test_existing_record_decides_count(scenario):
    set_slot_record(scenario, "5")
    start_pool(scenario, replicas=2, node_count=1, slot_count=5)
    assert not scenario.list_registry_requests("get", "deployments")


def test_workers_per_node_raises_record(scenario):
    start_pool(scenario, replicas=4, node_count=2, slot_count=2)
    scenario.replace_workload(build_worker_deployment(4, annotations={"capacity-agent/workers-per-node": "3"}))
    scenario.patch_workload({"replicas": 6})
    wait_for_slots(scenario, replicas=6, slot_count=3)


@pytest.mark.parametrize("value", ["eight", "99999999999"])
def test_malformed_record_is_ignored_with_warning(scenario, value):
    set_slot_record(scenario, value)
    scenario.set_kubelet_behavior(simulate_sidecars=True)
    scenario.add_nodes(1)
    scenario.create_workload(build_worker_deployment(2))
    assert_even_shares(scenario.wait_for_replicas(2), 2)
    records = scenario.installation.registry.get_records("registry.slots")
    warnings = [record["message"] for record in records if record["severity"] == "WARNING"]
    (warning,) = (message for message in warnings if scenario.namespace in message)
    assert value in warning
    assert "slots.capacity-agent/pool" in warning

    scenario.wait_until(lambda: len(get_slot_records(scenario)) == 2, "the record of the node group")
    scenario.patch_workload({"replicas": 3})
    wait_for_unschedulable_pods(scenario, 1)
    assert get_slot_records(scenario)["pool"] == value


def test_missing_record_permission_keeps_count_without_cap(exclusive_scenario):
    scenario = exclusive_scenario
    with scenario.installation.revoke_permissions("slot-records"):
        scenario.set_kubelet_behavior(simulate_sidecars=True)
        scenario.add_nodes(1)
        scenario.create_workload(build_worker_deployment(2))
        assert_even_shares(scenario.wait_for_replicas(2), 2)
        scenario.wait_for_permission_record("`patch` on namespaces")
        scenario.patch_workload({"replicas": 3})
        scenario.wait_for_waiting_records(1, "no_slot")
        scenario.add_nodes(1)
        assert_even_shares(scenario.wait_for_replicas(3), 2)
        assert get_slot_records(scenario) == {}

        set_slot_record(scenario, "2")
        scenario.patch_workload({"replicas": 5})
        wait_for_unschedulable_pods(scenario, 1)
        assert_even_shares(scenario.wait_for_replicas(4), 2)


def test_upgrade_records_count_of_held_shares(exclusive_scenario):
    scenario = exclusive_scenario
    installation = scenario.installation
    scenario.add_nodes(1)
    installation.restart_registry(lose_database=True, release="0.2.0")
    workload = add_previous_release_sidecar(build_worker_deployment(3), installation.directory / scenario.namespace)
    scenario.create_workload(workload)
    assert_even_shares(scenario.wait_for_replicas(3), 3)
    # A count that was derived from the replicas would now be 1.
    scenario.patch_workload({"replicas": 1})
    (old_pod,) = scenario.wait_for_replicas(1)
    assert get_slot_records(scenario) == {}

    installation.restart_registry()
    assert wait_for_slot_record(scenario) == 3

    scenario.patch_workload({"replicas": 2})
    assert old_pod in wait_for_slots(scenario, replicas=2, slot_count=3)
    assert old_pod.sidecar_exit_codes == []
    assert not old_pod.sidecar.get_records("capacity.changed")

    assert_even_shares(scenario.replace_workload(build_worker_deployment(3)), 3)
    scenario.patch_workload({"replicas": 4})
    wait_for_unschedulable_pods(scenario, 1)
