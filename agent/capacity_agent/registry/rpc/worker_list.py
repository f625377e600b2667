"""Builds the responses of ListWorkers and WatchWorkers.

Both yield to the event loop. Other calls may then change the cache, but never mutate a view or its statuses.
"""

import asyncio
import base64
from bisect import bisect_left
from collections import OrderedDict
from time import perf_counter

import msgspec

from capacity_agent.core.errors import InputError
from capacity_agent.core.model.worker_status import WorkerStatus
from capacity_agent.core.pod_reference import PodReference, parse_workload_filter
from capacity_agent.registry.rpc.plugin import Plugin
from capacity_agent.registry.state.cluster_cache import ClusterCache
from capacity_agent.registry.state.node_state import NodeState
from capacity_agent.runtime.async_utils import TimeSlicer
from capacity_agent.wire.decisions import encode_decision
from capacity_agent.wire.v1 import admission_pb2 as pb
from capacity_agent.wire.workers import encode_node, encode_unschedulable_pods, encode_worker

DEFAULT_PAGE_SIZE = 500
MAX_PAGE_SIZE = 5000
MAX_DETAILED_PAGE_SIZE = 10
MAX_PAGE_SECONDS = 1.0  # A response ends early after this much work.
_SLICE_SECONDS = 0.002
_SortKey = tuple[str, str, str]  # node name, worker name, worker key


async def list_workers(
    cluster_cache: ClusterCache, plugin: Plugin, request: pb.ListWorkersRequest
) -> pb.ListWorkersResponse:
    """Return one page of the workers that match `request`, ordered by node and name."""
    page_size = _get_page_size(request)
    start_key = _decode_page_token(request.page_token)
    start_node = start_key[0]
    worker_filter = request.worker
    workload = parse_workload_filter(worker_filter)
    detail = request.detail
    slicer = TimeSlicer(_SLICE_SECONDS, perf_counter)
    response = pb.ListWorkersResponse(unschedulable=_list_unschedulable_pods(cluster_cache, request))
    workers = response.workers
    plugin.collect_expired()
    node_names = [request.node] if request.node else sorted(cluster_cache.nodes)
    for node_name in node_names[bisect_left(node_names, start_node) :]:
        if slicer.is_slice_expired():
            await slicer.yield_to_event_loop()
        node_state = cluster_cache.nodes.get(node_name)
        if node_state is None:
            continue
        view = node_state.view
        excess = node_state.excess
        statuses = _filter_statuses(node_state, worker_filter, workload)
        statuses.sort(key=_get_sort_key)
        if node_name == start_node:
            del statuses[: bisect_left(statuses, start_key, key=_get_sort_key)]
        for index, status in enumerate(statuses):
            if len(workers) == page_size or (workers and slicer.busy_seconds > MAX_PAGE_SECONDS):
                response.next_page_token = _encode_page_token(_get_sort_key(status))
                return response
            if index == 0:
                response.nodes.append(encode_node(view, excess, with_view=detail))
            workers.append(encode_worker(status, plugin.get_worker_fields(status, detail)))
            if detail and (registration := cluster_cache.registrations.get(status.key)):
                workers[-1].decision.CopyFrom(encode_decision(registration.decision))
            if slicer.is_slice_expired():
                await slicer.yield_to_event_loop()
    return response


def _list_unschedulable_pods(
    cluster_cache: ClusterCache, request: pb.ListWorkersRequest
) -> pb.UnschedulablePods | None:
    """Return the unschedulable pods if there are any, and `request` is for the first page and has no filter."""
    if request.page_token or request.node or request.worker:
        return None
    workloads = cluster_cache.slots.workloads.list_unschedulable_workloads()
    return encode_unschedulable_pods(workloads) if workloads else None


def _filter_statuses(node_state: NodeState, worker_filter: str, workload: PodReference | None) -> list[WorkerStatus]:
    """Return the node's workers that have the name or key `worker_filter`, or that belong to `workload`."""
    keys = {uid for uid, pod in node_state.pods.items() if workload.matches(pod)} if workload else ()
    statuses = node_state.statuses.values()
    return [status for status in statuses if worker_filter in ("", status.name, status.key) or status.key in keys]


def _get_page_size(request: pb.ListWorkersRequest) -> int:
    page_size = request.page_size if request.HasField("page_size") else DEFAULT_PAGE_SIZE
    if page_size < 1:
        raise InputError("page_size must be 1 or more")
    return min(page_size, MAX_DETAILED_PAGE_SIZE if request.detail else MAX_PAGE_SIZE)


def _get_sort_key(status: WorkerStatus) -> _SortKey:
    return status.node, status.name, status.key


