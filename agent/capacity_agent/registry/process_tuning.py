"""Tunes the file limit, scheduling policy and garbage collector for tens of thousands of connections."""

import asyncio
import gc
import os
import resource
import sys
from collections.abc import Callable
from contextlib import suppress

GC_THRESHOLDS = (20_000, 0, 2**31 - 1)
_BASE_BLOCKS = 1_000_000
_BLOCKS_PER_OBJECT = 200  # more than a pod or a registration needs.
_YOUNG_GC_INTERVAL_SECONDS = 0.1
_HEAP_CHECK_INTERVAL_SECONDS = 60


def tune_process() -> None:
    """Apply the process settings. Call this before gRPC starts its threads, which inherit the scheduling policy."""
    # Each sidecar holds a connection, and the usual soft limit is 1,024 files.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    # A call passes through three threads. With SCHED_BATCH a woken thread does not preempt its waker, which halves
    # the context switches. The policy is optional, because some kernels lack it.
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # A full collection blocks the process while it traverses the whole cache, and finds almost nothing,
    # since calls and streams leave no old cycles behind. So only `collect_on_heap_growth` starts one.
    gc.freeze()
    gc.set_threshold(*GC_THRESHOLDS)
    gc.enable()


async def collect_young_generations() -> None:
    """Collect the young generations periodically, so that each collection is short.

    Python triggers a collection on allocations minus deallocations. While many streams each replace a few objects,
    that count stays flat, and the young objects would accumulate for one long collection.
    """
    while True:
        await asyncio.sleep(_YOUNG_GC_INTERVAL_SECONDS)
        gc.collect(1)


async def collect_on_heap_growth(count_objects: Callable[[], int]) -> None:
    """Run a full collection whenever the heap is far larger than `count_objects()` pods and registrations need."""
    surviving_blocks = 0
    while True:
        await asyncio.sleep(_HEAP_CHECK_INTERVAL_SECONDS)
        expected_blocks = _BASE_BLOCKS + _BLOCKS_PER_OBJECT * count_objects()
        if sys.getallocatedblocks() > max(expected_blocks, 2 * surviving_blocks):
            gc.collect()
            surviving_blocks = sys.getallocatedblocks()
