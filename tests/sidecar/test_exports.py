"""The files that the sidecar writes for its worker."""

import os
import resource

import pytest

from capacity_agent.core.errors import UsageError
from capacity_agent.core.model.export_files import parse_export_files
from capacity_agent.core.resources.amounts import ResourcePair
from capacity_agent.sidecar.output.atomic_directory import AtomicDirectory
from capacity_agent.sidecar.output.exports import build_export_files
from tests.support.builders import build_pod, build_podinfo_files
from tests.support.commands import run_command
from tests.support.processes import wait_until


@pytest.mark.parametrize(
    ("capacity", "expected"),
    [
        ((938, 1000), "938 0.938 1 1000 1 900 1"),
        ((10_000, 10), "10000 10 10 10 10 9 10"),
        ((0, 0), "1 0.001 1 1 1 1 1"),
    ],
)
def test_exported_variables_are_never_zero(tmp_path, capacity, expected):
    AtomicDirectory(str(tmp_path), "--export").write(
        build_export_files(ResourcePair(*capacity), ResourcePair("node_share", "node_share"))
    )
    names = "CAPACITY_CPU_MILLI CAPACITY_CPUS CAPACITY_WHOLE_CPUS CAPACITY_MEMORY_BYTES"
    names += " GOMAXPROCS GOMEMLIMIT OMP_NUM_THREADS"
    shell = run_command("sh", "-c", f". ./capacity.env; printenv {names}", cwd=tmp_path)
    assert shell.stdout.split() == expected.split()
    assert (tmp_path / "cpu_milli").read_text() == expected.split()[0]
    assert sorted(os.listdir(tmp_path)) == ["capacity.env", "capacity.json", "cpu_milli", "memory_bytes"]


def test_files_replaced_atomically_and_world_readable(host):
    registry = host.start_registry()
    sidecar = host.start_sidecar(registry, umask=0o077).wait_until_ready()
    path = sidecar.directory / "export/cpu_milli"
    with path.open() as open_file:
        host.start_sidecar(registry)
        sidecar.wait_for_capacity(4000)
        assert open_file.read() == "8000"
        assert path.read_text() == "4000"
        assert path.stat().st_mode & 0o777 == 0o644


def test_unwritable_directory_fails_before_registration(host):
    registry = host.start_registry()
    sidecar = host.start_sidecar(registry, files={"/export": "a file"})
    assert sidecar.wait() == 65
    assert "give --export a writable directory" in sidecar.get_output()
    assert not registry.list_workers()


@pytest.mark.parametrize(("file", "text"), [("cpu_limit_milli", ""), ("memory_limit_bytes", "lots"), ("uid", "a b")])
def test_malformed_downward_file_exits_65(host, file, text):
    pod = build_pod("w")
    sidecar = host.start_sidecar(
        host.start_registry(), pod=pod, files=build_podinfo_files(pod) | {f"/etc/podinfo/{file}": text}
    )
    assert sidecar.wait() == 65
    assert sidecar.read_exported_capacity() is None
    assert f"/etc/podinfo/{file}" in sidecar.wait_for_record("capacity.refused")["cause"]


def test_full_disk_blocks_only_new_worker(host):
    def limit_file_size(sidecar, size):
        resource.prlimit(sidecar.popen.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def wait_for_write_attempt(sidecar):
        initial_mtime = (sidecar.directory / "export").stat().st_mtime_ns
        wait_until(lambda: (sidecar.directory / "export").stat().st_mtime_ns != initial_mtime)

    registry = host.start_registry()
    running = host.start_sidecar(registry).wait_until_ready()
    registry.kill()
    new = host.start_sidecar(registry)
    wait_until(new.check_health)
    limit_file_size(running, 8)
    limit_file_size(new, 8)
    registry.start().wait_until_ready()
    wait_until(lambda: len(registry.get_records("capacity.registered")) == 1)
    wait_for_write_attempt(new)
    wait_for_write_attempt(running)
    assert running.check_health() == "SERVING"
    assert running.read_exported_capacity() == (8000, 2**34)
    assert new.check_health() == "NOT_SERVING"
    assert new.read_exported_capacity() is None
    for sidecar in (running, new):
        limit_file_size(sidecar, resource.RLIM_INFINITY)
        wait_until(lambda sidecar=sidecar: sidecar.wait_until_ready().read_exported_capacity() == (4000, 2**33))


def test_removed_or_modified_files_restored(host):
    sidecar = host.start_sidecar(host.start_registry()).wait_until_ready()
    for name in ("export", "state"):
        (sidecar.directory / name).rename(sidecar.directory / f"{name}-gone")
    wait_until(
        lambda: sidecar.read_exported_capacity() == (8000, 2**34) and (sidecar.directory / "state/state.json").exists()
    )
    (sidecar.directory / "export/capacity.env").unlink()
    wait_until((sidecar.directory / "export/capacity.env").exists)
    path = sidecar.directory / "export/cpu_milli"
    path.write_text("")
    wait_until(lambda: path.read_text() == "8000")


def test_export_files_follow_share_and_link_to_original_entries(host):
    originals = host.directory / "originals"
    (originals / "info/..data").mkdir(parents=True)
    (originals / "info/cpus").write_text("8")
    (originals / "info/labels").write_text("app=worker")
    registry = host.start_registry()
    flags = ["--export-files", "info/cpus=cpu:1,info/a%2Cb/memory=memory:1Gi", "--export-originals", originals]
    sidecar = host.start_sidecar(registry, *flags, umask=0o077).wait_until_ready()
    directory = sidecar.directory / "export/info"
    assert sorted(os.listdir(directory)) == ["a,b", "cpus", "labels"]
    assert (directory / "a,b").stat().st_mode & 0o777 == 0o755
    assert (directory / "labels").readlink() == originals / "info/labels"

    host.start_sidecar(registry)
    wait_until(lambda: (directory / "a,b/memory").read_text() == "8")
    assert (directory / "cpus").read_text() == "4"

    (originals / "info/labels").rename(originals / "info/annotations")
    wait_until(lambda: sorted(os.listdir(directory)) == ["a,b", "annotations", "cpus"])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("cpus", "expected PATH=RESOURCE:DIVISOR"),
        ("a=gpu:1", "expected PATH=RESOURCE:DIVISOR"),
        ("../a=cpu:1", "expected a relative path"),
        ("%2E%2E/a=cpu:1", "expected a relative path"),
        ("/a=cpu:1", "expected a relative path"),
        ("a=cpu:0", "greater than 0"),
        ("a=cpu:1,a=memory:1", "conflicts"),
        ("a=cpu:1,a/b=memory:1", "conflicts"),
        ("cpu_milli=cpu:1", "conflicts"),
        ("cpu_milli/a=cpu:1", "conflicts"),
    ],
)
def test_invalid_export_files_rejected(value, message):
    with pytest.raises(UsageError, match=message):
        parse_export_files(value)
