"""Records one Event on each pod that the scheduler cannot place because no node has a free slot."""

import asyncio
import time

from capacity_agent.core.errors import CapacityError
from capacity_agent.core.messages.slot_messages import format_unschedulable
from capacity_agent.core.model.identity import Identity
from capacity_agent.core.model.pods import Pod
from capacity_agent.kube.client.errors import ApiError, DeniedError
from capacity_agent.registry.controllers.denials import is_transient_denial
from capacity_agent.registry.controllers.event_recorder import EVENTS_PER_SECOND, Event, EventRecorder
from capacity_agent.registry.controllers.work_queue import WorkQueue
from capacity_agent.registry.state.cluster_cache import ClusterCache
from capacity_agent.registry.state.slots.namespace_state import NamespaceState
from capacity_agent.telemetry.log import Log

# A roll-out's surge pods are usually placed within this time.
GRACE_SECONDS = 2.0


class UnschedulablePodController:
    """The queue's keys are pod UIDs. The Event's name contains the UID, so no later term can record a second one."""

    def __init__(self, cluster_cache: ClusterCache, events: EventRecorder, log: Log) -> None:
        self._pods = cluster_cache.pods
        self._events = events
        self._deadlines: dict[str, dict[str, float]] = {}  # The end of each pod's grace period, by namespace and UID.
        self._queue: WorkQueue[str] = WorkQueue(
            name="the unschedulable pod reporter", reconcile=self._reconcile_pod, worker_count=1, log=log
        )
        cluster_cache.slots.subscribe(self._handle_evaluation)

    async def run(self) -> None:
        """Record Events until cancelled."""
        await self._queue.run()

    def _handle_evaluation(self, state: NamespaceState) -> None:
        previous_deadlines = self._deadlines.pop(state.name, {})
        new_deadline = time.monotonic() + GRACE_SECONDS
        pods = filter(state.slots.lacks_slot, state.pods.values()) if state.slots else ()
        if deadlines := {pod.uid: previous_deadlines.get(pod.uid, new_deadline) for pod in pods}:
            self._deadlines[state.name] = deadlines
            for uid in deadlines.keys() - previous_deadlines.keys():
                self._queue.add(uid)

    async def _reconcile_pod(self, uid: str) -> float | None:
        pod = self._pods.get(uid)
        if pod is None or not pod.may_lack_slot:
            return None
        deadline = self._deadlines.get(pod.namespace, {}).get(uid)
        if deadline is None:
            return None
        remaining_seconds = deadline - time.monotonic()
        if remaining_seconds > 0:
            return remaining_seconds
        await self._record_event(pod)
        await asyncio.sleep(1 / EVENTS_PER_SECOND)
        return None

    async def _record_event(self, pod: Pod) -> None:
        """Create the pod's Event, unless it exists. Raise an error that a retry may resolve."""
        identity = Identity(node="", name=pod.name, namespace=pod.namespace, uid=pod.uid)
        message = format_unschedulable(pod.namespace, pod.workload, pod.slot_settings.cap)
        event = Event(pod=identity, kind="Warning", reason="CapacityUnschedulable", message=message)
        try:
            await self._events.create_event(event, name_suffix=f"unschedulable-{pod.uid}", max_retries=0)
        except CapacityError as error:
            if isinstance(error, ApiError) and error.status == 409:
                return
            self._events.log_failure(error)
            if not isinstance(error, DeniedError) or is_transient_denial(error):
                raise
