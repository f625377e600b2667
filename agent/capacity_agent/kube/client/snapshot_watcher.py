"""Keeps a snapshot's nodes and pods current with one list and one watch of each."""

import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from capacity_agent.core.errors import CapacityError
from capacity_agent.core.model.nodes import Node
from capacity_agent.core.model.pods import Pod
from capacity_agent.core.model.selector import Selector
from capacity_agent.kube.client.api_client import KubeClient
from capacity_agent.kube.client.list_watch import build_node_list_watch, build_pod_list_watch
from capacity_agent.kube.client.reflector import Reflector
from capacity_agent.kube.objects.pods import is_pod_ready, parse_pod
from capacity_agent.kube.objects.schema import KubeObject
from capacity_agent.runtime.task_group import open_task_group

_WATCH_TIMEOUT_SECONDS = 30


class _Store[T]:
    """The objects of one Reflector. `on_change` gets each object that was added, changed or deleted."""

    def __init__(self, on_change: Callable[[T], None]) -> None:
        self.objects: dict[str, T] = {}
        self.is_synced = False
        self.error: CapacityError | None = None
        self._on_change = on_change

    async def replace(self, objects: dict[str, T], /) -> None:
        await self.update([(key, objects.get(key)) for key in self.objects | objects])

    async def update(self, changes: list[tuple[str, T | None]], /) -> None:
        for key, value in changes:
            previous = self.objects.get(key)
            if value is None:
                self.objects.pop(key, None)
            else:
                self.objects[key] = value
            if value != previous and (changed := value or previous):
                self._on_change(changed)

    def on_watch_error(self, error: CapacityError, /) -> None:
        self.is_synced = False
        self.error = error

    def on_synced(self) -> None:
        self.is_synced = True
        self.error = None


class SnapshotWatcher:
    """Watches all nodes and pods. `last_change_time` is the monotonic time of the last change in `namespace`."""

    def __init__(self, api: KubeClient, selectors: Sequence[Selector], namespace: str) -> None:
        self.last_change_time = time.monotonic()
        self._api = api
        self._selectors = selectors
        self._namespace = namespace
        self._nodes: _Store[Node] = _Store(lambda node: None)
        self._pods: _Store[tuple[Pod, bool]] = _Store(self._handle_pod_change)

    async def run(self) -> None:
        """List, then watch until cancelled."""
        pod_list_watch = replace(build_pod_list_watch(self._selectors), convert=self._convert_pod)
        async with open_task_group() as tasks:
            for list_watch, store in ((build_node_list_watch(), self._nodes), (pod_list_watch, self._pods)):
                reflector = Reflector(self._api, list_watch, store, timeout_seconds=_WATCH_TIMEOUT_SECONDS)  # type: ignore[misc]
                tasks.create_task(reflector.run())

    @property
    def is_synced(self) -> bool:
        """Whether both watches are current."""
        return self._nodes.is_synced and self._pods.is_synced

    @property
    def error(self) -> CapacityError | None:
        """The failure of a watch that has not recovered."""
        return self._nodes.error or self._pods.error

    def copy_nodes(self) -> dict[str, Node]:
        """Return the nodes by name."""
        return dict(self._nodes.objects)

    def copy_pods(self) -> dict[str, Pod]:
        """Return the pods by UID."""
        return {uid: pod for uid, (pod, _) in self._pods.objects.items()}

    def list_ready_uids(self) -> set[str]:
        """Return the UIDs of the pods that have the condition Ready."""
        return {uid for uid, (_, is_ready) in self._pods.objects.items() if is_ready}

    def _convert_pod(self, item: KubeObject, _: object) -> tuple[Pod, bool] | None:
        pod = parse_pod(item, self._selectors)
        return (pod, is_pod_ready(item)) if pod else None

    def _handle_pod_change(self, entry: tuple[Pod, bool]) -> None:
        if entry[0].namespace == self._namespace:
            self.last_change_time = time.monotonic()
