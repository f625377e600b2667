"""Workers without limits beside workers whose limits do not fit on the node of 7510m."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capacity_agent.core.messages.decision_messages import format_decision
from capacity_agent.core.model.decision import Outcome, Reason
from tests.cli.pod_builders import EXPORT, build_pool_pod
from tests.core.decision_helpers import compute_pod_decision
from tests.support.builders import NODE_CPU, NODE_MEMORY, build_node, build_pod

NODE = build_node()


def build_limited_pods(*limits, request=100):
    return [
        build_pod(f"limited-{index}", requests={"cpu": f"{request}m"}, limits={"cpu": f"{limit}m", "memory": "1Gi"})
        for index, limit in enumerate(limits)
    ]


@pytest.mark.parametrize("policy", [{}, {"fixed": True, "workers_per_node": 1}])
@pytest.mark.parametrize(
    ("limits", "request_milli", "expected_share", "expected_total"),
    [
        ((4000, 4000), 100, 2503, 8000),
        ((3755, 3755), 100, 2503, 7510),
        ((7000, 1000), 100, 3255, 8000),
        ((4000, 4000), 3000, 1510, 8000),
        ((3000, 3000), 100, 1510, 0),
        ((3750, 3750), 100, 10, 0),
    ],
)
def test_share_beside_limits(policy, limits, request_milli, expected_share, expected_total):
    decision = compute_pod_decision(
        build_pod("w"), *build_limited_pods(*limits, request=request_milli), node=NODE, **policy
    )
    assert decision.capacity.cpu == expected_share
    assert decision.resources.cpu.overcommitted_limits == expected_total
    assert ("are overcommitted" in format_decision(decision, "node-a")) == bool(expected_total)


def test_overcommitted_memory_limits():
    neighbours = [build_pod(name, requests={"memory": "1Gi"}, limits={"memory": "20Gi"}) for name in "ab"]
    assert compute_pod_decision(build_pod("w"), *neighbours, node=NODE).capacity.memory == NODE_MEMORY // 3


def test_overcommitted_pod_level_limits():
    resources = {"requests": {"cpu": "100m"}, "limits": {"cpu": "4"}}
    neighbours = [build_pod(name, resources=resources) for name in "ab"]
    assert compute_pod_decision(build_pod("w"), *neighbours, node=NODE).capacity.cpu == 2503


def test_limit_overcommitted_by_requests_of_other_pods():
    other_pod = build_pod("other", worker=False, requests={"cpu": "3510m"})
    assert compute_pod_decision(build_pod("w"), other_pod, *build_limited_pods(4000), node=NODE).capacity.cpu == 2000


def test_overcommitted_worker_keeps_its_limit():
    decision = compute_pod_decision(*build_limited_pods(4000, 4000), build_pod("w"), node=NODE)
    assert decision.capacity.cpu == 4000
    assert "the workers' limits total 8000m, more than the node's 7510m" in decision.resources.cpu.notes


def test_requests_are_never_reduced():
    decision = compute_pod_decision(build_pod("w"), *build_limited_pods(3755, 3755, request=3755), node=NODE)
    assert decision.reason is Reason.BELOW_MINIMUM


def test_slot_taken_beside_many_adjustable_shares():
    neighbours = [build_pool_pod(f"other-{index}", sidecar={}, pool="other", namespace="other") for index in range(7)]
    decision = compute_pod_decision(build_pool_pod("w", sidecar=EXPORT, started=False), *neighbours, node=NODE)
    assert decision.outcome is Outcome.REGISTER


@given(st.lists(st.integers(100, NODE_CPU - 1), min_size=1, max_size=8), st.integers(1, 5))
def test_workers_always_start_beside_small_requests(limits, worker_count):
    workers = [build_pod(f"w{index}") for index in range(worker_count)]
    decision = compute_pod_decision(*workers, *build_limited_pods(*limits), node=NODE)
    assert decision.outcome is Outcome.REGISTER
    if decision.resources.cpu.overcommitted_limits:
        assert decision.capacity.cpu >= NODE_CPU // (worker_count + len(limits))
    else:
        assert decision.capacity.cpu == (NODE_CPU - sum(limits)) // worker_count
