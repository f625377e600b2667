"""With this directory on PYTHONPATH, the registry reports its longest event loop steps on standard error.

Each line has `step`, the CPU time in ms of one step of a task or of one garbage collection, and its name.
"""

import asyncio
import gc
import os
import time
from collections.abc import Coroutine

import uvloop

_longest_durations = {}
_collection_start = 0.0


def _record_step(name, start, coroutine=None):
    duration = time.thread_time() - start
    if duration < 0.001:
        return
    if "run_with_restarts" in name:
        # Every background task starts in the same function, so it is named after the coroutine that it awaits.
        name = getattr(getattr(coroutine, "cr_await", None), "__qualname__", name)
    if duration > _longest_durations.get(name, 0):
        _longest_durations[name] = duration
        os.write(2, f"step {1000 * duration:.1f} {name}\n".encode())


class _TimedCoroutine(Coroutine):
    __slots__ = ("_coroutine", "_name")

    def __init__(self, coroutine):
        self._coroutine = coroutine
        self._name = getattr(coroutine, "__qualname__", "a task")

    def send(self, value):
        start = time.thread_time()
        try:
            return self._coroutine.send(value)
        finally:
            _record_step(self._name, start, self._coroutine)

    def throw(self, *error):
        return self._coroutine.throw(*error)

    def __await__(self):
        raise NotImplementedError("only a task can run a _TimedCoroutine")


def _on_collection(phase, details):
    global _collection_start
    if phase == "start":
        _collection_start = time.thread_time()
    else:
        _record_step("garbage collection", _collection_start)


def _create_timed_task(loop, coroutine, **options):
    return asyncio.Task(_TimedCoroutine(coroutine), loop=loop, **options)


def _run_with_profiler(main, run=uvloop.run):
    async def run_main():
        asyncio.get_running_loop().set_task_factory(_create_timed_task)
        gc.callbacks.append(_on_collection)
        await main

    return run(run_main())


uvloop.run = _run_with_profiler
