"""Lists and watches one resource type, recovers from API server failures, and reports when it is synced."""

import asyncio
import time
from typing import Protocol
from urllib.parse import urlencode

import msgspec

from capacity_agent.core.backoff import compute_backoff_delay
from capacity_agent.core.errors import CapacityError, UnavailableError
from capacity_agent.kube.client.api_client import KubeClient
from capacity_agent.kube.client.errors import ApiError, ExpiredError, MalformedResponseError, build_api_error
from capacity_agent.kube.client.list_watch import ListWatch, list_objects
from capacity_agent.kube.objects.schema import decode_object, decode_object_list

_MAX_BACKOFF_SECONDS = 5.0
# The server accepts a watch before it sends the missed events, or the error that they have expired.
_SYNC_DELAY_SECONDS = 0.5
_STABLE_WATCH_SECONDS = 10  # A watch that lasts this long resets the backoff.
_READ_TIMEOUT_MARGIN_SECONDS = 5


class EventHandler[T](Protocol):
    """Receives the objects and the sync state of a Reflector."""

    async def replace(self, objects: dict[str, T], /) -> None:
        """Replace all objects with the result of a list."""

    async def update(self, changes: list[tuple[str, T | None]], /) -> None:
        """Apply `changes`, in which None is a deletion. An empty list only signals that the watch is open."""

    def on_watch_error(self, error: CapacityError, /) -> None:
        """Mark the objects as possibly stale until `on_synced` is called."""

    def on_synced(self) -> None:
        """Mark the objects as synced."""


class _WatchEvent(msgspec.Struct):
    type: str
    object: msgspec.Raw


_decode_event = msgspec.json.Decoder(_WatchEvent).decode


class Reflector[T]:
    """Keeps `handler` synced with the objects of `list_watch`. Each watch request lasts `timeout_seconds`."""

    def __init__(
        self, api: KubeClient, list_watch: ListWatch[T], handler: EventHandler[T], *, timeout_seconds: int
    ) -> None:
        self._api = api
        self._list_watch = list_watch
        self._handler = handler
        self._timeout_seconds = timeout_seconds
        self._resource_version = ""  # Empty while a new list is needed.
        self._needs_version_check = False  # The server may no longer have the history of `_resource_version`.

    async def run(self) -> None:
        """List, then watch until cancelled."""
        failure_count = 0
        while True:
            watch_start_time = None
            try:
                if self._resource_version and self._needs_version_check:
                    await self._check_resource_version()
                if not self._resource_version:
                    await self._list_objects()
                    if not failure_count:
                        self._handler.on_synced()
                watch_start_time = time.monotonic()
                await self._watch_objects()
                failure_count = 0
            except CapacityError as error:
                if isinstance(error, ExpiredError | MalformedResponseError):
                    self._resource_version = ""
                self._handler.on_watch_error(error)
                if watch_start_time and time.monotonic() - watch_start_time > _STABLE_WATCH_SECONDS:
                    failure_count = 0
                failure_count += 1
                retry_after = error.retry_after if isinstance(error, ApiError) else 0
                backoff = compute_backoff_delay(failure_count, max_delay=_MAX_BACKOFF_SECONDS)
                await asyncio.sleep(max(retry_after, backoff))

    async def _list_objects(self) -> None:
        objects, self._resource_version = await list_objects(self._api, self._list_watch)
        await self._handler.replace(objects)

    async def _check_resource_version(self) -> None:
        """Discard the resource version and raise if the server's version is lower, or if the request fails.

        After etcd is restored from a backup, a watch from a version that it lacks returns neither events nor an error.
        The server's version is lower only until new writes reuse the numbers. Every restore makes the server
        unavailable, so a failed request also discards the version.
        """
        empty_selector = "metadata.name=-"
        if self._list_watch.name == "pods":
            empty_selector += ",metadata.namespace=default"
        path = f"{self._list_watch.path}?{urlencode({'fieldSelector': empty_selector})}"
        try:
            async with self._api.open("GET", path) as response:
                page = self._api.decode_response(decode_object_list, await response.read())
            server_version = (page.metadata and page.metadata.resource_version) or ""
            if _is_older_version(server_version, self._resource_version):
                raise UnavailableError(
                    f"the cluster's resourceVersion decreased from {self._resource_version} to {server_version}"
                )
        except CapacityError as error:
            is_throttled = isinstance(error, ApiError) and error.status == 429
            if not is_throttled:  # A list would add to the load of a server that is throttling.
                self._resource_version = ""
            raise

    async def _watch_objects(self) -> None:
        timeout = self._timeout_seconds
        start_time = time.monotonic()
        self._needs_version_check = True
        query = {
            "watch": 1,
            "allowWatchBookmarks": 1,
            "timeoutSeconds": timeout,
            "resourceVersion": self._resource_version,
            "fieldSelector": self._list_watch.field_selector,
        }
        # A healthy server ends the watch at `timeout`, so a longer read indicates a stalled connection.
        read_timeout = timeout + min(timeout, _READ_TIMEOUT_MARGIN_SECONDS)
        has_received_data = False
        partial_line = b""
        async with self._api.open("GET", f"{self._list_watch.path}?{urlencode(query)}", read_timeout) as response:
            sync_timer = asyncio.get_running_loop().call_later(_SYNC_DELAY_SECONDS, self._handler.on_synced)
            try:
                await self._handler.update([])
                async for chunk in response.content.iter_any():
                    *lines, partial_line = (partial_line + chunk).split(b"\n")
                    await self._apply_events(lines)
                    has_received_data = True
            finally:
                sync_timer.cancel()

        duration = time.monotonic() - start_time
        if duration < 0.9 * min(timeout, _STABLE_WATCH_SECONDS):
            raise UnavailableError(f"{self._api.host} closed the watch after {duration:.1f} s, expected {timeout} s")
        # A healthy watch ends at its timeout, and sends at least a bookmark just before that.
        self._needs_version_check = not has_received_data or abs(duration - timeout) > 1

    async def _apply_events(self, lines: list[bytes]) -> None:
        changes: list[tuple[str, T | None]] = []
        resource_version = self._resource_version
        for line in lines:
            event = self._api.decode_response(_decode_event, line)
            if event.type == "ERROR":
                raise build_api_error(event.object)
            item = self._api.decode_response(decode_object, event.object)
            resource_version = item.metadata.resource_version
            if event.type == "BOOKMARK":
                continue
            value = None if event.type == "DELETED" else self._list_watch.convert(item, event.object)
            changes.append((self._list_watch.key(item), value))
        await self._handler.update(changes)
        self._resource_version = resource_version


def _is_older_version(version: str, other_version: str) -> bool:
    """Compare two resource versions as decimal numbers."""
    return (len(version), version) < (len(other_version), other_version)
