"""`make run`, `--local`, and installs outside the checkout. One file, since they share the default address."""

import json
import os
import re
import sys
import sysconfig

import psutil
import pytest

from tests.support.builders import build_pod
from tests.support.commands import run_command
from tests.support.processes import REPO, build_clean_environment


def run_in_clean_environment(*argv, **options):
    """Run `argv` without capacity-agent's variables, and return its standard output."""
    return run_command(*argv, env=build_clean_environment(), **options).stdout


def test_make_run_prints_totals_and_cleans_up(tmp_path):
    lines = run_in_clean_environment("env", f"TMPDIR={tmp_path}", "make", "--silent", "run", cwd=REPO).splitlines()
    rows = {line[:12].strip(): [int(cpu) for cpu in re.findall(r" (\d+)m ", line)] for line in lines}
    reported, registered = zip(*(rows[f"worker-{number}"] for number in range(1, 5)), strict=True)
    machine_millicores = psutil.cpu_count() * 1000
    assert rows["together"] == [sum(reported), sum(registered)]
    assert rows["the machine"] == [machine_millicores] * 2
    assert 0 < sum(registered) <= machine_millicores == sum(reported) / 4
    assert max(map(len, lines)) <= 80
    assert not list(tmp_path.iterdir())
    port = int(re.search(r"127.0.0.1:(\d+)", lines[0])[1])
    assert not [
        connection
        for connection in psutil.net_connections()
        if connection.pid and port in (*connection.laddr, *connection.raddr)
    ]


def test_local_registry_is_shared_and_taken_over(host):
    first = host.start_sidecar(None, "--local").wait_until_ready()
    second = host.start_sidecar(None, "--local")
    third = host.start_sidecar(None, "--local")
    for sidecar in (first, second, third):
        sidecar.wait_for_capacity(2666)
    assert first.terminate() == 0
    for sidecar in (second, third):
        sidecar.wait_for_capacity(4000)
        assert max(record["cpu"]["value"] for record in sidecar.get_records() if "cpu" in record) == 4000


def test_local_is_refused_in_pod(host):
    assert host.start_sidecar(None, "--local", pod=build_pod("w")).wait() == 2


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_outside_checkout(tmp_path, source):
    if source == "wheel":
        run_in_clean_environment(
            sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=REPO
        )
    run_in_clean_environment(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    (packages,) = (tmp_path / "venv/lib").glob("*/site-packages")
    # This adds the dependencies. Python does not read nested .pth files, so the checkout is not importable.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    requirement = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+file://{REPO}"
    python = tmp_path / "venv/bin/python"
    run_in_clean_environment(
        python,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--ignore-installed",
        requirement,
    )
    assert run_in_clean_environment(
        python, "-c", "import capacity_agent; print(capacity_agent.__file__)", cwd=os.sep
    ).startswith(str(packages))
    command = python.with_name("capacity-agent")
    record = json.loads(
        run_in_clean_environment(command, "run", "--local", "--once", "--workers-per-node", "2", cwd=os.sep)
    )
    assert record["event"] == "capacity.registered"
    assert "this share is not stored" in record["message"]
