"""The size of a slot, and when it can be taken, on a node of 8000m."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from capacity_agent.core.allocation.evaluation_context import EvaluationContext
from capacity_agent.core.allocation.node_allocator import NodeAllocator
from capacity_agent.core.messages.decision_messages import format_decision
from capacity_agent.core.messages.log_record import format_termination_message, parse_termination_message
from capacity_agent.core.model.decision import ObservedResources, Outcome, Policy, Reason
from capacity_agent.core.model.node_view import (
    OtherPod,
    SlotCount,
    Worker,
    WorkerPodInfo,
    WorkerResource,
    assemble_node_view,
)
from capacity_agent.core.resources.amounts import ResourcePair
from capacity_agent.core.rule import compute_decision

GI = 2**30
EIGHT_SLOTS = SlotCount(8, "8 slots per node", remedy="add a node")


def build_worker(name, share=None, *, request=0, slots=8, group="pool", helper_request=0, **fields):
    resources = ResourcePair(WorkerResource(request, helper_request, fixed_share=share), WorkerResource(limit=GI))
    return Worker(name, name, resources, slot_group=group if slots else "", slots=slots, **fields)


def build_holders(*shares, **fields):
    return [build_worker(f"old-{index}", share, **fields) for index, share in enumerate(shares)]


def evaluate_worker(*neighbors, other_requests=0, slot_count=EIGHT_SLOTS, worker=None, observed=None, **policy_fields):
    """Return the decision for `worker`, which by default waits for a slot."""
    worker = worker or build_worker("new", slots=slot_count.slots, waiting=True)
    view = assemble_node_view(
        name="node",
        allocatable=ResourcePair(8000, 64 * GI),
        workers=[worker, *neighbors],
        other_pods=[OtherPod("daemon", ResourcePair(other_requests, 0))],
    )
    context = EvaluationContext(
        worker=worker,
        pod_info=WorkerPodInfo("new", container="worker", slot_count=slot_count),
        observed=observed or ObservedResources(),
        policy=Policy(**{"fixed": True} | policy_fields),
        running=worker.fixed_share.cpu is not None,
    )
    return compute_decision(NodeAllocator(view), context)


@given(st.lists(st.integers(1, 1000), max_size=7))
def test_slot_size_ignores_held_shares(shares):
    assert evaluate_worker(*build_holders(*shares)).capacity.cpu == 1000


@given(st.lists(st.tuples(st.integers(1, 3000), st.booleans()), max_size=10), st.integers(0, 2000))
def test_shares_never_exceed_allocatable(holders, other_requests):
    neighbors = [
        build_worker(f"old-{index}", share, terminating=is_terminating)
        for index, (share, is_terminating) in enumerate(holders)
    ]
    decision = evaluate_worker(*neighbors, other_requests=other_requests)
    if decision.outcome is Outcome.REGISTER:
        assert decision.capacity.cpu >= (8000 - other_requests) // 8 * 2 / 3
        assert decision.capacity.cpu <= 8000 - sum(share for share, _ in holders)
    else:
        assert decision.outcome is Outcome.WAIT


def test_message_names_slot_count():
    message = format_decision(evaluate_worker(), "node")
    assert message.endswith("a fixed share of node (8 slots per node); memory: the container's limit")
    assert evaluate_worker(workers_per_node=10).resources.cpu.count_origin == "workers-per-node is 10"


def test_waiting_surplus_pods_do_not_change_slot_size():
    surplus = [build_worker(f"new-{index}", helper_request=50, waiting=True) for index in range(3)]
    worker = build_worker("new", helper_request=50, waiting=True)
    assert evaluate_worker(*build_holders(*[950] * 7, helper_request=50), *surplus, worker=worker).capacity.cpu == 950


def test_pods_with_different_helpers_take_equal_parts():
    worker = build_worker("new", helper_request=200, waiting=True)
    assert evaluate_worker(*build_holders(*[1000] * 7), worker=worker).capacity.cpu == 800


def test_worker_waits_for_terminating_holder():
    decision = evaluate_worker(*build_holders(*[1000] * 7), build_worker("terminating", 1000, terminating=True))
    assert decision.reason is Reason.TERMINATING_PODS
    assert "(terminating)" in decision.cause


@pytest.mark.parametrize(("other_requests", "expected"), [(100, 987), (400, 950), (4000, 500)])
def test_successor_starts_on_oversold_node(other_requests, expected):
    assert evaluate_worker(*build_holders(*[1000] * 7), other_requests=other_requests).capacity.cpu == expected


def test_successor_gets_at_least_min_share():
    slot_count = replace(EIGHT_SLOTS, min_share=ResourcePair(250, 0))
    assert evaluate_worker(*build_holders(*[1000] * 7), other_requests=7600, slot_count=slot_count).capacity.cpu == 250


def test_first_worker_waits_on_nearly_full_node():
    slot_count = replace(EIGHT_SLOTS, min_share=ResourcePair(250, 0))
    decision = evaluate_worker(other_requests=7960, slot_count=slot_count)
    assert decision.reason is Reason.NO_SLOT
    assert "below the workload's minimum share of 250m" in decision.cause
    assert "capacity-agent/min-cpu" in decision.remedy


def test_raised_count_does_not_take_capacity_of_other_pods():
    slot_count = SlotCount(10, "10 slots per node")
    assert (
        evaluate_worker(*build_holders(*[750] * 8), other_requests=2000, slot_count=slot_count).reason is Reason.NO_SLOT
    )


def test_raised_count_does_not_accept_partial_slot():
    holders = build_holders(*[1000] * 5) + [build_worker(f"small-{index}", 800, slots=10) for index in range(3)]
    assert evaluate_worker(*holders, slot_count=SlotCount(10, "10 slots per node")).reason is Reason.NO_SLOT


def test_full_node_gives_wait_with_remedy():
    decision = evaluate_worker(*build_holders(*[1000] * 8))
    assert decision.outcome is Outcome.WAIT
    assert decision.reason is Reason.NO_SLOT
    assert decision.remedy == "add a node"


def test_overcommitting_worker_starts_on_full_node():
    slot_count = SlotCount(10, "10 slots per node", overcommit=True)
    assert evaluate_worker(*build_holders(*[1000] * 8), slot_count=slot_count).capacity.cpu == 800


def test_request_above_slot_size_is_the_share():
    assert evaluate_worker(worker=build_worker("new", request=1500, waiting=True)).capacity.cpu == 1500


def test_large_request_of_peer_shrinks_other_slots():
    assert evaluate_worker(build_worker("large", 4500, request=4500)).capacity.cpu == 500


def test_other_namespaces_and_adjustable_workers_add_slots():
    neighbors = [build_worker("other", 500, group="other", slots=4), build_worker("adjustable", slots=0)]
    cpu = evaluate_worker(*neighbors, slot_count=SlotCount(3, "3 slots per node")).resources.cpu
    assert cpu.value == 1000
    assert cpu.count_origin == "3 slots per node, and 5 more for other workers"


def test_workers_per_node_counts_all_namespaces():
    assert evaluate_worker(*build_holders(1000, 1000, group="other"), workers_per_node=8).capacity.cpu == 1000


def test_worker_waits_for_pending_count():
    decision = evaluate_worker(slot_count=SlotCount(pending="its pods are not placed"))
    assert decision.reason is Reason.COUNTING
    assert decision.cause == "its pods are not placed"


def test_worker_without_count_registers_request():
    cpu = evaluate_worker(slot_count=SlotCount(), worker=build_worker("new", request=300, slots=0)).resources.cpu
    assert cpu.value == 300
    assert cpu.source == "request"
    assert not cpu.fixed


def test_worker_without_count_or_request_is_refused():
    decision = evaluate_worker(slot_count=SlotCount())
    assert decision.reason is Reason.FIXED_SHARE
    assert "capacity-agent/workers-per-node" in decision.remedy
    assert 'inject: "false"' in decision.remedy
    assert "--" not in decision.remedy


@pytest.mark.parametrize("policy", [{"workers_per_node": 100}, {"fixed": False}, {"minimum": ResourcePair(5000, 1)}])
def test_fixed_share_survives_policy_change(policy):
    assert evaluate_worker(worker=build_worker("new", 4000), **policy).fixed_share.cpu == 4000


def test_oversold_node_is_reported():
    decision = evaluate_worker(*build_holders(*[1000] * 7), worker=build_worker("new", 1000), other_requests=2000)
    assert decision.capacity.cpu == 1000
    assert decision.resources.cpu.oversold == 2000
    assert "oversold by 2000m CPU: the scheduler sees only requests" in format_decision(decision, "node")


def test_worker_limit_oversells_node():
    resources = ResourcePair(WorkerResource(request=100, limit=3000), WorkerResource(limit=GI))
    limited = Worker("limited", "limited", resources)
    decision = evaluate_worker(*build_holders(*[1000] * 6), limited, worker=build_worker("new", 1000))
    assert decision.resources.cpu.oversold == 2000


@pytest.mark.parametrize("fixed", [True, False])
def test_pod_machine_bounds_share(fixed):
    observed = ObservedResources(machine=ResourcePair(1000, 2 * GI))
    assert (
        evaluate_worker(slot_count=SlotCount(1, "1 slot per node"), observed=observed, fixed=fixed).capacity.cpu == 1000
    )


def test_pod_machine_bounds_request():
    worker = build_worker("new", request=3000, slots=0)
    observed = ObservedResources(machine=ResourcePair(1000, 2 * GI))
    assert evaluate_worker(slot_count=SlotCount(), worker=worker, observed=observed).capacity.cpu == 1000


def test_termination_message_carries_fixed_share():
    assert parse_termination_message(format_termination_message(evaluate_worker()) + "\n") == (1000, None)
    assert parse_termination_message(format_termination_message(evaluate_worker(fixed=False))) == (None, None)
    assert parse_termination_message("[fixed cpu_milli=1] and more") == (None, None)


def test_partial_slot_below_minimum_waits():
    """A refusal would leave the pod to crash on that node, whereas a waiting pod is replaced."""
    holders = build_holders(*[1000] * 6, 1200)
    assert evaluate_worker(*holders).capacity.cpu == 800
    assert evaluate_worker(*holders, minimum=ResourcePair(900, 1)).reason is Reason.NO_SLOT


def test_limit_is_never_below_request():
    """The API server would reject such a limit for the pod's lifetime."""
    holders = build_holders(*[1000] * 6, 1200)
    worker = build_worker("new", request=900, waiting=True)
    assert evaluate_worker(*holders, worker=worker).capacity.cpu == 800
    assert evaluate_worker(*holders, worker=worker, set_limits=ResourcePair(True, False)).reason is Reason.NO_SLOT
    unaligned_request = 9_000_000_001
    worker = replace(worker, resources=ResourcePair(WorkerResource(limit=1000), WorkerResource(unaligned_request)))
    assert evaluate_worker(worker=worker, set_limits=ResourcePair(False, True)).capacity.memory == unaligned_request


def test_neighbor_waiting_for_memory_keeps_cpu_share():
    neighbor = build_worker("partial", 1000, waiting=True)
    assert evaluate_worker(*build_holders(*[1000] * 7), neighbor).reason is Reason.NO_SLOT


def test_fixed_share_is_charged_despite_node_wide_limit():
    """The holder's limit exceeds the node, so it took a share, under an earlier count of 1."""
    holder = build_worker("old", slots=1)
    holder = replace(holder, resources=holder.resources._replace(cpu=WorkerResource(limit=9000, fixed_share=8000)))
    assert evaluate_worker(holder).reason is Reason.NO_SLOT
