"""Conversion between bookings and their protobuf messages."""

from typing import cast

import grpc
from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp
lazy from grpc_status import rpc_status

from capacity_agent.bookings.model import (
    Booking,
    BookingRefusalReason,
    BookingRefusedError,
    BookingRequest,
    Size,
    parse_size,
)
from capacity_agent.core.errors import InputError
from capacity_agent.core.model.identity import Identity
from capacity_agent.core.resources.amounts import RESOURCE_NAMES, Resource, map_resources
from capacity_agent.wire.decisions import ProtoEnumMap, encode_amounts
from capacity_agent.wire.registration_requests import check_name
from capacity_agent.wire.v1 import admission_pb2 as pb

REFUSAL_REASONS = ProtoEnumMap(BookingRefusalReason, pb.Obstacle, "OBSTACLE_")


def decode_request(message: pb.BookRequest) -> BookingRequest:
    """Convert `message` to a BookingRequest. Raise InputError for an invalid id, size or tenant."""
    return BookingRequest(
        id=check_name("id", message.id),
        size=map_resources(lambda resource: _decode_size(message, resource)),
        tenant=check_name("tenant", message.tenant or "default"),
        worker=message.worker,
        start=_decode_milliseconds(message.start_time) if message.HasField("start_time") else None,
        duration=_decode_milliseconds(message.duration) if message.HasField("duration") else None,
        period=_decode_milliseconds(message.period) if message.HasField("period") else None,
    )


def _decode_size(message: pb.BookRequest, resource: Resource) -> Size | None:
    text = getattr(message, RESOURCE_NAMES[resource])
    if not text:
        return None
    try:
        return parse_size(text, resource)
    except InputError as error:
        raise InputError(f"{RESOURCE_NAMES[resource]}: {error}") from None


def _decode_milliseconds(time: Timestamp | Duration) -> int:
    return int(time.seconds * 1000 + time.nanos // 10**6)


def encode_booking(booking: Booking, worker: Identity) -> pb.Booking:
    """Convert `booking`, whose times must be wall-clock times, to its message."""
    interval = booking.interval
    return pb.Booking(
        id=booking.request.id,
        tenant=booking.request.tenant,
        worker=worker.namespaced_name,
        node=worker.node,
        cpu=_encode_size(booking.size.cpu),
        memory=_encode_size(booking.size.memory),
        cpu_defaulted=booking.request.size.cpu is None,
        memory_defaulted=booking.request.size.memory is None,
        start_time=_encode_timestamp(interval.start),
        end_time=None if interval.end is None else _encode_timestamp(interval.end),
        period=_encode_duration(interval.period) if interval.period else None,
    )


def _encode_size(size: Size) -> pb.Size:
    return pb.Size(minimum=size.minimum, maximum=size.maximum)


def _encode_timestamp(milliseconds: int) -> Timestamp:
    return Timestamp(seconds=milliseconds // 1000, nanos=milliseconds % 1000 * 10**6)


def _encode_duration(milliseconds: int) -> Duration:
    return Duration(seconds=milliseconds // 1000, nanos=milliseconds % 1000 * 10**6)


def encode_refusal(refusal: BookingRefusedError) -> pb.BookingRefusal:
    """Convert `refusal` to the message that is attached to the gRPC status."""
    return pb.BookingRefusal(
        reason=REFUSAL_REASONS.numbers[refusal.reason],
        asked=encode_amounts(refusal.requested),
        free=None if refusal.free is None else encode_amounts(refusal.free),
    )


def extract_refusal(error: grpc.RpcError) -> pb.BookingRefusal | None:
    """Return the BookingRefusal in the status details of `error`, or None if there is none."""
    status = rpc_status.from_call(cast(grpc.Call, error))
    if status is None:
        return None
    refusal = pb.BookingRefusal()
    for detail in status.details:
        if detail.Unpack(refusal):
            return refusal
    return None
