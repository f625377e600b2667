"""Each change on a node produces one log record with its trigger, and new files."""

from tests.support.builders import NODE_MEMORY, build_container, build_machine_files, build_podinfo_files, write_files
from tests.support.processes import wait_until

GIBIBYTE = 2**30
WORKER_CGROUP = "/proc/9/root/sys/fs/cgroup"


def get_cpu_changes(sidecar):
    """Return the trigger, the previous CPU and the new CPU of each `capacity.changed` record."""
    return [
        (record["trigger"], record["previous"]["cpu"], record["cpu"]["value"])
        for record in sidecar.get_records("capacity.changed")
    ]


def build_started_status(resources=None):
    status = {"name": "worker", "containerID": "containerd://abc123", "resources": resources}
    return {"status": {"containerStatuses": [status]}}


def test_share_follows_workers_pods_and_allocatable(k8s):
    registry = k8s.start_registry()
    sidecar = k8s.start_sidecar(registry, pod=k8s.add_pod())
    sidecar.wait_for_capacity(7510)
    other_worker = k8s.add_pod()
    sidecar.wait_for_capacity(3755)
    k8s.api.patch(other_worker, {"metadata": {"labels": {"harmless": "yes"}}})
    k8s.add_pod(worker=False)
    daemon = k8s.add_pod(worker=False, requests={"cpu": "510m"})
    sidecar.wait_for_capacity(3500)
    k8s.api.patch({"metadata": {"name": k8s.node}}, {"status": {"allocatable": {"cpu": "4510m"}}}, "/status")
    sidecar.wait_for_capacity(2000)
    k8s.api.delete(other_worker, grace_seconds=600)
    k8s.api.patch(daemon, {"status": {"phase": "Succeeded"}}, "/status")
    sidecar.wait_for_capacity(2255)
    k8s.api.delete(other_worker)
    sidecar.wait_for_capacity(4510)
    expected = [
        ("workers", 7510, 3755),
        ("pods", 3755, 3500),
        ("allocatable", 3500, 2000),
        ("pods", 2000, 2255),
        ("workers", 2255, 4510),
    ]
    assert get_cpu_changes(sidecar) == expected
    assert sidecar.read_exported_capacity() == (4510, NODE_MEMORY)
    wait_until(lambda: get_cpu_changes(registry) == expected, registry.get_output)


def test_in_place_resize_registered_after_actuation(k8s):
    def build_resources(cpu):
        return {kind: {"cpu": cpu, "memory": "1Gi"} for kind in ("requests", "limits")}

    pod = k8s.add_pod(**build_resources("1"), **build_started_status(build_resources("1")))
    sidecar = k8s.start_sidecar(k8s.start_registry(), pod=pod, files=build_podinfo_files(pod, 1000, GIBIBYTE))
    sidecar.wait_for_capacity(1000)
    for cpu in (2000, 500):
        k8s.api.patch(
            pod, {"spec": {"containers": [{"name": "worker", "resources": build_resources(f"{cpu}m")}]}}, "/resize"
        )
        write_files(sidecar.directory, build_podinfo_files(pod, cpu, GIBIBYTE))
        k8s.api.patch(pod, build_started_status(build_resources(f"{cpu}m")), "/status")
        sidecar.wait_for_capacity(cpu)
    # A resize that is not yet applied changes only `charged_limit`, and the sidecar may or may not see that state.
    value_changes = [(trigger, old, new) for trigger, old, new in get_cpu_changes(sidecar) if old != new]
    assert value_changes == [("resize", 1000, 2000), ("resize", 2000, 500)]


