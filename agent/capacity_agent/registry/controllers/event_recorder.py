"""Records Kubernetes Events on workers' pods, so that `kubectl describe` shows a share, a change or a refusal."""

import asyncio
import time
from collections import OrderedDict

from msgspec import Struct

from capacity_agent.core.errors import CapacityError
from capacity_agent.core.messages.decision_messages import format_decision
from capacity_agent.core.messages.log_record import omit_remedy
from capacity_agent.core.model.decision import Decision, Outcome
from capacity_agent.core.model.identity import Identity
from capacity_agent.core.model.node_view import Source
from capacity_agent.core.resources.amounts import format_resources
from capacity_agent.kube.client.api_client import DEFAULT_MAX_RETRIES, KubeClient
from capacity_agent.registry.rate_limit import RateLimiter
from capacity_agent.runtime.task_group import open_task_group
from capacity_agent.telemetry.log import Log
from capacity_agent.telemetry.text import escape_control_characters

EVENTS_PER_SECOND = 20
_MAX_CONCURRENT_WRITES = 4
POD_BURST = 10
POD_INTERVAL_SECONDS = 60.0
_MAX_MESSAGE_LENGTH = 1024


class Event(Struct, frozen=True):
    """An Event to record on `pod`. `kind` is its type: "Normal" or "Warning"."""

    pod: Identity
    kind: str
    reason: str
    message: str


class EventRecorder:
    """Queues only the newest Event of each pod. Warnings are sent first, and have their own rate limit."""

    def __init__(self, api: KubeClient, log: Log) -> None:
        self._api = api
        self._log = log
        self._queues: dict[str, OrderedDict[str, Event]] = {"Warning": OrderedDict(), "Normal": OrderedDict()}
        # An Event over its pod's rate limit is deferred. Dropping it would leave an old capacity displayed.
        self._deferred: dict[str, Event] = {}
        self._queued = asyncio.Event()
        self._pod_rate_limiter = RateLimiter(1 / POD_INTERVAL_SECONDS, POD_BURST)

    def record_decision(
        self,
        identity: Identity,
        previous: Decision | None,
        decision: Decision,
        *,
        observing: bool = False,
        is_expected: bool = False,
    ) -> None:
        """Queue the Event for the change from `previous` to `decision`, if that change has one.

        With `is_expected`, a wait is a Normal Event without a remedy.
        """
        message = format_decision(omit_remedy(decision) if is_expected else decision, identity.node)
        if observing:  # The worker runs whatever is decided, so only a refusal is worth an Event.
            if decision.outcome is Outcome.REFUSE:
                self.enqueue(
                    Event(
                        pod=identity,
                        kind="Warning",
                        reason="CapacityWouldRefuse",
                        message=f"if this were enforced: {message}",
                    )
                )
        elif decision.outcome is not Outcome.REGISTER:
            reason = "CapacityRefused" if decision.outcome is Outcome.REFUSE else "CapacityWaiting"
            self.enqueue(
                Event(pod=identity, kind="Normal" if is_expected else "Warning", reason=reason, message=message)
            )
        elif previous and previous.outcome is Outcome.REGISTER:
            if previous.capacity != decision.capacity:
                message += f" (was {format_resources(previous.capacity)})"
                self.enqueue(Event(pod=identity, kind="Normal", reason="CapacityChanged", message=message))
        elif any(resource_decision.source is Source.NODE_SHARE for resource_decision in decision.resources or ()):
            self.enqueue(Event(pod=identity, kind="Normal", reason="CapacityDivided", message=message))

    async def run(self) -> None:
        """Send queued Events until cancelled."""
        async with open_task_group() as tasks:
            tasks.create_task(self._send_queued())
            tasks.create_task(self._retry_deferred())

    def enqueue(self, event: Event) -> None:
        """Queue `event`, replacing any unsent Event of the same pod."""
        for queue in (*self._queues.values(), self._deferred):
            queue.pop(event.pod.key, None)
        self._queues[event.kind][event.pod.key] = event
        self._queued.set()

    async def _retry_deferred(self) -> None:
        while True:
            await asyncio.sleep(POD_INTERVAL_SECONDS / 4)
            for event in list(self._deferred.values()):
                self.enqueue(event)

    async def _send_queued(self) -> None:
        """Send one batch per second, since waking for each Event costs more than sending it."""
        while await self._queued.wait():
            batch = self._take_batch()
            if not batch:
                self._queued.clear()
            async with open_task_group() as tasks:
                for offset in range(_MAX_CONCURRENT_WRITES):
                    tasks.create_task(self._send_events(batch[offset::_MAX_CONCURRENT_WRITES]))
            await asyncio.sleep(len(batch) / EVENTS_PER_SECOND)

    def _take_batch(self) -> list[Event]:
        batch: list[Event] = []
        for queue in self._queues.values():
            while queue and len(batch) < EVENTS_PER_SECOND:
                _, event = queue.popitem(last=False)
                if self._pod_rate_limiter.try_acquire((event.pod.key, event.kind)):
                    batch.append(event)
                else:
                    self._deferred[event.pod.key] = event
        return batch

    async def _send_events(self, events: list[Event]) -> None:
        for event in events:
            try:
                await self.create_event(event, name_suffix=f"{time.time_ns():x}")
            except CapacityError as error:
                self.log_failure(error)

    async def create_event(self, event: Event, *, name_suffix: str, max_retries: int = DEFAULT_MAX_RETRIES) -> None:
        """Create `event` now, named POD.`name_suffix`. The API server answers 409 if that name exists."""
        pod = event.pod
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        involved_object = {
            "apiVersion": "v1",
            "kind": "Pod",
            "namespace": pod.namespace,
            "name": pod.name,
            "uid": pod.uid,
        }
        body = {
            "metadata": {"name": f"{pod.name[:200].rstrip('.-')}.{name_suffix}"},
            "involvedObject": involved_object,
            "type": event.kind,
            "reason": event.reason,
            "message": escape_control_characters(event.message)[:_MAX_MESSAGE_LENGTH],
            "source": {"component": "capacity-agent"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        await self._api.send("POST", f"/api/v1/namespaces/{pod.namespace}/events", body, max_retries=max_retries)

    def log_failure(self, error: CapacityError) -> None:
        """Log that an Event was not created, at most once in five minutes."""
        if self._log.should_log("registry.events", 300):
            self._log.write_event("WARNING", "registry.events", f"an Event was not recorded: {error}")
