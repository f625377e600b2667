"""The attributes of spans and resources. Names outside `capacity.` are OpenTelemetry's semantic conventions."""

from collections.abc import Mapping, Sequence

from capacity_agent.core.messages.decision_messages import format_decision
from capacity_agent.core.model.decision import Decision
from capacity_agent.core.model.identity import Identity
from capacity_agent.core.resources.amounts import RESOURCE_NAMES

type Attributes = dict[str, str | int]

RPC_STATUS_CODE = "rpc.status_code"
WORKLOAD_ATTRIBUTES = {
    "DaemonSet": "k8s.daemonset.name",
    "Deployment": "k8s.deployment.name",
    "Job": "k8s.job.name",
    "ReplicaSet": "k8s.replicaset.name",
    "StatefulSet": "k8s.statefulset.name",
}


def build_pod_attributes(identity: Identity) -> Attributes:
    """Return the pod, namespace and node of `identity`. Outside Kubernetes, the pod's name is the worker's."""
    return _omit_unset(
        {
            "k8s.pod.name": identity.name,
            "k8s.pod.uid": identity.uid,
            "k8s.namespace.name": identity.namespace,
            "k8s.node.name": identity.node,
        }
    )


def build_workload_attributes(kind: str, name: str) -> Attributes:
    """Return `capacity.workload.*`, and the conventional attribute if `kind` has one."""
    attributes = _omit_unset({"capacity.workload.kind": kind, "capacity.workload.name": name})
    if kind in WORKLOAD_ATTRIBUTES:
        attributes[WORKLOAD_ATTRIBUTES[kind]] = name
    return attributes


def build_rpc_attributes(method: str) -> Attributes:
    """Return the attributes of a call to `method`, which is SERVICE/METHOD."""
    return {"rpc.system.name": "grpc", "rpc.method": method}


def build_server_attributes(address: str) -> Attributes:
    """Return the host and port of `address`. Another gRPC target, such as a Unix socket, is returned whole."""
    host, _, port = address.rpartition(":")
    if not port.isdecimal():
        return _omit_unset({"server.address": address})
    return {"server.address": host.strip("[]"), "server.port": int(port)}


def build_decision_attributes(decision: Decision, node: str) -> Attributes:
    """Return the outcome, message, reason and capacity of `decision`."""
    attributes = {
        "capacity.outcome": decision.outcome.value,
        "capacity.message": format_decision(decision, node),
        "capacity.reason": decision.reason.value if decision.reason else None,
    }
    return _omit_unset(attributes) | build_capacity_attributes(decision, ("value", "source"))


def build_capacity_attributes(decision: Decision | None, fields: Sequence[str]) -> Attributes:
    """Return `capacity.RESOURCE.FIELD` for each of `fields` that is set in `decision`."""
    if decision is None or decision.resources is None:
        return {}
    attributes = {}
    for name, resource_decision in zip(RESOURCE_NAMES, decision.resources, strict=True):
        for field in fields:
            value = getattr(resource_decision, field)
            attributes[f"capacity.{name}.{field}"] = str(value) if isinstance(value, str) else value
    return _omit_unset(attributes)


def _omit_unset(attributes: Mapping[str, str | int | None]) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None and value != ""}
