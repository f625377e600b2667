"""The gRPC options of servers and clients, and the mapping between errors and status codes."""

import re
from collections.abc import Callable
lazy import ipaddress  # A sidecar in a pod has no use for it.

import grpc
from msgspec import Struct

from capacity_agent.core.errors import (
    CapacityError,
    InputError,
    LimitError,
    PermissionDeniedError,
    StaleViewError,
    SupersededError,
    UnavailableError,
    UsageError,
)
from capacity_agent.wire import KEEPALIVE_SECONDS

DEFAULT_ADDRESS = "127.0.0.1:7510"
MAX_REQUEST_BYTES = 64 << 10
MAX_CALLS_PER_CONNECTION = 256
Metadata = tuple[tuple[str, str], ...]

SERVER_OPTIONS = (
    ("grpc.so_reuseport", 0),  # gRPC's default would let two servers share a port unnoticed.
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.max_concurrent_streams", MAX_CALLS_PER_CONNECTION),
    ("grpc.max_connection_idle_ms", 120_000),
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),  # This permits the shortest --keepalive.
    ("grpc.http2.bdp_probe", 0),
    # These two save memory on every connection: its statistics, and most of a 16 KiB buffer for TLS records.
    ("grpc.enable_channelz", 0),
    ("grpc.tsi.max_frame_size", 2048),
    # All sidecars connect at once after a restart; by default gRPC cancels what queues past 1,000 calls or 30 s.
    ("grpc.server_max_unrequested_time_in_server", 300),
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 200_000),
)


def bind_server(
    server: grpc.aio.Server, address: str, flag: str, *, credentials: grpc.ServerCredentials | None = None
) -> str:
    """Bind `server` to `address`, and return the address with the bound port. An error names `flag`."""
    try:
        port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    except RuntimeError:
        raise UsageError(f"cannot listen on {address}: it is in use, or not this machine's; check {flag}") from None
    return f"{address.rpartition(':')[0]}:{port}"


class Endpoint(Struct, frozen=True):
    """A client's connection settings. `credentials` and `token` reread their files, so the files may rotate."""

    addresses: tuple[str, ...]
    credentials: Callable[[], grpc.ChannelCredentials] | None = None
    token: Callable[[], str] | None = None
    server_name: str = ""
    keepalive: float = KEEPALIVE_SECONDS

    def get_channel_options(self) -> list[tuple[str, int | str]]:
        """Return the gRPC options of a client channel."""
        interval_ms = int(self.keepalive * 1000)
        timeout_ms = min(interval_ms, 20_000)
        options: list[tuple[str, int | str]] = [
            ("grpc.enable_http_proxy", 0),
            ("grpc.enable_retries", 0),
            ("grpc.service_config_disable_resolution", 1),
            ("grpc.use_local_subchannel_pool", 1),  # Otherwise a new channel inherits the old one's back-off.
            ("grpc.max_receive_message_length", 64 << 20),
            ("grpc.keepalive_time_ms", interval_ms),
            ("grpc.keepalive_timeout_ms", timeout_ms),
            ("grpc.http2.ping_timeout_ms", timeout_ms),
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.http2.bdp_probe", 0),
            ("grpc.min_reconnect_backoff_ms", timeout_ms),  # Despite its name, this is the timeout for connecting.
        ]
        if self.server_name:
            options.append(("grpc.ssl_target_name_override", self.server_name))
        return options

    def open_channel(self, address: str) -> grpc.Channel:
        """Open a blocking channel to `address`, with TLS if `credentials` is set."""
        if self.credentials is None:
            return grpc.insecure_channel(address, self.get_channel_options())
        return grpc.secure_channel(address, self.credentials(), self.get_channel_options())

    def open_async_channel(self, address: str) -> grpc.aio.Channel:
        """Open an asyncio channel to `address`, with TLS if `credentials` is set."""
        if self.credentials is None:
            return grpc.aio.insecure_channel(address, self.get_channel_options())
        return grpc.aio.secure_channel(address, self.credentials(), self.get_channel_options())

    def get_metadata(self) -> Metadata:
        """Return the call metadata, which has the bearer token if `token` is set."""
        return (("authorization", f"Bearer {self.token()}"),) if self.token else ()


_ERROR_TYPES: dict[grpc.StatusCode, type[CapacityError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InputError,
    grpc.StatusCode.UNAUTHENTICATED: PermissionDeniedError,
    grpc.StatusCode.PERMISSION_DENIED: PermissionDeniedError,
    grpc.StatusCode.FAILED_PRECONDITION: SupersededError,
    grpc.StatusCode.ABORTED: StaleViewError,
}


def convert_rpc_error(error: grpc.RpcError, address: str) -> CapacityError:
    """Return the CapacityError for the status of `error`. An unmapped status becomes UnavailableError."""
    details = re.sub(r".*last error: (\w+: ipv[46]:\S+: )?", "", error.details() or error.code().name)
    if error_type := _ERROR_TYPES.get(error.code()):
        return error_type(details)
    return UnavailableError(f"the capacity registry at {address} is unavailable: {details}")


def get_status_code(error: CapacityError) -> grpc.StatusCode:
    """Return the gRPC status code for `error`, by default UNAVAILABLE."""
    if type(error) is PermissionDeniedError:
        return grpc.StatusCode.PERMISSION_DENIED if error.authenticated else grpc.StatusCode.UNAUTHENTICATED
    if isinstance(error, LimitError):
        return grpc.StatusCode.RESOURCE_EXHAUSTED
    return next(
        (code for code, error_type in _ERROR_TYPES.items() if type(error) is error_type), grpc.StatusCode.UNAVAILABLE
    )


def is_loopback(address: str) -> bool:
    """Return whether the host in `address` (HOST:PORT) is localhost or a loopback IP address."""
    host = address.rpartition(":")[0].strip("[]")
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
