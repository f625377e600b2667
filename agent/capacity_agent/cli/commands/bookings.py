"""`book` and `release`."""

from datetime import datetime, timedelta

import grpc
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from capacity_agent.bookings.messages import extract_refusal
from capacity_agent.bookings.model import parse_size
from capacity_agent.cli.flags import value_parsers
from capacity_agent.cli.flags.connection import call_registry
from capacity_agent.cli.flags.options import BookOptions, OutputFormat, ReleaseOptions
from capacity_agent.cli.terminal import TextBuffer, print_json
from capacity_agent.core.errors import InputError, RefusedError, UsageError, quote_value
from capacity_agent.core.resources.amounts import CPU, MEMORY, RESOURCE_NAMES, Resource, ResourcePair, format_resources
from capacity_agent.wire.transport import Metadata
from capacity_agent.wire.v1 import admission_pb2 as pb
from capacity_agent.wire.v1.admission_pb2_grpc import AdmissionServiceStub


def run_book(options: BookOptions) -> int:
    """Create or update a booking, and print it. Raise RefusedError if the registry refuses it."""
    _check_size(options.cpu, CPU)
    _check_size(options.memory, MEMORY)
    request = pb.BookRequest(
        id=_validate_id(options.id),
        cpu=options.cpu,
        memory=options.memory,
        worker=options.worker or "",
        tenant=options.tenant,
    )
    if options.start:
        request.start_time.FromDatetime(_parse_timestamp(options.start))
    if options.duration:
        request.duration.FromTimedelta(timedelta(seconds=options.duration))
    if options.period:
        request.period.FromTimedelta(timedelta(seconds=options.period))

    def send_request(channel: grpc.Channel, timeout: float, metadata: Metadata) -> pb.Booking:
        try:
            return AdmissionServiceStub(channel).Book(request, timeout, metadata).booking
        except grpc.RpcError as error:
            if (refusal := extract_refusal(error)) is None:
                raise
            if options.output == "json":
                print_json({"refusal": _convert_to_dict(refusal)})
            raise RefusedError(f"refused: {error.details()}") from None

    booking = call_registry(options.client, send_request)
    default = ", by the registry's default" if booking.cpu_defaulted or booking.memory_defaulted else ""
    amount = format_resources(ResourcePair(booking.cpu.minimum, booking.memory.minimum))
    text = f"booked {booking.id} on {booking.worker}: {amount}{default}"
    return _print_response(options.output, pb.BookResponse(booking=booking), text)


def run_release(options: ReleaseOptions) -> int:
    """Release a booking, and print whether it existed."""
    request = pb.ReleaseRequest(id=_validate_id(options.id))
    response = call_registry(
        options.client, lambda channel, *call: AdmissionServiceStub(channel).Release(request, *call)
    )
    return _print_response(
        options.output, response, f"released {options.id}" if response.released else f"there is no booking {options.id}"
    )


def _validate_id(booking_id: str) -> str:
    if not booking_id:
        raise UsageError("ID is empty; give the booking a name")
    return value_parsers.parse_name(booking_id)


def _check_size(text: str, resource: Resource) -> None:
    """Raise UsageError for an invalid size. An empty `text` is valid, because the registry may have a default."""
    try:
        if text:
            parse_size(text, resource)
    except InputError as error:
        raise UsageError(f"--{RESOURCE_NAMES[resource]}: {error}") from None


def _print_response(output: OutputFormat, response: Message, text: str) -> int:
    if output == "json":
        print_json(_convert_to_dict(response))
        return 0
    buffer = TextBuffer()
    buffer.add_line(text)
    buffer.print_lines()
    return 0


def _convert_to_dict(message: Message) -> dict[str, object]:
    return MessageToDict(message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)


def _parse_timestamp(text: str) -> datetime:
    try:
        timestamp = datetime.fromisoformat(text)
        if timestamp.tzinfo and 1970 < timestamp.year < 9999:
            return timestamp
    except ValueError:
        pass
    raise UsageError(f"--start: {quote_value(text)} is not a time with a zone, like 2030-01-02T15:00:00Z")
