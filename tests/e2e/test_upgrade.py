"""The chart adopts an installation of 0.2.0 under running workers, and is then uninstalled."""

import json
import os

import pytest

from tests.e2e.kubectl import count_restarts, get_condition
from tests.e2e.workers import build_shell_container, wait_for_capacity
from tests.support.commands import run_command
from tests.support.releases import get_release_directory

EXPORT_ANNOTATIONS = {"capacity-agent/export": "true", "capacity-agent/worker-rereads": "true"}
WORKER_SCRIPT = (
    "while sleep 2; do . /run/capacity/capacity.env; "
    "echo ${CAPACITY_CPU_MILLI}m CPU, $CAPACITY_MEMORY_BYTES bytes; done"
)


def test_upgrade_and_uninstall_keep_workers_running(node, release, new_namespace, registry_kubectl):
    kubectl = new_namespace
    old_image = os.environ.get("E2E_OLD_IMAGE")
    if not old_image:
        pytest.skip("set E2E_OLD_IMAGE to 0.2.0's image")
    release.enable_injection(kubectl)
    run_command(f"{get_release_directory()}/deploy/install.sh", old_image)
    container = build_shell_container("worker", WORKER_SCRIPT)
    kubectl.apply(node.build_workload("Deployment", container, EXPORT_ANNOTATIONS, replicas=2))
    old_names = kubectl.wait_for_ready_pods(2)
    for pod_name in old_names:
        wait_for_capacity(kubectl, pod_name, node.compute_share(2))
    ready_conditions = {name: get_condition(kubectl.get("pod", name), "Ready") for name in old_names}
    binding_flags = "--clusterrole=capacity-agent-scheduler", "--serviceaccount=capacity-agent:registry"
    registry_kubectl.run("create", "clusterrolebinding", kubectl.namespace, *binding_flags)
    print(registry_kubectl.run_in_registry("book", "before-the-upgrade", "--cpu=100m", "--memory=16Mi"))

    release.install("--take-ownership", "--server-side=false")
    kubectl.run("scale", "deployment/deployment", "--replicas=3")
    for pod_name in kubectl.wait_for_ready_pods(3):
        wait_for_capacity(kubectl, pod_name, node.compute_share(3))
    print(registry_kubectl.run_in_registry("status", "--output=wide"))
    assert "released before-the-upgrade" in registry_kubectl.run_in_registry("release", "before-the-upgrade")
    registry_kubectl.run("delete", "clusterrolebinding", kubectl.namespace)
    images = sorted(pod["spec"]["initContainers"][0]["image"] for pod in kubectl.get("pods"))
    assert images == sorted([old_image, old_image, node.sidecar_image])
    for pod_name in old_names:
        pod = kubectl.get("pod", pod_name)
        assert get_condition(pod, "Ready") == ready_conditions[pod_name]
        assert count_restarts(pod) == 0

    release.uninstall()
    registry_kubectl.run("delete", "secret", "registry-tls")  # The other tests then use a CA that this release created.
    new_pod = node.build_pod("after-uninstall", build_shell_container("main", "exec sleep 86400"))
    dry_run_args = "create", "--dry-run=server", "--output=json", "--filename=-"
    # The API server takes about a second to unload a policy.
    kubectl.wait_until(
        lambda: "initContainers" not in kubectl.run(*dry_run_args, input=json.dumps(new_pod)), "injection to stop"
    )
    kubectl.apply(new_pod)
    kubectl.wait_for_ready_pods(4)
    assert "initContainers" not in kubectl.get("pod", "after-uninstall")["spec"]
