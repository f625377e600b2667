"""The capacity of a host that is smaller than its Node object states, as in a virtual cluster.

The registry cannot verify a sidecar's reading, so each reading lowers only the share of the worker that reports it.
"""

from msgspec.structs import replace

from capacity_agent.core.allocation.evaluation_context import EvaluationContext
from capacity_agent.core.allocation.node_allocation import get_effective_limit
from capacity_agent.core.model.node_view import NodeView, SlotCount
from capacity_agent.core.resources.amounts import ZERO, Resource, ResourcePair, map_resources, min_optional


def detect_host_capacity(view: NodeView, context: EvaluationContext) -> ResourcePair[int]:
    """Return what the downward API or the machine shows of each node-wide resource, or 0 if not below allocatable."""
    if not (any(context.observed.reported) or any(context.observed.machine)):
        return ZERO
    pod_info = context.pod_info

    def detect_resource(resource: Resource) -> int:
        allocatable = view.allocatable[resource]
        worker_resource = context.worker.resources[resource]
        if get_effective_limit(worker_resource, allocatable) is not None:
            return 0
        reported = context.observed.reported[resource]
        # The downward API can show a written limit before the view does.
        if pod_info.spec_limit[resource] or reported == worker_resource.fixed_share:
            reported = None
        machine = None if pod_info.has_dedicated_machine else context.observed.machine[resource]
        capacity = min_optional(reported, machine) or 0
        return capacity if capacity < allocatable else 0

    return map_resources(detect_resource)


def scale_min_share(slot_count: SlotCount, view: NodeView, host_view: NodeView) -> SlotCount:
    """Return `slot_count`, whose `min_share` was derived for `view`, with that share in proportion to `host_view`."""
    min_share = map_resources(
        lambda resource: slot_count.min_share[resource] * host_view.allocatable[resource] // view.allocatable[resource]
    )
    return replace(slot_count, min_share=min_share)
