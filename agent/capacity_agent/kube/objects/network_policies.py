"""Parses NetworkPolicies, Services, Namespaces and pods' network settings from Kubernetes' JSON."""

from contextlib import suppress
from functools import lru_cache
from ipaddress import ip_network
from typing import Literal

import msgspec

from capacity_agent.core.network.policy import (
    Direction,
    Host,
    IpBlock,
    LabelExpression,
    LabelSelector,
    NetworkPolicy,
    Peer,
    Port,
    PortRange,
    Rule,
)
from capacity_agent.core.network.routes import NetworkInventory, PodNetwork, Service, is_ip_address
from capacity_agent.kube.objects.schema import Fields, KubeObject, Spec, Status

NETWORK_GROUPS = {"NetworkPolicy": "networking.k8s.io", "Service": "", "Namespace": ""}


class _Expression(Fields, frozen=True):
    key: str
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: tuple[str, ...] | None = None


class _Selector(Fields, frozen=True):
    match_labels: dict[str, str] | None = None
    match_expressions: tuple[_Expression, ...] | None = None


class _IpBlock(Fields, frozen=True):
    cidr: str
    excluded: tuple[str, ...] | None = msgspec.field(default=None, name="except")


class _Peer(Fields, frozen=True):
    pod_selector: _Selector | None = None
    namespace_selector: _Selector | None = None
    ip_block: _IpBlock | None = None


class _Port(Fields, frozen=True):
    """A port of a rule, a Service or a container."""

    name: str | None = None
    protocol: str | None = None
    port: int | str | None = None
    end_port: int | None = None
    target_port: int | str | None = None
    container_port: int = 0


class _Rule(Fields, frozen=True):
    to: tuple[_Peer, ...] | None = None
    sources: tuple[_Peer, ...] | None = msgspec.field(default=None, name="from")
    ports: tuple[_Port, ...] | None = None


class _PolicySpec(Fields, frozen=True):
    pod_selector: _Selector | None = None
    policy_types: tuple[Direction, ...] | None = None
    ingress: tuple[_Rule, ...] | None = None
    egress: tuple[_Rule, ...] | None = None


class _ServiceSpec(Fields, frozen=True):
    selector: dict[str, str] | None = None
    ports: tuple[_Port, ...] | None = None
    cluster_ip: str | None = msgspec.field(default=None, name="clusterIP")


class _Object[T](Fields, frozen=True):
    spec: T | None = None


class _DnsConfig(Fields, frozen=True):
    nameservers: tuple[str, ...] | None = None


def add_network_object(inventory: NetworkInventory, kind: str, item: KubeObject, *, data: bytes | msgspec.Raw) -> None:
    """Add an object of a kind in NETWORK_GROUPS. An invalid object is recorded in `inventory.skipped`."""
    namespace = item.metadata.namespace
    name = item.metadata.name
    try:
        if kind == "Namespace":
            inventory.namespace_labels[name] = item.metadata.labels or {}
        elif kind == "Service":
            inventory.services[namespace, name] = _parse_service(data)
        else:
            inventory.policies[namespace, name] = parse_network_policy(data, namespace=namespace, name=name)
    except ValueError as error:
        message = f"{kind} {namespace}/{name} is invalid ({error})"
        if kind == "NetworkPolicy":
            inventory.unreadable_namespaces.add(namespace)
            message = f"the NetworkPolicies of namespace {namespace}: {message}"
        inventory.skipped.append(message)


def parse_network_policy(data: bytes | msgspec.Raw, *, namespace: str, name: str) -> NetworkPolicy:
    """Parse a NetworkPolicy. Raise ValueError for an invalid field."""
    spec = msgspec.json.decode(data, type=_Object[_PolicySpec], strict=False).spec or _PolicySpec()
    return NetworkPolicy(
        namespace=namespace,
        name=name,
        pod_selector=_parse_selector(spec.pod_selector or _Selector()),
        policy_types=spec.policy_types or (),
        ingress=tuple(_parse_rule(rule.sources, rule.ports) for rule in spec.ingress or ()),
        egress=tuple(_parse_rule(rule.to, rule.ports) for rule in spec.egress or ()),
    )


