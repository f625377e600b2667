"""With `export`, a pod's own downward API limit files show the share, and the other files of their volumes remain."""

import os
import random
import re

import pytest

from capacity_agent.core.model.export_files import ORIGINALS_DIRECTORY, parse_export_files
from capacity_agent.core.resources.amounts import ResourcePair
from capacity_agent.sidecar.output.atomic_directory import AtomicDirectory
from capacity_agent.sidecar.output.export_layout import ExportLayout
from tests.deploy.cluster import (
    EXPORT_ANNOTATIONS,
    LIMITS,
    apply_components,
    find_by_name,
    get_sidecar_container,
    get_sidecar_environment,
)
from tests.support.builders import (
    INJECT_LABELS,
    WORKER_LABELS,
    build_node,
    build_pod_from_template,
    build_restricted_container,
    build_restricted_pod,
    build_workload,
    write_dump,
)
from tests.support.kubelet import build_downward_files
from tests.support.processes import run_cli

NODE_ALLOCATABLE = ResourcePair(7510, 28 << 30)
SHARE = ResourcePair(933, 3500 << 20)
LABEL_ITEM = {"path": "pool", "fieldRef": {"fieldPath": "metadata.labels['capacity-agent/inject']"}}


def build_item(path, resource, *, divisor=None, container_name="main"):
    reference = {"containerName": container_name, "resource": resource}
    if divisor:
        reference["divisor"] = divisor
    return {"path": path, "resourceFieldRef": reference}


def build_pod_with_volume(*, items, mounts, annotations=EXPORT_ANNOTATIONS, **spec):
    volume_mounts = [{"name": "info"} | mount for mount in mounts]
    volumes = [{"name": "info", "downwardAPI": {"items": items}}]
    return build_restricted_pod(
        INJECT_LABELS,
        annotations,
        **{"containers": [build_restricted_container(volumeMounts=volume_mounts)], "volumes": volumes} | spec,
    )


def get_option(admitted_pod, name):
    options = dict(
        argument.split("=", 1) for argument in get_sidecar_container(admitted_pod)["args"] if "=" in argument
    )
    return options.get(name, "")


def write_volumes(admitted_pod, directory, *, allocatable):
    """Write each volume as a directory. A token's file contains the word token."""
    for volume in admitted_pod["spec"]["volumes"]:
        files = build_downward_files(admitted_pod, volume, allocatable)
        for source in volume.get("projected", {}).get("sources", []):
            if "serviceAccountToken" in source:
                files[source["serviceAccountToken"]["path"]] = "token"
        (directory / volume["name"]).mkdir(parents=True)
        for path, content in files.items():
            (directory / volume["name"] / path).parent.mkdir(parents=True, exist_ok=True)
            (directory / volume["name"] / path).write_text(content)


def export_share(admitted_pod, directory):
    """Write the export volume as the pod's sidecar does, from its arguments and the volumes that it mounts."""
    for mount in get_sidecar_container(admitted_pod)["volumeMounts"]:
        if mount["mountPath"].startswith(ORIGINALS_DIRECTORY):
            link = directory / mount["mountPath"].lstrip("/")
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(directory / mount["name"] / mount.get("subPath", ""))
    variables = get_sidecar_environment(admitted_pod)
    files = get_option(admitted_pod, "--export-files") or variables["CAPACITY_AGENT_EXPORT_FILES"]
    originals = get_option(admitted_pod, "--export-originals")
    layout = ExportLayout(
        files=parse_export_files(files) if files else (), originals_directory=originals and f"{directory}{originals}"
    )
    export_directory = AtomicDirectory(str(directory / "capacity-agent-export"), "--export")
    export_directory.write(layout.build_limit_files(SHARE) | layout.find_links())


