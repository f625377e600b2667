"""The labels and topology spread constraints that injection derives from a namespace's slot records."""

import json
import random
import re

import pytest
import yaml

from capacity_agent.core.model.slot_settings import RECORD_PREFIX
from capacity_agent.kube.objects.slot_settings import CAP_MIN_DOMAINS, HOSTNAME_LABEL, compute_node_group_key
from tests.core.decision_helpers import read_pod
from tests.deploy.cluster import EXPORT_ANNOTATIONS, LIMITS
from tests.support.builders import INJECT_LABELS, WORKER_LABELS, build_restricted_container, build_restricted_pod
from tests.support.processes import REPO

WORKLOAD_LABEL = "capacity-agent/workload"
SLOT_LABEL = "capacity-agent/slot"
NODE_GROUP_ANNOTATION = "capacity-agent/node-group"
OVERCOMMIT = {"capacity-agent/on-full": "overcommit"}
FOUR_PER_NODE = {"capacity-agent/workers-per-node": "4"}
SLOT_SELECTOR = {
    "matchLabels": WORKER_LABELS,
    "matchExpressions": [{"key": SLOT_LABEL, "operator": "NotIn", "values": ["false"]}],
}
SOFT_CONSTRAINT = {
    "maxSkew": 8,
    "topologyKey": HOSTNAME_LABEL,
    "whenUnsatisfiable": "ScheduleAnyway",
    "labelSelector": SLOT_SELECTOR,
}
CAP_CONSTRAINT = SOFT_CONSTRAINT | {"whenUnsatisfiable": "DoNotSchedule", "minDomains": CAP_MIN_DOMAINS}
ZONE_CONSTRAINT = {
    "maxSkew": 5,
    "topologyKey": "topology.kubernetes.io/zone",
    "whenUnsatisfiable": "ScheduleAnyway",
    "labelSelector": {"matchLabels": {WORKLOAD_LABEL: "pool"}},
}
OWN_SOFT_CONSTRAINT = SOFT_CONSTRAINT | {"maxSkew": 2, "labelSelector": {}}
OWN_HARD_CONSTRAINT = OWN_SOFT_CONSTRAINT | {"whenUnsatisfiable": "DoNotSchedule"}
OWN_RACK_CONSTRAINT = OWN_HARD_CONSTRAINT | {"topologyKey": "rack"}
SELECTS_POOL = {"nodeSelector": {"pool": "a"}}
SELECTS_POOL_KEY = compute_node_group_key(b'{"pool": "a"}', b"null", b"null")
SELECTS_HOST = {"nodeSelector": {HOSTNAME_LABEL: "node-a"}}
TOLERATES_GPU = {"tolerations": [{"key": "gpu", "operator": "Exists"}]}
OWNER_TYPES = {
    "Job": ("batch/v1", "Job"),
    "Workflow": ("argoproj.io/v1alpha1", "Workflow"),
    "KruiseStatefulSet": ("apps.kruise.io/v1beta1", "StatefulSet"),
}


def build_worker(owner="ReplicaSet", annotations=None, *, labels=None, owner_name="pool", **spec):
    """Return a pod with a fixed share. `owner` is a kind of apps/v1, a key of OWNER_TYPES, or None."""
    pod = build_restricted_pod(INJECT_LABELS | (labels or {}), EXPORT_ANNOTATIONS | (annotations or {}), **spec)
    if owner:
        api_version, kind = OWNER_TYPES.get(owner, ("apps/v1", owner))
        reference = {"apiVersion": api_version, "kind": kind, "name": owner_name, "uid": "1", "controller": True}
        pod["metadata"]["ownerReferences"] = [reference]
    return pod


def create_recorded_namespace(cluster, records, annotations=None):
    """Create a namespace with `records` by key, and return its name."""
    record_annotations = {RECORD_PREFIX + key: str(count) for key, count in records.items()}
    return cluster.create_unique_namespace({}, record_annotations | (annotations or {}))


def get_constraints(pod):
    return pod["spec"].get("topologySpreadConstraints", [])


def get_cap(pod):
    """Return the cap as the registry parses it, or 0."""
    return read_pod(pod).slot_settings.cap


