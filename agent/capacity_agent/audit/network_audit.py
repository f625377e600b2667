"""Finds the NetworkPolicies that block sidecars' connections, and builds the policies that would allow them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct, field
from msgspec.structs import replace

from capacity_agent.core.model.pods import Pod
from capacity_agent.core.network.policy import (
    NAMESPACE_NAME_LABEL,
    Connection,
    Direction,
    Host,
    IpBlock,
    LabelExpression,
    LabelSelector,
    Match,
    NetworkPolicy,
    Peer,
    PortRange,
    Rule,
    evaluate_connection,
    find_isolating_policies,
    parse_addresses,
)
from capacity_agent.core.network.routes import (
    NetworkInventory,
    PodNetwork,
    Target,
    TargetResolver,
    TargetRole,
    has_labels,
    is_ip_address,
    split_address,
)

_WORKER_LABELS = {"capacity-agent/worker": "true"}


class BlockedRoute(Struct):
    """The workers that one new policy would unblock. That policy selects only pods that are already isolated."""

    namespace: str
    direction: Direction
    pod_selector: LabelSelector
    rules: dict[Rule, None] = field(default_factory=dict)  # an ordered set
    blocking_policies: set[str] = field(default_factory=set)
    targets: set[str] = field(default_factory=set)
    workers: dict[str, Pod] = field(default_factory=dict)

    @property
    def sidecar_count(self) -> int:
        """The number of blocked workers that have the sidecar."""
        return sum(pod.sidecar is not None for pod in self.workers.values())


class NetworkReport(Struct, frozen=True):
    """The blocked routes, and one message for each input or connection that could not be evaluated."""

    blocked_routes: list[BlockedRoute]
    skipped: list[str]


class _Check(Struct, frozen=True):
    """The result of one direction of one connection."""

    target: Target
    connection: Connection
    direction: Direction
    result: Match

    @property
    def local_host(self) -> Host:
        return self.connection.source if self.direction is Direction.EGRESS else self.connection.destination


def audit_network(inventory: NetworkInventory, workers: Iterable[Pod]) -> NetworkReport:
    """Check each worker's connections. A worker without the sidecar is checked as it would be after injection."""
    if not inventory.policies:
        return NetworkReport([], inventory.skipped)
    auditor = _Auditor(inventory)
    for pods in _group_equivalent_workers(inventory, workers):
        auditor.check_workers(pods)
    routes = sorted(auditor.routes.values(), key=lambda route: (-route.sidecar_count, route.namespace, route.direction))
    return NetworkReport(routes, [*inventory.skipped, *sorted(auditor.undecided)])


def _group_equivalent_workers(inventory: NetworkInventory, workers: Iterable[Pod]) -> Iterable[list[Pod]]:
    """Group the workers that no policy distinguishes, so that each group is evaluated once."""
    policies = inventory.policies.values()
    peers = [peer for policy in policies for rule in policy.ingress for peer in rule.peers]
    selectors = [policy.pod_selector for policy in policies] + [peer.pod_selector or LabelSelector() for peer in peers]
    label_keys = {expression.key for selector in selectors for expression in selector.expressions} | set(_WORKER_LABELS)
    has_ip_blocks = any(peer.ip_block for peer in peers)
    groups: dict[object, list[Pod]] = defaultdict(list)
    for pod in workers:
        network = inventory.pods[pod.uid]
        host = network.host
        labels = frozenset(label for label in host.labels.items() if label[0] in label_keys)
        addresses = host.addresses if has_ip_blocks or host.host_network else ()
        registry = pod.sidecar.registry if pod.sidecar else None
        dns_settings = network.dns_policy, network.nameservers
        node = host.node if host.host_network else None
        groups[pod.namespace, pod.suggested_selector, labels, addresses, node, registry, dns_settings].append(pod)
    return groups.values()


