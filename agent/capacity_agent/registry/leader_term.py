"""One term as the active registry: from acquiring the database's lock until losing it."""

import asyncio
import time
from contextlib import suppress
from typing import Any

import grpc
import msgspec
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from opentelemetry.trace import Tracer

from capacity_agent.core.errors import InputError, UnavailableError
from capacity_agent.core.messages.log_record import build_deregistration_record
from capacity_agent.registry.auth.authorizer import Authorizer
from capacity_agent.registry.metrics import Metrics
from capacity_agent.registry.overcommit_logger import OvercommitLogger
from capacity_agent.registry.rpc import operator_service, worker_service
from capacity_agent.registry.rpc.decision_reporter import RecordDecision
from capacity_agent.registry.rpc.interceptors import Services
from capacity_agent.registry.rpc.plugin import Plugin, StartPlugin
from capacity_agent.registry.settings import Settings
from capacity_agent.registry.state.cluster_cache import REGISTRATIONS_TABLE, ClusterCache
from capacity_agent.registry.state.registration import Registration
from capacity_agent.registry.storage.journal import Journal
from capacity_agent.registry.storage.store import Committer, LeadershipLostError, Store
from capacity_agent.registry.task_supervisor import BackgroundTask, log_unhandled_exception, supervise_tasks
from capacity_agent.runtime.async_utils import iterate_cooperatively
from capacity_agent.telemetry.log import Log
from capacity_agent.telemetry.tracing import parse_trace_ids
from capacity_agent.wire.transport import SERVER_OPTIONS, bind_server
lazy from capacity_agent.kube.client.api_client import KubeClient
lazy from capacity_agent.registry.controllers.ca_publisher import CaPublisher
lazy from capacity_agent.registry.controllers.event_recorder import EventRecorder
lazy from capacity_agent.registry.controllers.informers import Informers
lazy from capacity_agent.registry.controllers.pod_replacement_controller import PodReplacementController
lazy from capacity_agent.registry.controllers.pod_resize_controller import PodResizeController
lazy from capacity_agent.registry.controllers.slot_count_controller import SlotCountController
lazy from capacity_agent.registry.controllers.slot_record_controller import SlotRecordController
lazy from capacity_agent.registry.controllers.unschedulable_pod_controller import UnschedulablePodController

_TICK_SECONDS = 0.5


