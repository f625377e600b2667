"""The sidecar's startup, signal handling and exit."""

import signal
import time

import psutil
import pytest

from tests.support.processes import wait_until


def has_sigterm_handler(process):
    with open(f"/proc/{process.popen.pid}/status") as status:
        mask = next(line for line in status if line.startswith("SigCgt")).split()[1]
    return int(mask, 16) & (1 << (signal.SIGTERM - 1)) != 0


def test_sigterm_during_startup_exits_cleanly(host):
    registry = host.start_registry()
    for delay in (0, 0.02, 0.05, 0.08, 0.11, 0.14, 0.17, 0.2, 0.3, 0.5):
        sidecar = host.start_sidecar(registry)
        wait_until(lambda sidecar=sidecar: has_sigterm_handler(sidecar), interval=0.001)
        time.sleep(delay)
        assert sidecar.terminate() == 0
        assert sidecar.stderr_path.read_text() == ""
        assert sidecar.get_event_names()[-1:] in ([], ["capacity.deregistered"])
    wait_until(lambda: not any(worker.bookable for worker in registry.list_workers().values()))


def test_sigterm_handler_installed_before_grpc_import(host):
    sidecar = host.start_sidecar(host.start_registry(wait=False))
    wait_until(
        lambda: any("cygrpc" in memory_map.path for memory_map in psutil.Process(sidecar.popen.pid).memory_maps()),
        interval=0,
    )
    assert has_sigterm_handler(sidecar)


@pytest.mark.parametrize("exit_trigger", ["timeout", "signal"])
def test_once_without_response_exits_69(host, exit_trigger):
    registry = host.start_registry(wait=False)
    registry.kill()
    sidecar = host.start_sidecar(
        registry, "--once", "--workers-per-node", "2", "--timeout", "0.3" if exit_trigger == "timeout" else "60"
    )
    assert registry.address in sidecar.wait_for_record("capacity.waiting")["cause"]
    exit_code = sidecar.wait() if exit_trigger == "timeout" else sidecar.terminate()
    assert exit_code == 69
    assert sidecar.read_exported_capacity() is None


def test_sigterm_exits_despite_frozen_registry(host):
    registry = host.start_registry()
    sidecar = host.start_sidecar(registry).wait_until_ready()
    registry.freeze()
    assert sidecar.terminate() == 0
    assert "could not deregister" in sidecar.wait_for_record("capacity.deregistered")["message"]


def test_health_port_in_use_exits_2(host):
    registry = host.start_registry()
    first = host.start_sidecar(registry).wait_until_ready()
    second = host.start_sidecar(registry)
    assert second.restart("--health-listen", first.health_address).wait() == 2


def test_startup_avoids_slow_imports(k8s):
    sidecar = k8s.start_sidecar(
        k8s.start_registry(tls=True), pod=k8s.add_pod(), env={"PYTHONPROFILEIMPORTTIME": 1}
    ).wait_until_ready()
    modules = {line.rpartition("|")[2].strip() for line in sidecar.stderr_path.read_text().splitlines()}
    slow_modules = (
        "kubernetes",
        "yaml",
        "cryptography",
        "requests",
        "uvloop",
        "opentelemetry",
        "psutil",
        "_ssl",
        "google.protobuf.text_format",
        "google.protobuf.text_encoding",
        "msgspec.inspect",
        "capacity_agent.registry",
    )
    assert not [name for name in modules if name.startswith(slow_modules)]
    assert 100 < len(modules) < 295
