"""Converts decisions to and from protobuf. A message may come from untrusted code, or from another release."""

from enum import Enum
from typing import Any

from google.protobuf.message import Message

from capacity_agent.core.model.decision import Decision, Delivery, Outcome, Reason, ResourceDecision
from capacity_agent.core.model.node_view import Source
from capacity_agent.core.resources.amounts import RESOURCE_UNITS, ResourcePair
from capacity_agent.wire.v1 import decision_pb2 as pb

MAX_TEXT = 1000
_MAX_NOTES = 8


class ProtoEnumMap[E: Enum]:
    """Maps an enum to a proto enum by member name. Zero and unknown numbers map to None."""

    def __init__(self, members: type[E], proto: Any, prefix: str) -> None:
        self.numbers: dict[E | None, Any] = {None: 0} | {
            member: proto.Value(prefix + member.name) for member in members
        }
        self.get_member = {number: member for member, number in self.numbers.items()}.get


SOURCES = ProtoEnumMap(Source, pb.Source, "SOURCE_")
DELIVERIES = ProtoEnumMap(Delivery, pb.Delivery, "DELIVERY_")
_OUTCOMES = ProtoEnumMap(Outcome, pb.Outcome, "OUTCOME_")
REASONS = ProtoEnumMap(Reason, pb.Reason, "REASON_")


def get_optional_field(message: Message, field: str) -> int | None:
    """Return the value of the optional `field`, or None if it is unset."""
    return getattr(message, field) if message.HasField(field) else None


def encode_amounts(amounts: ResourcePair[int]) -> pb.Amounts:
    """Convert CPU in millicores and memory in bytes to an Amounts message."""
    return pb.Amounts(cpu_milli=amounts[0], memory_bytes=amounts[1])


def decode_amounts(message: pb.Amounts) -> ResourcePair[int]:
    """Return CPU in millicores and memory in bytes."""
    return ResourcePair(message.cpu_milli, message.memory_bytes)


def encode_decision(decision: Decision) -> pb.Decision:
    """Convert `decision` to a message, with `cause` truncated to MAX_TEXT characters."""
    return pb.Decision(
        outcome=_OUTCOMES.numbers[decision.outcome],
        cpu=decision.resources and _encode_resource_decision(decision.resources.cpu),
        memory=decision.resources and _encode_resource_decision(decision.resources.memory),
        reason=REASONS.numbers[decision.reason],
        cause=decision.cause[:MAX_TEXT],
        remedy=decision.remedy,
        warning=decision.warning,
        container=decision.container,
        container_reason=decision.container_reason,
        delivery=DELIVERIES.numbers[decision.delivery],
    )


def decode_decision(message: pb.Decision) -> Decision:
    """Convert `message` to a Decision. Text is truncated, and an unknown outcome becomes WAIT."""
    outcome = _OUTCOMES.get_member(message.outcome) or Outcome.WAIT
    resource_decisions = None
    if message.HasField("cpu") and message.HasField("memory"):
        resource_decisions = ResourcePair(
            _decode_resource_decision(message.cpu, RESOURCE_UNITS.cpu),
            _decode_resource_decision(message.memory, RESOURCE_UNITS.memory),
        )
    reason = None
    if outcome is not Outcome.REGISTER:
        reason = REASONS.get_member(message.reason) or Reason.UNUSABLE_INPUT
    return Decision(
        outcome=outcome,
        resources=resource_decisions,
        reason=reason,
        cause=message.cause[:MAX_TEXT],
        remedy=message.remedy[:MAX_TEXT],
        warning=message.warning,
        container=message.container[:MAX_TEXT],
        container_reason=message.container_reason[:MAX_TEXT],
        delivery=DELIVERIES.get_member(message.delivery),
    )


def _encode_resource_decision(resource_decision: ResourceDecision) -> pb.Verdict:
    message = pb.Verdict(
        value=resource_decision.value,
        source=SOURCES.numbers[resource_decision.source],
        reported=resource_decision.reported,
        node_wide=resource_decision.node_wide,
        allocatable=resource_decision.allocatable,
        workers=resource_decision.workers,
        request=resource_decision.request,
        limit=resource_decision.limit,
        other_pods=resource_decision.other_pods,
        overhead=resource_decision.overhead,
        undivided=resource_decision.undivided,
        pool=resource_decision.pool,
        level=resource_decision.level,
        fixed=resource_decision.fixed,
        notes=resource_decision.notes,
        written=resource_decision.written,
        count_origin=resource_decision.count_origin,
        oversold=resource_decision.oversold,
        overcommit=resource_decision.overcommit,
        charged_limit=resource_decision.charged_limit,
        overcommitted_limits=resource_decision.overcommitted_limits,
        host_capacity=resource_decision.host_capacity,
    )
    if resource_decision.enforced == "max":
        message.enforced_max = True
    elif resource_decision.enforced is not None:
        message.enforced_limit = resource_decision.enforced
    return message


def _decode_resource_decision(message: pb.Verdict, unit: str) -> ResourceDecision:
    return ResourceDecision(
        value=get_optional_field(message, "value"),
        unit=unit,
        source=SOURCES.get_member(message.source),
        reported=message.reported,
        node_wide=message.node_wide,
        enforced="max" if message.enforced_max else get_optional_field(message, "enforced_limit"),
        allocatable=message.allocatable,
        reserved=message.other_pods + message.overhead + message.undivided,
        workers=message.workers,
        request=message.request,
        limit=get_optional_field(message, "limit"),
        other_pods=message.other_pods,
        overhead=message.overhead,
        undivided=message.undivided,
        pool=message.pool,
        level=message.level,
        fixed=message.fixed,
        notes=tuple([note[:MAX_TEXT] for note in message.notes[:_MAX_NOTES]]),
        written=message.written,
        count_origin=message.count_origin[:MAX_TEXT],
        oversold=max(0, message.oversold),
        overcommit=message.overcommit,
        charged_limit=max(0, message.charged_limit),
        overcommitted_limits=max(0, message.overcommitted_limits),
        host_capacity=max(0, message.host_capacity),
    )
