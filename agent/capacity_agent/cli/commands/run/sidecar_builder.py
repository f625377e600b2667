"""Builds the sidecar from the options of `run`, and converts its result to an exit code."""

import asyncio
import gc
import os
from contextlib import suppress
from functools import partial

from capacity_agent.cli import exit_codes
from capacity_agent.cli.commands.run import termination_message
from capacity_agent.cli.flags.connection import build_endpoint
from capacity_agent.cli.flags.options import RunOptions
from capacity_agent.cli.flags.worker_flags import (
    build_environment,
    build_policy,
    get_node_name,
    get_root,
    is_in_pod,
)
from capacity_agent.cli.process_lifecycle import LOG_DRAIN_TIMEOUT_SECONDS, ProcessLifecycle
from capacity_agent.cli.terminal import open_log
from capacity_agent.core.errors import CapacityError, UsageError
from capacity_agent.core.messages.decision_messages import format_decision
from capacity_agent.core.messages.log_record import format_termination_message
from capacity_agent.core.model.decision import Decision
from capacity_agent.core.resources.amounts import NO_RESOURCES
from capacity_agent.sidecar.decision_logger import DecisionLogger
from capacity_agent.sidecar.deferred_tracing import DeferredTracing
from capacity_agent.sidecar.fail_open import FailOpenGuard
from capacity_agent.sidecar.output.capacity_publisher import CapacityPublisher
from capacity_agent.sidecar.output.checkpoint import Checkpoint
from capacity_agent.sidecar.output.startup_gate import StartupGate
from capacity_agent.sidecar.reconciler import Options, Reconciler
from capacity_agent.sidecar.registration.client import Client
from capacity_agent.sidecar.registration.early_connection import EarlyConnection
from capacity_agent.sidecar.registration.registry_sync import RegistrySync
from capacity_agent.sidecar.session import Mode
from capacity_agent.system.worker_environment import PodEnvironment
from capacity_agent.telemetry.nonblocking_writer import STDOUT
lazy from capacity_agent.cli.commands.run.local_registry import LocalRegistry
lazy from capacity_agent.sidecar.output.export_layout import ExportLayout

_STOP_TIMEOUT_SECONDS = 0.7  # Including the flush of traces and of the log, an exit takes about two seconds at most.


def run_sidecar(options: RunOptions, lifecycle: ProcessLifecycle, early_connection: EarlyConnection | None) -> int:
    """Run the sidecar on the current event loop, and return its exit code."""
    observing = options.readings.observe
    # An init container that exits with 0 lets its worker start.
    lifecycle.set_signal_exit_code(
        exit_codes.EXIT_UNAVAILABLE if options.rule.once and not observing else exit_codes.EXIT_OK
    )
    in_pod = is_in_pod(options.readings)
    log = open_log("sidecar", options.log_format)
    traces = DeferredTracing(os.environ, observing=observing)
    traces.attach_log(log)
    lifecycle.at_exit.append(traces.flush)
    decision_logger = DecisionLogger(log, observing=observing, expiry_note="" if in_pod else _get_expiry_note(options))
    gate = StartupGate(options.health_listen or "", options.status_file)
    publisher = CapacityPublisher(gate, options.rule.export, layout=_build_export_layout(options))

    async def build_and_run() -> Decision:
        try:
            sidecar = _build_sidecar(
                options,
                lifecycle,
                early_connection,
                publisher=publisher,
                decision_logger=decision_logger,
                traces=traces,
            )
        finally:
            gc.freeze()
            gc.enable()
        lifecycle.on_signal.append(partial(_stop_sidecar, sidecar, asyncio.get_running_loop()))
        return await sidecar.run()

    coroutine = build_and_run()
    if in_pod and observing:
        guard = FailOpenGuard(
            environment=PodEnvironment(
                root=get_root(options.readings), node=get_node_name(options.readings), container="", host_cgroup=""
            ),
            publisher=publisher,
            decision_logger=decision_logger,
            traces=traces,
            format_error=termination_message.format_pod_error,
            poll_seconds=None if options.rule.once else options.poll_interval,
            early_connection=early_connection,
        )
        coroutine = guard.run(coroutine)
    try:
        decision = asyncio.get_event_loop().run_until_complete(coroutine)
    except CapacityError as error:
        if not in_pod:
            raise
        return _report_failure(
            options, exit_codes.get_error_exit_code(error), termination_message.format_pod_error(error)
        )
    return _report_result(options, decision, in_pod=in_pod)


