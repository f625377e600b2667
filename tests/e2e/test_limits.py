"""Unmodified workers, whose share becomes their limits."""

import json
import os

import pytest

from tests.e2e.kubectl import count_restarts, get_condition, is_ready
from tests.e2e.workers import MEBIBYTE, build_shell_container, wait_for_record
from tests.support.builders import INJECT_LABELS, build_downward_volume, build_restricted_container
from tests.support.processes import run_cli

SET_LIMITS_ANNOTATIONS = {"capacity-agent/set-limits": "cpu,memory"}
HELPER_RESOURCES = {"requests": {"cpu": "10m", "memory": "16Mi"}, "limits": {"cpu": "400m", "memory": "320Mi"}}
PAGE_BYTES = 4096
PRINT_LIMITS_SCRIPT = (
    "echo cpu.max $(cat /sys/fs/cgroup/cpu.max) memory.max $(cat /sys/fs/cgroup/memory.max)"
    " files $(cat /size/cpu) $(cat /size/memory) variables $CPU $MEMORY"
)


def build_unmodified_workload(node, kind, final_command, **spec):
    """Return a workload that prints its limits from the cgroup, files and variables, and then runs `final_command`."""
    volume = build_downward_volume("size", "worker", cpu_path="cpu", memory_path="memory")
    variables = [
        {"name": item["path"].upper(), "valueFrom": {"resourceFieldRef": item["resourceFieldRef"]}}
        for item in volume["downwardAPI"]["items"]
    ]
    mounts = [{"name": volume["name"], "mountPath": "/size"}]
    script = f"{PRINT_LIMITS_SCRIPT}; {final_command}"
    container = build_shell_container("worker", script, env=variables, volumeMounts=mounts)
    return node.build_workload(kind, container, SET_LIMITS_ANNOTATIONS, volumes=[volume], **spec)


def predict_workload(kubectl, selector):
    """Return the preflight of the only workload that `selector` matches."""
    flags = ["--namespace", kubectl.namespace, "--selector", selector, "--output", "json"]
    result = run_cli("audit", *flags, env={"KUBECONFIG": os.environ["KUBECONFIG"]})
    assert result.stdout, result.stderr
    preflight = json.loads(result.stdout)["preflight"]
    print(f"audit predicts: {preflight}")
    (workload,) = preflight["workloads"]
    return workload


def assert_printed_limits(kubectl, pod_name, expected_share):
    """Check the limits that the worker has printed, and return them as millicores and bytes."""
    line = kubectl.wait_for_log(pod_name, "worker")
    print(f"{pod_name}: {line}")
    numbers = [int(word) for word in line.split() if word.isdigit()]
    cpu_quota, cpu_period, memory_max, cpu, memory, cpu_variable, memory_variable = numbers
    assert cpu_quota * 1000 // cpu_period == cpu
    assert memory_max == memory // PAGE_BYTES * PAGE_BYTES
    assert cpu_variable == cpu
    assert memory_variable == memory
    assert (cpu, memory) == pytest.approx(expected_share, rel=0.03)
    wait_for_record(kubectl, pod_name, field="value", capacity=(cpu, memory))
    assert count_restarts(kubectl.get("pod", pod_name)) == 0
    return cpu, memory


@pytest.mark.usefixtures("injection")
def test_deployment_starts_with_limits_before_and_after_rollout(node, kubectl, registry_kubectl):
    kubectl.apply(build_unmodified_workload(node, "Deployment", "exec sleep 86400", replicas=2))
    old_names = kubectl.wait_for_ready_pods(2)
    # This rollout may make no pod unavailable, so its surge pod needs a slot.
    assert kubectl.wait_for_slot_record("deployment") == 3
    expected_share = node.compute_share(2, empty_slot_count=1)
    print(f"The node has {node.get_allocatable()}.")
    for pod_name in old_names:
        assert_printed_limits(kubectl, pod_name, expected_share)
    print(registry_kubectl.run_in_registry("status"))
    columns = "POD:.metadata.name,LIMITS:.spec.containers[*].resources.limits"
    print(kubectl.run("get", "pods", f"--output=custom-columns={columns}"))

    new_names = kubectl.run_rollout("deployment", 2)
    assert not set(old_names) & set(new_names)
    for pod_name in new_names:
        assert_printed_limits(kubectl, pod_name, expected_share)


@pytest.mark.usefixtures("injection")
def test_scale_up_on_full_node_is_unschedulable_until_slot_is_free(node, kubectl):
    for name in "pool", "neighbour":
        deployment = build_unmodified_workload(node, "Deployment", "exec sleep 86400", name=name)
        # An explicit count reserves no surge slot, so the two pods fill the node.
        deployment["spec"]["template"]["metadata"]["annotations"]["capacity-agent/workers-per-node"] = "2"
        kubectl.apply(deployment)
    old_names = kubectl.wait_for_ready_pods(2)
    assert kubectl.wait_for_slot_record("pool") == 2
    expected_share = node.compute_share(2)

    kubectl.run("scale", "deployment/pool", "--replicas=2")
    (event,) = kubectl.wait_until(
        lambda: kubectl.get("events", "--field-selector=reason=CapacityUnschedulable"), "the Event"
    )
    new_name = event["involvedObject"]["name"]
    print(f"{new_name}: {event['message']}")
    assert new_name not in old_names
    assert get_condition(kubectl.get("pod", new_name), "PodScheduled")["reason"] == "Unschedulable"

    kubectl.run("scale", "deployment/neighbour", "--replicas=0")
    pod_names = kubectl.wait_for_ready_pods(2)
    assert new_name in pod_names
    for pod_name in pod_names:
        assert_printed_limits(kubectl, pod_name, expected_share)
    assert not kubectl.get("events", "--field-selector=reason=CapacityReplaced")


