"""Maps the API server's error responses to exception classes."""

import time
from email.utils import mktime_tz, parsedate_tz
from http.client import responses

import msgspec

from capacity_agent.core.errors import CapacityError, InputError, PermissionDeniedError, UnavailableError

_MAX_RETRY_AFTER_SECONDS = 600


class _Cause(msgspec.Struct):
    reason: str = ""
    message: str = ""


class _Details(msgspec.Struct, rename="camel"):
    causes: list[_Cause] = []
    retry_after_seconds: int = 0


class _Status(msgspec.Struct):
    code: int = 0
    reason: str = ""
    message: str = ""
    details: _Details = msgspec.field(default_factory=_Details)


class ApiError(CapacityError):
    """The API server returned an error. `reason` and `message` come from the Status object, if there is one."""

    status: int
    reason: str
    message: str
    causes: dict[str, str]  # The message of each cause, by its reason.
    retry_after: float = 0  # Seconds to wait before a retry, or 0 if the server did not request one.


class DeniedError(ApiError, PermissionDeniedError):
    """401 or 403."""


class NotFoundError(ApiError, InputError):
    """404."""


class FailedError(ApiError, UnavailableError):
    """Any other status."""


class ExpiredError(FailedError):
    """The server does not have the requested resource version, so the client must list again."""


class MalformedResponseError(UnavailableError):
    """The response cannot be decoded, for example because it is a proxy's HTML page."""


_ERROR_CLASSES: dict[int, type[ApiError]] = {401: DeniedError, 403: DeniedError, 404: NotFoundError, 410: ExpiredError}


def build_api_error(body: bytes | msgspec.Raw, code: int = 0, retry_after: str = "") -> ApiError:
    """Build the exception for an error response. A watch's ERROR event has no `code` or `retry_after`, only `body`."""
    try:
        status = msgspec.json.decode(body, type=_Status)
    except ValueError, RecursionError:
        status = _Status()
    code = code or status.code
    error_class = _ERROR_CLASSES.get(code, FailedError)
    causes = {cause.reason: cause.message for cause in status.details.causes}
    if "ResourceVersionTooLarge" in causes:
        error_class = ExpiredError

    message = status.message or responses.get(code, "no reason given")
    error = error_class(f"the API server answered {code}: {message}")
    error.status = code
    error.reason = status.reason
    error.message = message
    error.causes = causes
    requested_delay = _parse_retry_after(retry_after) or status.details.retry_after_seconds
    if code == 429 or (code >= 500 and requested_delay and error_class is not ExpiredError):
        error.retry_after = min(max(requested_delay, 1), _MAX_RETRY_AFTER_SECONDS)
    return error


def _parse_retry_after(header: str) -> float:
    """Return the delay in seconds from `header`, which is a number or a date, or 0 if it is invalid."""
    try:
        date = parsedate_tz(header)
        return mktime_tz(date) - time.time() if date else int(header)
    except ValueError, OverflowError:
        return 0