def parse_pod_network(item: KubeObject) -> PodNetwork:
    """Return a pod's network settings. Malformed ports and nameservers are treated as absent."""
    spec = item.spec or Spec()
    status = item.status or Status()
    containers = (spec.containers or ()) + (spec.init_containers or ())
    addresses = [entry.ip for entry in status.pod_ips] if status.pod_ips else [status.pod_ip or ""]
    host = Host(
        namespace=item.metadata.namespace,
        labels=item.metadata.labels or {},
        addresses=tuple(filter(None, addresses)),
        ports=tuple(port for container in containers for port in _parse_container_ports(bytes(container.ports))),
        node=spec.node_name or "",
        host_network=bool(spec.host_network),
    )
    return PodNetwork(host, spec.dns_policy or "", _parse_nameservers(bytes(spec.dns_config)))


@lru_cache(maxsize=1024)
def _parse_container_ports(data: bytes) -> tuple[Port, ...]:
    with suppress(msgspec.ValidationError):
        ports = msgspec.json.decode(data, type=list[_Port] | None, strict=False) or []
        return tuple(Port(port.container_port, port.protocol or "TCP", port.name or "") for port in ports)
    return ()


@lru_cache(maxsize=1024)
def _parse_nameservers(data: bytes) -> tuple[str, ...]:
    with suppress(msgspec.ValidationError):
        config = msgspec.json.decode(data, type=_DnsConfig | None) or _DnsConfig()
        return tuple(filter(is_ip_address, config.nameservers or ()))
    return ()


def _parse_service(data: bytes | msgspec.Raw) -> Service:
    spec = msgspec.json.decode(data, type=_Object[_ServiceSpec], strict=False).spec or _ServiceSpec()
    tcp_ports = [port for port in spec.ports or () if port.protocol in (None, "TCP")]
    target_ports = {int(port.port): _parse_port(port.target_port or port.port) for port in tcp_ports if port.port}
    return Service(selector=spec.selector or {}, target_ports=target_ports, cluster_ip=spec.cluster_ip or "")


def _parse_port(port: int | str) -> int | str:
    """Convert a numeric string, which a YAML dump yields. A port's name always contains a letter."""
    return int(port) if isinstance(port, str) and port.isdecimal() else port


def _parse_rule(peers: tuple[_Peer, ...] | None, ports: tuple[_Port, ...] | None) -> Rule:
    ranges = [
        PortRange(port.protocol or "TCP", port.port and _parse_port(port.port), port.end_port) for port in ports or ()
    ]
    return Rule(peers=tuple(map(_parse_peer, peers or ())), ports=tuple(ranges))


def _parse_peer(peer: _Peer) -> Peer:
    if block := peer.ip_block:
        excluded = tuple(ip_network(cidr, strict=False) for cidr in block.excluded or ())
        return Peer(ip_block=IpBlock(ip_network(block.cidr, strict=False), excluded))
    if peer.pod_selector is None and peer.namespace_selector is None:
        raise ValueError("a peer must have a podSelector, a namespaceSelector or an ipBlock")
    return Peer(
        pod_selector=_parse_selector(peer.pod_selector) if peer.pod_selector else None,
        namespace_selector=_parse_selector(peer.namespace_selector) if peer.namespace_selector else None,
    )


def _parse_selector(selector: _Selector) -> LabelSelector:
    labels = [LabelExpression(key, "In", (value,)) for key, value in (selector.match_labels or {}).items()]
    expressions = [
        LabelExpression(expression.key, expression.operator, expression.values or ())
        for expression in selector.match_expressions or ()
    ]
    return LabelSelector((*labels, *expressions))
