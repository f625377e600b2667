"""The registry and the sidecar keep working when stdout and stderr are full, closed or broken."""

import fcntl
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress

import pytest

from capacity_agent.telemetry.nonblocking_writer import MAX_BUFFERED_BYTES, NonBlockingWriter
from tests.support.processes import COMMAND, build_clean_environment, check_record, wait_until


@pytest.fixture
def full_pipe():
    """The read and write descriptors of a pipe whose buffer is full."""
    reader, writer = os.pipe()
    os.write(writer, b"\n" * fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ))
    yield reader, writer
    for descriptor in (reader, writer):
        with suppress(OSError):
            os.close(descriptor)


def build_redirect_options(output_state, writer):
    """Return Popen options that make stdout and stderr "closed", a "broken" pipe, or the "full" pipe `writer`."""

    def redirect_output():
        target = writer
        if output_state == "broken":
            reader, target = os.pipe()
            os.close(reader)
        for descriptor in (1, 2):
            if output_state == "closed":
                os.close(descriptor)
            else:
                os.dup2(target, descriptor)

    return {"preexec_fn": redirect_output}


@pytest.mark.parametrize("output_state", ["full", "closed", "broken"])
def test_blocked_output_does_not_block_updates_or_exit(host, full_pipe, output_state):
    options = build_redirect_options(output_state, full_pipe[1])
    registry = host.start_registry(**options)
    first = host.start_sidecar(registry, **options).wait_until_ready()
    second = host.start_sidecar(registry, **options).wait_until_ready()
    wait_until(lambda: first.read_exported_capacity()[0] == second.read_exported_capacity()[0] == 4000)
    assert registry.check_health("liveness") == "SERVING"
    assert host.start_sidecar(registry, "--on-unlimited", "refuse", **options).wait() == 78
    assert first.terminate() == 0
    assert registry.terminate() == 0


def test_exit_waits_for_slow_reader(host, full_pipe):
    reader, writer = full_pipe
    registry = host.start_registry()
    sidecar = host.start_sidecar(registry, "--on-unlimited", "refuse", **build_redirect_options("full", writer))
    os.close(writer)
    registry.wait_for_record("capacity.refused")
    with open(reader, closefd=False) as pipe:
        record, error_line = pipe.read().strip().splitlines()
    assert json.loads(record)["event"] == "capacity.refused"
    assert sidecar.wait() == 78
    assert error_line.startswith("capacity-agent: refused")


@pytest.mark.parametrize("blocking", [True, False])
def test_buffer_is_bounded_and_dropped_lines_are_counted(full_pipe, blocking):
    reader, writer = full_pipe
    os.set_blocking(writer, blocking)
    line_writer = NonBlockingWriter(writer)
    line_count = 3 * MAX_BUFFERED_BYTES // 1000
    received_numbers = []
    line_writer.build_dropped_notice = lambda dropped: b"-%d\n" % dropped
    for number in range(line_count):
        line_writer.write(b"%999d\n" % number)
    with open(reader, closefd=False) as pipe:
        reader_thread = threading.Thread(target=lambda: received_numbers.extend(map(int, pipe.read().split())))
        reader_thread.start()
        line_writer.drain(60)
        os.close(writer)
        reader_thread.join()
    written_numbers = [number for number in received_numbers if number >= 0]
    assert written_numbers == sorted(written_numbers)
    assert written_numbers[-1] == line_count - 1
    assert len(written_numbers) < line_count / 2
    assert (
        line_count - len(written_numbers)
        == line_writer.dropped_line_count
        == -sum(number for number in received_numbers if number < 0)
    )


def test_log_reports_lines_dropped_on_full_disk(tmp_path):
    program = """
from resource import RLIM_INFINITY, RLIMIT_FSIZE, setrlimit
from capacity_agent.telemetry.log import Log
for size in (0, 0, RLIM_INFINITY):
    setrlimit(RLIMIT_FSIZE, (size, RLIM_INFINITY))
    Log("sidecar").write_event("INFO", "registry.synced", "synced")
"""
    with open(tmp_path / "log", "w") as log:
        subprocess.run([sys.executable, "-c", program], stdout=log, check=True)
    notice, last_record = map(json.loads, (tmp_path / "log").read_text().splitlines())
    check_record(notice)
    assert notice["event"] == "log.dropped"
    assert notice["dropped"] == 2
    assert last_record["event"] == "registry.synced"


def test_unwritable_output_exits_70():
    with open("/dev/full", "w") as full_device:
        argv = [COMMAND, "completion", "bash"]
        result = subprocess.run(
            argv, stdout=full_device, stderr=subprocess.PIPE, text=True, env=build_clean_environment()
        )
    assert result.returncode == 70
    assert result.stderr == "capacity-agent: cannot write the output: No space left on device\n"
