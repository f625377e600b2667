import json

import pytest
import yaml

from tests.support.builders import build_node, write_dump
from tests.support.network import DNS_RULE, REGISTRY_LABELS, build_policy, build_registry, build_server, build_worker
from tests.support.processes import REPO, reserve_port, run_cli, wait_until

DENY_EGRESS = build_policy("deny", policyTypes=["Egress"])
DNS_ONLY = build_policy("dns-only", policyTypes=["Egress"], egress=[DNS_RULE])
SHIPPED_POLICY = yaml.safe_load((REPO / "deploy/registry/network-policy.yaml").read_text())
REGISTRY = "the registry in namespace capacity-agent (TCP 7510)"
DNS = "DNS in namespace kube-system (UDP 53)"
SERVICE = {
    "apiVersion": "v1",
    "kind": "Service",
    "metadata": {"name": "shares", "namespace": "infra"},
    "spec": {"clusterIP": "10.96.0.7", "selector": REGISTRY_LABELS, "ports": [{"port": 443, "targetPort": "grpc"}]},
}
NAMESPACE = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "capacity-agent", "labels": {"tier": "a"}}}


def allow_egress(rule):
    return build_policy(policyTypes=["Egress"], egress=[DNS_RULE, rule])


def audit_objects(tmp_path, *items, output="json"):
    return run_cli(
        "audit",
        "--cluster",
        write_dump(tmp_path / "dump.json", build_node(), build_node("node-b"), *items),
        "-o",
        output,
    )


def get_blocked_routes(result):
    return json.loads(result.stdout)["network_policies"]["blocked"]


def parse_printed_policies(output):
    return [yaml.safe_load(block) for block in output.split("\n\n") if block.startswith("    apiVersion:")]


OTHER_TIER = allow_egress({"to": [{"namespaceSelector": {"matchLabels": {"tier": "b"}}}]})
OPENSHIFT_DNS = build_server(
    {"dns.operator.openshift.io/daemonset-dns": "default"},
    namespace="openshift-dns",
    port={"name": "dns", "containerPort": 5353, "protocol": "UDP"},
)
BLOCKED_CASES = {
    "default deny": ([build_worker(), DENY_EGRESS], [DNS, REGISTRY]),
    "only DNS": ([build_worker(), DNS_ONLY, SHIPPED_POLICY], [REGISTRY]),
    "no DNS": ([build_worker(), build_policy(policyTypes=["Egress"], egress=[{"ports": [{"port": 7510}]}])], [DNS]),
    "registry ingress": ([build_worker(), build_policy(namespace="capacity-agent")], [REGISTRY]),
    "DNS ingress": ([build_worker(), build_policy(namespace="kube-system")], [DNS]),
    "namespace labels": ([build_worker(), NAMESPACE, OTHER_TIER], [REGISTRY]),
    "hostNetwork": (
        [build_worker(node="node-b", hostNetwork=True, status={"podIP": "10.0.0.2"}), build_registry(), SHIPPED_POLICY],
        [REGISTRY],
    ),
    "targetPort": (
        [
            build_worker(registry="shares.infra:443"),
            build_registry("infra", 9000),
            SERVICE,
            allow_egress({"ports": [{"port": 443}]}),
        ],
        ["the registry in namespace infra (TCP 9000)"],
    ),
    "IP address": (
        [build_worker(registry="192.0.2.1:80"), DENY_EGRESS],
        ["the registry outside the pod network (TCP 80)"],
    ),
    "OpenShift DNS": (
        [build_worker(), OPENSHIFT_DNS, allow_egress({"ports": [{"port": 7510}]})],
        ["DNS in namespace openshift-dns (UDP 5353)"],
    ),
}


@pytest.mark.parametrize("name", BLOCKED_CASES)
def test_suggested_policy_clears_finding(tmp_path, name):
    items, expected_destinations = BLOCKED_CASES[name]
    result = audit_objects(tmp_path, *items)
    (route,) = get_blocked_routes(result)
    assert route["destinations"] == expected_destinations
    assert result.returncode == 1
    assert audit_objects(tmp_path, *items, route["policy_to_add"]).returncode == 0


@pytest.mark.parametrize(
    "items",
    [
        [SHIPPED_POLICY, build_policy(policyTypes=["Ingress"])],
        [build_registry(), allow_egress({"ports": [{"port": "grpc"}], "to": [{"ipBlock": {"cidr": "10.1.0.0/16"}}]})],
        [DENY_EGRESS | {"apiVersion": "projectcalico.org/v3"}],
    ],
    ids=["open egress", "allowed", "other API group"],
)
def test_no_policy_suggested_for_open_route(tmp_path, items):
    result = audit_objects(tmp_path, build_worker(), *items)
    assert get_blocked_routes(result) == []
    assert result.returncode == 0


def test_worker_without_sidecar_keeps_exit_code(tmp_path):
    result = audit_objects(tmp_path, build_worker(registry=None), build_registry("infra", 9000), DNS_ONLY)
    assert get_blocked_routes(result)[0]["destinations"] == ["the registry in namespace infra (TCP 9000)"]
    assert result.returncode == 0


