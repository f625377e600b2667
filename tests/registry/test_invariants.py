"""The registry's invariants, checked after registration step of thousands of seeded simulations."""

from contextlib import contextmanager

import msgspec
import pytest

from capacity_agent.core.model.decision import Outcome
from capacity_agent.core.model.worker_status import WorkerState
from capacity_agent.registry.state import node_state
from capacity_agent.registry.state import worker_status_builder as status_module
from capacity_agent.registry.state.cluster_node_state import ClusterNodeState
from tests.registry.seeds import run_with_seeds
from tests.registry.simulation import NODES, Simulation

SEED_COUNT = 2000
STEP_COUNT = 40


def get_statuses(simulation):
    return {key: status for node in simulation.cluster_cache.nodes.values() for key, status in node.statuses.items()}


def has_overcommitted_limits(simulation, node):
    """Return whether the workers' limits leave a worker without one less than its request, or than 10m."""
    node_cpu = simulation.watched_node_cpu[node]
    required_cpu = 0
    for pod_spec in simulation.watched_pod_specs.values():
        if pod_spec.node != node:
            continue
        if not pod_spec.worker:
            required_cpu += pod_spec.request
        elif 0 < pod_spec.limit < node_cpu:
            required_cpu += pod_spec.limit
        else:
            required_cpu += max(pod_spec.request, 10)
    return required_cpu > node_cpu


def takes_vacant_slot(simulation, node, key):
    """Return whether worker `key` has a slot on `node` beside another worker that has one."""
    workers = simulation.cluster_cache.nodes[node].view.workers
    holder_keys = {worker.key for worker in workers if worker.slots and not worker.waiting}
    return key in holder_keys and len(holder_keys) > 1


def check_no_double_counting(simulation, newly_fixed=None):
    """Check that the shares on each node fit beside the limits and fixed shares that the registry has seen.

    Where the limits are overcommitted, each counts as its request, or as the largest fair share if that is more.
    A worker gets a vacant slot even if other pods have requested it.
    """
    if not simulation.cluster_cache.synced:
        return
    statuses = get_statuses(simulation)
    for node in NODES:
        shareable_cpu = simulation.watched_node_cpu[node]
        shares = []
        limits = []
        ignores_other_pods = newly_fixed and takes_vacant_slot(simulation, node, newly_fixed)
        for pod_spec in simulation.watched_pod_specs.values():
            status = statuses.get(pod_spec.name)
            if pod_spec.node != node or (status is None and ignores_other_pods):
                continue
            registration = simulation.cluster_cache.registrations.get(pod_spec.name)
            if status is None or status.state is WorkerState.REFUSED:
                assert status is None or status.capacity.cpu == 0
                shareable_cpu -= pod_spec.request
            elif 0 < pod_spec.limit < simulation.watched_node_cpu[node]:
                assert status.capacity.cpu <= pod_spec.limit, f"{node} is counted twice"
                limits.append((status.capacity.cpu if registration else pod_spec.limit, pod_spec.request))
            elif registration and registration.fixed_share.cpu is not None and pod_spec.name != newly_fixed:
                shareable_cpu -= status.capacity.cpu
            else:
                shares.append((status.capacity.cpu, pod_spec.request))
        if has_overcommitted_limits(simulation, node):
            fair_share = max((share for share, request in shares if share > request), default=0)
            shareable_cpu -= sum(min(limit, max(request, fair_share)) for limit, request in limits)
        else:
            shareable_cpu -= sum(limit for limit, _ in limits)
        within_requests = all(share <= request for share, request in shares)
        assert within_requests or sum(share for share, _ in shares) <= shareable_cpu, f"{node} is counted twice"


def compute_shares_without_registration(simulation, key):
    """Return the CPU of registration other worker on the node of worker `key`, as if `key` had never registered."""
    original = simulation.cluster_cache.nodes[simulation.watched_pod_specs[key].node]
    copy = ClusterNodeState(original.name)
    copy.node = original.node
    copy.pods = original.pods
    copy.registrations = dict(original.registrations)
    copy.registrations.pop(key, None)
    copy.rebuild_view({})
    # A neighbor with --workers-per-node also reserves shares for absent workers, so a fixed share may shrink it.
    excluded_keys = {key}
    excluded_keys.update(other for other, entry in copy.registrations.items() if entry.request.policy.workers_per_node)
    return {other: status.capacity.cpu for other, status in copy.statuses.items() if other not in excluded_keys}


