"""Converts a decision to a log record or a termination message."""

import re
from enum import StrEnum

from msgspec.structs import replace

from capacity_agent.core.messages.decision_messages import format_decision
from capacity_agent.core.model.decision import Decision, Outcome, Reason, ResourceDecision
from capacity_agent.core.model.identity import Identity
from capacity_agent.core.resources.amounts import RESOURCE_UNITS, RESOURCES, UNSET, ResourcePair

LogRecord = dict[str, object]
# The waits of a healthy start. Each is reported as INFO, without a remedy, until it has lasted LATE_WAIT_SECONDS.
EXPECTED_WAIT_REASONS = (Reason.COUNTING, Reason.SETTING_LIMITS, Reason.TERMINATING_PODS)
LATE_WAIT_SECONDS = 60.0  # twice a pod's default termination grace period
_EMPTY_RESOURCE_FIELDS = ResourcePair(*({"value": None, "unit": unit} for unit in RESOURCE_UNITS))
_SHARE_NAMES = ResourcePair("cpu_milli", "memory_bytes")
_EVENTS = {
    Outcome.REGISTER: ("capacity.registered", "INFO"),
    Outcome.WAIT: ("capacity.waiting", "WARNING"),
    Outcome.REFUSE: ("capacity.refused", "ERROR"),
}


class Trigger(StrEnum):
    """The input whose change caused a `capacity.changed` record."""

    RESIZE = "resize"
    CGROUP = "cgroup"
    ALLOCATABLE = "allocatable"
    WORKERS = "workers"
    PODS = "pods"
    REGISTRY = "registry"


def build_log_record(
    identity: Identity,
    decision: Decision,
    previous: Decision | None = None,
    *,
    observing: bool = False,
    is_expected: bool = False,
) -> LogRecord:
    """Return the log record for `decision`. The event is `capacity.changed` if `previous` was also registered.

    With `is_expected`, a wait is INFO and has no remedy.
    """
    event, severity = _EVENTS[decision.outcome]
    if is_expected:
        decision = omit_remedy(decision)
        severity = "INFO"
    cpu, memory = decision.resources or _EMPTY_RESOURCE_FIELDS
    record: LogRecord = {
        "severity": "WARNING" if _has_new_warning(previous, decision) else severity,
        "event": event,
        "message": format_decision(decision, identity.node),
        **build_identity_fields(identity),
        "cpu": cpu,
        "memory": memory,
        "delivery": decision.delivery if decision.outcome is Outcome.REGISTER else None,
    }
    if decision.container:
        record |= {"container": decision.container, "container_reason": decision.container_reason}
    if observing:
        record |= {"message": f"observing only, would be {record['message']}", "observing": True}
    if decision.reason:
        record |= {"reason": decision.reason, "cause": decision.cause, "remedy": decision.remedy}
    elif previous is not None and previous.outcome is Outcome.REGISTER:
        trigger = find_change_trigger(previous, decision) or Trigger.REGISTRY
        record |= {"event": "capacity.changed", "trigger": trigger, "previous": previous.capacity._asdict()}
    return record


def omit_remedy(decision: Decision) -> Decision:
    """Return `decision` without its remedy."""
    return replace(decision, remedy="")


def _has_new_warning(previous: Decision | None, decision: Decision) -> bool:
    """Return whether `decision` registers with a warning, and does not only repeat that of `previous`."""
    if decision.outcome is not Outcome.REGISTER or not decision.warning:
        return False
    if previous is None or previous.outcome is not Outcome.REGISTER or not previous.warning:
        return True
    return any(
        old.source is not new.source
        or (new.oversold and not old.oversold)
        or (new.charged_limit and not old.charged_limit)
        or (new.value != old.value and len(new.notes) > len(old.notes))  # for example, it fell below the minimum
        for old, new in zip(previous.resources or (), decision.resources or (), strict=False)
    )


def build_deregistration_record(identity: Identity, cause: str) -> LogRecord:
    """Return the `capacity.deregistered` record."""
    return {
        "severity": "INFO",
        "event": "capacity.deregistered",
        "message": f"deregistered: {cause}",
        **build_identity_fields(identity),
    }


def build_identity_fields(identity: Identity) -> LogRecord:
    """Return the log fields that identify a worker. An empty value becomes None."""
    return {"pod": identity.name or None, "namespace": identity.namespace or None, "node": identity.node or None}


def format_termination_message(decision: Decision, node: str = "the node") -> str:
    """Return a --once sidecar's termination message, the only record of its fixed share outside the database."""
    message = format_decision(decision, node)
    shares = [f"{name}={share}" for name, share in zip(_SHARE_NAMES, decision.fixed_share, strict=True) if share]
    if not shares:
        return message
    return f"{message} [fixed {' '.join(shares)}]"


def parse_termination_message(message: str) -> ResourcePair[int | None]:
    """Return the fixed share at the end of a termination message, or UNSET."""
    match = re.search(r"\[fixed(?: cpu_milli=([0-9]{1,15}))?(?: memory_bytes=([0-9]{1,15}))?\]\s*$", message)
    if match is None:
        return UNSET
    return ResourcePair(*(int(share) if share else None for share in match.groups()))


def get_significant_fields(resource_decision: ResourceDecision) -> object:
    """Return the fields whose change is logged. The other fields are only operands of the calculation."""
    return (
        resource_decision.value,
        resource_decision.source,
        resource_decision.written,
        bool(resource_decision.oversold),
        resource_decision.charged_limit,
        bool(resource_decision.overcommitted_limits),
        # The registry needs it only for a share that can shrink.
        0 if resource_decision.fixed else resource_decision.host_capacity,
    )


def has_significant_change(previous: Decision | None, decision: Decision) -> bool:
    """Return whether `decision` has a new outcome, reason or significant field, or the first cgroup reading."""
    if previous is None or (previous.outcome, previous.reason) != (decision.outcome, decision.reason):
        return True
    return any(
        get_significant_fields(old) != get_significant_fields(new)
        or (old.enforced is None and new.enforced is not None)
        for old, new in zip(previous.resources or (), decision.resources or (), strict=False)
    )


def find_change_trigger(previous: Decision, decision: Decision) -> Trigger | None:
    """Return the most direct input that differs between `previous` and `decision`, or None."""
    if previous.resources is None or decision.resources is None:
        return None
    pairs = [(previous.resources[resource], decision.resources[resource]) for resource in RESOURCES]
    changed_pairs = [(old, new) for old, new in pairs if get_significant_fields(old) != get_significant_fields(new)]
    if changed_pairs:
        # Ignore a resource whose inputs changed without affecting its result.
        pairs = changed_pairs
    for trigger, fields in (
        (Trigger.RESIZE, ("limit", "request", "written", "charged_limit")),
        (Trigger.CGROUP, ("enforced",)),
        (Trigger.ALLOCATABLE, ("allocatable",)),
        (Trigger.WORKERS, ("workers", "undivided", "overcommitted_limits")),
        (Trigger.PODS, ("reserved", "level", "oversold")),
    ):
        if any(getattr(old, field) != getattr(new, field) for old, new in pairs for field in fields):
            return trigger
    return None