def read_mounted_files(container_spec, directory):
    """Return the content of each file in the container's own mounts. Each link must resolve inside the container."""
    mount_paths = [mount["mountPath"] for mount in container_spec["volumeMounts"]]
    files = {}
    for mount in container_spec["volumeMounts"]:
        if mount["mountPath"].startswith((ORIGINALS_DIRECTORY, "/run/capacity")):
            continue
        source = directory / mount["name"] / mount.get("subPath", "")
        for path in [source, *source.rglob("*", recurse_symlinks=True)]:
            if path.is_symlink():
                assert os.readlink(path).removeprefix(str(directory)).startswith(tuple(mount_paths))
            if path.is_file():
                files[os.path.normpath(f"{mount['mountPath']}/{path.relative_to(source)}")] = path.read_text()
    return files


def read_corrected_files(admitted_pod, directory, *, container_name="main"):
    write_volumes(admitted_pod, directory, allocatable=NODE_ALLOCATABLE)
    export_share(admitted_pod, directory)
    containers = admitted_pod["spec"]["containers"] + admitted_pod["spec"]["initContainers"]
    return read_mounted_files(find_by_name(containers, container_name), directory)


@pytest.mark.parametrize(
    ("name", "mount_path", "cpu_file"),
    [
        ("ateom", "/run/ateom-capacity", "cpu_milli"),
        ("worker", "/run/worker-capacity", "cpu_milli"),
        ("worker", "/run/worker-capacity", "cpu_millicores"),
    ],
)
def test_substrate_capacity_files_show_share(cluster, tmp_path, name, mount_path, cpu_file):
    items = [
        build_item(cpu_file, "limits.cpu", divisor="1m", container_name=name),
        build_item("memory_bytes", "limits.memory", divisor="1", container_name=name),
    ]
    worker = build_restricted_container(
        name, volumeMounts=[{"name": "capacity", "mountPath": mount_path, "readOnly": True}]
    )
    volumes = [{"name": "capacity", "downwardAPI": {"items": items}}]
    request = build_restricted_pod(
        {"ate.dev/worker-pool": "pool-a"}, containers=[build_restricted_container("proxy"), worker], volumes=volumes
    )
    admitted_pod = cluster.admit(cluster.create_unique_namespace(INJECT_LABELS), request)
    assert read_corrected_files(admitted_pod, tmp_path, container_name=name) == {
        f"{mount_path}/{cpu_file}": "933",
        f"{mount_path}/memory_bytes": str(SHARE.memory),
    }
    assert "capacity" not in [mount["name"] for mount in get_sidecar_container(admitted_pod)["volumeMounts"]]


def test_projected_volume_keeps_token_labels_and_requests(cluster, namespace, tmp_path):
    items = [
        build_item("resources/cpus", "limits.cpu"),
        build_item("resources/cpu_request", "requests.cpu"),
        build_item("memory", "limits.memory", divisor="1Mi"),
        LABEL_ITEM,
    ]
    sources = [{"serviceAccountToken": {"path": "auth/token"}}, {"downwardAPI": {"items": items}}]
    volumes = [{"name": "info", "projected": {"sources": sources}}]
    request = build_pod_with_volume(items=[], mounts=[{"mountPath": "/info"}], volumes=volumes)
    admitted_pod = cluster.admit(namespace, request)
    assert read_corrected_files(admitted_pod, tmp_path) == {
        "/info/resources/cpus": "1",
        "/info/resources/cpu_request": "0",
        "/info/memory": "3500",
        "/info/pool": "true",
        "/info/auth/token": "token",
    }
    (tmp_path / "info/auth/token").write_text("rotated")
    assert read_mounted_files(admitted_pod["spec"]["containers"][0], tmp_path)["/info/auth/token"] == "rotated"


def test_init_container_reads_worker_share_but_its_own_limit(cluster, namespace, tmp_path):
    items = [
        build_item("worker", "limits.cpu", divisor="1m"),
        build_item("own", "limits.cpu", divisor="1m", container_name="configure"),
    ]
    init_container = build_restricted_container("configure", volumeMounts=[{"name": "info", "mountPath": "/info"}])
    admitted_pod = cluster.admit(
        namespace, build_pod_with_volume(items=items, mounts=[], initContainers=[init_container])
    )
    files = read_corrected_files(admitted_pod, tmp_path, container_name="configure")
    assert files == {"/info/worker": "933", "/info/own": "7510"}


