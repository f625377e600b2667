"""The input and the intermediate state of the rule's steps."""

from msgspec import Struct

from capacity_agent.core.model.decision import ObservedResources, Policy, Reason
from capacity_agent.core.model.node_view import Source, Worker, WorkerPodInfo
from capacity_agent.core.resources.amounts import ZERO, ResourcePair


class EvaluationContext(Struct, frozen=True, gc=False):
    """A worker and the inputs to its decision, other than the node view."""

    worker: Worker
    pod_info: WorkerPodInfo
    observed: ObservedResources
    policy: Policy
    running: bool = False  # a running worker is never stopped
    observing: bool = False  # the worker receives only the reported values
    resuming: bool = False  # on a host: the fixed share comes from --state-dir, and the registry has no record of it
    host_capacity: ResourcePair[int] = ZERO  # nonzero where the host is smaller than its Node object

    @property
    def has_slot_count(self) -> bool:
        """Whether --workers-per-node or the workload provides a slot count, which may still be pending."""
        return bool(self.policy.workers_per_node or self.pod_info.slot_count.slots or self.pod_info.slot_count.pending)


class PartialDecision(Struct, gc=False):
    """The decision for one resource, which the rule's steps update in place."""

    value: int | None = None  # None until a share is assigned
    source: Source = Source.NODE_SHARE
    reason: Reason | None = None
    node_wide: bool = True
    fixed: bool = False
    contested: bool = False  # the share is new or can shrink, and other workers share the same capacity
