"""Parsing nodes and pods, apart from the computation of a pod's requests."""

import pytest

from capacity_agent.core.model.decision import Policy, Reason
from capacity_agent.core.model.pods import Workload, select_worker_container
from capacity_agent.core.resources.amounts import ResourcePair
from tests.core.decision_helpers import compute_pod_decision, read_node, read_pod
from tests.support.builders import build_container, build_node, build_pod

GIBIBYTE = 2**30
LIMITS = {"cpu": "1", "memory": "1Gi"}


def merge_metadata(pod_object, **metadata):
    """Merge `metadata` into that of `pod_object`, and return `pod_object`."""
    for key, value in metadata.items():
        if isinstance(value, dict):
            value = pod_object["metadata"].get(key, {}) | value
        pod_object["metadata"][key] = value
    return pod_object


@pytest.mark.parametrize(
    ("annotations", "labels", "limited_names", "flag", "expected_name", "expected_reason"),
    [
        ({"capacity-agent/container": "b", "primary_container_name": "worker"}, {}, "", "a", "b", "capacity-agent/"),
        ({"capacity-agent/container": "b", "capacity-agent/container-reason": "unlimited"}, {}, "", "", "b", "lacks"),
        ({"primary_container_name": "b"}, {}, "", "a", "b", "primary_container_name"),
        ({"kubectl.kubernetes.io/default-container": "b"}, {}, "", "worker", "worker", "--container"),
        ({"kubectl.kubernetes.io/default-container": "b"}, {}, "b", "", "b", "default container"),
        (
            {"kubectl.kubernetes.io/default-container": "gone"},
            {"ate.dev/worker-pool": "p"},
            "",
            "",
            "worker",
            "Substrate",
        ),
        ({}, {}, "a worker", "", "b", "lacks a limit"),
        ({}, {}, "a b worker", "", "a", "first"),
        ({}, {}, "a", "", "a", "first"),
    ],
)
def test_worker_container_selection_order(annotations, labels, limited_names, flag, expected_name, expected_reason):
    containers = [
        build_container(name, limits=LIMITS if name in limited_names.split() else {}) for name in ("a", "b", "worker")
    ]
    pod_object = merge_metadata(build_pod("w", containers=containers), annotations=annotations, labels=labels)
    container, reason = select_worker_container(read_pod(pod_object), flag)
    assert container.name == expected_name
    assert expected_reason in reason


@pytest.mark.parametrize("limit", ["10E", "1e400", "9223372036854775808", "1Xi"])
def test_invalid_limit_of_other_pod_ignored(limit):
    other = build_pod("other", worker=False, requests={"memory": "1Gi"}, limits={"memory": limit})
    assert compute_pod_decision(build_pod("w"), other).capacity == (8000, 15 * GIBIBYTE)


def test_worker_limit_may_be_huge_but_not_malformed():
    assert (
        compute_pod_decision(build_pod("w", limits={"memory": "10E"}), build_pod("v")).capacity.memory == 8 * GIBIBYTE
    )
    assert "resources.limits.memory: '1Xi'" in compute_pod_decision(build_pod("w", limits={"memory": "1Xi"})).cause


@pytest.mark.parametrize(
    ("desired", "actual", "allocated", "reason", "expected_request"),
    [
        ("1", "3", "1", None, 3000),
        ("1", "1", "2", None, 2000),
        ("6", "1", "1", "Deferred", 6000),
        ("6", "1", "1", "Infeasible", 1000),
    ],
)
def test_pod_level_resize_request_matches_scheduler(desired, actual, allocated, reason, expected_request):
    status = {"resources": {"requests": {"cpu": actual}}, "allocatedResources": {"cpu": allocated}}
    status["conditions"] = [{"type": "PodResizePending", "reason": reason}] if reason else []
    pod = read_pod(build_pod("p", resources={"requests": {"cpu": desired}}, status=status))
    assert pod.resources.pod_request.cpu == expected_request


def test_pod_level_resize_uses_lower_limit():
    pod_object = build_pod("w", resources={"limits": {"cpu": "3"}}, status={"resources": {"limits": {"cpu": "1"}}})
    assert compute_pod_decision(pod_object).capacity.cpu == 1000


