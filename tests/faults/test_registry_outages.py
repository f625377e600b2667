"""During a registry outage, running workers stay ready and new workers log why they wait."""

import pytest

from capacity_agent.core.backoff import compute_backoff_delay
from tests.support.processes import reserve_port, wait_until


@pytest.mark.parametrize("fault", ["killed", "frozen", "disconnected", "stalled"])
def test_registry_outage_blocks_only_new_workers(k8s, fault):
    pods = [k8s.add_pod(), k8s.add_pod()]
    registry = k8s.start_registry()
    proxy = k8s.start_proxy(registry.port)
    flags = ["--registry", proxy.address, "--keepalive", "1s"]
    running, restarted = (k8s.start_sidecar(registry, *flags, pod=pod) for pod in pods)
    running.wait_for_capacity(3755)
    restarted.wait_for_capacity(3755)
    faults = {
        "killed": (registry.kill, registry.start),
        "frozen": (registry.freeze, registry.resume),
        "disconnected": (proxy.disconnect, proxy.restore_connection),
        "stalled": (proxy.stall, proxy.restore_connection),
    }
    inject_fault, recover = faults[fault]

    inject_fault()
    new = k8s.start_sidecar(registry, *flags, pod=k8s.add_pod())
    assert restarted.restart().wait_until_ready().read_exported_capacity()[0] == 3755
    assert new.wait_for_waiting_record(proxy.address)["reason"] == "registry_unavailable"
    assert "keeps 3755m CPU" in running.wait_for_record("sidecar.degraded")["message"]
    assert [sidecar.check_health() for sidecar in (running, restarted, new)] == ["SERVING", "SERVING", "NOT_SERVING"]

    recover()
    for sidecar in (running, restarted, new):
        sidecar.wait_for_capacity(2503)
    running.wait_for_record("sidecar.recovered")
    assert running.get_event_names() == ["capacity.registered", "capacity.changed"]
    assert restarted.get_event_names() == ["capacity.registered"]


def test_checkpoint_survives_flag_change_but_not_corruption(host):
    registry = host.start_registry()
    sidecar = host.start_sidecar(registry).wait_until_ready()
    registry.kill()
    assert sidecar.restart("--on-unlimited", "refuse").wait_until_ready().read_exported_capacity()[0] == 8000
    sidecar.kill()
    (sidecar.directory / "state/state.json").write_text('{"key": ')
    sidecar.restart().wait_for_record("capacity.waiting")
    assert sidecar.check_health() == "NOT_SERVING"


def test_frozen_sidecar_counted_once_and_blocks_no_worker(k8s):
    registry = k8s.start_registry()
    frozen = k8s.start_sidecar(registry, pod=k8s.add_pod())
    frozen.wait_for_capacity(7510)
    frozen.freeze()
    k8s.start_sidecar(registry, pod=k8s.add_pod()).wait_for_capacity(3755)
    assert [worker.capacity.cpu_milli for worker in registry.list_workers(node=k8s.node).values()] == [3755, 3755]
    frozen.kill()
    wait_until(lambda: not registry.list_workers(node=k8s.node)[frozen.name].bookable)
    assert [worker.capacity.cpu_milli for worker in registry.list_workers(node=k8s.node).values()] == [3755, 3755]


def test_sidecar_reregisters_with_empty_registry(host):
    old = host.start_registry()
    new = host.start_registry()
    proxy = host.start_proxy(old.port)
    sidecar = host.start_sidecar(old, "--registry", f"127.0.0.1:{reserve_port()},{proxy.address}").wait_until_ready()
    proxy.target_port = new.port
    old.kill()
    assert new.wait_for_record("capacity.registered")["pod"] == sidecar.name
    assert sidecar.get_event_names() == ["capacity.registered"]


def test_sidecar_ignores_proxy_variables(k8s):
    unreachable_proxy = f"http://127.0.0.1:{reserve_port()}"
    env = dict.fromkeys(("http_proxy", "https_proxy", "grpc_proxy", "HTTPS_PROXY"), unreachable_proxy)
    env |= {"no_proxy": "", "NO_PROXY": ""}
    registry = k8s.start_registry(env=env | {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"})
    k8s.start_sidecar(registry, pod=k8s.add_pod(), env=env).wait_for_capacity(7510)


def test_backoff_is_capped_and_jittered():
    delays = [compute_backoff_delay(failure_count) for failure_count in (50, 500, 5000)]
    assert all(5 <= delay <= 10 for delay in delays)
    assert len(set(delays)) == 3
    assert compute_backoff_delay(0) <= 0.1
