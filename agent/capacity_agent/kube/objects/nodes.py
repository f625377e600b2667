"""Parses a node from Kubernetes' JSON."""

import re
import sys

from capacity_agent.core.errors import InputError
from capacity_agent.core.model.nodes import NAME_FIELD, Node
from capacity_agent.core.resources.amounts import map_resources
from capacity_agent.core.resources.quantity import round_up
from capacity_agent.kube.objects.schema import (
    KubeObject,
    Spec,
    Status,
    parse_amounts,
)

# A virtual node represents a service that provisions a machine for each pod. Its allocatable is not that machine's.
_VIRTUAL_LABELS = (
    ("eks.amazonaws.com/compute-type", "fargate"),
    ("type", "virtual-kubelet"),
    ("liqo.io/type", "virtual-node"),
    ("node.kubernetes.io/instance-type", "eklet"),
)
_VIRTUAL_TAINT = "virtual-kubelet.io/provider"


def parse_node(item: KubeObject) -> Node:
    """Parse a node. An invalid node is returned with only its name and `error`."""
    name = item.metadata.name
    spec = item.spec or Spec()
    status = item.status or Status()
    labels = item.metadata.labels or {}
    try:
        if item.error:
            raise InputError(item.error)
        allocatable_nanos = parse_amounts(status.allocatable, "status.allocatable")
        if not all(allocatable_nanos):
            raise InputError("status.allocatable lacks cpu or memory; wait for its kubelet to report them")
    except InputError as error:
        return Node(name, error=f"node {name}: {error}")
    taints = {(taint.key, taint.effect) for taint in spec.taints or () if taint.effect != "PreferNoSchedule"}
    if spec.unschedulable:
        taints.add(("node.kubernetes.io/unschedulable", "NoSchedule"))
    virtual_markers = [f"label {key}={value}" for key, value in _VIRTUAL_LABELS if labels.get(key) == value]
    virtual_markers += [f"taint {taint.key}" for taint in spec.taints or () if taint.key == _VIRTUAL_TAINT]
    return Node(
        name,
        map_resources(lambda resource: round_up(allocatable_nanos[resource] or 0, resource)),
        labels={sys.intern(key): sys.intern(value) for key, value in labels.items()} | {NAME_FIELD: name},
        taints=tuple(sorted(taints)),
        virtual_node_marker=next(iter(virtual_markers), ""),
        max_pods=_parse_max_pods(status),
    )


def _parse_max_pods(status: Status) -> int | None:
    """Return status.allocatable.pods, or None unless it has one to three digits. The API server writes 1000 as 1k."""
    text = str(status.allocatable.pods) if status.allocatable else ""
    return int(text) if re.fullmatch("[0-9]{1,3}", text) else None
