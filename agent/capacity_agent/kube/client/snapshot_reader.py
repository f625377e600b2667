"""Reads a snapshot of a live cluster: its nodes, its pods and their workloads."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from urllib.parse import quote

from msgspec.structs import replace

from capacity_agent.core.errors import InputError
from capacity_agent.core.model.pods import Pod, Workload
from capacity_agent.core.model.selector import Selector
from capacity_agent.core.model.snapshot import Snapshot
from capacity_agent.core.model.workload_spec import COUNTED_KINDS
from capacity_agent.kube.client.api_client import KubeClient
from capacity_agent.kube.client.errors import DeniedError, NotFoundError
from capacity_agent.kube.client.list_watch import Progress, build_node_list_watch, build_pod_list_watch, list_objects
from capacity_agent.kube.client.slot_records import read_slot_records
from capacity_agent.kube.client.workload_reader import read_workload_spec
from capacity_agent.kube.objects.pods import parse_pod
from capacity_agent.kube.objects.schema import KubeObject, decode_object
from capacity_agent.runtime.task_group import open_task_group

_MAX_CONCURRENT_REQUESTS = 8


def read_cluster_snapshot(
    api: KubeClient,
    selectors: Sequence[Selector],
    *,
    progress: Progress,
    on_pod: Callable[[str, Pod, KubeObject], None],
) -> Snapshot:
    """Read all nodes and pods, and call `on_pod` with each pod's key, the pod and its decoded object."""

    def convert_pod(item: KubeObject, _: object) -> Pod | None:
        pod = parse_pod(item, selectors)
        if pod:
            on_pod(pod.uid, pod, item)
        return pod

    async def read_snapshot() -> Snapshot:
        pod_list_watch = replace(build_pod_list_watch(selectors), convert=convert_pod)
        async with api:
            nodes, _ = await list_objects(api, build_node_list_watch(), progress=progress)
            pods, _ = await list_objects(api, pod_list_watch, progress=progress)
            return Snapshot(nodes, pods)

    return asyncio.run(read_snapshot())


def read_node_snapshot(api: KubeClient, selectors: Sequence[Selector], *, namespace: str, name: str) -> Snapshot:
    """Read the pod `namespace`/`name`, its node and that node's other pods. The snapshot is empty if it is missing."""

    async def read_snapshot() -> Snapshot:
        async with api:
            path = f"/api/v1/namespaces/{quote(namespace, '')}/pods/{quote(name, '')}"
            item = api.decode_response(decode_object, await api.send("GET", path))
            pod = parse_pod(item, selectors)
            if pod is None or not pod.node:
                return Snapshot({}, {pod.uid: pod} if pod else {})
            nodes, _ = await list_objects(api, build_node_list_watch(f"metadata.name={pod.node}"))
            pod_list_watch = build_pod_list_watch(selectors, f"spec.nodeName={pod.node}")
            pods, _ = await list_objects(api, pod_list_watch, not_older_than=item.metadata.resource_version)
            return Snapshot(nodes, pods)

    try:
        return asyncio.run(read_snapshot())
    except NotFoundError:
        return Snapshot({}, {})


def read_namespace_pods(api: KubeClient, selectors: Sequence[Selector], namespace: str) -> list[Pod]:
    """Read the pending and running pods of `namespace`."""

    async def read_pods() -> list[Pod]:
        async with api:
            pods, _ = await list_objects(api, build_pod_list_watch(selectors, f"metadata.namespace={namespace}"))
            return list(pods.values())

    return asyncio.run(read_pods())


def add_slot_inputs(
    api: KubeClient, snapshot: Snapshot, slot_pods: Sequence[Pod], *, selectors: Sequence[Selector] | None = None
) -> None:
    """Add to `snapshot` the slot records of the namespaces of `slot_pods`, and the specs of their workloads.

    Pass `selectors` for a snapshot of one node: all nodes, and the pods of those namespaces, are added first.
    """
    namespaces = sorted({pod.namespace for pod in slot_pods})
    semaphore = asyncio.Semaphore(_MAX_CONCURRENT_REQUESTS)

    async def add_records(namespace: str) -> None:
        async with semaphore:
            with suppress(DeniedError, NotFoundError):  # The counts are then taken from the pods' caps, or derived.
                snapshot.slot_records[namespace] = await read_slot_records(api, namespace)

    async def add_spec(workload: Workload, revision: str) -> None:
        async with semaphore:
            with suppress(DeniedError, InputError):  # The spec is then inferred from the workload's pods.
                if spec := await read_workload_spec(api, workload, revision):
                    snapshot.workload_specs[workload] = spec

    async def read_inputs() -> None:
        async with api, open_task_group() as tasks:
            pods = list(slot_pods)
            if selectors is not None:
                await _add_other_nodes(api, snapshot, namespaces=namespaces, selectors=selectors)
                pods += [pod for pod in snapshot.pods.values() if pod.sidecar and pod.namespace in namespaces]
            for namespace in namespaces:
                tasks.create_task(add_records(namespace))
            revisions = {pod.workload: pod.revision for pod in pods if pod.workload}
            for workload, revision in revisions.items():
                if workload.kind in COUNTED_KINDS:
                    tasks.create_task(add_spec(workload, revision))

    if slot_pods:
        asyncio.run(read_inputs())


async def _add_other_nodes(
    api: KubeClient, snapshot: Snapshot, *, namespaces: Sequence[str], selectors: Sequence[Selector]
) -> None:
    known_nodes = set(snapshot.nodes)
    nodes, _ = await list_objects(api, build_node_list_watch())
    snapshot.nodes = nodes | snapshot.nodes
    for namespace in namespaces:
        pods, _ = await list_objects(api, build_pod_list_watch(selectors, f"metadata.namespace={namespace}"))
        # The pods of `known_nodes` are not updated, so that they remain from one resource version.
        snapshot.pods |= {key: pod for key, pod in pods.items() if pod.node not in known_nodes}