def _build_export_layout(options: RunOptions) -> ExportLayout | None:
    if not options.export_files:
        return None
    return ExportLayout(files=options.export_files, originals_directory=options.export_originals)


def _build_sidecar(
    options: RunOptions,
    lifecycle: ProcessLifecycle,
    early_connection: EarlyConnection | None,
    *,
    publisher: CapacityPublisher,
    decision_logger: DecisionLogger,
    traces: DeferredTracing,
) -> Reconciler:
    _validate_options(options)
    policy = build_policy(options.rule, for_pod=is_in_pod(options.readings))
    mode = Mode(policy=policy, observing=options.readings.observe, once=options.rule.once)
    environment = build_environment(options.readings, options.rule.container)
    endpoint = build_endpoint(options.client, options.keepalive)
    start_local_registry = LocalRegistry(traces.exporter.tracing.tracer).ensure_running if options.local else None
    client = Client(endpoint, before_connecting=start_local_registry, early_connection=early_connection)
    # An init container never resumes and an observer never blocks its worker, so neither needs a checkpoint.
    if options.state_dir and not (mode.once or mode.observing):
        publisher.checkpoint = Checkpoint(options.state_dir, policy)
    loop_options = Options(
        mode=mode,
        limited=options.limited or NO_RESOURCES,
        poll_seconds=options.poll_interval,
        timeout=options.client.timeout,
        run=early_connection.run if early_connection else None,
    )
    return Reconciler(
        options=loop_options,
        registry_sync=RegistrySync(environment, client, traces),
        publisher=publisher,
        decision_logger=decision_logger,
    )


def _stop_sidecar(sidecar: Reconciler, loop: asyncio.AbstractEventLoop) -> None:
    with suppress(TimeoutError):
        asyncio.run_coroutine_threadsafe(sidecar.stop(), loop).result(_STOP_TIMEOUT_SECONDS)


def _validate_options(options: RunOptions) -> None:
    if options.usage_error:
        raise options.usage_error
    if not (options.local or options.client.registry):
        raise UsageError("run needs --registry HOST:PORT, or --local")
    if options.local and is_in_pod(options.readings):
        raise UsageError(
            "--local sees no other pod, so each would take the whole node; use --registry, "
            "or --worker-name if this process runs inside the worker's own container"
        )


def _get_expiry_note(options: RunOptions) -> str:
    """Outside Kubernetes, no pod keeps a worker's share registered after its sidecar exits."""
    if not options.rule.once:
        return ""
    if options.local:
        return "this share is not stored after the --local registry exits, so a later worker may get it again"
    return "the capacity registry keeps this share only for its --grace-period after this exit"


def _report_result(options: RunOptions, decision: Decision, *, in_pod: bool) -> int:
    if options.readings.observe and options.rule.once:
        return exit_codes.EXIT_OK
    exit_code = exit_codes.get_decision_exit_code(decision)
    if exit_code != exit_codes.EXIT_OK:
        prefix = "gave up " if exit_code == exit_codes.EXIT_UNAVAILABLE else ""
        return _report_failure(options, exit_code, prefix + format_decision(decision, ""))
    if in_pod and decision.resources:
        message = format_termination_message(decision, get_node_name(options.readings))
        termination_message.write_termination_log(options.termination_log, message)
    return exit_codes.EXIT_OK


def _report_failure(options: RunOptions, exit_code: int, message: str) -> int:
    termination_message.write_termination_log(options.termination_log, message)
    # Draining keeps the log record before the message if both outputs share a pipe or terminal.
    STDOUT.drain(LOG_DRAIN_TIMEOUT_SECONDS)
    exit_codes.print_error(message)
    return exit_code
