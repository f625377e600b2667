"""A pod that is valid without the sidecar is valid with the sidecar, and is otherwise unchanged."""

import copy
import json
import os
import random

import pytest

from capacity_agent.core.model.export_files import ORIGINALS_DIRECTORY
from capacity_agent.core.model.pods import select_worker_container
from capacity_agent.core.resources.amounts import MEMORY
from capacity_agent.core.resources.quantity import parse_quantity
from tests.core.decision_helpers import read_pod
from tests.deploy.cluster import LIMITS, OPT_OUT_LABELS, get_sidecar_container
from tests.deploy.generated_pods import NAMESPACES, build_limit_range_spec, generate_pod
from tests.support.builders import INJECT_LABELS, build_restricted_container, build_restricted_pod
from tests.support.processes import wait_until

PODS_PER_NAMESPACE = int(os.environ.get("GENERATED_PODS", "60"))  # For each namespace.
CONTAINER_ANNOTATION = "capacity-agent/container"


def wait_for_limit_ranges(cluster):
    """Wait until the policy has all LimitRanges. It receives them in order, so this creates and awaits one more."""
    name = cluster.create_unique_namespace(INJECT_LABELS)
    limit_range = {"metadata": {"name": "last"}, "spec": build_limit_range_spec(min={"memory": "128Mi"})}
    cluster.create(f"/api/v1/namespaces/{name}/limitranges", limit_range)
    wait_until(lambda: cluster.create_dry_run(name, build_restricted_pod()).status == 201, "the LimitRanges")


def create_constrained_namespace(cluster, *, labels, annotations, ranges, quota):
    """Create a namespace with injection, LimitRanges and a quota, and return its name once they are enforced."""
    name = cluster.create_unique_namespace(INJECT_LABELS | labels, annotations)
    namespace_path = f"/api/v1/namespaces/{name}"
    for index, spec in enumerate(ranges):
        cluster.create(f"{namespace_path}/limitranges", {"metadata": {"name": f"range-{index}"}, "spec": spec})
    if ranges:
        wait_for_limit_ranges(cluster)
    if quota:
        hard = dict.fromkeys(quota, "1P")
        cluster.create(f"{namespace_path}/resourcequotas", {"metadata": {"name": "quota"}, "spec": {"hard": hard}})
        status = {"hard": hard, "used": dict.fromkeys(quota, "0")}  # No controller runs here.
        cluster.call("PATCH", f"{namespace_path}/resourcequotas/quota/status", {"status": status})
        wait_until(
            lambda: "must specify" in cluster.create_dry_run(name, build_restricted_pod(OPT_OUT_LABELS)).data.decode(),
            "the quota",
        )
    return name


def copy_with_labels(item, labels):
    item = copy.deepcopy(item)
    item["metadata"]["labels"] = item["metadata"].get("labels", {}) | labels
    return item


def strip_mounts(containers):
    return [item | {"volumeMounts": None} for item in containers]


def list_user_mounts(containers):
    return [
        mount
        for item in containers
        for mount in item.get("volumeMounts", [])
        if not mount["name"].startswith("kube-api-access")
    ]


def restore_mounts(containers):
    """Return the containers' mounts, with each one that injection replaced at its original path again."""
    mounts = []
    for item in containers:
        container_mounts = list_user_mounts([item])
        original_paths = {
            f"{ORIGINALS_DIRECTORY}/{mount.get('subPath')}": mount["mountPath"] for mount in container_mounts
        }
        for mount in container_mounts:
            mounts.append(mount | {"mountPath": original_paths.get(mount["mountPath"], mount["mountPath"])})
    return mounts


def assert_pod_preserved(before, after):
    """Assert that injection preserves the pod's containers, mounts, volumes and QoS class."""
    original_spec = before["spec"]
    injected_spec = after["spec"]
    sidecar, *other_init_containers = injected_spec["initContainers"]
    original_containers = original_spec.get("initContainers", []) + original_spec["containers"]
    assert strip_mounts(other_init_containers + injected_spec["containers"]) == strip_mounts(original_containers)
    assert all(
        mount in restore_mounts(other_init_containers + injected_spec["containers"])
        for mount in list_user_mounts(original_containers)
    )
    volumes = [
        volume for volume in original_spec.get("volumes", []) if not volume["name"].startswith("kube-api-access")
    ]
    assert injected_spec["volumes"][: len(volumes)] == volumes
    sidecar_mounts = [
        mount for mount in sidecar["volumeMounts"] if not mount["mountPath"].startswith(ORIGINALS_DIRECTORY)
    ]
    assert not {mount["name"] for mount in sidecar_mounts} & {volume["name"] for volume in volumes}
    assert sidecar["securityContext"]["runAsUser"] != 0
    assert parse_quantity(sidecar["resources"].get("limits", {}).get("memory", "64Mi"), MEMORY) >= 64 << 20
    qos = before["status"]["qosClass"]
    assert after["status"]["qosClass"] in ({qos, "Burstable"} if qos == "BestEffort" else {qos})
    assert after["status"]["qosClass"] != "BestEffort" or "resources" in original_spec


def assert_same_worker_container(before, after, inherited):
    """Assert that injection selects the same container as `audit`, for the same reason."""
    if CONTAINER_ANNOTATION not in before["metadata"].get("annotations", {}) | inherited:
        expected_container, expected_reason = select_worker_container(read_pod(before), "")
        actual_container, actual_reason = select_worker_container(read_pod(after), "")
        assert actual_container.name == expected_container.name
        assert actual_reason == expected_reason


