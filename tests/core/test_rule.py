"""Each step of the rule, on a node of 8 CPUs and 16Gi."""

import pytest

from capacity_agent.core.model.decision import CgroupLimit, ObservedResources, OnUnlimited, Outcome, Reason
from capacity_agent.core.resources.amounts import ResourcePair
from tests.core.decision_helpers import compute_pod_decision
from tests.support.builders import build_container, build_node, build_pod

GI = 2**30
UNLIMITED = CgroupLimit("max")


def compute_cpu_decision(*pods, **options):
    """Return the CPU decision for the first of `pods`."""
    return compute_pod_decision(*pods, **options).resources.cpu


def build_observed_cgroup(cpu=UNLIMITED, memory=UNLIMITED):
    return ObservedResources(cgroup=ResourcePair(cpu, memory))


def build_resize_fields(desired, applied, reason=None):
    """Return the `build_pod` arguments for a resize of requests and limits from `applied` to `desired`."""
    status = {"containerStatuses": [{"name": "worker", "resources": {"requests": applied, "limits": applied}}]}
    status["conditions"] = [{"type": "PodResizePending", "status": "True", "reason": reason}] if reason else []
    return {"requests": desired, "limits": desired, "status": status}


def build_log_sidecar():
    return build_container("log", {"cpu": "100m"}, restartPolicy="Always")


def mark_terminating(pod):
    pod["metadata"]["deletionTimestamp"] = "2027-01-01T00:00:00Z"
    return pod


def test_resources_evaluated_independently():
    cpu, memory = compute_pod_decision(build_pod("w", limits={"memory": "1Gi"}), build_pod("v")).resources
    assert cpu.value == 4000
    assert cpu.source == "node_share"
    assert memory.value == GI
    assert memory.source == "container_limit"


@pytest.mark.parametrize("limit", ["0", "8", "64"])
def test_ineffective_limit_is_node_wide(limit):
    cpu = compute_cpu_decision(build_pod("w", limits={"cpu": limit}), build_pod("v"))
    assert cpu.value == 4000
    assert cpu.source == "node_share"


def test_overcommitted_limits_kept_with_warning():
    decision = compute_pod_decision(*(build_pod(name, limits={"cpu": "7999m", "memory": "1Gi"}) for name in "wv"))
    assert decision.capacity.cpu == 7999
    assert decision.warning
    assert "the workers' limits total 15998m, more than the node's 8000m" in decision.resources.cpu.notes


@pytest.mark.parametrize(("desired", "applied"), [("1", "3"), ("3", "1")])
def test_resize_uses_lower_limit(desired, applied):
    cpu = compute_cpu_decision(build_pod("w", **build_resize_fields({"cpu": desired}, {"cpu": applied})))
    assert cpu.value == 1000
    assert cpu.source == "container_limit"


@pytest.mark.parametrize(("reason", "expected_share"), [("Deferred", 2000), ("Infeasible", 7000)])
def test_resizing_pod_request_matches_scheduler(reason, expected_share):
    resizing_pod = build_pod("o", worker=False, **build_resize_fields({"cpu": "6"}, {"cpu": "1"}, reason))
    assert compute_cpu_decision(build_pod("w"), resizing_pod).value == expected_share


def test_pod_limit_excludes_other_running_containers():
    init_containers = [build_log_sidecar(), build_container("setup", {"cpu": "1"})]
    cpu = compute_cpu_decision(build_pod("w", resources={"limits": {"cpu": "2"}}, initContainers=init_containers))
    assert cpu.value == 1900
    assert cpu.source == "pod_limit"


@pytest.mark.parametrize(
    ("limit", "cgroup_limit", "expected_value", "expected_source"),
    [
        ("417m", 420, 417, "container_limit"),
        ("417m", 407, 417, "container_limit"),
        ("417m", 406, 406, "cgroup"),
        ("2", "max", 2000, "container_limit"),
        ("2", None, 2000, "container_limit"),
        ("0", 250, 250, "cgroup"),
        ("0", 8000, 8000, "node_share"),
    ],
)
def test_cgroup_limit_applies_beyond_rounding(limit, cgroup_limit, expected_value, expected_source):
    observed = build_observed_cgroup(CgroupLimit(cgroup_limit))
    cpu = compute_cpu_decision(build_pod("w", limits={"cpu": limit}), observed=observed)
    assert cpu.value == expected_value
    assert cpu.source == expected_source


