"""The MutatingAdmissionPolicy that injects the sidecar."""

import pytest

from tests.deploy.cluster import (
    EXPORT_ANNOTATIONS,
    IMAGE,
    LIMITS,
    OPT_OUT_LABELS,
    RESTRICTED_LABELS,
    find_by_name,
    get_measured_containers,
    get_sidecar_container,
    get_sidecar_environment,
)
from tests.support.builders import INJECT_LABELS, WORKER_LABELS, build_restricted_container, build_restricted_pod

CONTAINER_ANNOTATION = "capacity-agent/container"
DEFAULT_CONTAINER_ANNOTATION = "kubectl.kubernetes.io/default-container"


def set_owner(item, kind, name):
    owner = {"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": "1", "controller": True}
    item["metadata"]["ownerReferences"] = [owner]
    return item


def is_injected(cluster, namespace, item):
    response = cluster.create_dry_run(namespace, item)
    assert response.status == 201, response.data.decode()
    return "initContainers" in response.json()["spec"]


def test_labelled_pod_is_injected_and_restricted(cluster, namespace):
    admitted_pod = cluster.admit(namespace, build_restricted_pod(INJECT_LABELS))
    assert admitted_pod["metadata"]["labels"] == INJECT_LABELS | WORKER_LABELS | {"capacity-agent/slot": "false"}
    assert admitted_pod["metadata"]["annotations"] == {
        "capacity-agent/container": "main",
        "capacity-agent/container-reason": "only",
    }
    assert get_sidecar_container(admitted_pod)["image"] == IMAGE
    assert get_sidecar_container(admitted_pod)["restartPolicy"] == "Always"
    assert "CAPACITY_AGENT_EXPORT" not in get_sidecar_environment(admitted_pod)


def test_worker_container_is_unchanged(cluster, namespace):
    assert (
        cluster.admit(namespace, build_restricted_pod(INJECT_LABELS))["spec"]["containers"]
        == cluster.admit(namespace, build_restricted_pod())["spec"]["containers"]
    )


def test_pod_with_api_token_is_injected(cluster, namespace):
    assert is_injected(cluster, namespace, build_restricted_pod(INJECT_LABELS, automountServiceAccountToken=True))


@pytest.mark.parametrize(
    ("namespace_metadata", "pod_metadata", "expected"),
    [
        ({}, {}, False),
        ({}, WORKER_LABELS, False),
        (INJECT_LABELS, {}, True),
        (INJECT_LABELS, INJECT_LABELS, True),
        (INJECT_LABELS, OPT_OUT_LABELS, False),
    ],
)
def test_pod_label_overrides_namespace_label(cluster, namespace_metadata, pod_metadata, expected):
    assert (
        is_injected(cluster, cluster.create_unique_namespace(namespace_metadata), build_restricted_pod(pod_metadata))
        is expected
    )


def test_daemon_set_pod_needs_own_label(cluster):
    namespace = cluster.create_unique_namespace(INJECT_LABELS)
    daemon = set_owner(build_restricted_pod(), "DaemonSet", "logs")
    assert "initContainers" not in cluster.admit(namespace, daemon)["spec"]
    daemon["metadata"]["labels"] = INJECT_LABELS
    assert is_injected(cluster, namespace, daemon)


def test_windows_and_system_pods_are_skipped(cluster):
    assert not is_injected(
        cluster, "default", build_restricted_pod(INJECT_LABELS, nodeSelector={"kubernetes.io/os": "windows"})
    )
    assert not is_injected(cluster, cluster.create_namespace("kube-system"), build_restricted_pod(INJECT_LABELS))


def test_injected_pod_is_not_injected_again(cluster, namespace):
    injected_pod = cluster.admit(namespace, build_restricted_pod(INJECT_LABELS, {"capacity-agent/export": "true"}))
    assert (
        cluster.admit(namespace, build_restricted_pod(injected_pod["metadata"]["labels"], **injected_pod["spec"]))[
            "spec"
        ]
        == injected_pod["spec"]
    )


def test_sidecar_is_first_init_container(cluster, namespace):
    request = build_restricted_pod(
        INJECT_LABELS, initContainers=[build_restricted_container("fetch")], volumes=[{"name": "own", "emptyDir": {}}]
    )
    spec = cluster.admit(namespace, request)["spec"]
    assert [item["name"] for item in spec["initContainers"]] == ["capacity-agent", "fetch"]
    assert spec["volumes"][0] == {"name": "own", "emptyDir": {}}


