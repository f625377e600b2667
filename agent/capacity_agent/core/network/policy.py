"""Evaluates Kubernetes NetworkPolicies for one connection."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum, StrEnum
from ipaddress import IPv4Network, IPv6Network, collapse_addresses, ip_network
from typing import Any

from msgspec import Struct

NAMESPACE_NAME_LABEL = "kubernetes.io/metadata.name"
Network = IPv4Network | IPv6Network
_POD_RANGES = tuple(map(ip_network, ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7")))
_ALL_RANGES = (ip_network("0.0.0.0/0"), ip_network("::/0"))


class Match(IntEnum):
    """A three-valued result, ordered so that `min` is AND and `max` is OR."""

    NO = 0
    UNKNOWN = 1
    YES = 2


class Direction(StrEnum):
    """The direction of traffic, as in a policy's `policyTypes`."""

    INGRESS = "Ingress"
    EGRESS = "Egress"


class LabelExpression(Struct, frozen=True):
    """An entry of a selector's `matchExpressions`."""

    key: str
    operator: str  # In, NotIn, Exists or DoesNotExist
    values: tuple[str, ...] = ()

    def matches(self, labels: Mapping[str, str]) -> bool:
        """Return whether `labels` satisfy the expression. NotIn matches a missing key."""
        is_present = labels.get(self.key) in self.values if self.operator in ("In", "NotIn") else self.key in labels
        return is_present == (self.operator in ("In", "Exists"))


class LabelSelector(Struct, frozen=True):
    """The conjunction of `expressions`. An empty selector matches everything."""

    expressions: tuple[LabelExpression, ...] = ()

    def matches(self, labels: Mapping[str, str]) -> bool:
        """Return whether `labels` satisfy every expression."""
        return all(expression.matches(labels) for expression in self.expressions)


class Port(Struct, frozen=True):
    """A container's port, or the destination port of a connection."""

    number: int
    protocol: str = "TCP"
    name: str = ""


class PortRange(Struct, frozen=True):
    """An entry of a rule's `ports`. `port` is a number, a name, or None for all ports of the protocol."""

    protocol: str = "TCP"
    port: int | str | None = None
    end_port: int | None = None


class IpBlock(Struct, frozen=True):
    """A CIDR range, without the `excluded` ranges."""

    cidr: Network
    excluded: tuple[Network, ...] = ()


class Peer(Struct, frozen=True):
    """An entry of a rule's `to` or `from`."""

    pod_selector: LabelSelector | None = None
    namespace_selector: LabelSelector | None = None
    ip_block: IpBlock | None = None


class Rule(Struct, frozen=True):
    """Empty `peers` match every peer, and empty `ports` match every port."""

    peers: tuple[Peer, ...] = ()
    ports: tuple[PortRange, ...] = ()


class NetworkPolicy(Struct, frozen=True):
    """A NetworkPolicy's name and spec."""

    namespace: str
    name: str
    pod_selector: LabelSelector = LabelSelector()
    policy_types: tuple[Direction, ...] = ()
    ingress: tuple[Rule, ...] = ()
    egress: tuple[Rule, ...] = ()

    def get_rules(self, direction: Direction) -> tuple[Rule, ...] | None:
        """Return the rules for `direction`, or None if the policy does not isolate pods in that direction.

        Without `policy_types`, a policy isolates for ingress, and for egress only if it has an egress rule.
        """
        default_types = tuple(Direction) if self.egress else (Direction.INGRESS,)
        if direction not in (self.policy_types or default_types):
            return None
        return self.egress if direction is Direction.EGRESS else self.ingress


class Host(Struct, frozen=True):
    """One end of a connection: a pod, or with an empty `namespace` an address that is not a pod's."""

    namespace: str = ""
    labels: Mapping[str, str] = {}
    namespace_labels: Mapping[str, str] | None = None  # None if the Namespace was not read.
    addresses: tuple[str, ...] = ()  # Empty if unknown.
    ports: tuple[Port, ...] = ()
    node: str = ""
    host_network: bool = False

    @property
    def is_selectable(self) -> bool:
        """Whether selectors apply. Network plugins treat a hostNetwork pod's traffic as its node's."""
        return bool(self.namespace) and not self.host_network


class Connection(Struct, frozen=True):
    """A connection from `source` to `port` of `destination`."""

    source: Host
    destination: Host
    port: Port