class LeaderTerm:
    """Owns the cache, the gRPC server and the controllers for one term."""

    def __init__(self, *, settings: Settings, store: Store, log: Log, metrics: Metrics) -> None:
        self._settings = settings
        self._store = store
        self._log = log
        self._metrics = metrics
        self._journal = Journal()
        self.committer = Committer(store, self._journal, self._handle_storage_failure)
        self.cluster_cache = ClusterCache(
            journal=self._journal,
            in_cluster=settings.cluster is not None,
            grace_seconds=settings.grace_seconds,
            clock=time.monotonic,
        )
        self._server = grpc.aio.server(options=SERVER_OPTIONS)
        self._tasks: list[BackgroundTask] = []
        self._plugin: Plugin | None = None

    async def start(
        self,
        *,
        authorizer: Authorizer,
        tracer: Tracer,
        health_servicer: health.aio.HealthServicer,
        credentials: grpc.ServerCredentials | None,
        api: KubeClient | None,
        start_plugin: StartPlugin,
    ) -> str:
        """Load the stored state and start the gRPC server. Return the address that it listens on."""
        registrations = await self._read_table(REGISTRATIONS_TABLE, Registration)
        async for registration in iterate_cooperatively(registrations.values()):
            self.cluster_cache.load_registrations([registration])
        plugin = await start_plugin(self.cluster_cache, self._journal, self._read_table)
        self._plugin = plugin
        self._tasks.append(lambda: self._collect_expired(plugin))
        record_decision = self._create_controllers(api, tracer) if api else lambda *args, **kwargs: None
        services = Services(
            authorizer=authorizer, committer=self.committer, log=self._log, tracer=tracer, metrics=self._metrics
        )
        handlers: dict[str, dict[str, Any]] = {
            worker_service.NAME: worker_service.WorkerService(services, self.cluster_cache, record_decision).handlers,
            operator_service.NAME: operator_service.AdmissionService(services, self.cluster_cache, plugin).handlers,
        }
        for name, methods in handlers.items():
            self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, methods)])
        health_pb2_grpc.add_HealthServicer_to_server(health_servicer, self._server)
        reflection.enable_server_reflection([*handlers, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)
        address = bind_server(
            server=self._server, address=self._settings.listen, flag="--listen", credentials=credentials
        )
        await self._server.start()
        self._metrics.active_cache = self.cluster_cache
        if self._store.lease:
            self._tasks.append(self._renew_lease)
        return address

    async def run(self) -> None:
        """Run the background tasks until one raises LeadershipLostError."""
        await supervise_tasks(self._log, *self._tasks)

    async def stop(self) -> None:
        """Stop the plugin and the gRPC server, and release the database's lock."""
        self._metrics.active_cache = None
        if self._plugin:
            self._plugin.stop()
        await self._server.stop(None)
        self.committer.close()

    async def _read_table(self, table: str, row_type: type[Any]) -> dict[str, Any]:
        rows = await self.committer.call(lambda: self._store.load(table))
        decode = msgspec.json.Decoder(row_type).decode
        try:
            return {key: decode(data) async for key, data in iterate_cooperatively(rows.items())}
        except msgspec.DecodeError as error:
            location = f"{table} in {self._store.description}"
            raise InputError(f"a row of {location} is damaged ({error}); restore a backup") from None

    def _create_controllers(self, api: KubeClient, tracer: Tracer) -> RecordDecision:
        """Add the informers' and controllers' tasks. Return the callback that records a decision as an Event."""
        cluster = self._settings.cluster
        assert cluster is not None
        events = EventRecorder(api, self._log)
        resizer = PodResizeController(
            api=api,
            cluster_cache=self.cluster_cache,
            flush=self.committer.flush,
            events=events,
            log=self._log,
            metrics=self._metrics,
            tracer=tracer,
        )
        slot_counter = SlotCountController(api, self.cluster_cache, self._log)
        slot_recorder = SlotRecordController(api, self.cluster_cache, self._log)
        unschedulable_reporter = UnschedulablePodController(self.cluster_cache, events, self._log)
        self._tasks += [events.run, slot_counter.run, slot_recorder.run, unschedulable_reporter.run, resizer.run]
        self.cluster_cache.subscribe(OvercommitLogger(self.cluster_cache, self._log).handle_node_change)
        if cluster.replace:
            self._tasks.append(
                PodReplacementController(
                    api=api, cluster_cache=self.cluster_cache, events=events, log=self._log, metrics=self._metrics
                ).run
            )
        publisher = None
        if cluster.publish_ca:
            publisher = CaPublisher(api=api, path=cluster.publish_ca, pods=self.cluster_cache.pods, log=self._log)
            self._tasks.append(publisher.run)
        informers = Informers(
            cluster_cache=self.cluster_cache,
            selectors=cluster.selectors,
            log=self._log,
            on_pod=publisher.handle_pod if publisher else lambda pod: None,
        )
        self._tasks += informers.build_tasks(api, cluster.watch_seconds)
        self._metrics.get_watch_ages = informers.get_watch_ages
        return events.record_decision

    async def _collect_expired(self, plugin: Plugin) -> None:
        reason = "its pod was deleted" if self.cluster_cache.in_cluster else "its grace period expired"
        has_backlog = False
        while True:
            await asyncio.sleep(0 if has_backlog else _TICK_SECONDS)
            self.committer.check_lease()
            removed = self.cluster_cache.remove_departed_workers()
            has_backlog = False
            plugin.collect_expired()
            with suppress(UnavailableError):  # The changes were rolled back, and the next tick repeats them.
                await self.committer.flush()
                has_backlog = bool(removed)  # Each call removes only one batch.
                for registration in removed:
                    if not registration.ended:
                        record = build_deregistration_record(registration.request.identity, reason)
                        self._log.write(record | parse_trace_ids(registration.traceparent))

    async def _renew_lease(self) -> None:
        lease = self._store.lease or 0
        while True:
            try:
                await asyncio.wait_for(self.committer.call(self._store.renew), lease)
            except (TimeoutError, UnavailableError) as error:
                raise LeadershipLostError(str(error) or "the database does not respond") from None
            await asyncio.sleep(lease / 5)

    def _handle_storage_failure(self, error: Exception) -> None:
        self._metrics.storage_failures.add(1)
        if not isinstance(error, UnavailableError):
            log_unhandled_exception(self._log, "a write to the database", error)
        elif self._log.should_log("registry.storage", 30):
            self._log.write_event("ERROR", "registry.storage", f"new workers and bookings wait: {error}")
