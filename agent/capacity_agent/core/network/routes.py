"""The connections that a sidecar needs: to the registry, and to the DNS server that resolves the registry's name."""

from collections import defaultdict
from collections.abc import Mapping
from enum import Enum, auto
from functools import cache
from ipaddress import ip_address

from msgspec import Struct, field
from msgspec.structs import replace

from capacity_agent.core.network.policy import Host, NetworkPolicy, Port

REGISTRY_LABELS = {"app.kubernetes.io/name": "capacity-agent", "app.kubernetes.io/component": "registry"}
CLUSTER_DNS_LABELS = ({"k8s-app": "kube-dns"}, {"dns.operator.openshift.io/daemonset-dns": "default"})
NODE_LOCAL_DNS_LABELS = {"k8s-app": "node-local-dns"}
_TARGET_LABELS = (REGISTRY_LABELS, NODE_LOCAL_DNS_LABELS, *CLUSTER_DNS_LABELS)
_TARGET_KEYS = frozenset(key for labels in _TARGET_LABELS for key in labels)
_DEFAULT_NAMESPACE = "capacity-agent"
_DEFAULT_PORT = Port(7510, name="grpc")
_DNS_PORT = Port(53, "UDP", "dns")
_NODE_LOCAL_DNS_ADDRESS = "169.254.20.10"


class PodNetwork(Struct, frozen=True, gc=False):
    """A pod's network settings."""

    host: Host
    dns_policy: str = ""
    nameservers: tuple[str, ...] = ()


class Service(Struct, frozen=True):
    """The fields of a Service that determine its endpoints."""

    selector: Mapping[str, str]
    target_ports: Mapping[int, int | str]  # by the Service's TCP port
    cluster_ip: str = ""  # "None" for a headless Service


class NetworkInventory(Struct):
    """The objects of a cluster that decide whether a sidecar reaches the registry."""

    pods: dict[str, PodNetwork] = field(default_factory=dict)  # by the pod's UID
    policies: dict[tuple[str, str], NetworkPolicy] = field(default_factory=dict)  # by namespace and name
    services: dict[tuple[str, str], Service] = field(default_factory=dict)
    namespace_labels: dict[str, Mapping[str, str]] = field(default_factory=dict)
    unreadable_namespaces: set[str] = field(default_factory=set)  # Their policies are incomplete.
    skipped: list[str] = field(default_factory=list)  # One message for each input that could not be read.


class TargetRole(Enum):
    """The service that a target provides."""

    REGISTRY = auto()
    DNS = auto()


class Target(Struct, frozen=True):
    """A destination of the sidecar. `selector` has the labels that identify its pods in a new policy."""

    role: TargetRole
    host: Host
    port: Port
    selector: Mapping[str, str] = {}

    def __str__(self) -> str:
        location = f"in namespace {self.host.namespace}" if self.host.namespace else "outside the pod network"
        service_name = "DNS" if self.role is TargetRole.DNS else "the registry"
        return f"{service_name} {location} ({self.port.protocol} {self.port.number})"


def has_labels(labels: Mapping[str, str], required: Mapping[str, str]) -> bool:
    """Return whether `labels` include all of `required`."""
    return required.items() <= labels.items()


def is_route_target(labels: Mapping[str, str]) -> bool:
    """Return whether `labels` are those of a registry or a DNS server."""
    return not _TARGET_KEYS.isdisjoint(labels) and any(has_labels(labels, required) for required in _TARGET_LABELS)


def is_ip_address(text: str) -> bool:
    """Return whether `text` is an IPv4 or IPv6 address."""
    try:
        ip_address(text)
    except ValueError:
        return False
    return True


def split_address(address: str) -> tuple[str, int]:
    """Return the host and port of HOST:PORT. The port is 7510 if `address` has no valid one."""
    host, _, port = address.strip().rpartition(":")
    if not (port.isdecimal() and len(port) <= len("65535")):
        return address.strip(), _DEFAULT_PORT.number
    return host.strip("[]"), int(port)


def parse_service_name(host: str, client_namespace: str) -> tuple[str, str] | None:
    """Return the namespace and name of the Service that `host` would resolve to, or None for any other host."""
    if is_ip_address(host) or host == "localhost":
        return None
    match host.lower().split("."):
        case [name]:
            return client_namespace, name
        case [name, namespace] | [name, namespace, "svc", *_]:
            return namespace, name
    return None


