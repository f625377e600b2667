"""Workers, nodes and unschedulable pods as `status` reads them from the registry, and prints them as JSON."""

from msgspec import Struct

from capacity_agent.core.model.decision import Delivery, Reason
from capacity_agent.core.model.node_view import Source
from capacity_agent.core.model.worker_status import NO_EXCESS, NodeExcess, WorkerState
from capacity_agent.core.resources.amounts import ZERO, ResourcePair
from capacity_agent.wire.decisions import DELIVERIES, REASONS, SOURCES, decode_amounts
from capacity_agent.wire.v1 import admission_pb2 as pb
from capacity_agent.wire.workers import STATES


class ListedAmount(Struct, frozen=True, gc=False):
    """A worker's capacity for one resource, its source and the booked amount."""

    value: int
    source: Source | None
    booked: int


class ListedWorker(Struct, frozen=True, gc=False):
    """A worker in the output of `status`. The field names are the keys of -o json."""

    key: str
    name: str
    node: str
    state: WorkerState | None
    cpu: ListedAmount
    memory: ListedAmount
    bookings: int
    bookable: bool
    overcommitted: bool
    version: str
    cause: str
    reason: Reason | None
    delivery: Delivery | None
    unprotected: bool
    oversold: bool
    would_refuse: bool


class ListedNode(Struct, frozen=True, gc=False):
    """A node that has workers."""

    allocatable: ResourcePair[int] = ZERO
    excess: NodeExcess = NO_EXCESS


class UnschedulableWorkload(Struct, frozen=True):
    """One workload's pods that lack a slot. `pods` has at most 10 names. The field names are the keys of -o json."""

    namespace: str
    kind: str
    name: str
    slots_per_node: int
    pod_count: int
    pods: tuple[str, ...]
    cause: str


class UnschedulablePods(Struct, frozen=True):
    """All pods that lack a slot, and at most 100 of their workloads. The field names are the keys of -o json."""

    pod_count: int = 0
    workloads: tuple[UnschedulableWorkload, ...] = ()


def decode_node(message: pb.Node) -> ListedNode:
    """Convert a Node message to a ListedNode."""
    excess = NodeExcess(decode_amounts(message.oversold_by), message.overcommit)
    return ListedNode(decode_amounts(message.allocatable), excess)


def decode_unschedulable_pods(message: pb.UnschedulablePods) -> UnschedulablePods:
    """Convert `message` to an UnschedulablePods."""
    workloads = (
        UnschedulableWorkload(
            namespace=workload.namespace,
            kind=workload.kind,
            name=workload.name,
            slots_per_node=workload.slots_per_node,
            pod_count=workload.pod_count,
            pods=tuple(workload.pods),
            cause=workload.cause,
        )
        for workload in message.workloads
    )
    return UnschedulablePods(message.pod_count, tuple(workloads))


def decode_worker(message: pb.Worker) -> ListedWorker:
    """Convert a Worker message to a ListedWorker."""
    capacity, booked = message.capacity, message.booked
    return ListedWorker(
        key=message.key,
        name=message.name,
        node=message.node,
        state=STATES.get_member(message.state),
        cpu=ListedAmount(capacity.cpu_milli, SOURCES.get_member(message.cpu_source), booked.cpu_milli),
        memory=ListedAmount(capacity.memory_bytes, SOURCES.get_member(message.memory_source), booked.memory_bytes),
        bookings=message.booking_count,
        bookable=message.bookable,
        overcommitted=message.overcommitted,
        version=message.version,
        cause=message.cause,
        reason=REASONS.get_member(message.reason),
        delivery=DELIVERIES.get_member(message.delivery),
        unprotected=message.unprotected,
        oversold=message.oversold,
        would_refuse=message.would_refuse,
    )
