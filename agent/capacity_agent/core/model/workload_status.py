"""A workload's slots as the registry reports them."""

from msgspec import Struct

from capacity_agent.core.model.pods import Pod
from capacity_agent.core.resources.amounts import ResourcePair

# The kind of the pods that share a node group's record: those of Jobs and other controllers, and bare pods.
NODE_GROUP_KIND = "NodeGroup"


class WorkloadStatus(Struct, frozen=True, gc=False):
    """The summary of one workload, or of one node group, at one evaluation of its namespace."""

    namespace: str
    kind: str
    name: str
    slot_count: int  # 0: unknown
    pod_count: int
    share: ResourcePair[int]  # the median fixed share of its workers, or 0 if none has one
    free_slot_count: int
    unschedulable_pods: tuple[Pod, ...]  # those that lack a slot
