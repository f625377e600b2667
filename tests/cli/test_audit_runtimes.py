"""`audit` and `explain` for sandboxed pods and for the nodes of a virtual cluster."""

import json

import pytest

from tests.cli.output_parsers import normalize_whitespace
from tests.cli.pod_builders import EXPORT, SET_LIMITS, build_pool_pod
from tests.support.builders import build_node, write_dump
from tests.support.processes import run_cli

LIMITS = {"cpu": "1", "memory": "1Gi"}


@pytest.mark.parametrize(
    ("runtime_class", "sidecar", "expected_delivery", "expected_exit_code"),
    [
        ("gvisor", SET_LIMITS, "unenforced_limits", 1),
        ("runsc-kvm", SET_LIMITS | EXPORT, "unenforced_limits", 0),
        ("gvisor", None, "limits", 0),
        ("kata", SET_LIMITS, "limits", 0),
    ],
)
def test_enforcement_follows_runtime_class(tmp_path, runtime_class, sidecar, expected_delivery, expected_exit_code):
    pod = build_pool_pod("w", sidecar=sidecar, limits=LIMITS, runtimeClassName=runtime_class)
    dump = write_dump(tmp_path / "dump.json", build_node(), pod)
    result = run_cli("audit", "--cluster", dump)
    record = json.loads(run_cli("explain", "w", "--cluster", dump, "-o", "json").stdout)
    is_unenforced = expected_delivery == "unenforced_limits"
    assert result.returncode == expected_exit_code
    assert ("limits are not enforced" in normalize_whitespace(result.stdout)) == is_unenforced
    assert record["delivery"] == expected_delivery
    assert ("limits are not enforced" in record["message"]) == is_unenforced


def test_placeholder_node_size_reported(tmp_path):
    node = build_node(cpu="16", memory="32Gi")
    node["metadata"]["labels"] = {"vcluster.loft.sh/fake-node": "true"}
    dump = write_dump(tmp_path / "dump.json", node, build_pool_pod("w"))
    for command in (["audit"], ["explain", "w"]):
        assert "is a placeholder" in normalize_whitespace(run_cli(*command, "--cluster", dump).stdout)
