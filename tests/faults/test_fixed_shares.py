"""A fixed share across a policy change and the loss or restoration of the database, with real processes."""

import shutil

import pytest

from tests.faults.database_loss import back_up_database, replace_database
from tests.registry.grpc_client import GrpcClient
from tests.support.builders import build_container
from tests.support.processes import wait_until
from tests.support.simulated_sidecar import build_pod_identity


def start_fixed_sidecar(environment, registry, *, slot_count, pod=None):
    pod = pod or environment.add_pod()
    return environment.start_sidecar(registry, "--workers-per-node", str(slot_count), pod=pod, export="fixed")


@pytest.mark.parametrize("keeps_state", [True, False])
def test_fixed_share_survives_annotation_change(k8s, keeps_state):
    registry = k8s.start_registry()
    first = start_fixed_sidecar(k8s, registry, slot_count=2).wait_until_ready()
    first.kill()
    if not keeps_state:
        shutil.rmtree(first.directory / "state")
    first.start("--workers-per-node", "8").wait_for_capacity(3755)
    others = [start_fixed_sidecar(k8s, registry, slot_count=8, pod=pod) for pod in [k8s.add_pod() for _ in range(7)]]
    wait_until(lambda: sum(sidecar.read_exported_capacity() is not None for sidecar in others) == 4)
    wait_until(
        lambda: sum("no free slot" in worker.cause for worker in registry.list_workers(node=k8s.node).values()) == 3
    )
    capacities = [sidecar.read_exported_capacity() for sidecar in [first, *others]]
    assert sorted(capacity[0] for capacity in capacities if capacity) == [938, 938, 938, 938, 3755]


@pytest.mark.parametrize("export", ["fixed", True])
def test_fixed_share_survives_database_loss(k8s, export):
    registry = k8s.start_registry()
    old = [start_fixed_sidecar(k8s, registry, slot_count=2, pod=pod) for pod in (k8s.add_pod(), k8s.add_pod())]
    for sidecar in old:
        sidecar.wait_until_ready().freeze()
    replace_database(registry)
    third = k8s.start_sidecar(registry, "--workers-per-node", "2", pod=k8s.add_pod(), export=export)
    third.wait_for_waiting_record("may hold an unrecorded fixed share")
    for sidecar in old:
        sidecar.resume()
    wait_until(lambda: [registry.list_workers()[sidecar.name].capacity.cpu_milli for sidecar in old] == [3755] * 2)
    wait_until(lambda: registry.list_workers()[third.name].cause)
    assert [sidecar.read_exported_capacity()[0] for sidecar in old] == [3755, 3755]
    assert third.read_exported_capacity() is None


def test_job_share_recovered_from_pod_status(k8s):
    registry = k8s.start_registry()
    job = k8s.add_pod(
        initContainers=[build_container("capacity-agent", args=["run", "--once", "--export", "/run/capacity"])]
    )
    log = k8s.directory / "termination-log"
    sidecar = k8s.start_sidecar(registry, "--once", "--workers-per-node", "4", "--termination-log", log, pod=job)
    assert sidecar.wait() == 0
    container_status = {"name": "capacity-agent", "state": {"terminated": {"exitCode": 0, "message": log.read_text()}}}
    k8s.api.patch(job, {"status": {"initContainerStatuses": [container_status]}}, "/status")
    replace_database(registry)
    k8s.start_sidecar(registry, pod=k8s.add_pod()).wait_for_capacity(7510 - 1877)


def test_recovering_worker_limited_to_unallocated_capacity(k8s):
    overclaiming_identity = build_pod_identity(k8s.add_pod())
    other_pod = k8s.add_pod()
    registry = k8s.start_registry()
    other_sidecar = k8s.start_sidecar(registry, pod=other_pod)
    other_sidecar.wait_for_capacity(3755)
    with registry.open_channel() as channel:
        response = GrpcClient(channel).register(
            overclaiming_identity, 7000, 1, fixed=True, running=True, policy={"fixed": True}
        )
    assert response.granted.cpu_milli == 3755
    assert registry.list_workers()[other_sidecar.name].capacity.cpu_milli == 3755


def test_latest_epoch_wins_after_database_restore(k8s):
    registry = k8s.start_registry()
    backup = k8s.directory / "backup"
    sidecar = start_fixed_sidecar(k8s, registry, slot_count=2).wait_until_ready()
    back_up_database(registry, backup)
    sidecar.restart()
    assert registry.wait_for_record("capacity.registered", 2)["epoch"] == 2
    replace_database(registry, backup)
    assert registry.wait_for_record("capacity.registered")["epoch"] == 2
    assert sidecar.check_health() == "SERVING"
    assert sidecar.read_exported_capacity()[0] == 3755


def test_later_overselling_logged(k8s):
    registry = k8s.start_registry()
    sidecar = start_fixed_sidecar(k8s, registry, slot_count=1).wait_until_ready()
    k8s.add_pod("big", worker=False, requests={"cpu": "2"})
    record = sidecar.wait_for_record("capacity.changed")
    assert record["cpu"]["value"] == 7510
    assert record["cpu"]["oversold"] == 2000
    assert record["trigger"] == "pods"
    assert "give the workers requests" in record["message"]