def test_cgroup_rounding_causes_no_warning():
    observed = build_observed_cgroup(CgroupLimit(420), CgroupLimit(10**9 // 4096 * 4096))
    decision = compute_pod_decision(build_pod("w", limits={"cpu": "417m", "memory": "1G"}), observed=observed)
    assert decision.capacity == (417, 10**9)
    assert not decision.warning


def test_shared_limit_caps_shareable_capacity():
    observed = build_observed_cgroup(
        cpu=CgroupLimit("max", shared_limit=4000), memory=CgroupLimit("max", shared_limit=16 * GI + (100 << 20))
    )
    decision = compute_pod_decision(build_pod("w"), build_pod("v"), observed=observed)
    assert decision.capacity == (2000, 8 * GI)
    assert decision.resources.cpu.node_wide
    assert decision.resources.memory.node_wide


def test_request_policy():
    on_unlimited = ResourcePair(OnUnlimited.REQUEST, OnUnlimited.DIVIDE)
    cpu = compute_cpu_decision(build_pod("w", requests={"cpu": "300m"}), on_unlimited=on_unlimited)
    assert cpu.value == 300
    assert cpu.source == "request"
    assert compute_pod_decision(build_pod("w"), on_unlimited=on_unlimited).reason is Reason.NO_REQUEST


def test_refuse_policy():
    on_unlimited = ResourcePair(OnUnlimited.REFUSE, OnUnlimited.DIVIDE)
    assert (
        compute_pod_decision(build_pod("w", limits={"cpu": "1"}), on_unlimited=on_unlimited).outcome is Outcome.REGISTER
    )
    refusal = compute_pod_decision(build_pod("w"), on_unlimited=on_unlimited)
    assert refusal.reason is Reason.NODE_WIDE
    assert refusal.resources.cpu.value is None
    assert refusal.resources.memory.value == 16 * GI


def test_shareable_capacity_excludes_reservations():
    cpu = compute_cpu_decision(
        build_pod("w", initContainers=[build_log_sidecar()], overhead={"cpu": "50m"}),
        build_pod("other-namespace", namespace="other"),
        mark_terminating(build_pod("terminating")),
        build_pod("limited", limits={"cpu": "2"}),
        build_pod("daemon", worker=False, requests={"cpu": "850m"}, limits={"cpu": "4"}),
        build_pod("completed", status={"phase": "Succeeded"}),
        build_pod("other-node", node="node-b"),
    )
    assert cpu.other_pods == 850
    assert cpu.overhead == 150
    assert cpu.undivided == 2000
    assert cpu.reserved == 3000
    assert cpu.workers == 3
    assert cpu.value == 1666


def test_request_above_fair_share_kept():
    pods = [build_pod("large", requests={"cpu": "5"}), build_pod("w"), build_pod("v", requests={"cpu": "1"})]
    shares = [compute_cpu_decision(*pods[index:], *pods[:index]).value for index in range(len(pods))]
    assert shares == [5000, 1500, 1500]


def test_workers_per_node_adds_copies_of_pod():
    worker = build_pod("w", initContainers=[build_log_sidecar()])
    cpu = compute_cpu_decision(worker, build_pod("limited", limits={"cpu": "2"}), workers_per_node=4)
    assert cpu.value == (8000 - 2000 - 300) // 3


def test_workers_per_node_below_worker_count_ignored():
    assert compute_cpu_decision(*map(build_pod, "wvut"), workers_per_node=2).value == 2000


def test_fixed_share_requires_slot_count():
    assert compute_pod_decision(build_pod("w"), fixed=True).reason is Reason.FIXED_SHARE
    assert compute_pod_decision(build_pod("w"), fixed=True, workers_per_node=8).capacity == (1000, 2 * GI)
    assert compute_pod_decision(build_pod("w", limits={"cpu": "1", "memory": "1Gi"}), fixed=True).capacity == (1000, GI)


def test_below_minimum_refusal_lists_largest_consumer():
    decision = compute_pod_decision(build_pod("w"), build_pod("large", worker=False, requests={"cpu": "7995m"}))
    assert decision.outcome is Outcome.REFUSE
    assert decision.reason is Reason.BELOW_MINIMUM
    assert "its share is 5m" in decision.cause
    assert "default/large 7995m" in decision.cause


def test_worker_waits_for_terminating_pod():
    decision = compute_pod_decision(
        build_pod("w"), mark_terminating(build_pod("large", worker=False, requests={"cpu": "8"}))
    )
    assert decision.outcome is Outcome.WAIT
    assert decision.reason is Reason.TERMINATING_PODS
    assert "default/large" in decision.cause


def test_wrong_divisor_reported():
    observed = ObservedResources(reported=ResourcePair(4, 16 * GI))
    decision = compute_pod_decision(build_pod("w"), node=build_node(cpu="3510m", memory="16Gi"), observed=observed)
    assert decision.reason is Reason.UNUSABLE_INPUT
    assert "cpu_limit_milli holds 4 where 3510 is expected" in decision.cause
