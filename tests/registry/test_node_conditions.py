"""The registry and real sidecar sessions, with overcommitted limits, a smaller host, and gVisor."""

import pytest
from msgspec.structs import replace

from capacity_agent.bookings.placement.available_workers import get_node_capacity
from capacity_agent.core.model.decision import Delivery, ObservedResources, Outcome, Policy
from capacity_agent.core.resources.amounts import ResourcePair
from tests.core.decision_helpers import read_pod
from tests.registry.simulation import PodSpec, Sidecar, Simulation
from tests.support.builders import build_pod

SMALL_HOST = ObservedResources(reported=ResourcePair(3000, None))


@pytest.fixture
def simulation():
    """A registry whose node states 8000m."""
    return Simulation(seed=0)


def add_workers(simulation, names, policy=None, *, observed=None, request=0, limit=0):
    for name in names:
        simulation.pod_specs[name] = PodSpec(name=name, node="node-a", worker=True, request=request, limit=limit)
        sidecar = Sidecar(simulation.pod_specs[name], policy or Policy())
        sidecar.session.update_inputs(sidecar.session.identity, observed or ObservedResources())
        simulation.sidecars[name] = sidecar
    simulation.sync()


def converge_sidecars(simulation):
    for _ in range(4):
        simulation.run_all_sidecars()


def get_cpu_capacities(simulation, names):
    return [simulation.cluster_cache.get_status(name).capacity.cpu for name in names]


@pytest.mark.parametrize("policy", [Policy(), Policy(fixed=True, workers_per_node=4)])
def test_shares_granted_beside_overcommitted_limits(simulation, policy):
    add_workers(simulation, "ab", request=100, limit=5000)
    add_workers(simulation, "vw", policy)
    converge_sidecars(simulation)
    assert get_cpu_capacities(simulation, "abvw") == [5000, 5000, 2000, 2000]
    assert not simulation.cluster_cache.get_status("w").oversold
    assert get_node_capacity(simulation.cluster_cache.nodes["node-a"]).cpu == 8000


@pytest.mark.parametrize("policy", [Policy(), Policy(fixed=True, workers_per_node=3)])
def test_workers_divide_smaller_host(simulation, policy):
    add_workers(simulation, "uvw", policy, observed=SMALL_HOST)
    converge_sidecars(simulation)
    assert get_cpu_capacities(simulation, "uvw") == [1000, 1000, 1000]


def test_share_of_host_shrinks_before_sidecar_reacts(simulation):
    add_workers(simulation, "w", observed=SMALL_HOST)
    converge_sidecars(simulation)
    add_workers(simulation, "v", observed=SMALL_HOST)
    assert get_cpu_capacities(simulation, "w") == [1500]


def test_reported_host_does_not_shrink_neighbour(simulation):
    add_workers(simulation, "v", observed=SMALL_HOST)
    add_workers(simulation, "w")
    converge_sidecars(simulation)
    assert get_cpu_capacities(simulation, "vw") == [1500, 4000]


def test_reported_host_does_not_raise_own_share(simulation):
    """On a host of 7000m the limit would be overcommitted, and the share 3500m."""
    add_workers(simulation, "a", request=100, limit=6999)
    add_workers(simulation, "w", observed=ObservedResources(reported=ResourcePair(7000, None)))
    converge_sidecars(simulation)
    assert get_cpu_capacities(simulation, "w") == [1001]


def test_full_host_has_no_free_slot(simulation):
    policy = Policy(fixed=True, workers_per_node=1)
    add_workers(simulation, "v", policy, observed=SMALL_HOST)
    converge_sidecars(simulation)
    add_workers(simulation, "w", policy, observed=SMALL_HOST)
    converge_sidecars(simulation)
    assert simulation.sidecars["w"].session.current_decision.outcome is Outcome.WAIT


def test_unenforced_limits_reach_sidecar_and_status(simulation):
    add_workers(simulation, "w")
    limits = {"cpu": "1", "memory": "1Gi"}
    pod = read_pod(build_pod("w", limits=limits, runtimeClassName="gvisor", initContainers=[{"name": "setup"}]))
    simulation.cluster_cache.update_pods([("w", replace(pod, uid="w"))])
    converge_sidecars(simulation)
    assert simulation.sidecars["w"].session.current_decision.delivery is Delivery.UNENFORCED_LIMITS
    assert simulation.cluster_cache.get_status("w").delivery is Delivery.UNENFORCED_LIMITS
