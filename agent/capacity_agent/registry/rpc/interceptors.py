"""Wraps each gRPC method with a span, a latency metric and the conversion of errors to status codes."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, cast

import grpc
from google.protobuf.message import Message
from msgspec import Struct
from opentelemetry import trace

from capacity_agent.core.errors import CapacityError, StaleViewError
from capacity_agent.registry.auth.authorizer import Authorizer, Call, Context
from capacity_agent.registry.metrics import Metrics
from capacity_agent.registry.storage.store import Committer
from capacity_agent.registry.task_supervisor import log_unhandled_exception
from capacity_agent.telemetry import span_attributes, tracing
from capacity_agent.telemetry.log import Log
from capacity_agent.wire.transport import get_status_code

_INTERNAL_ERROR_MESSAGE = "the capacity registry had an internal error; see its log"


class DetailedError(CapacityError):
    """An error with its own gRPC status code and trailing metadata."""

    def __init__(self, status: grpc.Status) -> None:
        super().__init__(status.details)
        self.status = status


class Services(Struct):
    """The dependencies that both gRPC services share."""

    authorizer: Authorizer
    committer: Committer
    log: Log
    tracer: trace.Tracer
    metrics: Metrics

    async def commit(self, parent: trace.Span, linger: float = 0) -> None:
        """Wait until all changes so far are committed, in a child span of `parent`. See `Committer.flush`."""
        span = self.tracer.start_span("capacity.commit", trace.set_span_in_context(parent))
        try:
            await self.committer.flush(linger)
        except CapacityError as error:
            tracing.set_error_status(span, str(error), error_type=type(error).__name__)
            raise
        finally:
            span.end()

    def build_unary_handler[Request: Message](
        self, name: str, request_type: type[Request], method: Callable[[Request, Call, trace.Span], Awaitable[Message]]
    ) -> grpc.RpcMethodHandler[Any, Any]:
        """Return a traced and timed handler for `method`, whose full gRPC name is `name`."""
        attributes = span_attributes.build_rpc_attributes(name)
        short_name = name.rpartition("/")[2]

        async def handle_call(request: Request, context: Context) -> Message:
            start_time = time.perf_counter()
            call = _build_call(context)
            code = grpc.StatusCode.CANCELLED
            span = self.tracer.start_span(
                name, tracing.extract_trace_context(call.metadata), trace.SpanKind.SERVER, attributes
            )
            try:
                response = await method(request, call, span)
                code = grpc.StatusCode.OK
                return response
            except CapacityError as error:
                code = error.status.code if isinstance(error, DetailedError) else get_status_code(error)
                if not isinstance(error, StaleViewError):  # A stale view is routine: the sidecar retries.
                    tracing.set_error_status(span, str(error), error_type=code.name)
                if isinstance(error, DetailedError):
                    await context.abort(code, str(error), cast(Any, error.status.trailing_metadata))
                await context.abort(code, str(error))
            except Exception as error:
                code = grpc.StatusCode.INTERNAL
                tracing.set_error_status(span, _INTERNAL_ERROR_MESSAGE, error_type=code.name)
                log_unhandled_exception(self.log, short_name, error)
                await context.abort(code, _INTERNAL_ERROR_MESSAGE)
            finally:
                span.set_attribute(span_attributes.RPC_STATUS_CODE, code.name)
                span.end()
                labels = {"method": short_name, "code": code.name}
                self.metrics.call_duration.record(time.perf_counter() - start_time, labels)

        return grpc.unary_unary_rpc_method_handler(handle_call, request_type.FromString, _serialize_message)

    def build_stream_handler[Request: Message](
        self, request_type: type[Request], method: Callable[[Request, Call], AsyncIterator[bytes]]
    ) -> grpc.RpcMethodHandler[Any, Any]:
        """Return a server-streaming handler that sends each serialized message that `method` yields."""

        async def handle_call(request: Request, context: Context) -> None:
            try:
                async with aclosing(cast(Any, method(request, _build_call(context)))) as messages:
                    async for message in messages:
                        await context.write(message)
                        del message  # Otherwise each idle stream would keep a copy of its node's view.
            except CapacityError as error:
                await context.abort(get_status_code(error), str(error))
            except grpc.aio.BaseError:
                pass  # The client disconnected during a write, or the server has stopped.
            except Exception as error:
                log_unhandled_exception(self.log, "a stream", error)
                await context.abort(grpc.StatusCode.INTERNAL, _INTERNAL_ERROR_MESSAGE)

        return grpc.unary_stream_rpc_method_handler(handle_call, request_type.FromString)


def _build_call(context: Context) -> Call:
    return Call(context, dict(cast(Any, context.invocation_metadata())))


def _serialize_message(message: Message) -> bytes:
    return message.SerializeToString()
