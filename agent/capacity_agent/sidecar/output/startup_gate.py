"""The startup probe's target: a status file, a gRPC health service, or both. The worker starts once it is ready."""

import os
from typing import Any

import grpc
lazy from grpc_health.v1 import health, health_pb2_grpc

from capacity_agent.sidecar.output.atomic_directory import AtomicDirectory
from capacity_agent.telemetry.text import escape_control_characters
from capacity_agent.wire.transport import SERVER_OPTIONS, bind_server

READY = "ready"


class StartupGate:
    """Reports to the startup probe whether the worker may start."""

    def __init__(self, listen_address: str, status_file: str) -> None:
        """An empty `listen_address` or `status_file` disables that target."""
        directory, self._file_name = os.path.split(status_file)
        self.directory = AtomicDirectory(directory or ".", "--status-file") if status_file else None
        self._listen_address = listen_address
        self._health_service: Any = None

    async def start(self) -> None:
        """Start the health service as NOT_SERVING, unless it is disabled or already started."""
        if not self._listen_address or self._health_service:
            return
        self._health_service = health.aio.HealthServicer()
        await self._health_service.set("", "NOT_SERVING")  # The default is SERVING.
        self._server = grpc.aio.server(options=SERVER_OPTIONS)
        health_pb2_grpc.add_HealthServicer_to_server(self._health_service, self._server)
        bind_server(self._server, self._listen_address, "--health-listen")
        await self._server.start()

    def write_status(self, status: str) -> None:
        """Write `status` to the status file. The probe prints it, so it appears in `kubectl describe pod`."""
        if self.directory:
            self.directory.write({self._file_name: escape_control_characters(status).encode() + b"\n"})

    async def open(self) -> None:
        """Make the startup probe succeed."""
        if self._health_service:
            await self._health_service.set("", "SERVING")
        self.write_status(READY)
