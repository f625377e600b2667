"""A registry outage and a CA rotation under running workers."""

import base64

from tests.e2e.kubectl import count_restarts, get_condition, is_ready
from tests.e2e.workers import build_shell_container, wait_for_capacity
from tests.support.builders import INJECT_LABELS


def apply_deployment(node, kubectl, replicas):
    """Apply the example Deployment, and return its pod names once each worker has printed its share."""
    kubectl.apply(node.render_example("deployment", replicas=replicas))
    pod_names = kubectl.wait_for_ready_pods(replicas)
    for pod_name in pod_names:
        wait_for_capacity(kubectl, pod_name, node.compute_share(replicas))
    return pod_names


def test_registry_outage_blocks_only_new_workers_without_limits(node, kubectl, registry_kubectl):
    stable_name, restarted_name = apply_deployment(node, kubectl, 2)
    ready_condition = get_condition(kubectl.get("pod", stable_name), "Ready")

    def is_ready_after_restart():
        pod = kubectl.get("pod", restarted_name)
        (sidecar_status,) = pod["status"]["initContainerStatuses"]
        return sidecar_status["restartCount"] == 1 and sidecar_status["started"] and is_ready(pod)

    def list_probe_failures():
        lines = kubectl.run("describe", "pods").splitlines()
        return [line for line in lines if "Unhealthy" in line and "unavailable" in line]

    registry_kubectl.run("scale", "deployment/registry", "--replicas=0")
    try:
        registry_kubectl.wait_until(lambda: not registry_kubectl.get("pods"), "the registry to stop")
        (pid,) = kubectl.run("exec", restarted_name, "-c", "worker", "--", "pidof", "capacity-agent").split()
        kubectl.run("exec", restarted_name, "-c", "worker", "--", "kill", "-KILL", pid)
        kubectl.run("scale", "deployment/worker", "--replicas=3")
        kubectl.wait_until(is_ready_after_restart, "the sidecar's restart")
        probe_failures = kubectl.wait_until(list_probe_failures, "`kubectl describe` to name the registry")
        print(*probe_failures, sep="\n")
        limits = {"cpu": "200m", "memory": "64Mi"}
        container = build_shell_container("main", "exec sleep 86400", resources={"limits": limits})
        limited_pod = node.build_pod("limited", container)
        limited_pod["metadata"]["labels"] = INJECT_LABELS
        kubectl.apply(limited_pod)
        kubectl.wait_until(lambda: is_ready(kubectl.get("pod", "limited")), "a worker with limits to start")
        assert count_restarts(kubectl.get("pod", "limited")) == 0
        kubectl.run("delete", "pod", "limited")
    finally:
        registry_kubectl.run("scale", "deployment/registry", "--replicas=1")
        registry_kubectl.wait_for_ready_pods(1)
    for pod_name in kubectl.wait_for_ready_pods(3):
        wait_for_capacity(kubectl, pod_name, node.compute_share(3))
    stable_pod = kubectl.get("pod", stable_name)
    assert get_condition(stable_pod, "Ready") == ready_condition  # including lastTransitionTime
    assert count_restarts(stable_pod) == 0
    assert count_restarts(kubectl.get("pod", restarted_name)) == 1


def test_ca_rotation_needs_no_restart(node, kubectl, registry_kubectl):
    def get_published_ca():
        return kubectl.get("configmap", "capacity-agent-ca")["data"]["ca.crt"]

    apply_deployment(node, kubectl, 1)
    old_ca = get_published_ca()
    registry_kubectl.run("delete", "secret", "registry-tls")
    kubectl.wait_until(lambda: old_ca not in get_published_ca(), "the new CA in the workers' namespace")
    secret = registry_kubectl.get("secret", "registry-tls")
    assert get_published_ca() == base64.b64decode(secret["data"]["ca.crt"]).decode()

    apply_deployment(node, kubectl, 2)
    pods = registry_kubectl.get("pods") + kubectl.get("pods")
    assert [count_restarts(pod) for pod in pods] == [0] * 3
