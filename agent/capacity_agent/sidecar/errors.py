"""The sidecar's errors, and their conversion to the decision that the log and the exit code report."""

from capacity_agent.core.errors import CapacityError, InputError, PermissionDeniedError, UnavailableError
from capacity_agent.core.model.decision import Decision, Outcome, Reason
from capacity_agent.core.model.identity import Identity
from capacity_agent.sidecar.output.atomic_directory import DiskFullError


class CredentialsError(InputError):
    """A CA, certificate, key or token file cannot be read, so no request was sent."""


class PendingError(UnavailableError):
    """The registry responds, but has no node view for this worker yet."""


class QueuedError(PendingError):
    """The worker is in the registry's registration queue."""


def is_registry_unreachable(error: CapacityError | None) -> bool:
    """Return whether `error` means that the registry did not respond."""
    return isinstance(error, UnavailableError | CredentialsError) and not isinstance(error, PendingError)


def build_error_decision(error: CapacityError, identity: Identity) -> Decision:
    """Return a REFUSE decision for a permanent `error`, and a WAIT decision with a remedy for a transient one."""
    cause = str(error)
    if isinstance(error, InputError):
        return Decision(Outcome.REFUSE, reason=Reason.UNUSABLE_INPUT, cause=cause)
    if isinstance(error, PermissionDeniedError):
        return Decision(Outcome.REFUSE, reason=Reason.NOT_ALLOWED, cause=cause)
    if isinstance(error, DiskFullError):
        return Decision(Outcome.WAIT, reason=Reason.EXPORT_FAILED, cause=cause, remedy="free space on that volume")
    observe = "--observe" if identity.host else 'the annotation capacity-agent/observe: "true"'
    remedy = f"check the capacity registry's log and the route to it, or start the worker with {observe}"
    if not identity.host and not isinstance(error, PendingError):
        remedy = (
            "check the capacity registry's log, and that NetworkPolicies allow this pod to reach DNS and the registry "
            f"(`capacity-agent audit` prints any policy to add), or start the worker with {observe}"
        )
    if isinstance(error, QueuedError):
        remedy = "none is needed: the worker is in the registry's queue, and keeps waiting with no timeout"
    return Decision(Outcome.WAIT, reason=Reason.REGISTRY_UNAVAILABLE, cause=cause, remedy=remedy)
