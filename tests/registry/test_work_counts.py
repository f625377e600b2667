"""The work that the registry does for each worker does not grow with its node or its namespace."""

import asyncio
import weakref
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest
from msgspec.structs import replace

from capacity_agent.core.model.decision import Outcome
from capacity_agent.core.model.nodes import Node
from capacity_agent.core.model.workload_spec import WorkloadSpec
from capacity_agent.core.resources.amounts import ResourcePair, sum_resources
from capacity_agent.registry.controllers import slot_count_controller
from capacity_agent.registry.rpc.interceptors import Services
from capacity_agent.registry.state import cluster_node_state, node_state, share_recovery
from capacity_agent.registry.state.slots import replacement_planner
from capacity_agent.registry.state.slots.namespace_state import SETTLE_SECONDS
from capacity_agent.telemetry.log import SilentLog
from capacity_agent.wire import views
from capacity_agent.wire.v1 import registry_pb2 as pb
from tests.core.decision_helpers import read_pod
from tests.registry.simulation import Sidecar, Simulation
from tests.support import builders
from tests.support.cluster_cache import populate_cluster_cache

WORKER_COUNT = 20


def install_spy(monkeypatch, module, name):
    """Replace the function `name` of `module` with a mock that calls it, and return the mock."""
    spy = Mock(wraps=getattr(module, name))
    monkeypatch.setattr(module, name, spy)
    return spy


def build_pods(pod_count, *, node_count=1, workload_count=1, **sidecar_settings):
    """Return placed pods whose workers have not started, divided evenly among the nodes and the Deployments."""
    pods = []
    for index in range(pod_count):
        item = builders.build_pod(
            f"pod-{index}",
            f"node-{index % node_count}",
            initContainers=[builders.build_sidecar_container(**sidecar_settings)],
            status={"containerStatuses": [{"name": "worker"}]},
        )
        item["metadata"] |= {"uid": f"pod-{index}", "resourceVersion": "1"}
        pods.append(read_pod(builders.set_deployment_owner(item, f"pool-{index % workload_count}")))
    return pods


def start_registry(pods):
    """Return a Simulation whose registry has just listed `pods`, and to which no sidecar has connected."""
    simulation = Simulation(seed=0)
    simulation.restart_registry()
    nodes = {pod.node: Node(pod.node, ResourcePair(64_000, 2**38)) for pod in pods}
    populate_cluster_cache(simulation.cluster_cache, nodes, {pod.uid: pod for pod in pods})
    simulation.cluster_cache.mark_synced()
    simulation.sidecars = {pod.name: Sidecar(pod, pod.sidecar.policy) for pod in pods}
    return simulation


def evaluate_slots(simulation, *, replicas):
    """Evaluate the namespace, and complete the reads that it requests. Return the number of reads."""
    cluster_cache = simulation.cluster_cache
    cluster_cache.slots.mark_all_stale()
    simulation.evaluate_namespaces()
    state = cluster_cache.slots.namespaces["default"]
    workloads = list(state.workloads_to_read)
    for workload in workloads:
        state.record_spec(workload, WorkloadSpec(replicas), served_uids=set(), now=simulation.now, denial_remedy="")
    return len(workloads)


def list_outcomes(simulation):
    return [sidecar.session.current_decision.outcome for sidecar in simulation.sidecars.values()]


def test_streams_of_one_node_share_one_serialized_view(monkeypatch):
    simulation = start_registry(build_pods(WORKER_COUNT))
    encode_view = install_spy(monkeypatch, views, "encode_view")
    responses = []
    for sidecar in simulation.sidecars.values():
        simulation.connect(sidecar)
        responses.append(sidecar.view_stream.get_next_response())
    assert encode_view.call_count == 1
    assert not any(response.message.HasField("view") for response in responses)
    last_message = pb.WatchNodeResponse.FromString(responses[-1].serialize())
    assert len(last_message.view.workers) == WORKER_COUNT
    assert last_message.subject.key == f"pod-{WORKER_COUNT - 1}"


def test_idle_stream_keeps_no_sent_message():
    class SerializedMessage:
        """Unlike bytes, this can have a weak reference."""

    references = []
    retained_messages = []

    async def write_message(message):
        references.append(weakref.ref(message))

    async def yield_message(request, call):
        yield SerializedMessage()
        retained_messages.extend(reference() for reference in references)

    services = Services(authorizer=None, committer=None, log=SilentLog(), tracer=None, metrics=None)
    handler = services.build_stream_handler(pb.WatchNodeRequest, yield_message)
    context = SimpleNamespace(invocation_metadata=tuple, write=write_message)
    asyncio.run(handler.unary_stream(pb.WatchNodeRequest(), context))
    assert retained_messages == [None]


