"""The Book and Release methods, as a registry plugin."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import grpc
from google.rpc import status_pb2
from grpc_status import rpc_status
from opentelemetry.trace import Span

from capacity_agent.bookings import messages
from capacity_agent.bookings.clock import Clock
from capacity_agent.bookings.intervals.work_budget import TimeSliceExpiredError, WorkBudget
from capacity_agent.bookings.ledger import BOOKINGS_TABLE, BookingRules, Ledger
from capacity_agent.bookings.metrics import BookingMetrics
from capacity_agent.bookings.model import Booking, BookingRefusalReason, BookingRefusedError, BookingRequest
from capacity_agent.bookings.quota.tenant_usage import HISTORY_TABLE, UsageHistoryEntry
from capacity_agent.core.errors import UnavailableError
from capacity_agent.core.model.worker_status import WorkerStatus
from capacity_agent.core.resources.amounts import RESOURCE_NAMES, RESOURCES, format_resources
from capacity_agent.registry.auth.authorizer import Call
from capacity_agent.registry.rpc.interceptors import DetailedError, Services
from capacity_agent.registry.rpc.operator_service import NAME
from capacity_agent.registry.rpc.plugin import Authorize, Plugin, ReadTable, StartPlugin
from capacity_agent.registry.state.cluster_cache import ClusterCache
from capacity_agent.registry.storage.journal import Journal
from capacity_agent.telemetry import tracing
from capacity_agent.telemetry.metric_registry import MetricRegistry
from capacity_agent.wire.decisions import encode_amounts
from capacity_agent.wire.v1 import admission_pb2 as pb

_STATUS_CODES = {
    BookingRefusalReason.UNSIZED: grpc.StatusCode.INVALID_ARGUMENT,
    BookingRefusalReason.WORKER_UNKNOWN: grpc.StatusCode.NOT_FOUND,
    BookingRefusalReason.WORKER_NOT_BOOKABLE: grpc.StatusCode.FAILED_PRECONDITION,
}


def create_bookings_plugin(rules: BookingRules, meters: MetricRegistry) -> StartPlugin:
    """Return the function that loads the ledger and starts a BookingService in each leader term."""
    metrics = BookingMetrics(meters)

    async def start_plugin(cluster_cache: ClusterCache, journal: Journal, read_table: ReadTable) -> Plugin:
        ledger = Ledger(cluster_cache, journal=journal, rules=rules, clock=Clock())
        bookings = await read_table(BOOKINGS_TABLE, Booking)
        history = await read_table(HISTORY_TABLE, UsageHistoryEntry)
        ledger.load_state(bookings.values(), history)
        return BookingService(ledger, metrics)

    return start_plugin


class BookingService:
    """Implements the Plugin protocol for one leader term."""

    def __init__(self, ledger: Ledger, metrics: BookingMetrics) -> None:
        self._ledger = ledger
        self._metrics = metrics
        self._maintenance_task: asyncio.Task[None] | None = None
        self._time_slice_lock = asyncio.Lock()
        metrics.ledger = ledger

    def build_handlers(self, services: Services, authorize: Authorize) -> Mapping[str, Any]:
        """Return the gRPC handlers of Book and Release, by method name."""
        self._services = services
        self._authorize = authorize
        return {
            "Book": services.build_unary_handler(f"{NAME}/Book", pb.BookRequest, self._handle_book),
            "Release": services.build_unary_handler(f"{NAME}/Release", pb.ReleaseRequest, self._handle_release),
        }

    def get_worker_fields(self, status: WorkerStatus, detail: bool) -> Mapping[str, Any]:
        """Return the booking fields of the worker's `Worker` message. With `detail`, they include each booking."""
        ledger = self._ledger
        usage = ledger.placement.get_usage(status.key)
        fields: dict[str, Any] = {"bookable": status.available, "booked": encode_amounts(usage.total_amount)}
        if usage.intervals:
            fields["booking_count"] = len(usage.intervals)
            fields["overcommitted"] = ledger.placement.is_overcommitted(status, ledger.current_time)
        if detail:
            fields["bookings"] = [self._encode_booking(ledger.bookings[booking_id]) for booking_id in usage.intervals]
        return fields

    def collect_expired(self) -> None:
        """Run one batch of ledger maintenance, and start a background task if work remains."""
        if self._maintenance_task and not self._maintenance_task.done():
            return
        if self._ledger.run_maintenance():
            self._maintenance_task = asyncio.create_task(self._finish_maintenance())

    def stop(self) -> None:
        """Cancel maintenance and detach the ledger from the metrics, at the end of the leader term."""
        self._metrics.ledger = None
        if self._maintenance_task:
            self._maintenance_task.cancel()

    async def _finish_maintenance(self) -> None:
        with suppress(UnavailableError):  # The changes were rolled back, and the next tick retries them.
            while True:
                await self._services.committer.flush()
                await asyncio.sleep(0)
                if not self._ledger.run_maintenance():
                    return

    async def _upsert_booking(self, request: BookingRequest) -> tuple[Booking, bool]:
        """Return the booking and whether it is new or changed. Yields to the event loop between time slices."""
        budget = WorkBudget()
        while True:
            previous = self._ledger.bookings.get(request.id)
            with suppress(TimeSliceExpiredError):
                booking = self._ledger.upsert_booking(request, budget)
                return booking, booking is not previous
            # Committing now limits how much a failed commit has to roll back.
            await self._services.committer.flush()
            async with self._time_slice_lock:  # Only one call resumes in each iteration of the event loop.
                await asyncio.sleep(0)

    def _encode_booking(self, booking: Booking) -> pb.Booking:
        worker = self._ledger.get_worker_identity(booking)
        return messages.encode_booking(self._ledger.convert_to_wall_time(booking), worker)

    async def _handle_book(self, message: pb.BookRequest, call: Call, span: Span) -> pb.BookResponse:
        caller = await self._authorize(call, "create", "bookings")
        request = messages.decode_request(message)
        span.set_attributes({"capacity.booking.id": request.id, "capacity.booking.tenant": request.tenant})
        try:
            booking, is_changed = await self._upsert_booking(request)
        except BookingRefusedError as refusal:
            self._report_refusal(refusal, request=request, caller=caller, span=span)
            raise _build_rpc_error(refusal) from None
        response = pb.BookResponse(booking=self._encode_booking(booking))
        await self._services.committer.flush()
        if is_changed and None in request.size:
            self._log_default_size(booking, caller, span)
        return response

    async def _handle_release(self, request: pb.ReleaseRequest, call: Call, span: Span) -> pb.ReleaseResponse:
        await self._authorize(call, "delete", "bookings")
        released = self._ledger.release_booking(request.id)
        await self._services.committer.flush()
        return pb.ReleaseResponse(released=released)

    def _log_default_size(self, booking: Booking, caller: str, span: Span) -> None:
        request = booking.request
        amount = booking.interval.amount
        self._services.log.write_event(
            "INFO",
            "booking.defaulted",
            f"booked {format_resources(amount)}, with the registry's default size",
            booking=request.id,
            tenant=request.tenant,
            caller=caller,
            asked=amount._asdict(),
            defaulted=[RESOURCE_NAMES[resource] for resource in RESOURCES if request.size[resource] is None],
            **tracing.get_trace_ids(span),
        )

    def _report_refusal(
        self, refusal: BookingRefusedError, *, request: BookingRequest, caller: str, span: Span
    ) -> None:
        """Record `refusal` in the span, the metrics and the log."""
        reason = refusal.reason.value
        span.set_attribute("capacity.booking.reason", reason)
        self._metrics.refusals.add(1, {"reason": reason})
        self._services.log.write_event(
            "WARNING",
            "booking.refused",
            str(refusal),
            booking=request.id,
            tenant=request.tenant,
            caller=caller,
            reason=reason,
            asked=refusal.requested._asdict(),
            free=None if refusal.free is None else refusal.free._asdict(),
            **tracing.get_trace_ids(span),
        )


def _build_rpc_error(refusal: BookingRefusedError) -> DetailedError:
    code = _STATUS_CODES.get(refusal.reason, grpc.StatusCode.RESOURCE_EXHAUSTED)
    status = status_pb2.Status(code=code.value[0], message=str(refusal))
    status.details.add().Pack(messages.encode_refusal(refusal))
    return DetailedError(rpc_status.to_status(status))