def test_late_cgroup_verified_and_retained(k8s):
    pod = k8s.add_pod()
    sidecar = k8s.start_sidecar(k8s.start_registry(), pod=pod)
    assert sidecar.wait_for_capacity(7510)["cpu"]["enforced"] is None
    files = {f"{WORKER_CGROUP}/cpu.max": "50000 100000", f"{WORKER_CGROUP}/memory.max": "max"}
    write_files(sidecar.directory, files | {"/proc/9/cgroup": "0::/../abc123"})
    k8s.api.patch(pod, build_started_status(), "/status")
    assert sidecar.wait_for_capacity(500)["cpu"]["source"] == "cgroup"
    (sidecar.directory / "proc/9").rename(sidecar.directory / "proc/gone")
    k8s.add_pod()
    sidecar.wait_for_capacity(500, NODE_MEMORY // 2)
    assert get_cpu_changes(sidecar) == [("cgroup", 7510, 500), ("workers", 500, 500)]


def test_terminating_pod_blocks_only_new_worker(k8s):
    registry = k8s.start_registry()
    running = k8s.start_sidecar(registry, pod=k8s.add_pod()).wait_until_ready()
    large_pod = k8s.add_pod(worker=False, requests={"cpu": "7510m"})
    assert "0m is below the minimum of 10m" in running.wait_for_capacity(0)["cpu"]["notes"]
    assert running.check_health() == "SERVING"
    assert running.read_exported_capacity()[0] == 1
    k8s.api.delete(large_pod, grace_seconds=600)
    new = k8s.start_sidecar(registry, pod=k8s.add_pod())
    assert new.wait_for_record("capacity.waiting")["reason"] == "terminating_pods"
    assert new.check_health() == "NOT_SERVING"
    assert new.read_exported_capacity() is None
    k8s.api.delete(large_pod)
    new.wait_for_capacity(3755)
    assert new.get_event_names() == ["capacity.waiting", "capacity.registered"]


def test_fixed_share_reserved_until_pod_ends(k8s):
    registry = k8s.start_registry()
    job = k8s.add_pod()
    assert k8s.start_sidecar(registry, "--once", pod=job).wait() == 78
    once = k8s.start_sidecar(registry, "--once", "--workers-per-node", "2", pod=job)
    assert once.wait() == 0
    assert once.read_exported_capacity() == (3755, NODE_MEMORY // 2)
    sidecar = k8s.start_sidecar(registry, pod=k8s.add_pod())
    sidecar.wait_for_capacity(3755)
    k8s.add_pod()
    sidecar.wait_for_capacity(1877)
    assert once.start().wait() == 0
    assert once.read_exported_capacity()[0] == 3755
    k8s.api.patch(job, {"status": {"phase": "Succeeded"}}, "/status")
    sidecar.wait_for_capacity(3755)


def test_unlabeled_pod_counts_after_registration(k8s):
    registry = k8s.start_registry()
    first = k8s.start_sidecar(registry, pod=k8s.add_pod())
    first.wait_for_capacity(7510)
    second = k8s.start_sidecar(registry, pod=k8s.add_pod(worker=False))
    second.wait_for_capacity(3755)
    assert second.terminate() == 0
    assert second.get_event_names()[-1] == "capacity.deregistered"
    assert registry.list_workers(node=k8s.node)[first.name].capacity.cpu_milli == 3755


def test_unknown_container_exits_65_without_share(k8s):
    registry = k8s.start_registry()
    sidecar = k8s.start_sidecar(
        registry, "--container", "c", pod=k8s.add_pod(containers=[build_container("a"), build_container("b")])
    )
    assert sidecar.wait() == 65
    assert "one of: a, b" in sidecar.get_output()
    k8s.start_sidecar(registry, pod=k8s.add_pod()).wait_for_capacity(7510)


def test_malformed_pod_affects_only_own_node(k8s):
    other_node = f"{k8s.node}-other"
    k8s.add_node(other_node)
    malformed = k8s.add_pod("malformed", node=other_node, worker=False, requests={"cpu": "1e30"})
    registry = k8s.start_registry()
    k8s.start_sidecar(registry, pod=k8s.add_pod()).wait_for_capacity(7510)
    affected_sidecar = k8s.start_sidecar(registry, pod=k8s.add_pod(node=other_node))
    assert affected_sidecar.wait() == 65
    assert f"pod {k8s.namespace}/malformed" in affected_sidecar.get_output()
    k8s.api.delete(malformed)


def test_share_capped_by_virtual_machine(k8s):
    sidecar = k8s.start_sidecar(
        k8s.start_registry(), pod=k8s.add_pod(), files=build_machine_files(cpus=1, kibibytes=2 << 20)
    )
    assert sidecar.wait_until_ready().read_exported_capacity() == (1000, 2 * GIBIBYTE)
