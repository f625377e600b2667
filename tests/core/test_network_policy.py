"""Evaluation of NetworkPolicies for one connection."""

import json
from ipaddress import ip_address, ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from capacity_agent.core.network.policy import Connection, Direction, Host, Match, Port, evaluate_connection
from capacity_agent.kube.objects.network_policies import parse_network_policy

CLIENT = Host(
    namespace="pool", labels={"app": "worker"}, namespace_labels={"team": "a"}, addresses=("10.1.0.5",), node="node-a"
)
SERVER = Host(
    namespace="system",
    labels={"app": "server"},
    namespace_labels={"team": "b"},
    addresses=("10.2.0.9", "fd00::9"),
    ports=(Port(7510, "TCP", "grpc"),),
    node="node-b",
)
ANY_NAMESPACE = {"namespaceSelector": {}}


def evaluate_policies(*specs, direction=Direction.EGRESS, source=CLIENT, destination=SERVER):
    namespace = source.namespace if direction is Direction.EGRESS else destination.namespace
    policies = [parse_network_policy(json.dumps({"spec": spec}), namespace=namespace, name="p") for spec in specs]
    return evaluate_connection(policies, Connection(source, destination, Port(7510)), direction)


def build_egress_spec(*peers):
    return {"egress": [{"to": peers}]}


def build_expression(key, operator, *values):
    return {"matchExpressions": [{"key": key, "operator": operator, "values": values}]}


def build_ip_block(cidr, *excluded):
    return {"ipBlock": {"cidr": cidr, "except": excluded}}


@pytest.mark.parametrize(
    ("spec", "expected_egress", "expected_ingress"),
    [
        ({}, Match.YES, Match.NO),
        ({"egress": []}, Match.YES, Match.NO),
        ({"egress": [{"ports": [{"port": 1}]}]}, Match.NO, Match.NO),
        ({"policyTypes": ["Egress"]}, Match.NO, Match.YES),
        ({"policyTypes": ["Ingress"], "egress": [{"ports": [{"port": 1}]}]}, Match.YES, Match.NO),
        ({"egress": [{}], "ingress": [{"from": [], "ports": []}]}, Match.YES, Match.YES),
        ({"podSelector": {"matchLabels": {"app": "other"}}, "policyTypes": ["Egress"]}, Match.YES, Match.YES),
    ],
)
def test_policy_isolation(spec, expected_egress, expected_ingress):
    assert evaluate_policies(spec) is expected_egress
    assert evaluate_policies(spec, direction=Direction.INGRESS) is expected_ingress


def test_policies_are_additive():
    assert evaluate_policies({"policyTypes": ["Egress"]}, build_egress_spec(ANY_NAMESPACE)) is Match.YES


def test_peer_and_port_must_match_in_one_rule():
    rules = [{"to": [ANY_NAMESPACE], "ports": [{"port": 1}]}, {"to": [{"podSelector": {}}], "ports": [{"port": 7510}]}]
    assert evaluate_policies({"egress": rules}) is Match.NO


@pytest.mark.parametrize(
    ("port", "expected"),
    [
        ({"port": 7510}, Match.YES),
        ({"port": "7510"}, Match.YES),
        ({"port": 7510, "protocol": "UDP"}, Match.NO),
        ({"protocol": "TCP"}, Match.YES),
        ({"protocol": "SCTP"}, Match.NO),
        ({"port": 7000, "endPort": 7510}, Match.YES),
        ({"port": 7000, "endPort": 7509}, Match.NO),
        ({"port": 7511, "endPort": 8000}, Match.NO),
        ({"port": "grpc"}, Match.YES),
        ({"port": "metrics"}, Match.NO),
    ],
)
def test_port_matching(port, expected):
    assert evaluate_policies({"egress": [{"ports": [port]}]}) is expected


@pytest.mark.parametrize(
    ("peer", "expected"),
    [
        ({"podSelector": {}}, Match.NO),
        (ANY_NAMESPACE, Match.YES),
        (ANY_NAMESPACE | {"podSelector": {"matchLabels": {"app": "other"}}}, Match.NO),
        (ANY_NAMESPACE | {"podSelector": build_expression("app", "In", "other", "server")}, Match.YES),
        ({"namespaceSelector": build_expression("team", "NotIn", "b")}, Match.NO),
        ({"namespaceSelector": build_expression("absent", "NotIn", "b")}, Match.YES),
        ({"namespaceSelector": build_expression("team", "Exists")}, Match.YES),
        ({"namespaceSelector": build_expression("team", "DoesNotExist")}, Match.NO),
        ({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "system"}}}, Match.YES),
        (build_ip_block("10.0.0.0/8"), Match.YES),
        (build_ip_block("10.0.0.0/8", "10.2.0.0/16"), Match.NO),
        (build_ip_block("fd00::/64"), Match.YES),
        (build_ip_block("192.0.2.0/24"), Match.NO),
    ],
)
def test_peer_matching(peer, expected):
    assert evaluate_policies(build_egress_spec(peer)) is expected


@pytest.mark.parametrize(
    ("peer", "expected"),
    [
        ({"namespaceSelector": {"matchLabels": {"team": "b"}}}, Match.UNKNOWN),
        ({"namespaceSelector": {"matchLabels": {"team": "b", "kubernetes.io/metadata.name": "other"}}}, Match.NO),
        (build_ip_block("0.0.0.0/0", "169.254.169.254/32"), Match.YES),
        (build_ip_block("0.0.0.0/0", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10"), Match.NO),
        (build_ip_block("10.0.0.0/16"), Match.UNKNOWN),
        (build_ip_block("192.0.2.0/24"), Match.NO),
    ],
)
def test_peer_with_unknown_address_and_namespace_labels(peer, expected):
    assert evaluate_policies(build_egress_spec(peer), destination=Host("system")) is expected


def test_host_network_pod_not_isolated():
    assert evaluate_policies({"policyTypes": ["Egress"]}, source=replace(CLIENT, host_network=True)) is Match.YES


@pytest.mark.parametrize(
    ("peer", "node", "expected"),
    [
        (ANY_NAMESPACE, "node-a", Match.NO),
        (ANY_NAMESPACE, "node-b", Match.YES),
        (build_ip_block("10.1.0.0/24"), "node-a", Match.YES),
    ],
)
def test_ingress_from_host_network_pod(peer, node, expected):
    source = replace(CLIENT, host_network=True, node=node)
    assert evaluate_policies({"ingress": [{"from": [peer]}]}, direction=Direction.INGRESS, source=source) is expected


NETWORKS = st.builds(
    lambda host, prefix: ip_network(f"10.0.0.{host}/{prefix}", strict=False), st.integers(0, 15), st.integers(28, 32)
)


@given(NETWORKS, st.lists(NETWORKS, max_size=3), st.integers(0, 15))
def test_ip_block_equals_set_difference(cidr, excluded, host_index):
    address = ip_address(f"10.0.0.{host_index}")
    expected = address in set(cidr).difference(*excluded)
    spec = build_egress_spec(build_ip_block(str(cidr), *map(str, excluded)))
    assert evaluate_policies(spec, destination=Host(addresses=(str(address),))) is (Match.YES if expected else Match.NO)
