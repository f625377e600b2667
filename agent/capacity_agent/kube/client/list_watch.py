"""Describes a resource type to list and watch, and lists it in pages."""

from collections.abc import Callable, Sequence
from urllib.parse import urlencode

import msgspec

from capacity_agent.core.model.nodes import Node
from capacity_agent.core.model.pods import Pod
from capacity_agent.core.model.selector import Selector
from capacity_agent.core.model.slot_settings import SlotRecords
from capacity_agent.kube.client.api_client import KubeClient
from capacity_agent.kube.objects.namespaces import parse_slot_records
from capacity_agent.kube.objects.nodes import parse_node
from capacity_agent.kube.objects.pods import get_pod_key, parse_pod
from capacity_agent.kube.objects.schema import KubeObject, decode_object, decode_object_list
from capacity_agent.runtime.async_utils import iterate_cooperatively

Progress = Callable[[str, int], None]
_ACTIVE_POD_SELECTOR = "status.phase!=Succeeded,status.phase!=Failed"
_PAGE_SIZE = 500  # A page is split in one step, which must not block the event loop for long.
_LIST_TIMEOUT_SECONDS = 65  # The server itself ends a list after 60 s.


class ListWatch[T](msgspec.Struct, frozen=True):
    """A resource type and a field selector, with the functions that key and convert each object."""

    name: str
    field_selector: str
    key: Callable[[KubeObject], str]
    convert: Callable[[KubeObject, msgspec.Raw], T | None]  # from the decoded object and its JSON
    group: str = "/api/v1"

    @property
    def path(self) -> str:
        """The URL path of the collection."""
        return f"{self.group}/{self.name}"


def build_node_list_watch(field_selector: str = "") -> ListWatch[Node]:
    """Return the ListWatch of the nodes that match `field_selector`."""
    return ListWatch(
        name="nodes",
        field_selector=field_selector,
        key=lambda item: item.metadata.name,
        convert=lambda item, _: parse_node(item),
    )


def build_pod_list_watch(selectors: Sequence[Selector], field_selector: str = "") -> ListWatch[Pod]:
    """Return the ListWatch of the active pods that match `field_selector`. `selectors` mark pods as workers."""
    return ListWatch(
        name="pods",
        field_selector=f"{_ACTIVE_POD_SELECTOR},{field_selector}".rstrip(","),
        key=get_pod_key,
        convert=lambda item, _: parse_pod(item, selectors),
    )


def build_namespace_list_watch() -> ListWatch[SlotRecords]:
    """Return the ListWatch of all namespaces' slot records."""
    return ListWatch(
        name="namespaces", field_selector="", key=lambda item: item.metadata.name, convert=parse_slot_records
    )


async def list_objects[T](
    api: KubeClient, list_watch: ListWatch[T], *, progress: Progress | None = None, not_older_than: str = ""
) -> tuple[dict[str, T], str]:
    """Return every object of `list_watch` by key, and the resource version from which to watch."""
    objects: dict[str, T] = {}
    query = {"fieldSelector": list_watch.field_selector}
    if not_older_than:
        # With a resource version the server answers from its watch cache, which has an index of pods by node.
        query |= {"resourceVersion": not_older_than, "resourceVersionMatch": "NotOlderThan"}
    else:
        query["limit"] = str(_PAGE_SIZE)
    while True:
        response = await api.send("GET", f"{list_watch.path}?{urlencode(query)}", read_timeout=_LIST_TIMEOUT_SECONDS)
        page = api.decode_response(decode_object_list, response)
        async for raw in iterate_cooperatively(page.items or ()):
            item = api.decode_response(decode_object, raw)
            if value := list_watch.convert(item, raw):
                objects[list_watch.key(item)] = value
        if progress:
            progress(list_watch.name, len(objects))
        if not (page.metadata and page.metadata.resource_version):  # Any JSON would otherwise decode as an empty list.
            raise api.build_malformed_error(f"its list of {list_watch.name} has no resourceVersion")
        if not page.metadata.next:
            return objects, page.metadata.resource_version
        query["continue"] = page.metadata.next
