"""The startup probe's command, as the sidecar's spec has it."""

import subprocess

import pytest
import yaml

from tests.support.builders import write_files
from tests.support.processes import REPO

PROBE = yaml.safe_load((REPO / "deploy/source/sidecar.yaml").read_text())["continuous"]["container"]["startupProbe"]


def run_probe(directory, status, sleep_body):
    """Run the probe on a file with `status`, or no file if that is None. `sleep_body` replaces the command `sleep`."""
    if status is not None:
        write_files(directory, {"status": f"{status}\n"})
    shell, flag, script, _ = PROBE["exec"]["command"]
    argv = [shell, flag, f"sleep() {{ {sleep_body}; }}; {script}", directory / "status"]
    return subprocess.run(argv, capture_output=True, text=True, timeout=60, check=False)


@pytest.mark.parametrize("status", [None, "starting: the kubelet has not applied them yet"])
def test_probe_waits_while_starting(tmp_path, status):
    result = run_probe(tmp_path, status, 'echo ready >"$0"')
    assert result.returncode == 0
    assert result.stdout == "ready"


@pytest.mark.parametrize("status", ["waiting: no free slot. Fix: add a node", "refused: $(exit 3) %s \\n *"])
def test_probe_fails_at_once_with_cause(tmp_path, status):
    result = run_probe(tmp_path, status, "exit 9")
    assert result.returncode == 1
    assert result.stdout == status


def test_probe_stops_waiting_before_its_timeout(tmp_path):
    result = run_probe(tmp_path, None, 'echo "$1" >&2')
    assert result.returncode == 1
    assert result.stdout == "starting"
    assert sum(map(float, result.stderr.split())) < PROBE["timeoutSeconds"]
