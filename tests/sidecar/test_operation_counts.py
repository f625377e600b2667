"""The operations of a sidecar's start and of an idle poll, observed from a `sitecustomize` module."""

import queue
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import override

import grpc
import pytest

from capacity_agent.core import rule
from capacity_agent.sidecar.reconciler import Reconciler
from capacity_agent.wire.v1 import registry_pb2_grpc
from tests.support.builders import build_machine_files, build_podinfo_files, mount_podinfo, write_files
from tests.support.processes import wait_until

MESSAGE_MODULES = ("capacity_agent.wire.v1.registry_pb2", "capacity_agent.wire.v1.decision_pb2")
STARTED_STATUS = {"containerStatuses": [{"name": "worker", "containerID": "containerd://abc"}]}
CGROUP = "/proc/9/root/sys/fs/cgroup"
LIMITS = {f"{CGROUP}/cpu.max": "max 100000", f"{CGROUP}/memory.max": "max", f"{CGROUP}/cpuset.cpus.effective": "0-7"}

BLOCK_IMPORTS = """
import sys, threading
sys.addaudithook(lambda event, args: event == "import" and args[0] in {!r} and threading.Event().wait())
"""
LOG_CHANNELS_AND_STREAMS = """
import sys, grpc.aio._channel as channels

def log_instances(cls):
    original_init = cls.__init__
    cls.__init__ = lambda *args, **kwargs: print(cls.__name__, file=sys.stderr) or original_init(*args, **kwargs)

log_instances(channels.Channel)
log_instances(channels.UnaryStreamCall)
"""
LOG_CALLS = """
import os, threading

def log_call(frame, event, function):
    if "/capacity_agent/" not in frame.f_code.co_filename:
        return
    if event == "call":
        os.write(2, f"{frame.f_globals['__name__']} ".encode())
    elif event == "c_call" and function.__module__ in ("posix", "io", "_io"):
        os.write(2, f"{function.__module__}.{function.__name__} ".encode())

threading.setprofile(log_call)
"""


def build_site_environment(environment, source):
    """Return the variables that make Python run `source` at startup."""
    return {"PYTHONPATH": write_files(environment.directory / "site", {"sitecustomize.py": source})}


def block_imports(environment, *module_names):
    """Return the variables that make a process hang when it imports one of `module_names`, which must exist."""
    for module_name in module_names:
        if find_spec(module_name) is None:
            raise ModuleNotFoundError(f"cannot block {module_name}: no such module")
    return build_site_environment(environment, BLOCK_IMPORTS.format(module_names))


def start_sidecar_with_volumes(k8s, **options):
    """Start a sidecar whose downward API files have the kubelet's symlinks, and whose worker's cgroup is visible."""
    pod = k8s.add_pod(status=STARTED_STATUS)
    files = build_machine_files() | LIMITS | {"/proc/9/cgroup": "0::/../abc"}
    sidecar = k8s.start_sidecar(k8s.start_registry(), pod=pod, files=files, **options)
    sidecar.kill()
    for path in (sidecar.directory / "etc/podinfo").iterdir():
        path.unlink()
    mount_podinfo(sidecar.directory, build_podinfo_files(pod), 1)
    return sidecar.start("--status-file", sidecar.directory / "status", "--poll-interval", "20ms").wait_until_ready()


def test_blocking_unknown_module_fails(host):
    with pytest.raises(ModuleNotFoundError, match="no such module"):
        block_imports(host, "capacity_agent.sidecar.no_such_module")


def test_connects_before_importing_messages(host):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        address = f"127.0.0.1:{server.getsockname()[1]}"
        host.start_sidecar(None, "--registry", address, env=block_imports(host, *MESSAGE_MODULES))
        with server.accept()[0] as connection:
            assert connection.recv(14, socket.MSG_WAITALL) == b"PRI * HTTP/2.0"


def test_requests_view_before_importing_rule(k8s):
    class RecordingRegistry(registry_pb2_grpc.RegistryServiceServicer):
        @override
        def WatchNode(self, request, context):
            requests.put(request)
            yield from ()

    requests = queue.Queue()
    server = grpc.server(ThreadPoolExecutor(1))
    registry_pb2_grpc.add_RegistryServiceServicer_to_server(RecordingRegistry(), server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    k8s.exit_stack.callback(server.stop, None)
    env = block_imports(k8s, "capacity_agent.core.rule", "capacity_agent.sidecar.reconciler")
    k8s.start_sidecar(None, "--registry", address, pod=k8s.add_pod("early"), env=env)
    assert requests.get(timeout=60).identity.name == "early"


def test_registration_reuses_early_connection(k8s):
    sidecar = k8s.start_sidecar(
        k8s.start_registry(tls=True), pod=k8s.add_pod(), env=build_site_environment(k8s, LOG_CHANNELS_AND_STREAMS)
    ).wait_until_ready()
    assert sidecar.stderr_path.read_text().split() == ["Channel", "UnaryStreamCall"]


def test_idle_poll_has_bounded_file_access_and_skips_rule(k8s):
    sidecar = start_sidecar_with_volumes(k8s, env=build_site_environment(k8s, LOG_CALLS))
    sidecar.wait_for_record("capacity.registered")
    log_offset = len(sidecar.stderr_path.read_text())

    def read_polls():
        return sidecar.stderr_path.read_text()[log_offset:].split("posix.readlink ")

    wait_until(lambda: len(read_polls()) > 45)
    polls = read_polls()[15:45]
    typical_poll, poll_count = Counter(polls).most_common(1)[0]
    assert poll_count > len(polls) / 2
    calls = Counter(typical_poll.split())
    assert Reconciler.__module__ in calls
    assert rule.__name__ not in calls
    file_calls = {name: count for name, count in calls.items() if not name.startswith("capacity_agent.")}
    assert file_calls.keys() <= {"posix.open", "posix.read", "posix.close", "posix.lstat"}
    # At most one access to each file: three of the cgroup, and four exports, the state and the status.
    assert calls["posix.open"] + calls["posix.lstat"] <= 9
    assert calls["posix.open"] <= 3


def test_idle_sidecar_detects_file_changes(k8s):
    sidecar = start_sidecar_with_volumes(k8s)
    sidecar.wait_for_capacity(7510)
    for change, cpu in (
        ({"/sys/devices/system/cpu/online": "0-5"}, 6000),
        ({f"{CGROUP}/cpuset.cpus.effective": "0-3"}, 4000),
        ({f"{CGROUP}/cpu.max": "50000 100000"}, 500),
    ):
        write_files(sidecar.directory, change)
        sidecar.wait_for_capacity(cpu)
    status = sidecar.directory / "status"
    status.unlink()
    wait_until(status.exists)
