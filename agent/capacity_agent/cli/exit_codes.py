"""Defines the exit codes, and reports errors as one line on standard error."""

import errno
import sys
from collections.abc import Callable
from contextlib import suppress

from capacity_agent.cli.process_lifecycle import EXIT_CRASHED
from capacity_agent.core.errors import CapacityError, InputError, PermissionDeniedError, RefusedError, UsageError
from capacity_agent.core.model.decision import Decision, Outcome, Reason
from capacity_agent.telemetry.text import escape_control_characters, wrap_text

EXIT_OK = 0
EXIT_FINDINGS = 1
EXIT_USAGE = 2
EXIT_INVALID_INPUT = 65
EXIT_UNAVAILABLE = 69
EXIT_PERMISSION_DENIED = 77
EXIT_REFUSED = 78
_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141
_EXIT_CODES_BY_ERROR = {
    UsageError: EXIT_USAGE,
    InputError: EXIT_INVALID_INPUT,
    PermissionDeniedError: EXIT_PERMISSION_DENIED,
    RefusedError: EXIT_REFUSED,
}
_EXIT_CODES_BY_REASON = {Reason.UNUSABLE_INPUT: EXIT_INVALID_INPUT, Reason.NOT_ALLOWED: EXIT_PERMISSION_DENIED}


def get_decision_exit_code(decision: Decision) -> int:
    """Return the exit code for the outcome and reason of `decision`."""
    if decision.outcome is Outcome.REFUSE:
        return _EXIT_CODES_BY_REASON.get(decision.reason or Reason.NODE_WIDE, EXIT_REFUSED)
    return EXIT_OK if decision.outcome is Outcome.REGISTER else EXIT_UNAVAILABLE


def get_error_exit_code(error: CapacityError) -> int:
    """Return the exit code for the type of `error`. The default is EXIT_UNAVAILABLE."""
    return next(
        (code for error_type, code in _EXIT_CODES_BY_ERROR.items() if isinstance(error, error_type)), EXIT_UNAVAILABLE
    )


def print_error(message: object) -> None:
    """Print `message` to standard error, with control characters escaped. A failed write is ignored."""
    text = f"capacity-agent: {escape_control_characters(str(message))}"
    with suppress(OSError):
        print("\n".join(wrap_text(text)) if sys.stderr.isatty() else text, file=sys.stderr)


def run_with_error_handling(command: Callable[[], int]) -> int:
    """Run `command` and return its exit code. An expected error is printed, and converted to an exit code."""
    try:
        try:
            return command()
        finally:
            sys.stdout.flush()
    except CapacityError as error:
        print_error(error)
        return get_error_exit_code(error)
    except ModuleNotFoundError as error:
        print_error(f"this needs the package {error.name}, which the sidecar's image leaves out; use the full image")
        return EXIT_USAGE
    except SystemExit as system_exit:  # from --help and --version
        return int(system_exit.code or 0)
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except BrokenPipeError:
        return _EXIT_BROKEN_PIPE
    except MemoryError:
        print_error("ran out of memory")
        return EXIT_CRASHED
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        print_error(f"cannot write {error.filename or 'the output'}: {error.strerror}")
        return EXIT_CRASHED
