"""The kustomize components that add the sidecar to a workload."""

import pytest

from tests.deploy.cluster import (
    LIMITS,
    WORKLOAD_KINDS,
    apply_components,
    find_by_name,
    get_measured_containers,
    get_sidecar_container,
    get_sidecar_environment,
)
from tests.support.builders import (
    INJECT_LABELS,
    WORKER_LABELS,
    build_pod_from_template,
    build_restricted_container,
    build_restricted_pod,
    build_workload,
)


def build_multi_container_pod():
    return build_restricted_pod(
        initContainers=[build_restricted_container("fetch")],
        containers=[
            build_restricted_container("work", volumeMounts=[{"name": "own", "mountPath": "/own"}]),
            build_restricted_container("assist"),
        ],
        volumes=[{"name": "own", "emptyDir": {}}],
    )


@pytest.fixture(scope="module")
def patched_workloads(tmp_path_factory):
    """A workload of each kind after the components sidecar, export and cgroup, by kind."""
    items = [build_workload(kind, build_multi_container_pod(), labels=WORKER_LABELS) for kind in WORKLOAD_KINDS]
    directory = tmp_path_factory.mktemp("components")
    return {item["kind"]: item for item in apply_components(directory, items, "sidecar", "export", "cgroup")}


@pytest.mark.parametrize("kind", WORKLOAD_KINDS)
def test_sidecar_is_restricted_and_measures_first_container(cluster, namespace, patched_workloads, kind):
    cluster.admit(namespace, patched_workloads[kind])
    admitted_pod = cluster.admit(namespace, build_pod_from_template(patched_workloads[kind]))
    assert admitted_pod["metadata"]["labels"] == {"app": kind.lower()} | WORKER_LABELS
    assert [item["name"] for item in admitted_pod["spec"]["initContainers"]] == ["capacity-agent", "fetch"]
    assert get_measured_containers(admitted_pod) == {"work"}
    assert get_sidecar_environment(admitted_pod)["CAPACITY_AGENT_CONTAINER"] == "work"
    worker_container, helper_container = admitted_pod["spec"]["containers"]
    assert worker_container["name"] == "work"
    assert helper_container["name"] == "assist"
    assert {mount["mountPath"] for mount in worker_container["volumeMounts"]} == {"/own", "/run/capacity"}
    assert "volumeMounts" not in helper_container


@pytest.mark.parametrize("kind", ["Job", "CronJob"])
def test_jobs_get_init_container(patched_workloads, kind):
    pod = build_pod_from_template(patched_workloads[kind])
    assert get_sidecar_container(pod)["args"] == ["run", "--once"]
    assert not {"restartPolicy", "startupProbe"} & set(get_sidecar_container(pod))
    assert "shareProcessNamespace" not in pod["spec"]


def test_startup_probe_reads_status_file(patched_workloads):
    pod = build_pod_from_template(patched_workloads["Deployment"])
    sidecar = get_sidecar_container(pod)
    assert sidecar["restartPolicy"] == "Always"
    assert get_sidecar_environment(pod)["CAPACITY_AGENT_STATUS_FILE"] == sidecar["startupProbe"]["exec"]["command"][-1]


def test_downward_api_uses_millicores_and_bytes(patched_workloads):
    volumes = build_pod_from_template(patched_workloads["Deployment"])["spec"]["volumes"]
    items = find_by_name(volumes, "capacity-agent-podinfo")["downwardAPI"]["items"]
    fields = {item["path"]: item["resourceFieldRef"] for item in items if "resourceFieldRef" in item}
    assert {path: (field["resource"], field["divisor"]) for path, field in fields.items()} == {
        "cpu_limit_milli": ("limits.cpu", "1m"),
        "cpu_request_milli": ("requests.cpu", "1m"),
        "memory_limit_bytes": ("limits.memory", "1"),
        "memory_request_bytes": ("requests.memory", "1"),
    }


def test_cgroup_component_shares_processes_and_user(patched_workloads):
    pod = build_pod_from_template(patched_workloads["Deployment"])
    assert pod["spec"]["shareProcessNamespace"] is True
    assert not {"runAsUser", "runAsGroup"} & set(get_sidecar_container(pod)["securityContext"])


def test_host_cgroup_is_mounted_read_only(cluster, tmp_path):
    (item,) = apply_components(
        tmp_path, [build_workload("Deployment", build_restricted_pod(), labels=WORKER_LABELS)], "sidecar", "host-cgroup"
    )
    admitted_pod = cluster.admit("default", build_pod_from_template(item))
    assert find_by_name(get_sidecar_container(admitted_pod)["volumeMounts"], "capacity-agent-cgroup") == {
        "name": "capacity-agent-cgroup",
        "mountPath": get_sidecar_environment(admitted_pod)["CAPACITY_AGENT_HOST_CGROUP"],
        "readOnly": True,
    }


def test_unlabelled_workload_is_unchanged(tmp_path):
    item = build_workload("Deployment", build_restricted_pod(), labels={"team": "other"})
    assert apply_components(tmp_path, [item], "sidecar", "export", "cgroup", "host-cgroup") == [item]


