"""The gRPC service that sidecars call."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import closing
from typing import Any

from opentelemetry.trace import Span

from capacity_agent.core.errors import LimitError
from capacity_agent.core.messages.log_record import build_deregistration_record
from capacity_agent.core.model.identity import Identity
from capacity_agent.core.resources.amounts import ZERO
from capacity_agent.registry.auth.authorizer import Call
from capacity_agent.registry.rate_limit import KeyedSemaphore, RateLimiter
from capacity_agent.registry.rpc.decision_reporter import DecisionReporter, RecordDecision
from capacity_agent.registry.rpc.interceptors import Services
from capacity_agent.registry.rpc.node_view_stream import NodeViewStream
from capacity_agent.registry.state import registration_operations
from capacity_agent.registry.state.cluster_cache import ClusterCache
from capacity_agent.registry.state.registration import Stream
from capacity_agent.telemetry import span_attributes, tracing
from capacity_agent.wire import registration_requests
from capacity_agent.wire.decisions import encode_amounts
from capacity_agent.wire.v1 import registry_pb2 as pb

NAME = "capacity.v1.RegistryService"
CALLS_PER_SECOND = 20
CALL_BURST = 200
MAX_CONCURRENT_NEW_WORKERS = 2048
# Far longer than a call's deadline. Otherwise a registry that falls behind would admit even more new workers.
_PERMIT_TIMEOUT_SECONDS = 60
_QUEUED_NOTICE_DELAY_SECONDS = 2.0  # A sidecar is not notified of a shorter wait in the queue.
_QUEUED_RESPONSE = pb.WatchNodeResponse(
    pending="many workers are starting at once, and this one is in the queue", queued=True
).SerializeToString()
# While at least this many new workers hold a permit, a commit lingers to include several of their registrations.
_LINGER_MIN_WORKER_COUNT = 32
_LINGER_SECONDS = 0.02
_RECONNECT_WINDOW_SECONDS = 2.0


class _StartupPermit:
    """One stream's position in the queue of new workers. A worker that is not new never waits."""

    __slots__ = ("_acquired", "_is_required", "_key", "_semaphore")

    def __init__(self, semaphore: KeyedSemaphore, key: str, *, is_required: bool) -> None:
        self._is_required = is_required
        self._semaphore = semaphore
        self._key = key
        self._acquired: asyncio.Future[None] | None = None

    async def try_acquire(self) -> bool:
        """Join the queue. Return False if the wait exceeds _QUEUED_NOTICE_DELAY_SECONDS."""
        if not self._is_required:
            return True
        self._acquired = self._semaphore.acquire(self._key)
        if not self._acquired.done():
            await asyncio.wait([self._acquired], timeout=_QUEUED_NOTICE_DELAY_SECONDS)
        return self._acquired.done()

    async def wait_until_acquired(self) -> None:
        if self._acquired:
            await self._acquired

    def close(self) -> None:
        if self._acquired:
            self._acquired.cancel()
        self._semaphore.release(self._key)


