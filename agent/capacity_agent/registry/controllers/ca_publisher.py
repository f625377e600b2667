"""Puts the CA in a ConfigMap in each namespace that has a worker, since a pod can mount none from elsewhere."""

import asyncio
from collections.abc import Mapping

from capacity_agent.core.errors import CapacityError, InputError
from capacity_agent.core.model.pods import Pod
from capacity_agent.kube.client.api_client import APPLY, KubeClient
from capacity_agent.registry.controllers.work_queue import WorkQueue
from capacity_agent.registry.rate_limit import RateLimiter
from capacity_agent.runtime.task_group import open_task_group
from capacity_agent.system.files import read_pem
from capacity_agent.telemetry.log import Log

CONFIG_MAP = "capacity-agent-ca"
MAX_CONCURRENT_WRITES = 2
_POLL_INTERVAL_SECONDS = 0.5


def read_bundle(path: str) -> str:
    """Return the PEM certificates in `path`. Raise InputError if the file also holds a private key."""
    bundle = read_pem(path, "--publish-ca").decode()
    if "PRIVATE KEY" in bundle:
        raise InputError(f"{path} holds a private key, which must not be published; check --publish-ca")
    return bundle


class CaPublisher:
    """Reconciles the ConfigMap of each worker namespace. The queue's keys are namespaces."""

    def __init__(self, *, api: KubeClient, path: str, pods: Mapping[str, Pod], log: Log) -> None:
        self._api = api
        self._path = path
        self._pods = pods
        self._log = log
        self._bundle = read_bundle(path)
        self._published_namespaces: set[str] = set()
        self._write_limit = RateLimiter(per_second=1 / 10, burst=2)
        self._queue: WorkQueue[str] = WorkQueue(
            name="the CA publisher", reconcile=self._reconcile_namespace, worker_count=MAX_CONCURRENT_WRITES, log=log
        )

    def handle_pod(self, pod: Pod) -> None:
        """Queue the namespace of a worker pod. A pod that has not started may be waiting for a deleted ConfigMap."""
        if not pod.selected:
            return
        if not pod.container_ids or pod.namespace not in self._published_namespaces:
            self._queue.add(pod.namespace)

    async def run(self) -> None:
        """Publish the bundle until cancelled, and again whenever its file changes."""
        async with open_task_group() as tasks:
            tasks.create_task(self._queue.run())
            while True:
                self._reload_bundle()
                await asyncio.sleep(_POLL_INTERVAL_SECONDS)

    def _reload_bundle(self) -> None:
        try:
            bundle = read_bundle(self._path)
        except InputError as error:
            self._log_failure(None, error)
            return
        if bundle == self._bundle:
            return
        self._bundle = bundle
        self._published_namespaces.clear()
        for namespace in self._get_worker_namespaces():
            self._queue.add(namespace)

    async def _reconcile_namespace(self, namespace: str) -> float | None:
        if not self._write_limit.try_acquire(namespace):
            return _POLL_INTERVAL_SECONDS
        try:
            await self._apply_config_map(namespace)
        except CapacityError as error:
            self._log_failure(namespace, error)
            if namespace in self._get_worker_namespaces():
                raise
            return None
        self._published_namespaces.add(namespace)
        return None

    def _get_worker_namespaces(self) -> set[str]:
        return {pod.namespace for pod in self._pods.values() if pod.selected}

    def _log_failure(self, namespace: str | None, error: CapacityError) -> None:
        if self._log.should_log((CONFIG_MAP, namespace), 300):
            self._log.write_event("WARNING", "registry.certificate", f"cannot publish the CA: {error}")

    async def _apply_config_map(self, namespace: str) -> None:
        metadata = {"name": CONFIG_MAP, "labels": {"app.kubernetes.io/managed-by": "capacity-agent"}}
        body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"ca.crt": self._bundle}}
        path = f"/api/v1/namespaces/{namespace}/configmaps/{CONFIG_MAP}?fieldManager=capacity-agent&force=true"
        await self._api.send(method="PATCH", path=path, body=body, content_type=APPLY, max_retries=0)
