"""Parses a pod's nodeSelector, required node affinity and tolerations."""

from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec

from capacity_agent.core.model.nodes import SchedulingConstraints
from capacity_agent.core.model.selector import Requirement, Selector
from capacity_agent.kube.objects.raw_lists import decode_list
from capacity_agent.kube.objects.schema import Fields


class _Toleration(Fields, frozen=True):
    key: str | None = None
    effect: str | None = None


@lru_cache(maxsize=1024)  # The pods of one template share the result.
def parse_scheduling_constraints(node_selector: bytes, affinity: bytes, tolerations: bytes) -> SchedulingConstraints:
    """Parse three JSON fields of a pod's spec. A malformed `node_selector` or `affinity` excludes no node."""
    selectors: tuple[Selector, ...] = ()
    with suppress(LookupError, TypeError, AttributeError):
        selectors = _parse_node_selectors(node_selector, affinity)
    tolerated_taints = tuple(
        (toleration.key or "", toleration.effect or "") for toleration in decode_list(_Toleration, tolerations)
    )
    return SchedulingConstraints(selectors, tolerated_taints)


def _parse_node_selectors(node_selector: bytes, affinity: bytes) -> tuple[Selector, ...]:
    """Return one selector for each nodeSelectorTerm. Every selector includes the labels of `node_selector`."""
    labels = msgspec.json.decode(node_selector) or {}
    label_requirements = tuple(
        Requirement(key, frozenset([str(value)]), must_match=True) for key, value in labels.items()
    )
    node_affinity = (msgspec.json.decode(affinity) or {}).get("nodeAffinity") or {}
    required_affinity = node_affinity.get("requiredDuringSchedulingIgnoredDuringExecution") or {}
    terms = required_affinity.get("nodeSelectorTerms") or [{}]
    return tuple(Selector("", label_requirements + _parse_term(term)) for term in terms)


def _parse_term(term: dict[str, Any]) -> tuple[Requirement, ...]:
    expressions = (term.get("matchExpressions") or []) + (term.get("matchFields") or [])
    return tuple(map(_parse_requirement, expressions))


def _parse_requirement(expression: dict[str, Any]) -> Requirement:
    """Parse a NodeSelectorRequirement. Gt and Lt are treated as Exists, which excludes too few nodes, not too many."""
    operator = expression["operator"]
    values = frozenset(expression["values"]) if operator in ("In", "NotIn") else None
    return Requirement(str(expression["key"]), values, must_match=operator not in ("NotIn", "DoesNotExist"))
