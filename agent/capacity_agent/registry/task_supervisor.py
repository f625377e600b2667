"""Runs background tasks, and logs unhandled exceptions."""

import asyncio
import traceback
from collections.abc import Awaitable, Callable
from itertools import count

from capacity_agent.core.backoff import compute_backoff_delay
from capacity_agent.registry.storage.store import LeadershipLostError
from capacity_agent.runtime.task_group import open_task_group
from capacity_agent.telemetry.log import Log

BackgroundTask = Callable[[], Awaitable[None]]
_LOG_INTERVAL_SECONDS = 10


def log_unhandled_exception(log: Log, operation: str, error: BaseException) -> None:
    """Log `error` with its traceback, at most once in 10 seconds for each `operation`, type and stack."""
    stack_lines = tuple((frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__))
    if log.should_log((operation, type(error).__name__, stack_lines), _LOG_INTERVAL_SECONDS):
        message = f"{operation} failed with an internal error: {type(error).__name__}: {error}"
        log.write_event("ERROR", "registry.fault", message, traceback="".join(traceback.format_exception(error)))


async def supervise_tasks(log: Log, *tasks: BackgroundTask) -> None:
    """Run `tasks`, and restart a failed task with backoff. A LeadershipLostError cancels them all."""

    async def run_with_restarts(task: BackgroundTask) -> None:
        for failure_count in count(1):
            try:
                await task()
                return
            except LeadershipLostError:
                raise
            except Exception as error:
                log_unhandled_exception(log, "a background job", error)
            await asyncio.sleep(compute_backoff_delay(failure_count))

    async with open_task_group() as task_group:
        for task in tasks:
            task_group.create_task(run_with_restarts(task))
