"""The inputs and the result of the allocation rule."""

from enum import StrEnum
from typing import Literal

from msgspec import Struct, field

from capacity_agent.core.errors import InputError, quote_value
from capacity_agent.core.model.node_view import Source
from capacity_agent.core.resources.amounts import (
    NO_RESOURCES,
    RESOURCE_NAMES,
    RESOURCES,
    UNSET,
    Resource,
    ResourcePair,
    map_resources,
)


class OnUnlimited(StrEnum):
    """The policy for a resource that has no effective limit: the value of --on-unlimited."""

    DIVIDE = "divide"
    REFUSE = "refuse"
    REQUEST = "request"


class Policy(Struct, frozen=True, gc=False):
    """The settings of a sidecar that affect its decision."""

    on_unlimited: ResourcePair[OnUnlimited] = ResourcePair(OnUnlimited.DIVIDE, OnUnlimited.DIVIDE)
    workers_per_node: int = 0
    minimum: ResourcePair[int] = ResourcePair(10, 16 << 20)
    fixed: bool = False  # the worker reads its capacity once, so its share cannot shrink
    exports: bool = False  # the worker receives its capacity in files
    set_limits: ResourcePair[bool] = NO_RESOURCES

    def has_fixed_share(self, resource: Resource) -> bool:
        """Return whether a share of `resource` would be fixed for the worker's lifetime."""
        return self.fixed or self.set_limits[resource]

    @property
    def takes_slot(self) -> bool:
        """Whether a resource without an effective limit would get a fixed share."""
        return any(
            self.has_fixed_share(resource) and self.on_unlimited[resource] is OnUnlimited.DIVIDE
            for resource in RESOURCES
        )


def is_read_once(*, once: bool, exports: bool, rereads: bool, in_pod: bool) -> bool:
    """Return whether the worker reads its capacity only at startup.

    The output of --once counts only outside Kubernetes, where the caller reads it. In a pod, no worker does.
    """
    if once:
        return exports or not in_pod
    return exports and not rereads


def parse_on_unlimited(text: str) -> ResourcePair[OnUnlimited]:
    """Parse one policy for both resources, or RESOURCE=POLICY entries. An omitted resource gets DIVIDE."""
    entries = [entry.strip().rpartition("=") for entry in text.split(",")]
    policies = {resource.strip(): policy.strip() for resource, _, policy in entries}
    has_valid_keys = set(policies) == {""} or set(policies) <= set(RESOURCE_NAMES)
    has_duplicates = len(policies) < len(entries)
    has_valid_values = set(policies.values()) <= set(OnUnlimited)
    if has_duplicates or not has_valid_keys or not has_valid_values:
        raise InputError(f"{quote_value(text)} is not divide, refuse, request, or a pair like cpu=divide,memory=refuse")
    default_policy = policies.get("", OnUnlimited.DIVIDE)
    return ResourcePair(*(OnUnlimited(policies.get(name, default_policy)) for name in RESOURCE_NAMES))


def parse_resources(text: str) -> ResourcePair[bool]:
    """Parse a comma-separated list of resource names. "none" lets a pod override its namespace's setting."""
    names = {part.strip().lower() for part in text.split(",")}
    if names != {"none"} and not names <= set(RESOURCE_NAMES):
        raise InputError(f"{quote_value(text)} is not cpu, memory, cpu,memory or none")
    return map_resources(lambda resource: RESOURCE_NAMES[resource] in names)


class CgroupLimit(Struct, frozen=True, gc=False):
    """The limit of one resource that was read from the worker's cgroup."""

    limit: int | Literal["max"] | None = None  # None means unknown, not unlimited
    unknown_reason: str = ""
    shared_limit: int | None = None  # a limit that also applies to other workers
    cgroup_id: str = ""  # identifies the cgroup that sets `limit`


UNREAD_CGROUP_LIMITS = ResourcePair(*[CgroupLimit(unknown_reason="only the pod object was read")] * 2)


class ObservedResources(Struct, frozen=True, gc=False):
    """The values that a sidecar reads from the downward API, its cgroup and its machine."""

    reported: ResourcePair[int | None] = UNSET  # None: derive the value from the pod object
    cgroup: ResourcePair[CgroupLimit] = UNREAD_CGROUP_LIMITS
    # In a pod, the capacity of the sidecar's machine, which may be a VM on the node.
    machine: ResourcePair[int | None] = UNSET


