"""The in-process registry of `run --local`. The first sidecar that binds the address serves it."""

import asyncio
import socket
from contextlib import suppress

from opentelemetry.trace import Tracer

from capacity_agent.core.errors import UsageError
from capacity_agent.telemetry.log import SilentLog
from capacity_agent.wire.transport import DEFAULT_ADDRESS
lazy from capacity_agent.bookings.ledger import BookingRules
lazy from capacity_agent.bookings.service import create_bookings_plugin
lazy from capacity_agent.registry.server import Registry
lazy from capacity_agent.registry.settings import Settings
lazy from capacity_agent.registry.storage.store import Store
lazy from capacity_agent.telemetry.metric_registry import MetricRegistry


class LocalRegistry:
    """An in-memory registry at DEFAULT_ADDRESS."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    async def ensure_running(self) -> None:
        """Start a registry in this process, unless one is already listening."""
        host, _, port = DEFAULT_ADDRESS.partition(":")
        with suppress(OSError), socket.create_connection((host, int(port)), timeout=1):
            return

        # Each sidecar logs its own records, so the registry's copies would be duplicates.
        plugin = create_bookings_plugin(BookingRules(), MetricRegistry())
        registry = Registry(
            settings=Settings(DEFAULT_ADDRESS),
            store=Store(),
            log=SilentLog(),
            tracer=self._tracer,
            meters=MetricRegistry(),
            plugin=plugin,
        )

        async def serve_registry() -> None:
            with suppress(UsageError):  # Another sidecar bound the address first.
                await registry.serve()

        self._server_task = asyncio.create_task(serve_registry())
        self._server_task.add_done_callback(lambda _: registry.listening.set())
        await registry.listening.wait()
