"""Specific event orders and forged requests that once caused a wrong share or an endless wait."""

import pytest
from msgspec.structs import replace

from capacity_agent.core.errors import UnavailableError
from capacity_agent.core.model.decision import Decision, OnUnlimited, Outcome, Policy, Reason
from capacity_agent.core.model.identity import SidecarInstance
from capacity_agent.core.resources.amounts import ResourcePair
from capacity_agent.registry.state import registration_operations
from capacity_agent.registry.state.registration import Stream
from tests.core.decision_helpers import read_pod
from tests.registry.simulation import PodSpec, Sidecar, Simulation
from tests.support import builders

WHOLE_NODE = Policy(workers_per_node=1, fixed=True)
HALF_NODE = Policy(workers_per_node=2, fixed=True)


class ScriptedSimulation(Simulation):
    def __init__(self):
        super().__init__(seed=0)

    def start_worker(self, name, policy, node="node-a"):
        self.pod_specs[name] = PodSpec(name=name, node=node, worker=True, request=0, limit=0)
        self.sidecars[name] = Sidecar(self.pod_specs[name], policy)
        self.sync()
        return self.converge_sidecar(name)

    def converge_sidecar(self, name):
        for _ in range(3):
            self.run_sidecar(self.sidecars[name], faults=False)
        return self.sidecars[name].session

    def lose_database(self):
        self.database = {}
        self.restart_registry()
        self.sync()
        self.now += 60


@pytest.fixture
def simulation():
    return ScriptedSimulation()


def test_fixed_share_is_not_moved_with_rescheduled_pod(simulation):
    """After etcd is restored, a pod may be scheduled again under the same uid."""
    assert simulation.start_worker("moved", WHOLE_NODE).current_decision.capacity.cpu == 8000
    assert simulation.start_worker("other", HALF_NODE, "node-b").current_decision.capacity.cpu == 4000
    simulation.disconnect(simulation.sidecars["moved"])
    assert simulation.start_worker("moved", WHOLE_NODE, "node-b").current_decision.capacity.cpu == 4000
    assert not simulation.cluster_cache.nodes["node-a"].registrations


def test_pod_without_sidecar_in_spec_waits_for_slot_count(simulation):
    """The share must have a slot count, whether or not the sidecar connects before the namespace is evaluated."""
    simulation.pod_specs["bare"] = PodSpec(name="bare", node="node-a", worker=True, request=0, limit=0)
    simulation.sync()
    simulation.connect(Sidecar(simulation.pod_specs["bare"], HALF_NODE))
    node_state = simulation.cluster_cache.nodes["node-a"]
    assert node_state.get_slot_count(node_state.pods["bare"]).pending

    simulation.evaluate_namespaces()
    slot_count = node_state.get_slot_count(node_state.pods["bare"])
    assert slot_count.slots == 2
    assert not slot_count.pending


def test_unregistered_fixed_share_does_not_block_node(simulation):
    forging_session = simulation.start_worker("forging", Policy())
    simulation.register(
        replace(simulation.sent_requests[-1], sequence=9, decision=Decision(Outcome.WAIT, reason=Reason.COUNTING))
    )
    simulation.restart_registry()
    simulation.sync()
    registration_operations.open_stream(
        simulation.cluster_cache,
        Stream(
            identity=forging_session.identity,
            instance=SidecarInstance("another"),
            owner="",
            notify=lambda: None,
            policy=WHOLE_NODE,
            running=True,
            holds_fixed_share=True,
        ),
    )
    simulation.now += 60
    assert simulation.start_worker("other", Policy()).current_decision.capacity.cpu == 4000


