"""Bounds on the function calls and imports of `audit`, which do not depend on the machine's speed."""

import sys
from unittest import mock

import pytest

from capacity_agent.audit.evaluator import SnapshotEvaluator
from capacity_agent.core.model.decision import Outcome, Policy
from capacity_agent.kube.dump.loader import read_dumps
from capacity_agent.kube.objects import limit_references
from tests.cli.pod_builders import EXPORT, build_pool_pod
from tests.core.decision_helpers import SELECTORS
from tests.support.builders import build_downward_volume, build_node, write_dump
from tests.support.processes import REPO, run_cli


def count_evaluation_calls(tmp_path, deployment_count, *, pods_per_node, started=True):
    """Return the number of Python function calls that evaluate one-replica Deployments with fixed shares."""
    nodes = [build_node(f"node-{index}", "192", "768Gi") for index in range(deployment_count // pods_per_node)]
    pods = [
        build_pool_pod(
            f"worker-{index}", f"node-{index // pods_per_node}", EXPORT, started=started, pool=f"pool-{index}"
        )
        for index in range(deployment_count)
    ]
    snapshot = read_dumps([str(write_dump(tmp_path / "dump.json", *nodes, *pods))], SELECTORS)
    call_count = 0

    def count_call(frame, event, argument):
        nonlocal call_count
        call_count += event == "call"

    sys.setprofile(count_call)
    try:
        evaluations = list(SnapshotEvaluator(snapshot, Policy(), "").evaluate_workers())
    finally:
        sys.setprofile(None)
    assert [evaluation.decision.outcome for evaluation in evaluations] == [Outcome.REGISTER] * deployment_count
    return call_count


@pytest.mark.parametrize("started", [True, False])
def test_calls_grow_linearly_with_workloads_on_one_node(tmp_path, started):
    small_count = count_evaluation_calls(tmp_path, 20, pods_per_node=20, started=started)
    large_count = count_evaluation_calls(tmp_path, 100, pods_per_node=100, started=started)
    assert large_count < 5.5 * small_count


def test_calls_grow_linearly_with_workloads_in_one_namespace(tmp_path):
    small_count = count_evaluation_calls(tmp_path, 20, pods_per_node=4)
    large_count = count_evaluation_calls(tmp_path, 200, pods_per_node=4)
    assert large_count < 11 * small_count


def test_pods_of_one_template_decode_mounts_once(tmp_path):
    volume = build_downward_volume("limits", "worker", cpu_path="cpu", memory_path="memory")
    pods = [build_pool_pod(f"worker-{index}", volumes=[volume]) for index in range(10)]
    for pod in pods:
        pod["spec"]["containers"][0]["volumeMounts"] = [{"name": "limits", "mountPath": str(tmp_path)}]
    with mock.patch.object(limit_references, "decode_list", wraps=limit_references.decode_list) as decode_list:
        read_dumps([str(write_dump(tmp_path / "dump.json", build_node(), *pods))], SELECTORS)
    assert decode_list.call_count == 1


def test_audit_of_json_dump_avoids_slow_imports():
    result = run_cli("audit", "--cluster", REPO / "examples/cluster.json", env={"PYTHONPROFILEIMPORTTIME": 1})
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "capacity_agent.audit.evaluator" in modules
    assert modules.isdisjoint({"asyncio", "grpc", "gzip", "kubernetes", "logging", "tarfile", "yaml", "zipfile"})