@pytest.fixture(scope="module")
def recorded_namespace(cluster):
    return create_recorded_namespace(cluster, {"pool": 8})


@pytest.mark.parametrize(
    ("owner", "owner_name", "labels", "expected"),
    [
        ("ReplicaSet", "pool-a-5d4f", {"pod-template-hash": "5d4f"}, "pool-a"),
        ("ReplicaSet", "canary-77b", {"rollouts-pod-template-hash": "77b"}, "canary"),
        ("ReplicaSet", "canary-77b", {"pod-template-hash": "5d4f", "rollouts-pod-template-hash": "77b"}, "canary"),
        ("ReplicaSet", "bare-5d4f", {}, "bare-5d4f"),
        ("ReplicaSet", "a" * 62 + "-long", {}, "a" * 62),
        ("ReplicaSet", "pool-5d4f", {"pod-template-hash": "5d4f", WORKLOAD_LABEL: "own"}, "own"),
        ("StatefulSet", "db-5d4f", {"pod-template-hash": "5d4f"}, "db-5d4f"),
        ("DaemonSet", "logs", {WORKLOAD_LABEL: ""}, "logs"),
        ("Job", "report-291", {}, "report-291"),
        ("Workflow", "build", {}, "build"),
        (None, "", {WORKLOAD_LABEL: "own"}, "own"),
        (None, "", {}, ""),
    ],
)
def test_workload_label_equals_workload_key(cluster, recorded_namespace, owner, owner_name, labels, expected):
    request = build_worker(owner, labels=labels, owner_name=owner_name)
    assert cluster.admit(recorded_namespace, request)["metadata"]["labels"].get(WORKLOAD_LABEL, "") == expected
    assert read_pod(request).slot_settings.workload_key == expected


@pytest.mark.parametrize(
    ("annotations", "spec"),
    [
        ({"capacity-agent/export": "false"}, {}),
        ({"capacity-agent/export": "false", "capacity-agent/set-limits": "none"}, {}),
        ({"capacity-agent/worker-rereads": "true"}, {}),
        ({"capacity-agent/observe": "true"}, {}),
        ({"capacity-agent/on-unlimited": "request"}, {}),
        ({}, {"containers": [build_restricted_container(resources=LIMITS)]}),
    ],
)
def test_pod_without_fixed_share_takes_no_slot(cluster, recorded_namespace, annotations, spec):
    pod = cluster.admit(recorded_namespace, build_worker(annotations=annotations, **spec))
    assert pod["metadata"]["labels"][SLOT_LABEL] == "false"
    assert pod["metadata"]["labels"][WORKLOAD_LABEL] == "pool"
    assert get_constraints(pod) == []


def test_fixed_share_pod_is_always_counted(cluster, recorded_namespace):
    annotations = {"capacity-agent/export": "false", "capacity-agent/set-limits": "memory"}
    pod = cluster.admit(recorded_namespace, build_worker(annotations=annotations, labels={SLOT_LABEL: "false"}))
    assert SLOT_LABEL not in pod["metadata"]["labels"]
    assert get_cap(pod) == 8


def test_debugging_copy_takes_no_slot(cluster, recorded_namespace):
    spec = cluster.admit(recorded_namespace, build_worker())["spec"]
    assert cluster.admit(recorded_namespace, build_restricted_pod(**spec))["metadata"]["labels"][SLOT_LABEL] == "false"


@pytest.mark.parametrize(
    ("annotations", "own_constraints", "expected_additions"),
    [
        ({}, [], [CAP_CONSTRAINT, ZONE_CONSTRAINT]),
        ({"capacity-agent/on-full": "wait"}, [], [CAP_CONSTRAINT, ZONE_CONSTRAINT]),
        ({}, [OWN_RACK_CONSTRAINT], [CAP_CONSTRAINT]),
        ({}, [OWN_SOFT_CONSTRAINT], [CAP_CONSTRAINT]),
        ({}, [OWN_HARD_CONSTRAINT], []),
        ({"capacity-agent/spread": "false"}, [], []),
        (OVERCOMMIT, [], [SOFT_CONSTRAINT]),
        (OVERCOMMIT | FOUR_PER_NODE, [OWN_RACK_CONSTRAINT], [SOFT_CONSTRAINT]),
        (OVERCOMMIT, [OWN_SOFT_CONSTRAINT], []),
        (OVERCOMMIT, [OWN_HARD_CONSTRAINT], []),
        (OVERCOMMIT | {"capacity-agent/spread": "false"}, [], []),
    ],
)
def test_added_constraints(cluster, recorded_namespace, annotations, own_constraints, expected_additions):
    request = build_worker(annotations=annotations, topologySpreadConstraints=own_constraints)
    assert get_constraints(cluster.admit(recorded_namespace, request)) == own_constraints + expected_additions