def parse_addresses(host: Host) -> list[Network]:
    """Return the addresses of `host` as single-address networks, without any that an anonymiser made invalid."""
    networks = []
    for address in host.addresses:
        with suppress(ValueError):
            networks.append(ip_network(address))
    return networks


def find_isolating_policies(policies: Iterable[NetworkPolicy], host: Host, direction: Direction) -> list[NetworkPolicy]:
    """Return the policies that isolate `host` in `direction`."""
    if not host.is_selectable:
        return []
    return [
        policy
        for policy in policies
        if policy.namespace == host.namespace
        and policy.get_rules(direction) is not None
        and policy.pod_selector.matches(host.labels)
    ]


def evaluate_connection(policies: Iterable[NetworkPolicy], connection: Connection, direction: Direction) -> Match:
    """Return whether `policies` allow `connection` to leave its source (EGRESS) or enter its destination (INGRESS).

    A pod that no policy isolates allows everything. Otherwise the union of the isolating policies' rules decides.
    """
    local = connection.source
    remote = connection.destination
    if direction is Direction.INGRESS:
        local, remote = remote, local
        if remote.host_network and remote.node and remote.node == local.node:
            return Match.YES  # A pod always accepts connections from its own node.
    isolating_policies = find_isolating_policies(policies, local, direction)
    if not isolating_policies:
        return Match.YES
    rules = [rule for policy in isolating_policies for rule in policy.get_rules(direction) or ()]
    results = [_match_peers(rule.peers, remote, local.namespace) for rule in rules if _match_ports(rule, connection)]
    return max(results, default=Match.NO)


def _match_ports(rule: Rule, connection: Connection) -> bool:
    return not rule.ports or any(_match_port(port_range, connection) for port_range in rule.ports)


def _match_port(port_range: PortRange, connection: Connection) -> bool:
    port = connection.port
    if port_range.protocol != port.protocol:
        return False
    if port_range.port is None:
        return True
    if isinstance(port_range.port, str):
        return Port(port.number, port.protocol, port_range.port) in connection.destination.ports
    return port_range.port <= port.number <= (port_range.end_port or port_range.port)


def _match_peers(peers: Sequence[Peer], host: Host, policy_namespace: str) -> Match:
    return max((_match_peer(peer, host, policy_namespace) for peer in peers), default=Match.YES)


def _match_peer(peer: Peer, host: Host, policy_namespace: str) -> Match:
    if peer.ip_block:
        return _match_ip_block(peer.ip_block, host)
    if not host.is_selectable:
        return Match.NO
    if peer.pod_selector and not peer.pod_selector.matches(host.labels):
        return Match.NO
    if peer.namespace_selector is None:
        return _to_match(host.namespace == policy_namespace)
    expressions = peer.namespace_selector.expressions
    return min((_match_namespace(expression, host) for expression in expressions), default=Match.YES)


def _match_namespace(expression: LabelExpression, host: Host) -> Match:
    if expression.key == NAMESPACE_NAME_LABEL:
        return _to_match(expression.matches({NAMESPACE_NAME_LABEL: host.namespace}))
    if host.namespace_labels is None:
        return Match.UNKNOWN
    return _to_match(expression.matches(host.namespace_labels))


def _match_ip_block(block: IpBlock, host: Host) -> Match:
    """Match any address of `host`. A pod whose address is unknown is assumed to be in a private range."""
    if networks := parse_addresses(host):
        return max(_match_range(block, network) for network in networks)
    ranges = _POD_RANGES if host.namespace else _ALL_RANGES
    results = {_match_range(block, network) for network in ranges if network.version == block.cidr.version}
    return results.pop() if len(results) == 1 else Match.UNKNOWN


def _match_range(block: IpBlock, addresses: Network) -> Match:
    """Return YES if `block` contains all of `addresses`, NO if it contains none, and otherwise UNKNOWN."""
    if not block.cidr.overlaps(addresses):
        return Match.NO
    # Two CIDR ranges that overlap are nested, so their intersection is the one with the longer prefix.
    intersection = max(block.cidr, addresses, key=lambda network: network.prefixlen)
    excluded: list[Any] = [network for network in block.excluded if network.overlaps(intersection)]
    if any(network.prefixlen <= intersection.prefixlen for network in collapse_addresses(excluded)):
        return Match.NO
    return Match.YES if intersection == addresses and not excluded else Match.UNKNOWN


def _to_match(condition: bool) -> Match:
    return Match.YES if condition else Match.NO
