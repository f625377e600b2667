"""`run --once`: timeouts and the termination message."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import override

import grpc
import pytest

from capacity_agent.core.messages.log_record import parse_termination_message
from capacity_agent.sidecar import planner
from capacity_agent.wire.v1 import registry_pb2 as pb
from capacity_agent.wire.v1 import registry_pb2_grpc
from tests.support.builders import NODE_MEMORY, build_pod, write_files


class ScriptedRegistry(registry_pb2_grpc.RegistryServiceServicer):
    """A real registry keeps a queue only while thousands connect, and cannot be frozen between two calls."""

    def __init__(self):
        self.responses = queue.Queue()
        self.deadlines = []
        self.closed = threading.Event()

    @override
    def WatchNode(self, request, context):
        yield from iter(self.responses.get, None)

    @override
    def Register(self, request, context):
        self.deadlines.append(context.time_remaining())
        self.closed.wait()
        return pb.RegisterResponse()


@pytest.fixture
def scripted_registry():
    server = grpc.server(ThreadPoolExecutor(2))
    registry = ScriptedRegistry()
    registry_pb2_grpc.add_RegistryServiceServicer_to_server(registry, server)
    registry.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield registry
    registry.responses.put(None)
    registry.closed.set()
    server.stop(None)


def test_queued_sidecar_waits_beyond_timeout(host, scripted_registry):
    scripted_registry.responses.put(pb.WatchNodeResponse(pending="it is not yet this worker's turn", queued=True))
    sidecar = host.start_sidecar(
        None, "--registry", scripted_registry.address, "--once", "--timeout", "900ms", pod=build_pod("w")
    )
    # A wait is logged after a second, and so after the timeout.
    record = sidecar.wait_for_record("capacity.waiting")
    assert record["severity"] == "INFO"
    assert record["message"] == "waiting: it is not yet this worker's turn"
    assert sidecar.popen.poll() is None
    scripted_registry.responses.put(pb.WatchNodeResponse(pending="the pod is unknown"))
    assert sidecar.wait() == 69
    assert "gave up waiting: the pod is unknown" in sidecar.get_output()


def test_hung_call_does_not_block_fail_open_worker(host, scripted_registry):
    view = {
        "name": "node",
        "allocatable": {"cpu_milli": 7510, "memory_bytes": NODE_MEMORY},
        "workers": [{"key": "none"}],
    }
    scripted_registry.responses.put(pb.WatchNodeResponse(view=view, view_version=1, subject={"key": "none"}))
    sidecar = host.start_sidecar(
        None, "--registry", scripted_registry.address, "--once", pod=build_pod("w"), export=False
    )
    assert sidecar.wait() == 0
    assert "is not held" in sidecar.wait_for_record("sidecar.degraded")["message"]
    (deadline,) = scripted_registry.deadlines
    assert deadline < 5


def test_fixed_share_written_to_termination_log(k8s):
    log = k8s.directory / "termination-log"
    flags = ["--once", "--workers-per-node", "2", "--termination-log", log]
    assert k8s.start_sidecar(k8s.start_registry(), *flags, pod=k8s.add_pod()).wait() == 0
    assert parse_termination_message(log.read_text()) == (3755, NODE_MEMORY // 2)


def test_invalid_annotation_named_in_termination_log(host):
    registry = host.start_registry(wait=False)
    log = host.directory / "termination-log"
    registry.kill()
    env = {"CAPACITY_AGENT_WORKERS_PER_NODE": "many"}
    assert host.start_sidecar(registry, "--once", "--termination-log", log, pod=build_pod("w"), env=env).wait() == 2
    message = log.read_text()
    assert message.startswith("the annotation capacity-agent/workers-per-node: 'many'")
    assert message.count("many") == 1
    assert "--" not in message
    assert 'capacity-agent/inject: "false"' in message


def test_host_record_mentions_grace_period(host):
    sidecar = host.start_sidecar(host.start_registry(), "--once", "--workers-per-node", "2")
    record = sidecar.wait_for_capacity(4000)
    assert "--grace-period" in record["message"]
    assert "--grace-period" in record["memory"]["notes"][-1]


def test_wait_decision_times_out_only_with_explicit_timeout(k8s):
    # The default timeout is reduced to two seconds by a `sitecustomize` module.
    site_source = f"import {planner.__name__} as planner; planner.DEFAULT_ONCE_TIMEOUT_SECONDS = 2"
    assert planner.DEFAULT_ONCE_TIMEOUT_SECONDS > 2
    env = {"PYTHONPATH": write_files(k8s.directory / "site", {"sitecustomize.py": site_source})}
    large_pod = k8s.add_pod(worker=False, requests={"cpu": "7510m"})
    k8s.api.delete(large_pod, grace_seconds=600)
    registry = k8s.start_registry()
    flags = ["--once", "--workers-per-node", "2"]
    waiting_sidecar = k8s.start_sidecar(registry, *flags, pod=k8s.add_pod(), env=env)
    assert waiting_sidecar.wait_for_waiting_record("terminating")["reason"] == "terminating_pods"
    assert k8s.start_sidecar(registry, *flags, "--timeout", "2s", pod=k8s.add_pod()).wait() == 69
    k8s.api.delete(large_pod)
    assert waiting_sidecar.wait() == 0
    assert waiting_sidecar.read_exported_capacity()[0] == 3755
