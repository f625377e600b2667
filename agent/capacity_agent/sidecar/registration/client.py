"""The connection to the registry: one WatchNode stream that is reopened after each failure, and unary calls."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from itertools import cycle
from typing import TYPE_CHECKING, Any

import grpc
from google.protobuf.message import Message
from msgspec import Struct

from capacity_agent.core.backoff import compute_backoff_delay
from capacity_agent.core.errors import CapacityError, InputError, UnavailableError
from capacity_agent.core.model.identity import Identity, RegistrationRequest, SidecarInstance
from capacity_agent.sidecar.errors import CredentialsError
from capacity_agent.sidecar.registration.early_connection import EarlyConnection
from capacity_agent.wire import registration_requests
from capacity_agent.wire.transport import Endpoint, Metadata, convert_rpc_error
from capacity_agent.wire.v1 import registry_pb2 as pb
from capacity_agent.wire.v1.registry_pb2_grpc import RegistryServiceStub

if TYPE_CHECKING:
    from capacity_agent.wire.v1.registry_pb2_grpc import RegistryServiceAsyncStub

# Long enough for a registry that all sidecars call at once. Keepalive detects an unresponsive registry sooner.
REGISTER_TIMEOUT_SECONDS = 20
_DEREGISTER_TIMEOUT_SECONDS = 0.5
_STABLE_STREAM_SECONDS = 1  # A stream that lasts longer resets the backoff.


class StreamState(Struct, frozen=True):
    """The stream's latest response or error, and the number of the connection attempt that produced it."""

    attempt: int = 0
    last_result: pb.WatchNodeResponse | CapacityError | None = None


class Client:
    """The sidecar's gRPC client of the registry: one WatchNode stream, and the registration calls."""

    def __init__(
        self,
        endpoint: Endpoint,
        *,
        before_connecting: Callable[[], Awaitable[None]] | None = None,
        early_connection: EarlyConnection | None = None,
    ) -> None:
        self.addresses = ", ".join(endpoint.addresses)
        self._endpoint = endpoint
        self._before_connecting = before_connecting
        self._early_connection = early_connection
        self._stream_state = StreamState()
        self._changed = asyncio.Event()
        self._connection: tuple[str, RegistryServiceAsyncStub] | None = None

    @property
    def connected_address(self) -> str:
        """The address of the open connection, or "" without one."""
        return self._connection[0] if self._connection else ""

    async def wait(self, timeout: float | None) -> StreamState:
        """Wait up to `timeout` seconds for a stream update, and return the latest state. Older updates are dropped."""
        timer = None
        if timeout is not None:
            # asyncio.timeout would cancel the task and raise twice, at every poll of an idle sidecar.
            timer = asyncio.get_running_loop().call_later(timeout, self._changed.set)
        await self._changed.wait()
        if timer:
            timer.cancel()
        self._changed.clear()
        return self._stream_state

    async def register(
        self, request: RegistrationRequest, trace_metadata: Metadata, timeout: float = REGISTER_TIMEOUT_SECONDS
    ) -> pb.RegisterResponse:
        """Call Register on the stream's connection. Raises CapacityError if the call fails."""
        message = registration_requests.encode_registration_request(request)
        response: pb.RegisterResponse = await self._call_method("Register", message, trace_metadata, timeout=timeout)
        return response

    async def deregister(self, identity: Identity, run: SidecarInstance, trace_metadata: Metadata) -> None:
        """Call Deregister on the stream's connection. Raises CapacityError if the call fails."""
        request = pb.DeregisterRequest(
            identity=registration_requests.encode_identity(identity), run=registration_requests.encode_instance(run)
        )
        await self._call_method("Deregister", request, trace_metadata, timeout=_DEREGISTER_TIMEOUT_SECONDS)

    async def keep_watching(self, build_request: Callable[[], pb.WatchNodeRequest]) -> None:
        """Keep a WatchNode stream open until cancelled. Addresses are tried in order, with backoff between rounds."""
        address_count = len(self._endpoint.addresses)
        failure_count = 0
        for attempt, address in enumerate(cycle(self._endpoint.addresses), 1):
            start_time = time.monotonic()
            try:
                if self._before_connecting:
                    await self._before_connecting()
                await self._watch_node(address, build_request(), attempt)
            except CapacityError as error:
                failure_count += 1
                had_response = self._stream_state.attempt == attempt
                # A standby keeps its port closed, so a connection error is reported only after all addresses failed.
                if had_response or failure_count >= address_count or not isinstance(error, UnavailableError):
                    self._set_stream_state(StreamState(attempt, error))
                if had_response and time.monotonic() - start_time > _STABLE_STREAM_SECONDS:
                    failure_count = 0
            if failure_count % address_count == 0:
                await asyncio.sleep(compute_backoff_delay(failure_count // address_count))

    async def _call_method(self, method: str, request: Message, trace_metadata: Metadata, *, timeout: float) -> Any:
        address, stub = self._connection or (self.addresses, None)
        try:
            if stub:
                metadata = self._endpoint.get_metadata() + trace_metadata
                return await getattr(stub, method)(request, timeout=timeout, metadata=metadata)
        except grpc.RpcError as error:
            raise convert_rpc_error(error, address) from error  # The call's span takes its status code from the cause.
        except asyncio.CancelledError:
            # Closing a channel cancels its calls. Only a cancellation of the calling task is propagated.
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
        raise UnavailableError(f"the capacity registry at {address} is unavailable: the connection is lost")

    async def _watch_node(self, address: str, request: pb.WatchNodeRequest, attempt: int) -> None:
        # Each attempt uses a new channel, which resolves the name and reads the CA and the certificate again.
        early_connection = self._early_connection
        self._early_connection = None
        try:
            metadata = self._endpoint.get_metadata()
            channel = early_connection.channel if early_connection else self._endpoint.open_async_channel(address)
        except InputError as error:
            raise CredentialsError(str(error)) from None
        early_stream = early_connection.stream if early_connection else None
        async with channel:
            stub = RegistryServiceStub(channel)
            self._connection = address, stub
            try:
                stream = early_stream or stub.WatchNode(request, metadata=metadata)
                async for response in stream:
                    self._set_stream_state(StreamState(attempt, response))
            except grpc.RpcError as error:
                raise convert_rpc_error(error, address) from None
            finally:
                self._connection = None
        raise UnavailableError(f"the capacity registry at {address} ended the stream")

    def _set_stream_state(self, state: StreamState) -> None:
        self._stream_state = state
        self._changed.set()
