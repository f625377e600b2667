"""An unhandled exception is logged with its traceback, and the registry recovers from it."""

import textwrap

import pytest

from tests.registry.grpc_client import GrpcClient, get_call_status
from tests.support.metrics import scrape_metrics
from tests.support.processes import reserve_port, wait_until
from tests.support.simulated_sidecar import build_host_identity


def build_fault_environment(environment, module, name):
    """Return the variables with which `name` in `module` raises an exception while the file `fault` exists."""
    owner, function = name.split(".")
    code = f"""
        import os
        from capacity_agent.{module} import {owner} as owner
        original = owner.{function}
        def raise_on_fault(*args, **options):
            if os.path.exists("{environment.directory}/fault"):
                raise ZeroDivisionError("injected")
            return original(*args, **options)
        owner.{function} = raise_on_fault
    """
    (environment.directory / "sitecustomize.py").write_text(textwrap.dedent(code))
    return {"PYTHONPATH": environment.directory}


def assert_exception_logged(registry):
    record = registry.wait_for_record("registry.fault")
    assert record["severity"] == "ERROR"
    assert "in raise_on_fault" in record["traceback"]


@pytest.mark.parametrize(
    ("method", "operation"), [("register", "register_worker"), ("get_first_response", "get_stream_state")]
)
def test_rpc_recovers_from_exception(host, method, operation):
    port = reserve_port()
    env = build_fault_environment(host, "registry.state", f"registration_operations.{operation}")
    registry = host.start_registry("--metrics-listen", f"127.0.0.1:{port}", env=env)
    with registry.open_channel() as channel:
        call = getattr(GrpcClient(channel), method)
        (host.directory / "fault").touch()
        assert {get_call_status(call, build_host_identity("node", "worker"))[0] for _ in range(3)} == {"INTERNAL"}
        assert_exception_logged(registry)
        (host.directory / "fault").unlink()
        assert get_call_status(call, build_host_identity("node", "worker"))[0] == "OK"
    assert len(registry.get_records("registry.fault")) == 1
    if method == "register":
        assert 'code="INTERNAL"' in scrape_metrics(f"127.0.0.1:{port}")


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("registry.state.cluster_cache", "ClusterCache.update_pods"),
        ("registry.state.node_state", "NodeState.rebuild_view"),
    ],
)
def test_watch_recovers_from_exception(k8s, module, name):
    pod = k8s.add_pod()
    registry = k8s.start_registry(env=build_fault_environment(k8s, module, name))
    sidecar = k8s.start_sidecar(registry, pod=pod)
    sidecar.wait_for_capacity(7510)
    (k8s.directory / "fault").touch()
    k8s.add_pod()
    assert_exception_logged(registry)
    wait_until(lambda: registry.check_health() == "NOT_SERVING")
    (k8s.directory / "fault").unlink()
    sidecar.wait_for_capacity(3755)
    registry.wait_until_ready()


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("registry.state.cluster_cache", "ClusterCache.remove_departed_workers"),
        ("registry.storage.database", "Database.write"),
    ],
)
def test_background_task_recovers_from_exception(host, module, name):
    registry = host.start_registry("--grace-period", "1s", env=build_fault_environment(host, module, name))
    sidecar = host.start_sidecar(registry).wait_until_ready()
    (host.directory / "fault").touch()
    sidecar.kill()
    assert_exception_logged(registry)
    (host.directory / "fault").unlink()
    wait_until(lambda: not registry.list_workers())