def _encode_page_token(sort_key: _SortKey) -> str:
    """Encode `sort_key`, which unlike an offset stays valid when workers are added or removed between pages."""
    return base64.urlsafe_b64encode(msgspec.json.encode(sort_key)).decode()


def _decode_page_token(token: str) -> _SortKey:
    if not token:
        return "", "", ""
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(token), type=_SortKey)
    except ValueError:
        raise InputError("page_token must come from the previous response") from None


class Subscription:
    """The state of one WatchWorkers call. A slow client costs a set of node names instead of a queue of events."""

    def __init__(self, cluster_cache: ClusterCache, plugin: Plugin, only_node: str = "") -> None:
        self._cluster_cache = cluster_cache
        self._plugin = plugin
        self._only_node = only_node
        # By node name, the node and the serialized workers that were last sent.
        self._sent_nodes: dict[str, tuple[pb.Node, dict[str, bytes]]] = {}
        self._stale_nodes = OrderedDict.fromkeys([only_node] if only_node else cluster_cache.nodes)
        self._unsent_initial_node_count = len(self._stale_nodes)
        self._has_sent_synced = False
        self._sent_unschedulable = pb.UnschedulablePods()
        self._is_unschedulable_stale = not only_node
        self._changed = asyncio.Event()

    def on_node_changed(self, node_name: str) -> None:
        """Mark `node_name` as stale, unless the subscription is limited to another node."""
        if self._only_node in ("", node_name):
            self._stale_nodes[node_name] = None
            self._changed.set()

    def on_unschedulable_changed(self) -> None:
        """Mark the unschedulable pods as stale, unless the subscription is limited to one node."""
        if not self._only_node:
            self._is_unschedulable_stale = True
            self._changed.set()

    async def get_next_response(self) -> pb.WatchWorkersResponse:
        """Wait until there are changes to send, and return up to one page of them."""
        while True:
            response = await self._build_response()
            has_node_changes = response.workers or response.removed_keys or response.nodes
            if has_node_changes or response.HasField("unschedulable") or not self._has_sent_synced:
                self._has_sent_synced = response.synced
                return response
            if not self._stale_nodes:
                self._changed.clear()
                await self._changed.wait()

    async def _build_response(self) -> pb.WatchWorkersResponse:
        response = pb.WatchWorkersResponse()
        slicer = TimeSlicer(_SLICE_SECONDS, perf_counter)
        included_nodes = set()
        while (
            self._stale_nodes and len(response.workers) < DEFAULT_PAGE_SIZE and slicer.busy_seconds <= MAX_PAGE_SECONDS
        ):
            node_name = next(iter(self._stale_nodes))
            if node_name in included_nodes:  # Otherwise one response could both update and remove a worker.
                break
            included_nodes.add(node_name)
            del self._stale_nodes[node_name]
            self._unsent_initial_node_count -= 1
            await self._add_node_changes(node_name, response, slicer)
            if slicer.is_slice_expired():
                await slicer.yield_to_event_loop()
        response.synced = self._unsent_initial_node_count <= 0
        if self._is_unschedulable_stale:
            self._add_unschedulable_change(response)
        return response

    def _add_unschedulable_change(self, response: pb.WatchWorkersResponse) -> None:
        self._is_unschedulable_stale = False
        unschedulable = encode_unschedulable_pods(self._cluster_cache.slots.workloads.list_unschedulable_workloads())
        if unschedulable != self._sent_unschedulable:
            self._sent_unschedulable = unschedulable
            response.unschedulable.SetInParent()  # An empty value must be sent too.
            response.unschedulable.MergeFrom(unschedulable)

    async def _add_node_changes(self, node_name: str, response: pb.WatchWorkersResponse, slicer: TimeSlicer) -> None:
        node_state = self._cluster_cache.nodes.get(node_name)
        sent_node, sent_workers = self._sent_nodes.pop(node_name, (None, {}))
        current_workers: dict[str, bytes] = {}
        if node_state and node_state.statuses:
            node = encode_node(node_state.view, node_state.excess)
            self._sent_nodes[node_name] = (node, current_workers)
            if node != sent_node:
                response.nodes.append(node)
            for key, status in node_state.statuses.items():
                worker = encode_worker(status, self._plugin.get_worker_fields(status, False))
                current_workers[key] = worker.SerializeToString()
                if current_workers[key] != sent_workers.get(key):
                    response.workers.append(worker)
                if slicer.is_slice_expired():
                    await slicer.yield_to_event_loop()
        response.removed_keys.extend(sent_workers.keys() - current_workers.keys())
