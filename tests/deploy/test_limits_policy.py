"""The ValidatingAdmissionPolicy that warns of workers with neither limits nor the sidecar."""

from pathlib import Path

import pytest

from tests.deploy.cluster import LIMITS, WORKLOAD_KINDS, get_collection_path, get_warning
from tests.support.builders import (
    INJECT_LABELS,
    WORKER_LABELS,
    build_restricted_container,
    build_restricted_pod,
    build_workload,
)
from tests.support.processes import wait_until

NO_LIMITS_MESSAGE = "no cpu or memory limit"


def build_worker_pool(version, **template):
    spec = {"replicas": 8, "template": template} if template else {"replicas": 8}
    return {"apiVersion": f"ate.dev/{version}", "kind": "WorkerPool", "metadata": {"name": "pool"}, "spec": spec}


@pytest.fixture(scope="module", params=["v1", "v1alpha1"])
def pool_version(cluster, request):
    """Return each served version of the WorkerPool API."""
    cluster.run_kubectl("apply", "-f", Path(__file__).with_name("workerpool-crd.yaml"), check=True)
    wait_until(
        lambda: cluster.create_dry_run("default", build_worker_pool(request.param)).status == 201, "the WorkerPool API"
    )
    return request.param


def get_admission_warning(cluster, namespace, item):
    response = cluster.create_dry_run(namespace, item)
    assert response.status == 201, response.data.decode()
    return get_warning(response)


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        ({}, NO_LIMITS_MESSAGE),
        ({"requests": LIMITS["limits"]}, NO_LIMITS_MESSAGE),
        ({"limits": {"memory": "1Gi"}}, "no cpu limit"),
        ({"limits": {"cpu": "500m"}}, "no memory limit"),
        ({"limits": {"cpu": "0", "memory": "1Gi"}}, "no cpu limit"),
    ],
)
def test_missing_limit_is_reported_and_not_added(cluster, namespace, resources, expected):
    response = cluster.create_dry_run(
        namespace, build_restricted_pod(WORKER_LABELS, containers=[build_restricted_container(resources=resources)])
    )
    assert expected in get_warning(response)
    assert "capacity-agent/inject=true" in get_warning(response)
    assert response.json()["spec"]["containers"][0]["resources"].get("limits") == resources.get("limits")


@pytest.mark.parametrize(
    "item",
    [
        pytest.param(build_restricted_pod(), id="no worker"),
        pytest.param(
            build_restricted_pod(WORKER_LABELS, containers=[build_restricted_container(resources=LIMITS)]), id="limits"
        ),
        pytest.param(build_restricted_pod(WORKER_LABELS, resources=LIMITS), id="pod-level limits"),
        pytest.param(
            build_restricted_pod(
                WORKER_LABELS,
                resources={"limits": {"cpu": "1"}},
                containers=[build_restricted_container(resources={"limits": {"memory": 9}})],
            ),
            id="one of each",
        ),
        pytest.param(
            build_restricted_pod(WORKER_LABELS, initContainers=[build_restricted_container("capacity-agent")]),
            id="sidecar",
        ),
        pytest.param(build_restricted_pod(WORKER_LABELS | INJECT_LABELS), id="injected"),
    ],
)
def test_safe_pod_gets_no_warning(cluster, namespace, item):
    assert get_admission_warning(cluster, namespace, item) == ""


@pytest.mark.parametrize(
    ("annotations", "expects_warning"),
    [
        ({"capacity-agent/container": "limited"}, False),
        ({"primary_container_name": "limited"}, False),
        ({"primary_container_name": "gone", "kubectl.kubernetes.io/default-container": "limited"}, False),
        ({"capacity-agent/container": "main"}, True),
        ({"capacity-agent/container": "typo"}, True),
        ({}, True),
    ],
)
def test_only_worker_container_needs_limits(cluster, namespace, annotations, expects_warning):
    item = build_restricted_pod(
        WORKER_LABELS,
        annotations,
        containers=[build_restricted_container("limited", resources=LIMITS), build_restricted_container()],
    )
    assert (NO_LIMITS_MESSAGE in get_admission_warning(cluster, namespace, item)) is expects_warning


def test_substrate_pod_is_worker(cluster, namespace):
    assert NO_LIMITS_MESSAGE in get_admission_warning(
        cluster, namespace, build_restricted_pod({"ate.dev/worker-pool": "pool-a"})
    )


