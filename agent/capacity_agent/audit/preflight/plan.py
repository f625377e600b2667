"""One workload as it would be after enforcing, which is the input of each check."""

from functools import cached_property

from msgspec import Struct

from capacity_agent.core.model.decision import Decision, Policy
from capacity_agent.core.model.pods import Pod, Workload
from capacity_agent.core.resources.amounts import Resource, ResourcePair
from capacity_agent.core.slots.namespace_slots import NamespaceSlots
from capacity_agent.core.slots.slot_group import SlotGroup, get_group_key
from capacity_agent.kube.objects.injection import AdmittedPod


class PlannedPod(Struct, frozen=True):
    """A scheduled worker, and its decision after enforcing."""

    current: Pod
    admitted: AdmittedPod | None  # its replacement, or None if it already has its share
    policy: Policy
    decision: Decision

    @property
    def share(self) -> ResourcePair[int] | None:
        """The worker's capacity, or None if it would wait for a slot or be refused."""
        resources = self.decision.resources
        if resources is None or not resources.cpu.value or not resources.memory.value:
            return None
        return ResourcePair(resources.cpu.value, resources.memory.value)

    def get_new_limit(self, resource: Resource) -> int:
        """Return the limit of `resource` that the registry would set, or 0."""
        if self.admitted is None or self.decision.resources is None or not self.policy.set_limits[resource]:
            return 0
        decision = self.decision.resources[resource]
        return (decision.value or 0) if decision.fixed and not (decision.limit or decision.written) else 0


class WorkloadPlan:
    """The scheduled workers of one slot group. `slots` has the counts of the namespace after enforcing."""

    def __init__(self, pods: list[PlannedPod], slots: NamespaceSlots, *, required_surge: int) -> None:
        self.pods = pods
        self.slots = slots
        self.required_surge = required_surge
        self.namespace = pods[0].current.namespace
        self.workload: Workload | None = pods[0].current.workload
        self.group: SlotGroup | None = slots.groups.get(get_group_key(pods[0].current))

    @cached_property
    def replacements(self) -> list[tuple[PlannedPod, AdmittedPod]]:
        """Each pod that enforcing replaces, with its replacement."""
        return [(pod, pod.admitted) for pod in self.pods if pod.admitted]

    @cached_property
    def slot_count(self) -> int:
        """The largest slot count on the workload's nodes, or 0 if it has none."""
        group = self.group
        if group is None:
            return 0
        return max((self.slots.get_slot_count(group, node_name).slots for node_name in group.pod_counts), default=0)

    @cached_property
    def other_pod_counts(self) -> list[int]:
        """For each node that the workload may use, the number of slots that other workloads hold."""
        group = self.group
        if group is None:
            return []
        node_names = self.slots.node_pool.list_allowed_nodes(group)
        return [max(0, self.slots.active_pod_counts[name] - group.pod_counts[name]) for name in node_names]

    @property
    def available_slot_count(self) -> int:
        """The number of slots on the present nodes that other workloads do not hold."""
        return sum(max(0, self.slot_count - other_count) for other_count in self.other_pod_counts)
