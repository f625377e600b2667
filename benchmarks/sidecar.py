"""The installed sidecar in a pod's configuration, compared with `dask worker`, a naive sidecar and a minimal one."""

import queue
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import override

import grpc

from benchmarks.measurements import add_ratio, read_cpu_seconds, read_memory_usage, start_noop_server
from benchmarks.sidecar_start import STARTED_STATUS, TimedProcess, measure_shipped_resources, prepare_sidecar
from capacity_agent.wire.v1 import registry_pb2, registry_pb2_grpc
from tests.support import builders
from tests.support.apiserver import ApiServer
from tests.support.environment import ProcessEnvironment
from tests.support.processes import Process, reserve_port, wait_until
from tests.telemetry.collector import Collector

_START_COUNT = 9
_IDLE_SECONDS = 10
_CHANGE_COUNT = 10_000
_DASK = Path(sys.executable).with_name("dask")
_DASK_LOOPBACK_FLAGS = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
_BASELINES = Path(__file__).with_name("baselines")
_RATIOS = (
    ("exec to registered (ms)", "dask worker"),
    ("exec to registered (ms)", "minimal sidecar"),
    ("private memory (MiB)", "naive sidecar"),
    ("resident memory (MiB)", "minimal sidecar"),
    ("idle CPU (millicores)", "dask worker"),
)


def run_benchmark(directory):
    """Return the start time, memory and idle CPU of the sidecar and of each baseline."""
    api = ApiServer(directory)
    environment = ProcessEnvironment(directory, api)
    with closing(api), closing(Collector(keep=False)) as collector, environment.exit_stack:
        env = collector.build_environment(
            NODE_NAME=environment.node, OTEL_BSP_SCHEDULE_DELAY=5000, OTEL_LOGS_EXPORTER="otlp"
        )
        environment.add_node()
        pods = [environment.add_pod(status=STARTED_STATUS) for _ in range(_START_COUNT + 2)]
        registry = environment.start_registry(tls=True, env=env)
        # Each start of the product uses a new pod, whose token the registry has not seen.
        argv_factories = {"product": lambda: prepare_sidecar(environment, registry, pods.pop())}
        argv_factories |= _prepare_baselines(environment, registry)
        results = _measure_starts(argv_factories, env)
        results |= measure_shipped_resources(environment, registry, env)
        processes = {
            name: environment.exit_stack.enter_context(closing(TimedProcess(build_argv(), env)))
            for name, build_argv in argv_factories.items()
        }
        results |= _measure_idle(processes)
        results |= _measure_memory_growth(ProcessEnvironment(directory / "changes"), env)
    for measurement, baseline in _RATIOS:
        name = f"{measurement.partition(' (')[0]} (x the {baseline})"
        add_ratio(results, name, numerator=f"product: {measurement}", denominator=f"{baseline}: {measurement}")
    return results


def _prepare_baselines(environment, registry):
    """Start the servers of the baselines, and return for each baseline a function that builds its command line."""
    _, noop_address = start_noop_server(environment, registry)
    scheduler_port = reserve_port()
    scheduler_argv = [_DASK, "scheduler", f"--port={scheduler_port}", *_DASK_LOOPBACK_FLAGS]
    scheduler = Process(scheduler_argv, environment.directory / "scheduler")
    environment.exit_stack.callback(scheduler.kill)
    wait_until(lambda: "Scheduler at" in scheduler.get_output(), scheduler.get_output)

    def build_baseline_argv(script, *args):
        return [sys.executable, _BASELINES / script, noop_address, registry.authority.cert, *args]

    dask_argv = [_DASK, "worker", f"tcp://127.0.0.1:{scheduler_port}", "--no-nanny", *_DASK_LOOPBACK_FLAGS]
    return {
        "minimal sidecar": lambda: build_baseline_argv("minimal_sidecar.py", environment.directory / "status"),
        "naive sidecar": lambda: build_baseline_argv(
            "naive_sidecar.py", f"127.0.0.1:{reserve_port()}", environment.api.kubeconfig, environment.node
        ),
        "dask worker": lambda: [*dask_argv, "--local-directory", environment.directory],
    }


def _measure_starts(argv_factories, env):
    for build_argv in argv_factories.values():
        TimedProcess(build_argv(), env).close()  # warms the page cache
    results = defaultdict(list)
    for _ in range(_START_COUNT):
        for name, build_argv in argv_factories.items():
            with closing(TimedProcess(build_argv(), env)) as process:
                results[f"{name}: exec to registered (ms)"].append(process.start_milliseconds)
    return results


def _measure_idle(processes):
    results = defaultdict(list)
    time.sleep(8)  # until each process has exported its first spans
    for _ in range(3):
        start_cpu = {name: read_cpu_seconds(process) for name, process in processes.items()}
        time.sleep(_IDLE_SECONDS)
        for name, process in processes.items():
            cpu_seconds = read_cpu_seconds(process) - start_cpu[name]
            results[f"{name}: idle CPU (millicores)"].append(1000 * cpu_seconds / _IDLE_SECONDS)
    for name, process in processes.items():
        memory = read_memory_usage(process)
        results[f"{name}: resident memory (MiB)"].append(memory.resident)
        results[f"{name}: private memory (MiB)"].append(memory.private)
    return results


class _FakeRegistry(registry_pb2_grpc.RegistryServiceServicer):
    """Sends a changed node for each item of `view_versions`. The real registry's rate limit would take ten minutes."""

    def __init__(self):
        self.view_versions = queue.Queue()
        self.registrations = queue.Queue()

    @override
    def WatchNode(self, request, context):
        workers = [{"key": f"{request.identity.node}/{request.identity.name}"}]
        for version in iter(self.view_versions.get, None):
            allocatable = {"cpu_milli": 8000 + version, "memory_bytes": 2**34}
            view = {"name": "node", "allocatable": allocatable, "workers": workers}
            yield registry_pb2.WatchNodeResponse(view=view, view_version=version, subject={"key": "w"})

    @override
    def Register(self, request, context):
        self.registrations.put(None)
        granted = {"cpu_milli": request.decision.cpu.value, "memory_bytes": request.decision.memory.value}
        return registry_pb2.RegisterResponse(epoch=1, granted=granted)


def _measure_memory_growth(environment, env):
    results = {}
    registry = _FakeRegistry()
    server = grpc.server(ThreadPoolExecutor(2))
    registry_pb2_grpc.add_RegistryServiceServicer_to_server(registry, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with environment.exit_stack:
        environment.exit_stack.callback(server.stop, None)
        environment.exit_stack.callback(registry.view_versions.put, None)
        files = builders.build_machine_files(cpus=1000)
        sidecar = environment.start_sidecar(None, "--registry", f"127.0.0.1:{port}", files=files, env=env)
        for version in range(1, _CHANGE_COUNT + 1):
            registry.view_versions.put(version)
            registry.registrations.get(timeout=30)
            if version in (_CHANGE_COUNT // 5, _CHANGE_COUNT):
                name = f"product: resident memory after {version:,} changes (MiB)"
                results[name] = [read_memory_usage(sidecar).resident]
    return results
