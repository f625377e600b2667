"""A scale-up on a full node, followed by `rebalance`."""

import json
import os

import pytest

from tests.e2e.workers import build_shell_container
from tests.support.availability import AvailabilityWatch
from tests.support.builders import parse_resources
from tests.support.processes import COMMAND, Process

TIMEOUT_SECONDS = 900


@pytest.mark.usefixtures("injection")
def test_rebalance_starts_all_replicas_after_scale_up(node, kubectl, tmp_path):
    container = build_shell_container("worker", "exec sleep 86400")
    strategy = {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}
    annotations = {"capacity-agent/set-limits": "cpu,memory"}
    kubectl.apply(node.build_workload("Deployment", container, annotations, replicas=3, strategy=strategy))
    old_names = kubectl.wait_for_ready_pods(3)
    kubectl.run("scale", "deployment/deployment", "--replicas=4")
    kubectl.wait_until(lambda: len(kubectl.get("pods")) == 4, "the fourth pod")

    kubeconfig = os.environ["KUBECONFIG"]
    with AvailabilityWatch(
        ["env", f"KUBECONFIG={kubeconfig}", "kubectl"], kubectl.namespace, tmp_path / "pods"
    ) as watch:
        flags = ["--namespace", kubectl.namespace, "--yes", "--output=json", f"--timeout={TIMEOUT_SECONDS}"]
        process = Process([COMMAND, "rebalance", *flags], tmp_path / "rebalance", {"KUBECONFIG": kubeconfig})
        exit_code = process.wait(TIMEOUT_SECONDS + 120)
        print(process.get_output())
        assert exit_code == 0
    lowest_count = watch.lowest_counts["deployment"]
    print(f"Lowest availability: {lowest_count} of 3 ready pods. Evictions: {len(watch.evicted_names)}.")

    assert lowest_count == 2
    assert sorted(watch.evicted_names) == sorted(old_names)
    assert json.loads(process.stdout_path.read_text())["evicted"] == 3
    expected_share = node.compute_share(4)
    for pod_name in kubectl.wait_for_ready_pods(4):
        (worker,) = kubectl.get("pod", pod_name)["spec"]["containers"]
        assert parse_resources(worker["resources"]["limits"]) == pytest.approx(expected_share, rel=0.03)
