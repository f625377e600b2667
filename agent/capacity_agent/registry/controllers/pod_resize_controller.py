"""--set-limits: writes a worker's fixed share into its container's limits, once, before it starts."""

from collections.abc import Awaitable, Callable

from msgspec import Struct
from opentelemetry.trace import Span, Tracer

from capacity_agent.core.allocation.set_limits import get_limits_to_write
from capacity_agent.core.errors import CapacityError
from capacity_agent.core.messages.log_record import LogRecord, build_identity_fields
from capacity_agent.core.model.identity import Identity
from capacity_agent.core.model.pod_resources import Container
from capacity_agent.core.model.pods import Pod, infer_worker_container
from capacity_agent.core.resources.amounts import (
    CPU,
    NO_RESOURCES,
    RESOURCE_LABELS,
    RESOURCE_NAMES,
    RESOURCES,
    Resource,
    format_quantity,
)
from capacity_agent.kube.client.api_client import STRATEGIC_MERGE, KubeClient
from capacity_agent.kube.client.errors import ApiError
from capacity_agent.kube.objects.managed_fields import FIELD_MANAGER
from capacity_agent.registry.controllers.denials import is_node_denial, is_transient_denial
from capacity_agent.registry.controllers.event_recorder import Event, EventRecorder
from capacity_agent.registry.controllers.work_queue import WorkQueue
from capacity_agent.registry.metrics import Metrics
from capacity_agent.registry.state.cluster_cache import ClusterCache
from capacity_agent.telemetry import span_attributes, tracing
from capacity_agent.telemetry.log import Log

MAX_CONCURRENT_RESIZES = 8
# The statuses that reject a resize permanently, each with the hint that follows the API server's message.
_REJECTION_HINTS = {
    400: "",
    403: "; check the namespace's LimitRange and ResourceQuota, and the cluster's admission policies",
    404: "; a pod can be resized from Kubernetes 1.33",
    405: "; a pod can be resized from Kubernetes 1.33",
    422: "",
}


class _Resize(Struct, frozen=True, kw_only=True):
    """The limits that a worker has been granted and that its container does not have yet."""

    pod: Pod
    container: Container
    limits: dict[Resource, int]
    identity: Identity
    instance_id: str
    traceparent: str  # the registration that granted the limits

    def format_limits(self) -> str:
        return " and ".join(
            f"{format_quantity(resource, amount)} {RESOURCE_LABELS[resource]}"
            for resource, amount in self.limits.items()
        )


