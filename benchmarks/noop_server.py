"""The baseline for the registry: a server that accepts the same calls and does nothing.

python -m benchmarks.noop_server PORT [CERT KEY]
"""

import asyncio
import resource
import sys
from pathlib import Path

import grpc
import uvloop

from capacity_agent.wire.transport import SERVER_OPTIONS, bind_server


async def _handle_unary_call(request: bytes, context: grpc.aio.ServicerContext) -> bytes:
    return b""


async def _handle_stream(request: bytes, context: grpc.aio.ServicerContext) -> None:
    await context.write(b"")
    await asyncio.Future()


def raise_open_file_limit() -> None:
    """Raise this process's soft limit on open files to the hard limit."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


async def run_server(port: str, cert_file: str = "", key_file: str = "") -> None:
    """Serve on loopback until the process is killed, with TLS if `cert_file` is given."""
    unary_handler = grpc.unary_unary_rpc_method_handler(_handle_unary_call)
    stream_handler = grpc.unary_stream_rpc_method_handler(_handle_stream)
    services = {
        "capacity.v1.RegistryService": {"WatchNode": stream_handler, "Register": unary_handler},
        "capacity.v1.AdmissionService": {"Book": unary_handler},
    }
    server = grpc.aio.server(options=SERVER_OPTIONS)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(*service) for service in services.items()])
    credentials = None
    if cert_file:
        credentials = grpc.ssl_server_credentials([(Path(key_file).read_bytes(), Path(cert_file).read_bytes())])
    bind_server(server=server, address=f"127.0.0.1:{port}", flag="PORT", credentials=credentials)
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    raise_open_file_limit()
    uvloop.run(run_server(*sys.argv[1:]))