@pytest.mark.parametrize("kind", [*WORKLOAD_KINDS, "ReplicationController"])
def test_workload_template_is_validated(cluster, namespace, kind):
    assert NO_LIMITS_MESSAGE in get_admission_warning(
        cluster, namespace, build_workload(kind, build_restricted_pod(WORKER_LABELS))
    )
    assert NO_LIMITS_MESSAGE in get_admission_warning(
        cluster, namespace, build_workload(kind, build_restricted_pod(), labels=WORKER_LABELS)
    )
    for safe_pod in (
        build_restricted_pod(),
        build_restricted_pod(WORKER_LABELS | INJECT_LABELS),
        build_restricted_pod(WORKER_LABELS, containers=[build_restricted_container(resources=LIMITS)]),
    ):
        assert get_admission_warning(cluster, namespace, build_workload(kind, safe_pod)) == ""


def test_namespace_label_exempts_only_injected_pods(cluster):
    namespace = cluster.create_unique_namespace(INJECT_LABELS)
    assert (
        get_admission_warning(cluster, namespace, build_workload("Deployment", build_restricted_pod(WORKER_LABELS)))
        == ""
    )
    assert NO_LIMITS_MESSAGE in get_admission_warning(
        cluster, namespace, build_workload("DaemonSet", build_restricted_pod(WORKER_LABELS))
    )
    assert NO_LIMITS_MESSAGE in get_admission_warning(
        cluster,
        namespace,
        build_workload("Job", build_restricted_pod(WORKER_LABELS | {"capacity-agent/inject": "false"})),
    )


def test_update_is_validated_only_on_template_change(cluster, namespace):
    item = build_workload("Deployment", build_restricted_pod(WORKER_LABELS))
    cluster.create(get_collection_path(namespace, item), item)
    path = f"{get_collection_path(namespace, item)}/deployment"
    merge_patch_type = "application/merge-patch+json"
    scale_response = cluster.request("PATCH", path, {"spec": {"replicas": 0}}, content_type=merge_patch_type)
    assert scale_response.status == 200
    assert get_warning(scale_response) == ""
    assert NO_LIMITS_MESSAGE in get_warning(
        cluster.request(
            "PATCH", path, {"spec": {"template": {"spec": {"hostname": "new"}}}}, content_type=merge_patch_type
        )
    )


def test_worker_pool_without_limits_gets_warning(cluster, namespace, pool_version):
    message = get_admission_warning(cluster, namespace, build_worker_pool(pool_version))
    assert NO_LIMITS_MESSAGE in message
    assert "spec.template.resources.limits, or set capacity-agent/inject=true in spec.template.labels" in message
    cpu_limited_pool = build_worker_pool(pool_version, resources={"limits": {"cpu": 2}})
    assert "no memory limit" in get_admission_warning(cluster, namespace, cpu_limited_pool)
    assert get_admission_warning(cluster, namespace, build_worker_pool(pool_version, resources=LIMITS)) == ""


@pytest.mark.parametrize(
    ("namespace_labels", "template_labels", "expects_warning"),
    [
        ({}, INJECT_LABELS, False),
        (INJECT_LABELS, {}, False),
        (INJECT_LABELS, {"capacity-agent/inject": "false"}, True),
        ({}, WORKER_LABELS, True),
    ],
)
def test_worker_pool_template_labels_override_namespace(
    cluster, pool_version, namespace_labels, template_labels, expects_warning
):
    pool = build_worker_pool(pool_version, labels=template_labels)
    message = get_admission_warning(cluster, cluster.create_unique_namespace(namespace_labels), pool)
    assert (NO_LIMITS_MESSAGE in message) if expects_warning else (message == "")


def test_worker_pool_settings_are_validated(cluster, namespace, pool_version):
    annotations = {"capacity-agent/container": "worker", "capacity-agent/min-cpu": "1"}
    assert (
        get_admission_warning(
            cluster, namespace, build_worker_pool(pool_version, labels=INJECT_LABELS, annotations=annotations)
        )
        == ""
    )
    misspelled_pool = build_worker_pool(
        pool_version, labels=INJECT_LABELS, annotations={"capacity-agent/min-cpus": "1"}
    )
    assert "unknown annotation capacity-agent/min-cpus" in get_admission_warning(cluster, namespace, misspelled_pool)
    pool = build_worker_pool(pool_version, resources=LIMITS)
    pool["metadata"]["labels"] = INJECT_LABELS
    assert "on the WorkerPool itself" in get_admission_warning(cluster, namespace, pool)