@pytest.mark.parametrize(
    ("policy", "annotations", "once"),
    [
        ("Always", {}, False),
        ("Never", {}, True),
        ("OnFailure", {}, True),
        ("Never", {"capacity-agent/once": "false"}, False),
        ("Always", {"capacity-agent/once": "true"}, True),
    ],
)
def test_run_to_completion_pod_gets_once_mode(cluster, namespace, policy, annotations, once):
    sidecar = get_sidecar_container(
        cluster.admit(namespace, build_restricted_pod(INJECT_LABELS, annotations, restartPolicy=policy))
    )
    assert ("--once" in sidecar["args"]) is once
    assert ("restartPolicy" in sidecar) is not once
    assert ("startupProbe" in sidecar) is not once


GUARANTEED_RESOURCES = {"limits": {"cpu": "1", "memory": "1Gi"}}
BURSTABLE_RESOURCES = GUARANTEED_RESOURCES | {"requests": {"cpu": "100m"}}


@pytest.mark.parametrize(
    ("resources", "settings", "has_probe"),
    [
        (BURSTABLE_RESOURCES, {}, False),
        (GUARANTEED_RESOURCES, {"on-unlimited": "refuse"}, False),
        (BURSTABLE_RESOURCES, {"set-limits": "cpu,memory"}, False),
        (BURSTABLE_RESOURCES, {"on-unlimited": "refuse"}, True),
        (GUARANTEED_RESOURCES, {"min-cpu": "2"}, True),
        (GUARANTEED_RESOURCES, {"export": "true"}, True),
        ({"limits": {"memory": "1Gi"}}, {}, True),
    ],
)
def test_worker_with_own_limits_waits_only_if_sidecar_can_affect_it(cluster, namespace, resources, settings, has_probe):
    request = build_restricted_pod(INJECT_LABELS, {f"capacity-agent/{name}": text for name, text in settings.items()})
    request["spec"]["containers"][0]["resources"] = resources
    sidecar = get_sidecar_container(cluster.admit(namespace, request))
    assert sidecar["restartPolicy"] == "Always"
    assert ("startupProbe" in sidecar) is has_probe


@pytest.mark.parametrize(
    ("pod_metadata", "namespace_metadata", "limited_names", "expected_container", "reason"),
    [
        ({CONTAINER_ANNOTATION: "b", "primary_container_name": "c"}, {}, "", "b", None),
        ({"primary_container_name": "b"}, {CONTAINER_ANNOTATION: "c"}, "", "b", "primary"),
        ({DEFAULT_CONTAINER_ANNOTATION: "b"}, {CONTAINER_ANNOTATION: "c"}, "", "c", "namespace"),
        (
            {DEFAULT_CONTAINER_ANNOTATION: "b", "primary_container_name": "gone"},
            {CONTAINER_ANNOTATION: "gone"},
            "ab",
            "b",
            "default",
        ),
        ({DEFAULT_CONTAINER_ANNOTATION: "gone"}, {}, "ab", "c", "unlimited"),
        ({}, {}, "a", "a", "first"),
        ({}, {}, "abc", "a", "first"),
    ],
)
def test_worker_container_selection_and_reason(
    cluster, pod_metadata, namespace_metadata, limited_names, expected_container, reason
):
    containers = [build_restricted_container(name, resources=LIMITS if name in limited_names else {}) for name in "abc"]
    request = build_restricted_pod(INJECT_LABELS, pod_metadata | EXPORT_ANNOTATIONS, containers=containers)
    admitted_pod = cluster.admit(cluster.create_unique_namespace({}, namespace_metadata), request)
    annotations = admitted_pod["metadata"]["annotations"]
    assert annotations[CONTAINER_ANNOTATION] == expected_container
    assert annotations.get("capacity-agent/container-reason") == reason
    assert get_measured_containers(admitted_pod) == {expected_container}
    assert [item["name"] for item in admitted_pod["spec"]["containers"] if "volumeMounts" in item] == [
        expected_container
    ]


def test_unknown_container_name_keeps_pod_valid(cluster, namespace):
    admitted_pod = cluster.create_dry_run(
        namespace, build_restricted_pod(INJECT_LABELS, {CONTAINER_ANNOTATION: "typo"})
    ).json()
    assert admitted_pod["metadata"]["annotations"][CONTAINER_ANNOTATION] == "typo"
    assert get_measured_containers(admitted_pod) == {"main"}


