"""The registry's controllers, when the API server fails or denies some of their requests."""

import threading

import pytest

from tests.support import builders
from tests.support.api_proxy import ApiProxy
from tests.support.processes import wait_until

SET_LIMITS = "--set-limits", "cpu", "--workers-per-node", "10"
FORBIDDEN = 'pods "worker" is forbidden: '
# The messages of the admission plugins of Kubernetes 1.36 and 1.37.
TRANSIENT_DENIALS = [
    FORBIDDEN + "not yet ready to handle request",
    FORBIDDEN + 'node "node-a" not found',
    FORBIDDEN + 'failed to get node "node-a": timeout',
    FORBIDDEN + "unable to UPDATE /v1, Resource=pods at this time because there was an error enforcing limit ranges",
    FORBIDDEN + "status unknown for quota: compute, resources: limits.cpu",
]


@pytest.fixture
def proxy(k8s):
    return ApiProxy(k8s)


@pytest.fixture
def registry(k8s, proxy):
    return k8s.start_registry("--kubeconfig", proxy.kubeconfig)


@pytest.fixture
def replica_set(k8s):
    """Create the ReplicaSet `pool` with one replica. No controller runs, so each test creates its pod."""
    pod = builders.build_pod("replica", worker=False)
    del pod["spec"]["nodeName"]
    namespace = k8s.api.create_namespace(k8s.namespace)
    workload = builders.build_workload("ReplicaSet", pod, name="pool", replicas=1)
    k8s.api.create(f"/apis/apps/v1/namespaces/{namespace}/replicasets", workload)


def get_cpu_limit(environment, pod):
    path = f"/api/v1/namespaces/{environment.namespace}/pods/{pod['metadata']['name']}"
    (container,) = environment.api.call("GET", path)["spec"]["containers"]
    return container["resources"].get("limits", {}).get("cpu")


def start_resized_worker(environment, registry, name):
    """Create a pod and start a sidecar that requests its CPU limit. Return the pod."""
    pod = environment.add_pod(name, requests={"cpu": "10m"})
    environment.start_sidecar(registry, *SET_LIMITS, pod=pod, export=False)
    return pod


def start_replica(environment, registry):
    """Create a pod of the ReplicaSet `pool`, and start a sidecar that requests a fixed share. Return the sidecar."""
    pod = builders.build_pod("replica", environment.node, environment.namespace)
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "pool", "uid": "1", "controller": True}
    pod["metadata"]["ownerReferences"] = [owner]
    return environment.start_sidecar(registry, pod=environment.api.add_object(pod), export="fixed")


def test_transient_admission_denials_are_retried(k8s, proxy, registry):
    responses = [(403, {}, {"message": message}) for message in TRANSIENT_DENIALS]
    proxy.response_hook = lambda method, path: responses.pop() if "/resize" in path and responses else None
    pod = start_resized_worker(k8s, registry, "worker")
    assert wait_until(lambda: get_cpu_limit(k8s, pod), registry.get_output) == "751m"
    assert "ERROR" not in [record["severity"] for record in registry.get_records("registry.limits_set")]


def test_denial_by_node_does_not_blame_quota(k8s, proxy, registry):
    message = FORBIDDEN + 'pod resize is only supported on linux nodes, node "node-a" is "windows"'
    proxy.response_hook = lambda method, path: (403, {}, {"message": message}) if "/resize" in path else None
    start_resized_worker(k8s, registry, "worker")
    record = registry.wait_for_record("registry.limits_set")
    assert record["severity"] == "ERROR"
    assert record["message"].endswith(message)


def test_failing_resizes_do_not_block_other_pods(k8s, proxy, registry):
    server_error = 500, {"Retry-After": "60"}, {"message": "failed"}
    proxy.response_hook = lambda method, path: server_error if "/pods/failing-" in path else None
    failing_names = [f"failing-{index}" for index in range(8)]
    for name in failing_names:
        start_resized_worker(k8s, registry, name)
    wait_until(
        lambda: all(proxy.get_request_times(f"/{name}/resize") for name in failing_names),
        "a resize of each failing pod",
    )
    pod = start_resized_worker(k8s, registry, "healthy")
    assert wait_until(lambda: get_cpu_limit(k8s, pod), registry.get_output) == "751m"


@pytest.mark.usefixtures("replica_set")
def test_unauthorized_workload_read_is_logged_and_retried(k8s, proxy, registry):
    proxy.response_hook = lambda method, path: (
        (401, {}, {"message": "Unauthorized"}) if "/replicasets/" in path else None
    )
    sidecar = start_replica(k8s, registry)
    message = registry.wait_for_record("registry.unsynced")["message"]
    assert f"ReplicaSet {k8s.namespace}/pool" in message
    assert "401" in message
    proxy.response_hook = lambda method, path: None
    sidecar.wait_for_capacity(builders.NODE_CPU)


@pytest.mark.usefixtures("replica_set")
def test_pods_recreated_during_workload_read_get_share(k8s, proxy, registry):
    read_released = threading.Event()

    def block_read(method, path):
        if "/replicasets/" in path:
            read_released.wait(60)

    proxy.response_hook = block_read
    old_sidecar = start_replica(k8s, registry)
    wait_until(lambda: proxy.get_request_times("/replicasets/"), "the workload read")
    k8s.api.delete(old_sidecar.pod)
    new_sidecar = start_replica(k8s, registry)
    new_sidecar.wait_for_waiting_record("reading ReplicaSet")
    read_released.set()
    new_sidecar.wait_for_capacity(builders.NODE_CPU)
