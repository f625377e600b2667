"""Failures that a user can act on. Each message names the cause and the fix."""


class CapacityError(Exception):
    """The base class of errors that are reported as one line, without a traceback."""


class UsageError(CapacityError):
    """Flags conflict, or a required flag is missing."""


class InputError(CapacityError):
    """A file, field or object is invalid."""


class UnavailableError(CapacityError):
    """A server did not respond before the timeout. A retry may succeed."""


class PermissionDeniedError(CapacityError):
    """The credentials are missing, wrong, or lack a permission."""

    def __init__(self, message: str, authenticated: bool = True) -> None:
        super().__init__(message)
        self.authenticated = authenticated


class SupersededError(PermissionDeniedError):
    """A newer instance of this worker's sidecar has registered."""


class StaleViewError(CapacityError):
    """The node view has changed since the decision, and the registry will send the new version."""


class LimitError(CapacityError):
    """A documented size or rate limit was exceeded."""


class RefusedError(CapacityError):
    """The request was valid, but was refused."""


def quote_value(text: object, limit: int = 60) -> str:
    """Return untrusted `text` quoted, truncated to `limit` characters and with control characters escaped."""
    text = str(text)
    return repr(text if len(text) <= limit else text[:limit] + "...")
