"""Loading dumps from the directories and archives that support tools write."""

import gzip
import io
import json
import os
import tarfile
import zipfile

import pytest
import yaml

from capacity_agent.core.errors import InputError
from capacity_agent.kube.dump import archive_reader
from tests.kube.dumps import (
    EVENTS,
    FOREIGN_NODE,
    JSON,
    LOGS,
    NODES,
    PODS,
    PODS_WITHOUT_KIND,
    build_list,
    encode_content,
    load_snapshot,
)
from tests.support.commands import run_command
from tests.support.processes import COMMAND, REPO, build_clean_environment, run_cli

NODES_WITHOUT_KIND = [
    {key: value for key, value in item.items() if key not in ("kind", "apiVersion")} for item in NODES
]
LAYOUTS = {
    "cluster-info": {
        "nodes.json": json.dumps(build_list(NODES_WITHOUT_KIND, "NodeList")),
        "default/events.json": EVENTS,
        "default/pods.json": json.dumps(build_list(PODS_WITHOUT_KIND, "PodList")),
        "default/w/logs.txt": LOGS,
        "empty/pods.json": json.dumps(build_list([], "PodList")),
    },
    "troubleshoot": {
        "version.yaml": "apiVersion: troubleshoot.sh/v1beta2\nkind: SupportBundle\n",
        "cluster-resources/nodes.json": json.dumps(build_list(NODES, "NodeList")),
        "cluster-resources/pods/default.json": json.dumps(build_list(PODS, "PodList")),
        "cluster-resources/pods/logs/default/w/worker.log": "{",
        "cluster-resources/resources.json": json.dumps([{"resources": [{"name": "pods", "kind": "Pod"}]}]),
        "execution-data/broken.json": "{",
    },
    "troubleshoot without kinds": {
        "cluster-resources/nodes.json": json.dumps(NODES_WITHOUT_KIND),
        "cluster-resources/pods/default.json": json.dumps(PODS_WITHOUT_KIND),
        "cluster-resources/pods/empty.json": "[]",
        "cluster-resources/events/default.json": json.dumps(json.loads(EVENTS)["items"]),
        "host/crictl/pods.json": json.dumps({"items": [{"metadata": {"name": "w"}, "state": "SANDBOX_READY"}]}),
    },
    "must-gather": {
        "image/cluster-scoped-resources/core/nodes/node-a.yaml": "---\n" + yaml.safe_dump(NODES[0]),
        "image/namespaces/default/core/pods.yaml": yaml.safe_dump(build_list(PODS, "PodList")),
        "image/namespaces/default/pods/w/w.yaml": yaml.safe_dump(PODS[0]),
        "image/namespaces/empty/core/pods.yaml": yaml.safe_dump(build_list(None, "PodList")),
    },
    "support-bundle-kit": {
        "yamls/cluster/v1/nodes.yaml": yaml.safe_dump(build_list(NODES)),
        "yamls/namespaced/default/v1/pods.yaml": yaml.safe_dump(build_list(PODS)),
        "yamls/namespaced/longhorn-system/longhorn.io/v1beta2/nodes.yaml": yaml.safe_dump(build_list([FOREIGN_NODE])),
    },
    "any names": {"monday/all.JSON.gz": gzip.compress(JSON.encode()), "monday/._all.json": b"\0\5\x16\7kind: Pod"},
}


def write_directory(path, files):
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(encode_content(content))
    return path


def write_tar(path, files, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"bundle/{name}")
            member.size = len(encode_content(content))
            archive.addfile(member, io.BytesIO(encode_content(content)))
    return path


def write_tar_gzip(path, files):
    return write_tar(path, files, "w:gz")


