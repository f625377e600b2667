"""Deletes a pod that cannot get a slot, so that its controller creates one that is placed elsewhere or is capped."""

import asyncio
import time

from capacity_agent.core.errors import CapacityError
from capacity_agent.core.messages.log_record import build_identity_fields
from capacity_agent.core.model.identity import Identity
from capacity_agent.core.model.pods import Pod, Workload
from capacity_agent.kube.client.api_client import KubeClient
from capacity_agent.kube.client.errors import ApiError, DeniedError
from capacity_agent.registry.controllers.denials import is_transient_denial
from capacity_agent.registry.controllers.event_recorder import Event, EventRecorder
from capacity_agent.registry.controllers.work_queue import WorkQueue
from capacity_agent.registry.metrics import Metrics
from capacity_agent.registry.state.cluster_cache import ClusterCache
from capacity_agent.registry.state.slots.replacement_planner import ReplacementPlanner
from capacity_agent.runtime.task_group import open_task_group
from capacity_agent.telemetry import tracing
from capacity_agent.telemetry.log import Log

DELETIONS_PER_SECOND = 20
_POLL_INTERVAL_SECONDS = 0.5
_PERMISSION_RETRY_SECONDS = 60


class PodReplacementController:
    """Replaces pods one at a time. The queue's keys are workloads, so a retry selects the pods again."""

    def __init__(
        self, *, api: KubeClient, cluster_cache: ClusterCache, events: EventRecorder, log: Log, metrics: Metrics
    ) -> None:
        self._api = api
        self._cluster_cache = cluster_cache
        self._events = events
        self._log = log
        self._metrics = metrics
        self._planner = ReplacementPlanner(cluster_cache, time.monotonic)
        self._disabled_until = 0.0
        self._queue: WorkQueue[Workload] = WorkQueue(
            name="the pod replacer", reconcile=self._reconcile_workload, worker_count=1, log=log
        )

    async def run(self) -> None:
        """Queue each workload that has a stuck pod, every _POLL_INTERVAL_SECONDS, until cancelled."""
        slots = self._cluster_cache.slots
        async with open_task_group() as tasks:
            tasks.create_task(self._queue.run())
            while True:
                slots.can_replace = time.monotonic() >= self._disabled_until
                await asyncio.sleep(_POLL_INTERVAL_SECONDS)
                if slots.can_replace:
                    for workload in self._planner.refresh_workloads():
                        self._queue.add(workload)

    async def _reconcile_workload(self, workload: Workload) -> None:
        """Replace the selected pods of `workload`. One pod's failure is raised after the others have been tried."""
        failure = None
        for replacement in self._planner.select_pods(workload):
            if not self._planner.is_still_stuck(replacement):
                continue
            pod = self._cluster_cache.pods[replacement.pod.uid]
            identity = Identity(node=pod.node, name=pod.name, namespace=pod.namespace, uid=pod.uid)
            try:
                await self._replace_pod(pod, identity, replacement.cause)
            except CapacityError as error:
                if isinstance(error, DeniedError) and not is_transient_denial(error):
                    self._disable_replacement(error)
                    return
                if self._log.should_log("registry.replaced", 60):
                    message = f"not replaced: {error}"
                    self._log.write_event("WARNING", "registry.replaced", message, **self._build_log_fields(identity))
                if isinstance(error, ApiError) and error.retry_after:
                    raise
                failure = error
            await asyncio.sleep(1 / DELETIONS_PER_SECOND)
        if failure:
            raise failure

    def _build_log_fields(self, identity: Identity) -> dict[str, object]:
        """Return the fields that identify the pod, and the trace of its start if its sidecar has registered."""
        registration = self._cluster_cache.registrations.get(identity.key)
        trace_ids = tracing.parse_trace_ids(registration.traceparent) if registration else {}
        return build_identity_fields(identity) | trace_ids

    def _disable_replacement(self, error: DeniedError) -> None:
        if self._log.should_log("delete pods", 300):
            message = f"without `delete` on pods, a pod that gets no slot waits until someone deletes it: {error}"
            self._log.write_event("WARNING", "registry.permission", message)
        self._disabled_until = time.monotonic() + _PERMISSION_RETRY_SECONDS
        self._cluster_cache.slots.can_replace = False

    async def _replace_pod(self, pod: Pod, identity: Identity, cause: str) -> None:
        """Delete `pod`, unless it has changed or is already deleted."""
        # The precondition fails if the worker has started since, and the cache keeps it from starting now.
        body = {"preconditions": {"uid": pod.uid, "resourceVersion": pod.resource_version}}
        path = f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}"
        log_fields = self._build_log_fields(identity)
        self._cluster_cache.begin_pod_replacement(pod.uid)
        try:
            await self._api.send("DELETE", path, body, max_retries=0)
        except BaseException as error:
            self._cluster_cache.cancel_pod_replacement(pod.uid)
            if isinstance(error, ApiError) and error.status in (404, 409):
                return
            raise
        message = f"deleted before its worker started, because {cause}"
        self._log.write_event("INFO", "registry.replaced", message, **log_fields)
        self._events.enqueue(Event(pod=identity, kind="Normal", reason="CapacityReplaced", message=message))
        self._metrics.replacements.add(1)
