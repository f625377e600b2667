"""The preflight of a live `audit`. The module's API server can neither inject nor resize, and has no scheduler."""

import json
import secrets
from contextlib import ExitStack

import pytest
import yaml

from capacity_agent.audit.preflight.projection import REGISTRY_REQUESTS, REGISTRY_SELECTORS
from capacity_agent.kube.objects.injection import DEFAULT_SIDECAR_REQUESTS, SIDECAR_LIMITS
from tests.cli.output_parsers import normalize_whitespace
from tests.cli.pod_builders import build_pool_pod
from tests.support.apiserver import ApiServer, get_minor_version
from tests.support.builders import (
    NODE_CPU,
    NODE_MEMORY,
    build_container,
    build_deployment,
    build_node,
    build_pod,
    parse_resources,
)
from tests.support.network import build_policy, build_registry
from tests.support.processes import REPO, run_cli, wait_until

MEBIBYTE = 1 << 20
PAGE_BYTES = 4096
REQUESTS = {"cpu": "100m", "memory": "100Mi"}
POD_LEVEL_REQUESTS = {"resources": {"requests": REQUESTS}}
# Two replicas and a surge slot, each with a sidecar, on a node without the registry.
SHARE_CPU = NODE_CPU // 3 - 5
SHARE_MEMORY = (NODE_MEMORY // 3 - 64 * MEBIBYTE) // PAGE_BYTES * PAGE_BYTES
METRICS_GROUP = "metrics.k8s.io"
METRICS_DEFINITION = {
    "metadata": {"name": f"pods.{METRICS_GROUP}", "annotations": {"api-approved.kubernetes.io": "unapproved"}},
    "spec": {
        "group": METRICS_GROUP,
        "scope": "Namespaced",
        "names": {"plural": "pods", "kind": "PodMetrics"},
        "versions": [
            {
                "name": "v1beta1",
                "served": True,
                "storage": True,
                "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
            }
        ],
    },
}


class Pool:
    """A Deployment of two running workers without limits, with its own namespace and its own node."""

    def __init__(self, server, *, annotations=None, containers=None, **pod_options):
        self.server = server
        self.name = f"test-{secrets.token_hex(4)}"
        node = build_node(self.name)
        node["metadata"]["labels"] = {"group": self.name}
        server.add_object(node)
        server.create("/api/v1/namespaces", {"metadata": {"name": self.name, "annotations": annotations}})
        pod_options |= {"node": self.name, "namespace": self.name, "nodeSelector": {"group": self.name}}
        for index in range(2):
            pod = build_pool_pod(f"w{index}", worker=False, **pod_options)
            pod["spec"]["containers"] += containers or []
            server.add_object(pod)
        self.create("/apis/apps/v1", "deployments", build_deployment(replicas=2))

    def create(self, api_path, resource, item):
        return self.server.create(f"{api_path}/namespaces/{self.name}/{resource}", item)

    def create_policy(self, resource, spec):
        self.create("/api/v1", resource, {"metadata": {"name": "rule"}, "spec": spec})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--feature-gates=InPlacePodVerticalScaling=false", "--disable-admission-plugins=TaintNodesByCondition"]
    if get_minor_version() > 34:  # The feature gate is locked from 1.35.
        flags.append("--emulated-version=1.34")
    server = ApiServer(tmp_path_factory.mktemp("preflight"), *flags, injection=False)
    server.add_object(build_node("spare"))  # With a second node, the registry's node is unknown.
    yield server
    server.close()


def run_audit(server, *flags, kubeconfig=None):
    return run_cli("audit", "--kubeconfig", kubeconfig or server.kubeconfig, "-l", "app=pool", *flags)


def get_preflight(pool, *flags, **options):
    result = run_audit(pool.server, "-n", pool.name, "-o", "json", *flags, **options)
    assert result.stdout, result.stderr
    return json.loads(result.stdout)["preflight"]


def list_findings(workload, check):
    """Return the findings of `check`, each as one text."""
    return [f"{entry['cause']}. Fix: {entry['fix']}" for entry in workload["findings"] if entry["check"] == check]


def build_limit_range(item_type, **fields):
    return "limitranges", {"limits": [{"type": item_type, **fields}]}


def build_quota(hard, **fields):
    return "resourcequotas", {"hard": hard, **fields}


# For each case: the pods' options, the policy, and a part of its finding or None.
ADMISSION_CASES = {
    "container-max": ({}, build_limit_range("Container", max={"cpu": "1"}), "the default cpu limit of 1, so it gets"),
    "container-min": ({}, build_limit_range("Container", min={"cpu": "10m"}), None),
    "container-ratio": (
        {"requests": REQUESTS},
        build_limit_range("Container", maxLimitRequestRatio={"cpu": "2"}),
        "reject a new pod: it sets maxLimitRequestRatio.cpu 2 for each container, but the limit is unset",
    ),
    "pod-max": (
        {},
        build_limit_range("Pod", max={"memory": "1Gi"}),
        "reject a new pod: it sets max.memory 1Gi for each pod, but the limit is unset",
    ),
    "pod-max-resize": (
        {"containers": [build_container("proxy", limits=REQUESTS)]},
        build_limit_range("Pod", max={"cpu": "1"}),
        f"reject the resize: it sets max.cpu 1 for each pod, but the limit is {SHARE_CPU}m",
    ),
    "quota-limits": (
        {},
        build_quota({"limits.cpu": "100"}, scopes=["NotBestEffort"]),
        "limits.cpu must be set for container capacity-agent, worker",
    ),
    "quota-other-scope": ({}, build_quota({"limits.cpu": "1"}, scopes=["Terminating"]), None),
    "quota-requests": (
        {"requests": REQUESTS},
        build_quota({"requests.cpu": "110m"}),
        "Fix: raise requests.cpu in the quota to at least 115m",  # two sidecars, and a surge pod with its sidecar
    ),
    "quota-sufficient": ({"requests": REQUESTS}, build_quota({"requests.cpu": "115m"}), None),
    "quota-resize": (
        POD_LEVEL_REQUESTS,
        build_quota({"limits.cpu": "1"}),
        f"allows limits.cpu of 1, but enforcing needs {NODE_CPU // 3 * 3}m",
    ),
}


@pytest.fixture(scope="module")
def predictions(server):
    """The prediction of each case by name, all from one audit."""
    pools = {}
    for name, (pod_options, policy, _) in ADMISSION_CASES.items():
        pools[name] = Pool(server, **pod_options)
        pools[name].create_policy(*policy)
    pools["plain"] = Pool(server)
    pools["pod-level"] = pools["quota-resize"]
    pools["observing"] = Pool(server, sidecar={"observe": "true"})
    pools["export"] = Pool(server, annotations={"capacity-agent/export": "true", "capacity-agent/sidecar-cpu": "50m"})
    pools["recorded"] = Pool(server, annotations={"slots.capacity-agent/pool": "1"})
    pools["minimum"] = Pool(server, annotations={"capacity-agent/min-cpu": "4"})
    pools["node-limit"] = Pool(server, limits={"cpu": "8"}, requests={"cpu": "1"})
    for name, max_replicas in (("autoscaler-fits", 3), ("autoscaler-exceeds", 7)):
        pools[name] = Pool(server)
        spec = {
            "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "pool"},
            "maxReplicas": max_replicas,
        }
        pools[name].create(
            "/apis/autoscaling/v2", "horizontalpodautoscalers", {"metadata": {"name": "load"}, "spec": spec}
        )
    pools["network"] = Pool(server)
    policy = build_policy("deny", pools["network"].name, policyTypes=["Egress"])
    pools["network"].create("/apis/networking.k8s.io/v1", "networkpolicies", policy)
    result = run_audit(server, "-o", "json")
    assert result.stdout, result.stderr
    workloads = {entry["namespace"]: entry for entry in json.loads(result.stdout)["preflight"]["workloads"]}
    return {name: workloads[pool.name] for name, pool in pools.items()}


def test_share_excludes_sidecar_and_surge_slot(predictions):
    workload = predictions["plain"]
    assert workload["shares"] == [{"node": workload["namespace"], "cpu": SHARE_CPU, "memory": SHARE_MEMORY}]
    assert workload["slot_count"] == 3
    assert workload["delivery"] == "limits"
    assert workload["share_beside_registry"]["cpu"] == (NODE_CPU - 500) // 3 - 5


def test_namespace_annotations_apply(predictions):
    workload = predictions["export"]
    assert workload["delivery"] == "files"
    assert workload["shares"][0]["cpu"] == NODE_CPU // 3 - 50


def test_present_sidecar_not_counted_twice(predictions):
    assert predictions["observing"]["shares"][0]["cpu"] == NODE_CPU // 3  # This sidecar has no requests.


def test_cluster_without_injection_reported(predictions):
    (finding,) = list_findings(predictions["plain"], "injection")
    assert "(Kubernetes 1.34) does not serve MutatingAdmissionPolicy" in finding
    assert list_findings(predictions["observing"], "injection") == []


def test_cluster_without_resize_reported(predictions):
    (finding,) = list_findings(predictions["plain"], "resize")
    assert "Fix: enable the feature gate InPlacePodVerticalScaling" in finding
    (finding,) = list_findings(predictions["pod-level"], "resize")
    assert "Fix: upgrade to Kubernetes 1.36" in finding
    assert list_findings(predictions["export"], "resize") == []


@pytest.mark.parametrize("name", ADMISSION_CASES)
def test_admission_policy_reported(predictions, name):
    _, (resource, _), expected_text = ADMISSION_CASES[name]
    findings = list_findings(predictions[name], "limit_range" if resource == "limitranges" else "resource_quota")
    assert [expected_text in finding for finding in findings] == ([True] if expected_text else []), findings


@pytest.mark.parametrize("name", ["container-ratio", "pod-max"])
def test_api_server_rejects_pod_as_predicted(server, predictions, name):
    namespace = predictions[name]["namespace"]
    pod = build_pod("new", namespace, namespace, **ADMISSION_CASES[name][0])
    path = f"/api/v1/namespaces/{namespace}/pods?dryRun=All"
    wait_until(lambda: b"o limit is specified" in server.request("POST", path, pod).data, "the LimitRange to apply")


def test_limit_range_sizes_sidecar(predictions):
    assert predictions["container-min"]["shares"][0]["cpu"] == NODE_CPU // 3 - 10


def test_autoscaler_maximum_above_slots_reported(predictions):
    (finding,) = list_findings(predictions["autoscaler-exceeds"], "autoscaler")
    assert "scales it to 7 pods, but it has only 3 slots on 1 node" in finding
    assert 'capacity-agent/workers-per-node: "8"' in finding
    assert list_findings(predictions["autoscaler-fits"], "autoscaler") == []


def test_autoscaler_fix_clears_finding(server, predictions):
    namespace = predictions["autoscaler-exceeds"]["namespace"]
    result = run_audit(server, "-n", namespace, "--workers-per-node", "8", "-o", "json")
    (workload,) = json.loads(result.stdout)["preflight"]["workloads"]
    assert workload["slot_count"] == 8
    assert list_findings(workload, "autoscaler") == []


def test_network_policy_reported(predictions):
    (finding,) = list_findings(predictions["network"], "network_policy")
    assert "/deny denies the sidecar's connection" in finding
    assert list_findings(predictions["plain"], "network_policy") == []


@pytest.mark.parametrize(
    ("name", "expected_text"),
    [
        ("recorded", "it has 2 pods, but only 1 slot on 1 node"),
        ("minimum", "below the minimum of 4000m"),
        ("node-limit", "Fix: remove resources.limits.cpu"),
    ],
)
def test_worker_without_share_reported(predictions, name, expected_text):
    (finding,) = list_findings(predictions[name], "share")
    assert expected_text in finding


def test_memory_usage_above_share_reported(server):
    pool = Pool(server)
    (message,) = get_preflight(pool)["skipped"]
    assert "does not serve the metrics API" in message

    server.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", METRICS_DEFINITION)
    api_path = f"/apis/{METRICS_GROUP}/v1beta1"
    wait_until(lambda: server.request("GET", f"{api_path}/pods").status == 200, "the metrics API")
    for name, usage in (("w0", SHARE_MEMORY + 1024), ("w1", SHARE_MEMORY)):
        containers = [
            {"name": "worker", "usage": {"cpu": "1250000n", "memory": f"{usage // 1024}Ki"}},
            {"name": "proxy", "usage": {"cpu": "0", "memory": "20Gi"}},
        ]
        header = {"apiVersion": f"{METRICS_GROUP}/v1beta1", "kind": "PodMetrics", "metadata": {"name": name}}
        pool.create(api_path, "pods", header | {"window": "15s", "containers": containers})
    preflight = get_preflight(pool)
    (finding,) = list_findings(preflight["workloads"][0], "memory_usage")
    assert finding.startswith("1 worker would be OOM-killed")
    assert "w0 uses" in finding
    assert preflight["skipped"] == []


def test_forbidden_objects_named_and_skipped(server, tmp_path):
    pool = Pool(server)
    rbac_path = "/apis/rbac.authorization.k8s.io/v1"
    metadata = {"name": pool.name}
    rules = [{"apiGroups": [""], "resources": ["nodes", "pods"], "verbs": ["list"]}]
    server.create(f"{rbac_path}/clusterroles", {"metadata": metadata, "rules": rules})
    subject = {"kind": "ServiceAccount", "name": "default", "namespace": pool.name}
    binding = {"metadata": metadata, "subjects": [subject], "roleRef": {"kind": "ClusterRole", **metadata}}
    server.create(f"{rbac_path}/clusterrolebindings", binding)
    wait_until(lambda: server.is_allowed(f"system:serviceaccount:{pool.name}:default", "list", "nodes"), "the role")
    kubeconfig = server.write_kubeconfig(tmp_path / "config", token=server.create_token(pool.name, audience=None))
    preflight = get_preflight(pool, kubeconfig=kubeconfig)
    assert preflight["workloads"][0]["shares"][0]["cpu"] == SHARE_CPU
    subjects = ["HorizontalPodAutoscalers", "LimitRanges", "ResourceQuotas", "annotations", "memory", "spec"]
    assert [message.split()[1] for message in preflight["skipped"]] == subjects


def test_text_report_assumes_registry_only_until_installed(server):
    pool = Pool(server)
    output = normalize_whitespace(run_audit(server, "-n", pool.name).stdout)
    assert f"Deployment {pool.name}/pool: {SHARE_CPU}m CPU and 9.13Gi memory, as limits (3 slots per node" in output
    assert "the capacity registry is not running yet, and will request 500m CPU and 1Gi memory" in output
    assert "Fix: enable the feature gate" in output

    registry = build_registry(node=pool.name)
    registry["spec"]["containers"][0]["resources"] = {"requests": {"cpu": "310m"}}
    registry = server.add_object(registry)
    output = normalize_whitespace(run_audit(server, "-n", pool.name).stdout)
    server.delete(registry)
    assert f"/pool: {(NODE_CPU - 310) // 3 - 5}m CPU" in output
    assert "not running yet" not in output


def test_share_excludes_registry_on_only_schedulable_node(server):
    other_nodes = server.call("GET", "/api/v1/nodes")["items"]
    pool = Pool(server)
    with ExitStack() as stack:
        for node in other_nodes:
            server.patch(node, {"spec": {"unschedulable": True}})
            stack.callback(server.patch, node, {"spec": {"unschedulable": False}})
        (workload,) = get_preflight(pool)["workloads"]
    assert workload["shares"][0]["cpu"] == (NODE_CPU - 500) // 3 - 5
    assert workload["share_beside_registry"] is None


def test_assumed_sizes_match_manifests():
    sidecar = yaml.safe_load((REPO / "deploy/source/sidecar.yaml").read_text())
    assert sidecar["requests"] == DEFAULT_SIDECAR_REQUESTS
    assert sidecar["limits"] == SIDECAR_LIMITS
    deployment = yaml.safe_load((REPO / "deploy/registry/deployment.yaml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    assert parse_resources(container["resources"]["requests"]) == REGISTRY_REQUESTS
    assert {"name": "CAPACITY_AGENT_SELECTOR", "value": REGISTRY_SELECTORS} in container["env"]
