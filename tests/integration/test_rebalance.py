"""`rebalance` with a real scheduler, controllers and disruption budgets. Each scenario has two or three nodes."""

import json
import os
import pty
import signal
import subprocess

import pytest

from tests.integration.assertions import assert_even_shares
from tests.integration.rebalancing import (
    build_rebalance_arguments,
    read_slot_annotations,
    run_rebalance,
    run_rebalance_cli,
    start_rebalance,
    watch_availability,
)
from tests.integration.workloads import SET_LIMITS_OPTIONS, build_worker_deployment, build_worker_job
from tests.support.processes import COMMAND, build_clean_environment

pytestmark = pytest.mark.timeout(900)
with_each_delivery = pytest.mark.parametrize("pod_options", [{}, SET_LIMITS_OPTIONS], ids=["files", "limits"])


def start_pool(scenario, replicas, *, node_count=2, **pod_options):
    scenario.set_kubelet_behavior(simulate_sidecars=True)
    scenario.add_nodes(node_count)
    scenario.create_workload(build_worker_deployment(replicas, **pod_options))
    pods = scenario.wait_for_replicas(replicas)
    scenario.wait_until(lambda: read_slot_annotations(scenario), "the records")
    return pods


def list_pod_objects(scenario):
    return scenario.cluster.call("GET", f"/api/v1/namespaces/{scenario.namespace}/pods")["items"]


def wait_for_pod_objects(scenario, count):
    scenario.wait_until(lambda: len(list_pod_objects(scenario)) == count, f"{count} pods")


def scale_pool(scenario, replicas):
    scenario.patch_workload({"replicas": replicas})
    wait_for_pod_objects(scenario, replicas)


def create_budget(scenario, min_available):
    spec = {"minAvailable": min_available, "selector": {"matchLabels": {"app": "pool"}}}
    path = f"/apis/policy/v1/namespaces/{scenario.namespace}/poddisruptionbudgets"
    scenario.cluster.create(path, {"metadata": {"name": "pool-budget"}, "spec": spec})
    scenario.wait_until(
        lambda: scenario.cluster.call("GET", f"{path}/pool-budget")["status"]["expectedPods"], "the budget's status"
    )


def assert_rebalanced(scenario, watch, replicas, slot_count, *, max_unavailable=1):
    """`replicas` has each workload's number. The fixture checks that no node was ever overcommitted."""
    for name, count in replicas.items():
        assert_even_shares(scenario.wait_for_replicas(count, name), slot_count)
        assert watch.lowest_counts[name] >= watch.initial_counts[name] - max_unavailable
    assert sorted(watch.stopped_names) == sorted(watch.initial_names), "expected each old pod to stop, and no other"
    assert set(read_slot_annotations(scenario).values()) == {str(slot_count)}


