"""A worker that is a native sidecar, such as the Docker daemon of a CI runner."""

from capacity_agent.core.model.pods import select_worker_container
from tests.core.decision_helpers import read_pod
from tests.support.builders import NODE_CPU, build_container
from tests.support.processes import wait_until


def test_share_becomes_limit_of_native_sidecar(k8s):
    runner = build_container("runner", limits={"cpu": "510m", "memory": "1Gi"})
    pod = k8s.add_pod("ci", containers=[runner], initContainers=[build_container("dind", restartPolicy="Always")])
    k8s.start_sidecar(k8s.start_registry(), "--set-limits", "cpu", "--workers-per-node", "1", pod=pod, export=False)

    def get_written_cpu_limit():
        current_pod = read_pod(k8s.api.call("GET", f"/api/v1/namespaces/{k8s.namespace}/pods/ci"))
        container, _ = select_worker_container(current_pod, "dind")
        return container.written_limits.cpu

    assert wait_until(get_written_cpu_limit, "the limit of dind") == NODE_CPU - 510