class PodResizeController:
    """Resizes each pod once for each sidecar instance. The queue's keys are pod UIDs."""

    def __init__(
        self,
        *,
        api: KubeClient,
        cluster_cache: ClusterCache,
        flush: Callable[[], Awaitable[None]],
        events: EventRecorder,
        log: Log,
        metrics: Metrics,
        tracer: Tracer,
    ) -> None:
        self._api = api
        self._cluster_cache = cluster_cache
        self._flush = flush
        self._events = events
        self._log = log
        self._metrics = metrics
        self._tracer = tracer
        self._queue: WorkQueue[str] = WorkQueue(
            name="the pod resizer", reconcile=self._reconcile_pod, worker_count=MAX_CONCURRENT_RESIZES, log=log
        )
        # By node, the (pod UID, sidecar instance ID) of each resize that is queued, or has been accepted or rejected.
        self._requested_resizes: dict[str, set[tuple[str, str]]] = {}
        cluster_cache.subscribe(self._enqueue_pods)

    async def run(self) -> None:
        """Resize pods until cancelled."""
        await self._queue.run()

    def _enqueue_pods(self, node: str) -> None:
        previous_resizes = self._requested_resizes.pop(node, set())
        node_state = self._cluster_cache.nodes.get(node)
        if node_state is None:
            return
        for uid, registration in node_state.registrations.items():
            if registration.request.policy.set_limits == NO_RESOURCES:
                continue
            resize = self._plan_resize(uid)
            if resize is None:
                continue
            self._requested_resizes.setdefault(node, set()).add((uid, resize.instance_id))
            if (uid, resize.instance_id) not in previous_resizes:
                self._queue.add(uid)

    def _plan_resize(self, uid: str) -> _Resize | None:
        """Return the resize that pod `uid` needs now, or None."""
        pod = self._cluster_cache.pods.get(uid)
        registration = self._cluster_cache.registrations.get(uid)
        if pod is None or registration is None or pod.started or pod.terminating or registration.request.observing:
            return None
        request = registration.request
        container = infer_worker_container(pod, request.identity.container)
        if container is None:
            return None
        should_write = get_limits_to_write(request.policy, registration.decision)
        limits = {}
        for resource in RESOURCES:
            share = registration.fixed_share[resource]
            has_limit = container.spec_limit[resource] or container.resources[resource].limit
            if share and should_write[resource] and not has_limit:
                limits[resource] = share
        if not limits:
            return None
        return _Resize(
            pod=pod,
            container=container,
            limits=limits,
            identity=request.identity,
            instance_id=request.instance.id,
            traceparent=registration.traceparent,
        )

    async def _reconcile_pod(self, uid: str) -> None:
        resize = self._plan_resize(uid)
        if resize is None:
            return
        attributes = span_attributes.build_pod_attributes(resize.identity)
        attributes |= {f"capacity.{RESOURCE_NAMES[resource]}.limit": limit for resource, limit in resize.limits.items()}
        parent = tracing.parse_traceparent(resize.traceparent)
        span = self._tracer.start_span("capacity.resize", parent, attributes=attributes)
        try:
            await self._resize_pod(resize, span)
        finally:
            span.end()

    async def _resize_pod(self, resize: _Resize, span: Span) -> None:
        log_fields = build_identity_fields(resize.identity) | tracing.get_trace_ids(span)
        try:
            await self._flush()  # No limit may be written for a share that the database has not committed.
            await self._patch_pod(resize)
        except CapacityError as error:
            error_type = str(error.status) if isinstance(error, ApiError) else type(error).__name__
            tracing.set_error_status(span, str(error), error_type=error_type)
            if isinstance(error, ApiError) and error.status in _REJECTION_HINTS and not is_transient_denial(error):
                self._report_rejection(resize, error, log_fields)
                return
            if self._log.should_log("registry.limits_set", 60):
                message = f"workers wait for their limits: {error}"
                self._log.write_event("WARNING", "registry.limits_set", message, **log_fields)
            raise
        message = f"set limits of {resize.format_limits()} on container {resize.container.name}"
        self._log.write_event("INFO", "registry.limits_set", message, **log_fields)
        self._events.enqueue(Event(pod=resize.identity, kind="Normal", reason="CapacityLimitsSet", message=message))
        self._metrics.resizes.add(1, {"result": "done"})

    async def _patch_pod(self, resize: _Resize) -> None:
        limits = {}
        requests = {}
        for resource, amount in resize.limits.items():
            limits[RESOURCE_NAMES[resource]] = f"{amount}m" if resource is CPU else str(amount)
            # A missing request would default to the limit, and the scheduler would then count the whole share.
            if not resize.container.has_request[resource]:
                requests[RESOURCE_NAMES[resource]] = "0"
        pod = resize.pod
        container = {"name": resize.container.name, "resources": {"limits": limits, "requests": requests}}
        list_name = "initContainers" if resize.container.is_native_sidecar else "containers"
        body = {"metadata": {"uid": pod.uid}, "spec": {list_name: [container]}}
        path = f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}/resize?fieldManager={FIELD_MANAGER}"
        await self._api.send(method="PATCH", path=path, body=body, content_type=STRATEGIC_MERGE, max_retries=0)

    def _report_rejection(self, resize: _Resize, error: ApiError, log_fields: LogRecord) -> None:
        if error.status == 403 and "cannot patch resource" in error.message:
            cause = "the capacity registry lacks the permission to `patch` pods/resize"
            if self._log.should_log("patch pods/resize", 300):
                message = f"without `patch` on pods/resize, no worker with set-limits can start: {error}"
                self._log.write_event("WARNING", "registry.permission", message, **log_fields)
        elif is_node_denial(error):
            cause = str(error)
        else:
            cause = f"{error}{_REJECTION_HINTS[error.status]}"
        pod_exists = self._cluster_cache.record_resize_error(resize.pod.uid, resize.instance_id, cause)
        if not pod_exists:
            return
        message = f"the limits of {resize.format_limits()} cannot be set: {cause}"
        self._log.write_event("ERROR", "registry.limits_set", message, **log_fields)
        self._events.enqueue(Event(pod=resize.identity, kind="Warning", reason="CapacityRefused", message=message))
        self._metrics.resizes.add(1, {"result": "refused"})