def test_cold_start_evaluates_no_neighbor_for_share_recovery(monkeypatch):
    simulation = start_registry(build_pods(WORKER_COUNT))
    is_shared_resource = install_spy(monkeypatch, share_recovery, "is_shared_resource")
    simulation.run_all_sidecars()
    assert list_outcomes(simulation) == [Outcome.REGISTER] * WORKER_COUNT
    assert is_shared_resource.call_count == 0


def test_registration_updates_node_total_from_one_status(monkeypatch):
    simulation = start_registry(build_pods(WORKER_COUNT))
    summed_pairs = []

    def record_sum(pairs):
        pairs = list(pairs)
        summed_pairs.extend(pairs)
        return sum_resources(pairs)

    monkeypatch.setattr(node_state, "sum_resources", record_sum)
    simulation.run_all_sidecars()
    assert simulation.cluster_cache.capacity.cpu == 64_000
    assert len(summed_pairs) <= 4 * WORKER_COUNT  # two for each stream, and two for each registration


def test_pod_deletion_in_pool_rebuilds_only_its_node(monkeypatch):
    pods = build_pods(WORKER_COUNT, node_count=10, export="/run")
    simulation = start_registry(pods)
    for _ in range(2):
        evaluate_slots(simulation, replicas=WORKER_COUNT)
        simulation.run_all_sidecars()
        simulation.now += SETTLE_SECONDS
    assert list_outcomes(simulation) == [Outcome.REGISTER] * WORKER_COUNT
    build_node_view = install_spy(monkeypatch, cluster_node_state, "build_node_view")
    simulation.cluster_cache.update_pods([(pods[0].uid, replace(pods[0], terminating=True))])
    evaluate_slots(simulation, replicas=WORKER_COUNT)
    assert build_node_view.call_count == 1


def test_new_slot_count_causes_no_slot_check_for_replacement(monkeypatch):
    simulation = start_registry(build_pods(WORKER_COUNT, node_count=5, export="/run"))
    evaluate_slots(simulation, replicas=WORKER_COUNT)
    simulation.run_all_sidecars()
    simulation.now += SETTLE_SECONDS
    evaluate_slots(simulation, replicas=WORKER_COUNT)
    is_node_full = install_spy(monkeypatch, replacement_planner, "is_node_full")
    planner = replacement_planner.ReplacementPlanner(simulation.cluster_cache, lambda: simulation.now)
    assert planner.refresh_workloads() == []
    assert is_node_full.call_count == 0
    simulation.run_all_sidecars()
    assert list_outcomes(simulation) == [Outcome.REGISTER] * WORKER_COUNT


@pytest.mark.parametrize(("workload_count", "max_age_seconds"), [(10, 5), (200, 10)])
def test_workloads_are_reread_at_limited_rate(workload_count, max_age_seconds):
    pods = build_pods(workload_count, node_count=10, workload_count=workload_count, export="/run")
    simulation = start_registry(pods)
    assert evaluate_slots(simulation, replicas=1) == workload_count
    simulation.now += max_age_seconds
    assert evaluate_slots(simulation, replicas=1) == 0
    simulation.now += 1
    assert evaluate_slots(simulation, replicas=1) == workload_count


def test_evaluation_interval_depends_only_on_own_cpu_time(monkeypatch):
    clock = SimpleNamespace(cpu_seconds=0.0)

    def update_slot_counts():
        for node_name in ("node-a", "node-b"):
            clock.cpu_seconds += 0.02
            yield node_name

    def run_other_tasks(seconds):
        clock.cpu_seconds += 1

    sleep = AsyncMock(side_effect=run_other_tasks)
    monkeypatch.setattr(asyncio, "sleep", sleep)
    monkeypatch.setattr(slot_count_controller, "time", SimpleNamespace(thread_time=lambda: clock.cpu_seconds))
    cluster_cache = Mock(update_slot_counts=update_slot_counts)
    controller = slot_count_controller.SlotCountController(None, cluster_cache, SilentLog())
    asyncio.run(controller._evaluate_namespaces())
    assert sleep.call_args.args == (pytest.approx(9 * 0.04),)
