"""The examples' workers: shares, declared limits, resizes and refusals."""

import json

from tests.e2e.kubectl import get_condition
from tests.e2e.workers import MEBIBYTE, get_record_field, wait_for_capacity, wait_for_record

LIMITS = {"cpu": "500m", "memory": "128Mi"}
REFUSE_ANNOTATIONS = {"capacity-agent/on-unlimited": "refuse"}


def wait_for_job(kubectl):
    """Wait until the Job `batch` has finished, and return its final condition and its only pod."""

    def get_final_condition():
        job = kubectl.get("job", "batch")
        return get_condition(job, "Complete") or get_condition(job, "Failed")

    condition = kubectl.wait_until(get_final_condition, "the Job to finish")
    (pod,) = kubectl.get("pods")
    return condition, pod


def test_shares_follow_scale_up(node, kubectl, registry_kubectl):
    kubectl.apply(node.render_example("deployment", replicas=1))
    (first_name,) = kubectl.wait_for_ready_pods(1)
    wait_for_capacity(kubectl, first_name, node.compute_share(1))

    kubectl.run("scale", "deployment/worker", "--replicas=3")
    pod_names = kubectl.wait_for_ready_pods(3)
    for pod_name in pod_names:
        wait_for_capacity(kubectl, pod_name, node.compute_share(3))
    record = wait_for_record(kubectl, first_name, field="enforced", capacity=("max", "max"))
    assert get_record_field(record, "reported") == node.get_allocatable()
    assert record["cpu"]["source"] == "node_share"
    assert record["cpu"]["workers"] == 3

    expected_cpu, _ = node.compute_share(3)
    status = registry_kubectl.run_in_registry("status")
    print(status)
    assert all(pod_name in status for pod_name in pod_names)
    assert f"{expected_cpu}m" in registry_kubectl.run_in_registry("explain", f"{kubectl.namespace}/{first_name}")

    sidecar_report = kubectl.run("exec", first_name, "-c", "capacity-agent", "--", "capacity-agent", "explain")
    print(sidecar_report)
    assert f"{expected_cpu}m" in sidecar_report
    assert kubectl.get("pod", first_name)["status"]["initContainerStatuses"][0]["restartCount"] == 0


def test_declared_limit_matches_cgroup_through_resizes(node, kubectl, registry_kubectl):
    kubectl.apply(node.render_example("deployment", resources={"limits": LIMITS}, replicas=1))
    (pod_name,) = kubectl.wait_for_ready_pods(1)
    wait_for_capacity(kubectl, pod_name, (500, 128 * MEBIBYTE))
    record = wait_for_record(kubectl, pod_name, field="enforced", capacity=(500, 128 * MEBIBYTE))
    assert record["cpu"]["source"] == "container_limit"
    cgroup_files = "/sys/fs/cgroup/cpu.max", "/sys/fs/cgroup/memory.max"
    cgroup_limits = kubectl.run("exec", pod_name, "-c", "worker", "--", "cat", *cgroup_files)
    assert cgroup_limits.split() == ["50000", "100000", str(128 * MEBIBYTE)]

    def get_enforced_limits():
        """Ask the registry, because the sidecar logs a resize only once, possibly before the cgroup changes."""
        output = registry_kubectl.run_in_registry("explain", f"{kubectl.namespace}/{pod_name}", "--output=json")
        return get_record_field(json.loads(output), "enforced")

    for cpu in 750, 250:
        quantities = {"cpu": f"{cpu}m", "memory": "192Mi"}
        container = {"name": "worker", "resources": {"requests": quantities, "limits": quantities}}
        patch = json.dumps({"spec": {"containers": [container]}})
        kubectl.run("patch", "pod", pod_name, "--subresource=resize", "--patch", patch)
        capacity = cpu, 192 * MEBIBYTE
        wait_for_capacity(kubectl, pod_name, capacity)
        assert wait_for_record(kubectl, pod_name, field="value", capacity=capacity)["event"] == "capacity.changed"
        kubectl.wait_until(
            lambda capacity=capacity: get_enforced_limits() == capacity, f"the registry to show enforced {capacity}"
        )
    assert kubectl.get("pod", pod_name)["status"]["containerStatuses"][0]["restartCount"] == 0


def test_refusal_blocks_worker_and_appears_in_describe(node, kubectl):
    kubectl.apply(node.render_example("deployment", REFUSE_ANNOTATIONS, replicas=1))

    def list_terminations():
        statuses = [status for pod in kubectl.get("pods") for status in pod["status"].get("initContainerStatuses", [])]
        last_states = [status["lastState"] for status in statuses if status["restartCount"] >= 1]
        return [state["terminated"] for state in last_states if "terminated" in state]

    (termination,) = kubectl.wait_until(list_terminations, "a refusal")
    print(termination["message"])
    allocatable_cpu, _ = node.get_allocatable()
    assert termination["exitCode"] == 78
    assert f"{allocatable_cpu}m" in termination["message"]
    assert termination["message"].splitlines()[0] in kubectl.run("describe", "pods")
    (worker_status,) = kubectl.get("pods")[0]["status"]["containerStatuses"]
    assert list(worker_status["state"]) == ["waiting"]
    assert worker_status["lastState"] == {}
    assert worker_status["restartCount"] == 0


def test_observe_starts_refused_worker_with_reported_values(node, kubectl):
    annotations = REFUSE_ANNOTATIONS | {"capacity-agent/observe": "true"}
    kubectl.apply(node.render_example("deployment", annotations, replicas=1))
    (pod_name,) = kubectl.wait_for_ready_pods(1)
    wait_for_capacity(kubectl, pod_name, node.get_allocatable())
    wait_for_record(kubectl, pod_name, field="reported", capacity=node.get_allocatable())


def test_job_gets_fixed_share(node, kubectl):
    kubectl.apply(node.render_example("job"))
    condition, pod = wait_for_job(kubectl)
    assert condition["type"] == "Complete"
    pod_name = pod["metadata"]["name"]
    (record,) = (record for record in kubectl.get_records(pod_name) if record["event"] == "capacity.registered")
    print(record["message"])
    max_cpu, _ = node.compute_share(4)
    assert 0 < record["cpu"]["value"] <= max_cpu
    assert f"export CAPACITY_CPU_MILLI={record['cpu']['value']}\n" in kubectl.read_log(pod_name, "batch")


def test_refused_job_fails(node, kubectl):
    kubectl.apply(node.render_example("job", REFUSE_ANNOTATIONS))
    condition, pod = wait_for_job(kubectl)
    print(condition["message"])
    assert condition["type"] == "Failed"
    assert condition["reason"] == "PodFailurePolicy"
    assert pod["status"]["initContainerStatuses"][0]["state"]["terminated"]["exitCode"] == 78
    assert kubectl.read_log(pod["metadata"]["name"], "batch") == ""