def generate_pod(rng):
    paths = rng.sample(["a", "a-b", "./c", "d/e", "d/f/g", "d//h", "i,j=cpu:1", "$(NODE_NAME)", "k%2C é ", "l/m"], 5)
    fields = [("limits.cpu", "1m"), ("limits.cpu", None), ("limits.memory", "1Mi"), ("limits.memory", "1G")]
    items = []
    for path in paths:
        resource, divisor = rng.choice([*fields, ("requests.cpu", "1m")])
        items.append(build_item(path, resource, divisor=divisor))
    sub_paths = rng.choices(["", "", "d", "d/", "./d/f", "l", *paths], k=3)
    mounts = [{"mountPath": f"/mount-{index}", "subPath": path} for index, path in enumerate(sub_paths)]
    sources = [{"downwardAPI": {"items": items[:2]}}, {"downwardAPI": {"items": items[2:]}}]
    volume = rng.choice([{"downwardAPI": {"items": items}}, {"projected": {"sources": sources}}])
    return build_pod_with_volume(items=items, mounts=mounts, volumes=[{"name": "info"} | volume])


def test_generated_volumes_match_kubelet_output_for_share(cluster, namespace, tmp_path):
    """The expected files are those of the pod without injection, on a node whose allocatable equals the share."""
    rng = random.Random(1)
    for index in range(40):
        request = generate_pod(rng)
        admitted_pod = cluster.admit(namespace, request)
        assert "$" not in get_option(admitted_pod, "--export-files")
        request["metadata"]["labels"] = {}
        original_pod = cluster.admit(namespace, request)
        write_volumes(original_pod, tmp_path / f"expected-{index}", allocatable=SHARE)
        expected = read_mounted_files(original_pod["spec"]["containers"][0], tmp_path / f"expected-{index}")
        assert read_corrected_files(admitted_pod, tmp_path / f"actual-{index}") == expected, request


def test_replacement_is_writable_only_with_nested_mount(cluster, namespace):
    mounts = [{"mountPath": "/a"}, {"mountPath": "/a-b/"}, {"mountPath": "/a-b/pool", "subPath": "pool"}]
    admitted_pod = cluster.admit(
        namespace, build_pod_with_volume(items=[build_item("cpu", "limits.cpu"), LABEL_ITEM], mounts=mounts)
    )
    by_path = {mount["mountPath"]: mount for mount in admitted_pod["spec"]["containers"][0]["volumeMounts"]}
    assert by_path["/a"]["readOnly"] is True
    assert "readOnly" not in by_path["/a-b/"]
    assert by_path["/a-b/pool"]["name"] == "info"


@pytest.mark.parametrize(
    "annotations",
    [{}, {"capacity-agent/set-limits": "cpu,memory"}, EXPORT_ANNOTATIONS | {"capacity-agent/observe": "true"}],
)
def test_mounts_unchanged_without_enforced_export(cluster, namespace, annotations):
    request = build_pod_with_volume(
        items=[build_item("cpu", "limits.cpu")], mounts=[{"mountPath": "/a"}], annotations=annotations
    )
    admitted_pod = cluster.admit(namespace, request)
    assert admitted_pod["spec"]["containers"][0]["volumeMounts"][0] == {"name": "info", "mountPath": "/a"}
    assert get_sidecar_container(admitted_pod)["args"] == ["run"]