def test_native_sidecar_can_be_worker(cluster, namespace):
    init_containers = [build_restricted_container("fetch"), build_restricted_container("cache", restartPolicy="Always")]
    admitted_pod = cluster.admit(
        namespace,
        build_restricted_pod(
            INJECT_LABELS, {CONTAINER_ANNOTATION: "cache"} | EXPORT_ANNOTATIONS, initContainers=init_containers
        ),
    )
    assert get_measured_containers(admitted_pod) == {"cache"}
    assert (
        find_by_name(admitted_pod["spec"]["initContainers"], "cache")["volumeMounts"][0]["mountPath"] == "/run/capacity"
    )


def test_namespace_annotations_are_defaults(cluster):
    defaults = {"capacity-agent/observe": "true", "capacity-agent/workers-per-node": "8", "team": "ours"}
    namespace = cluster.create_unique_namespace(INJECT_LABELS | RESTRICTED_LABELS, defaults)
    admitted_pod = cluster.admit(namespace, build_restricted_pod(annotations={"capacity-agent/workers-per-node": "2"}))
    variables = get_sidecar_environment(admitted_pod)
    assert variables["CAPACITY_AGENT_OBSERVE"] == "true"
    assert variables["CAPACITY_AGENT_WORKERS_PER_NODE"] == "2"
    assert "team" not in admitted_pod["metadata"]["annotations"]


def test_otlp_settings_reach_sidecar(cluster):
    defaults = {"capacity-agent/otlp-protocol": "http/protobuf", "capacity-agent/logs-exporter": "otlp"}
    namespace = cluster.create_unique_namespace(INJECT_LABELS, defaults)
    request = build_restricted_pod(annotations={"capacity-agent/otlp-endpoint": "http://collector:4318"})
    variables = get_sidecar_environment(cluster.admit(namespace, request))
    assert variables["OTEL_EXPORTER_OTLP_ENDPOINT"] == "http://collector:4318"
    assert variables["OTEL_EXPORTER_OTLP_PROTOCOL"] == "http/protobuf"
    assert variables["OTEL_LOGS_EXPORTER"] == "otlp"


def test_sidecar_without_restart_policy_is_valid_only_in_once_mode(cluster):
    """A webhook that is built on a client older than Kubernetes 1.28 drops an init container's restartPolicy."""

    def submit_without_restart_policy(annotations):
        spec = cluster.admit("default", build_restricted_pod(INJECT_LABELS, annotations))["spec"]
        spec["initContainers"][0].pop("restartPolicy", None)
        return cluster.create_dry_run("default", build_restricted_pod(WORKER_LABELS, **spec))

    assert "spec.initContainers[0].startupProbe: Forbidden" in submit_without_restart_policy({}).json()["message"]
    assert submit_without_restart_policy({"capacity-agent/once": "true"}).status == 201


def test_process_cgroup_uses_worker_user(cluster, namespace):
    request = build_restricted_pod(INJECT_LABELS, {"capacity-agent/cgroup": "process"})
    request["spec"]["containers"][0]["securityContext"]["runAsUser"] = 1234
    admitted_pod = cluster.admit(namespace, request)
    security = get_sidecar_container(admitted_pod)["securityContext"]
    assert admitted_pod["spec"]["shareProcessNamespace"] is True
    assert security["runAsUser"] == 1234
    assert security["runAsGroup"] == 2000


def test_sidecar_never_runs_as_root(cluster):
    root_pod = build_restricted_pod(
        INJECT_LABELS, {"capacity-agent/cgroup": "process"}, securityContext={"runAsUser": 0, "runAsGroup": 0}
    )
    security = get_sidecar_container(cluster.admit("default", root_pod))["securityContext"]
    assert security["runAsUser"] == 65532
    assert security["runAsGroup"] == 65532


def test_host_cgroup_is_subject_to_pod_security(cluster, namespace):
    request = build_restricted_pod(INJECT_LABELS, {"capacity-agent/cgroup": "host"})
    volume = find_by_name(cluster.admit("default", request)["spec"]["volumes"], "capacity-agent-cgroup")
    assert volume["hostPath"]["path"] == "/sys/fs/cgroup"
    assert "hostPath" in cluster.create_dry_run(namespace, request).json()["message"]
