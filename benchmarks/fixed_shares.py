"""Turns the workers of a LargeCluster into pods of Deployments that take fixed shares."""

import copy
from collections import Counter
from contextlib import contextmanager

from benchmarks.large_cluster import NAMESPACE
from capacity_agent.core.model.slot_settings import RECORD_PREFIX
from tests.support.builders import build_deployment, build_node, set_deployment_owner
from tests.support.processes import wait_until

POOL_LABEL = "ate.dev/worker-pool"
_SCALE_UP_FACTOR = 1.25
_RECORDED_SLOT_COUNT = "3"


def build_fixed_share_pod(worker, deployment_name=None):
    """Return a copy of `worker` whose sidecar exports files. `deployment_name` defaults to the name of its pool."""
    pod = copy.deepcopy(worker)
    pod["spec"]["initContainers"][0]["args"] = ["run", "--export", "/run/capacity"]
    return set_deployment_owner(pod, deployment_name or pod["metadata"]["labels"][POOL_LABEL])


def build_one_replica_deployments(cluster, deployment_count, *, pods_per_node, waiting_fraction=0):
    """Return the nodes and pods of one-replica Deployments. `waiting_fraction` of the pods have not started."""
    nodes = [build_node(f"node-{index}", "192", "768Gi") for index in range(deployment_count // pods_per_node)]
    pods = []
    for index in range(deployment_count):
        worker = cluster.build_pod(f"worker-{index}", f"node-{index // pods_per_node}", pool_index=index % 8)
        pods.append(build_fixed_share_pod(worker, f"workload-{index}"))
    for pod in pods[: round(deployment_count * waiting_fraction)]:
        pod["status"] = {"phase": "Pending"}
    return nodes + pods


@contextmanager
def use_scaled_up_deployments(cluster):
    """Give the live workers fixed shares, and Deployments that were scaled up, so that `rebalance` has work."""
    pod_counts = Counter(worker["metadata"]["labels"][POOL_LABEL] for worker in cluster.workers)
    for name, pod_count in pod_counts.items():
        deployment = build_deployment(name=name, replicas=round(pod_count * _SCALE_UP_FACTOR))
        cluster.api.create(f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments", deployment)
    _set_records(cluster, pod_counts, _RECORDED_SLOT_COUNT)
    _replace_pods(cluster, [build_fixed_share_pod(worker) for worker in cluster.workers])
    yield
    _replace_pods(cluster, cluster.workers)
    _set_records(cluster, pod_counts, None)


def _set_records(cluster, deployment_names, slot_count):
    annotations = {RECORD_PREFIX + name: slot_count for name in deployment_names}
    cluster.api.call("PATCH", f"/api/v1/namespaces/{NAMESPACE}", {"metadata": {"annotations": annotations}})


def _replace_pods(cluster, pods):
    cluster.write_to_etcd(pods)
    metadata = pods[-1]["metadata"]
    path = f"/api/v1/namespaces/{NAMESPACE}/pods/{metadata['name']}?resourceVersion=0"
    wait_until(
        lambda: cluster.api.call("GET", path)["metadata"]["labels"] == metadata["labels"],
        "the API server's cache",
        timeout=300,
    )
