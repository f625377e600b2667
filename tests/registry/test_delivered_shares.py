"""The shares that sidecars deliver always fit their node, across node changes and database loss."""

import pytest

from capacity_agent.core.model.decision import Reason
from capacity_agent.core.model.node_view import Source
from tests.registry.recovery_simulation import RecoverySimulation
from tests.registry.seeds import run_with_seeds
from tests.registry.simulation import NODES

SEED_COUNT = 400
STEP_COUNT = 70


def run_simulation(seed):
    simulation = RecoverySimulation(seed)
    simulation.run_steps(3, STEP_COUNT)
    simulation.sync()
    simulation.now += 60
    for _ in range(12):
        active_sidecars = simulation.run_all_sidecars()
        simulation.check()
        if not active_sidecars:
            break
    assert not active_sidecars, "the sidecars never settle"
    for sidecar in simulation.sidecars.values():
        decision = sidecar.session.current_decision
        assert decision is None or decision.reason is not Reason.COUNTING, "a slot count is still pending"
    for node in NODES:
        decisions = [
            simulation.get_admitted_decision(sidecar)
            for name, sidecar in simulation.sidecars.items()
            if simulation.pod_specs[name].node == node
        ]
        shares = [
            decision.capacity.cpu
            for decision in decisions
            if decision and decision.resources.cpu.source is Source.NODE_SHARE
        ]
        assert sum(shares) <= 8000, f"the workers of {node} received {shares}"


@pytest.mark.parametrize("first_seed", range(0, SEED_COUNT, 200))
def test_delivered_shares_fit_node(first_seed):
    run_with_seeds(run_simulation, range(first_seed, first_seed + 200))