def test_documented_cap_equals_injected_cap():
    (snippet,) = re.findall(
        r"(?s)```yaml\n(topologySpreadConstraints:.*?)```", (REPO / "docs/injection.md").read_text()
    )
    assert yaml.safe_load(snippet)["topologySpreadConstraints"] == [CAP_CONSTRAINT]


@pytest.mark.parametrize(
    ("annotations", "expected"), [({}, []), (FOUR_PER_NODE, [SOFT_CONSTRAINT | {"maxSkew": 4}])], ids=str
)
def test_namespace_overcommit_without_record(cluster, annotations, expected):
    pod = cluster.admit(create_recorded_namespace(cluster, {}, OVERCOMMIT), build_worker(annotations=annotations))
    assert get_constraints(pod) == expected
    assert read_pod(pod).slot_settings.overcommits


@pytest.mark.parametrize(
    ("records", "request_pod", "expected_cap"),
    [
        ({"pool": 8, "nodes_all": 3}, build_worker(), 8),
        ({"pool": 1000}, build_worker(), 1000),
        ({"other": 8, "nodes_all": 3}, build_worker(), 3),
        ({SELECTS_POOL_KEY: 5, "nodes_all": 3}, build_worker("StatefulSet", **SELECTS_POOL), 5),
        ({SELECTS_POOL_KEY: 5, "nodes_all": 3}, build_worker("Job", **SELECTS_POOL), 5),
        # workers-per-node is a minimum.
        ({"pool": 3}, build_worker(annotations=FOUR_PER_NODE), 4),
        ({"pool": 8}, build_worker(annotations=FOUR_PER_NODE), 8),
        # The records of other node groups apply only to pods that the registry cannot recreate.
        ({"nodes_1": 6, "nodes_2": 5, "nodes_3": 0, "other": 2}, build_worker("Job"), 5),
        ({"nodes_1": 6}, build_worker("KruiseStatefulSet"), 6),
        ({"nodes_1": 6}, build_worker(), 0),
        ({"nodes_1": 6}, build_worker("StatefulSet"), 0),
        ({"nodes_1": 6}, build_worker("Job", **SELECTS_POOL), 0),
        ({"nodes_1": 6}, build_worker("DaemonSet"), 0),
        ({"nodes_all": 3}, build_worker("Job", **SELECTS_POOL), 3),
        ({"nodes_all": 3}, build_worker(None, **SELECTS_HOST), 3),
        ({"nodes_all": 3}, build_worker("DaemonSet"), 3),
        ({"nodes_all": 3}, build_worker(**SELECTS_POOL), 0),
        ({"nodes_all": 3}, build_worker(**SELECTS_HOST), 0),
        ({"nodes_all": 3}, build_worker("Job", **TOLERATES_GPU), 0),
        # Without a record, workers-per-node caps only a pod whose workload the registry cannot read.
        *(({}, build_worker(kind, FOUR_PER_NODE), 0) for kind in ("ReplicaSet", "StatefulSet", "DaemonSet", "Job")),
        ({}, build_worker("Workflow", FOUR_PER_NODE), 4),
        ({}, build_worker(None, FOUR_PER_NODE), 4),
        ({}, build_worker(None), 0),
    ],
)
def test_cap_selection(cluster, records, request_pod, expected_cap):
    pod = cluster.admit(create_recorded_namespace(cluster, records), request_pod)
    assert get_cap(pod) == expected_cap
    assert bool(get_constraints(pod)) is bool(expected_cap)


