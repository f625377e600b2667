"""Connects commands to the registry."""

from collections.abc import Callable

import grpc

from capacity_agent.cli.flags.options import ClientOptions
from capacity_agent.core.errors import UsageError
from capacity_agent.system.files import read_pem, read_token
from capacity_agent.wire import KEEPALIVE_SECONDS
from capacity_agent.wire.transport import DEFAULT_ADDRESS, Endpoint, Metadata, convert_rpc_error, is_loopback

TIMEOUT_SECONDS = 10


def build_endpoint(options: ClientOptions, keepalive: float = KEEPALIVE_SECONDS) -> Endpoint:
    """Return the registry's endpoint. Raise UsageError if a token would be sent in plaintext beyond loopback."""
    addresses = options.registry or (DEFAULT_ADDRESS,)
    if options.token_file and not options.tls_ca and not all(map(is_loopback, addresses)):
        raise UsageError("--token-file needs --tls-ca, or the token would cross the network in plaintext")

    def read_credentials() -> grpc.ChannelCredentials:
        key = read_pem(options.client_key, "--client-key") if options.client_key else None
        cert = read_pem(options.client_cert, "--client-cert") if options.client_cert else None
        return grpc.ssl_channel_credentials(read_pem(options.tls_ca, "--tls-ca"), key, cert)

    read_bearer_token = (lambda: read_token(options.token_file, "--token-file")) if options.token_file else None
    return Endpoint(
        addresses=addresses,
        credentials=read_credentials if options.tls_ca else None,
        token=read_bearer_token,
        server_name=options.tls_server_name,
        keepalive=keepalive,
    )


def call_registry[T](options: ClientOptions, call: Callable[[grpc.Channel, float, Metadata], T]) -> T:
    """Return `call(channel, timeout, metadata)` for the first available address. The others may be standbys."""
    endpoint = build_endpoint(options)
    for address in endpoint.addresses:
        try:
            with endpoint.open_channel(address) as channel:
                return call(channel, options.timeout or TIMEOUT_SECONDS, endpoint.get_metadata())
        except grpc.RpcError as error:
            last_error = convert_rpc_error(error, address)
            if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                break
    raise last_error
