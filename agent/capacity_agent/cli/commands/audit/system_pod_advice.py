"""The audit's advice for daemons and system pods, which are sized from their usage and not from their node."""

import shlex
from collections.abc import Sequence

from capacity_agent.cli.terminal import TextBuffer
from capacity_agent.core.model.pods import Pod
from capacity_agent.core.model.system_pods import is_injectable
from capacity_agent.core.resources.amounts import RESOURCE_NAMES, RESOURCES


def add_system_pod_advice(buffer: TextBuffer, pods: Sequence[Pod]) -> None:
    """Append the remedy for `pods`, which are system pods of one pool."""
    pod = pods[0]
    containers = [container for member in pods for container in member.resources.containers]
    # A limit that nothing reads is not needed, and a CPU limit would throttle a daemon such as a network plugin.
    read_resources = [
        resource for resource in RESOURCES if any(container.limit_references[resource] for container in containers)
    ]
    limits = " and ".join(f"resources.limits.{RESOURCE_NAMES[resource]}" for resource in read_resources or RESOURCES)
    owner = pod.workload or f"pod {pod.namespaced_name}"
    location = f"in {owner}, or in the chart or operator that manages it"
    if pod.workload and pod.workload.kind == "Node":
        location = "in the static pod's manifest on each node"
    remedy = (
        f"It serves the node or the cluster, so a share of the node is not its size. Set {limits} well above its peak "
        f"usage, {location}. Set the request to its usual usage, since a missing one equals the limit."
    )
    if read_resources:
        remedy += " To leave it unlimited, replace the resourceFieldRef with a fixed value instead."
    buffer.add_paragraph(f"{remedy} To measure it:", indent="  ")
    target = ["-l", pod.suggested_selector] if pod.suggested_selector else [pod.name]
    buffer.add_line("    " + shlex.join(["kubectl", "top", "pod", "-n", pod.namespace, *target, "--containers"]))
    if is_injectable(pod):
        buffer.add_paragraph(
            "If it is a worker that should use the rest of its node, give its pod template the label "
            'capacity-agent/inject: "true" and the annotation capacity-agent/set-limits: "cpu,memory".',
            indent="  ",
        )