def test_suggested_policy_selects_only_isolated_pods(tmp_path):
    selector = {"matchLabels": {"app": "pool"}, "matchExpressions": [{"key": "open", "operator": "DoesNotExist"}]}
    result = audit_objects(
        tmp_path, build_worker(), build_policy(podSelector=selector, policyTypes=["Egress"]), output="wide"
    )
    (policy,) = parse_printed_policies(result.stdout)
    assert policy["spec"]["podSelector"] == selector | {"matchLabels": {"app": "pool", "capacity-agent/worker": "true"}}


@pytest.mark.parametrize(
    ("policies", "expected_message"),
    [
        ([OTHER_TIER], "depends on namespace labels"),
        ([DENY_EGRESS, allow_egress({"to": [{"ipBlock": {"cidr": "x"}}]})], "NetworkPolicy default/policy is invalid"),
    ],
)
def test_undecidable_route_named_and_skipped(tmp_path, policies, expected_message):
    result = audit_objects(tmp_path, build_worker(), *policies)
    assert expected_message in result.stderr
    assert result.returncode == 0


def test_policy_read_from_yaml_file_in_directory(tmp_path):
    write_dump(tmp_path / "cluster.json", build_node(), build_worker())
    (tmp_path / "policy.yaml").write_text(yaml.safe_dump(DNS_ONLY))
    (tmp_path / "template.yaml").write_text("kind: Service\n{{- if .Values.enabled }}")
    assert get_blocked_routes(run_cli("audit", "--cluster", tmp_path, "-o", "json"))[0]["destinations"] == [REGISTRY]


@pytest.fixture
def blocked_cluster(k8s):
    """A worker whose egress is denied, and a registry in another namespace whose ingress is denied."""
    registry_namespace = f"{k8s.namespace}-registry"
    registry = k8s.api.add_object(build_registry(registry_namespace, 9000, node=k8s.node))
    k8s.api.add_object(
        build_worker("worker", k8s.node, k8s.namespace, registry=f"registry.{registry_namespace}.svc:9000")
    )
    apply_policy(k8s, build_policy("deny", k8s.namespace, egress=[{"ports": [{"port": 443}]}]))
    apply_policy(k8s, build_policy("deny", registry_namespace))
    yield k8s
    k8s.api.delete(registry)
    for namespace in (k8s.namespace, registry_namespace):
        k8s.api.call("DELETE", f"/apis/networking.k8s.io/v1/namespaces/{namespace}/networkpolicies")


def apply_policy(k8s, policy):
    path = f"/apis/networking.k8s.io/v1/namespaces/{policy['metadata']['namespace']}/networkpolicies"
    k8s.api.create(f"{path}?fieldValidation=Strict", policy)


def test_live_printed_policies_clear_finding(blocked_cluster):
    command = ["audit", "--kubeconfig", blocked_cluster.api.kubeconfig, "-n", blocked_cluster.namespace]
    result = run_cli(*command)
    assert result.returncode == 1
    policies = parse_printed_policies(result.stdout)
    assert [policy["spec"]["policyTypes"] for policy in policies] == [["Egress"], ["Ingress"]]
    for policy in policies:
        apply_policy(blocked_cluster, policy)
    result = run_cli(*command)
    assert "NetworkPolicy" not in result.stdout
    assert result.returncode == 0


def grant_list(k8s, *, group, resources, namespace=""):
    path = "/apis/rbac.authorization.k8s.io/v1"
    metadata = {"name": f"{k8s.namespace}-{resources[0]}"}
    rules = [{"apiGroups": [group], "resources": resources, "verbs": ["list"]}]
    k8s.api.create(f"{path}/clusterroles", {"metadata": metadata, "rules": rules})
    subject = {"kind": "ServiceAccount", "name": "default", "namespace": k8s.namespace}
    binding = {"metadata": metadata, "subjects": [subject], "roleRef": {"kind": "ClusterRole", **metadata}}
    k8s.api.create(
        f"{path}/namespaces/{namespace}/rolebindings" if namespace else f"{path}/clusterrolebindings", binding
    )
    user = f"system:serviceaccount:{k8s.namespace}:default"
    wait_until(
        lambda: k8s.api.is_allowed(user=user, verb="list", resource=resources[0], group=group, namespace=namespace),
        "the role",
    )


def test_live_forbidden_objects_named_and_skipped(blocked_cluster):
    k8s = blocked_cluster
    kubeconfig = k8s.api.write_kubeconfig(
        k8s.directory / "config", token=k8s.api.create_token(k8s.namespace, audience=None)
    )
    command = ["audit", "--kubeconfig", kubeconfig, "-n", k8s.namespace, "-o", "json"]
    grant_list(k8s, group="", resources=["nodes", "pods"])
    result = run_cli(*command)
    assert 'cannot list resource "networkpolicies"' in result.stderr
    assert result.returncode == 0

    grant_list(k8s, group="networking.k8s.io", resources=["networkpolicies"], namespace=k8s.namespace)
    result = run_cli(*command)
    assert [route["direction"] for route in get_blocked_routes(result)] == ["Egress"]
    assert f"the NetworkPolicies of kube-system, {k8s.namespace}-registry" in result.stderr
    assert 'cannot list resource "namespaces"' in result.stderr


def test_waiting_sidecar_names_network_policies(k8s):
    sidecar = k8s.start_sidecar(None, "--registry", f"127.0.0.1:{reserve_port()}", pod=k8s.add_pod())
    assert "NetworkPolic" in json.dumps(sidecar.wait_for_waiting_record("the capacity registry at"))
