"""The audit's output for NetworkPolicies that block the sidecar."""

import json
import re
from collections.abc import Iterator
from typing import Any
lazy import hashlib

from capacity_agent.audit.network_audit import BlockedRoute, NetworkReport
from capacity_agent.cli.commands.audit.pool_report import format_distinct_values
from capacity_agent.cli.terminal import RED, YELLOW, TextBuffer
from capacity_agent.core.formatting import format_count
from capacity_agent.core.network.policy import Direction, LabelSelector, Peer

_MAX_ROUTES = 10
# Strings that every YAML parser reads as strings without quotes.
_PLAIN_SCALAR = re.compile(r"(?!(?:true|false|yes|no|on|off|y|n|null)$)[a-z][\w./-]*", re.ASCII | re.IGNORECASE)


def build_network_record(report: NetworkReport) -> dict[str, Any]:
    """Return the value of `network_policies` in `audit -o json`."""
    blocked = [
        {
            "namespace": route.namespace,
            "direction": route.direction,
            "blocking_policies": sorted(route.blocking_policies),
            "destinations": sorted(route.targets),
            "pods": sorted(pod.namespaced_name for pod in route.workers.values()),
            "sidecar_count": route.sidecar_count,
            "policy_to_add": _build_manifest(route),
        }
        for route in report.blocked_routes
    ]
    return {"blocked": blocked, "skipped": report.skipped}


def add_network_sections(buffer: TextBuffer, report: NetworkReport, *, wide: bool) -> None:
    """Add each blocked route to `buffer`, with the NetworkPolicy that allows it."""
    routes = report.blocked_routes if wide else report.blocked_routes[:_MAX_ROUTES]
    for route in routes:
        buffer.add_section(_describe_route(route), RED if route.sidecar_count else YELLOW)
        buffer.add_line()
        for line in _format_yaml(_build_manifest(route)):
            buffer.add_line(f"    {line}")
    if omitted_count := len(report.blocked_routes) - len(routes):
        buffer.add_section(f"... and {format_count(omitted_count, 'more blocked route')}; -o wide shows all.")


def _describe_route(route: BlockedRoute) -> str:
    policies = format_distinct_values(f"{route.namespace}/{name}" for name in sorted(route.blocking_policies))
    pools = format_distinct_values(sorted(pod.namespaced_pool_name for pod in route.workers.values()))
    workers = f"{format_count(len(route.workers), 'worker')} ({pools})"
    connection = f"{route.direction.lower()} from {workers} to {' and '.join(sorted(route.targets))}"
    if route.sidecar_count:
        return f"NetworkPolicy {policies} denies {connection}, which the sidecar needs. Add this policy:"
    return f"NetworkPolicy {policies} denies {connection}. Add this policy before you add the sidecar:"


def _build_manifest(route: BlockedRoute) -> dict[str, Any]:
    peer_field = "to" if route.direction is Direction.EGRESS else "from"
    rules: dict[object, dict[str, Any]] = {}  # Rules with the same ports are merged, unless one matches every peer.
    for rule in route.rules:
        ports = [{"protocol": port.protocol, "port": port.port} for port in rule.ports]
        entry = rules.setdefault((rule.ports, bool(rule.peers)), {"ports": ports})
        if rule.peers:
            entry.setdefault(peer_field, []).extend(map(_build_peer, rule.peers))
    direction = route.direction.lower()
    spec = {
        "podSelector": _build_selector(route.pod_selector),
        "policyTypes": [route.direction.value],
        direction: list(rules.values()),
    }
    # With the digest in its name, applying a policy never replaces a different one from an earlier audit.
    digest = hashlib.sha256(json.dumps(spec).encode()).hexdigest()[:8]
    metadata = {"name": f"capacity-agent-{direction}-{digest}", "namespace": route.namespace}
    return {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec}


def _build_peer(peer: Peer) -> dict[str, Any]:
    if peer.ip_block:
        return {"ipBlock": {"cidr": str(peer.ip_block.cidr)}}
    selectors = {"namespaceSelector": peer.namespace_selector, "podSelector": peer.pod_selector}
    return {name: _build_selector(selector) for name, selector in selectors.items() if selector}


def _build_selector(selector: LabelSelector) -> dict[str, Any]:
    labels: dict[str, str] = {}
    expressions = []
    for expression in selector.expressions:
        if expression.operator == "In" and len(expression.values) == 1:
            labels[expression.key] = expression.values[0]
            continue
        values = {"values": list(expression.values)} if expression.values else {}
        expressions.append({"key": expression.key, "operator": expression.operator, **values})
    return {name: value for name, value in (("matchLabels", labels), ("matchExpressions", expressions)) if value}


def _format_yaml(value: object) -> Iterator[str]:
    """Yield `value` as lines of block YAML. The sidecar's image, which can audit a dump, has no YAML library."""
    if isinstance(value, dict) and value:
        for key, member in value.items():
            if member and isinstance(member, dict | list):
                yield f"{_format_scalar(key)}:"
                yield from (f"  {line}" for line in _format_yaml(member))
            else:
                yield f"{_format_scalar(key)}: {_format_scalar(member)}"
    elif isinstance(value, list) and value:
        for member in value:
            yield from (f"{'  ' if index else '- '}{line}" for index, line in enumerate(_format_yaml(member)))
    else:
        yield _format_scalar(value)


def _format_scalar(value: object) -> str:
    return value if isinstance(value, str) and _PLAIN_SCALAR.fullmatch(value) else json.dumps(value)
