"""Evicts and deletes pods."""

from urllib.parse import quote

from capacity_agent.core.model.pods import Pod
from capacity_agent.kube.client.api_client import KubeClient


async def evict_pod(api: KubeClient, pod: Pod, *, dry_run: bool = False) -> None:
    """Evict `pod`. Raise an ApiError with the cause DisruptionBudget if a budget forbids it."""
    body = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name, "namespace": pod.namespace},
        "deleteOptions": {"preconditions": {"uid": pod.uid}},
    }
    query = "?dryRun=All" if dry_run else ""
    await api.send("POST", f"{_get_pod_path(pod)}/eviction{query}", body, max_retries=0)


async def delete_pod(api: KubeClient, pod: Pod) -> None:
    """Delete `pod`. If it had not started, raise an ApiError with status 409 if it has changed since it was read."""
    preconditions = {"uid": pod.uid}
    if pod.resource_version:
        preconditions["resourceVersion"] = pod.resource_version
    await api.send("DELETE", _get_pod_path(pod), {"preconditions": preconditions}, max_retries=0)


def _get_pod_path(pod: Pod) -> str:
    return f"/api/v1/namespaces/{quote(pod.namespace, '')}/pods/{quote(pod.name, '')}"
