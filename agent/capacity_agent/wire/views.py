"""Converts node views and pod information to and from protobuf."""

from collections.abc import Iterable

from capacity_agent.core.model.node_view import (
    CgroupLimits,
    NodeView,
    OtherPod,
    SlotCount,
    Source,
    Worker,
    WorkerPodInfo,
    WorkerResource,
)
from capacity_agent.core.resources.amounts import UNSET, ResourcePair
from capacity_agent.wire.decisions import SOURCES, decode_amounts, encode_amounts, get_optional_field
from capacity_agent.wire.v1 import registry_pb2 as pb


def encode_view(view: NodeView) -> pb.NodeView:
    """Convert `view` to a NodeView message."""
    return pb.NodeView(
        name=view.name,
        allocatable=encode_amounts(view.allocatable),
        workers=map(_encode_worker, view.workers),
        others=encode_amounts(view.other_pod_requests),
        leaving=encode_amounts(view.terminating_pod_requests),
        largest=[
            pb.OtherPod(name=pod.name, charge=encode_amounts(pod.pod_request), terminating=pod.terminating)
            for pod in view.largest_other_pods
        ],
        problem=view.error,
    )


def decode_view(message: pb.NodeView) -> NodeView:
    """Convert `message` to a NodeView."""
    return NodeView(
        name=message.name,
        allocatable=decode_amounts(message.allocatable),
        workers=tuple(map(_decode_worker, message.workers)),
        other_pod_requests=decode_amounts(message.others),
        terminating_pod_requests=decode_amounts(message.leaving),
        largest_other_pods=tuple(
            [OtherPod(pod.name, decode_amounts(pod.charge), pod.terminating) for pod in message.largest]
        ),
        error=message.problem,
    )


def _encode_worker(worker: Worker) -> pb.Neighbour:
    return pb.Neighbour(
        key=worker.key,
        name=worker.name,
        cpu=_encode_worker_resource(worker.resources.cpu),
        memory=_encode_worker_resource(worker.resources.memory),
        refused=worker.refused,
        terminating=worker.terminating,
        cpuset=worker.cpuset,
        workload=worker.slot_group,
        slots=worker.slots,
        waiting=worker.waiting,
    )


def _decode_worker(message: pb.Neighbour) -> Worker:
    resources = ResourcePair(_decode_worker_resource(message.cpu), _decode_worker_resource(message.memory))
    return Worker(
        key=message.key,
        name=message.name,
        resources=resources,
        refused=message.refused,
        terminating=message.terminating,
        cpuset=message.cpuset,
        slot_group=message.workload,
        slots=message.slots,
        waiting=message.waiting,
    )


def encode_cgroups(cgroups: CgroupLimits) -> list[pb.Cgroup]:
    """Convert (cgroup ID, limit) pairs to Cgroup messages."""
    return [pb.Cgroup(group=group, limit=limit) for group, limit in cgroups]


def decode_cgroups(messages: Iterable[pb.Cgroup]) -> CgroupLimits:
    """Convert `messages` to (cgroup ID, limit) pairs."""
    return tuple([(message.group, message.limit) for message in messages])


def _encode_worker_resource(worker_resource: WorkerResource) -> pb.Stake:
    return pb.Stake(
        request=worker_resource.request,
        siblings=worker_resource.other_container_requests,
        overhead=worker_resource.overhead,
        charge=worker_resource.pod_request,
        limit=worker_resource.limit,
        source=SOURCES.numbers[worker_resource.source],
        group=worker_resource.cgroup_id,
        held=worker_resource.fixed_share,
        cap=worker_resource.cap,
        outer=encode_cgroups(worker_resource.parent_cgroups) if worker_resource.parent_cgroups else None,
        charged_limit=worker_resource.charged_limit,
    )


def _decode_worker_resource(message: pb.Stake) -> WorkerResource:
    return WorkerResource(
        request=message.request,
        other_container_requests=message.siblings,
        overhead=message.overhead,
        pod_request=message.charge,
        limit=get_optional_field(message, "limit"),
        source=SOURCES.get_member(message.source) or Source.CONTAINER_LIMIT,
        cgroup_id=message.group,
        fixed_share=get_optional_field(message, "held"),
        cap=get_optional_field(message, "cap"),
        parent_cgroups=decode_cgroups(message.outer) if message.group else (),
        charged_limit=message.charged_limit,
    )


def encode_pod_info(pod_info: WorkerPodInfo) -> pb.Subject:
    """Convert `pod_info` to a Subject message. An unset written limit is encoded as 0."""
    count = pod_info.slot_count
    written = pod_info.written_limits
    return pb.Subject(
        key=pod_info.key,
        container_id=pod_info.container_id,
        cpu_limit_milli=pod_info.spec_limit.cpu,
        memory_limit_bytes=pod_info.spec_limit.memory,
        problem=pod_info.error,
        container=pod_info.container,
        container_reason=pod_info.container_reason,
        count=pb.Count(
            slots=count.slots,
            origin=count.description,
            pending=count.pending,
            remedy=count.remedy,
            min_share=encode_amounts(count.min_share) if any(count.min_share) else None,
            overcommit=count.overcommit,
        ),
        written=None if written == UNSET else encode_amounts(ResourcePair(written.cpu or 0, written.memory or 0)),
        resizing=pod_info.resizing,
        limit_problem=pod_info.resize_error,
        dedicated_machine=pod_info.has_dedicated_machine,
        cpu_limit_unenforced=pod_info.unenforced_limits.cpu,
        memory_limit_unenforced=pod_info.unenforced_limits.memory,
        workload_kind=pod_info.workload_kind,
        workload_name=pod_info.workload_name,
    )


def decode_pod_info(message: pb.Subject) -> WorkerPodInfo:
    """Convert `message` to a WorkerPodInfo. A written limit of 0 is decoded as None."""
    limits = ResourcePair(
        get_optional_field(message, "cpu_limit_milli"), get_optional_field(message, "memory_limit_bytes")
    )
    count = message.count
    written = message.written
    return WorkerPodInfo(
        key=message.key,
        container_id=message.container_id,
        spec_limit=limits,
        error=message.problem,
        container=message.container,
        container_reason=message.container_reason,
        slot_count=SlotCount(
            slots=count.slots,
            description=count.origin,
            pending=count.pending,
            remedy=count.remedy,
            min_share=decode_amounts(count.min_share),
            overcommit=count.overcommit,
        ),
        written_limits=ResourcePair(written.cpu_milli or None, written.memory_bytes or None),
        resizing=message.resizing,
        resize_error=message.limit_problem,
        has_dedicated_machine=message.dedicated_machine,
        unenforced_limits=ResourcePair(message.cpu_limit_unenforced, message.memory_limit_unenforced),
        workload_kind=message.workload_kind,
        workload_name=message.workload_name,
    )