class TargetResolver:
    """Resolves registry addresses and DNS settings to targets. Absent pods are assumed to be installed by default."""

    def __init__(self, inventory: NetworkInventory) -> None:
        self._inventory = inventory
        self._hosts = [pod.host for pod in inventory.pods.values()]
        self._hosts_by_namespace: dict[str, list[Host]] = defaultdict(list)
        for host in self._hosts:
            self._hosts_by_namespace[host.namespace].append(host)
        self._cluster_dns = self._find_cluster_dns()
        self.default_address = self._find_default_address()
        self.resolve_registry = cache(self._resolve_registry)
        has_node_local_dns = any(has_labels(host.labels, NODE_LOCAL_DNS_LABELS) for host in self._hosts)
        self._node_local_dns = [self._build_nameserver(_NODE_LOCAL_DNS_ADDRESS)] if has_node_local_dns else []

    def resolve_dns(self, pod: PodNetwork) -> list[list[Target]]:
        """Return the alternative DNS services of `pod`, each as the list of its servers."""
        if pod.dns_policy == "None":
            return [self._resolve_nameserver(address) for address in pod.nameservers]
        if pod.dns_policy == "Default" or (pod.host.host_network and pod.dns_policy != "ClusterFirstWithHostNet"):
            return [[Target(TargetRole.DNS, Host(), _DNS_PORT)]]
        return [self._cluster_dns, self._node_local_dns] if self._node_local_dns else [self._cluster_dns]

    def _resolve_nameserver(self, address: str) -> list[Target]:
        for service in self._inventory.services.values():
            if service.cluster_ip == address and any(
                has_labels(service.selector, required) for required in CLUSTER_DNS_LABELS
            ):
                return self._cluster_dns
        return [self._build_nameserver(address)]

    @staticmethod
    def _build_nameserver(address: str) -> Target:
        return Target(TargetRole.DNS, Host(addresses=(address,)), _DNS_PORT)

    def _find_cluster_dns(self) -> list[Target]:
        for labels in CLUSTER_DNS_LABELS:
            hosts = [host for host in self._hosts if has_labels(host.labels, labels)]
            if hosts:
                return [
                    Target(role=TargetRole.DNS, host=host, port=_find_port(host, _DNS_PORT), selector=labels)
                    for host in hosts
                ]
        labels = CLUSTER_DNS_LABELS[0]
        return [
            Target(
                role=TargetRole.DNS,
                host=Host("kube-system", labels, ports=(_DNS_PORT,)),
                port=_DNS_PORT,
                selector=labels,
            )
        ]

    def _find_default_address(self) -> str:
        hosts = [host for host in self._hosts if has_labels(host.labels, REGISTRY_LABELS)]
        default_host = Host(_DEFAULT_NAMESPACE)
        host = min(hosts, key=lambda host: (host.namespace != _DEFAULT_NAMESPACE, host.namespace), default=default_host)
        return f"registry.{host.namespace}.svc:{_find_port(host, _DEFAULT_PORT).number}"

    def _resolve_registry(self, address: str, client_namespace: str) -> list[Target]:
        hostname, port_number = split_address(address)
        if is_ip_address(hostname):
            return self._resolve_ip_address(hostname, port_number)
        if hostname == "localhost":
            return []
        service_key = parse_service_name(hostname, client_namespace)
        if service_key and self._is_in_cluster(service_key, hostname):
            return self._resolve_service(service_key, port_number)
        return [Target(TargetRole.REGISTRY, Host(), Port(port_number))]

    def _is_in_cluster(self, service_key: tuple[str, str], hostname: str) -> bool:
        if service := self._inventory.services.get(service_key):
            return bool(service.selector)
        return ".svc" in hostname or service_key[0] == _DEFAULT_NAMESPACE or service_key[0] in self._hosts_by_namespace

    def _resolve_ip_address(self, address: str, port_number: int) -> list[Target]:
        if ip_address(address).is_loopback:
            return []
        for service_key, service in self._inventory.services.items():
            if service.cluster_ip == address and service.selector:
                return self._resolve_service(service_key, port_number)
        for host in self._hosts:
            if address in host.addresses and has_labels(host.labels, REGISTRY_LABELS):
                return [Target(role=TargetRole.REGISTRY, host=host, port=Port(port_number), selector=REGISTRY_LABELS)]
        return [Target(TargetRole.REGISTRY, Host(addresses=(address,)), Port(port_number))]

    def _resolve_service(self, service_key: tuple[str, str], port_number: int) -> list[Target]:
        """Return the Service's pods. Policies apply after a ClusterIP is translated, so the port is the targetPort."""
        namespace = service_key[0]
        service = self._inventory.services.get(service_key) or Service(REGISTRY_LABELS, {})
        target_port = service.target_ports.get(port_number, port_number)
        if service.cluster_ip == "None":
            target_port = port_number
        port = Port(port_number, name=target_port) if isinstance(target_port, str) else Port(target_port)
        hosts = [
            host for host in self._hosts_by_namespace.get(namespace, ()) if has_labels(host.labels, service.selector)
        ]
        if not hosts:
            ports = (replace(port, name=port.name or _DEFAULT_PORT.name),)
            hosts = [Host(namespace, REGISTRY_LABELS | dict(service.selector), ports=ports)]
        return [
            Target(role=TargetRole.REGISTRY, host=host, port=_find_port(host, port), selector=service.selector)
            for host in hosts
        ]


def _find_port(host: Host, default: Port) -> Port:
    """Return the port of `host` that has the name and protocol of `default`, or else `default`."""
    named_ports = [port for port in host.ports if port.name and port.name == default.name]
    return next((port for port in named_ports if port.protocol == default.protocol), default)
