"""The watches of nodes, pods and namespaces, which update the cluster cache."""

import asyncio
import time
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from itertools import batched
from typing import Any, override

from capacity_agent.core.errors import CapacityError
from capacity_agent.core.model.pods import Pod
from capacity_agent.core.model.selector import Selector
from capacity_agent.core.model.slot_settings import SlotRecords
from capacity_agent.kube.client.api_client import KubeClient
from capacity_agent.kube.client.errors import DeniedError
from capacity_agent.kube.client.list_watch import (
    ListWatch,
    build_namespace_list_watch,
    build_node_list_watch,
    build_pod_list_watch,
)
from capacity_agent.kube.client.reflector import Reflector
from capacity_agent.registry.state.cluster_cache import ClusterCache
from capacity_agent.registry.task_supervisor import BackgroundTask
from capacity_agent.runtime.async_utils import iterate_cooperatively
from capacity_agent.telemetry.log import Log

_CHANGE_BATCH_SIZE = 25
_NOTIFY_BATCH_SIZE = 100


class _CacheStatus(Enum):
    LISTING = auto()
    CURRENT = auto()
    OUTAGE = auto()


class _CacheUpdater[T]:
    """Applies one reflector's events to the cache, and tracks the state of its watch."""

    def __init__(
        self,
        list_watch: ListWatch[T],
        apply_changes: Callable[[Sequence[tuple[str, T | None]]], None],
        on_state_change: Callable[[], None],
    ) -> None:
        self.list_watch = list_watch
        self.has_synced = False
        self.watch_error: str | None = None
        self.last_update_time = time.monotonic()
        self._apply_changes = apply_changes
        self._on_state_change = on_state_change
        self._keys: set[str] = set()

    async def replace(self, objects: dict[str, T]) -> None:
        """Apply a full list. Deletions come last, so that no node appears to have free capacity between batches."""
        deletions = [(key, None) for key in self._keys - objects.keys()]
        await self.update([*objects.items(), *deletions])

    async def update(self, changes: list[tuple[str, T | None]]) -> None:
        async for batch in iterate_cooperatively(batched(changes, _CHANGE_BATCH_SIZE, strict=False)):
            self._keys.update(key for key, _ in batch)
            self._apply_changes(batch)
            self._keys.difference_update(key for key, value in dict(batch).items() if value is None)
        self.last_update_time = time.monotonic()

    def on_watch_error(self, error: CapacityError) -> None:
        self.watch_error = f"the watch of {self.list_watch.name} is down: {error}"
        self._on_state_change()

    def on_synced(self) -> None:
        self.has_synced = True
        self.watch_error = None
        self._on_state_change()


class _NamespaceUpdater(_CacheUpdater[SlotRecords]):
    """Without the permission to watch namespaces, the registry works as if none had a record."""

    def __init__(self, cluster_cache: ClusterCache, on_state_change: Callable[[], None], log: Log) -> None:
        super().__init__(build_namespace_list_watch(), cluster_cache.slots.update_records, on_state_change)
        self._log = log

    @override
    def on_watch_error(self, error: CapacityError) -> None:
        if not (isinstance(error, DeniedError) and error.status == 403):
            super().on_watch_error(error)
            return
        if self._log.should_log("watch namespaces", 3600):
            message = f"without `list` and `watch` on namespaces, slot counts are not read or recorded: {error}"
            self._log.write_event("WARNING", "registry.permission", message)
        self.last_update_time = time.monotonic()
        self.on_synced()


