"""An asyncio.TaskGroup for callers that handle errors by type."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


@asynccontextmanager
async def open_task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """Yield a TaskGroup that raises the first exception of its tasks, instead of an ExceptionGroup."""
    try:
        async with asyncio.TaskGroup() as task_group:
            yield task_group
    except ExceptionGroup as group:
        first_error = group.exceptions[0]
        raise first_error from first_error.__cause__
