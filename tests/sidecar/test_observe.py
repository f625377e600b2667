"""`run --observe` decides, registers and logs, and changes nothing for the worker."""

import pytest

from tests.support.builders import NODE_CPU, NODE_MEMORY, build_pod
from tests.support.processes import wait_until


def test_observe_registers_share_and_exports_reported_values(k8s):
    registry = k8s.start_registry()
    pod = k8s.add_pod()
    k8s.add_pod()
    sidecar = k8s.start_sidecar(registry, "--observe", pod=pod)
    assert sidecar.wait_for_capacity(3755)["observing"] is True
    assert sidecar.read_exported_capacity() == (NODE_CPU, NODE_MEMORY)
    assert sidecar.check_health() == "SERVING"
    assert registry.list_workers(node=k8s.node)[sidecar.name].capacity.cpu_milli == 3755


def test_observe_logs_refusal_and_counts_worker(k8s):
    registry = k8s.start_registry()
    observed = k8s.start_sidecar(registry, "--observe", "--on-unlimited", "refuse", pod=k8s.add_pod())
    assert observed.wait_for_record("capacity.refused")["message"].startswith("observing only, would be refused")
    k8s.start_sidecar(registry, pod=k8s.add_pod()).wait_for_capacity(3755)
    assert observed.check_health() == "SERVING"
    assert observed.get_event_names() == ["capacity.refused"]
    once = k8s.start_sidecar(registry, "--observe", "--once", "--on-unlimited", "refuse", pod=k8s.add_pod())
    assert once.wait() == 0
    assert once.read_exported_capacity() == (NODE_CPU, NODE_MEMORY)
    assert once.get_event_names() == ["capacity.refused"]


def test_observe_tolerates_outage_and_invalid_input(host):
    registry = host.start_registry(wait=False)
    registry.kill()
    malformed_files = {"/etc/podinfo/cpu_limit_milli": "?"}
    for files, expected_capacity in (({}, (NODE_CPU, NODE_MEMORY)), (malformed_files, None)):
        sidecar = host.start_sidecar(registry, "--observe", pod=build_pod("w"), files=files)
        assert sidecar.wait_until_ready().read_exported_capacity() == expected_capacity
        once = host.start_sidecar(registry, "--observe", "--once", pod=build_pod("w"), files=files)
        assert once.wait() == 0
        assert once.read_exported_capacity() == expected_capacity


@pytest.mark.parametrize(
    ("flags", "env", "cause"),
    [
        ([], {"CAPACITY_AGENT_MIN_MEMORY": "1GB"}, "the annotation capacity-agent/min-memory: '1GB'"),
        (["--from-a-later-version"], {}, "unrecognized arguments"),
        (["--client-key", "key"], {}, "--client-key needs --client-cert"),
    ],
)
def test_observe_tolerates_invalid_setting(host, flags, env, cause):
    registry = host.start_registry(wait=False)
    status = host.directory / "status"
    registry.kill()
    options = {"pod": build_pod("w"), "env": env | {"CAPACITY_AGENT_OBSERVE": "true"}}
    sidecar = host.start_sidecar(registry, "--status-file", status, *flags, **options)
    once = host.start_sidecar(registry, "--once", *flags, **options)
    assert sidecar.wait_until_ready().read_exported_capacity() == (NODE_CPU, NODE_MEMORY)
    assert once.wait() == 0
    assert once.read_exported_capacity() == (NODE_CPU, NODE_MEMORY)
    wait_until(lambda: status.exists() and status.read_text() == "ready\n")
    record = sidecar.wait_for_record("capacity.refused")
    assert record["observing"] is True
    assert cause in record["cause"]
    assert sidecar.terminate() == 0


def test_observe_tolerates_missing_ca_and_unwritable_directory(host):
    registry = host.start_registry(wait=False)
    registry.kill()
    flags = ["--observe", "--tls-ca", host.directory / "missing"]
    options = {"pod": build_pod("w"), "files": {"/export": "a file"}}
    sidecar = host.start_sidecar(registry, *flags, **options)
    once = host.start_sidecar(registry, "--once", *flags, **options)
    assert sidecar.wait_until_ready().popen.poll() is None
    assert once.wait() == 0
