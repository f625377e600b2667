"""The checks that `rebalance` makes before it changes anything."""

from collections.abc import Iterable

from capacity_agent.core.errors import PermissionDeniedError
from capacity_agent.core.model.pods import Pod
from capacity_agent.core.model.workload_spec import COUNTED_KINDS
from capacity_agent.kube.client.api_client import KubeClient
from capacity_agent.kube.client.errors import ApiError
from capacity_agent.kube.client.permissions import Permission, list_missing_permissions
from capacity_agent.kube.client.pod_removal import evict_pod
from capacity_agent.rebalance.model import Plan

_MAX_PROBED_WORKLOADS = 20


def list_read_permissions(namespace: str, slot_pods: Iterable[Pod]) -> list[Permission]:
    """Return the permissions to read the records of `namespace`, and the workloads of its `slot_pods`."""
    kinds = {pod.workload.kind for pod in slot_pods if pod.workload and pod.namespace == namespace}
    permissions = [Permission("get", "namespaces", namespace=namespace, name=namespace)]
    for kind in sorted(kinds.intersection(COUNTED_KINDS)):
        resource = "replicasets" if kind == "Rollout" else f"{kind.lower()}s"
        permissions.append(Permission("get", resource, "batch" if kind == "Job" else "apps", namespace=namespace))
    return permissions


def list_write_permissions(namespace: str, *, disable_eviction: bool) -> list[Permission]:
    """Return the further permissions that a run without --dry-run needs."""
    permissions = [
        Permission("watch", "nodes"),
        Permission("watch", "pods"),
        Permission("patch", "namespaces", namespace=namespace, name=namespace),
        Permission("delete", "pods", namespace=namespace),
    ]
    if not disable_eviction:
        permissions.append(Permission("create", "pods", subresource="eviction", namespace=namespace))
    return permissions


async def check_permissions(api: KubeClient, permissions: list[Permission]) -> None:
    """Raise PermissionDeniedError, which names each of `permissions` that the caller lacks."""
    async with api:
        missing_permissions = await list_missing_permissions(api, permissions)
    if missing_permissions:
        names = "; ".join(map(str, missing_permissions))
        raise PermissionDeniedError(f"nothing was changed, because these permissions are missing: {names}")


async def list_blocking_budgets(api: KubeClient, plan: Plan) -> list[str]:
    """Try one eviction of each workload as a server-side dry run, and return a message for each budget that refuses."""
    workloads = [workload for workload in plan.workloads if workload.pods_to_evict]
    messages = []
    async with api:
        for workload in workloads[:_MAX_PROBED_WORKLOADS]:
            try:
                await evict_pod(api, workload.pods_to_evict[0], dry_run=True)
            except ApiError as error:
                if message := format_budget_refusal(workload.name, error):
                    messages.append(message)
    return messages


def format_budget_refusal(workload_name: str, error: ApiError) -> str:
    """Return the message for an eviction that a PodDisruptionBudget refused, or "" for any other `error`."""
    cause = error.causes.get("DisruptionBudget")
    if not cause:
        return ""
    return (
        f"{workload_name}: eviction is blocked. {cause.rstrip('.')}. Pods that wait for a slot count as unhealthy. "
        "Relax the budget, or pass --disable-eviction, which ignores budgets but keeps --max-unavailable"
    )
