"""The proto definitions, their generated stubs, and server reflection."""

import json
import subprocess
import sys

from tests.support.binaries import require_binary
from tests.support.commands import run_command
from tests.support.processes import REPO


def test_generated_stubs_are_current(tmp_path):
    subprocess.run([sys.executable, REPO / "scripts/generate_stubs.py", tmp_path], check=True)
    committed = [path for path in (REPO / "agent/capacity_agent/wire/v1").iterdir() if path.is_file()]
    expected = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert {path.name: path.read_text() for path in committed} == expected, "run `make generate`"


def test_buf_lint_passes():
    assert run_command(require_binary("buf"), "lint", cwd=REPO / "proto").stdout == ""


def test_reflection_lists_services_and_health(host):
    grpcurl = [require_binary("grpcurl"), "-plaintext", host.start_registry().address]
    assert {"capacity.v1.RegistryService", "capacity.v1.AdmissionService"} <= set(
        subprocess.check_output([*grpcurl, "list"], text=True).split()
    )
    assert json.loads(subprocess.check_output([*grpcurl, "grpc.health.v1.Health/Check"])) == {"status": "SERVING"}
