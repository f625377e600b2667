"""The rollout that introduces fixed shares must end with even shares, because they never change while a pod runs."""

import pytest
import yaml

from tests.integration.assertions import assert_even_shares
from tests.integration.workloads import (
    DEFAULT_STRATEGY,
    NO_INJECT_LABELS,
    SET_LIMITS_OPTIONS,
    SUBSTRATE_STRATEGY,
    add_previous_release_sidecar,
    build_worker_deployment,
)
from tests.support.kubelet import NODE_ALLOCATABLE
from tests.support.processes import REPO

pytestmark = pytest.mark.timeout(900)

REQUESTS = {"requests": {"cpu": "500m", "memory": "1Gi"}}
OVERCOMMITTED_RESOURCES = {"limits": {"cpu": "6", "memory": "20Gi"}} | REQUESTS
EXPORT_OPTIONS = {"substrate": False, "annotations": {"capacity-agent/export": "true"}}
# The pod options before and after each migration.
MIGRATIONS = {
    "substrate-without-sidecar": ({"labels": NO_INJECT_LABELS, "resources": REQUESTS}, {"resources": REQUESTS}),
    "not-a-worker": (
        {"labels": NO_INJECT_LABELS, "substrate": False, "resources": REQUESTS},
        EXPORT_OPTIONS | {"resources": REQUESTS},
    ),
    "registration-only": ({"substrate": False}, SET_LIMITS_OPTIONS),
    "observing": ({"annotations": {"capacity-agent/observe": "true"}}, {}),
    "overcommitted-limits": ({"resources": OVERCOMMITTED_RESOURCES}, {}),
}


@pytest.mark.parametrize("strategy", [SUBSTRATE_STRATEGY, DEFAULT_STRATEGY], ids=["no-surge", "default"])
@pytest.mark.parametrize("migration", MIGRATIONS)
def test_migration_from_overcommitted_workers(scenario, migration, strategy):
    old_options, new_options = MIGRATIONS[migration]
    scenario.add_nodes(2)
    scenario.set_kubelet_behavior(checked_resources=())
    scenario.create_workload(build_worker_deployment(4, strategy, **old_options))
    assert all(pod.delivered_capacity.cpu > NODE_ALLOCATABLE.cpu / 2 for pod in scenario.wait_for_replicas(4))
    assert_even_shares(scenario.replace_workload(build_worker_deployment(4, strategy, **new_options)), 2)


def test_migration_from_files_to_limits(scenario):
    scenario.add_nodes(2)
    scenario.create_workload(build_worker_deployment(4, DEFAULT_STRATEGY, **EXPORT_OPTIONS))
    scenario.wait_for_replicas(4)
    pods = scenario.replace_workload(build_worker_deployment(4, DEFAULT_STRATEGY, **SET_LIMITS_OPTIONS))
    assert_even_shares(pods, 2)
    assert all(pod.enforced_limits == pod.delivered_capacity for pod in pods)


def test_migration_from_previous_release_with_explicit_count(scenario):
    scenario.add_nodes(2)
    workload = build_worker_deployment(4, annotations={"capacity-agent/workers-per-node": "2"})
    directory = scenario.installation.directory / scenario.namespace
    scenario.create_workload(add_previous_release_sidecar(workload, directory))
    expected_cpu = (NODE_ALLOCATABLE.cpu - 10) // 2  # Each sidecar requests 5m.
    assert {pod.delivered_capacity.cpu for pod in scenario.wait_for_replicas(4)} == {expected_cpu}
    assert_even_shares(scenario.replace_workload(build_worker_deployment(4)), 2)


def test_substrate_recipe_stops_rollout_until_share_reaches_minimum(scenario):
    patch = yaml.safe_load((REPO / "examples/substrate/workerpool-patch.yaml").read_text())
    scenario.add_nodes(1, NODE_ALLOCATABLE._replace(cpu=2500))
    scenario.set_kubelet_behavior(checked_resources=())
    scenario.create_workload(build_worker_deployment(3, labels=NO_INJECT_LABELS))
    scenario.wait_for_replicas(3)

    scenario.patch_workload({"template": {"metadata": patch["spec"]["template"]}})
    scenario.wait_for_waiting_records(1, "below_minimum")
    assert len(scenario.list_running_pods()) == 2

    scenario.patch_workload({"replicas": 2})
    pods = scenario.wait_for_replicas(2, predicate=lambda pod: pod.sidecar is not None)
    assert_even_shares(pods, 2)
    assert all(pod.enforced_limits == pod.delivered_capacity for pod in pods)
