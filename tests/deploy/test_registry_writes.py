"""The two policies that confine the registry's deletions and resizes."""

import json
import secrets

import pytest
import urllib3

from tests.support import builders
from tests.support.apiserver import STRATEGIC_MERGE_PATCH
from tests.support.builders import build_restricted_container, build_restricted_pod
from tests.support.processes import wait_until

SIDECAR = build_restricted_container(
    "capacity-agent", restartPolicy="Always", resources={"requests": {"cpu": "5m", "memory": "32Mi"}}
)
WAITING = {"waiting": {"reason": "PodInitializing"}}
TERMINATED = {"terminated": {"exitCode": 1}}
STARTED_STATUSES = [
    {"state": {"running": {}}, "resources": {}},
    {"state": TERMINATED},
    {"state": WAITING, "lastState": TERMINATED},
    {"state": WAITING, "restartCount": 1},
    {"state": WAITING, "containerID": "containerd://1"},
]
SHARE = {"limits": {"cpu": "938m", "memory": "3Gi"}, "requests": {"cpu": "0", "memory": "0"}}


class RegistryAccount:
    """Creates pods as the administrator, and changes them with the registry's service account token."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.namespace = cluster.create_unique_namespace()
        # From Kubernetes 1.36, admission denies the resize of a pod whose node does not exist.
        self.node = f"node-{self.namespace}"
        cluster.add_object(builders.build_node(self.node))
        self.token = cluster.create_token("capacity-agent", "registry", audience=None)
        self.http = urllib3.PoolManager(ca_certs=str(cluster.authority.cert))

    def create_pod(self, owner="ReplicaSet", status=None, worker=None, *, controller=True, labels=None, **spec):
        """Create a pod with the sidecar, the resources `worker` on "main" and the `status` on "other"."""
        containers = [build_restricted_container(resources=worker or {}), build_restricted_container("other")]
        item = build_restricted_pod(
            **{"initContainers": [SIDECAR], "containers": containers, "nodeName": self.node} | spec
        )
        item["metadata"] = {"name": f"pod-{secrets.token_hex(4)}", "namespace": self.namespace, "labels": labels}
        if owner:
            group, _, kind = owner.rpartition("/")
            reference = {"apiVersion": f"{group or 'apps'}/v1", "kind": kind, "name": "pool", "uid": "1"}
            item["metadata"]["ownerReferences"] = [reference | {"controller": controller}]
        if status:
            # The kubelet reports a container's resources only once it runs.
            sidecar = {"name": "capacity-agent", "state": {"running": {}}, "resources": SIDECAR["resources"]}
            statuses = [{"name": "main", "state": WAITING}, {"name": "other"} | status]
            item["status"] = {"initContainerStatuses": [sidecar], "containerStatuses": statuses}
        return self.cluster.add_object(item)

    def send_request(self, method, pod, *, suffix, body, content_type):
        """Send a request as the registry, and return the denial message, or None on success."""
        url = f"{self.cluster.url}/api/v1/namespaces/{self.namespace}/pods/{pod['metadata']['name']}{suffix}"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": content_type}
        response = self.http.request(method, url, body=json.dumps(body), headers=headers)
        assert response.status in (200, 403), response.data.decode()
        return response.json()["message"] if response.status == 403 else None

    def delete_pod(self, pod, preconditions=("uid", "resourceVersion")):
        """Delete `pod` with the named `preconditions`, and return the denial message or None."""
        options = {"preconditions": {name: pod["metadata"][name] for name in preconditions}}
        return self.send_request(method="DELETE", pod=pod, suffix="", body=options, content_type="application/json")

    def resize_pod(self, pod, resources=SHARE, **spec):
        """Set the `resources` of the worker container of `pod`, and return the denial message or None."""
        spec = {"containers": [{"name": "main", "resources": resources}]} | spec
        patch = {"metadata": {"uid": pod["metadata"]["uid"]}, "spec": spec}
        return self.send_request(
            method="PATCH",
            pod=pod,
            suffix="/resize?fieldManager=capacity-agent",
            body=patch,
            content_type=STRATEGIC_MERGE_PATCH,
        )


@pytest.fixture(scope="module")
def account(cluster):
    account = RegistryAccount(cluster)
    wait_until(
        lambda: all(
            write(account.create_pod(status=STARTED_STATUSES[0])) for write in (account.delete_pod, account.resize_pod)
        ),
        "both policies",
    )
    wait_until(lambda: account.resize_pod(account.create_pod()) is None, "the node in the admission plugin's cache")
    return account


def test_pod_without_sidecar_is_protected(account):
    pod_without_sidecar = account.create_pod(initContainers=[SIDECAR | {"name": "mesh"}])
    assert "no capacity-agent sidecar" in account.delete_pod(pod_without_sidecar)
    assert "no capacity-agent sidecar" in account.resize_pod(pod_without_sidecar)


@pytest.mark.parametrize("owner", ["ReplicaSet", "StatefulSet"])
@pytest.mark.parametrize("status", [None, {"state": WAITING}], ids=str)
def test_unstarted_replaceable_pod_can_be_deleted(account, owner, status):
    assert account.delete_pod(account.create_pod(owner, status)) is None


def test_unscheduled_pod_can_be_deleted(account):
    assert account.delete_pod(account.create_pod(nodeName="")) is None


def test_leader_worker_set_pod_is_not_deleted(account):
    pod = account.create_pod("StatefulSet", labels={"leaderworkerset.sigs.k8s.io/name": "model"})
    assert "LeaderWorkerSet" in account.delete_pod(pod)


@pytest.mark.parametrize("status", STARTED_STATUSES, ids=str)
def test_started_pod_is_protected(account, status):
    started_pod = account.create_pod(status=status)
    assert "has started" in account.delete_pod(started_pod)
    assert "has started" in account.resize_pod(started_pod)


@pytest.mark.parametrize(
    "fields",
    [
        {"owner": None},
        {"owner": "batch/Job"},
        {"owner": "DaemonSet"},
        {"owner": "apps.example.com/StatefulSet"},
        {"controller": False},
    ],
    ids=str,
)
def test_pod_without_replacing_controller_is_not_deleted(account, fields):
    assert "would replace" in account.delete_pod(account.create_pod(**fields))


@pytest.mark.parametrize("preconditions", [(), ("uid",), ("resourceVersion",)], ids=str)
def test_deletion_requires_both_preconditions(account, preconditions):
    assert "uid and resourceVersion" in account.delete_pod(account.create_pod(), preconditions)


def test_other_users_are_unrestricted(account):
    running_pod = account.create_pod(None, STARTED_STATUSES[0], {"limits": {"cpu": "1"}})
    patch = {"spec": {"containers": [{"name": "main", "resources": {"limits": {"cpu": "2"}}}]}}
    resized = account.cluster.patch(running_pod, patch, "/resize")
    assert resized["spec"]["containers"][0]["resources"]["limits"] == {"cpu": "2"}
    assert account.cluster.delete(running_pod)["metadata"]["deletionTimestamp"]


@pytest.mark.parametrize(
    ("initial_resources", "patch"),
    [
        ({}, SHARE),
        ({}, {"limits": {"cpu": "938m"}, "requests": {"cpu": "0"}}),
        ({"limits": {"cpu": "1"}}, {"limits": {"memory": "3Gi"}, "requests": {"memory": "0"}}),
        ({"limits": {"cpu": "0"}}, {"limits": {"cpu": "938m"}}),
        ({"requests": {"cpu": "100m", "memory": "1Gi"}}, {"limits": SHARE["limits"]}),
        ({"limits": {"example.com/gpu": "1", "ephemeral-storage": "1Gi"}}, SHARE),
    ],
    ids=str,
)
def test_missing_limit_can_be_added_idempotently(account, initial_resources, patch):
    unstarted_pod = account.create_pod("batch/Job", {"state": WAITING}, initial_resources)
    assert account.resize_pod(unstarted_pod, patch) is None
    assert account.resize_pod(unstarted_pod, patch) is None


@pytest.mark.parametrize(
    ("initial_resources", "patch", "expected_denial"),
    [
        ({"limits": {"cpu": "1"}}, {"limits": {"cpu": "2"}}, "only a missing"),
        ({"limits": {"cpu": "1"}}, {"limits": {"cpu": "0"}, "requests": {"cpu": "0"}}, "only a missing"),
        ({}, {"limits": {"cpu": "0"}}, "only a missing"),
        ({}, {"limits": {"cpu": "938m"}}, "requests must stay"),
        ({}, {"requests": {"cpu": "1"}}, "requests must stay"),
        ({}, {"limits": {"cpu": "938m"}, "requests": SHARE["requests"]}, "requests must stay"),
        ({"requests": {"cpu": "100m"}}, SHARE, "requests must stay"),
    ],
    ids=str,
)
def test_other_resource_changes_are_denied(account, initial_resources, patch, expected_denial):
    assert expected_denial in account.resize_pod(account.create_pod(worker=initial_resources), patch)


@pytest.mark.parametrize(
    "spec",
    [
        {"containers": [{"name": name, "resources": SHARE} for name in ("main", "other")]},
        {"initContainers": [{"name": "capacity-agent", "resources": {"limits": {"cpu": "1"}}}]},
    ],
    ids=["two containers", "the sidecar"],
)
def test_changes_to_other_containers_are_denied(account, spec):
    assert "one container" in account.resize_pod(account.create_pod(), **spec)


@pytest.mark.parametrize("has_started", [False, True])
def test_native_sidecar_can_be_resized_only_before_start(account, has_started):
    pod = account.create_pod(initContainers=[SIDECAR, build_restricted_container("dind", restartPolicy="Always")])
    if has_started:
        status = {"name": "dind", "state": {"running": {}}, "resources": {}}
        account.cluster.patch(pod, {"status": {"initContainerStatuses": [status]}}, "/status")
    denial = account.resize_pod(
        pod, containers=[{"name": "main"}], initContainers=[{"name": "dind", "resources": SHARE}]
    )
    if has_started:
        assert "has started" in denial
    else:
        assert denial is None
