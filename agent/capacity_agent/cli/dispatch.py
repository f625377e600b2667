"""Runs the command that an options struct belongs to. Only that command's module is imported."""

from capacity_agent.cli.flags.options import (
    AuditOptions,
    BookOptions,
    CommandOptions,
    CompletionOptions,
    ExplainOptions,
    RebalanceOptions,
    RegistryOptions,
    ReleaseOptions,
    RunOptions,
    StatusOptions,
)
from capacity_agent.cli.process_lifecycle import ProcessLifecycle
lazy from capacity_agent.cli.commands.audit.command import run_audit
lazy from capacity_agent.cli.commands.bookings import run_book, run_release
lazy from capacity_agent.cli.commands.completion import run_completion
lazy from capacity_agent.cli.commands.explain.command import run_explain
lazy from capacity_agent.cli.commands.rebalance.command import run_rebalance
lazy from capacity_agent.cli.commands.registry import run_registry
lazy from capacity_agent.cli.commands.run.command import start_sidecar
lazy from capacity_agent.cli.commands.status.command import run_status


def run_command(options: CommandOptions, lifecycle: ProcessLifecycle | None) -> int:
    """Run the command and return its exit code. `run` and `registry` require `lifecycle`."""
    match options:
        case RunOptions():
            assert lifecycle is not None
            return start_sidecar(options, lifecycle)
        case RegistryOptions():
            assert lifecycle is not None
            return run_registry(options, lifecycle)
        case AuditOptions():
            return run_audit(options)
        case ExplainOptions():
            return run_explain(options)
        case RebalanceOptions():
            return run_rebalance(options)
        case StatusOptions():
            return run_status(options)
        case BookOptions():
            return run_book(options)
        case ReleaseOptions():
            return run_release(options)
        case CompletionOptions():
            return run_completion(options)
