"""A worker's stored registration, and the checks on who may replace it."""

from collections.abc import Callable

from msgspec import Struct, field
from msgspec.structs import replace

from capacity_agent.core.errors import PermissionDeniedError, SupersededError
from capacity_agent.core.model.decision import Decision, Outcome, Policy, ResourceDecision
from capacity_agent.core.model.identity import Identity, RegistrationRequest, SidecarInstance
from capacity_agent.core.model.node_view import NO_SLOT_COUNT, SlotCount, Source, Worker
from capacity_agent.core.resources.amounts import UNSET, ZERO, ResourcePair, map_resources
from capacity_agent.core.rule import clamp_decision

_MAX_PREVIOUS_INSTANCES = 8


class Stream(Struct, eq=False):
    """An open WatchNode call."""

    identity: Identity
    instance: SidecarInstance
    owner: str
    notify: Callable[[], None]
    policy: Policy = Policy()
    running: bool = False  # as reported by the sidecar
    holds_fixed_share: bool = False  # as reported by the sidecar


class Registration(Struct, frozen=True, gc=False):
    """A worker's last accepted request, and the capacity granted for it.

    Stored as JSON: a new field here or in a nested type needs a default, and a renamed field needs `name=`.
    """

    request: RegistrationRequest = field(name="claim")
    epoch: int
    owner: str  # the credential that created the registration
    granted: ResourcePair[int] = ZERO
    # No later request of this worker releases its fixed share.
    fixed_share: ResourcePair[int | None] = field(default=UNSET, name="held")
    # the order in which workers arrived on their node
    arrival_index: int = field(default=0, name="seniority")
    previous_instance_ids: tuple[str, ...] = field(default=(), name="earlier_runs")
    ended: bool = False
    # the slot count that fixed_share was computed from
    slot_count: SlotCount = field(default=NO_SLOT_COUNT, name="count")
    # The worker reported a fixed share that the database had lost, and only part of that share was free.
    partially_recovered: bool = field(default=False, name="short")
    traceparent: str = ""  # the span of the last call that changed this registration, in W3C format

    @property
    def admitted(self) -> bool:
        """Whether the last request had the outcome REGISTER."""
        return self.request.decision.outcome is Outcome.REGISTER

    @property
    def holds_share(self) -> bool:
        """Whether the worker has a fixed share of any resource."""
        return self.fixed_share != UNSET

    @property
    def decision(self) -> Decision:
        """The requested decision, clamped to `granted`."""
        return clamp_decision(self.request.decision, self.granted)


def check_caller(
    *, registration: Registration | None, identity: Identity, instance: SidecarInstance, owner: str
) -> None:
    """Raise PermissionDeniedError or SupersededError if the caller may not read or replace `registration`."""
    if registration is None:
        return
    if registration.owner and owner and registration.owner != owner:
        raise PermissionDeniedError(
            f"{identity.namespaced_name} is registered under another credential; choose another --worker-name"
        )
    # An epoch above the stored epoch was issued after the backup that the database has been restored from.
    has_old_epoch = instance.epoch is not None and instance.epoch <= registration.epoch
    is_earlier_instance = has_old_epoch or instance.id in registration.previous_instance_ids
    if registration.request.instance.id != instance.id and is_earlier_instance:
        raise SupersededError(
            f"a later run of the sidecar of {identity.namespaced_name} has registered, with epoch {registration.epoch}"
        )
    container = registration.request.identity.container
    if registration.admitted and container and identity.container != container:
        raise PermissionDeniedError(
            f"{identity.namespaced_name} has registered its container {container}, and cannot change it"
        )


def build_next_registration(previous: Registration | None, request: RegistrationRequest, owner: str) -> Registration:
    """Return the registration that replaces `previous`, with nothing granted yet."""
    stored_request = replace(request, instance=SidecarInstance(request.instance.id), view_version=None)
    if previous is None:
        return Registration(request=stored_request, epoch=request.instance.epoch or 1, owner=owner)
    registration = replace(previous, request=stored_request, owner=owner, granted=ZERO, ended=False)
    if previous.request.instance.id == request.instance.id:
        return registration
    instance_ids = (previous.request.instance.id, *previous.previous_instance_ids)
    return replace(
        registration,
        epoch=request.instance.epoch or previous.epoch + 1,
        previous_instance_ids=instance_ids[:_MAX_PREVIOUS_INSTANCES],
    )


def apply_request(worker: Worker, request: RegistrationRequest, fixed_share: ResourcePair[int | None]) -> Worker:
    """Return `worker` with `fixed_share` and the decision in `request` applied.

    The registry cannot verify a value from a cgroup or a resource request, so such a value only caps the share.
    """
    decision = request.decision
    if fixed_share != UNSET:
        worker = worker.with_default_fixed_shares(fixed_share)
    resources = worker.resources
    has_fixed_share = resources.cpu.fixed_share is not None or resources.memory.fixed_share is not None
    if decision.outcome is Outcome.REFUSE and not request.observing and not has_fixed_share:
        return replace(worker, refused=True)
    if decision.outcome is Outcome.REGISTER and decision.resources and not request.identity.host:
        caps = ResourcePair(_get_cap(decision.resources.cpu), _get_cap(decision.resources.memory))
        if caps != UNSET:
            uncapped = resources
            resources = map_resources(lambda resource: replace(uncapped[resource], cap=caps[resource]))
    return worker if resources is worker.resources else replace(worker, resources=resources)


def _get_cap(resource_decision: ResourceDecision) -> int | None:
    return resource_decision.value if resource_decision.source in (Source.CGROUP, Source.REQUEST) else None