@contextmanager
def check_call(simulation, request):
    cluster_cache = simulation.cluster_cache
    key = request.identity.key
    old = cluster_cache.registrations.get(key)
    old_statuses = get_statuses(simulation)
    try:
        yield
    except Exception:
        assert cluster_cache.registrations.get(key) == old, "a failed call changed the registration"
        assert get_statuses(simulation) == old_statuses, "a failed call changed a status"
        raise
    new = cluster_cache.registrations[key]
    assert cluster_cache.synced or new == old
    if cluster_cache.has_outage:
        assert new.granted.cpu <= (old.granted.cpu if old else 0), "a grant grew during an outage"
    if old and old.request.instance.id != new.request.instance.id:
        assert new.epoch == old.epoch + 1
        assert request.instance.epoch is None, "an earlier sidecar instance overwrote a later one"
    elif old:
        assert new.request.sequence >= old.request.sequence
    if new == old or not new.admitted:  # A refused worker is counted as an ordinary pod.
        return
    if new.fixed_share.cpu is not None and not (old and old.fixed_share.cpu is not None):
        check_no_double_counting(simulation, newly_fixed=key)
        if takes_vacant_slot(simulation, request.identity.node, key):
            return  # The slot may oversell the node, which leaves less for the shares that can shrink.
    check_neighbors_keep_shares(simulation, request.identity, old_statuses)


def check_neighbors_keep_shares(simulation, identity, old_statuses):
    # A worker that waits for a slot counts against a share that can shrink, but not against another slot.
    if any(worker.waiting for worker in simulation.cluster_cache.nodes[identity.node].view.workers):
        return
    statuses = get_statuses(simulation)
    for key, share in compute_shares_without_registration(simulation, identity.key).items():
        assert statuses[key].capacity.cpu >= min(share, old_statuses[key].capacity.cpu), "a request shrank a neighbor"


def check_convergence(simulation):
    simulation.sync()
    simulation.now += 60
    for _ in range(12):
        if not simulation.run_all_sidecars():
            break
    else:
        pytest.fail("the sidecars do not converge")
    statuses = get_statuses(simulation)
    for name, sidecar in simulation.sidecars.items():
        assert sidecar.session.current_decision.capacity == statuses[name].capacity
        assert statuses[name].available == (sidecar.session.current_decision.outcome is Outcome.REGISTER)


def run_simulation(seed):
    simulation = Simulation(seed, check_call)
    for _ in range(3):
        simulation.add_pod()
    for _ in range(STEP_COUNT):
        simulation.step()
        check_no_double_counting(simulation)
        assert simulation.database == {
            key: msgspec.json.encode(registration)
            for key, registration in simulation.cluster_cache.registrations.items()
        }
    check_convergence(simulation)


def test_invariants_hold_in_random_event_orders():
    run_with_seeds(run_simulation, range(SEED_COUNT))


def test_invariant_checks_detect_missing_clamp(monkeypatch):
    monkeypatch.setattr(status_module, "min_resources", lambda registered, allowed: registered)
    with pytest.raises(AssertionError, match="is counted twice"):
        list(map(run_simulation, range(1, 20)))


def test_pod_event_rebuilds_only_changed_node(monkeypatch):
    simulation = Simulation(0, check_call)
    rebuilt_nodes = []
    rebuild_view = node_state.NodeState.rebuild_view
    for _ in range(40):
        simulation.add_pod()
    simulation.sync()

    def record_rebuild(self, *args):
        rebuilt_nodes.append(self.name)
        return rebuild_view(self, *args)

    monkeypatch.setattr(node_state.NodeState, "rebuild_view", record_rebuild)
    pod_spec = simulation.pod_specs["p1"]
    simulation.cluster_cache.update_pods([(pod_spec.name, pod_spec.build_pod())])
    simulation.sync()
    assert rebuilt_nodes == []
    simulation.cluster_cache.update_pods([(pod_spec.name, None)])
    assert rebuilt_nodes == [pod_spec.node]
