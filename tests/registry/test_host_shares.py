"""Outside Kubernetes, delivered shares fit their nested cgroups and cpusets in any order of events."""

from capacity_agent.core.model.decision import CgroupLimit, ObservedResources, Outcome, Policy
from capacity_agent.core.model.identity import Host, Identity
from capacity_agent.core.resources.amounts import ResourcePair
from capacity_agent.registry.state.cluster_cache import ClusterCache
from capacity_agent.registry.storage.journal import Journal
from capacity_agent.sidecar.session import Mode, Session
from tests.registry.seeds import run_with_seeds
from tests.registry.simulation import Simulation

SEED_COUNT = 100
STEP_COUNT = 60
LIMITS = {"slice": 4000, "a": 3000, "b": 1000}
CGROUPS = [(), ("slice",), ("a", "slice"), ("b", "slice")]
CPUSETS = {"0-7": 8000, "0-1": 2000}
POLICIES = [
    Policy(),
    Policy(fixed=True),
    Policy(workers_per_node=2, fixed=True),
    Policy(workers_per_node=5, fixed=True),
]


class HostSidecar:
    def __init__(self, name, *, cgroups, cpuset, policy):
        cgroup_limits = [(cgroup, LIMITS[cgroup]) for cgroup in cgroups]
        cgroup_id, limit = cgroup_limits[0] if cgroups else ("", None)
        host = Host(
            allocatable=ResourcePair(8000, 2**40),
            limit=ResourcePair(limit, 2**30),
            cgroup_id=ResourcePair(cgroup_id, name),
            cpuset=cpuset,
            parent_cgroups=ResourcePair(tuple(cgroup_limits[1:]), ()),
        )
        observed = ObservedResources(
            cgroup=ResourcePair(CgroupLimit(limit or "max", shared_limit=CPUSETS[cpuset]), CgroupLimit(2**30))
        )
        self.session = Session(Identity("machine", name, host=host), observed, Mode(policy))
        self.policy = policy
        self.cgroups = cgroups
        self.cpuset = cpuset
        self.stream = None
        self.view_stream = None

    @property
    def delivered_cpu(self):
        return self.session.current_decision.capacity.cpu if self.session.current_decision else 0


class HostSimulation(Simulation):
    def __init__(self, seed):
        super().__init__(seed)
        self.now = 60

    def restart_registry(self):
        self.journal = Journal()
        self.cluster_cache = ClusterCache(
            journal=self.journal, in_cluster=False, grace_seconds=30, clock=lambda: self.now
        )

    def sync(self):
        pass

    def step(self):
        self.random.choice(
            [self.run_sidecar] * 8 + [self.add_worker, self.add_worker, self.break_stream, self.redeliver_request]
        )()
        for name, sidecar in list(self.sidecars.items()):
            decision = sidecar.session.current_decision
            if decision and decision.outcome is Outcome.REFUSE:
                self.disconnect(self.sidecars.pop(name))
                self.sent_requests = []

    def add_worker(self):
        self.pod_count += 1
        name = f"w{self.pod_count}"
        cgroups = self.random.choice(CGROUPS)
        cpuset = self.random.choice(list(CPUSETS))
        self.sidecars[name] = HostSidecar(name, cgroups=cgroups, cpuset=cpuset, policy=self.random.choice(POLICIES))

    def check_shares(self, sidecars):
        for cgroup_id, limit in LIMITS.items():
            assert sum(sidecar.delivered_cpu for sidecar in sidecars if cgroup_id in sidecar.cgroups) <= limit, (
                f"{cgroup_id} is overcommitted"
            )
        assert sum(sidecar.delivered_cpu for sidecar in sidecars if sidecar.cpuset == "0-1") <= 2000, (
            "the cpuset is overcommitted"
        )
        assert sum(sidecar.delivered_cpu for sidecar in sidecars if not sidecar.cgroups) <= 8000, (
            "the machine is overcommitted"
        )


def run_simulation(seed):
    simulation = HostSimulation(seed)
    for _ in range(STEP_COUNT):
        simulation.step()
        simulation.check_shares([sidecar for sidecar in simulation.sidecars.values() if sidecar.policy.fixed])
    for _ in range(12):
        active_sidecars = simulation.run_all_sidecars()
    assert not active_sidecars, "the sidecars never settle"
    simulation.check_shares(list(simulation.sidecars.values()))


def test_shares_fit_cgroups_and_cpusets():
    run_with_seeds(run_simulation, range(SEED_COUNT))
