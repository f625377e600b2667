"""A flag of `explain` or `audit` overrides the matching setting of a pod's sidecar, and no other setting."""

import json

import pytest

from capacity_agent.cli.flags.definitions import parse_arguments
from capacity_agent.cli.flags.worker_flags import build_policy_overrides
from capacity_agent.core.model.decision import Policy
from capacity_agent.core.model.pods import SidecarConfig
from capacity_agent.core.resources.amounts import ResourcePair
from tests.support.builders import build_node, build_pod, write_dump
from tests.support.processes import run_cli

FIXED_EXPORT = Policy(exports=True, fixed=True)
REREAD_EXPORT = Policy(exports=True)


@pytest.mark.parametrize(
    ("sidecar", "flags", "expected"),
    [
        (SidecarConfig(Policy(minimum=ResourcePair(500, 7))), "", Policy(minimum=ResourcePair(500, 7))),
        (SidecarConfig(Policy(minimum=ResourcePair(500, 7))), "--min-cpu 10m", Policy(minimum=ResourcePair(10, 7))),
        (
            SidecarConfig(Policy(minimum=ResourcePair(500, 7))),
            "--min-memory 16Mi",
            Policy(minimum=ResourcePair(500, 16 << 20)),
        ),
        (SidecarConfig(Policy(set_limits=ResourcePair(True, True))), "--set-limits none", Policy()),
        (SidecarConfig(Policy(workers_per_node=4)), "--workers-per-node 1", Policy(workers_per_node=1)),
        (SidecarConfig(), "--export /run/capacity", FIXED_EXPORT),
        (SidecarConfig(FIXED_EXPORT), "--worker-rereads", REREAD_EXPORT),
        (SidecarConfig(FIXED_EXPORT, once=True), "--worker-rereads", REREAD_EXPORT),
        (SidecarConfig(REREAD_EXPORT), "--once", FIXED_EXPORT),
        (SidecarConfig(REREAD_EXPORT), "--export /run/capacity", REREAD_EXPORT),
    ],
)
def test_flag_overrides_only_matching_setting(sidecar, flags, expected):
    options = parse_arguments(["audit", *flags.split()])
    assert build_policy_overrides(options.rule).apply_to(sidecar) == expected


@pytest.mark.parametrize(
    ("flags", "variables", "expected_code"),
    [
        ([], {}, 78),
        (["--on-unlimited", "divide"], {}, 0),
        ([], {"CAPACITY_AGENT_ON_UNLIMITED": "divide"}, 0),
    ],
)
def test_explain_applies_flag_equal_to_default(tmp_path, flags, variables, expected_code):
    worker = build_pod("w")
    sidecar = {"name": "capacity-agent", "restartPolicy": "Always", "args": ["run", "--on-unlimited=refuse"]}
    worker["spec"]["initContainers"] = [sidecar]
    cluster = write_dump(tmp_path / "dump.json", build_node(), worker)
    result = run_cli("explain", "default/w", "--cluster", cluster, "-o", "json", *flags, env=variables)
    assert result.returncode == expected_code
    assert json.loads(result.stdout)["cpu"]["value"] == (None if expected_code else 7510)
