"""Protects the fixed shares that workers may be running on after the database was lost or restored."""

from collections.abc import Callable, Iterable

from capacity_agent.core.allocation.node_allocation import is_shared_resource
from capacity_agent.core.model.identity import RegistrationRequest
from capacity_agent.core.model.node_view import Worker
from capacity_agent.core.model.pods import Pod
from capacity_agent.core.resources.amounts import RESOURCES, UNSET
from capacity_agent.registry.state.node_state import NodeState, Streams
from capacity_agent.registry.state.registration import Registration

RECOVERY_TIMEOUT_SECONDS = 12  # slightly more than a sidecar's maximum reconnect backoff


class ShareRecovery:
    """Delays new grants on a node while another worker there may hold an unrecorded fixed share."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._deadline = clock() + RECOVERY_TIMEOUT_SECONDS
        # Only a pod that predates this leader term can have been admitted without a record.
        self._preexisting_keys: set[str] = set()

    def start(self, unadmitted_keys: Iterable[str]) -> None:
        """Restart the recovery timeout. `unadmitted_keys` are the existing pods with no admitted registration."""
        self._preexisting_keys = set(unadmitted_keys)
        self._deadline = self._clock() + RECOVERY_TIMEOUT_SECONDS

    def forget_pod(self, key: str) -> None:
        """Stop tracking the deleted pod `key`."""
        self._preexisting_keys.discard(key)

    def is_recovering(self, request: RegistrationRequest, previous: Registration | None) -> bool:
        """Return whether `request` is for an unrecorded fixed share that its worker has already read."""
        if request.decision.fixed_share == UNSET:
            return False
        if not request.identity.host and request.identity.key not in self._preexisting_keys:
            return False
        if previous and (previous.admitted or previous.holds_share):
            return previous.partially_recovered
        return request.running

    def get_blocking_reason(self, request: RegistrationRequest, node_state: NodeState, streams: Streams) -> str:
        """Return why `request` cannot be granted more of its node yet, or "" if it can."""
        key = request.identity.key
        on_host = bool(request.identity.host)
        before_deadline = self._clock() < self._deadline
        may_have_lost_shares = before_deadline if on_host else bool(self._preexisting_keys)
        if not may_have_lost_shares:
            return ""
        # At a cold start no sidecar has connected. A worker whose share can still shrink need not wait for the others.
        is_cold_start = key in self._preexisting_keys and not request.running and not request.policy.takes_slot
        wait_for_disconnected = before_deadline and not is_cold_start
        for worker in node_state.view.workers:
            if worker.key == key or not (on_host or worker.key in self._preexisting_keys):
                continue
            # At a cold start this loop runs for each of the node's workers, so the cheapest checks come first.
            pod = node_state.pods.get(worker.key)
            if worker_streams := streams.get(worker.key):
                # A worker that reports a fixed share but never registers must not block its neighbors for long.
                may_hold_share = worker_streams[-1].holds_fixed_share and (before_deadline or _takes_slot(pod))
            else:
                may_hold_share = _may_run_on_share(pod, wait_for_disconnected)
            if may_hold_share and _lacks_recorded_share(worker, node_state):
                return f"{worker.name} may hold an unrecorded fixed share, and its sidecar has not connected yet"
        return ""


def _takes_slot(pod: Pod | None) -> bool:
    return bool(pod and pod.sidecar and pod.sidecar.policy.takes_slot)


def _may_run_on_share(pod: Pod | None, wait_for_disconnected: bool) -> bool:
    """Return whether to assume that the worker of `pod`, whose sidecar has no stream, has read a fixed share."""
    if pod is None or pod.started is False:
        return False
    sidecar = pod.sidecar
    if sidecar is None:
        return wait_for_disconnected
    takes_slot = sidecar.policy.takes_slot
    if sidecar.observing or not (sidecar.policy.exports or takes_slot):
        return False
    will_report_share = bool(pod.started and takes_slot and not sidecar.once)
    return wait_for_disconnected or will_report_share


def _lacks_recorded_share(worker: Worker, node_state: NodeState) -> bool:
    """Return whether `worker` shares a resource, and the registry knows of no admission or fixed share for it."""
    registration = node_state.registrations.get(worker.key)
    if registration and registration.admitted:
        return False
    if any(worker_resource.fixed_share for worker_resource in worker.resources):
        return False
    allocatable = node_state.view.allocatable
    return any(is_shared_resource(worker.resources[resource], allocatable[resource]) for resource in RESOURCES)
