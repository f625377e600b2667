"""Daemons and system pods get advice from their usage, and no share of their node."""

import json

import pytest

from tests.cli.output_parsers import normalize_whitespace
from tests.support.builders import NODE_MEMORY, build_container, build_node, build_pod, write_dump
from tests.support.processes import run_cli


def build_reading_pod(name, namespace, owner_kind):
    """Return a pod that takes GOMEMLIMIT from a missing limit, as Cilium's agent does."""
    reference = {"resourceFieldRef": {"resource": "limits.memory", "divisor": "1"}}
    container = build_container("agent", env=[{"name": "GOMEMLIMIT", "valueFrom": reference}])
    pod = build_pod(name, namespace=namespace, worker=False, labels={"k8s-app": name}, containers=[container])
    owner = {"apiVersion": "apps/v1", "kind": owner_kind, "name": name, "uid": "1", "controller": True}
    pod["metadata"]["ownerReferences"] = [owner]
    return pod


def run_audit(tmp_path, *pods, flags=()):
    return run_cli("audit", "--cluster", write_dump(tmp_path / "dump.json", build_node(), *pods), *flags)


@pytest.mark.parametrize(
    ("namespace", "owner_kind", "expected_location", "is_sidecar_offered"),
    [
        ("kube-system", "DaemonSet", "in DaemonSet kube-system/cilium", False),
        ("kube-system", "StatefulSet", "in StatefulSet kube-system/cilium", False),
        ("network", "Node", "in the static pod's manifest", False),
        ("network", "DaemonSet", "in DaemonSet network/cilium", True),
    ],
)
def test_system_pod_sized_from_usage(tmp_path, namespace, owner_kind, expected_location, is_sidecar_offered):
    result = run_audit(tmp_path, build_reading_pod("cilium", namespace, owner_kind))
    output = normalize_whitespace(result.stdout)
    assert result.returncode == 1
    assert "$GOMEMLIMIT" in output
    assert f"Set resources.limits.memory well above its peak usage, {expected_location}" in output
    assert f"kubectl top pod -n {namespace} -l k8s-app=cilium --containers" in output
    assert "requests:" not in output
    assert "SHOULD HAVE" not in output
    assert ("capacity-agent/set-limits" in output) == is_sidecar_offered


def test_daemon_takes_no_share_from_detected_worker(tmp_path):
    pods = [build_reading_pod("cilium", "kube-system", "DaemonSet"), build_reading_pod("app", "team", "StatefulSet")]
    report = json.loads(run_audit(tmp_path, *pods, flags=("-o", "json")).stdout)
    assert [(worker["pod"], worker["memory"]["value"]) for worker in report["workers"]] == [("app", NODE_MEMORY)]
    output = normalize_whitespace(run_audit(tmp_path, *pods).stdout)
    assert "peak usage, in DaemonSet kube-system/cilium" in output
    assert "add -l k8s-app=cilium" not in output
