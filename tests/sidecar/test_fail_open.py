"""A worker starts without the registry if no response could change what the worker receives."""

import pytest

from capacity_agent.core.model.decision import OnUnlimited, Policy
from capacity_agent.core.resources.amounts import ResourcePair
from capacity_agent.sidecar.fail_open import can_start_without_registry
from capacity_agent.sidecar.session import Mode
from capacity_agent.system.worker_environment import PodEnvironment
from tests.support.builders import (
    NODE_CPU,
    NODE_MEMORY,
    build_machine_files,
    build_pod,
    build_podinfo_files,
    write_files,
)
from tests.support.processes import wait_until

GIBIBYTE = 2**30
BOTH = ResourcePair(True, True)
ONLY_MEMORY = ResourcePair(False, True)
NEITHER = ResourcePair(False, False)
REFUSING = Policy(ResourcePair(OnUnlimited.DIVIDE, OnUnlimited.REFUSE))


@pytest.mark.parametrize(
    ("limits", "requests", "limited", "mode", "expected"),
    [
        ((500, GIBIBYTE), (0, 0), BOTH, Mode(), True),
        ((500, GIBIBYTE), (500, GIBIBYTE), NEITHER, Mode(), True),
        ((500, GIBIBYTE), (500, 1), ONLY_MEMORY, Mode(REFUSING), True),
        ((500, GIBIBYTE), (100, GIBIBYTE), NEITHER, Mode(), False),
        ((NODE_CPU, GIBIBYTE), (0, 0), ONLY_MEMORY, Mode(), False),
        ((8000, GIBIBYTE), (8000, GIBIBYTE), BOTH, Mode(), False),
        ((500, 64 * GIBIBYTE), (0, 0), BOTH, Mode(), False),
        ((NODE_CPU, NODE_MEMORY), (0, 0), NEITHER, Mode(once=True), True),
        ((NODE_CPU, GIBIBYTE), (0, 0), ONLY_MEMORY, Mode(REFUSING, once=True), True),
        ((NODE_CPU, NODE_MEMORY), (0, 0), NEITHER, Mode(REFUSING, once=True), False),
        ((NODE_CPU, NODE_MEMORY), (0, 0), NEITHER, Mode(Policy(exports=True), once=True), False),
        (
            (NODE_CPU, GIBIBYTE),
            (0, 0),
            ONLY_MEMORY,
            Mode(Policy(set_limits=ResourcePair(True, False)), once=True),
            False,
        ),
        ((NODE_CPU, GIBIBYTE), (0, 0), ONLY_MEMORY, Mode(Policy(set_limits=ONLY_MEMORY), once=True), True),
    ],
)
def test_can_start_without_registry(tmp_path, limits, requests, limited, mode, expected):
    request_files = {"/etc/podinfo/cpu_request_milli": requests[0], "/etc/podinfo/memory_request_bytes": requests[1]}
    write_files(
        tmp_path, build_machine_files(kibibytes=32 << 20) | build_podinfo_files(build_pod("w"), *limits) | request_files
    )
    environment = PodEnvironment(root=str(tmp_path), node="node-a", container="", host_cgroup="")
    _, observed = environment.read()
    assert can_start_without_registry(mode, limited, environment=environment, observed=observed) is expected


def test_fail_open_worker_registers_after_ca_appears(k8s):
    registry = k8s.start_registry(tls=True)
    ca = k8s.directory / "late-ca.crt"

    def start_limited(*flags):
        pod = k8s.add_pod(limits={"cpu": "500m", "memory": "1Gi"})
        files = build_podinfo_files(pod, 500, GIBIBYTE)
        env = {"CAPACITY_AGENT_LIMITED": "cpu,memory"}
        return k8s.start_sidecar(registry, "--tls-ca", ca, *flags, pod=pod, files=files, env=env)

    bounded = start_limited()
    bounded_job = start_limited("--once")
    plain_job = k8s.start_sidecar(registry, "--tls-ca", ca, "--once", pod=k8s.add_pod(), export=False)
    unbounded = k8s.start_sidecar(registry, "--tls-ca", ca, pod=k8s.add_pod())
    assert bounded.wait_until_ready().read_exported_capacity() == (500, GIBIBYTE)
    assert bounded_job.wait() == 0
    assert bounded_job.read_exported_capacity() == (500, GIBIBYTE)
    assert plain_job.wait() == 0
    assert unbounded.wait() == 65
    assert unbounded.read_exported_capacity() is None
    for sidecar in (bounded, bounded_job, plain_job):
        assert "is not held while cannot read" in sidecar.wait_for_record("sidecar.degraded")["message"]
        assert "capacity.registered" not in sidecar.get_event_names()
    ca.write_bytes(registry.authority.cert.read_bytes())
    assert bounded.wait_for_capacity(500)["event"] == "capacity.registered"
    bounded.wait_for_record("sidecar.recovered")


def test_status_file_reports_wait_cause_then_ready(host):
    registry = host.start_registry()
    status = host.directory / "probe/status"
    registry.freeze()
    pod = build_pod("w")
    bounded = host.start_sidecar(
        registry, "--limited", "cpu,memory", pod=pod, files=build_podinfo_files(pod, 500, GIBIBYTE)
    )
    waiting = host.start_sidecar(registry, "--status-file", status)
    wait_until(lambda: status.exists() and f"registry at {registry.address} does not respond" in status.read_text())
    assert bounded.wait_until_ready().read_exported_capacity() == (500, GIBIBYTE)
    assert waiting.check_health() == "NOT_SERVING"
    bounded.kill()
    registry.resume()
    wait_until(lambda: status.read_text() == "ready\n")
    assert waiting.read_exported_capacity() == (8000, 2**34)
