"""A simulated kubelet for many nodes, which runs on its own thread."""

import asyncio
import ssl
import threading
import traceback
from contextlib import nullcontext
from dataclasses import dataclass, field

import aiohttp
import msgspec
import uvloop

from capacity_agent.core.resources.amounts import RESOURCE_NAMES, ResourcePair
from tests.integration.pod_worker import PodWorker
from tests.integration.status_proxy import serve_status_proxy
from tests.support.apiserver import STRATEGIC_MERGE_PATCH
from tests.support.kubelet import list_volume_requests


@dataclass(slots=True)
class KubeletBehavior:
    """The behavior of the kubelets of one scenario's nodes."""

    simulate_sidecars: bool = False  # run sidecars on the kubelet's thread instead of as processes
    hold_start: bool = False  # start no container, as during a long image pull
    shutdown_seconds: float = 0.3  # how long a worker keeps running after its pod's deletion
    hold_shutdown: bool = False  # keep such workers running, as under a long grace period
    status_delay_seconds: float = 0.1  # from a worker's start until the status update
    resize_outcome: str = "applied"  # or unnoticed, deferred, infeasible or below_usage
    hold_downward_files: bool = False  # do not update the downward API files after a resize
    checked_resources: tuple[str, ...] = RESOURCE_NAMES  # fail the scenario if a node is overcommitted on these


@dataclass(eq=False)
class SimulatedNode:
    """A node, with every worker pod that was ever bound to it."""

    name: str
    allocatable: ResourcePair
    behavior: KubeletBehavior
    pod_history: list[PodWorker] = field(default_factory=list)
    overcommit_errors: list[str] = field(default_factory=list)


class AsyncApiClient:
    """The kubelet's client for the API server."""

    def __init__(self, session):
        self.session = session

    async def call(self, method, path, body=None):
        """Return the decoded response, or None if the object is deleted or another object has its name."""
        headers = {"Content-Type": STRATEGIC_MERGE_PATCH if method == "PATCH" else "application/json"}
        data = msgspec.json.encode(body) if body else None
        async with self.session.request(method, path, data=data, headers=headers) as response:
            content = await response.read()
        if response.status in (404, 409) or (response.status == 422 and b"metadata.uid" in content):
            return None
        assert response.status < 300, content
        return msgspec.json.decode(content)

    async def fetch_volume_files(self, pod, volume):
        """Return the files of `volume` that come from the API server. Waits for required objects to exist."""
        files = {}
        for request in list_volume_requests(pod, volume):
            while not (document := await self.call(request.method, request.path, request.body)):
                if request.optional:
                    break
                await asyncio.sleep(0.2)
            if document:
                files |= request.extract_files(document)
        return files


class Kubelet:
    """Runs a PodWorker for each pod that is bound to one of `nodes` and whose first container is named `worker`.

    With `use_status_proxy`, clients of `client_url` see the pods' whole status, also where the API server drops fields.
    """

    def __init__(self, cluster, sidecar_runtime, *, use_status_proxy):
        self.client_url = cluster.url
        self.nodes = {}
        self.tracebacks = []
        self._cluster = cluster
        self._sidecar_runtime = sidecar_runtime
        self._use_status_proxy = use_status_proxy
        self._connected = asyncio.Event()
        self._pod_workers = {}
        self._tasks = set()
        self._loop = uvloop.new_event_loop()
        self._main_task = self._loop.create_task(self._run())
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def wait_until_connected(self):
        """Wait until the kubelet has a client and `client_url` is final."""
        self._run_coroutine(self._connected.wait())

    def call(self, function, *args):
        """Call `function` on the kubelet's thread, which owns the pods, and return its result."""

        async def call_function():
            return function(*args)

        return self._run_coroutine(call_function())

    def close(self):
        """Stop every sidecar and the thread."""

        async def cancel_main_task():
            self._main_task.cancel()
            await asyncio.wait([self._main_task])

        self._run_coroutine(cancel_main_task())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def _run_coroutine(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    async def _run(self):
        cluster = self._cluster
        connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=cluster.authority.cert), limit=16)
        headers = {"Authorization": f"Bearer {cluster.admin_token}", "Accept-Encoding": "identity"}
        options = {"connector": connector, "headers": headers, "timeout": aiohttp.ClientTimeout()}
        proxy = serve_status_proxy(cluster) if self._use_status_proxy else nullcontext(cluster.url)
        async with (
            aiohttp.ClientSession(cluster.url, read_bufsize=1 << 20, **options) as session,
            self._sidecar_runtime,
            proxy as self.client_url,
        ):
            self._api = AsyncApiClient(session)
            self._start_task(self._watch_pods())
            self._connected.set()
            try:
                await asyncio.Event().wait()
            finally:
                for task in self._tasks:
                    task.cancel()
                await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start_task(self, coroutine):
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task):
        self._tasks.remove(task)
        if not task.cancelled() and task.exception():
            self.tracebacks.append("".join(traceback.format_exception(task.exception())))

    async def _watch_pods(self):
        """The API server closes a watch that falls behind, so resume from the last resourceVersion."""
        resource_version = "0"
        while True:
            query = {"watch": "true", "fieldSelector": "spec.nodeName!=", "resourceVersion": resource_version}
            async with self._api.session.get("/api/v1/pods", params=query) as response:
                async for line in response.content:
                    event = msgspec.json.decode(line)
                    assert event["type"] != "ERROR", event
                    resource_version = event["object"]["metadata"]["resourceVersion"]
                    self._handle_pod(event["object"], deleted=event["type"] == "DELETED")

    def _handle_pod(self, pod, *, deleted):
        """A pod without a worker matters only for its requests, so it is never started."""
        uid = pod["metadata"]["uid"]
        if uid not in self._pod_workers:
            node = self.nodes.get(pod["spec"]["nodeName"])
            if node is None or pod["spec"]["containers"][0]["name"] != "worker":
                return
            pod_worker = PodWorker(pod, node, api=self._api, sidecar_runtime=self._sidecar_runtime)
            self._pod_workers[uid] = pod_worker
            node.pod_history.append(pod_worker)
            self._start_task(pod_worker.run())
        self._pod_workers[uid].update(pod, deleted=deleted)
