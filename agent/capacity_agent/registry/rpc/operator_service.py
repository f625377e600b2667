"""The gRPC service that schedulers and operators call."""

from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

from opentelemetry.trace import Span

from capacity_agent.core.errors import LimitError
from capacity_agent.registry.auth.authorizer import Call
from capacity_agent.registry.rate_limit import RateLimiter
from capacity_agent.registry.rpc.interceptors import Services
from capacity_agent.registry.rpc.plugin import Plugin
from capacity_agent.registry.rpc.worker_list import Subscription, list_workers
from capacity_agent.registry.state.cluster_cache import ClusterCache
from capacity_agent.wire.v1 import admission_pb2 as pb

NAME = "capacity.v1.AdmissionService"
CALLS_PER_SECOND = 5000
CALL_BURST = 20_000
MAX_WATCHES = 16


class AdmissionService:
    """Implements ListWorkers and WatchWorkers. The plugin adds the remaining methods."""

    def __init__(self, services: Services, cluster_cache: ClusterCache, plugin: Plugin) -> None:
        self._services = services
        self._cluster_cache = cluster_cache
        self._plugin = plugin
        self._rate_limiter = RateLimiter(CALLS_PER_SECOND, CALL_BURST)
        self._watch_counts: Counter[str] = Counter()
        self.handlers: dict[str, Any] = {
            "ListWorkers": services.build_unary_handler(
                f"{NAME}/ListWorkers", pb.ListWorkersRequest, self._list_workers
            ),
            "WatchWorkers": services.build_stream_handler(pb.WatchWorkersRequest, self._watch_workers),
            **plugin.build_handlers(services, self._authorize),
        }

    async def _authorize(self, call: Call, verb: str, resource: str) -> str:
        """Check the caller's permission and rate limit, and return the caller's name."""
        caller = await self._services.authorizer.authorize_operator(call, verb, resource)
        if not self._rate_limiter.try_acquire(caller):
            raise LimitError(f"{caller} exceeded its limit of {CALLS_PER_SECOND} calls a second")
        self._services.committer.check_lease()
        self._cluster_cache.require_synced()
        return caller

    async def _list_workers(self, request: pb.ListWorkersRequest, call: Call, span: Span) -> pb.ListWorkersResponse:
        await self._authorize(call, "list", "workers")
        return await list_workers(self._cluster_cache, self._plugin, request)

    async def _watch_workers(self, request: pb.WatchWorkersRequest, call: Call) -> AsyncIterator[bytes]:
        caller = await self._authorize(call, "watch", "workers")
        if self._watch_counts[caller] >= MAX_WATCHES:
            raise LimitError(f"{caller} has {MAX_WATCHES} watches open, which is the limit")
        subscription = Subscription(self._cluster_cache, self._plugin, request.node)
        self._watch_counts[caller] += 1
        workloads = self._cluster_cache.slots.workloads
        self._cluster_cache.subscribe(subscription.on_node_changed)
        workloads.subscribe_to_unschedulable(subscription.on_unschedulable_changed)
        try:
            while True:
                response = await subscription.get_next_response()
                yield response.SerializeToString()
        finally:
            self._cluster_cache.unsubscribe(subscription.on_node_changed)
            workloads.unsubscribe(subscription.on_unschedulable_changed)
            self._watch_counts -= Counter([caller])
