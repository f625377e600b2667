"""Parses what a pod's labels, annotations and scheduling fields say about its slot."""

import re
from contextlib import suppress
from functools import lru_cache

import msgspec

from capacity_agent.core.model.pods import Workload
from capacity_agent.core.model.slot_settings import ALL_NODES_KEY, SlotSettings
from capacity_agent.kube.objects.raw_lists import decode_list
from capacity_agent.kube.objects.schema import Annotations, Fields, Spec

HOSTNAME_LABEL = "kubernetes.io/hostname"
# More than any cluster has nodes, so the global minimum is 0, and maxSkew is the most pods on one node.
CAP_MIN_DOMAINS = 1_000_000
# Injection derives a node group key from these two values in the same way, and a test compares the results.
NODE_GROUP_ALPHABET = "abcdefghijklmnopqrstuvwxyz0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ-_./=, ;"
NODE_GROUP_TEXT_LENGTH = 1024
_WORKLOAD_LABEL = "capacity-agent/workload"
_LABEL_VALUE_PATTERN = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")


class _SpreadConstraint(Fields, frozen=True):
    topology_key: str = ""
    when_unsatisfiable: str = ""
    max_skew: int | str = 0
    min_domains: int | str | None = None


class _Toleration(Fields, frozen=True):
    key: str | None = None


def parse_slot_settings(
    spec: Spec, workload: Workload | None, *, labels: dict[str, str], annotations: Annotations
) -> SlotSettings:
    """Return the slot settings of a pod of `workload`."""
    return _parse_slot_settings(
        workload,
        annotations,
        (bytes(spec.node_selector), bytes(spec.affinity), bytes(spec.tolerations)),
        spread_constraints=bytes(spec.topology_spread_constraints),
        workload_label=labels.get(_WORKLOAD_LABEL),
        is_opted_out=labels.get("capacity-agent/inject") == "false",
        is_leader_worker_set_member="leaderworkerset.sigs.k8s.io/name" in labels,
    )


@lru_cache(maxsize=4096)  # The pods of one template share the result.
def _parse_slot_settings(
    workload: Workload | None,
    annotations: Annotations,
    node_selection: tuple[bytes, bytes, bytes],
    *,
    spread_constraints: bytes,
    workload_label: str | None,
    is_opted_out: bool,
    is_leader_worker_set_member: bool,
) -> SlotSettings:
    constraints = decode_list(_SpreadConstraint, spread_constraints)
    hard_constraints = {item.topology_key: item for item in constraints if item.when_unsatisfiable == "DoNotSchedule"}
    hostname_constraint = hard_constraints.pop(HOSTNAME_LABEL, None)
    cap = _parse_cap(hostname_constraint) if hostname_constraint else 0
    has_own_constraint = hostname_constraint is not None and not cap
    overcommits = annotations.on_full.strip().lower() == "overcommit"
    is_spread_disabled = annotations.spread.strip().lower() in ("false", "0", "no")
    is_pinned = f'"{HOSTNAME_LABEL}"'.encode() in node_selection[0] or bool(workload and workload.kind == "DaemonSet")
    name_match = _LABEL_VALUE_PATTERN.search(workload.name) if workload else None
    return SlotSettings(
        workload_key=workload_label or (name_match[0] if name_match else ""),
        node_group_key=annotations.node_group or ("" if is_pinned else compute_node_group_key(*node_selection)),
        cap=cap,
        accepts_cap=workload_label is not None and not (has_own_constraint or overcommits or is_spread_disabled),
        has_other_hard_spread=bool(hard_constraints),
        overcommits=overcommits,
        is_opted_out=is_opted_out,
        is_pinned=is_pinned,
        is_leader_worker_set_member=is_leader_worker_set_member,
    )


def _parse_cap(constraint: _SpreadConstraint) -> int:
    """Return the slot count that a hard hostname `constraint` enforces, or 0 if it is not a cap."""
    is_cap = str(constraint.min_domains) == str(CAP_MIN_DOMAINS) and str(constraint.max_skew).isdecimal()
    return int(constraint.max_skew) if is_cap else 0


def compute_node_group_key(node_selector: bytes, affinity: bytes, tolerations: bytes) -> str:
    """Return the record key for pods with these three JSON fields: a checksum that CEL can compute too."""
    tokens = [f"tolerate {key}" for key in _list_toleration_keys(tolerations)]
    with suppress(LookupError, TypeError, AttributeError):
        tokens += [f"{key}={value}" for key, value in (msgspec.json.decode(node_selector) or {}).items()]
        tokens += _list_affinity_tokens(affinity)
    if not tokens:
        return ALL_NODES_KEY
    text = ";".join(sorted(tokens))
    checksum = sum(
        (NODE_GROUP_ALPHABET.find(character) + 2) * ((position**3 * 7919 + 104729) % 1000003)
        for position, character in enumerate(text[:NODE_GROUP_TEXT_LENGTH], 1)
    )
    return f"nodes_{checksum + len(text)}"


def _list_toleration_keys(tolerations: bytes) -> list[str]:
    """Return the tolerated keys, without those that Kubernetes adds to pods by itself."""
    keys = [toleration.key or "" for toleration in decode_list(_Toleration, tolerations)]
    return [key for key in keys if not key.startswith("node.kubernetes.io/")]


def _list_affinity_tokens(affinity: bytes) -> list[str]:
    node_affinity = (msgspec.json.decode(affinity) or {}).get("nodeAffinity") or {}
    terms = (node_affinity.get("requiredDuringSchedulingIgnoredDuringExecution") or {}).get("nodeSelectorTerms") or []
    return [
        f"{expression['key']} {expression['operator']} {','.join(expression.get('values') or [])}"
        for term in terms
        for expression in term.get("matchExpressions") or []
    ]
