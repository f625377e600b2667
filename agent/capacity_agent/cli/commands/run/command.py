"""`run`: imports the sidecar in three stages, so that gRPC's threads connect and send a request in the meantime."""

import asyncio

from capacity_agent.cli.flags.connection import build_endpoint
from capacity_agent.cli.flags.options import RunOptions
from capacity_agent.cli.process_lifecycle import ProcessLifecycle
lazy from capacity_agent.cli.commands.run.sidecar_builder import run_sidecar
lazy from capacity_agent.cli.flags.worker_flags import build_environment, build_policy, is_in_pod
lazy from capacity_agent.sidecar.registration.early_connection import EarlyConnection, start_early_watch


def start_sidecar(options: RunOptions, lifecycle: ProcessLifecycle) -> int:
    """Run the sidecar, and return its exit code."""
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)  # A channel belongs to the loop that is current when it is created.
    early_connection = loop.run_until_complete(_connect_early(options))
    return run_sidecar(options, lifecycle, early_connection)


async def _connect_early(options: RunOptions) -> EarlyConnection | None:
    """Errors are ignored here: the sidecar repeats the failed operation once it can report the error."""
    if options.usage_error or options.local or not options.client.registry:
        return None
    try:
        endpoint = build_endpoint(options.client, options.keepalive)
        channel = endpoint.open_async_channel(options.client.registry[0])
    except Exception:
        return None
    channel.get_state(try_to_connect=True)
    try:
        return await start_early_watch(
            channel,
            endpoint=endpoint,
            environment=build_environment(options.readings, options.rule.container),
            policy=build_policy(options.rule, for_pod=is_in_pod(options.readings)),
            state_directory=options.state_dir,
        )
    except Exception:
        return EarlyConnection(channel)
