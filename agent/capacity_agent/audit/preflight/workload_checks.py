"""The checks of one workload against the cluster's features, its network, its autoscaler and its memory usage."""

import math
from collections.abc import Iterator, Mapping, Sequence

from capacity_agent.audit.network_audit import BlockedRoute
from capacity_agent.audit.preflight.model import Check, Finding
from capacity_agent.audit.preflight.plan import PlannedPod, WorkloadPlan
from capacity_agent.core.formatting import format_count
from capacity_agent.core.messages.slot_messages import format_full_remedy, format_slots_per_node
from capacity_agent.core.model.decision import Reason
from capacity_agent.core.model.pods import Workload
from capacity_agent.core.resources.amounts import MEMORY, RESOURCE_NAMES, RESOURCES, format_quantity
from capacity_agent.kube.objects.injection import AdmittedPod, parse_amount
from capacity_agent.kube.objects.namespace_policies import Autoscaler, PodMetrics
from capacity_agent.kube.objects.preflight_inputs import PreflightInputs

_EXPORT_FIX = 'deliver the share in files, with the annotation capacity-agent/export: "true" in place of set-limits'
_MAX_NAMED_PODS = 3
# The first minor versions of Kubernetes that can resize each kind of pod by default.
_RESIZE_VERSION = 33
_JOB_MEMORY_RESIZE_VERSION = 34
_POD_LEVEL_RESIZE_VERSION = 36


def check_injection(plan: WorkloadPlan, inputs: PreflightInputs) -> Iterator[Finding]:
    """Yield a finding if a pod lacks the sidecar, and the cluster cannot inject it."""
    if inputs.supports_injection is False and any(pod.current.sidecar is None for pod in plan.pods):
        yield Finding(
            Check.INJECTION,
            f"{_format_cluster(inputs)} does not serve MutatingAdmissionPolicy, so the label injects no sidecar",
            "upgrade to Kubernetes 1.36, enable the feature gate MutatingAdmissionPolicy and its v1beta1 API on "
            "1.34 or 1.35, or add the sidecar with kustomize",
        )


def check_resize(plan: WorkloadPlan, inputs: PreflightInputs) -> Iterator[Finding]:
    """Yield a finding if the registry would set limits on a pod that the cluster cannot resize."""
    resized = [(pod, admitted) for pod, admitted in plan.replacements if any(map(pod.get_new_limit, RESOURCES))]
    if not resized:
        return
    subject, required_version = _get_resize_requirement(*resized[0])
    if inputs.minor_version is not None and inputs.minor_version < required_version:
        fix = f"upgrade to Kubernetes 1.{required_version}"
    elif inputs.supports_resize is False:
        fix = "enable the feature gate InPlacePodVerticalScaling"
    else:
        return
    cause = f"{_format_cluster(inputs)} cannot resize {subject}, so the worker would get no limits and not start"
    yield Finding(Check.RESIZE, cause, f"{fix}, or {_EXPORT_FIX}")


def _get_resize_requirement(pod: PlannedPod, admitted: AdmittedPod) -> tuple[str, int]:
    if any(admitted.pod_level.requests) or any(admitted.pod_level.limits):
        return "a pod that has pod-level resources", _POD_LEVEL_RESIZE_VERSION
    workload = pod.current.workload
    if workload and workload.kind == "Job" and pod.get_new_limit(MEMORY):
        return "the memory of a Job's pod", _JOB_MEMORY_RESIZE_VERSION
    return "pods", _RESIZE_VERSION


def _format_cluster(inputs: PreflightInputs) -> str:
    return f"this cluster (Kubernetes 1.{inputs.minor_version})" if inputs.minor_version else "this cluster"


def check_network(plan: WorkloadPlan, routes: Sequence[BlockedRoute]) -> Iterator[Finding]:
    """Yield a finding for each of `routes` that blocks a pod of `plan`."""
    for route in routes:
        if any(pod.current.uid in route.workers for pod in plan.pods):
            policies = ", ".join(f"{route.namespace}/{name}" for name in sorted(route.blocking_policies))
            targets = " and ".join(sorted(route.targets))
            yield Finding(
                Check.NETWORK_POLICY,
                f"NetworkPolicy {policies} denies the sidecar's connection to {targets}",
                f"apply the {route.direction.lower()} policy that this audit prints for namespace {route.namespace}",
            )


