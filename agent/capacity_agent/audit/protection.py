"""Classifies the mechanism that prevents a worker from reading its node's size as its capacity."""

from enum import StrEnum

from capacity_agent.core.model.decision import Decision, Delivery, Outcome
from capacity_agent.core.model.pods import Pod


class Protection(StrEnum):
    """The mechanism that gives a worker its correct capacity, as far as the pod object shows."""

    BOUNDED = "bounded"  # The operator's own limits bound both resources.
    LIMITS = "limits"  # The registry wrote the limits that were missing.
    FILES = "files"  # The worker receives its share in files.
    UNENFORCED = "unenforced"  # The container runtime does not apply the limits.
    HELD = "held"  # The sidecar blocks the worker's startup.
    REGISTERED = "registered"  # The share is registered, but is not delivered to the worker.
    OBSERVED = "observed"
    NONE = "none"


CORRECTED = (Protection.LIMITS, Protection.FILES)
UNCORRECTED = (Protection.NONE, Protection.OBSERVED, Protection.REGISTERED)


def get_protection(pod: Pod, decision: Decision) -> Protection | None:
    """Return the protection of `pod`, or None if `decision` reports invalid input."""
    resource_decisions = decision.resources
    sidecar = pod.sidecar
    if resource_decisions is None:
        return None
    if decision.delivery is Delivery.UNENFORCED_LIMITS:
        return Protection.UNENFORCED
    if not (resource_decisions.cpu.node_wide or resource_decisions.memory.node_wide):
        return Protection.BOUNDED
    if decision.delivery is Delivery.LIMITS:
        return Protection.LIMITS
    if sidecar is None:
        return Protection.NONE
    if sidecar.observing:
        return Protection.OBSERVED
    if decision.outcome is not Outcome.REGISTER and not pod.started:
        return Protection.HELD
    return Protection.FILES if decision.delivery is Delivery.FILES else Protection.REGISTERED
