"""Reads the spec of a workload from the API server."""

from contextlib import suppress

from capacity_agent.core.model.pods import Workload
from capacity_agent.core.model.workload_spec import WorkloadSpec
from capacity_agent.kube.client.api_client import DEFAULT_MAX_RETRIES, KubeClient
from capacity_agent.kube.client.errors import NotFoundError
from capacity_agent.kube.objects.workloads import get_workload_path, list_spec_sources, parse_workload_spec


async def read_workload_spec(
    api: KubeClient, workload: Workload, revision: str, *, max_retries: int = DEFAULT_MAX_RETRIES
) -> WorkloadSpec | None:
    """Return the spec of `workload`, one of whose pods has `revision`, or None if it is deleted."""
    for source in list_spec_sources(workload, revision):
        with suppress(NotFoundError):
            response = await api.send("GET", get_workload_path(source), max_retries=max_retries)
            return parse_workload_spec(source.kind, response)
    return None
