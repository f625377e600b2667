"""A Node that states 16 CPUs and 32Gi whatever its host has, as vCluster's do by default."""

import pytest

from capacity_agent.core.model.decision import ObservedResources
from capacity_agent.core.resources.amounts import ResourcePair
from tests.core.decision_helpers import compute_pod_decision
from tests.support.builders import build_node, build_pod

GI = 2**30
NODE = build_node(cpu="16", memory="32Gi")
HOST = ResourcePair(4000, 8 * GI)


def decide_among_four(observed, **pod_fields):
    return compute_pod_decision(*(build_pod(name, **pod_fields) for name in "wxyz"), node=NODE, observed=observed)


@pytest.mark.parametrize(
    ("observed", "pod_fields"),
    [
        (ObservedResources(reported=HOST), {}),
        (ObservedResources(machine=HOST), {}),
        (ObservedResources(reported=HOST, machine=ResourcePair(5000, 9 * GI)), {}),
        (ObservedResources(reported=HOST), {"runtimeClassName": "gvisor"}),
        (ObservedResources(machine=HOST), {"runtimeClassName": "nvidia"}),
        (ObservedResources(machine=HOST), {"limits": {"cpu": "64", "memory": "1Ti"}}),
    ],
)
def test_workers_divide_smaller_host(observed, pod_fields):
    decision = decide_among_four(observed, **pod_fields)
    assert decision.capacity == (1000, 2 * GI)
    assert decision.host_capacity == HOST


def test_requests_of_other_pods_subtracted_from_host():
    other_pod = build_pod("other", worker=False, requests={"cpu": "1"})
    decision = compute_pod_decision(build_pod("w"), other_pod, node=NODE, observed=ObservedResources(reported=HOST))
    assert decision.capacity.cpu == 3000


def test_larger_host_ignored():
    decision = decide_among_four(ObservedResources(reported=ResourcePair(64_000, 256 * GI)))
    assert decision.capacity == (4000, 8 * GI)


def test_vm_of_pod_not_divided():
    decision = decide_among_four(ObservedResources(machine=ResourcePair(1000, 2 * GI)), runtimeClassName="kata-qemu")
    assert decision.capacity == (1000, 2 * GI)
    assert decision.host_capacity == (0, 0)


def test_own_limits_not_taken_for_host():
    limits = ResourcePair(2000, GI)
    decision = decide_among_four(ObservedResources(reported=limits), limits={"cpu": "2", "memory": "1Gi"})
    assert decision.capacity == limits