def test_fargate_pod_gets_provisioned_capacity():
    fargate = merge_metadata(build_node(cpu="2", memory="4Gi"), labels={"eks.amazonaws.com/compute-type": "fargate"})
    pod_object = merge_metadata(build_pod("w"), annotations={"CapacityProvisioned": "0.25vCPU 0.5GB"})
    assert compute_pod_decision(pod_object, node=fargate).capacity == (250, 256 << 20)


@pytest.mark.parametrize("label", [{"eks.amazonaws.com/compute-type": "fargate"}, {"type": "virtual-kubelet"}])
def test_virtual_node_never_divided(label):
    virtual_node = merge_metadata(build_node(cpu="10k", memory="4Ti"), labels=label)
    decision = compute_pod_decision(build_pod("w"), node=virtual_node)
    assert decision.reason is Reason.UNUSABLE_INPUT
    assert "marks it as a virtual node" in decision.cause
    assert compute_pod_decision(build_pod("w", limits=LIMITS), node=virtual_node).capacity == (1000, GIBIBYTE)


def parse_pod_with_limit_references(**limits):
    def build_field_reference(resource, **fields):
        return {"resourceFieldRef": {"resource": resource, **fields}}

    env = [
        {"name": "CPUS", "valueFrom": build_field_reference("limits.cpu")},
        {"name": "ASKED", "valueFrom": build_field_reference("requests.cpu")},
    ]
    items = [{"path": "memory", **build_field_reference("limits.memory", containerName="worker")}]
    volumes = [
        {"name": "size", "downwardAPI": {"items": items}},
        {"name": "unmounted", "downwardAPI": {"items": items}},
        {"name": "mixed", "projected": {"sources": [{"downwardAPI": {"items": items}}]}},
    ]
    mounts = [{"name": "size", "mountPath": "/size/"}, {"name": "mixed", "mountPath": "/bytes", "subPath": "memory"}]
    return read_pod(
        build_pod("w", containers=[build_container(limits=limits, env=env, volumeMounts=mounts)], volumes=volumes)
    )


def test_missing_limit_references_found():
    assert parse_pod_with_limit_references().resources.containers[0].limit_references == (
        ("$CPUS",),
        ("/size/memory", "/bytes"),
    )
    assert parse_pod_with_limit_references(memory="1Gi").resources.containers[0].limit_references == (("$CPUS",), ())


def build_init_containers(*args, **env):
    variables = [{"name": f"CAPACITY_AGENT_{name}", "value": value} for name, value in env.items()]
    field = {"fieldRef": {"fieldPath": "metadata.annotations['capacity-agent/set-limits']"}}
    variables.append({"name": "CAPACITY_AGENT_SET_LIMITS", "valueFrom": field})
    return [build_container("capacity-agent", args=["run", *args], env=variables)]


def test_sidecar_config_parsed():
    pod_object = build_pod(
        "w",
        initContainers=build_init_containers(
            "--once", "--workers-per-node=4", "--min-cpu", "1", EXPORT="/run/capacity"
        ),
    )
    sidecar = read_pod(merge_metadata(pod_object, annotations={"capacity-agent/set-limits": "memory"})).sidecar
    expected = Policy(
        workers_per_node=4,
        minimum=ResourcePair(1000, 16 << 20),
        fixed=True,
        exports=True,
        set_limits=ResourcePair(False, True),
    )
    assert sidecar.policy == expected
    assert sidecar.once is True
    assert not read_pod(build_pod("w", initContainers=build_init_containers("--once"))).sidecar.policy.takes_slot


