"""Converts the statuses of workers, nodes and workloads to protobuf."""

from collections.abc import Mapping, Sequence
from heapq import nsmallest
from typing import Any

from capacity_agent.core.messages.slot_messages import format_unschedulable
from capacity_agent.core.model.node_view import NodeView
from capacity_agent.core.model.worker_status import NodeExcess, WorkerState, WorkerStatus
from capacity_agent.core.model.workload_status import WorkloadStatus
from capacity_agent.wire.decisions import DELIVERIES, REASONS, SOURCES, ProtoEnumMap, encode_amounts
from capacity_agent.wire.v1 import admission_pb2 as pb
from capacity_agent.wire.views import encode_view

STATES = ProtoEnumMap(WorkerState, pb.WorkerState, "WORKER_STATE_")
MAX_UNSCHEDULABLE_WORKLOADS = 100
MAX_POD_NAMES = 10


def encode_worker(status: WorkerStatus, plugin_fields: Mapping[str, Any]) -> pb.Worker:
    """Convert `status` to a Worker message that also has `plugin_fields`."""
    return pb.Worker(
        key=status.key,
        name=status.name,
        node=status.node,
        state=STATES.numbers[status.state],
        capacity=encode_amounts(status.capacity),
        cpu_source=SOURCES.numbers[status.sources.cpu],
        memory_source=SOURCES.numbers[status.sources.memory],
        version=status.version,
        cause=status.cause,
        reason=REASONS.numbers[status.reason],
        delivery=DELIVERIES.numbers[status.delivery],
        unprotected=status.unprotected,
        oversold=status.oversold,
        would_refuse=status.would_refuse,
        **plugin_fields,
    )


def encode_node(view: NodeView, excess: NodeExcess, *, with_view: bool = False) -> pb.Node:
    """Return the Node message of `view`. Its field `view` is set only if `with_view` is true."""
    return pb.Node(
        name=view.name,
        allocatable=encode_amounts(view.allocatable),
        view=encode_view(view) if with_view else None,
        oversold_by=encode_amounts(excess.amount) if any(excess.amount) else None,
        overcommit=excess.is_overcommit,
    )


def encode_unschedulable_pods(statuses: Sequence[WorkloadStatus]) -> pb.UnschedulablePods:
    """Convert `statuses`, each of which has an unschedulable pod, to a message of bounded size."""
    largest_statuses = nsmallest(
        MAX_UNSCHEDULABLE_WORKLOADS,
        statuses,
        key=lambda status: (-len(status.unschedulable_pods), status.namespace, status.name, status.kind),
    )
    return pb.UnschedulablePods(
        pod_count=sum(len(status.unschedulable_pods) for status in statuses),
        workloads=map(_encode_unschedulable_workload, largest_statuses),
    )


def _encode_unschedulable_workload(status: WorkloadStatus) -> pb.UnschedulableWorkload:
    pods = status.unschedulable_pods
    slot_count = pods[-1].slot_settings.cap
    return pb.UnschedulableWorkload(
        namespace=status.namespace,
        kind=status.kind,
        name=status.name,
        slots_per_node=slot_count,
        pod_count=len(pods),
        pods=nsmallest(MAX_POD_NAMES, (pod.name for pod in pods)),
        cause=format_unschedulable(status.namespace, pods[-1].workload, slot_count),
    )
