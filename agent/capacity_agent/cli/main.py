"""The entry point. It imports little, so that the signal handlers are in place before anything slow."""

import gc
import os
import sys

from capacity_agent.cli.process_lifecycle import EXIT_CRASHED, ProcessLifecycle
lazy from capacity_agent.cli.dispatch import run_command
lazy from capacity_agent.cli.exit_codes import run_with_error_handling
lazy from capacity_agent.cli.flags.definitions import parse_arguments
lazy from capacity_agent.cli.lazy_imports import skip_unused_imports

_SERVICES = ("run", "registry")


def main() -> None:
    """Run the command in sys.argv, and exit the process with its exit code."""
    _replace_closed_streams()
    command_name = sys.argv[1] if len(sys.argv) > 1 else ""
    lifecycle = ProcessLifecycle() if command_name in _SERVICES else None
    # Imports and dumps allocate many objects and no garbage. The services enable the collector again.
    gc.disable()
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC's failures are reported as this program's errors.
    is_sidecar = command_name == "run"

    def parse_and_run() -> int:
        # An invalid setting must not stop a pod that is only observed.
        options = parse_arguments(sys.argv[1:], tolerant=is_sidecar)
        return run_command(options, lifecycle)

    def run_job() -> int:
        try:
            if is_sidecar:
                skip_unused_imports()
            return run_with_error_handling(parse_and_run)
        except Exception:  # Python would exit with 1, which is EXIT_FINDINGS.
            sys.excepthook(*sys.exc_info())
            return EXIT_CRASHED

    # The interpreter's own shutdown would wait for gRPC's threads, and free every object individually.
    os._exit(lifecycle.run(run_job) if lifecycle else run_job())


def _replace_closed_streams() -> None:
    """Open /dev/null for each closed standard stream. Otherwise a socket could get its descriptor, and receive logs."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
