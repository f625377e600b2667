"""Child processes, ports and waiting."""

import fcntl
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

from jsonschema import Draft202012Validator

from tests.support.commands import run_command
from tests.support.unit_tests import reject_unit_test

REPO = Path(__file__).parents[2]
COMMAND = str(Path(sys.executable).with_name("capacity-agent"))
RECORD_SCHEMA = json.loads((REPO / "docs/record.schema.json").read_text())
_validator = Draft202012Validator(RECORD_SCHEMA)
_port_locks = []


def reserve_port():
    """Return a port below the ephemeral range, locked among test processes so that a server can restart on it."""
    lock_directory = Path(tempfile.gettempdir()) / f"capacity-agent-ports-{os.getuid()}"
    lock_directory.mkdir(exist_ok=True)
    for port in range(20000 + len(_port_locks), 32000):
        lock = os.open(lock_directory / str(port), os.O_CREAT | os.O_RDWR)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            os.close(lock)
            continue
        _port_locks.append(lock)
        return port
    raise RuntimeError("no free port")


def wait_until(condition, description="the condition", *, timeout=60, interval=0.05):
    """Poll `condition` until it returns a truthy value, and return that value. Fail after `timeout` seconds.

    `description` may be a function, which is called only to build the failure message.
    """
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, (
            f"timed out waiting for {description() if callable(description) else description}"
        )
        time.sleep(interval)
    return value


def build_clean_environment(**variables):
    """Return the environment for a child process: ours without the product's configuration, plus `variables`."""
    reject_unit_test("a child process")
    configuration_prefixes = ("CAPACITY_AGENT_", "OTEL_", "KUBE", "NODE_NAME")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(configuration_prefixes)}
    return inherited | {name: str(value) for name, value in variables.items()}


def run_cli(*args, env=None, **options):
    """Run a capacity-agent command and return its `CompletedProcess`. Fail if it prints a traceback."""
    environment = build_clean_environment(**env or {})
    result = run_command(COMMAND, *args, expected_exit_code=None, env=environment, timeout=120, **options)
    assert "Traceback" not in result.stderr, result.stderr
    return result


def check_record(record):
    """Fail unless the log `record` matches docs/record.schema.json."""
    errors = [f"{error.json_path}: {error.message}" for error in _validator.iter_errors(record)]
    assert not errors, f"docs/record.schema.json does not allow {record}: {errors}"


@cache  # a polling test reads the same lines repeatedly
def _check_line(line):
    check_record(json.loads(line))


class Process:
    """A process that writes to `log`.out and `log`.err. With `piped`, stdout is a pipe, as in a container."""

    def __init__(self, argv, log, env=None, *, piped=False, **options):
        self.stdout_path = Path(f"{log}.out")
        self.stderr_path = Path(f"{log}.err")
        with open(self.stdout_path, "wb") as stdout, open(self.stderr_path, "wb") as stderr:
            self.popen = subprocess.Popen(
                list(map(str, argv)),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE if piped else stdout,
                stderr=stderr,
                env=build_clean_environment(**env or {}),
                **options,
            )
            if piped:
                with self.popen.stdout:  # cat exits when the process closes the pipe.
                    self._cat_process = subprocess.Popen(["cat"], stdin=self.popen.stdout, stdout=stdout)

    def get_records(self, event=None):
        """Return the log records, or only those of `event`. Every line is validated against the schema."""
        lines = self.stdout_path.read_text().split("\n")[:-1]
        for line in lines:
            _check_line(line)
        return [record for record in map(json.loads, lines) if event in (None, record["event"])]

    def wait_for_record(self, event, count=1):
        """Wait until there are `count` records of `event`, and return record number `count`."""
        records = wait_until(lambda: self.get_records(event)[count - 1 :], lambda: f"{event} in:\n{self.get_output()}")
        return records[0]

    def get_output(self):
        """Return the end of stdout and of stderr."""
        return self.stdout_path.read_text()[-4000:] + self.stderr_path.read_text()[-4000:]

    def send_signal(self, signal_number):
        """Send `signal_number` to the process."""
        self.popen.send_signal(signal_number)

    def wait(self, timeout=60):
        """Wait for the process to exit, and return its exit code."""
        return self.popen.wait(timeout)

    def terminate(self):
        """Send SIGTERM, and return the exit code."""
        self.popen.terminate()
        return self.wait()

    def kill(self):
        """Send SIGKILL, and wait for the process to exit."""
        self.popen.kill()
        self.popen.wait()
