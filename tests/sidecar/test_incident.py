"""The reported incident: eight workers without limits on one node."""

from tests.support.processes import wait_until


def test_eight_workers_register_equal_shares(k8s):
    pods = [k8s.add_pod() for _ in range(8)]
    registry = k8s.start_registry(tls=True)
    sidecars = [k8s.start_sidecar(registry, pod=pod) for pod in pods]
    for sidecar in sidecars:
        record = sidecar.wait_for_record("capacity.registered")
        assert record["message"] == f"registered 938m CPU and 3.45Gi memory: no limits, so 1/8 of {k8s.node}"
        assert record["severity"] == "WARNING"
        assert record["pod"] == sidecar.pod["metadata"]["name"]
        expected_cpu = {
            "value": 938,
            "source": "node_share",
            "reported": 7510,
            "node_wide": True,
            "allocatable": 7510,
            "reserved": 0,
            "workers": 8,
        }
        assert {key: record["cpu"][key] for key in expected_cpu} == expected_cpu
        assert sidecar.read_exported_capacity() == (938, 3702658560)
        assert sidecar.check_health() == "SERVING"
        assert sidecar.get_event_names() == ["capacity.registered"]
    workers = registry.list_workers(k8s.create_operator_token(("workers", "list")), node=k8s.node).values()
    assert [(worker.capacity.cpu_milli, worker.capacity.memory_bytes) for worker in workers] == [(938, 3702658560)] * 8
    trace_ids = {record["trace_id"] for record in registry.get_records("capacity.registered")}
    assert trace_ids == {sidecar.get_records("capacity.registered")[0]["trace_id"] for sidecar in sidecars}


def test_refused_workers_exit_78_without_serving(k8s):
    pods = [k8s.add_pod() for _ in range(8)]
    registry = k8s.start_registry()
    termination_log = k8s.directory / "termination-log"
    sidecars = [
        k8s.start_sidecar(registry, "--on-unlimited", "refuse", "--termination-log", termination_log, pod=pod)
        for pod in pods
    ]
    health_statuses = set()

    def have_all_exited():
        health_statuses.update(sidecar.check_health() for sidecar in sidecars)
        return all(sidecar.popen.poll() is not None for sidecar in sidecars)

    wait_until(have_all_exited, interval=0)
    assert "SERVING" not in health_statuses
    for sidecar in sidecars:
        assert sidecar.wait() == 78
        assert sidecar.get_event_names() == ["capacity.refused"]
        assert sidecar.read_exported_capacity() is None
        assert sidecar.wait_for_record("capacity.refused")["cpu"]["value"] is None
    for substring in ("CPU is reported as 7510m", f"all of {k8s.node}", "no CPU limit", "resources.limits.cpu"):
        assert substring in termination_log.read_text()
    assert [worker.capacity.cpu_milli for worker in registry.list_workers(node=k8s.node).values()] == [0] * 8
    assert not registry.get_records("capacity.registered")
