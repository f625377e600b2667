"""`make run`: starts a registry and four sidecars on this machine, and prints reported and registered capacity."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from capacity_agent.core.resources.amounts import CPU, MEMORY, format_quantity

COMMAND = Path(sys.executable).with_name("capacity-agent")
WORKER_COUNT = 4
RECORD_TIMEOUT_SECONDS = 60


class AgentProcess:
    """A capacity-agent process that is killed when `exit_stack` closes."""

    def __init__(self, exit_stack, log_path, *arguments):
        # The user's own settings could point these at a real cluster, registry or collector.
        ignored_prefixes = ("CAPACITY_AGENT_", "OTEL_", "KUBE", "NODE_NAME")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(ignored_prefixes)}
        self._log_path = log_path
        with open(log_path, "wb") as file:
            self.process = subprocess.Popen([COMMAND, *arguments], stdout=file, stderr=file, env=environment)
        exit_stack.callback(self.process.wait)
        exit_stack.callback(self.process.kill)

    def wait_for_record(self, predicate):
        """Return the newest log record that satisfies `predicate`. Exit on a timeout, or if the process ends."""
        deadline = time.monotonic() + RECORD_TIMEOUT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            complete_lines = self._log_path.read_text().split("\n")[:-1]
            records = [json.loads(line) for line in complete_lines if line.startswith("{")]
            if matches := [record for record in records if predicate(record)]:
                return matches[-1]
            time.sleep(0.05)
        sys.exit(
            f"capacity-agent {self.process.args[1]} did not log the expected record:\n{self._log_path.read_text()}"
        )


def print_row(name, reported, registered):
    """Print one table row from two (millicores, bytes) pairs."""
    cells = [
        f"{format_quantity(CPU, cpu):>8} {format_quantity(MEMORY, memory):>10}"
        for cpu, memory in (reported, registered)
    ]
    print(f"{name:<12}{cells[0]:>26}{cells[1]:>26}")


def get_amounts(record, field):
    """Return `field` of the CPU and of the memory in a log record."""
    return record["cpu"][field], record["memory"][field]


def wait_for_share(sidecar, worker_count):
    """Return the record in which `sidecar` has a share of a machine with `worker_count` workers."""

    def has_share(record):
        cpu = record.get("cpu", {})
        return bool(cpu.get("value")) and cpu["workers"] == worker_count

    return sidecar.wait_for_record(has_share)


def run_demo(exit_stack):
    """Start the registry, add the workers one at a time, and print the result."""
    directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="capacity-agent-")))
    flags = ["--no-cluster", "--listen", "127.0.0.1:0", "--database", f"sqlite:///{directory}/registry.db"]
    registry = AgentProcess(exit_stack, directory / "registry.log", "registry", *flags)
    address = registry.wait_for_record(lambda record: record["event"] == "registry.active")["address"]
    print(f"A registry listens on {address}. Workers join it, each with a sidecar:\n")
    sidecars = {}
    for worker_count in range(1, WORKER_COUNT + 1):
        name = f"worker-{worker_count}"
        sidecars[name] = AgentProcess(exit_stack, directory / name, "run", "--registry", address, "--worker-name", name)
        records = {name: wait_for_share(sidecar, worker_count) for name, sidecar in sidecars.items()}
        cpu, memory = get_amounts(records[name], "value")
        share = f"{format_quantity(CPU, cpu)} CPU and {format_quantity(MEMORY, memory)} memory"
        print(f"  {name} joins: each now has {share}", flush=True)
    print_summary(records)


def print_summary(records):
    """Print the reported and registered capacity in each worker's record, and the totals."""

    print(f"\n{'':<12}{'On their own':>26}{'With capacity-agent':>26}")
    for name, record in records.items():
        print_row(name, get_amounts(record, "reported"), get_amounts(record, "value"))
    totals = [
        [sum(column) for column in zip(*(get_amounts(record, field) for record in records.values()), strict=True)]
        for field in ("reported", "value")
    ]
    print_row("together", *totals)
    allocatable = get_amounts(records["worker-1"], "allocatable")
    print_row("the machine", allocatable, allocatable)
    print(f"\nOn their own, {WORKER_COUNT} workers without limits each take the machine for their own.")
    print("To find such workers in a cluster: .venv/bin/capacity-agent audit --help")


if __name__ == "__main__":
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda signal_number, _: sys.exit(128 + signal_number))
    with ExitStack() as stack:
        run_demo(stack)
