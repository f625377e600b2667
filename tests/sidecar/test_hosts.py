"""Outside Kubernetes, the workers of a node are the registrations with its name."""

import shutil

import pytest

from tests.support.builders import build_machine_files, write_files
from tests.support.processes import wait_until

GIBIBYTE = 2**30


def test_share_released_on_sigterm_or_after_grace_period(host):
    registry = host.start_registry("--grace-period", "2s")
    first, second, other_node_sidecar = (host.start_sidecar(registry, "--node-name", node) for node in "aab")
    first.wait_for_capacity(4000, 8 * GIBIBYTE)
    other_node_sidecar.wait_for_capacity(8000)
    assert second.wait_until_ready().terminate() == 0
    first.wait_for_capacity(8000)
    second.start().wait_for_capacity(4000)
    second.kill()

    def find_disconnected_worker():
        worker = registry.list_workers()[second.name]
        return None if worker.bookable else worker

    assert wait_until(find_disconnected_worker).capacity.cpu_milli == 4000
    assert registry.wait_for_record("capacity.deregistered", 2)["message"] == "deregistered: its grace period expired"
    first.wait_for_capacity(8000)


def test_workers_divide_shared_cgroup_limit(host):
    registry = host.start_registry()
    first = host.start_sidecar(registry, files={"/sys/fs/cgroup/cpu.max": "200000 100000"})
    assert first.wait_for_capacity(2000)["cpu"]["source"] == "cgroup"
    host.start_sidecar(registry, "--root", first.directory).wait_for_capacity(1000)
    host.start_sidecar(registry).wait_for_capacity(6000)
    write_files(first.directory, {"/sys/fs/cgroup/cpu.max": "100000 100000"})
    first.wait_for_capacity(500)


def test_unreadable_cgroup_keeps_last_limit(host):
    registry = host.start_registry()
    sidecar = host.start_sidecar(registry, files={"/sys/fs/cgroup/cpu.max": "200000 100000"})
    sidecar.wait_for_capacity(2000)
    write_files(sidecar.directory, {"/sys/fs/cgroup/cpu.max": ""})
    host.start_sidecar(registry)
    assert sidecar.wait_for_capacity(2000, 8 * GIBIBYTE)["previous"] == {"cpu": 2000, "memory": 16 * GIBIBYTE}


def test_new_instance_supersedes_old(host):
    registry = host.start_registry()
    earlier = host.start_sidecar(registry, "--worker-name", "same").wait_until_ready()
    later = host.start_sidecar(registry, "--worker-name", "same").wait_until_ready()
    assert earlier.wait() == 77
    assert "a later run" in earlier.get_output()
    assert [record["epoch"] for record in registry.get_records("capacity.registered")] == [1, 2]
    assert registry.list_workers()["same"].bookable is True
    assert later.get_event_names() == ["capacity.registered"]


@pytest.mark.parametrize("registry_unreachable", [False, True])
def test_returning_worker_refused_after_reallocation(host, registry_unreachable):
    registry = host.start_registry("--grace-period", "100ms")
    status = host.directory / "status"
    first = host.start_sidecar(
        registry, "--workers-per-node", "1", "--status-file", status, export="fixed"
    ).wait_until_ready()
    first.kill()
    registry.wait_for_record("capacity.deregistered")
    host.start_sidecar(registry, "--workers-per-node", "1", export="fixed").wait_for_capacity(8000)
    shutil.rmtree(first.directory / "export")
    if registry_unreachable:
        proxy = host.start_proxy(registry.port)
        proxy.disconnect()
        assert first.start("--registry", proxy.address).wait_until_ready().read_exported_capacity()[0] == 8000
        proxy.restore_connection()
    else:
        first.start()
    assert first.wait() == 78
    assert first.get_event_names() == ["capacity.refused"]
    assert not (first.directory / "state/state.json").exists()
    if not registry_unreachable:
        assert first.read_exported_capacity() is None
        assert status.read_text().startswith("refused")


def start_slice_services(host, quotas, cgroup_files=None):
    """Start sidecars in the cgroups /slice/a and /slice/b. `quotas` has the CPU quota of each cgroup, by path."""
    cgroup_root = host.directory / "cgroup"
    for path, quota in quotas.items():
        write_files(cgroup_root, {f"{path}/cpu.max": f"{quota} 100000", f"{path}/memory.max": "max"})
    write_files(cgroup_root, cgroup_files or {})
    registry = host.start_registry()
    sidecars = []
    for service in "ab":
        files = build_machine_files() | {"/proc/self/cgroup": f"0::/slice/{service}"}
        root = write_files(host.directory / service, files)
        shutil.rmtree(root / "sys/fs/cgroup")
        (root / "sys/fs/cgroup").symlink_to(cgroup_root)
        sidecars.append(host.start_sidecar(registry, "--root", root).wait_until_ready())
    return sidecars


@pytest.mark.parametrize("second_quota", ["max", "300000"])
def test_services_bounded_by_slice_quota(host, second_quota):
    quotas = {"": "max", "/slice": "400000", "/slice/a": "300000", "/slice/b": second_quota}
    sidecars = start_slice_services(host, quotas)
    wait_until(lambda: 3999 <= sum(sidecar.read_exported_capacity()[0] for sidecar in sidecars) <= 4000)


def test_limited_services_divide_slice_cpuset(host):
    quotas = {"": "max", "/slice": "max", "/slice/a": "300000", "/slice/b": "50000"}
    sidecars = start_slice_services(host, quotas, {"/slice/cpuset.cpus.effective": "0-1"})
    wait_until(lambda: [sidecar.read_exported_capacity()[0] for sidecar in sidecars] == [1500, 500])
