"""The time and memory that a process uses. `results` maps the name of each measurement to its samples."""

import sys
import time
from contextlib import contextmanager
from typing import NamedTuple

import psutil

from tests.support.processes import REPO, Process, reserve_port

MEBIBYTE = 2**20
PROFILER_ENVIRONMENT = {"PYTHONPATH": REPO / "benchmarks/event_loop_profiler"}


class MemoryUsage(NamedTuple):
    """A process's memory in MiB."""

    resident: float
    private: float


def read_cpu_seconds(process):
    """Return the CPU time of `process`. /proc/PID/stat has steps of 10 ms, which is more than an idle sidecar uses."""
    clock_id = (~process.popen.pid << 3) | 2  # Linux's clock_getcpuclockid
    return time.clock_gettime(clock_id)


def read_memory_usage(process):
    """Return the MemoryUsage of `process`."""
    memory = psutil.Process(process.popen.pid).memory_full_info()
    return MemoryUsage(resident=memory.rss / MEBIBYTE, private=memory.uss / MEBIBYTE)


@contextmanager
def measure_time(results, name, server=None):
    """Add the block's duration to `results`, and the CPU time that the process `server` uses during it."""
    start_time = time.monotonic()
    start_cpu = read_cpu_seconds(server) if server else 0
    yield
    results[f"{name} (s)"].append(time.monotonic() - start_time)
    if server:
        results[f"{name} (s of server CPU)"].append(read_cpu_seconds(server) - start_cpu)


def read_longest_steps(registry):
    """Return the three longest event loop steps of a registry that runs with PROFILER_ENVIRONMENT, as results."""
    durations = {}
    for line in registry.stderr_path.read_text().splitlines():
        if line.startswith("step "):
            _, milliseconds, name = line.split(" ", 2)
            durations[name] = float(milliseconds)
    longest_names = sorted(durations, key=durations.get, reverse=True)[:3]
    return {f"the longest event loop step of {name} (ms of CPU)": [durations[name]] for name in longest_names}


def add_ratio(results, name, *, numerator, denominator):
    """Add the result `name`, with the ratio of the samples of `numerator` and `denominator` in each round."""
    results[name] = [first / second for first, second in zip(results[numerator], results[denominator], strict=True)]


def start_noop_server(environment, tls_registry=None):
    """Start a no-op server, with the certificate of `tls_registry` if given. Return its process and address."""
    port = reserve_port()
    argv = [sys.executable, "-m", "benchmarks.noop_server", port]
    if tls_registry:
        argv += [tls_registry.directory / "server.crt", tls_registry.directory / "server.key"]
    server = Process(argv, environment.directory / "noop", cwd=REPO)
    environment.exit_stack.callback(server.kill)
    return server, f"127.0.0.1:{port}"