@with_each_delivery
@pytest.mark.parametrize(("replicas", "max_unavailable"), [(10, 1), (16, 3)])
def test_scale_up_under_budget(scenario, pod_options, replicas, max_unavailable):
    start_pool(scenario, 8, **pod_options)
    create_budget(scenario, 8 - max_unavailable)
    scale_pool(scenario, replicas)
    with watch_availability(scenario) as watch:
        report = run_rebalance(scenario, "deployment/pool", f"--max-unavailable={max_unavailable}")
        repeated_report = run_rebalance(scenario)
    assert_rebalanced(scenario, watch, {"pool": replicas}, replicas // 2, max_unavailable=max_unavailable)
    assert len(watch.evicted_names) == 8
    assert report["evicted"] == 8
    assert sorted(report["workloads"][0]["evict"]) == sorted(watch.evicted_names)
    assert repeated_report["result"] == "unchanged"


@with_each_delivery
def test_second_deployment_on_full_nodes(scenario, pod_options):
    start_pool(scenario, 4, **pod_options)
    scenario.create_workload(build_worker_deployment(2, name="second", **pod_options))
    wait_for_pod_objects(scenario, 6)
    with watch_availability(scenario) as watch:
        run_rebalance(scenario, "deployment/second")
    assert_rebalanced(scenario, watch, {"pool": 4, "second": 2}, 3)


@with_each_delivery
def test_lost_node(scenario, pod_options):
    pods = start_pool(scenario, 6, node_count=3, **pod_options)
    lost_node = scenario.nodes[0]
    scenario.cluster.call("DELETE", f"/api/v1/nodes/{lost_node.name}")
    for pod in pods:
        if pod.node is lost_node:
            scenario.cluster.delete(pod.manifest)  # as the pod garbage collector does
    wait_for_pod_objects(scenario, 6)
    with watch_availability(scenario) as watch:
        run_rebalance(scenario)
    assert_rebalanced(scenario, watch, {"pool": 6}, 3)
    assert watch.initial_counts["pool"] == 4


@with_each_delivery
def test_rollout_without_surge_slot(scenario, pod_options):
    start_pool(scenario, 4, **pod_options)
    scenario.patch_workload({"strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}})
    is_new = scenario.start_rollout()
    wait_for_pod_objects(scenario, 5)
    with watch_availability(scenario) as watch:
        run_rebalance(scenario)
    assert_even_shares(scenario.wait_for_replicas(4, predicate=is_new), 3)
    assert watch.lowest_counts["pool"] >= 3
    assert set(watch.evicted_names) <= watch.initial_names


@with_each_delivery
def test_shares_grow_after_scale_down(scenario, pod_options):
    pods = start_pool(scenario, 8, **pod_options)
    # The ReplicaSet keeps three pods on the first node, which is above the new count.
    first_node_pods = [pod for pod in pods if pod.node is scenario.nodes[0]]
    for pod in first_node_pods[:3]:
        scenario.run_kubectl("annotate", "pod", pod.name, "controller.kubernetes.io/pod-deletion-cost=1")
    second_node_pod = next(pod for pod in pods if pod not in first_node_pods)
    scenario.run_kubectl("annotate", "pod", second_node_pod.name, "controller.kubernetes.io/pod-deletion-cost=1")
    scale_pool(scenario, 4)
    with watch_availability(scenario) as watch:
        run_rebalance(scenario)
    assert_rebalanced(scenario, watch, {"pool": 4}, 2)


@with_each_delivery
def test_killed_run_resumes(scenario, pod_options):
    start_pool(scenario, 4, **pod_options)
    scale_pool(scenario, 6)
    with watch_availability(scenario) as watch:
        for last_line in ("recorded ", "recreating ", "evicted pod/", "evicted pod/"):
            process = start_rebalance(scenario)
            scenario.wait_until(
                lambda process=process, text=last_line: (
                    text in process.get_output() or process.popen.poll() is not None
                ),
                f"the line {last_line!r}",
            )
            process.kill()
        run_rebalance(scenario)
    assert_rebalanced(scenario, watch, {"pool": 6}, 3)


def test_blocking_budget_is_named(scenario):
    start_pool(scenario, 2)
    create_budget(scenario, 2)
    scale_pool(scenario, 4)
    with watch_availability(scenario) as watch:
        process = start_rebalance(scenario)
        # The plan has the first mention, and the wait the second.
        scenario.wait_until(lambda: process.get_output().count("pool-budget") == 2, "the budget's name")
        process.kill()
        assert "--disable-eviction" in process.get_output()
        assert run_rebalance_cli(scenario, "--yes", "--timeout=1s").returncode == 69
        assert len(scenario.list_running_pods()) == 2
        run_rebalance(scenario, "--disable-eviction")
    assert_rebalanced(scenario, watch, {"pool": 4}, 2)
    assert watch.evicted_names == []


def test_only_one_run_evicts_pods(scenario):
    """The budget keeps the first run waiting. While that run is suspended, its lease expires."""
    start_pool(scenario, 2)
    create_budget(scenario, 2)
    scale_pool(scenario, 4)
    first_run = start_rebalance(scenario)
    try:
        scenario.wait_until(lambda: "recorded " in first_run.get_output(), "the first run's records")
        second_run = run_rebalance_cli(scenario, "--yes", "--disable-eviction")
        assert second_run.returncode == 78
        assert "another rebalance is running" in second_run.stderr

        first_run.popen.send_signal(signal.SIGSTOP)
        assert run_rebalance_cli(scenario, "--yes", "--disable-eviction").returncode == 0
        first_run.popen.send_signal(signal.SIGCONT)
        assert first_run.wait(60) == 78
        assert "stopped, because another rebalance" in first_run.get_output()
    finally:
        first_run.kill()
    assert set(read_slot_annotations(scenario).values()) == {"2"}


def test_job_pod_is_awaited(scenario):
    start_pool(scenario, 3)
    scenario.create_workload(build_worker_job(parallelism=1, completions=1, name="batch"))
    (job_pod,) = scenario.wait_for_replicas(1, "batch")
    with watch_availability(scenario) as watch:
        process = start_rebalance(scenario, "--workers-per-node=3")
        scenario.wait_until(lambda: f"({job_pod.name}) to end" in process.get_output(), "the wait for the Job")
        scenario.complete_worker(job_pod)
        assert process.wait(300) == 0, process.get_output()
    assert_even_shares(scenario.wait_for_replicas(3), 3)
    assert job_pod.name not in watch.evicted_names


def run_on_terminal(scenario, answer):
    controller, terminal = pty.openpty()
    argv = [COMMAND, *build_rebalance_arguments(scenario)]
    process = subprocess.Popen(argv, stdin=terminal, stdout=terminal, stderr=terminal, env=build_clean_environment())
    os.close(terminal)
    os.write(controller, answer)
    output = b""
    with pytest.raises(OSError, match="Input/output error"):  # noqa: PT012 - how Linux reports the terminal's closing
        while True:
            output += os.read(controller, 4096)
    os.close(controller)
    return process.wait(), output.decode()


def test_nothing_changes_before_confirmation(scenario):
    start_pool(scenario, 2, annotations={"capacity-agent/min-cpu": "1"})
    scale_pool(scenario, 4)
    annotations = read_slot_annotations(scenario)
    rules = "--verb=get,list,watch", "--resource=pods,nodes,namespaces,deployments"
    scenario.run_kubectl("create", "clusterrole", scenario.namespace, *rules)
    subject = f"--serviceaccount={scenario.namespace}:default"
    scenario.run_kubectl(
        "create", "clusterrolebinding", scenario.namespace, f"--clusterrole={scenario.namespace}", subject
    )
    token = scenario.cluster.create_token(scenario.namespace, audience=None)
    kubeconfig = scenario.cluster.write_kubeconfig(scenario.installation.directory / "reader", token=token)

    dry_run = run_rebalance_cli(scenario, "--dry-run", "--output=json", kubeconfig=kubeconfig)
    assert json.loads(dry_run.stdout)["workloads"][0]["slots"] == 2, dry_run.stderr
    denied = run_rebalance_cli(scenario, "--yes", kubeconfig=kubeconfig)
    assert denied.returncode == 77
    for permission in ("patch namespaces", "delete pods", "create pods/eviction"):
        assert permission in denied.stderr
    refused = run_rebalance_cli(scenario, "--yes", "--workers-per-node=8")
    assert refused.returncode == 78
    assert "below its minimum of 1000m" in refused.stderr
    exit_code, output = run_on_terminal(scenario, b"n\n")
    assert exit_code == 1, output
    assert read_slot_annotations(scenario) == annotations

    exit_code, output = run_on_terminal(scenario, b"y\n")
    assert exit_code == 0, output
    assert "evicts 2 pods, 1 at a time" in " ".join(output.split())
    assert "\x1b[K2 evicted, 0 pods left, 4 of 4 ready" in output
