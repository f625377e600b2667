"""Builds the pods of a Deployment, with or without the sidecar, from the shared builders."""

from tests.support.builders import (
    RUNNING_STATUS,
    build_container,
    build_pod,
    build_sidecar_container,
    set_deployment_owner,
)

EXPORT = {"export": "/run/capacity"}
SET_LIMITS = {"set_limits": "cpu,memory"}
_LIMIT_VARIABLE = {"env": [{"name": "CPUS", "valueFrom": {"resourceFieldRef": {"resource": "limits.cpu"}}}]}


def build_pool_pod(
    name, node="node-a", sidecar=None, *, started=True, reads=False, pool="pool", requests=None, limits=None, **fields
):
    """Return a pod of the Deployment `pool`.

    `sidecar` has the sidecar's settings. If they include `set_limits`, `limits` count as written by the registry.
    With `reads`, the worker reads its CPU limit from the variable $CPUS.
    """
    worker = build_container(requests=requests, limits=limits, **(_LIMIT_VARIABLE if reads else {}))
    pod = build_pod(name, node, containers=[worker], status=RUNNING_STATUS if started else None, **fields)
    if sidecar is not None:
        pod["spec"]["initContainers"] = [build_sidecar_container(**sidecar)]
    is_resized = limits and sidecar and "set_limits" in sidecar
    pod["metadata"]["generation"] = 2 if is_resized else 1
    return set_deployment_owner(pod, pool) if pool else pod


def build_pool_pods(count, nodes=("node-a",), prefix="w", **pod_options):
    """Return `count` pods, assigned to `nodes` round-robin. `pod_options` are those of `build_pool_pod`."""
    return [build_pool_pod(f"{prefix}{index}", nodes[index % len(nodes)], **pod_options) for index in range(count)]
