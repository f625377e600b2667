"""Workers in nested cgroups and cpusets outside Kubernetes, on a machine with 16 CPUs."""

from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from capacity_agent.core.allocation import max_min_fairness
from capacity_agent.core.allocation.evaluation_context import EvaluationContext
from capacity_agent.core.allocation.node_allocator import NodeAllocator
from capacity_agent.core.messages.decision_messages import format_decision
from capacity_agent.core.model.decision import ObservedResources, Policy, Reason
from capacity_agent.core.model.identity import Host, Identity, build_host_worker
from capacity_agent.core.model.node_view import WorkerPodInfo, assemble_node_view
from capacity_agent.core.resources.amounts import CPU, MEMORY, ResourcePair
from capacity_agent.core.rule import compute_decision

MACHINE = ResourcePair(16_000, 2**34)


def build_workers(limits, paths, cpusets=()):
    """Return a worker for each of `paths`, in which each character is one cgroup. `limits` maps a path to its limit."""
    workers = []
    for index, path in enumerate(paths):
        ancestors = [path[:depth] for depth in range(len(path), 0, -1)]
        cgroups = [(ancestor, limits[ancestor]) for ancestor in ancestors if ancestor in limits]
        tightest_cgroup = min(reversed(cgroups), key=lambda cgroup: cgroup[1], default=None)
        cgroup_id, limit = tightest_cgroup or ("", None)
        parent_cgroups = tuple(cgroups[cgroups.index(tightest_cgroup) + 1 :]) if tightest_cgroup else ()
        host = Host(
            allocatable=MACHINE,
            limit=ResourcePair(limit, None),
            cgroup_id=ResourcePair(cgroup_id, ""),
            cpuset=cpusets[index] if cpusets else "",
            parent_cgroups=ResourcePair(parent_cgroups, ()),
        )
        workers.append(build_host_worker(Identity("machine", f"w{index}", host=host), host))
    return workers


def build_allocator(workers):
    return NodeAllocator(assemble_node_view("machine", MACHINE, workers, other_pods=[]))


def compute_shares(limits, paths, cpusets=()):
    workers = build_workers(limits, paths, cpusets)
    allocator = build_allocator(workers)
    return [allocator.get_capacity(CPU, worker) for worker in workers]


def compute_fixed_share_decision(worker, other_worker, *, running=False):
    context = EvaluationContext(
        worker=worker,
        pod_info=WorkerPodInfo(worker.key),
        observed=ObservedResources(),
        policy=Policy(fixed=True),
        running=running,
    )
    return compute_decision(build_allocator([worker, other_worker]), context)


def test_child_cgroups_share_parent_limit():
    assert compute_shares({"s": 4000, "sa": 3000}, ["sa", "sb"]) == [2000, 2000]
    assert compute_shares({"s": 4000, "sa": 3000, "sb": 3000}, ["sa", "sb"]) == [2000, 2000]


def test_unused_parent_capacity_redistributed():
    assert compute_shares({"s": 4000, "sa": 500}, ["sa", "sa", "sb", "x"]) == [250, 250, 3500, 12_000]
    assert compute_shares({"s": 4000, "sa": 3000}, ["sa", "x"]) == [3000, 13_000]


PATHS = st.text("ab", min_size=1, max_size=3)


@settings(max_examples=300)
@given(st.dictionaries(PATHS, st.integers(100, 7000)), st.lists(PATHS, min_size=1, max_size=8))
def test_cgroup_shares_feasible_and_maximal(limits, paths):
    shares = compute_shares(limits, paths)
    allocated = {
        cgroup: sum(share for share, path in zip(shares, paths, strict=True) if path.startswith(cgroup))
        for cgroup in limits
    }
    assert all(allocated[cgroup] <= limit for cgroup, limit in limits.items())
    assert sum(shares) <= MACHINE.cpu
    for path in paths:
        unallocated = [limit - allocated[cgroup] for cgroup, limit in limits.items() if path.startswith(cgroup)]
        assert min(unallocated, default=0) < len(paths)