@pytest.mark.parametrize("kind", NAMESPACES)
def test_injection_preserves_generated_pods(cluster, kind):
    namespace = create_constrained_namespace(cluster, **NAMESPACES[kind]._asdict())
    rng = random.Random(kind)
    injected_count = 0
    for _ in range(PODS_PER_NAMESPACE):
        item = generate_pod(rng)
        before = cluster.create_dry_run(namespace, copy_with_labels(item, OPT_OUT_LABELS))
        if before.status != 201:
            continue
        after = cluster.create_dry_run(namespace, item)
        assert after.status == 201, f"{after.json()['message']}\n{json.dumps(item)}"
        if all(container_spec["name"] != "capacity-agent" for container_spec in item["spec"]["containers"]):
            assert_pod_preserved(before.json(), after.json())
            assert_same_worker_container(before.json(), after.json(), NAMESPACES[kind].annotations)
            injected_count += 1
    assert injected_count >= PODS_PER_NAMESPACE // 10


@pytest.mark.parametrize(
    ("limit_range", "spec", "expected"),
    [
        ({"min": {"memory": "128Mi"}}, {}, {"requests": {"cpu": "5m", "memory": "128Mi"}}),
        (
            {"max": {"cpu": "50m", "memory": "1Gi"}},
            {},
            {"requests": {"cpu": "50m", "memory": "96Mi"}, "limits": {"cpu": "50m", "memory": "96Mi"}},
        ),
        (
            {"default": {"cpu": "2", "memory": "2Gi"}},
            {"resources": LIMITS, "containers": [build_restricted_container(resources=LIMITS)]},
            {"requests": {"cpu": "0", "memory": "0"}, "limits": {"cpu": "100m", "memory": "96Mi"}},
        ),
    ],
)
def test_sidecar_size_is_clamped_to_limit_range(cluster, limit_range, spec, expected):
    namespace = create_constrained_namespace(
        cluster=cluster, labels={}, annotations={}, ranges=[build_limit_range_spec(**limit_range)], quota=[]
    )
    assert get_sidecar_container(cluster.admit(namespace, build_restricted_pod(**spec)))["resources"] == expected


@pytest.mark.parametrize(
    ("pod_resources", "worker_resources"),
    [
        ({"requests": LIMITS["limits"]}, LIMITS),
        ({"requests": {"cpu": "2", "memory": "1100Mi"}}, LIMITS),
        ({"requests": {"cpu": "1"}}, LIMITS),
        ({"limits": {"cpu": "1"}}, LIMITS),
        (LIMITS, {}),
        (LIMITS, LIMITS),
        ({"limits": {"memory": "200M"}}, {"limits": {"memory": "128Mi"}}),
    ],
)
def test_pod_level_resources_keep_qos_class(cluster, limit_range_namespaces, pod_resources, worker_resources):
    """Kubernetes 1.37 computes pod-level defaults after admission, and earlier versions before it."""
    request = build_restricted_pod(
        resources=pod_resources, containers=[build_restricted_container(resources=worker_resources)]
    )
    valid_count = 0
    for namespace in limit_range_namespaces:
        before = cluster.create_dry_run(namespace, copy_with_labels(request, OPT_OUT_LABELS))
        if before.status == 201:
            assert cluster.admit(namespace, request)["status"]["qosClass"] == before.json()["status"]["qosClass"]
            valid_count += 1
    assert valid_count > 0


@pytest.fixture(scope="module")
def limit_range_namespaces(cluster):
    return [
        create_constrained_namespace(cluster, **NAMESPACES[kind]._asdict())
        for kind in ("plain", "minimum", "defaults", "narrow")
    ]


@pytest.mark.parametrize(("pod_request", "runs_once"), [("255Mi", True), ("256Mi", False)])
def test_sidecar_runs_once_if_minimum_exceeds_pod_level_request(cluster, pod_request, runs_once):
    namespace = create_constrained_namespace(
        cluster=cluster, labels={}, annotations={}, ranges=[build_limit_range_spec(min={"memory": "128Mi"})], quota=[]
    )
    sidecar = get_sidecar_container(
        cluster.admit(namespace, build_restricted_pod(resources={"requests": {"memory": pod_request}}))
    )
    assert sidecar["args"] == (["run", "--once"] if runs_once else ["run"])
    assert ("restartPolicy" in sidecar) is not runs_once


def test_undersized_pod_needs_own_label(cluster):
    namespace = cluster.create_unique_namespace(INJECT_LABELS)
    undersized_pod = build_restricted_pod(resources={"limits": {"cpu": "1", "memory": "32Mi"}})
    assert "initContainers" not in cluster.admit(namespace, undersized_pod)["spec"]
    init_containers = cluster.admit(namespace, copy_with_labels(undersized_pod, INJECT_LABELS))["spec"][
        "initContainers"
    ]
    assert [item["name"] for item in init_containers] == ["capacity-agent"]


def test_huge_pod_stays_within_cel_cost_budget(cluster):
    namespace = create_constrained_namespace(cluster, **NAMESPACES["minimum"]._asdict())
    volumes = [{"name": f"capacity-agent-{index}", "emptyDir": {}} for index in range(500)]
    mounts = [{"name": volume["name"], "mountPath": f"/{volume['name']}"} for volume in volumes]
    containers = [
        build_restricted_container(f"c{index}", resources=LIMITS, volumeMounts=[] if index else mounts)
        for index in range(500)
    ]
    annotations = {"capacity-agent/export": "true", "capacity-agent/on-unlimited": "x" * 250_000}
    response = cluster.create_dry_run(
        namespace, build_restricted_pod({}, annotations, containers=containers, volumes=volumes)
    )
    assert response.status == 201, response.data.decode()[-1000:]
    assert response.json()["status"]["qosClass"] == "Guaranteed"
