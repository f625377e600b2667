"""Builds a node view from a node and its pods, for the registry, `explain` and `audit`."""

from collections.abc import Callable, Container, Iterable

from msgspec.structs import replace

from capacity_agent.core.errors import InputError
from capacity_agent.core.model.node_view import (
    NO_SLOT_COUNT,
    NodeView,
    OtherPod,
    SlotCount,
    Worker,
    WorkerPodInfo,
    WorkerResource,
    assemble_node_view,
)
from capacity_agent.core.model.nodes import Node
from capacity_agent.core.model.pods import Pod, ResizeState, infer_worker_container, select_worker_container
from capacity_agent.core.model.runtime_class import has_dedicated_machine
from capacity_agent.core.resources.amounts import UNSET, ResourcePair, map_resources, min_resources

_EMPTY_RESOURCES = ResourcePair(WorkerResource(), WorkerResource())


def build_worker(pod: Pod, container: str, slot_count: SlotCount = NO_SLOT_COUNT) -> Worker:
    """Return the node view's entry for `pod`. `container` is the value of --container."""
    worker_container = infer_worker_container(pod, container)
    resources = worker_container.resources if worker_container else _EMPTY_RESOURCES
    worker = Worker(
        pod.uid,
        pod.namespaced_name,
        resources,
        terminating=pod.terminating,
        slot_group=pod.namespace if slot_count.slots else "",
        slots=slot_count.slots,
    )
    if pod.termination_message_share == UNSET:
        return worker
    return worker.with_default_fixed_shares(pod.termination_message_share)


def build_worker_pod_info(
    pod: Pod, container: str, slot_count: SlotCount = NO_SLOT_COUNT, *, resize_error: str = ""
) -> WorkerPodInfo:
    """Return the details that the sidecar of `pod` needs, or only an error if no container can be selected."""
    try:
        worker_container, container_reason = select_worker_container(pod, container)
    except InputError as error:
        return WorkerPodInfo(pod.uid, error=str(error))
    resize = pod.pending_resize
    resize_message = resize.format_message() if resize else ""
    if resize and resize.state is ResizeState.INFEASIBLE and not resize_error:
        resize_error = resize_message
    return WorkerPodInfo(
        key=pod.uid,
        container_id=dict(pod.container_ids).get(worker_container.name, ""),
        spec_limit=worker_container.spec_limit,
        container=worker_container.name,
        container_reason=container_reason,
        slot_count=slot_count,
        written_limits=worker_container.written_limits,
        resizing=resize_message,
        resize_error=resize_error,
        has_dedicated_machine=has_dedicated_machine(pod.runtime_class),
        unenforced_limits=pod.unenforced_limits,
        workload_kind=pod.workload.kind if pod.workload else "",
        workload_name=pod.workload.name if pod.workload else "",
    )


def build_node_view(
    node: Node, pods: Iterable[Pod], get_worker: Callable[[Pod], Worker | None], *, registered_uids: Container[str] = ()
) -> NodeView:
    """Return the view of `node`. `get_worker` returns None for a pod that is not a worker.

    `registered_uids` has the pods that are known to have a sidecar, even if their spec does not show it.
    """
    workers = []
    other_pods = []
    pod_workers = [(pod, get_worker(pod)) for pod in pods]
    errors = [pod.error for pod, _ in pod_workers if pod.error]
    slot_workloads = {pod.workload for pod, worker in pod_workers if worker and worker.slots and pod.workload}
    for pod, worker in pod_workers:
        has_slot_count = worker is not None and worker.slots > 0
        if slot_workloads and not has_slot_count and pod.workload in slot_workloads:
            # A workload's slots cover all of its pods, including a pod that is new or whose slot count was lost.
            if worker:
                worker = replace(worker, slot_group=pod.namespace)
            if pod.sidecar is None and pod.started and pod.uid not in registered_uids:
                if worker:
                    workers.append(_exclude_from_allocation(worker))
                continue
        if worker:
            workers.append(worker)
        else:
            other_pods.append(OtherPod(pod.namespaced_name, pod.resources.pod_request, pod.terminating))
    allocatable = node.allocatable
    # On a node that is not virtual, the machine capacity annotation was only copied from another pod.
    if node.virtual_node_marker:
        machine_capacity = next((pod.machine_capacity for pod, _ in pod_workers if pod.machine_capacity), None)
        if machine_capacity:
            allocatable = min_resources(allocatable, machine_capacity)
        else:
            errors.append(f"its {node.virtual_node_marker} marks it as a virtual node; set limits on the worker")
    return assemble_node_view(
        name=node.name,
        allocatable=allocatable,
        workers=workers,
        other_pods=other_pods,
        error=node.error or min(errors, default=""),
    )


def _exclude_from_allocation(worker: Worker) -> Worker:
    """Return `worker` with no reserved capacity, for a pod without a sidecar whose replacements wait for slots.

    That pod never received a share. A rollout that reserved capacity for it could not complete, because the scheduler's
    cap counts only the new pods.
    """
    resources = map_resources(lambda resource: replace(worker.resources[resource], pod_request=0))
    return replace(worker, refused=True, resources=resources)
