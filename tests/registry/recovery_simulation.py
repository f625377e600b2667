"""A simulation in which nodes are replaced, policies change, and the database is lost or restored.

Its checks read only the shares that the sidecars delivered, and never the registry's reports.
"""

from msgspec.structs import replace

from capacity_agent.core.model.decision import Outcome, Policy
from tests.core.decision_helpers import read_pod
from tests.registry.simulation import NODES, Sidecar, Simulation
from tests.support import builders

POLICIES = [Policy(), Policy(workers_per_node=3), *(Policy(workers_per_node=n, fixed=True) for n in (2, 2, 3, 8))]


class SidecarPodSpec:
    """A pod without limits, with the sidecar container, as the kubelet reports it."""

    def __init__(self, name, node, policy):
        self.name = name
        self.node = node
        self.started = False
        self.terminating = False
        self.exports = policy.fixed

    def build_pod(self):
        args = ["run", *(["--export", "/run/capacity"] if self.exports else [])]
        sidecar_container = builders.build_container("capacity-agent", restartPolicy="Always", args=args)
        status = {"containerStatuses": [{"name": "worker", "containerID": "c://1" if self.started else None}]}
        item = builders.build_pod(self.name, self.node, initContainers=[sidecar_container], status=status)
        item["metadata"] |= {"uid": self.name, "deletionTimestamp": "soon" if self.terminating else None}
        return read_pod(item)


class RecoverySimulation(Simulation):
    """Checks that fixed shares never change and always fit their node."""

    def __init__(self, seed):
        self.fixed_shares = {}  # the fixed share that each worker has read
        self.backups = [{}]
        super().__init__(seed)

    def run_steps(self, pod_count, step_count):
        """Add `pod_count` pods, and check after each of `step_count` steps. Finally restore_database all nodes."""
        for _ in range(pod_count):
            self.add_pod()
        for _ in range(step_count):
            self.step()
            self.check()
        self.node_cpu = dict.fromkeys(NODES, 8000)

    def step(self):
        events = (
            [self.run_sidecar] * 14 + [self.add_pod] * 3 + [self.sync] * 5 + [self.end_pod, self.restart_sidecar] * 2
        )
        events += [
            self.redeliver_request,
            self.break_stream,
            self.restart_registry,
            self.toggle_node,
            self.advance_clock,
        ]
        self.random.choice([*events, self.back_up_database, self.restore_database])()

    def add_pod(self):
        self.pod_count += 1
        name = f"p{self.pod_count}"
        policy = self.random.choice(POLICIES)
        if self.node_cpu:
            nodes = sorted(self.node_cpu)
            self.pod_specs[name] = SidecarPodSpec(name, self.random.choice(nodes[:1] * 3 + nodes), policy)
            self.sidecars[name] = Sidecar(self.pod_specs[name], policy)

    def end_pod(self, pod_spec=None):
        if pod_spec is None:
            pod_spec = self.choose_value(self.pod_specs)
            if pod_spec and self.random.random() < 0.5:
                pod_spec.terminating = True
                return
        if pod_spec:
            del self.pod_specs[pod_spec.name]
            self.disconnect(self.sidecars.pop(pod_spec.name))

    def toggle_node(self):
        """Add or delete a node. Kubernetes deletes a node's pods some time after the node."""
        name = self.random.choice(NODES)
        if self.node_cpu.pop(name, None) is None:
            self.node_cpu[name] = 8000
        elif self.random.random() < 0.5:
            self.sync()
            for pod_spec in [pod_spec for pod_spec in self.pod_specs.values() if pod_spec.node == name]:
                self.end_pod(pod_spec)

    def advance_clock(self):
        self.now += self.random.choice([1, 20, 86_400])

    def back_up_database(self):
        self.backups.append(dict(self.database))

    def restore_database(self):
        """Restore a random backup. The first backup is empty, which simulates a lost database."""
        self.database = dict(self.random.choice(self.backups))
        self.sent_requests = []
        self.restart_registry()

    def restart_sidecar(self, sidecar=None):
        """Restart a sidecar with its checkpoint, and with a random policy if it was admitted."""
        sidecar = sidecar or self.choose_value(self.sidecars)
        if sidecar is None:
            return
        self.disconnect(sidecar)
        pod_spec = self.pod_specs[sidecar.session.identity.name]
        decision = self.get_admitted_decision(sidecar)
        policy = replace(self.random.choice(POLICIES), fixed=sidecar.policy.fixed) if decision else sidecar.policy
        self.sidecars[pod_spec.name] = Sidecar(pod_spec, policy, decision)

    def is_superseded(self, session):
        registration = self.cluster_cache.registrations.get(session.identity.key)
        is_latest_instance = (
            registration
            and session.instance.epoch
            and registration.request.instance.id != session.instance.id
            and registration.epoch < session.instance.epoch
        )
        if is_latest_instance:
            assert self.sidecars[session.identity.name].stream, "the latest sidecar instance was rejected"
        return super().is_superseded(session)

    @staticmethod
    def get_admitted_decision(sidecar):
        decision = sidecar.session.current_decision
        return decision if decision and decision.outcome is Outcome.REGISTER else None

    def check(self):
        for name, sidecar in self.sidecars.items():
            if decision := self.get_admitted_decision(sidecar):
                self.pod_specs[name].started = True
                if decision.resources.cpu.fixed or name in self.fixed_shares:
                    assert self.fixed_shares.setdefault(name, decision.capacity.cpu) == decision.capacity.cpu, (
                        "a fixed share changed"
                    )
                    assert decision.capacity.cpu >= 10, "a worker started with less than 10m CPU"
        for node in NODES:
            shares = [
                self.fixed_shares.get(name, 0) for name, pod_spec in self.pod_specs.items() if pod_spec.node == node
            ]
            assert sum(shares) <= 8000, f"the workers of {node} have read {shares}"
