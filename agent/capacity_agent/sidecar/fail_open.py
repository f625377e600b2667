"""The fail-open policy: when a worker starts without the registry, and what an observer does after an error."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress

from msgspec import Struct

from capacity_agent.core.errors import CapacityError
from capacity_agent.core.model.decision import Decision, ObservedResources, OnUnlimited, build_invalid_input_decision
from capacity_agent.core.model.identity import Identity
from capacity_agent.core.resources.amounts import RESOURCES, Resource, ResourcePair
from capacity_agent.sidecar.decision_logger import DecisionLogger
from capacity_agent.sidecar.deferred_tracing import DeferredTracing
from capacity_agent.sidecar.output.capacity_publisher import CapacityPublisher
from capacity_agent.sidecar.planner import FAIL_OPEN_DECISION
from capacity_agent.sidecar.registration.early_connection import EarlyConnection
from capacity_agent.sidecar.session import Mode
from capacity_agent.system.worker_environment import PodEnvironment, WorkerEnvironment


def can_start_without_registry(
    mode: Mode, limited: ResourcePair[bool], *, environment: WorkerEnvironment, observed: ObservedResources
) -> bool:
    """Return whether no response from the registry could change what the worker receives.

    This is never true outside Kubernetes, where other workers may share the cgroup that sets a limit.
    """
    if not isinstance(environment, PodEnvironment):
        return False
    policy = mode.policy

    def has_limit(resource: Resource) -> bool:
        reported = observed.reported[resource] or 0
        machine_capacity = observed.machine[resource]
        if machine_capacity is not None and reported >= machine_capacity:
            return False
        # Without a limit the node's allocatable is reported, and no request that large can be scheduled.
        return limited[resource] or reported == environment.requests[resource]

    def is_share_undelivered(resource: Resource) -> bool:
        if policy.exports or policy.set_limits[resource]:
            return False
        return mode.once and policy.on_unlimited[resource] is OnUnlimited.DIVIDE

    return all(has_limit(resource) or is_share_undelivered(resource) for resource in RESOURCES)


class FailOpenGuard(Struct, frozen=True, kw_only=True):
    """Keeps any error in a pod's observing sidecar, including an invalid setting, from blocking the worker."""

    environment: PodEnvironment
    publisher: CapacityPublisher
    decision_logger: DecisionLogger
    traces: DeferredTracing
    format_error: Callable[[Exception], str]
    poll_seconds: float | None  # None for --once.
    early_connection: EarlyConnection | None

    async def run(self, sidecar: Awaitable[Decision]) -> Decision:
        """Return the result of `sidecar`. If it raises, export the reported values and open the startup gate.

        After an error, this returns only if `poll_seconds` is None.
        """
        try:
            return await sidecar
        except Exception as error:
            if not isinstance(error, CapacityError):
                sys.excepthook(*sys.exc_info())
            cause = self.format_error(error)
        if self.early_connection:
            await self.early_connection.channel.close()
        with suppress(CapacityError):
            await self.publisher.gate.start()
        while True:
            await self._publish_reported_values(cause)
            if self.poll_seconds is None:
                return FAIL_OPEN_DECISION
            await asyncio.sleep(self.poll_seconds)
            self.traces.export_if_due()

    async def _publish_reported_values(self, cause: str) -> None:
        identity = Identity(node="", name="")
        with suppress(CapacityError):
            identity, observed = self.environment.read()
            self.publisher.export_reported_values(identity, observed)
        decision = build_invalid_input_decision(cause)
        self.decision_logger.report(identity, decision, {})
        self.traces.identity = identity
        self.traces.end_start(decision)
        with suppress(CapacityError):
            await self.publisher.gate.open()
