"""Finds the object in which a pod's resources must be set, where that is not the pod's own workload."""

from collections.abc import Mapping

from capacity_agent.core.model.pods import Pod, Workload
from capacity_agent.core.model.workload_spec import BUILT_IN_KINDS

_RESOURCE_FIELDS = {"WorkerPool": "spec.template.resources"}


def find_owner(pod: Pod, owners: Mapping[Workload, Workload | None]) -> Workload | None:
    """Return the controller that would revert a change to the pod's workload, or None.

    `owners` has the controller of each workload that was read. Otherwise Agent Substrate's label names the WorkerPool.
    """
    workload = pod.workload
    if workload is None or workload.kind == "Node":  # A Node owns the mirror of a static pod.
        return None
    if workload in owners:
        return owners[workload]
    if pod.container_hints.is_substrate_worker:
        return Workload("WorkerPool", pod.namespace, pod.pool_name)
    return None if workload.kind in (*BUILT_IN_KINDS, "ReplicationController") else workload


def describe_resources_location(owner: Workload) -> str:
    """Return where to set a worker's resources, as a phrase such as "in spec.template.resources of WorkerPool a/b"."""
    if field_path := _RESOURCE_FIELDS.get(owner.kind):
        return f"in {field_path} of {owner}"
    return f"for the container in {owner}"
