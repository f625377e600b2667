"""The incident's booking load: 890 work items for 320 workers without limits, eight per node."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.bookings.client import Scheduler
from tests.support.processes import wait_until
from tests.support.simulated_sidecar import SimulatedSidecar, build_pod_identity, run_simulated_sidecars

NODE_COUNT = 40
WORKERS_PER_NODE = 8
WORK_ITEM_COUNT = 890


def test_unsized_work_is_refused_and_sized_work_fills_each_worker_once(k8s):
    nodes = [k8s.add_node(f"{k8s.node}-{index}") for index in range(NODE_COUNT)]
    pods = [k8s.add_pod(node=node["metadata"]["name"]) for node in nodes for _ in range(WORKERS_PER_NODE)]
    with ThreadPoolExecutor(16) as executor:
        try:
            replay_incident(k8s, pods, executor)
        finally:  # Otherwise every later registry on this API server would list these objects.
            k8s.api.call("DELETE", f"/api/v1/namespaces/{k8s.namespace}/pods?gracePeriodSeconds=0")
            list(executor.map(k8s.api.delete, nodes))


def replay_incident(k8s, pods, executor):
    """Book all work items without a size and then with 500m, and check the refusals and the placement."""
    registry = k8s.start_registry()
    scheduler = Scheduler(registry, k8s.exit_stack)

    def count_refusal_reasons(cpu, memory):
        return Counter(
            executor.map(
                lambda index: scheduler.get_refusal_reason(f"work-{index}", cpu, memory), range(WORK_ITEM_COUNT)
            )
        )

    def list_test_workers():
        return [worker for worker in scheduler.list_workers() if worker.name.startswith(k8s.namespace)]

    with run_simulated_sidecars([SimulatedSidecar(build_pod_identity(pod), registry.address) for pod in pods]):
        scheduler.wait_for_workers(NODE_COUNT * WORKERS_PER_NODE, 938)
        assert count_refusal_reasons("", "") == {"UNSIZED": WORK_ITEM_COUNT}
        assert {worker.booking_count for worker in list_test_workers()} == {0}
        assert count_refusal_reasons("500m", "1Gi") == {None: 320, "NO_ROOM": 570}
        assert [(worker.booking_count, worker.booked.cpu_milli) for worker in list_test_workers()] == [(1, 500)] * 320
        assert Counter(record["reason"] for record in registry.get_records("booking.refused")) == {
            "unsized": 890,
            "no_room": 570,
        }
        (deleted_worker,) = scheduler.list_workers(worker=build_pod_identity(pods[0]).key, detail=True)
        k8s.api.delete(pods[0])
        wait_until(lambda: registry.get_records("capacity.deregistered"))
        assert not scheduler.release(deleted_worker.bookings[0].id)
