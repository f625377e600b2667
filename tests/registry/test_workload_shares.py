"""The shares that workers read when workloads give the counts and the registry writes limits, in any event order."""

import pytest
from msgspec import Struct

from capacity_agent.core.allocation.set_limits import get_limits_to_write
from capacity_agent.core.model.decision import Outcome, Policy, Reason
from capacity_agent.core.model.slot_settings import SlotRecords
from capacity_agent.core.model.workload_spec import build_rolling_update_spec
from capacity_agent.core.resources.amounts import ResourcePair
from capacity_agent.registry.state.slots.namespace_state import PLACEMENT_TIMEOUT_SECONDS
from capacity_agent.registry.state.slots.replacement_planner import STUCK_SECONDS, ReplacementPlanner
from tests.core.decision_helpers import read_pod
from tests.registry.recovery_simulation import RecoverySimulation
from tests.registry.seeds import run_with_seeds
from tests.registry.simulation import NODES, Sidecar
from tests.support import builders

SEED_COUNT = 150
STEP_COUNT = 120


class WorkloadTemplate(Struct, frozen=True):
    kind: str
    args: list
    policy: Policy
    request: int = 0


TEMPLATES = {
    "files": WorkloadTemplate("ReplicaSet", ["--export", "/run"], Policy(fixed=True, exports=True)),
    "limits": WorkloadTemplate(
        "StatefulSet", ["--set-limits", "cpu"], Policy(set_limits=ResourcePair(True, False)), request=700
    ),
    "job": WorkloadTemplate("Job", ["--export", "/run"], Policy(fixed=True, exports=True), request=100),
    "adjustable": WorkloadTemplate("ReplicaSet", [], Policy()),
}
WRITTEN_LIMIT_FIELDS = {
    "manager": "capacity-agent",
    "subresource": "resize",
    "fieldsV1": {"f:spec": {"f:containers": {'k:{"name":"worker"}': {"f:resources": {"f:limits": {"f:cpu": {}}}}}}},
}


class WorkloadPodSpec:
    def __init__(self, name, node, workload_name):
        self.name = name
        self.node = node
        self.workload_name = workload_name
        self.placed = False
        self.started = False
        self.terminating = False
        self.limit = 0  # the CPU limit that the registry wrote
        self.own_limits = None

    def build_pod(self):
        template = TEMPLATES[self.workload_name]
        sidecar = builders.build_container("capacity-agent", restartPolicy="Always", args=["run", *template.args])
        item = builders.build_pod(
            self.name,
            self.node if self.placed else None,
            labels={"capacity-agent/workload": self.workload_name},
            requests={"cpu": f"{template.request}m"},
            limits=self.own_limits or {"cpu": f"{self.limit}m"},
            initContainers=[sidecar],
            status={"containerStatuses": [{"name": "worker", "containerID": "c://1" if self.started else None}]},
        )
        item["metadata"] |= {
            "uid": self.name,
            "resourceVersion": "1",
            "deletionTimestamp": "soon" if self.terminating else None,
            "ownerReferences": [{"kind": template.kind, "name": self.workload_name, "controller": True}],
            "managedFields": [WRITTEN_LIMIT_FIELDS] if self.limit else [],
        }
        return read_pod(item)


class WorkloadSimulation(RecoverySimulation):
    """Adds placement, slot counts, their records, resizes and pod replacement."""

    def __init__(self, seed):
        self.recorded_counts = {}
        super().__init__(seed)

    def step(self):
        events = [super().step] * 8 + [self.place_pods, self.update_slot_counts] * 2
        self.random.choice([*events, self.resize_pod, self.replace_stuck_pods])()

    def restart_registry(self):
        super().restart_registry()
        self.cluster_cache.slots.can_replace = True
        self.planner = ReplacementPlanner(self.cluster_cache, lambda: self.now)
        self.publish_records()

    def publish_records(self):
        self.cluster_cache.slots.update_records(
            [("default", SlotRecords(dict(self.recorded_counts), resource_version="1"))]
        )

    def add_pod(self):
        self.pod_count += 1
        name = f"p{self.pod_count}"
        pod_spec = WorkloadPodSpec(name, self.random.choice(NODES), self.random.choice(list(TEMPLATES)))
        self.pod_specs[name] = pod_spec
        self.sidecars[name] = Sidecar(pod_spec, TEMPLATES[pod_spec.workload_name].policy)

    def place_pods(self):
        for pod_spec in self.pod_specs.values():
            pod_spec.placed |= self.random.random() < 0.7

    def restart_sidecar(self, sidecar=None):
        if sidecar := sidecar or self.choose_value(self.sidecars):
            self.disconnect(sidecar)
            name = sidecar.session.identity.name
            self.sidecars[name] = Sidecar(self.pod_specs[name], sidecar.policy, self.get_admitted_decision(sidecar))

    def update_slot_counts(self):
        self.evaluate_namespaces()
        state = self.cluster_cache.slots.active_namespaces.get("default")
        if state is None or state.slots is None:
            return
        for workload in sorted(state.workloads_to_read, key=str):
            pod_count = len(state.slots.groups[workload, ""].pods)
            spec = build_rolling_update_spec(self.random.choice([1, pod_count, pod_count, 6]), 0, 1)
            state.record_spec(workload, spec, served_uids=set(), now=self.now, denial_remedy="")
        for key, group in state.slots.record_updates.items():
            assert key not in self.recorded_counts, "a record changed"
            self.recorded_counts[key] = group.slot_count
        self.publish_records()

    def resize_pod(self):
        for key, registration in self.cluster_cache.registrations.items():
            pod_spec = self.pod_specs.get(key)
            limits = get_limits_to_write(registration.request.policy, registration.decision)
            if pod_spec and not pod_spec.limit and limits.cpu:
                pod_spec.limit = registration.fixed_share.cpu
                assert pod_spec.limit >= TEMPLATES[pod_spec.workload_name].request, "the limit is below the request"
                self.sync()  # A restored database would otherwise be newer than the cluster.
                return

    def replace_stuck_pods(self):
        for workload in self.planner.refresh_workloads():
            for replacement in self.planner.select_pods(workload):
                pod_spec = self.pod_specs.get(replacement.pod.uid)
                if pod_spec and self.planner.is_still_stuck(replacement):
                    assert not pod_spec.started, "a running worker was deleted"
                    self.end_pod(pod_spec)

    def replace_pods_after_timeout(self):
        self.replace_stuck_pods()
        self.now += STUCK_SECONDS
        self.replace_stuck_pods()

    def place_pod(self, name, node_name, own_limits=None):
        """Place a pod of the workload `files`, and deliver it to the registry."""
        pod_spec = WorkloadPodSpec(name, node_name, "files")
        pod_spec.placed = True
        pod_spec.own_limits = own_limits
        self.pod_specs[name] = pod_spec
        self.sidecars[name] = Sidecar(pod_spec, TEMPLATES["files"].policy)
        self.sync()

    def start_pod(self, name, node_name, own_limits=None):
        """Call `place_pod`, and run all sidecars until each has its decision."""
        self.place_pod(name, node_name, own_limits)
        for _ in range(3):
            self.update_slot_counts()
            self.run_all_sidecars()

    def check(self):
        super().check()
        for name, share in self.fixed_shares.items():
            pod_spec = self.pod_specs.get(name)
            if pod_spec and pod_spec.workload_name == "limits":
                assert pod_spec.limit == share, "a worker started without its limit"