@pytest.mark.parametrize("text", ["", "0", "-1", "08", "8.0", " 8", "8\n", "1001", "9" * 30, "eight", "٨"], ids=repr)
def test_invalid_count_is_ignored(cluster, text):
    namespace = create_recorded_namespace(cluster, {"pool": text, "nodes_all": text, "nodes_1": 3})
    assert get_cap(cluster.admit(namespace, build_worker())) == 0
    assert get_cap(cluster.admit(namespace, build_worker("Job"))) == 3


@pytest.mark.parametrize("text", ["0", "1001", "9" * 30, "many"])
def test_invalid_workers_per_node_is_ignored(cluster, recorded_namespace, text):
    request = build_worker(annotations={"capacity-agent/workers-per-node": text})
    assert get_cap(cluster.create_dry_run(recorded_namespace, request).json()) == 8


@pytest.mark.parametrize(
    ("request_pod", "expected"),
    [
        (build_worker(owner_name="new", annotations={NODE_GROUP_ANNOTATION: "nodes_1"}), "nodes_all"),
        (build_worker(owner_name="pool"), None),
        (build_worker("DaemonSet", owner_name="new"), None),
        (build_worker(owner_name="new", **SELECTS_HOST), None),
    ],
)
def test_node_group_annotation(cluster, recorded_namespace, request_pod, expected):
    annotations = cluster.admit(recorded_namespace, request_pod)["metadata"]["annotations"]
    assert annotations.get(NODE_GROUP_ANNOTATION) == expected


def generate_node_selection(rng):
    """Return a random nodeSelector, node affinity and tolerations, with repeated tokens and long value lists."""
    keys = ["pool", "Pool", "pool-a", "pool.b", "example.com/GPU_type", "node.kubernetes.io/instance-type"]
    values = ["", "a", "B", "m5.large", "x_1", "z" * 63]

    def generate_expression():
        operator = rng.choice(["In", "NotIn", "Exists", "DoesNotExist"])
        expression_values = rng.choices(values, k=rng.choice([1, 2, 60])) if operator.endswith("In") else []
        return {"key": rng.choice(keys), "operator": operator, "values": expression_values}

    field_term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node-a"]}]}
    terms = [
        rng.choice([field_term, {"matchExpressions": [generate_expression() for _ in range(rng.randint(1, 3))]}])
        for _ in range(rng.randint(0, 3))
    ]
    node_affinity = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}} if terms else {}
    return {
        "nodeSelector": {key: rng.choice(values) for key in rng.sample(keys, rng.randint(0, 3))},
        "affinity": {"nodeAffinity": node_affinity},
        "tolerations": [{"key": key, "operator": "Exists"} for key in rng.choices([*keys, ""], k=rng.randint(0, 3))],
    }


def test_node_group_key_equals_python_key(cluster, recorded_namespace):
    rng = random.Random(0)
    keys = set()
    for _ in range(60):
        selection = generate_node_selection(rng)
        pod = cluster.admit(recorded_namespace, build_worker("Job", owner_name="new", **selection))
        expected = compute_node_group_key(*(json.dumps(field).encode() for field in selection.values()))
        assert pod["metadata"]["annotations"][NODE_GROUP_ANNOTATION] == expected, selection
        keys.add(expected)
    assert len(keys) > 40


@pytest.mark.parametrize(("expression_count", "has_key"), [(64, True), (65, False), (1000, False)])
def test_large_node_selection_stays_within_cel_cost_limit(cluster, recorded_namespace, expression_count, has_key):
    expression = {"key": "pool", "operator": "In", "values": ["v" * 61] * 8}
    terms = [{"matchExpressions": [expression] * expression_count}]
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    pod = cluster.admit(recorded_namespace, build_worker(owner_name="new", affinity=affinity))
    assert (NODE_GROUP_ANNOTATION in pod["metadata"]["annotations"]) is has_key


def test_largest_namespace_stays_within_cel_cost_limit(cluster):
    """8,000 records nearly fill the 256 KiB that a namespace's annotations may have."""
    namespace = create_recorded_namespace(cluster, {f"nodes_{index}": 5 + index % 3 for index in range(8000)})
    assert get_cap(cluster.admit(namespace, build_worker("Job"))) == 5
