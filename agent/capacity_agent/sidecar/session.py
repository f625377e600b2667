"""The state of one run of a sidecar, and the requests that it sends to the registry. It does no I/O."""

from msgspec import Struct
from msgspec.structs import replace

from capacity_agent import __version__
from capacity_agent.core.allocation.evaluation_context import EvaluationContext
from capacity_agent.core.allocation.node_allocator import NodeAllocator
from capacity_agent.core.allocation.set_limits import apply_resize_status
from capacity_agent.core.errors import InputError, UnavailableError
from capacity_agent.core.messages.log_record import get_significant_fields
from capacity_agent.core.model.decision import CgroupLimit, Decision, ObservedResources, Outcome, Policy, Reason
from capacity_agent.core.model.identity import Identity, RegistrationRequest, SidecarInstance, build_host_worker
from capacity_agent.core.model.node_view import Source, WorkerPodInfo
from capacity_agent.core.resources.amounts import RESOURCES, UNSET, Resource, map_resources, min_resources
from capacity_agent.core.rule import clamp_decision, compute_decision
from capacity_agent.sidecar.registration.early_connection import build_watch_request, create_run
from capacity_agent.wire import views
from capacity_agent.wire.decisions import decode_amounts, get_optional_field
from capacity_agent.wire.v1 import registry_pb2 as pb


class Mode(Struct, frozen=True):
    """The sidecar's policy, and the values of --observe and --once."""

    policy: Policy = Policy()
    observing: bool = False
    once: bool = False


