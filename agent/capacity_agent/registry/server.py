"""The registry's lifecycle: a standby until it acquires the database's lock, and active until it loses the lock."""

import asyncio
from contextlib import nullcontext

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from opentelemetry.trace import Tracer

from capacity_agent import __version__
from capacity_agent.core.errors import UnavailableError
from capacity_agent.registry.auth.authorizer import Authorizer, FileAuthorizer, LoopbackAuthorizer
from capacity_agent.registry.leader_term import LeaderTerm
from capacity_agent.registry.metrics import Metrics
from capacity_agent.registry.process_tuning import collect_on_heap_growth, collect_young_generations
from capacity_agent.registry.rpc import operator_service, worker_service
from capacity_agent.registry.rpc.plugin import StartPlugin
from capacity_agent.registry.settings import Settings
from capacity_agent.registry.storage.store import LeadershipLostError, ReadOnlyError, Store
from capacity_agent.registry.task_supervisor import BackgroundTask, supervise_tasks
from capacity_agent.runtime.task_group import open_task_group
from capacity_agent.telemetry.log import Log
from capacity_agent.telemetry.metric_registry import MetricRegistry
from capacity_agent.wire.transport import SERVER_OPTIONS, bind_server, is_loopback
lazy from capacity_agent.kube.client.api_client import KubeClient
lazy from capacity_agent.registry.auth.certificate_watcher import CertificateWatcher
lazy from capacity_agent.registry.auth.jwt_verifier import JwtVerifier
lazy from capacity_agent.registry.auth.token_reviews import ClusterAuthorizer
lazy from capacity_agent.registry.controllers.tls_secret import TlsSecret

_ACQUIRE_INTERVAL_SECONDS = 0.5
_HEALTH_INTERVAL_SECONDS = 0.1