class Informers:
    """Keeps `cluster_cache` current, begins and ends its outages, and calls `on_pod` for each added or updated pod."""

    def __init__(
        self, *, cluster_cache: ClusterCache, selectors: Sequence[Selector], log: Log, on_pod: Callable[[Pod], None]
    ) -> None:
        self._cluster_cache = cluster_cache
        self._log = log
        self._on_pod = on_pod
        self._updaters: list[_CacheUpdater[Any]] = [
            _CacheUpdater(build_node_list_watch(), cluster_cache.update_nodes, self._handle_watch_state),
            _CacheUpdater(build_pod_list_watch(selectors), self._update_pods, self._handle_watch_state),
            _NamespaceUpdater(cluster_cache, self._handle_watch_state, log),
        ]
        self._changed = asyncio.Event()
        self._views_built = False  # Every view has been built, and no exception has interrupted an update since.

    def build_tasks(self, api: KubeClient, watch_seconds: int) -> list[BackgroundTask]:
        """Return the tasks to run: one for each watch, with a timeout of `watch_seconds`, and one for the status."""
        watch_tasks = [partial(self._run_reflector, api, updater, watch_seconds) for updater in self._updaters]
        return [self._reconcile_cache_status, *watch_tasks]

    def get_watch_ages(self) -> dict[str, float]:
        """Return the seconds since each watch's last update, by resource name."""
        now = time.monotonic()
        return {updater.list_watch.name: now - updater.last_update_time for updater in self._updaters}

    async def _run_reflector(self, api: KubeClient, updater: _CacheUpdater[Any], watch_seconds: int) -> None:
        try:
            await Reflector(
                api=api, list_watch=updater.list_watch, handler=updater, timeout_seconds=watch_seconds
            ).run()
        except Exception:  # The supervisor restarts this task, and the new list restores the lost events.
            self._views_built = False
            updater.on_watch_error(CapacityError("the capacity registry had an internal error; see its log"))
            raise

    def _update_pods(self, changes: Sequence[tuple[str, Pod | None]]) -> None:
        self._cluster_cache.update_pods(changes)
        for _, pod in changes:
            if pod:
                self._on_pod(pod)

    def _get_watch_error(self) -> str | None:
        return next((updater.watch_error for updater in self._updaters if updater.watch_error is not None), None)

    def _handle_watch_state(self) -> None:
        """Begin an outage at once. `_reconcile_cache_status` ends it after the views are current again."""
        error = self._get_watch_error()
        if error is not None:
            if not self._cluster_cache.has_outage:
                self._log.write_event("WARNING", "registry.unsynced", f"new workers wait, because {error}")
            self._cluster_cache.begin_outage(error)
        self._changed.set()

    async def _reconcile_cache_status(self) -> None:
        cluster_cache = self._cluster_cache
        reported_status = _CacheStatus.LISTING
        while True:
            self._changed.clear()
            has_synced = all(updater.has_synced for updater in self._updaters)
            if has_synced and not self._views_built and self._get_watch_error() is None:
                await self._build_views()
            if self._views_built and self._get_watch_error() is None:
                cluster_cache.end_outage()
            status = self._get_cache_status()
            if status is not reported_status:
                reported_status = status
                if status is _CacheStatus.CURRENT:
                    counts = f"{len(cluster_cache.nodes)} nodes and {len(cluster_cache.pods)} pods"
                    self._log.write_event("INFO", "registry.synced", f"watching {counts}")
                await self._notify_all_streams()
            await self._changed.wait()

    def _get_cache_status(self) -> _CacheStatus:
        if self._cluster_cache.has_outage:
            return _CacheStatus.OUTAGE
        return _CacheStatus.CURRENT if self._cluster_cache.synced else _CacheStatus.LISTING

    async def _notify_all_streams(self) -> None:
        """Make each stream resend its pending reason. Batches are by count, since the work is in the streams' tasks."""
        for keys in batched(list(self._cluster_cache.streams), _NOTIFY_BATCH_SIZE, strict=False):
            for key in keys:
                self._cluster_cache.notify_streams(key)
            await asyncio.sleep(0)

    async def _build_views(self) -> None:
        self._views_built = True  # An exception in a watch during the rebuild resets the flag.
        try:
            async for _ in iterate_cooperatively(self._cluster_cache.rebuild_views()):
                pass
        except Exception:
            self._views_built = False
            raise
        if not self._cluster_cache.synced:
            self._cluster_cache.mark_synced()
