"""Seeded rebalances of random namespaces. REBALANCE_SEEDS sets the number of seeds for each change."""

import math
import os
import random

import pytest

from tests.rebalance.simulated_cluster import SimulatedCluster
from tests.registry.seeds import run_with_seeds

SEEDS = range(int(os.environ.get("REBALANCE_SEEDS", "15")))


def scale_up(cluster, rng):
    workload = rng.choice(list(cluster.specs))
    replicas = cluster.specs[workload].replicas + rng.randint(1, 8)
    cluster.set_replicas(workload.name, replicas, kind=workload.kind)


def scale_down(cluster, rng):
    for workload, spec in list(cluster.specs.items()):
        cluster.set_replicas(workload.name, rng.randint(1, spec.replicas), kind=workload.kind)


def add_workload(cluster, rng):
    cluster.set_replicas("second", rng.randint(1, 6))


def remove_node(cluster, rng):
    cluster.remove_node(rng.choice(list(cluster.nodes)))


def require_surge(cluster, rng):
    workload = rng.choice(list(cluster.specs))
    cluster.set_replicas(workload.name, cluster.specs[workload].replicas, kind=workload.kind, required_surge=1)


def build_full_cluster(rng):
    """Return 2 to 4 nodes with 1 to 3 running workloads, and fewer free slots than nodes."""
    node_count = rng.randint(2, 4)
    cluster = SimulatedCluster(rng, node_count)
    for index in range(rng.randint(1, 3)):
        cluster.set_replicas(f"pool-{index}", rng.randint(1, 6), kind=rng.choice(["Deployment", "StatefulSet"]))
    cluster.start_pool(math.ceil(sum(spec.replicas for spec in cluster.specs.values()) / node_count))
    return cluster


@pytest.mark.parametrize("change_cluster", [scale_up, scale_down, add_workload, remove_node, require_surge])
def test_rebalance_converges_within_max_unavailable(change_cluster):
    def run_simulation(seed):
        rng = random.Random(seed)
        cluster = build_full_cluster(rng)
        change_cluster(cluster, rng)
        cluster.settle()
        initial_counts = {workload: cluster.count_ready_pods(workload) for workload in cluster.specs}
        slot_total = sum(spec.replicas + spec.required_surge for spec in cluster.specs.values())
        expected_count = math.ceil(slot_total / len(cluster.nodes))
        outdated_uids = [uid for uid in cluster.pods if cluster.slot_counts.get(uid, expected_count) != expected_count]
        max_unavailable = rng.choice([1, 1, 2, 3])

        waits = cluster.run_rebalance(max_unavailable=max_unavailable, kill_probability=rng.choice([0, 0.3]))

        assert waits == []
        assert sorted(cluster.evicted_uids) == outdated_uids
        for workload, spec in cluster.specs.items():
            assert cluster.lowest_ready_counts[workload] >= initial_counts[workload] - max_unavailable
            assert cluster.count_ready_pods(workload) == spec.replicas
            assert {cluster.slot_counts[pod.uid] for pod in cluster.list_pods(workload)} == {expected_count}
        assert not cluster.build_plan().has_work

    run_with_seeds(run_simulation, SEEDS)