def write_zip(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def write_gzip(path, files):
    path.write_bytes(gzip.compress(b"".join(map(encode_content, files.values()))))
    return path


@pytest.fixture
def expected_snapshot(tmp_path):
    return load_snapshot(write_directory(tmp_path, {"clean": JSON}) / "clean")


@pytest.mark.parametrize("write_bundle", [write_directory, write_tar, write_tar_gzip, write_zip])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_bundle_gives_same_snapshot_as_list(tmp_path, expected_snapshot, layout, write_bundle):
    assert load_snapshot(write_bundle(tmp_path / "bundle", LAYOUTS[layout])) == expected_snapshot


@pytest.mark.parametrize("write_bundle", [write_directory, write_tar_gzip, write_zip])
@pytest.mark.parametrize(
    ("name", "content"), [("other/pods.json", "{"), ("other/pods.json", ""), ("b.json", JSON[:-9])]
)
def test_malformed_pod_file_named_in_error(tmp_path, write_bundle, name, content):
    with pytest.raises(InputError, match=f"{name} is (cut off|empty)"):
        load_snapshot(write_bundle(tmp_path / "bundle", LAYOUTS["cluster-info"] | {name: content}))


@pytest.mark.parametrize("write_bundle", [write_tar, write_tar_gzip, write_zip])
def test_truncated_archive_never_drops_pod(tmp_path, expected_snapshot, write_bundle):
    files = {"nodes.json": json.dumps(NODES), "a.json": json.dumps(PODS[0]), "b.json": json.dumps(PODS[1])}
    archive = write_bundle(tmp_path / "archive", files).read_bytes()
    for length in range(0, len(archive), 64 if write_bundle is write_tar else 3):
        (tmp_path / "truncated").write_bytes(archive[:length])
        try:
            assert load_snapshot(tmp_path / "truncated") == expected_snapshot
        except InputError:
            continue


def test_directory_without_dumps_error_lists_extensions(tmp_path):
    with pytest.raises(InputError, match=r"no nodes in .*only \.json and \.yaml"):
        load_snapshot(write_directory(tmp_path, {"dump.txt": JSON}))


def test_symlinks_and_fifos_in_directory_ignored(tmp_path, expected_snapshot):
    path = write_directory(tmp_path / "bundle", LAYOUTS["cluster-info"])
    os.mkfifo(path / "pipe.json")
    (path / "loop").symlink_to(path)
    (path / "gone.json").symlink_to("nowhere")
    assert load_snapshot(path) == expected_snapshot


@pytest.mark.parametrize(
    ("write_bundle", "name"),
    [(write_gzip, ""), (write_tar_gzip, "pods.json"), (write_tar_gzip, "skipped.log"), (write_zip, "a.json")],
)
def test_excessive_expansion_rejected(tmp_path, monkeypatch, write_bundle, name):
    monkeypatch.setattr(archive_reader, "FREE_BYTES", 1 << 20)
    with pytest.raises(InputError, match="expands to more than 500 times"):
        load_snapshot(write_bundle(tmp_path / "bomb", {name: b" " * (4 << 20)}))


def test_oversized_file_rejected(tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(archive_reader.MAX_BYTES + 1)
    with pytest.raises(InputError, match="larger than 4 GiB"):
        load_snapshot(tmp_path / "huge")


def run_audit_with_memory_limit(path, *, expected_exit_code, stdin=b""):
    """Run `audit --cluster path` in an address space of 256 MiB."""
    argv = ["sh", "-c", 'ulimit -v 262144 && exec "$@"', "sh", COMMAND, "audit", "--cluster", path]
    return run_command(
        *argv, expected_exit_code=expected_exit_code, text=False, input=stdin, env=build_clean_environment()
    )


@pytest.mark.parametrize("write_bundle", [write_gzip, write_zip, None])
def test_piped_dump_loads_with_memory_limit(tmp_path, write_bundle):
    example = REPO / "examples/cluster.json"
    path = write_bundle(tmp_path / "packed", {"a.json": example.read_bytes()}) if write_bundle else example
    result = run_audit_with_memory_limit("-", expected_exit_code=1, stdin=path.read_bytes())
    assert result.stderr == b""
    assert result.stdout.startswith(b"8 workers claim")


def test_out_of_memory_exits_70(tmp_path):
    with open(tmp_path / "large", "wb") as file:
        file.truncate(1 << 30)
    result = run_audit_with_memory_limit(tmp_path / "large", expected_exit_code=70)
    assert result.stderr == b"capacity-agent: ran out of memory\n"


@pytest.mark.parametrize("output", ["json", "yaml"])
def test_kubectl_cluster_info_dump_loads(k8s, output):
    k8s.add_pod("w")
    k8s.add_pod("daemon", worker=False, requests={"cpu": "510m"})
    args = ["cluster-info", "dump", "--namespaces", f"{k8s.namespace},kube-public", "-o", output]
    stream = k8s.api.run_kubectl(*args, expected_exit_code=0, text=False).stdout
    assert b"==== START logs" in stream
    (k8s.directory / "stream").write_bytes(stream)
    k8s.api.run_kubectl(*args, "--output-directory", k8s.directory / "directory", expected_exit_code=0)
    for dump_name in ("stream", "directory"):
        result = run_cli("audit", "--cluster", k8s.directory / dump_name, "-o", "json")
        (worker,) = json.loads(result.stdout)["workers"]
        assert worker["pod"] == "w"
        assert worker["cpu"]["value"] == 7000
