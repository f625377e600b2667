"""Workers whose pod status has more than their spec: summed limits, and resizes that the kubelet has not applied."""

import json

import pytest

from capacity_agent.core.resources.amounts import MEMORY
from capacity_agent.core.resources.quantity import parse_quantity
from tests.integration.assertions import assert_even_shares, get_record_capacity
from tests.integration.workloads import SET_LIMITS_OPTIONS, build_worker_deployment
from tests.support.builders import build_restricted_container

pytestmark = pytest.mark.timeout(900)

GIBIBYTE = 2**30
HELPER_RESOURCES = {"requests": {"cpu": "10m", "memory": "32Mi"}, "limits": {"cpu": "400m", "memory": "320Mi"}}


def get_offline_records(scenario, pod):
    """Return the records that `explain` and `audit` print for `pod`, from the cluster and from a dump."""
    records = []
    for flags in scenario.build_cluster_flags():
        records.append(scenario.run_json_command("explain", f"{scenario.namespace}/{pod.name}", *flags))
        report = scenario.run_json_command("audit", "--namespace", scenario.namespace, *flags)
        records += [record for record in report["workers"] if record["pod"] == pod.name]
    return records


def resize_memory(scenario, pod, limit):
    patch = {"spec": {"containers": [{"name": "worker", "resources": {"limits": {"memory": limit}}}]}}
    scenario.cluster.patch(pod.manifest, patch, "/resize")


def wait_for_memory(scenario, pod, **expected_fields):
    """Wait until the `memory` of the last record of `pod` has `expected_fields`, and return that record."""

    def get_matching_record():
        record = pod.get_last_record()
        return record if expected_fields.items() <= record.get("memory", {}).items() else None

    return scenario.wait_until(get_matching_record, f"{pod.name} to log the memory fields {expected_fields}")


@pytest.mark.parametrize("field", ["containers", "initContainers"])
def test_worker_with_limited_helper_gets_share(scenario, field):
    workload = build_worker_deployment(2, **SET_LIMITS_OPTIONS)
    helper = build_restricted_container("helper", resources=HELPER_RESOURCES)
    workload["spec"]["template"]["spec"].setdefault(field, []).append(helper)
    scenario.add_nodes(1)
    scenario.create_workload(workload)
    pods = scenario.wait_for_replicas(2)
    assert_even_shares(pods, 2)
    for pod in pods:
        assert pod.enforced_limits == pod.delivered_capacity
    for record in get_offline_records(scenario, pods[0]):
        assert get_record_capacity(record) == pods[0].delivered_capacity
    # Clients must have seen the summed limits, also where the API server drops them.
    dump = json.loads(scenario.write_dump().read_text())
    (dumped_pod,) = (item for item in dump["items"] if item["metadata"]["uid"] == pods[0].uid)
    assert parse_quantity(dumped_pod["status"]["resources"]["limits"]["memory"], MEMORY) >= 320 * 2**20


def test_memory_limit_below_usage_stays_charged(scenario):
    resources = {"requests": {"cpu": "100m", "memory": "64Mi"}, "limits": {"cpu": "1", "memory": "4Gi"}}
    scenario.set_kubelet_behavior(checked_resources=())
    scenario.add_nodes(1)
    scenario.create_workload(build_worker_deployment(1, name="limited", substrate=False, resources=resources))
    (limited_pod,) = scenario.wait_for_replicas(1, "limited")
    scenario.create_workload(build_worker_deployment(1, name="neighbour", substrate=False))
    (neighbour_pod,) = scenario.wait_for_replicas(1, "neighbour")
    initial_share = wait_for_memory(scenario, neighbour_pod, undivided=4 * GIBIBYTE)["memory"]["value"]

    scenario.set_kubelet_behavior(resize_outcome="below_usage")
    resize_memory(scenario, limited_pod, "1Gi")
    record = wait_for_memory(scenario, limited_pod, value=GIBIBYTE, charged_limit=4 * GIBIBYTE)
    assert record["severity"] == "WARNING"
    for record in get_offline_records(scenario, neighbour_pod):
        assert record["memory"]["value"] == initial_share
    assert not neighbour_pod.sidecar.get_records("capacity.changed")

    scenario.set_kubelet_behavior(resize_outcome="applied")
    wait_for_memory(scenario, limited_pod, value=GIBIBYTE, charged_limit=0)
    wait_for_memory(scenario, neighbour_pod, value=initial_share + 3 * GIBIBYTE)
