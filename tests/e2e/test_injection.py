"""Injected sidecars: pods shaped like Agent Substrate's, and the order of container starts."""

from datetime import datetime
from typing import NamedTuple

import pytest

from tests.e2e.workers import build_shell_container, wait_for_record
from tests.support.builders import INJECT_LABELS, build_downward_volume

pytestmark = pytest.mark.usefixtures("injection")


class SubstrateLayout(NamedTuple):
    """Where a release of Agent Substrate reads its capacity."""

    container_name: str
    directory: str
    cpu_file: str


ATEOM_LAYOUT = SubstrateLayout("ateom", "/run/ateom-capacity", "cpu_milli")
WORKER_LAYOUT = SubstrateLayout("worker", "/run/worker-capacity", "cpu_millicores")


def create_substrate_pool(node, kubectl, layout, *, replicas, annotations=None):
    """Create privileged pods that read their capacity once from files, and return their names once they are ready."""
    labels = INJECT_LABELS | {"pod-security.kubernetes.io/enforce": "privileged"}
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": kubectl.namespace, "labels": labels}}
    volume = build_downward_volume("size", layout.container_name, cpu_path=layout.cpu_file, memory_path="memory_bytes")
    container = build_shell_container(
        layout.container_name,
        f"echo $(cat {layout.directory}/{layout.cpu_file}) $(cat {layout.directory}/memory_bytes); exec sleep 86400",
        securityContext={"privileged": True},
        volumeMounts=[{"name": volume["name"], "mountPath": layout.directory, "readOnly": True}],
    )
    deployment = node.build_workload("Deployment", container, annotations, volumes=[volume], replicas=replicas)
    template = deployment["spec"]["template"]
    template["metadata"]["labels"]["ate.dev/worker-pool"] = "pool-a"
    template["spec"]["securityContext"] = {"runAsUser": 0, "runAsGroup": 0}
    kubectl.apply(namespace, deployment)
    return kubectl.wait_for_ready_pods(replicas)


def read_capacities(kubectl, pod_names, layout):
    """Return the capacity that each worker printed."""
    lines = [kubectl.wait_for_log(pod_name, layout.container_name) for pod_name in pod_names]
    return [tuple(map(int, line.split())) for line in lines]


def find_log_time(kubectl, pod_name, container_name, *, text):
    """Return the time of the container's first log line that contains `text`, or None."""
    lines = kubectl.read_log(pod_name, container_name, "--timestamps").splitlines()
    return next((datetime.fromisoformat(line.split()[0]) for line in lines if text in line), None)


def test_substrate_pool_keeps_even_shares_through_rollout(node, kubectl):
    old_names = create_substrate_pool(node, kubectl, ATEOM_LAYOUT, replicas=8)
    even_share = node.compute_share(8)
    old_capacities = read_capacities(kubectl, old_names, ATEOM_LAYOUT)
    assert kubectl.wait_for_slot_record("deployment") == 8
    new_names = kubectl.run_rollout("deployment", 8)
    new_capacities = read_capacities(kubectl, new_names, ATEOM_LAYOUT)
    print(f"An even share is {even_share}.\nCreated: {old_capacities}\nAfter the rollout: {new_capacities}")
    assert not kubectl.get("events", "--field-selector=reason=CapacityReplaced")
    assert not set(old_names) & set(new_names)
    assert old_capacities + new_capacities == [pytest.approx(even_share, rel=0.03)] * 16


def test_substrate_worker_layout_with_host_cgroup(node, kubectl):
    annotations = {"capacity-agent/cgroup": "host"}
    (pod_name,) = create_substrate_pool(node, kubectl, WORKER_LAYOUT, replicas=1, annotations=annotations)
    (capacity,) = read_capacities(kubectl, [pod_name], WORKER_LAYOUT)
    assert capacity == pytest.approx(node.compute_share(1, empty_slot_count=1), rel=0.03)
    wait_for_record(kubectl, pod_name, field="enforced", capacity=("max", "max"))


def test_worker_starts_after_registration(node, kubectl):
    """Also prints the duration of each step, by the node's clock."""
    annotations_by_name = {
        "no-sidecar": {},
        "sidecar": {},
        "once": {"capacity-agent/once": "true"},
        "set-limits": {"capacity-agent/set-limits": "cpu,memory", "capacity-agent/workers-per-node": "4"},
    }
    for name, annotations in annotations_by_name.items():
        has_sidecar = name != "no-sidecar"
        pod = node.build_pod(name, build_shell_container("main", "echo started; exec sleep 86400"), annotations)
        pod["metadata"]["labels"] = {"capacity-agent/inject": str(has_sidecar).lower()}
        kubectl.apply(pod)
        # A watch, unlike polling for logs, puts no load on the node.
        kubectl.run("wait", "--for=condition=Ready", f"pod/{name}", "--timeout=10m")
        started_at = kubectl.wait_until(
            lambda name=name: find_log_time(kubectl, name, "main", text="started"), "the worker to start"
        )
        admitted_at = datetime.fromisoformat(kubectl.get("pod", name)["status"]["startTime"])
        print(f"{name}: the worker started {(started_at - admitted_at).total_seconds():.0f} s after kubelet admission")
        if has_sidecar:
            registered_at = find_log_time(kubectl, name, "capacity-agent", text="capacity.registered")
            print(f"{name}: the worker started {(started_at - registered_at).total_seconds():.1f} s after registration")
            assert registered_at < started_at
        kubectl.run("delete", "pod", name)