class Session:
    """Computes the worker's decision from the node view, and tracks whether the registry has accepted it."""

    def __init__(
        self,
        identity: Identity,
        observed: ObservedResources,
        mode: Mode,
        *,
        saved_decision: Decision | None = None,
        instance: SidecarInstance | None = None,
    ) -> None:
        """`saved_decision` is the checkpoint of an earlier run, whose worker is still running."""
        self.identity = identity
        self.observed = observed
        self.instance = instance or create_run()
        self.allocator: NodeAllocator | None = None
        self.pod_info: WorkerPodInfo | None = None
        self.resuming = saved_decision is not None  # True until the registry accepts a request of this run.
        self._mode = mode
        self._decision = saved_decision  # The granted capacity, or the reason why there is none.
        self._admitted = saved_decision is not None  # The registry admitted the worker, in this run or an earlier one.
        self._fixed_share = saved_decision.fixed_share if saved_decision else UNSET
        # For each resource, the container's declared limit and the last cgroup reading that had a limit.
        self._cgroup_cache: dict[Resource, tuple[int | None, CgroupLimit]] = {}
        self._stream_id: object = None
        self._view_version = 0
        self._last_inputs: object = None
        self._last_request: RegistrationRequest | None = None
        self._acknowledged = False  # The registry has accepted `_last_request`.
        self._clamped = False  # The granted capacity differs from the requested one.

    @property
    def current_decision(self) -> Decision | None:
        """The decision in effect. With --set-limits, a capacity takes effect once the kubelet applies the limits."""
        if self._decision is None or self.pod_info is None or self._mode.observing or self.resuming:
            return self._decision
        return apply_resize_status(
            decision=self._decision, policy=self._mode.policy, pod_info=self.pod_info, observed=self.observed
        )

    def discard_undelivered_share(self) -> None:
        """Drop a share whose limits are not applied yet. Call this before each new WatchNode stream.

        The worker has not read such a share, so it remains valid only if the registry still has it.
        """
        decision = self.current_decision
        if decision and decision.reason is Reason.SETTING_LIMITS:
            self._admitted = False
            self._fixed_share = UNSET

    def build_watch_request(self) -> pb.WatchNodeRequest:
        """Return the WatchNode request for the session's current state."""
        return build_watch_request(
            self.identity, self.instance, self._mode.policy, running=self._admitted, holding=self._fixed_share != UNSET
        )

    def apply_node_view(self, response: pb.WatchNodeResponse, stream_id: object) -> None:
        """Apply the node view in `response`. `stream_id` must differ for each stream.

        Raises UnreachableError if `response` has no view.
        """
        if not response.HasField("view"):
            raise UnavailableError(response.pending)
        is_new_stream = stream_id != self._stream_id
        if is_new_stream or response.view_version != self._view_version:
            self.allocator = NodeAllocator(views.decode_view(response.view))
            self._view_version = response.view_version
        self.pod_info = views.decode_pod_info(response.subject)
        if not is_new_stream:
            return
        self._stream_id = stream_id
        last_request = self._last_request
        registry_has_request = (
            last_request is not None and get_optional_field(response, "sequence") == last_request.sequence
        )
        self._acknowledged &= registry_has_request and not self._clamped
        self._admitted |= response.admitted

    def update_inputs(self, identity: Identity, readings: ObservedResources) -> None:
        """Store a new identity and readings, unless a host worker's cgroup limit has become unreadable."""
        is_limit_lost = any(
            readings.cgroup[resource].limit is None and self.observed.cgroup[resource].limit is not None
            for resource in RESOURCES
        )
        if is_limit_lost and identity.host:  # On a host the cgroup is the only limit, and unknown is not unlimited.
            return
        self.identity = identity
        self.observed = readings

    def compute_decision(self) -> Decision | None:
        """Evaluate the rule on the current inputs. Return None until there is a node view."""
        if self.allocator is None or self.pod_info is None:
            return None
        host = self.identity.host
        listed_worker = self.allocator.workers[self.identity.key]
        registered_share = map_resources(lambda resource: listed_worker.resources[resource].fixed_share)
        written_limits = self.pod_info.written_limits
        # The worker has already read what this sidecar delivered, so that takes precedence over the registry's record.
        fixed_share = map_resources(
            lambda resource: written_limits[resource] or self._fixed_share[resource] or registered_share[resource]
        )
        base_worker = build_host_worker(self.identity, host) if host else listed_worker
        stakes = map_resources(
            lambda resource: replace(base_worker.resources[resource], fixed_share=fixed_share[resource])
        )
        worker = replace(base_worker, resources=stakes)
        node = self.allocator
        if fixed_share != registered_share:
            workers = tuple(worker if other is listed_worker else other for other in node.view.workers)
            node = NodeAllocator(replace(node.view, workers=workers))
        is_registration_lost = bool(host) and self.resuming and registered_share == UNSET
        cgroup = map_resources(lambda resource: self._resolve_cgroup_reading(resource, stakes[resource].limit))
        observed = replace(self.observed, cgroup=cgroup)
        case = EvaluationContext(
            worker=worker,
            pod_info=self.pod_info,
            observed=observed,
            policy=self._mode.policy,
            running=self._admitted,
            observing=self._mode.observing,
            resuming=is_registration_lost,
        )
        return compute_decision(node, case)

    def build_request(self) -> RegistrationRequest | None:
        """Return the next Register request, or None if the registry is up to date or there is no node view.

        Raises InputError if the inputs of an admitted worker have become invalid.
        """
        inputs = self.allocator, self.pod_info, self.identity, self.observed
        if self._acknowledged and inputs == self._last_inputs:
            return None
        decision = self.compute_decision()
        if decision is None:
            return None
        if self._admitted and decision.reason is Reason.UNUSABLE_INPUT:
            raise InputError(decision.cause)
        self._last_inputs = inputs
        if self._is_registered(decision):
            if not self._clamped:
                self._decision = decision
            return None
        self._acknowledged = False
        self._last_request = RegistrationRequest(
            identity=self.identity,
            instance=self.instance,
            sequence=self._get_sequence(decision),
            policy=self._mode.policy,
            decision=decision,
            view_version=self._view_version,
            observing=self._mode.observing,
            once=self._mode.once,
            version=__version__,
            running=self._admitted,
        )
        return self._last_request

    def apply_response(self, request: RegistrationRequest, response: pb.RegisterResponse) -> None:
        """Apply the registry's `response` to `request`."""
        self.instance = SidecarInstance(id=self.instance.id, epoch=response.epoch)
        self.resuming = False
        self._acknowledged = True
        granted = decode_amounts(response.granted)
        self._clamped = granted != request.decision.capacity
        # A registry that lost its database may grant less than the worker has read. The delivered share is kept.
        delivered = self._fixed_share
        requested = request.decision.fixed_share
        capacity = map_resources(lambda resource: (delivered[resource] and requested[resource]) or granted[resource])
        self._decision = clamp_decision(request.decision, capacity)
        if self._decision.outcome is Outcome.REGISTER:
            self._admitted = True
            new_share = self._decision.fixed_share
            self._fixed_share = map_resources(lambda resource: delivered[resource] or new_share[resource])

    def handle_registration_failure(self, request: RegistrationRequest) -> None:
        """Handle a `request` that the registry did not accept. A capacity may shrink, but never start or grow."""
        if request.decision.outcome is not Outcome.REGISTER:
            self._decision = request.decision
            return
        if self._decision is None or self._decision.outcome is not Outcome.REGISTER:
            return
        capacity = min_resources(request.decision.capacity, self._decision.capacity)
        if capacity != self._decision.capacity:
            self._decision = clamp_decision(request.decision, capacity)

    def _is_registered(self, decision: Decision) -> bool:
        """Return whether the registry already has the result of `decision`. A clamped one is sent for each view."""
        request = self._last_request
        if request is None or not self._acknowledged or not self._has_same_result(request, decision):
            return False
        return not self._clamped or request.view_version == self._view_version

    def _has_same_result(self, request: RegistrationRequest, decision: Decision) -> bool:
        return request.identity == self.identity and _get_result_key(request.decision) == _get_result_key(decision)

    def _get_sequence(self, decision: Decision) -> int:
        """Return the sequence number for a request with `decision`. A retry keeps its number."""
        request = self._last_request
        if request is None:
            return 1
        is_retry = request.identity == self.identity and request.decision == decision
        return request.sequence if is_retry else request.sequence + 1

    def _resolve_cgroup_reading(self, resource: Resource, declared_limit: int | None) -> CgroupLimit:
        """Return the cgroup reading, or the cached one while a container restart makes the cgroup unreadable."""
        reading = self.observed.cgroup[resource]
        if reading.limit is not None:
            self._cgroup_cache[resource] = declared_limit, reading
            return reading
        if resource not in self._cgroup_cache:
            return reading
        cached_limit, cached_reading = self._cgroup_cache[resource]
        return cached_reading if cached_limit == declared_limit else reading


def _get_result_key(decision: Decision) -> object:
    """Return the fields of `decision` whose change requires a new registration. Intermediate values are left out."""
    resource_decisions = decision.resources or ()
    results = [
        (get_significant_fields(resource_decision), resource_decision.enforced)
        for resource_decision in resource_decisions
    ]
    # A cgroup's value is granted only up to the worker's share, so that share is part of the result.
    shares = [
        max(resource_decision.level, resource_decision.request)
        for resource_decision in resource_decisions
        if resource_decision.source is Source.CGROUP
    ]
    return decision.outcome, decision.reason, results, shares