def test_debug_copy_without_init_containers_exports_same_files(cluster):
    namespace = cluster.create_unique_namespace(INJECT_LABELS)
    request = build_pod_with_volume(items=[build_item("cpu", "limits.cpu"), LABEL_ITEM], mounts=[{"mountPath": "/a"}])
    original_pod = cluster.admit(namespace, request)
    copied_pod = cluster.admit(namespace, build_restricted_pod(**original_pod["spec"] | {"initContainers": []}))
    assert copied_pod["spec"]["containers"] == original_pod["spec"]["containers"]
    assert get_sidecar_container(copied_pod)["args"] == get_sidecar_container(original_pod)["args"]


def test_kustomize_export_writes_annotated_files(cluster, namespace, tmp_path):
    mount = {"name": "capacity-agent-export", "mountPath": "/etc/limits", "subPath": "limits", "readOnly": True}
    deployment = build_workload(
        "Deployment",
        build_restricted_pod(containers=[build_restricted_container(volumeMounts=[mount])]),
        labels=WORKER_LABELS,
    )
    annotations = {"capacity-agent/export-files": "limits/cpu=cpu:1m,limits/memory=memory:1Mi"}
    deployment["spec"]["template"]["metadata"]["annotations"] = annotations
    (patched,) = apply_components(tmp_path, [deployment], "sidecar", "export")
    admitted_pod = cluster.admit(namespace, build_pod_from_template(patched))
    assert read_corrected_files(admitted_pod, tmp_path) == {"/etc/limits/cpu": "933", "/etc/limits/memory": "3500"}


def run_audit(admitted_pod, directory):
    """Audit the pod as a running worker on a node of its own."""
    admitted_pod["spec"]["nodeName"] = "node-a"
    admitted_pod["status"] = {"phase": "Running", "containerStatuses": [{"name": "main", "containerID": "cri://1"}]}
    return run_cli("audit", "--cluster", write_dump(directory / "dump.json", build_node("node-a"), admitted_pod))


def test_audit_accepts_corrected_files(cluster, namespace, tmp_path):
    mounts = [{"mountPath": "/a"}, {"mountPath": "/b", "subPath": "d/cpu"}]
    request = build_pod_with_volume(items=[build_item("d/cpu", "limits.cpu"), LABEL_ITEM], mounts=mounts)
    result = run_audit(cluster.admit(namespace, request), tmp_path)
    assert result.returncode == 0, result.stdout
    assert "node's allocatable" not in result.stdout


def test_audit_reports_uncorrected_file(cluster, namespace, tmp_path):
    request = build_pod_with_volume(
        items=[build_item("d/cpu", "limits.cpu")], mounts=[{"mountPath": "/a", "subPathExpr": "$(D)"}]
    )
    result = run_audit(cluster.admit(namespace, request), tmp_path)
    assert result.returncode == 1
    assert "Reports the node's allocatable: /a/" in result.stdout


@pytest.mark.parametrize("resources", [{}, LIMITS])
@pytest.mark.parametrize(
    ("sub_paths", "missing_path"),
    [
        ({"/a/cpu": "cpu_milli", "/a/memory": "memory_bytes"}, None),
        ({"/a/cpu_millicores": "cpu_milli", "/a/memory": "memory_bytes"}, "/a/cpu"),
        ({"/a": "limits"}, "/a"),
    ],
)
def test_audit_reports_missing_file(cluster, namespace, tmp_path, resources, sub_paths, missing_path):
    items = [build_item("cpu", "limits.cpu", divisor="1m"), build_item("memory", "limits.memory")]
    request = build_pod_with_volume(
        items=items, mounts=[], containers=[build_restricted_container(resources=resources)]
    )
    admitted_pod = cluster.admit(namespace, request)
    for mount_path, sub_path in sub_paths.items():
        mount = {"name": "capacity-agent-export", "mountPath": mount_path, "subPath": sub_path}
        admitted_pod["spec"]["containers"][0]["volumeMounts"].append(mount)
    result = run_audit(admitted_pod, tmp_path)
    assert result.returncode == (1 if missing_path else 0), result.stdout
    assert re.findall(r"Missing: (\S+)\.", result.stdout) == ([missing_path] if missing_path else [])