def test_virtual_node_admits_requests_but_not_shares(simulation):
    simulation.cluster_cache.update_nodes(
        [
            (
                "node-a",
                replace(
                    simulation.cluster_cache.nodes["node-a"].node, virtual_node_marker="label type=virtual-kubelet"
                ),
            )
        ]
    )
    pod_spec = PodSpec(name="worker", node="node-a", worker=True, request=500, limit=0)
    pod = pod_spec.build_pod()
    container = pod.resources.containers[0]
    container = replace(
        container, resources=ResourcePair(container.resources.cpu, replace(container.resources.memory, request=2**30))
    )
    simulation.cluster_cache.update_pods(
        [("worker", replace(pod, resources=replace(pod.resources, containers=(container,))))]
    )
    simulation.sidecars["worker"] = Sidecar(pod_spec, Policy(ResourcePair(OnUnlimited.REQUEST, OnUnlimited.REQUEST)))
    assert simulation.converge_sidecar("worker").current_decision.capacity == (500, 2**30)

    # A node share with a forged source is blocked by the node's error.
    request = simulation.sent_requests[-1]
    forged_resources = ResourcePair(
        *(
            replace(resource_decision, value=resource_decision.value * 2, node_wide=False)
            for resource_decision in request.decision.resources
        )
    )
    with pytest.raises(UnavailableError, match="marks it as a virtual node"):
        simulation.register(
            replace(request, sequence=9, view_version=None, decision=Decision(Outcome.REGISTER, forged_resources))
        )


def test_unread_share_is_not_recovered_after_database_loss(simulation):
    """Otherwise the limits would be written from the capacity that the neighbors left."""
    policy = Policy(workers_per_node=1, set_limits=ResourcePair(True, True))
    assert simulation.start_worker("first", policy).current_decision.reason is Reason.SETTING_LIMITS
    simulation.lose_database()
    del simulation.pod_specs["first"]
    simulation.start_worker("second", WHOLE_NODE)
    simulation.pod_specs["first"] = PodSpec(name="first", node="node-a", worker=True, request=0, limit=0)
    simulation.sync()
    assert simulation.converge_sidecar("first").current_decision.reason is Reason.NO_SLOT


def test_recovered_share_on_full_node_is_oversold(simulation):
    simulation.start_worker("first", WHOLE_NODE)
    simulation.lose_database()
    assert simulation.start_worker("second", HALF_NODE).current_decision.capacity.cpu == 4000
    cpu_decision = simulation.converge_sidecar("first").current_decision.resources.cpu
    assert cpu_decision.value == 8000
    assert cpu_decision.oversold == 4000
    assert simulation.cluster_cache.get_status("first").oversold


def test_partial_slot_is_not_granted(simulation):
    """A faulty sidecar requests the unallocated capacity while a terminating pod holds its slot."""
    simulation.start_worker("staying", HALF_NODE)
    simulation.start_worker("leaving", HALF_NODE)
    request = simulation.sent_requests[-1]
    simulation.pod_specs["leaving"] = replace(simulation.pod_specs["leaving"], terminating=True)
    simulation.node_cpu["node-a"] = 8100
    new = simulation.start_worker("new", HALF_NODE)
    remainder = ResourcePair(
        replace(request.decision.resources.cpu, value=100), replace(request.decision.resources.memory, fixed=False)
    )
    with pytest.raises(UnavailableError, match="node-a has no free slot"):
        simulation.register(
            replace(
                request,
                identity=new.identity,
                instance=new.instance,
                sequence=9,
                view_version=None,
                decision=Decision(Outcome.REGISTER, remainder),
            )
        )


@pytest.mark.parametrize(
    ("limit_scope", "reference_kind", "unprotected"),
    [("pod", "file", True), ("pod", "variable", False), ("container", "file", False)],
)
def test_pod_level_limit_does_not_protect_downward_file_reader(simulation, limit_scope, reference_kind, unprotected):
    limits = {"cpu": "1", "memory": "1Gi"}
    reference = {"resourceFieldRef": {"containerName": "worker", "resource": "limits.cpu"}}
    item = builders.build_pod("reader", status={"containerStatuses": [{"name": "worker", "containerID": "c://1"}]})
    worker = item["spec"]["containers"][0]
    if reference_kind == "variable":
        worker["env"] = [{"name": "CPUS", "valueFrom": reference}]
    else:
        item["spec"]["volumes"] = [{"name": "size", "downwardAPI": {"items": [{"path": "cpu"} | reference]}}]
        worker["volumeMounts"] = [{"name": "size", "mountPath": "/size"}]
    (item["spec"] if limit_scope == "pod" else worker)["resources"] = {"limits": limits}
    simulation.cluster_cache.update_pods([("default/reader", read_pod(item))])
    assert simulation.cluster_cache.nodes["node-a"].statuses["default/reader"].unprotected == unprotected
