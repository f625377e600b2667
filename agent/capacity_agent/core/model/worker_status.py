"""A worker and its node's excess, as the registry reports them."""

from enum import StrEnum

from msgspec import Struct

from capacity_agent.core.model.decision import Delivery, Reason
from capacity_agent.core.model.node_view import Source
from capacity_agent.core.resources.amounts import ZERO, ResourcePair


class WorkerState(StrEnum):
    """A worker's registration state, in descending order of severity."""

    REFUSED = "refused"
    WAITING = "waiting"
    MISSING = "missing"
    DISCONNECTED = "disconnected"
    STOPPED = "stopped"
    OBSERVING = "observing"
    REGISTERED = "registered"


class NodeExcess(Struct, frozen=True, gc=False):
    """The amount by which a node's fixed shares, limits and requests exceed its allocatable."""

    amount: ResourcePair[int] = ZERO
    is_overcommit: bool = False  # `on-full: overcommit` is the cause, and not pods that were scheduled later


NO_EXCESS = NodeExcess()


class WorkerStatus(Struct, frozen=True, gc=False):
    """A worker's entry in the registry's listing."""

    key: str
    name: str
    node: str
    state: WorkerState
    capacity: ResourcePair[int]  # the minimum of the registered capacity and the current allocation
    sources: ResourcePair[Source | None]
    node_wide: bool
    available: bool  # admitted, and the stream of its sidecar is open
    terminating: bool
    version: str = ""
    cause: str = ""
    delivery: Delivery = Delivery.NONE
    unprotected: bool = False  # the worker is running and reads the node's allocatable as its capacity
    oversold: bool = False  # the worker has a fixed share, and shares, limits and requests exceed allocatable
    would_refuse: bool = False  # the worker would be refused without --observe
    reason: Reason | None = None  # the reason for a wait, a refusal or `would_refuse`
