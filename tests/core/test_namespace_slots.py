"""How a namespace's slot counts are derived, inherited and recorded."""

import json
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capacity_agent.audit.evaluator import SnapshotEvaluator
from capacity_agent.core.model.decision import Policy
from capacity_agent.core.model.pods import Workload
from capacity_agent.core.model.slot_settings import SlotRecords
from capacity_agent.core.model.snapshot import Snapshot
from capacity_agent.core.model.workload_spec import WorkloadSpec, build_rolling_update_spec
from capacity_agent.core.slots.slot_count import compute_slot_count
from capacity_agent.kube.objects.namespaces import parse_slot_records
from capacity_agent.kube.objects.schema import decode_object
from capacity_agent.kube.objects.workloads import parse_workload_spec
from tests.core.decision_helpers import read_node, read_pod
from tests.support import builders

UNSCHEDULABLE = {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable"}]}
GATED = {"conditions": [{"type": "PodScheduled", "reason": "SchedulingGated"}]}
CAP = {"topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "DoNotSchedule", "maxSkew": 2, "minDomains": 10**6}
ZONE = {"topologyKey": "topology.kubernetes.io/zone", "whenUnsatisfiable": "DoNotSchedule", "maxSkew": 1}
SPREAD_FAILURE = "node(s) didn't match pod topology spread constraints"
_pod_numbers = count()


class SlotCluster:
    """Nodes of 8 CPUs, and the pods of the namespace `default`."""

    def __init__(self, node_count):
        self.snapshot = Snapshot({}, {})
        self.add_nodes("node", node_count)

    def add_nodes(self, pool, node_count, taints=()):
        for index in range(node_count):
            node = builders.build_node(f"{pool}-{index}", cpu="8", memory="32Gi")
            node["metadata"]["labels"] = {"pool": pool, "kubernetes.io/hostname": f"{pool}-{index}"}
            node["spec"] = {"taints": [{"key": key, "effect": "NoSchedule"} for key in taints]}
            self.snapshot.nodes[f"{pool}-{index}"] = read_node(node)

    def add_pod(self, name, node_name, *, kind="Deployment", settings=None, has_sidecar=True, **fields):
        if has_sidecar:
            sidecar = builders.build_sidecar_container(export="/run/capacity", **settings or {})
            fields |= {"initContainers": [sidecar], "labels": {"capacity-agent/workload": name}}
        item = builders.build_pod(f"{name}-{next(_pod_numbers)}", node_name, worker=has_sidecar, **fields)
        if kind == "Deployment":
            builders.set_deployment_owner(item, name)
        elif kind:
            item["metadata"]["ownerReferences"] = [{"kind": kind, "name": name, "controller": True}]
        pod = read_pod(item)
        self.snapshot.pods[pod.uid] = pod

    def add_workload(self, name, placement, *, spec=None, pool="node", kind="Deployment", **fields):
        """Add `placement[index]` pods on each node of `pool`. Without `spec`, it is inferred from the pods."""
        for index, pod_count in enumerate(placement):
            for _ in range(pod_count):
                self.add_pod(name, f"{pool}-{index}", kind=kind, **fields)
        if spec:
            self.snapshot.workload_specs[Workload(kind, "default", name)] = spec

    def set_records(self, **counts):
        self.snapshot.slot_records["default"] = SlotRecords(counts)

    def evaluate(self):
        return SnapshotEvaluator(self.snapshot, Policy(), "").get_namespace_slots("default")

    def get_counts(self):
        return {group.settings.workload_key: group.slot_count for group in self.evaluate().groups.values()}

    def get_record_updates(self):
        return {key: group.slot_count for key, group in self.evaluate().record_updates.items()}

    def get_node_count(self, name, node_name):
        slots = self.evaluate()
        return slots.get_slot_count(slots.groups[Workload("Deployment", "default", name), ""], node_name)


@given(st.integers(0, 300), st.lists(st.integers(1, 40), min_size=1, max_size=12))
def test_slot_count_is_least_sufficient_count(pod_count, node_limits):
    def count_slots(slot_count):
        return sum(min(slot_count, limit) for limit in node_limits)

    slot_count = compute_slot_count(pod_count, node_limits)
    assert count_slots(slot_count) >= min(pod_count, sum(node_limits))
    assert slot_count == 1 or count_slots(slot_count - 1) < min(pod_count, sum(node_limits))


@pytest.mark.parametrize(
    ("node_count", "placement", "expected"),
    [(3, [8, 8, 8], 8), (3, [3, 3, 2], 3), (3, [5, 2, 1], 3), (1, [2], 3), (3, [1, 1], 1), (2, [1, 1], 2)],
)
def test_deployment_count_reserves_surge_only_when_needed(node_count, placement, expected):
    cluster = SlotCluster(node_count)
    cluster.add_workload("pool", placement)
    assert cluster.get_record_updates() == {"pool": expected, "nodes_all": expected}


@pytest.mark.parametrize("has_sidecar", [True, False])
def test_workloads_on_shared_nodes_get_one_count(has_sidecar):
    cluster = SlotCluster(3)
    cluster.add_workload("small", [1, 1])
    cluster.add_workload("large", [2, 2, 2], has_sidecar=has_sidecar)
    assert cluster.get_counts()["small"] >= 3
    assert len(set(cluster.get_counts().values())) == 1


@pytest.mark.parametrize("fields", [{"limits": {"cpu": "1", "memory": "1Gi"}}, {"kind": "DaemonSet"}, {"kind": None}])
def test_pods_that_never_take_slots_are_not_counted(fields):
    cluster = SlotCluster(2)
    cluster.add_workload("pool", [4, 4])
    cluster.add_workload("other", [1, 1], has_sidecar=False, **fields)
    assert cluster.get_counts() == {"pool": 4}


def test_workloads_on_separate_nodes_get_own_counts():
    cluster = SlotCluster(2)
    cluster.add_nodes("large", 2)
    cluster.add_nodes("gpu", 2, taints=["gpu"])
    cluster.add_workload("pool", [8, 8], nodeSelector={"pool": "node"})
    cluster.add_workload("large", [3, 3], pool="large", nodeSelector={"pool": "large"})
    cluster.add_workload("gpu", [2, 2], pool="gpu", tolerations=[{"key": "gpu"}])
    assert cluster.get_counts() == {"pool": 8, "large": 3, "gpu": 2}
    assert sorted(cluster.get_record_updates().values()) == [2, 2, 3, 3, 8, 8]


def test_later_workload_inherits_count_of_its_nodes():
    cluster = SlotCluster(3)
    cluster.set_records(pool=8)
    cluster.add_workload("pool", [8, 8], nodeSelector={"pool": "node"})
    cluster.add_workload("canary", [0, 0, 1])
    assert cluster.get_counts() == {"pool": 8, "canary": 8}


def test_record_survives_scale_down():
    cluster = SlotCluster(4)
    cluster.set_records(pool=5, nodes_all=5)
    cluster.add_workload("pool", [1, 1])
    assert cluster.get_counts() == {"pool": 5}
    assert cluster.get_record_updates() == {}


def test_workers_per_node_raises_records_of_shared_nodes():
    cluster = SlotCluster(2)
    cluster.set_records(pool=4, other=4, nodes_all=4)
    cluster.add_workload("pool", [1], settings={"workers_per_node": "6"})
    cluster.add_workload("other", [0, 1])
    assert cluster.get_record_updates() == {"pool": 6, "other": 6, "nodes_all": 6}


def test_largest_count_on_node_sizes_slot():
    cluster = SlotCluster(1)
    cluster.add_nodes("large", 1)
    cluster.set_records(pool=8, anywhere=3)
    cluster.add_workload("pool", [1], nodeSelector={"pool": "node"})
    cluster.add_workload("anywhere", [1])
    assert cluster.get_node_count("anywhere", "node-0").slots == 8
    assert cluster.get_node_count("anywhere", "large-0").slots == 3


def test_jobs_are_recorded_only_by_node_group():
    cluster = SlotCluster(1)
    for index in range(5):
        cluster.add_workload(f"job-{index}", [1], kind="Job")
    assert cluster.get_record_updates() == {"nodes_all": 5}


def test_observing_sidecars_record_nothing():
    cluster = SlotCluster(1)
    cluster.add_workload("pool", [4], settings={"observe": "true"})
    assert cluster.get_counts() == {"pool": 4}
    assert cluster.get_record_updates() == {}


@pytest.mark.parametrize(("other_request", "expected"), [("0", 1), ("7500m", 3)])
def test_ordered_stateful_set_counts_nodes_that_fit(other_request, expected):
    cluster = SlotCluster(3)
    cluster.add_workload("other", [0, 1, 1], kind=None, has_sidecar=False, requests={"cpu": other_request})
    cluster.add_workload("pool", [1], kind="StatefulSet", spec=WorkloadSpec(3, ordered=True), requests={"cpu": "1"})
    assert cluster.get_counts() == {"pool": expected}


@pytest.mark.parametrize(("settings", "expected_count", "min_cpu"), [({}, 3, 666), ({"min_cpu": "10m"}, 2, 10)])
def test_nearly_full_node_is_excluded_unless_minimum_allows(settings, expected_count, min_cpu):
    cluster = SlotCluster(3)
    cluster.add_workload("other", [1], kind=None, has_sidecar=False, requests={"cpu": "7900m"})
    cluster.add_workload("pool", [2, 2, 2], settings=settings)
    assert cluster.get_counts() == {"pool": expected_count}
    assert cluster.get_node_count("pool", "node-0").min_share.cpu == min_cpu


def test_pinned_pods_count_their_own_nodes():
    cluster = SlotCluster(12)
    for index in range(32):
        node_name = f"node-{index % 8}"
        cluster.add_pod("batch", node_name, kind="Job", nodeSelector={"kubernetes.io/hostname": node_name})
    assert cluster.get_counts() == {"batch": 4}


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet", "Job"])
@pytest.mark.parametrize("unscheduled_count", [0, 3], ids=["slow-controller", "slow-scheduler"])
@pytest.mark.parametrize(("node_count", "expected"), [(1, 8), (2, 4), (20, 1)])
def test_replicas_that_are_not_placed_yet_are_counted(kind, unscheduled_count, node_count, expected):
    cluster = SlotCluster(node_count)
    cluster.add_workload("pool", [1], kind=kind, spec=WorkloadSpec(8))
    for _ in range(unscheduled_count):
        cluster.add_pod("pool", None, kind=kind)
    assert cluster.get_counts() == {"pool": expected}


@pytest.mark.parametrize("status", [GATED, UNSCHEDULABLE])
@pytest.mark.parametrize("blocked_count", [5, 90], ids=["partly-created", "all-created"])
def test_blocked_replicas_are_not_counted(status, blocked_count):
    cluster = SlotCluster(10)
    cluster.add_workload("pool", [1] * 10, spec=build_rolling_update_spec(100, "25%", "25%"))
    for _ in range(blocked_count):
        cluster.add_pod("pool", None, status=status)
    assert cluster.get_counts() == {"pool": 1}


@pytest.mark.parametrize(
    ("constraints", "placement", "other_request", "message", "expected"),
    [
        pytest.param([CAP], [2, 2], "0", f"2 {SPREAD_FAILURE}.", True, id="cap"),
        pytest.param([CAP], [2, 0], "8", f"1 Insufficient cpu, 1 {SPREAD_FAILURE}.", True, id="cap-and-requests"),
        pytest.param([CAP], [0, 0], "0", "2 node(s) had untolerated taint(s).", False, id="taints"),
        pytest.param([CAP], [2, 2], "0", f"2 Insufficient cpu. preemption: 2 {SPREAD_FAILURE}.", False, id="requests"),
        pytest.param([ZONE, CAP], [2, 2], "0", f"2 {SPREAD_FAILURE} (missing required label).", False, id="no-zone"),
        pytest.param([ZONE, CAP], [2, 1], "0", f"2 {SPREAD_FAILURE}.", False, id="zone-blocks-free-slot"),
        pytest.param([ZONE, CAP], [2, 2], "0", f"2 {SPREAD_FAILURE}.", True, id="zone-and-full-nodes"),
        pytest.param(
            [ZONE, CAP], [2, 0], "8", f"1 Insufficient cpu, 1 {SPREAD_FAILURE}.", True, id="zone-and-requests"
        ),
    ],
)
def test_pod_lacks_slot_only_if_cap_is_cause(constraints, placement, other_request, message, expected):
    cluster = SlotCluster(2)
    cluster.set_records(pool=2)
    cluster.add_workload("other", [0, 1], kind=None, has_sidecar=False, requests={"cpu": other_request})
    fields = {"topologySpreadConstraints": constraints, "requests": {"cpu": "1"}}
    cluster.add_workload("pool", placement, **fields)
    condition = {"type": "PodScheduled", "reason": "Unschedulable", "message": f"0/2 nodes are available: {message}"}
    cluster.add_pod("pool", None, status={"conditions": [condition]}, **fields)
    (pod,) = (pod for pod in cluster.snapshot.pods.values() if not pod.node)
    assert cluster.evaluate().lacks_slot(pod) is expected


def test_owned_replica_set_reserves_quarter_surge():
    replica_set = builders.build_workload("ReplicaSet", replicas=3)
    replica_set["metadata"]["ownerReferences"] = [{"kind": "Rollout", "controller": True}]
    replica_set["metadata"]["annotations"] = {"rollout.argoproj.io/desired-replicas": "10"}
    assert parse_workload_spec("ReplicaSet", json.dumps(replica_set).encode()) == WorkloadSpec(10, required_surge=3)


@pytest.mark.parametrize(("replicas", "expected"), [(4, 4), (10, 5), (16, 8)])
def test_overcommitted_count_follows_replicas(replicas, expected):
    cluster = SlotCluster(2)
    cluster.set_records(pool=4)
    annotations = {"capacity-agent/on-full": "overcommit"}
    cluster.add_workload("pool", [2, 2], spec=WorkloadSpec(replicas), annotations=annotations)
    slot_count = cluster.get_node_count("pool", "node-0")
    assert slot_count.slots == expected
    assert slot_count.overcommit


@pytest.mark.parametrize(("min_cpu", "expected"), [("2", {"pool": 4, "nodes_all": 4}), ("2001m", {})])
def test_count_that_refuses_workers_is_not_recorded(min_cpu, expected):
    cluster = SlotCluster(1)
    cluster.add_workload("pool", [4], settings={"min_cpu": min_cpu})
    assert cluster.get_record_updates() == expected


def test_count_is_recorded_beside_overcommitted_limits():
    """The rule gives a fair share beside such limits, so the count refuses no worker."""
    cluster = SlotCluster(1)
    cluster.add_workload("limited", [2], limits={"cpu": "6", "memory": "20Gi"}, requests={"cpu": "0", "memory": "0"})
    cluster.add_workload("pool", [2], spec=WorkloadSpec(2))
    assert cluster.get_record_updates() == {"pool": 2, "nodes_all": 2}
    assert cluster.get_node_count("pool", "node-0").min_share.cpu == 2000 // 4


def test_overcommitted_count_ignores_surge_and_gated_pods():
    cluster = SlotCluster(1)
    cluster.set_records(pool=2, rolling=2)
    annotations = {"capacity-agent/on-full": "overcommit"}
    cluster.add_workload("pool", [2], spec=WorkloadSpec(3), annotations=annotations)
    cluster.add_pod("pool", None, annotations=annotations, status=GATED)
    cluster.add_workload("rolling", [4], spec=WorkloadSpec(3), annotations=annotations, status=builders.RUNNING_STATUS)
    assert cluster.get_node_count("pool", "node-0").slots == 5


@pytest.mark.parametrize("value", ["0", "-1", "1001", "08", "8.0", " 8", "eight", "", "9" * 30, "\u0668"])
def test_invalid_record_is_ignored(value):
    annotations = {"slots.capacity-agent/pool": value, "slots.capacity-agent/other": "1000", "owner": "8"}
    data = json.dumps({"metadata": {"name": "default", "annotations": annotations}}).encode()
    records = parse_slot_records(decode_object(data), data)
    assert records.counts == {"other": 1000}
    assert records.invalid_values == {"pool": value}
