"""`audit` gives the registry's answer for a pod that lacks a slot, or says why it cannot."""

import json

from capacity_agent.core.messages.slot_messages import format_unschedulable
from capacity_agent.core.model.pods import Workload
from tests.cli.output_parsers import normalize_whitespace
from tests.cli.pod_builders import SET_LIMITS, build_pool_pod, build_pool_pods
from tests.support.builders import NODE_CPU, build_node, write_dump
from tests.support.processes import run_cli

RUNNING_PODS = build_pool_pods(3, sidecar=SET_LIMITS, limits={"cpu": f"{NODE_CPU // 3}m", "memory": "9Gi"})
CAP = {"topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "DoNotSchedule", "maxSkew": 3, "minDomains": 10**6}


def run_audit(tmp_path, *items, output):
    path = write_dump(tmp_path / "dump.json", build_node(), *RUNNING_PODS, *items)
    return run_cli("audit", "--cluster", path, "-o", output)


def test_unschedulable_pod_has_message_of_event(tmp_path):
    pod = build_pool_pod("pending", None, SET_LIMITS, started=False, topologySpreadConstraints=[CAP])
    message = "0/1 nodes are available: 1 node(s) didn't match pod topology spread constraints."
    pod["status"] = {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable", "message": message}]}
    expected_cause = format_unschedulable("default", Workload("Deployment", "default", "pool"), 3)
    report = json.loads(run_audit(tmp_path, pod, output="json").stdout)
    assert report["unschedulable"] == [{"pods": ["default/pending"], "cause": expected_cause}]
    assert expected_cause in normalize_whitespace(run_audit(tmp_path, pod, output="wide").stdout)


def test_waiting_pod_needs_recorded_count(tmp_path):
    pod = build_pool_pod("waiting", sidecar=SET_LIMITS, started=False)
    assert "the slot count of namespace default was not read" in run_audit(tmp_path, pod, output="json").stderr

    metadata = {"name": "default", "annotations": {"slots.capacity-agent/pool": "3"}}
    result = run_audit(tmp_path, pod, {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}, output="json")
    assert f"no free slot of {NODE_CPU // 3}m CPU" in result.stdout
    assert result.stderr == ""