def test_unrelated_variables_ignored():
    field = {"valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
    env = [{"name": "EXPORT", "value": "/run"}, {"name": "CAPACITY_AGENT___CLASS__", **field}]
    pod = read_pod(build_pod("w", initContainers=[build_container("capacity-agent", env=env)]))
    assert pod.sidecar.policy == Policy()


def parse_resized_pod(manager):
    owned_fields = {"f:spec": {"f:containers": {'k:{"name":"worker"}': {"f:resources": {"f:limits": {"f:cpu": {}}}}}}}
    pod_object = build_pod("w", limits=LIMITS, initContainers=build_init_containers(LIMITED="memory"))
    fields = (
        {"managedFields": [{"manager": manager, "subresource": "resize", "fieldsV1": owned_fields}]} if manager else {}
    )
    return read_pod(
        merge_metadata(pod_object, generation=2, annotations={"capacity-agent/set-limits": "cpu,memory"}, **fields)
    )


@pytest.mark.parametrize(
    ("manager", "expected_written_limit"), [("capacity-agent", 1000), ("kubectl", None), (None, 1000)]
)
def test_written_limits_identified_by_field_manager(manager, expected_written_limit):
    (worker,) = parse_resized_pod(manager).resources.containers
    assert worker.written_limits == (expected_written_limit, None)
    assert worker.resources.cpu.limit == (None if expected_written_limit else 1000)
    assert worker.resources.memory.limit == GIBIBYTE


@pytest.mark.parametrize(
    ("version", "kind", "name", "expected"),
    [
        ("apps/v1", "ReplicaSet", "pool-abc", ("Deployment", "pool")),
        ("apps/v1", "ReplicaSet", "pool", ("ReplicaSet", "pool")),
        ("batch.volcano.sh/v1alpha1", "Job", "train", ("Job.batch.volcano.sh", "train")),
    ],
)
def test_workload_parsed_from_owner(version, kind, name, expected):
    owner = {"apiVersion": version, "kind": kind, "name": name, "controller": True}
    pod_object = merge_metadata(build_pod("w"), ownerReferences=[owner], labels={"pod-template-hash": "abc"})
    assert read_pod(pod_object).workload == Workload(expected[0], "default", expected[1])


@pytest.mark.parametrize(
    ("labels", "spec", "allowed"),
    [
        ({"pool": "a", "zone": "2"}, {}, True),
        ({"pool": "b", "zone": "2"}, {}, False),
        ({"pool": "a", "zone": "3"}, {}, False),
        ({"pool": "a", "zone": "1"}, {"unschedulable": True}, False),
        ({"pool": "a", "zone": "1"}, {"taints": [{"key": "spot", "effect": "NoSchedule"}]}, True),
        ({"pool": "a", "zone": "1"}, {"taints": [{"key": "gpu", "effect": "NoSchedule"}]}, False),
    ],
)
def test_scheduling_constraints_select_nodes(labels, spec, allowed):
    terms = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "zone", "operator": "In", "values": ["1", "2"]}]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}
    pod_object = build_pod(
        "w", nodeSelector={"pool": "a"}, affinity=affinity, tolerations=[{"key": "spot", "operator": "Exists"}]
    )
    pod_object = merge_metadata(pod_object, ownerReferences=[{"kind": "StatefulSet", "name": "s", "controller": True}])
    node = read_node(merge_metadata(build_node(), labels=labels) | {"spec": spec})
    assert read_pod(pod_object).scheduling_constraints.allows_node(node) is allowed


def test_virtual_kubelet_detected_by_taint():
    virtual_node = build_node(cpu="10k") | {
        "spec": {"taints": [{"key": "virtual-kubelet.io/provider", "effect": "NoSchedule"}]}
    }
    assert "its taint virtual-kubelet.io/provider" in compute_pod_decision(build_pod("w"), node=virtual_node).cause


def test_fargate_annotation_ignored_on_other_nodes():
    copied = merge_metadata(build_pod("copy", worker=False), annotations={"CapacityProvisioned": "0.25vCPU 0.5GB"})
    assert compute_pod_decision(build_pod("w"), copied).capacity == (8000, 16 * GIBIBYTE)


def test_malformed_affinity_allows_no_node():
    terms = [{"matchExpressions": [{"key": ["zone"], "operator": "Exists"}]}]
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    pod_object = build_pod("w", affinity=affinity)
    pod_object["metadata"]["ownerReferences"] = [{"kind": "Job", "name": "job", "controller": True}]
    assert not read_pod(pod_object).scheduling_constraints.allows_node(read_node(build_node()))
