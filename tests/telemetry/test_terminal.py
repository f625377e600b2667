"""The text log format, on a pseudo-terminal."""

import os
import pty
import re
import subprocess
from contextlib import suppress

import grpc
import pytest

from capacity_agent.core.model.decision import Decision, Outcome, Policy, Reason
from capacity_agent.core.model.identity import RegistrationRequest, SidecarInstance
from capacity_agent.wire.registration_requests import encode_registration_request
from capacity_agent.wire.v1.registry_pb2_grpc import RegistryServiceStub
from tests.support.environment import DIRECT_CHANNEL_OPTIONS
from tests.support.processes import COMMAND, build_clean_environment, reserve_port, run_cli
from tests.support.simulated_sidecar import build_host_identity

RED_ERROR = "\x1b[31mERROR\x1b[0m"
# An empty directory after --root is invalid input, so the sidecar refuses to start.
REFUSED_RUN_ARGS = ("run", "--registry", f"127.0.0.1:{reserve_port()}", "--worker-name", "w", "--root")


def run_on_terminal(*args, while_running=None, **env):
    """Run a command on a pseudo-terminal and return its output.

    With `while_running`, call it and then terminate the command.
    """
    primary_fd, secondary_fd = pty.openpty()
    environment = build_clean_environment(**{"TERM": "xterm", "NO_COLOR": ""} | env)
    with subprocess.Popen([COMMAND, *args], stdout=secondary_fd, stderr=subprocess.DEVNULL, env=environment) as process:
        os.close(secondary_fd)
        if while_running:
            try:
                while_running()
            finally:
                process.terminate()
        output = b""
        with suppress(OSError):  # Linux reports the end of a terminal's output as EIO.
            while chunk := os.read(primary_fd, 4096):
                output += chunk
    os.close(primary_fd)
    return output.decode().replace("\r\n", "\n")


@pytest.mark.parametrize(("env", "severity"), [({}, RED_ERROR), ({"NO_COLOR": 1}, "ERROR")])
def test_terminal_gets_text_format(tmp_path, env, severity):
    output = run_on_terminal(*REFUSED_RUN_ARGS, tmp_path, **env)
    assert re.fullmatch(rf"\d\d:\d\d:\d\d {re.escape(severity)} capacity.refused refused: [ -~]+\n", output)


def test_pipe_gets_no_color(tmp_path):
    assert run_cli(*REFUSED_RUN_ARGS, tmp_path, "--log-format", "text", env={"TERM": "xterm"}).stdout[8:15] == " ERROR "


def test_control_characters_are_escaped(tmp_path):
    address = f"127.0.0.1:{reserve_port()}"
    decision = Decision(
        outcome=Outcome.REFUSE,
        resources=None,
        reason=Reason.NODE_WIDE,
        cause="\x1b[2J\r\n00:00:00 INFO forged\x9b\u202e",
    )
    request = RegistrationRequest(
        identity=build_host_identity("machine", "w"),
        instance=SidecarInstance("run"),
        sequence=1,
        policy=Policy(),
        decision=decision,
        view_version=None,
        observing=False,
        once=False,
        version="1",
    )

    def register_worker():
        with grpc.insecure_channel(
            address, [*DIRECT_CHANNEL_OPTIONS, ("grpc.initial_reconnect_backoff_ms", 100)]
        ) as channel:
            RegistryServiceStub(channel).Register(encode_registration_request(request), 60, wait_for_ready=True)

    output = run_on_terminal("registry", "--listen", address, while_running=register_worker, XDG_STATE_HOME=tmp_path)
    [line] = [line for line in output.split("\n") if "forged" in line]
    assert line[9:] == RED_ERROR + r" capacity.refused w: refused: \x1b[2J\r\n00:00:00 INFO forged\x9b\u202e"