def run_simulation(seed):
    simulation = WorkloadSimulation(seed)
    simulation.run_steps(5, STEP_COUNT)
    for pod_spec in list(simulation.pod_specs.values()):
        pod_spec.placed = True
        if pod_spec.terminating:
            simulation.end_pod(pod_spec)
    for _ in range(12):
        simulation.now += PLACEMENT_TIMEOUT_SECONDS + 5
        simulation.sync()
        simulation.update_slot_counts()
        simulation.resize_pod()
        is_busy = simulation.run_all_sidecars()
        simulation.check()
    assert not is_busy, "the sidecars never settle"
    for sidecar in simulation.sidecars.values():
        decision = sidecar.session.current_decision
        assert decision.outcome is Outcome.REGISTER or decision.reason in (Reason.NO_SLOT, Reason.BELOW_MINIMUM)


def test_workload_shares_fit_nodes_and_only_full_nodes_block():
    run_with_seeds(run_simulation, range(SEED_COUNT))


@pytest.mark.parametrize(("replacement_node", "is_backoff_reset"), [("node-a", False), ("node-b", True)])
def test_replacement_backoff_ends_when_replacement_starts(replacement_node, is_backoff_reset):
    simulation = WorkloadSimulation(0)
    simulation.recorded_counts["files"] = 1
    simulation.publish_records()

    simulation.start_pod("running", "node-a")
    simulation.start_pod("first", "node-a")
    simulation.replace_pods_after_timeout()
    assert "first" not in simulation.pod_specs

    simulation.start_pod("replacement", replacement_node)
    simulation.start_pod("second", "node-a")
    simulation.replace_pods_after_timeout()
    assert ("second" not in simulation.pod_specs) is is_backoff_reset


def test_registration_between_slices_of_evaluation_gets_full_slot():
    simulation = WorkloadSimulation(0)
    simulation.recorded_counts["files"] = 2
    simulation.publish_records()
    for node_name in "node-a", "node-b":
        simulation.start_pod(f"first-{node_name}", node_name)
    for node_name in "node-a", "node-b":
        simulation.place_pod(f"second-{node_name}", node_name)
        simulation.connect(simulation.sidecars[f"second-{node_name}"])
    for _ in simulation.cluster_cache.update_slot_counts():
        simulation.run_all_sidecars()
    shares = {name: sidecar.session.current_decision.capacity.cpu for name, sidecar in simulation.sidecars.items()}
    assert list(shares.values()) == [4000] * 4, shares


def test_waiting_pod_moves_to_free_slot_beside_older_limited_pod():
    simulation = WorkloadSimulation(0)
    simulation.recorded_counts["files"] = 2
    simulation.publish_records()
    simulation.start_pod("old", "node-b", own_limits={"cpu": "7", "memory": "12Gi"})
    for name in "first", "second", "waiting":
        simulation.start_pod(name, "node-a")
    assert simulation.sidecars["waiting"].session.current_decision.reason is Reason.NO_SLOT

    simulation.planner.refresh_workloads()
    simulation.now += STUCK_SECONDS
    (workload,) = simulation.planner.refresh_workloads()
    (replacement,) = simulation.planner.select_pods(workload)
    assert replacement.pod.name == "waiting"
    assert "node-b has a free slot" in replacement.cause

    simulation.end_pod(simulation.pod_specs["waiting"])
    simulation.start_pod("replacement", "node-b")
    assert simulation.sidecars["replacement"].session.current_decision.capacity.cpu == 4000
