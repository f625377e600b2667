"""Keeps the slot counts current, and reads each workload whose spec a count needs."""

import asyncio
import time
from contextlib import suppress

from capacity_agent.core.errors import CapacityError
from capacity_agent.core.model.pods import Workload
from capacity_agent.kube.client.api_client import KubeClient
from capacity_agent.kube.client.errors import DeniedError
from capacity_agent.kube.client.workload_reader import read_workload_spec
from capacity_agent.registry.controllers.work_queue import WorkQueue
from capacity_agent.registry.state.cluster_cache import ClusterCache
from capacity_agent.registry.state.slots.namespace_state import NamespaceState
from capacity_agent.runtime.async_utils import SLICE_SECONDS, TimeSlicer
from capacity_agent.runtime.task_group import open_task_group
from capacity_agent.telemetry.log import Log

MAX_CONCURRENT_READS = 4
_MIN_EVALUATION_INTERVAL_SECONDS = 0.05
_MAX_EVALUATION_INTERVAL_SECONDS = 1.0
_INTERVAL_PER_CPU_SECOND = 9  # Between those bounds, evaluations take at most a tenth of one core.
_POLL_INTERVAL_SECONDS = 0.2
_MIN_READ_INTERVAL_SECONDS = 0.2


class SlotCountController:
    """Evaluates stale namespaces in batches, and reads workloads. The queue's keys are workloads."""

    def __init__(self, api: KubeClient, cluster_cache: ClusterCache, log: Log) -> None:
        self._api = api
        self._cluster_cache = cluster_cache
        self._log = log
        self._stale = asyncio.Event()
        self._queue: WorkQueue[Workload] = WorkQueue(
            name="the slot counter", reconcile=self._reconcile_workload, worker_count=MAX_CONCURRENT_READS, log=log
        )
        cluster_cache.slots.subscribe_to_staleness(self._stale.set)
        cluster_cache.slots.subscribe(self._enqueue_reads)

    async def run(self) -> None:
        """Evaluate namespaces and read workloads until cancelled."""
        async with open_task_group() as tasks:
            tasks.create_task(self._queue.run())
            while True:
                await self._evaluate_namespaces()
                await self._wait_until_stale()

    async def _evaluate_namespaces(self) -> None:
        self._stale.clear()
        slicer = TimeSlicer(SLICE_SECONDS, time.thread_time)  # It leaves out the CPU time of other tasks.
        for _ in self._cluster_cache.update_slot_counts():
            if slicer.is_slice_expired():
                await slicer.yield_to_event_loop()
        await slicer.yield_to_event_loop()
        # Evaluating a large namespace after each of its pods' events would take all of the event loop's time.
        interval = max(_MIN_EVALUATION_INTERVAL_SECONDS, _INTERVAL_PER_CPU_SECOND * slicer.busy_seconds)
        await asyncio.sleep(min(interval, _MAX_EVALUATION_INTERVAL_SECONDS))

    async def _wait_until_stale(self) -> None:
        """Wait for a change. A namespace that waits for a timeout becomes stale after _POLL_INTERVAL_SECONDS."""
        slots = self._cluster_cache.slots
        polled_names = [name for name, state in slots.active_namespaces.items() if state.needs_polling]
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stale.wait(), _POLL_INTERVAL_SECONDS if polled_names else None)
        for name in polled_names:
            slots.mark_stale(name)

    def _enqueue_reads(self, state: NamespaceState) -> None:
        for workload in state.workloads_to_read:
            self._queue.add(workload)

    async def _reconcile_workload(self, workload: Workload) -> float | None:
        state = self._cluster_cache.slots.active_namespaces.get(workload.namespace)
        if state is None or state.slots is None or workload not in state.workloads_to_read:
            return None
        revision = state.slots.groups[workload, ""].newest.pod.revision
        served_uids = state.list_unserved_pods(workload)
        spec = None
        denial_remedy = ""
        try:
            spec = await read_workload_spec(self._api, workload, revision, max_retries=0)
        except CapacityError as error:
            if not (isinstance(error, DeniedError) and error.status == 403):
                self._log_read_failure(workload, error)
                raise
            denial_remedy = self._handle_denial(workload, error)
        state.record_spec(workload, spec, served_uids=served_uids, now=time.monotonic(), denial_remedy=denial_remedy)
        self._cluster_cache.slots.mark_stale(workload.namespace)
        return _MIN_READ_INTERVAL_SECONDS

    def _log_read_failure(self, workload: Workload, error: CapacityError) -> None:
        if self._log.should_log("registry.workloads", 60):
            self._log.write_event("WARNING", "registry.unsynced", f"the pods of {workload} wait, because {error}")

    def _handle_denial(self, workload: Workload, error: DeniedError) -> str:
        """Log the missing permission, and return the remedy for the workload's pods."""
        resource = "replicasets" if workload.kind == "Rollout" else f"{workload.kind.lower()}s"
        permission = f"`get` on {resource}"
        if self._log.should_log(permission, 300):
            message = f"without {permission}, a fixed share needs workers-per-node or a recorded slot count: {error}"
            self._log.write_event("WARNING", "registry.permission", message)
        return f"grant the capacity registry {permission}, so that it can read {workload}"