class Outcome(StrEnum):
    """The action that results from a decision."""

    REGISTER = "register"
    WAIT = "wait"
    REFUSE = "refuse"


class Reason(StrEnum):
    """The reason why a worker waits or is refused."""

    NODE_WIDE = "node_wide"
    NO_REQUEST = "no_request"
    BELOW_MINIMUM = "below_minimum"
    FIXED_SHARE = "fixed_share_needs_count"
    UNUSABLE_INPUT = "unusable_input"
    TERMINATING_PODS = "terminating_pods"
    REGISTRY_UNAVAILABLE = "registry_unavailable"
    NOT_ALLOWED = "not_allowed"
    EXPORT_FAILED = "export_failed"
    COUNTING = "counting"
    NO_SLOT = "no_slot"
    SETTING_LIMITS = "setting_limits"
    CANNOT_SET_LIMITS = "cannot_set_limits"


class Delivery(StrEnum):
    """The mechanism that delivers the capacity to the worker."""

    NONE = "none"
    FILES = "files"
    UNENFORCED_LIMITS = "unenforced_limits"  # The spec has limits, which the container runtime does not apply.
    LIMITS = "limits"


def get_delivery(limited: ResourcePair[bool], exported: bool, *, unenforced: ResourcePair[bool]) -> Delivery:
    """Return LIMITS if both resources are `limited`, otherwise FILES if the capacity is `exported`, otherwise NONE.

    UNENFORCED_LIMITS replaces LIMITS if either limit is `unenforced`.
    """
    if all(limited):
        return Delivery.UNENFORCED_LIMITS if any(unenforced) else Delivery.LIMITS
    return Delivery.FILES if exported else Delivery.NONE


class ResourceDecision(Struct, frozen=True, gc=False):
    """The decision for one resource, with the operands of its calculation. The field names are log keys."""

    value: int | None
    unit: str
    source: Source | None
    reported: int
    node_wide: bool
    enforced: int | Literal["max"] | None
    allocatable: int
    reserved: int
    workers: int
    request: int
    limit: int | None
    other_pods: int
    overhead: int
    undivided: int
    pool: int
    level: int
    fixed: bool
    notes: tuple[str, ...]
    written: bool = False  # the registry has written `value` as the container's limit
    count_origin: str = ""
    oversold: int = 0  # the amount by which fixed shares, limits and requests exceed `allocatable`
    charged_limit: int = 0  # during a resize, the higher limit for which the node is charged, at most `allocatable`
    overcommitted_limits: int = 0  # for a node-wide resource, the total of other workers' limits if they do not fit
    host_capacity: int = 0  # set, and equal to `allocatable`, if the host is smaller than the Node object states
    overcommit: bool = False  # `oversold` is caused by on-full: overcommit


class Decision(Struct, frozen=True, gc=False):
    """The result of the allocation rule for one worker."""

    outcome: Outcome
    # None if the input was invalid
    resources: ResourcePair[ResourceDecision] | None = field(default=None, name="verdicts")
    reason: Reason | None = None
    cause: str = ""
    remedy: str = ""
    warning: bool = False
    container: str = ""
    container_reason: str = ""
    delivery: Delivery | None = None  # None if the sidecar did not report it

    @property
    def fixed_share(self) -> ResourcePair[int | None]:
        """The value of each resource whose share is fixed, otherwise None."""
        if self.outcome is not Outcome.REGISTER or self.resources is None:
            return UNSET
        return ResourcePair(*(decision.value if decision.fixed else None for decision in self.resources))

    @property
    def host_capacity(self) -> ResourcePair[int]:
        """The capacity of the host in each resource in which it is smaller than its Node object, otherwise 0."""
        if self.resources is None:
            return ResourcePair(0, 0)
        return ResourcePair(self.resources.cpu.host_capacity, self.resources.memory.host_capacity)

    @property
    def capacity(self) -> ResourcePair[int]:
        """The registered capacity, which is zero unless the outcome is REGISTER."""
        if self.outcome is not Outcome.REGISTER or self.resources is None:
            return ResourcePair(0, 0)
        return ResourcePair(self.resources.cpu.value or 0, self.resources.memory.value or 0)


def build_invalid_input_decision(cause: str) -> Decision:
    """Return a refusal with the reason UNUSABLE_INPUT and the message `cause`."""
    return Decision(outcome=Outcome.REFUSE, resources=None, reason=Reason.UNUSABLE_INPUT, cause=cause)
