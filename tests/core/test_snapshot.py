"""Evaluation of random cluster snapshots without a registry."""

import random

import pytest
import yaml

from capacity_agent.audit.evaluator import SnapshotEvaluator
from capacity_agent.audit.protection import CORRECTED
from capacity_agent.core.model.decision import ObservedResources, Policy
from capacity_agent.core.resources.amounts import RESOURCES
from capacity_agent.kube.dump.loader import read_dumps
from tests.core.decision_helpers import SELECTORS
from tests.support.builders import (
    RUNNING_STATUS,
    build_node,
    build_pod,
    build_sidecar_container,
    set_deployment_owner,
    write_dump,
)

EXPORT = {"export": "/run/capacity"}
SIDECAR_SETTINGS = [
    None,
    {},
    EXPORT,
    EXPORT,
    {"set_limits": "cpu,memory"},
    EXPORT | {"observe": "true"},
    EXPORT | {"workers_per_node": "4"},
]


def generate_pool(generator, pool_name):
    """Yield from 1 to 7 pods that have the same owner and template."""
    kind = generator.choice(["ReplicaSet", "StatefulSet", "DaemonSet", "Job", "RayCluster"])
    sidecar_settings = generator.choice(SIDECAR_SETTINGS)
    requests = generator.choice([{}, {"cpu": "50m"}])
    for index in range(generator.randrange(1, 8)):
        node_name = generator.choice(["node-0", "node-1", "node-2", ""])
        is_started = bool(node_name) and generator.random() < 0.5
        pod = build_pod(
            f"{pool_name}{index}", node_name, requests=requests, status=RUNNING_STATUS if is_started else None
        )
        if sidecar_settings is not None:
            pod["spec"]["initContainers"] = [build_sidecar_container(**sidecar_settings)]
        set_deployment_owner(pod, pool_name)
        pod["metadata"]["generation"] = 1
        pod["metadata"]["ownerReferences"][0]["kind"] = kind
        if generator.random() < 0.15:
            pod["metadata"]["deletionTimestamp"] = "2030-01-02T15:00:00Z"
        yield pod


def build_random_cluster(generator):
    items = [build_node(f"node-{index}", cpu=generator.choice(["2", "7510m"])) for index in range(3)]
    for pool_name in "abc":
        items.extend(generate_pool(generator, pool_name))
    return items


@pytest.mark.parametrize("seed", range(40))
def test_snapshot_evaluation_invariants(tmp_path, seed):
    items = build_random_cluster(random.Random(seed))
    json_path = write_dump(tmp_path / "dump.json", *items)
    yaml_path = tmp_path / "dump.yaml"
    yaml_path.write_text(yaml.dump_all(items, Dumper=yaml.CSafeDumper))
    snapshot = read_dumps([str(json_path)], SELECTORS)
    assert read_dumps([str(yaml_path)], SELECTORS) == snapshot

    evaluations = list(SnapshotEvaluator(snapshot, Policy(), "").evaluate_workers())
    assert len(evaluations) == sum(bool(pod.node) for pod in snapshot.pods.values())
    active_evaluations = [entry for entry in evaluations if not snapshot.pods[entry.identity.key].terminating]
    for evaluation in evaluations:
        pod = snapshot.pods[evaluation.identity.key]
        # `explain` gives the same result as `audit`.
        assert SnapshotEvaluator(snapshot, Policy(), "").evaluate_pod(pod, ObservedResources()) == evaluation
        if evaluation.protection in CORRECTED:
            assert pod.sidecar.policy.exports
            assert not pod.sidecar.observing
        capacities = [entry.decision.capacity for entry in active_evaluations if entry.identity.node == pod.node]
        for resource in RESOURCES:
            assert sum(capacity[resource] for capacity in capacities) <= evaluation.view.allocatable[resource]