@pytest.mark.parametrize(
    ("limits", "cpusets", "expected"),
    [
        ({"a": 3000, "b": 3000}, ["0-1", "0-1", "0-15"], [1000, 1000, 10_000]),
        ({"a": 500}, ["0-1", "0,1", "0-15"], [500, 1500, 14_000]),
        ({}, ["0-3", "0-1", "8"], [2000, 2000, 1000]),
        ({}, ["0-2", "1-3", "0-15"], [2000, 2000, 12_000]),
        ({"a": 9000, "b": 9000, "c": 9000}, ["0-15"] * 3, [9000] * 3),
    ],
)
def test_workers_share_cpuset(limits, cpusets, expected):
    assert compute_shares(limits, "abc", cpusets) == expected


@given(
    st.dictionaries(PATHS, st.integers(100, 7000)),
    st.lists(st.tuples(PATHS, st.sampled_from(["0", "0-1", "2-3", "0-3", "0-15"])), min_size=1, max_size=8),
)
def test_shares_fit_cpusets_and_cgroups(limits, placements):
    paths, cpusets = zip(*placements, strict=True)
    results = list(zip(compute_shares(limits, paths, cpusets), paths, cpusets, strict=True))
    for cgroup, limit in limits.items():
        assert sum(share for share, path, _ in results if path.startswith(cgroup)) <= limit
    for capacity, subsets in [(1000, {"0"}), (2000, {"0", "0-1"}), (2000, {"2-3"}), (4000, {"0", "0-1", "2-3", "0-3"})]:
        assert sum(share for share, _, cpuset in results if cpuset in subsets) <= capacity


@pytest.mark.parametrize(
    ("existing_share", "expected_share", "expected_reason"),
    [(3000, 1000, None), (3200, 800, None), (3500, 0, Reason.NO_SLOT)],
)
def test_fixed_share_limited_by_parent_remainder(existing_share, expected_share, expected_reason):
    new_worker, existing_worker = build_workers({"s": 4000, "sa": 1000, "sb": 3500}, ["sa", "sb"])
    existing_worker = existing_worker.with_fixed_share(CPU, existing_share)
    new_worker = new_worker.with_resource(MEMORY, replace(new_worker.resources.memory, limit=2**30, cgroup_id="sa"))
    decision = compute_fixed_share_decision(new_worker, existing_worker)
    assert decision.capacity.cpu == expected_share
    assert decision.reason == expected_reason


def test_host_allocation_cost_linear(monkeypatch):
    get_fair_share = Mock(wraps=max_min_fairness.SharedLimit.fair_share.fget)
    monkeypatch.setattr(max_min_fairness.SharedLimit, "fair_share", property(get_fair_share))
    paths = [f"s{chr(256 + index)}" for index in range(1000)]
    limits = {path: 5 + index % 30 for index, path in enumerate(paths)}
    # The parent's limit was just lowered, and the last worker still reports the old value.
    workers = build_workers(limits | {"s": 15_000}, paths)[:-1] + build_workers(limits | {"s": 15_500}, paths)[-1:]
    allocator = build_allocator(workers)
    shares = [allocator.get_capacity(CPU, worker) for worker in workers]
    assert 14_000 < sum(shares) <= 15_000
    assert 0 < get_fair_share.call_count < 20 * len(paths)


def test_new_cgroup_oversells_fully_allocated_machine():
    existing_worker, new_worker = build_workers({"a": 3000}, ["x", "a"])
    existing_worker = existing_worker.with_fixed_share(CPU, 16_000)
    decision = compute_fixed_share_decision(existing_worker, new_worker, running=True)
    message = format_decision(decision, "machine")
    assert message.endswith("oversold by 3000m CPU: restart its workers to recompute their shares")