POD_VARIANTS = {
    "plain": build_restricted_pod(),
    "memory-limit": build_restricted_pod(
        containers=[build_restricted_container(resources={"requests": {"cpu": 1}, "limits": {"memory": "1Gi"}})]
    ),
    "cpu-limit": build_restricted_pod(containers=[build_restricted_container(resources={"limits": {"cpu": 2}})]),
    "guaranteed": build_restricted_pod(containers=[build_restricted_container(resources=LIMITS)]),
    "pod-limits": build_restricted_pod(resources=LIMITS),
    "pod-memory": build_restricted_pod(resources={"limits": {"memory": "1Gi"}}),
    "pod-requests": build_restricted_pod(
        resources={"requests": LIMITS["limits"]}, containers=[build_restricted_container(resources=LIMITS)]
    ),
    "sized": build_restricted_pod(
        annotations={"capacity-agent/sidecar-cpu": "50m", "capacity-agent/sidecar-memory": "128Mi"}
    ),
    "observed": build_restricted_pod(annotations={"capacity-agent/observe": "true"}),
    "refusing": build_restricted_pod(annotations={"capacity-agent/on-unlimited": "refuse"}),
    "cpu-only": build_restricted_pod(annotations={"capacity-agent/set-limits": "cpu"}),
    "no-limits": build_restricted_pod(annotations={"capacity-agent/set-limits": "none"}),
}


def build_named_workload(kind, name, labels):
    """Return a workload of `kind` whose template is the pod variant `name`."""
    return build_workload(kind, POD_VARIANTS[name], name=f"{kind.lower()}-{name}", labels=labels)


def normalize_pod(admitted_pod):
    """Return the spec with its named lists sorted, the sidecar's environment, and the QoS class."""
    for items in (
        admitted_pod["spec"]["volumes"],
        get_sidecar_container(admitted_pod)["env"],
        get_sidecar_container(admitted_pod)["volumeMounts"],
    ):
        items.sort(key=lambda item: item["name"])
    admitted_pod["spec"]["containers"][0].pop("resizePolicy", None)  # No cluster that has injection needs it.
    return admitted_pod["spec"], get_sidecar_environment(admitted_pod), admitted_pod["status"]["qosClass"]


@pytest.mark.parametrize(
    ("components", "annotations"),
    [
        ([], {}),
        (["export"], {"capacity-agent/export": "true"}),
        (["set-limits"], {"capacity-agent/set-limits": "cpu,memory"}),
    ],
)
def test_components_match_injection(cluster, namespace, tmp_path, components, annotations):
    variants = [(kind, name) for kind in ("Deployment", "Job") for name in POD_VARIANTS]
    labels = WORKER_LABELS | {"team": "ours"}
    patched_items = apply_components(
        tmp_path, [build_named_workload(*variant, labels) for variant in variants], "sidecar", *components
    )
    for kind, name in variants:
        (item,) = (item for item in patched_items if item["metadata"]["name"] == f"{kind.lower()}-{name}")
        assert cluster.create_dry_run(namespace, item).json()["metadata"]["labels"] == labels
        unpatched_pod = build_pod_from_template(build_named_workload(kind, name, {}))
        unpatched_pod["metadata"] |= {
            "labels": INJECT_LABELS,
            "annotations": annotations | unpatched_pod["metadata"].get("annotations", {}),
        }
        component_pod, injected_pod = (
            cluster.create_dry_run(namespace, request).json()
            for request in (build_pod_from_template(item), unpatched_pod)
        )
        if "startupProbe" not in get_sidecar_container(injected_pod):  # Only injection omits it for a limited worker.
            get_sidecar_container(component_pod).pop("startupProbe", None)
        assert normalize_pod(component_pod) == normalize_pod(injected_pod), (kind, name)


def test_set_limits_spread_and_openshift_components(cluster, namespace, tmp_path):
    items = [build_workload(kind, build_restricted_pod(), labels=WORKER_LABELS) for kind in ("Deployment", "CronJob")]
    deployment, cron_job = apply_components(tmp_path, items, "sidecar", "set-limits", "spread", "openshift")
    admitted_pod = cluster.admit(namespace, build_pod_from_template(deployment))
    assert admitted_pod["spec"]["containers"][0]["resizePolicy"] == [
        {"resourceName": "memory", "restartPolicy": "RestartContainer"}
    ]
    (constraint,) = admitted_pod["spec"]["topologySpreadConstraints"]
    assert constraint["whenUnsatisfiable"] == "ScheduleAnyway"
    assert constraint["maxSkew"] == 110
    assert constraint["labelSelector"]["matchLabels"] == WORKER_LABELS
    assert not {"runAsUser", "seccompProfile"} & set(get_sidecar_container(admitted_pod)["securityContext"])
    assert cluster.admit(namespace, build_pod_from_template(cron_job))["metadata"]["annotations"] == {
        "capacity-agent/set-limits": "cpu,memory"
    }