@pytest.mark.parametrize(
    ("helper_field", "helper_command"),
    [(None, None), ("containers", ["sleep", "86400"]), ("initContainers", ["true"])],
    ids=["plain", "beside_limited_container", "after_limited_init_container"],
)
def test_readme_steps_set_limits_of_running_worker(node, release, kubectl, helper_field, helper_command):
    release.require_injection()
    deployment = build_unmodified_workload(node, "Deployment", "exec sleep 86400", replicas=1)
    template = deployment["spec"]["template"]
    del template["metadata"]["annotations"]
    if helper_field:
        helper = build_restricted_container(
            "helper", image=node.worker_image, command=helper_command, resources=HELPER_RESOURCES
        )
        template["spec"].setdefault(helper_field, []).append(helper)
    kubectl.apply(deployment)
    (old_name,) = kubectl.wait_for_ready_pods(1)
    old_line = kubectl.wait_for_log(old_name, "worker")
    print(f"{old_name}, before: {old_line}")
    cpu, memory = node.get_allocatable()
    assert old_line == f"cpu.max max 100000 memory.max max files {cpu} {memory} variables {cpu} {memory}"
    prediction = predict_workload(kubectl, "app=deployment")
    assert prediction["findings"] == []
    assert prediction["slot_count"] == 2  # The surge pod has a slot too.

    patch = {"spec": {"template": {"metadata": {"labels": INJECT_LABELS, "annotations": SET_LIMITS_ANNOTATIONS}}}}
    kubectl.run("patch", "deployment/deployment", "--patch", json.dumps(patch))
    kubectl.wait_for_rollout("deployment")
    (new_name,) = kubectl.wait_for_ready_pods(1)
    cpu_limit, memory_limit = assert_printed_limits(kubectl, new_name, node.compute_share(1, empty_slot_count=1))
    assert prediction["shares"] == [{"node": node.name, "cpu": cpu_limit, "memory": memory_limit}]


@pytest.mark.usefixtures("injection")
def test_job_starts_with_limits(node, kubectl):
    kubectl.apply(build_unmodified_workload(node, "Job", "sleep 20", parallelism=2, completions=2, backoffLimit=0))
    kubectl.wait_until(lambda: get_condition(kubectl.get("job", "job"), "Complete"), "the Job to complete")
    pods = kubectl.get("pods")
    assert len(pods) == 2
    for pod in pods:
        assert_printed_limits(kubectl, pod["metadata"]["name"], node.compute_share(0, empty_slot_count=2))


@pytest.mark.usefixtures("injection")
def test_only_worker_above_memory_share_is_oom_killed(node, kubectl):
    # A large slot count makes the share small enough to fill quickly.
    annotations = {"capacity-agent/set-limits": "memory", "capacity-agent/workers-per-node": "24"}

    def start_worker(name, excess_bytes):
        allocation = f"dd if=/dev/zero of=/dev/null count=1 bs=$((share + {excess_bytes}))"
        script = f"share=$(cat /sys/fs/cgroup/memory.max); echo $share; {allocation} && echo fits && exec sleep 86400"
        kubectl.apply(node.build_pod(name, build_shell_container("worker", script), annotations))

    def get_termination():
        (status,) = kubectl.get("pod", "over-limit")["status"].get("containerStatuses", [{}])
        return status.get("state", {}).get("terminated") or status.get("lastState", {}).get("terminated")

    start_worker("under-limit", -32 * MEBIBYTE)
    kubectl.wait_until(lambda: "fits" in kubectl.read_log("under-limit", "worker"), "under-limit to allocate memory")
    start_worker("over-limit", 32 * MEBIBYTE)
    termination = kubectl.wait_until(get_termination, "over-limit to terminate")
    surviving_pod = kubectl.get("pod", "under-limit")
    for name in "over-limit", "under-limit":
        print(f"{name}: memory.max {kubectl.read_log(name, 'worker').splitlines()[:1]}")
    print(kubectl.run("get", "pods"))
    print(f"over-limit terminated with {termination['reason']}, exit code {termination['exitCode']}")
    # containerd reports Error if it processes the container's exit before the cgroup's OOM event.
    assert termination["reason"] in ("OOMKilled", "Error")
    assert termination["exitCode"] == 137
    assert "fits" not in kubectl.read_log("over-limit", "worker")
    assert count_restarts(surviving_pod) == 0
    assert is_ready(surviving_pod)
