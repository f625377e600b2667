"""During an upgrade, the sidecars of 0.2.0 keep running beside a newer registry."""

from tests.faults.database_loss import replace_database
from tests.support.builders import build_container
from tests.support.processes import wait_until
from tests.support.releases import build_release_environment


def add_sidecar_pod(k8s, slot_count, **fields):
    """Create a pod whose spec has a sidecar that exports a fixed share."""
    args = ["run", "--export", "/run/capacity", "--workers-per-node", str(slot_count)]
    return k8s.add_pod(initContainers=[build_container("capacity-agent", restartPolicy="Always", args=args)], **fields)


def test_previous_sidecar_updates_share_after_registry_restart(k8s):
    registry = k8s.start_registry(tls=True)
    token = k8s.create_operator_token(("workers", "list"))
    old = k8s.start_sidecar(registry, pod=k8s.add_pod(), env=build_release_environment())
    old.wait_for_capacity(7510)
    k8s.start_sidecar(registry, pod=k8s.add_pod()).wait_for_capacity(3755)
    old.wait_for_capacity(3755)
    assert registry.restart().wait_until_ready().list_workers(token, node=k8s.node)[old.name].capacity.cpu_milli == 3755
    k8s.add_pod()
    old.wait_for_capacity(2503)
    assert old.wait_until_ready().read_exported_capacity()[0] == 2503
    assert old.popen.poll() is None


def test_previous_sidecar_keeps_fixed_share_after_restart(k8s):
    registry = k8s.start_registry()
    options = {"export": "fixed", "env": build_release_environment()}
    first = k8s.start_sidecar(registry, "--workers-per-node", "4", pod=add_sidecar_pod(k8s, 4), **options)
    first.wait_for_capacity(1877)
    registry.restart().wait_until_ready()
    second = k8s.start_sidecar(registry, "--workers-per-node", "4", pod=add_sidecar_pod(k8s, 4), **options)
    assert second.wait_until_ready().read_exported_capacity()[0] == 1877
    assert first.restart().wait_until_ready().read_exported_capacity()[0] == 1877
    assert [worker.capacity.cpu_milli for worker in registry.list_workers(node=k8s.node).values()] == [1877, 1877]


def test_previous_sidecar_keeps_fixed_share_after_database_loss(k8s):
    registry = k8s.start_registry()
    options = {"export": "fixed", "env": build_release_environment()}
    daemon = k8s.add_pod(worker=False, requests={"cpu": "510m"})
    old = [
        k8s.start_sidecar(
            registry, "--workers-per-node", "2", pod=add_sidecar_pod(k8s, 2), **options
        ).wait_until_ready()
        for _ in range(2)
    ]
    replace_database(registry)
    wait_until(lambda: [registry.list_workers()[sidecar.name].capacity.cpu_milli for sidecar in old] == [3500] * 2)
    k8s.api.patch(daemon, {"status": {"phase": "Succeeded"}}, "/status")
    new = k8s.start_sidecar(
        registry, "--workers-per-node", "2", pod=add_sidecar_pod(k8s, 2, limits={"memory": "1Mi"}), **options
    )
    new.wait_for_waiting_record("no room for a slot")
    assert [sidecar.read_exported_capacity()[0] for sidecar in old] == [3500, 3500]
    assert new.read_exported_capacity() is None
