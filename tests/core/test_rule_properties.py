"""Properties of the allocation rule on random nodes."""

from hypothesis import given, settings
from hypothesis import strategies as st

from capacity_agent.audit.evaluator import SnapshotEvaluator
from capacity_agent.core.allocation.node_allocation import compute_fair_share
from capacity_agent.core.model.decision import Policy
from capacity_agent.core.resources.amounts import ResourcePair
from tests.core.decision_helpers import build_snapshot
from tests.support.builders import build_container, build_node, build_pod

AMOUNTS = st.one_of(st.just(0), st.integers(1, 3000))
POD_SPECS = st.fixed_dictionaries(
    {
        "worker": st.booleans(),
        "request": AMOUNTS,
        "limit": st.one_of(AMOUNTS, st.just(99_000)),
        "sidecar_request": st.sampled_from([0, 0, 50, 700]),
    }
)
ALLOCATABLE = st.integers(1, 20_000)
POD_SPEC_LISTS = st.lists(POD_SPECS, min_size=1, max_size=10)


def build_pods(pod_specs):
    return [
        build_pod(
            f"p{index}",
            worker=spec["worker"],
            requests={"cpu": f"{spec['request']}m"},
            limits={"cpu": f"{spec['limit']}m"},
            initContainers=[build_container("proxy", {"cpu": f"{spec['sidecar_request']}m"}, restartPolicy="Always")],
        )
        for index, spec in enumerate(pod_specs)
    ]


def compute_decisions(allocatable, pods, workers_per_node=0):
    """Return the decision of each worker, by pod name."""
    snapshot = build_snapshot(pods, build_node(cpu=f"{allocatable}m"))
    policy = Policy(workers_per_node=workers_per_node, minimum=ResourcePair(0, 0))
    evaluations = SnapshotEvaluator(snapshot, policy, "").evaluate_workers()
    return {evaluation.identity.name: evaluation.decision for evaluation in evaluations}


@settings(max_examples=300)
@given(ALLOCATABLE, POD_SPEC_LISTS)
def test_shares_feasible_and_maximal(allocatable, pod_specs):
    decisions = compute_decisions(allocatable, build_pods(pod_specs))
    shareable_capacity = allocatable
    shares = []
    requests = []
    limits = []
    for index, spec in enumerate(pod_specs):
        shareable_capacity -= spec["sidecar_request"]
        if not spec["worker"]:
            shareable_capacity -= spec["request"]
        elif 0 < spec["limit"] < allocatable:
            assert decisions[f"p{index}"].resources.cpu.value == spec["limit"]
            limits.append((spec["limit"], spec["request"]))
        else:
            shares.append(decisions[f"p{index}"].resources.cpu.value or 0)
            requests.append(spec["request"])
    required = sum(max(request, 10) for request in requests) + sum(limit for limit, _ in limits)
    if shares and required > shareable_capacity:
        # The limits are overcommitted, so each counts as a share between its request and itself.
        fair_share = min(decision.resources.cpu.level for decision in decisions.values())
        shares += [min(limit, max(fair_share, request)) for limit, request in limits]
        requests += [min(limit, request) for limit, request in limits]
    else:
        shareable_capacity -= sum(limit for limit, _ in limits)
    assert all(share >= request for share, request in zip(shares, requests, strict=True))
    assert sum(shares) <= max(0, shareable_capacity) or shares == requests
    assert not shares or sum(shares) + len(shares) > shareable_capacity


@given(ALLOCATABLE, POD_SPEC_LISTS, st.randoms(use_true_random=False))
def test_decisions_independent_of_pod_order(allocatable, pod_specs, random):
    pods = build_pods(pod_specs)
    shuffled_pods = random.sample(pods, len(pods))
    assert compute_decisions(allocatable, shuffled_pods) == compute_decisions(allocatable, pods)


@given(ALLOCATABLE, POD_SPEC_LISTS, st.integers(1, 20))
def test_workers_per_node_never_increases_share(allocatable, pod_specs, workers_per_node):
    pods = build_pods(pod_specs)
    default_decisions = compute_decisions(allocatable, pods)
    decisions = compute_decisions(allocatable, pods, workers_per_node)
    for name, default_decision in default_decisions.items():
        assert (decisions[name].resources.cpu.value or 0) <= (default_decision.resources.cpu.value or 0)


@given(st.integers(0, 200), st.lists(st.integers(0, 80), min_size=1, max_size=6))
def test_fair_share_matches_exhaustive_search(capacity, requests):
    feasible_shares = [
        share for share in range(capacity + 1) if sum(max(share, request) for request in requests) <= capacity
    ]
    expected_share = max(feasible_shares, default=0)
    fair_share = compute_fair_share(capacity, requests)
    for request in requests:
        assert max(fair_share, request) == max(expected_share, request)