class Registry:
    """The registry process: its authorizer, certificates and health service, and a sequence of leader terms."""

    def __init__(
        self, *, settings: Settings, store: Store, log: Log, tracer: Tracer, meters: MetricRegistry, plugin: StartPlugin
    ) -> None:
        self._settings = settings
        self._store = store
        self._log = log
        self._tracer = tracer
        self._metrics = Metrics(meters)
        self._start_plugin = plugin
        self._term: LeaderTerm | None = None
        self._standing_by = False
        self.listening = asyncio.Event()
        self._api = None
        self._background_tasks: list[BackgroundTask] = []
        self._certificates: CertificateWatcher | None = None
        self._authorizer = LoopbackAuthorizer() if is_loopback(settings.listen) else Authorizer()
        if settings.cluster:
            self._api = KubeClient(settings.cluster.kubeconfig, settings.cluster.context)
            if settings.tls_cert:
                jwt_verifier = JwtVerifier(
                    api=self._api, audience=settings.cluster.audience, may_exist=self._pod_may_exist, log=log
                )
                self._authorizer = ClusterAuthorizer(self._api, settings.cluster.audience, jwt_verifier)
                self._background_tasks.append(jwt_verifier.run)
        elif settings.has_file_credentials:
            self._authorizer = FileAuthorizer(
                settings.worker_token_file, settings.operator_token_file, settings.operator_names
            )

    async def serve(self) -> None:
        """Serve until cancelled or an error is raised. Acknowledged changes are durable, so no shutdown is needed."""
        health_servicer = health.aio.HealthServicer()
        await self._report_health(health_servicer)
        if self._settings.health_listen:
            probe_server = grpc.aio.server(options=SERVER_OPTIONS)
            health_pb2_grpc.add_HealthServicer_to_server(health_servicer, probe_server)
            bind_server(probe_server, self._settings.health_listen, "--health-listen")
            await probe_server.start()
        async with self._api or nullcontext():
            background_tasks = await self._load_certificates() if self._settings.tls_cert else []
            background_tasks += [
                *self._background_tasks,
                collect_young_generations,
                lambda: self._report_health_changes(health_servicer),
                lambda: collect_on_heap_growth(self._count_cached_objects),
            ]
            async with open_task_group() as tasks:
                tasks.create_task(self._serve_terms(health_servicer))
                tasks.create_task(supervise_tasks(self._log, *background_tasks))

    def _pod_may_exist(self, uid: str) -> bool:
        if self._term is None:
            return False
        cluster_cache = self._term.cluster_cache
        return uid in cluster_cache.pods or not cluster_cache.synced

    def _count_cached_objects(self) -> int:
        if self._term is None:
            return 0
        cluster_cache = self._term.cluster_cache
        return len(cluster_cache.pods) + len(cluster_cache.registrations)

    async def _load_certificates(self) -> list[BackgroundTask]:
        """Load the certificates, and return the tasks that renew them. A standby also runs these tasks."""
        settings = self._settings
        tasks: list[BackgroundTask] = []
        get_key = None
        if self._api and settings.cluster and settings.cluster.tls_secret:
            secret = TlsSecret(self._api, settings, self._log)
            await secret.obtain()
            tasks.append(secret.run)
            get_key = secret.get_server_key
        certificates = CertificateWatcher(
            cert=settings.tls_cert, key=settings.tls_key, client_ca=settings.client_ca, log=self._log, get_key=get_key
        )
        self._certificates = certificates
        self._metrics.get_certificate_expiry = lambda: certificates.expires_at
        return [*tasks, certificates.run]

    async def _serve_terms(self, health_servicer: health.aio.HealthServicer) -> None:
        database_reached = False
        while True:
            term = LeaderTerm(settings=self._settings, store=self._store, log=self._log, metrics=self._metrics)
            try:
                await self._wait_for_leadership(term, database_reached)
                database_reached = True
                credentials = self._certificates.build_credentials() if self._certificates else None
                address = await term.start(
                    authorizer=self._authorizer,
                    tracer=self._tracer,
                    health_servicer=health_servicer,
                    credentials=credentials,
                    api=self._api,
                    start_plugin=self._start_plugin,
                )
                self._term = term
                await self._report_health(health_servicer)
                self.listening.set()
                scope = f"the cluster at {self._api.host}" if self._api else "no cluster"
                message = f"{__version__} serves {address}, with {scope}, stored in {self._store.description}"
                self._log.write_event("INFO", "registry.active", message, address=address)
                await term.run()
            except LeadershipLostError as error:
                self._log.write_event("ERROR", "registry.deposed", f"no longer active: {error}")
            finally:
                self._term = None
                await term.stop()

    async def _wait_for_leadership(self, term: LeaderTerm, database_reached: bool) -> None:
        """Acquire the database's lock. An unavailable database is an error only until it has been reached once."""
        logged_standing_by = None
        while True:
            try:
                if await term.committer.call(self._store.acquire):
                    self._standing_by = False
                    return
                self._standing_by = True
                database_reached = True
                reason = f"another registry is active on {self._store.description}"
            except UnavailableError as error:
                database_reached = database_reached or isinstance(error, ReadOnlyError)
                if not database_reached:
                    raise
                self._standing_by = False
                reason = str(error)
            if logged_standing_by != self._standing_by:
                logged_standing_by = self._standing_by
                severity = "INFO" if self._standing_by else "ERROR"
                self._log.write_event(severity, "registry.standby", f"standing by: {reason}")
            await asyncio.sleep(_ACQUIRE_INTERVAL_SECONDS)

    def _is_serving(self) -> bool:
        if self._term is None:
            return False
        cluster_cache = self._term.cluster_cache
        return cluster_cache.synced and not cluster_cache.has_outage

    async def _report_health(self, health_servicer: health.aio.HealthServicer) -> None:
        is_serving = self._is_serving()
        health_by_service = {
            "": is_serving,
            worker_service.NAME: is_serving,
            operator_service.NAME: is_serving,
            "readiness": is_serving or self._standing_by,
            "liveness": True,
        }
        response = health_pb2.HealthCheckResponse
        for service, is_healthy in health_by_service.items():
            await health_servicer.set(service, response.SERVING if is_healthy else response.NOT_SERVING)

    async def _report_health_changes(self, health_servicer: health.aio.HealthServicer) -> None:
        reported_state = None
        while True:
            state = (self._standing_by, self._term is None, self._is_serving())
            if state != reported_state:
                reported_state = state
                await self._report_health(health_servicer)
            await asyncio.sleep(_HEALTH_INTERVAL_SECONDS)