class _Auditor:
    def __init__(self, inventory: NetworkInventory) -> None:
        self._inventory = inventory
        self._resolver = TargetResolver(inventory)
        self._policies: dict[str, list[NetworkPolicy]] = defaultdict(list)
        for (namespace, _), policy in sorted(inventory.policies.items()):
            if namespace not in inventory.unreadable_namespaces:
                self._policies[namespace].append(policy)
        self.routes: dict[object, BlockedRoute] = {}
        self.undecided: set[str] = set()

    def check_workers(self, pods: list[Pod]) -> None:
        """Record the blocked and undecided connections of `pods`, which must be equivalent."""
        pod = pods[0]
        network = self._inventory.pods[pod.uid]
        worker_selector = _select_worker_labels(pod, network.host)
        for check in self._check_worker(pod, network):
            if check.result is Match.NO:
                self._add_blocked_route(check, pods, worker_selector)
            elif check.result is Match.UNKNOWN:
                self.undecided.add(
                    f"{check.direction.lower()} from namespace {pod.namespace} to {check.target}: a rule depends on "
                    "namespace labels or an IP address that the input lacks"
                )

    def _check_worker(self, pod: Pod, network: PodNetwork) -> Iterator[_Check]:
        source = network.host
        if pod.sidecar is None:
            source = replace(source, labels=dict(source.labels) | _WORKER_LABELS)
        registry = pod.sidecar.registry if pod.sidecar else ""
        addresses = (registry or self._resolver.default_address).split(",")
        needs_dns = False
        for address in addresses:
            targets = self._resolver.resolve_registry(address, pod.namespace)
            needs_dns |= bool(targets) and not is_ip_address(split_address(address)[0])
            yield from self._check_targets(source, targets)
        if needs_dns:
            alternatives = [self._check_targets(source, servers) for servers in self._resolver.resolve_dns(network)]
            yield from max(alternatives, key=lambda checks: min(check.result for check in checks), default=[])

    def _check_targets(self, source: Host, targets: list[Target]) -> list[_Check]:
        source = self._add_namespace_labels(source)
        checks = []
        for target in targets:
            connection = Connection(source, self._add_namespace_labels(target.host), target.port)
            for direction, host in ((Direction.EGRESS, source), (Direction.INGRESS, target.host)):
                result = evaluate_connection(self._policies[host.namespace], connection, direction)
                checks.append(_Check(target=target, connection=connection, direction=direction, result=result))
        return checks

    def _add_namespace_labels(self, host: Host) -> Host:
        return replace(host, namespace_labels=self._inventory.namespace_labels.get(host.namespace))

    def _add_blocked_route(self, check: _Check, pods: list[Pod], worker_selector: Mapping[str, str]) -> None:
        host = check.local_host
        target = check.target
        policies = find_isolating_policies(self._policies[host.namespace], host, check.direction)
        if check.direction is Direction.EGRESS:
            local_labels = worker_selector
            peers = _build_peers(target.host, target.selector)
        else:
            local_labels = target.selector
            peers = _build_peers(check.connection.source, worker_selector)
        # Narrowing a blocking policy's own selector guarantees that the new policy isolates no additional pod.
        expressions = policies[0].pod_selector.expressions + _build_selector(local_labels).expressions
        selector = LabelSelector(tuple(dict.fromkeys(expressions)))
        new_route = BlockedRoute(host.namespace, check.direction, selector)
        route = self.routes.setdefault((host.namespace, check.direction, selector), new_route)
        protocols = ("UDP", "TCP") if target.role is TargetRole.DNS else ("TCP",)
        route.rules[Rule(peers, tuple(PortRange(protocol, target.port.number) for protocol in protocols))] = None
        route.blocking_policies.update(policy.name for policy in policies)
        route.targets.add(str(target))
        route.workers.update((pod.uid, pod) for pod in pods)


def _select_worker_labels(pod: Pod, host: Host) -> Mapping[str, str]:
    """Return the labels that identify the worker in a new policy, preferring those that it has now."""
    if has_labels(host.labels, _WORKER_LABELS):
        return _WORKER_LABELS
    if pod.suggested_selector:
        key, _, value = pod.suggested_selector.partition("=")
        return {key: value}
    return {} if pod.sidecar else _WORKER_LABELS


def _build_selector(labels: Mapping[str, str]) -> LabelSelector:
    return LabelSelector(tuple(LabelExpression(key, "In", (value,)) for key, value in labels.items()))


def _build_peers(host: Host, labels: Mapping[str, str]) -> tuple[Peer, ...]:
    """Return peers that match `host`. For an unknown address the result is empty, which matches every peer."""
    if host.is_selectable:
        return (Peer(_build_selector(labels), _build_selector({NAMESPACE_NAME_LABEL: host.namespace})),)
    return tuple(Peer(ip_block=IpBlock(network)) for network in parse_addresses(host))