class WorkerService:
    """Implements RegistryService: WatchNode, Register and Deregister."""

    def __init__(self, services: Services, cluster_cache: ClusterCache, record_decision: RecordDecision) -> None:
        self._services = services
        self._cluster_cache = cluster_cache
        self._decision_reporter = DecisionReporter(
            cluster_cache=cluster_cache, log=services.log, metrics=services.metrics, record_decision=record_decision
        )
        self._rate_limiter = RateLimiter(CALLS_PER_SECOND, CALL_BURST)
        # Workers that start together wait on their streams, which have no deadline, instead of in Register calls.
        self._startup_semaphore = KeyedSemaphore(MAX_CONCURRENT_NEW_WORKERS, _PERMIT_TIMEOUT_SECONDS)
        self._reconnect_deadline = time.monotonic() + _RECONNECT_WINDOW_SECONDS
        self.handlers: dict[str, Any] = {
            "WatchNode": services.build_stream_handler(pb.WatchNodeRequest, self._watch_node),
            "Register": services.build_unary_handler(f"{NAME}/Register", pb.RegisterRequest, self._register),
            "Deregister": services.build_unary_handler(f"{NAME}/Deregister", pb.DeregisterRequest, self._deregister),
        }

    async def _authorize(self, call: Call, identity: Identity) -> str:
        owner = await self._services.authorizer.authorize_worker(call, identity)
        if not self._rate_limiter.try_acquire(identity.key):
            raise LimitError(f"{identity.namespaced_name} exceeded its limit of {CALLS_PER_SECOND} calls a second")
        return owner

    async def _watch_node(self, request: pb.WatchNodeRequest, call: Call) -> AsyncIterator[bytes]:
        identity = registration_requests.decode_identity(request.identity)
        instance = registration_requests.decode_instance(request.run)
        policy = registration_requests.decode_policy(request.policy)
        cluster_cache = self._cluster_cache
        changed = asyncio.Event()
        # A running worker skips the queue: it may hold a share that must be recorded before new workers get theirs.
        is_new_worker = not request.running and instance.epoch is None
        with closing(_StartupPermit(self._startup_semaphore, identity.key, is_required=is_new_worker)) as permit:
            if not await permit.try_acquire():
                yield _QUEUED_RESPONSE
                await permit.wait_until_acquired()
            stream = Stream(
                identity=identity,
                instance=instance,
                owner=await self._authorize(call, identity),
                notify=changed.set,
                policy=policy,
                running=request.running,
                holds_fixed_share=request.holding,
            )
            del call  # `call` holds the token, and this frame lives as long as the worker.
            registration_operations.open_stream(cluster_cache, stream)
            try:
                view_stream = NodeViewStream(cluster_cache, stream)
                if identity.host and instance.epoch and identity.key not in cluster_cache.registrations:
                    # An in-memory registry lost this registration. Let the worker's neighbors reconnect first.
                    await asyncio.sleep(self._reconnect_deadline - time.monotonic())
                awaits_sync = not cluster_cache.synced
                while True:
                    if awaits_sync and cluster_cache.synced:
                        # The initial list ends for all waiting workers at once, so each needs a new permit.
                        awaits_sync = False
                        view_stream = NodeViewStream(cluster_cache, stream)
                        if not await permit.try_acquire():
                            yield _QUEUED_RESPONSE
                            await permit.wait_until_acquired()
                    changed.clear()
                    response = view_stream.get_next_response()
                    if response is not None:
                        if response.message.pending:
                            self._startup_semaphore.release(identity.key)
                            response.message.queued = awaits_sync and is_new_worker and not cluster_cache.has_outage
                        yield response.serialize()
                        del response
                    await changed.wait()
            finally:
                cluster_cache.remove_stream(stream)

    async def _register(self, message: pb.RegisterRequest, call: Call, span: Span) -> pb.RegisterResponse:
        request = registration_requests.decode_registration_request(message)
        owner = await self._authorize(call, request.identity)
        self._startup_semaphore.release(request.identity.key)
        span.set_attributes(span_attributes.build_pod_attributes(request.identity))
        old, new = registration_operations.register_worker(
            self._cluster_cache, request, owner, traceparent=tracing.format_traceparent(span)
        )
        status = self._cluster_cache.get_status(request.identity.key)
        should_linger = self._startup_semaphore.acquired_count >= _LINGER_MIN_WORKER_COUNT
        await self._services.commit(span, _LINGER_SECONDS if should_linger else 0)
        if span.is_recording():
            span.set_attributes(span_attributes.build_decision_attributes(new.decision, request.identity.node))
        if new is not old:
            self._decision_reporter.report(old, new)
        return pb.RegisterResponse(epoch=new.epoch, granted=encode_amounts(status.capacity if status else ZERO))

    async def _deregister(self, request: pb.DeregisterRequest, call: Call, span: Span) -> pb.DeregisterResponse:
        identity = registration_requests.decode_identity(request.identity)
        ended = registration_operations.deregister_worker(
            cluster_cache=self._cluster_cache,
            identity=identity,
            instance=registration_requests.decode_instance(request.run),
            owner=await self._authorize(call, identity),
        )
        span.set_attributes(span_attributes.build_pod_attributes(identity))
        await self._services.commit(span)
        if ended:
            self._services.log.write(
                build_deregistration_record(identity, "its sidecar stopped") | tracing.get_trace_ids(span)
            )
        return pb.DeregisterResponse()