def check_share(plan: WorkloadPlan) -> Iterator[Finding]:
    """Yield a finding if a new pod would be refused, would find no slot on any node, or would keep a useless limit."""
    unserved_pods = [pod for pod, _ in plan.replacements if pod.share is None]
    if refused := [pod.decision for pod in unserved_pods if pod.decision.reason is not Reason.NO_SLOT]:
        yield Finding(Check.SHARE, refused[0].cause, refused[0].remedy or "correct that object")
    elif unserved_pods and len(plan.pods) > plan.available_slot_count:
        cause = f"it has {format_count(len(plan.pods), 'pod')}, but {_format_available_slots(plan)}"
        yield Finding(Check.SHARE, cause, format_full_remedy(plan.namespace, plan.workload))
    elif len(unserved_pods) == len(plan.pods):
        yield Finding(Check.SHARE, unserved_pods[0].decision.cause, unserved_pods[0].decision.remedy)
    decisions = [pod.decision.resources for pod, _ in plan.replacements if not pod.policy.exports]
    for resource in RESOURCES:
        if any(pair and pair[resource].node_wide and pair[resource].limit for pair in decisions):
            name = RESOURCE_NAMES[resource]
            cause = f"its {name} limit is as large as the node, and the registry never replaces a limit"
            yield Finding(Check.SHARE, cause, f"remove resources.limits.{name} from the worker's container")


def _format_available_slots(plan: WorkloadPlan) -> str:
    slots = format_count(plan.available_slot_count, "slot")
    nodes = format_count(len(plan.other_pod_counts), "node")
    return f"only {slots} on {nodes} ({format_slots_per_node(plan.slot_count)})"


def check_autoscalers(
    plan: WorkloadPlan, autoscalers: Sequence[Autoscaler], *, owner: Workload | None
) -> Iterator[Finding]:
    """Yield a finding for each autoscaler of the workload, or of its `owner`, whose maximum exceeds the slots."""
    if plan.group is None or not plan.slot_count or plan.group.settings.overcommits:
        return
    for autoscaler in autoscalers:
        max_replicas = autoscaler.spec.max_replicas
        if autoscaler.target not in (plan.workload, owner) or max_replicas <= plan.available_slot_count:
            continue
        pod_count = max_replicas + plan.required_surge + sum(plan.other_pod_counts)
        slot_count = math.ceil(pod_count / max(1, len(plan.other_pod_counts)))
        if plan.group.derivation and plan.replacements:
            count_fix = f'set the annotation capacity-agent/workers-per-node: "{slot_count}"'
        else:
            count_fix = f"run `capacity-agent rebalance -n {plan.namespace} --workers-per-node {slot_count}`"
        yield Finding(
            Check.AUTOSCALER,
            f"HorizontalPodAutoscaler {autoscaler.metadata.name} scales it to {max_replicas:,} pods, but it has "
            f"{_format_available_slots(plan)}, so the others would be unschedulable",
            f"{count_fix}, which makes the shares smaller; or lower maxReplicas; or let a node autoscaler add nodes",
        )


def check_memory_usage(plan: WorkloadPlan, pod_metrics: Mapping[str, PodMetrics]) -> Iterator[Finding]:
    """Yield a finding if a worker now uses more memory than the limit that the registry would set."""
    excesses = []
    for pod, admitted in plan.replacements:
        limit = pod.get_new_limit(MEMORY)
        usage = _get_memory_usage(pod_metrics.get(pod.current.name), admitted.worker_name)
        if 0 < limit < usage:
            excesses.append((usage, limit, pod.current.name))
    if not excesses:
        return
    examples = ", ".join(
        f"{name} uses {format_quantity(MEMORY, usage)} of {format_quantity(MEMORY, limit)}"
        for usage, limit, name in sorted(excesses, reverse=True)[:_MAX_NAMED_PODS]
    )
    yield Finding(
        Check.MEMORY_USAGE,
        f"{format_count(len(excesses), 'worker')} would be OOM-killed, using more memory than the share: {examples}",
        "run fewer workers on each node, or limit only CPU with the annotation capacity-agent/set-limits: cpu",
    )


def _get_memory_usage(metrics: PodMetrics | None, container_name: str) -> int:
    containers = (metrics and metrics.containers) or ()
    return sum(parse_amount(entry.usage, MEMORY) or 0 for entry in containers if entry.name == container_name)
