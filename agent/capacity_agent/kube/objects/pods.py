"""Parses a pod from Kubernetes' JSON."""

import re
import sys
from collections.abc import Sequence
from functools import lru_cache

from msgspec.structs import replace

from capacity_agent.core.errors import InputError
from capacity_agent.core.messages.log_record import parse_termination_message
from capacity_agent.core.model.container_conventions import find_framework
from capacity_agent.core.model.nodes import SchedulingConstraints
from capacity_agent.core.model.pod_resources import SIDECAR_CONTAINER_NAME, PodResources
from capacity_agent.core.model.pods import (
    ContainerHints,
    PendingResize,
    Pod,
    ResizeState,
    SchedulingState,
    SidecarConfig,
    Workload,
)
from capacity_agent.core.model.selector import Selector
from capacity_agent.core.model.slot_settings import SlotSettings
from capacity_agent.core.model.workload_spec import BUILT_IN_KINDS
from capacity_agent.core.resources.amounts import CPU, MEMORY, NO_RESOURCES, UNSET, ResourcePair, map_resources
from capacity_agent.core.resources.quantity import parse_quantity
from capacity_agent.kube.objects.exported_mounts import find_missing_files
from capacity_agent.kube.objects.managed_fields import WrittenLimits, parse_written_limits
from capacity_agent.kube.objects.pod_resources import parse_pod_resources
from capacity_agent.kube.objects.scheduling_constraints import parse_scheduling_constraints
from capacity_agent.kube.objects.schema import (
    JSON_NULL,
    Annotations,
    ContainerStatus,
    KubeObject,
    Metadata,
    Spec,
    Status,
)
from capacity_agent.kube.objects.sidecar_config import parse_sidecar_config
from capacity_agent.kube.objects.slot_settings import parse_slot_settings

_SUBSTRATE_LABEL = "ate.dev/worker-pool"
_TEMPLATE_HASH_LABEL = "pod-template-hash"
_ROLLOUT_HASH_LABEL = "rollouts-pod-template-hash"
_POOL_LABELS = (_SUBSTRATE_LABEL, "ray.io/group", "skypilot-cluster")
_NAMING_LABELS = (*_POOL_LABELS, "app", "app.kubernetes.io/name", "k8s-app", "component", "name", "job-name")
_PROVISIONED_PATTERN = re.compile(r"([0-9]{1,4}(?:\.[0-9]{1,3})?)vCPU ([0-9]{1,4}(?:\.[0-9]{1,3})?)GB")
_SPREAD_FAILURE_PATTERN = re.compile(r"topology spread constraints(?! \(missing required label\))")
_FARGATE_RESERVED_BYTES = 256 << 20  # for the kubelet, kube-proxy and containerd
_NO_SPEC = Spec()
_NO_STATUS = Status()
_NO_ANNOTATIONS = Annotations()
_NO_CONSTRAINTS = SchedulingConstraints()


def get_pod_key(item: KubeObject) -> str:
    """Return a pod's UID, or "namespace/name" if the object has no UID."""
    return item.metadata.uid or f"{item.metadata.namespace}/{item.metadata.name}"


def parse_pod(item: KubeObject, selectors: Sequence[Selector]) -> Pod | None:
    """Parse a pod, which is `selected` if any of `selectors` matches. Return None if it has succeeded or failed."""
    metadata = item.metadata
    spec = item.spec or _NO_SPEC
    status = item.status or _NO_STATUS
    if status.phase in ("Succeeded", "Failed"):
        return None
    labels = metadata.labels or {}
    annotations = metadata.annotations or _NO_ANNOTATIONS
    pending_resize = _parse_pending_resize(metadata, status)
    resize_infeasible = pending_resize is not None and pending_resize.state is ResizeState.INFEASIBLE
    sidecar, initial_limits = _find_sidecar(spec, annotations)
    written_limits = _find_written_limits(metadata, spec, sidecar=sidecar, initial_limits=initial_limits)
    error = item.error
    try:
        resources = parse_pod_resources(spec, status, infeasible=resize_infeasible, written=written_limits)
    except InputError as input_error:
        resources = PodResources()
        error = error or str(input_error)
    started = any(map(_has_started, status.container_statuses)) if status.container_statuses else None
    workload = _find_workload(metadata, labels)
    selected = any(selector.matches(labels) for selector in selectors)
    needs_resource_version = workload and (selected or sidecar) and not started
    slot_settings = parse_slot_settings(spec, workload, labels=labels, annotations=annotations)
    return Pod(
        uid=get_pod_key(item),
        namespace=sys.intern(metadata.namespace),
        name=metadata.name,
        node=sys.intern(spec.node_name or ""),
        resources=resources,
        selected=selected,
        terminating=metadata.deletion_timestamp is not None,
        pool_name=sys.intern(_get_pool_name(metadata, labels)),
        suggested_selector=sys.intern(_suggest_selector(labels)),
        container_hints=_build_container_hints(annotations, find_framework(labels)),
        container_ids=_get_container_ids(status),
        error=f"pod {metadata.namespace}/{metadata.name}: {error}" if error else "",
        started=started,
        sidecar=sidecar,
        workload=workload,
        revision=sys.intern(_get_revision(labels)),
        scheduling_constraints=_get_scheduling_constraints(spec, workload),
        scheduling_state=None if spec.node_name else _parse_scheduling_state(status, slot_settings),
        slot_settings=slot_settings,
        machine_capacity=_parse_fargate_capacity(annotations.provisioned) if annotations.provisioned else None,
        termination_message_share=_parse_termination_share(status) if sidecar and sidecar.once else UNSET,
        pending_resize=pending_resize,
        resource_version=metadata.resource_version if needs_resource_version else "",
        runtime_class=sys.intern(spec.runtime_class_name or ""),
    )


def is_pod_ready(item: KubeObject) -> bool:
    """Return whether a pod has the condition Ready."""
    conditions = (item.status or _NO_STATUS).conditions or ()
    return any(condition.type == "Ready" and condition.status == "True" for condition in conditions)


def _parse_pending_resize(metadata: Metadata, status: Status) -> PendingResize | None:
    """Return the resize that the kubelet has not applied, or None."""
    for condition in status.conditions or ():
        if condition.type == "PodResizePending":
            state = ResizeState.INFEASIBLE if condition.reason == "Infeasible" else ResizeState.DEFERRED
            return PendingResize(state=state, reason=condition.reason, message=condition.message)
    if 0 < status.observed_generation < metadata.generation:
        return PendingResize(ResizeState.UNOBSERVED)
    return None


def _find_sidecar(spec: Spec, annotations: Annotations) -> tuple[SidecarConfig | None, ResourcePair[bool]]:
    """Return the sidecar's settings (None if the pod has no sidecar), and the worker's limits at pod creation."""
    for container in (spec.init_containers or ()) + (spec.containers or ()):
        if container.name != SIDECAR_CONTAINER_NAME:
            continue
        config, initial_limits = parse_sidecar_config(bytes(container.args), bytes(container.env), annotations)
        missing_files = find_missing_files(spec, config.exported_paths) if config.policy.exports else ()
        if missing_files:
            config = replace(config, missing_files=missing_files)
        return config, initial_limits
    return None, NO_RESOURCES


def _find_written_limits(
    metadata: Metadata, spec: Spec, *, sidecar: SidecarConfig | None, initial_limits: ResourcePair[bool]
) -> WrittenLimits:
    if metadata.generation == 1:  # The spec is unchanged since creation.
        return ()
    if metadata.managed_fields != JSON_NULL:
        return parse_written_limits(bytes(metadata.managed_fields))
    if not (sidecar and metadata.generation and spec.containers):
        return ()
    # kubectl omits managedFields from a dump. There, a limit is attributed to the registry if --set-limits requests
    # it and the pod was created without it.
    container_name = (metadata.annotations or _NO_ANNOTATIONS).container or spec.containers[0].name
    written = map_resources(lambda resource: sidecar.policy.set_limits[resource] and not initial_limits[resource])
    return ((container_name, written),)


def _get_container_ids(status: Status) -> tuple[tuple[str, str], ...]:
    """Return the name of each created container, and its ID without the runtime prefix."""
    statuses = (status.container_statuses or ()) + (status.init_container_statuses or ())
    return tuple([(entry.name, entry.container_id.rpartition("/")[2]) for entry in statuses if entry.container_id])


def _get_scheduling_constraints(spec: Spec, workload: Workload | None) -> SchedulingConstraints:
    if workload and workload.kind == "DaemonSet":  # Each pod of a DaemonSet has an affinity for one node.
        return _NO_CONSTRAINTS
    return parse_scheduling_constraints(bytes(spec.node_selector), bytes(spec.affinity), bytes(spec.tolerations))


def _parse_scheduling_state(status: Status, slot_settings: SlotSettings) -> SchedulingState | None:
    for condition in status.conditions or ():
        if condition.reason == "SchedulingGated":
            return SchedulingState.GATED
        if condition.reason == "Unschedulable":
            return _parse_unschedulable_message(condition.message or "", slot_settings)
    return None


def _parse_unschedulable_message(message: str, slot_settings: SlotSettings) -> SchedulingState:
    """Return the cause in the scheduler's `message`, which names the first filter that rejected each node.

    Taints, node affinity, requests and volumes are filtered before topology spread. The text after "preemption:"
    describes the nodes without their lower-priority pods.
    """
    filter_results = message.partition("preemption:")[0]
    if not (slot_settings.cap and _SPREAD_FAILURE_PATTERN.search(filter_results)):
        return SchedulingState.UNSCHEDULABLE
    return SchedulingState.SPREAD if slot_settings.has_other_hard_spread else SchedulingState.NO_SLOT


def _get_revision(labels: dict[str, str]) -> str:
    return (
        labels.get(_TEMPLATE_HASH_LABEL)
        or labels.get(_ROLLOUT_HASH_LABEL)
        or labels.get("controller-revision-hash", "")
    )


def _has_started(status: ContainerStatus) -> bool:
    if status.container_id or status.restart_count:
        return True
    return any(state.running or state.terminated for state in (status.state, status.last_state) if state)


def _parse_termination_share(status: Status) -> ResourcePair[int | None]:
    """Return the fixed share in the termination message of a sidecar that exited with code 0, or UNSET."""
    for container_status in status.init_container_statuses or ():
        if container_status.name != SIDECAR_CONTAINER_NAME:
            continue
        for state in (container_status.state, container_status.last_state):
            if state and state.terminated and not state.terminated.exit_code:
                return parse_termination_message(state.terminated.message)
    return UNSET


def _parse_fargate_capacity(text: str) -> ResourcePair[int] | None:
    """Return the usable capacity in Fargate's CapacityProvisioned annotation, whose GB are GiB, or None if invalid."""
    match = _PROVISIONED_PATTERN.fullmatch(text.strip())
    if not match:
        return None
    memory_bytes = parse_quantity(f"{match[2]}Gi", MEMORY) - _FARGATE_RESERVED_BYTES
    capacity = ResourcePair(parse_quantity(match[1], CPU), memory_bytes)
    return capacity if min(capacity) > 0 else None


def _find_workload(metadata: Metadata, labels: dict[str, str]) -> Workload | None:
    for owner in metadata.owner_references or ():
        if owner.controller:
            return _build_workload(
                api_version=owner.api_version,
                kind=owner.kind,
                namespace=metadata.namespace,
                name=owner.name,
                template_hash=labels.get(_TEMPLATE_HASH_LABEL),
                rollout_hash=labels.get(_ROLLOUT_HASH_LABEL),
            )
    return None


@lru_cache(maxsize=4096)
def _build_workload(
    *, api_version: str, kind: str, namespace: str, name: str, template_hash: str | None, rollout_hash: str | None
) -> Workload:
    if kind in BUILT_IN_KINDS and api_version not in ("apps/v1", "batch/v1", ""):
        kind += "." + api_version.partition("/")[0]  # the same kind name in another API group, such as Volcano's Job
    # A Deployment names each ReplicaSet after itself and the template's hash.
    if kind == "ReplicaSet" and template_hash and name.endswith(f"-{template_hash}"):
        return Workload("Deployment", namespace, name.removesuffix(f"-{template_hash}"))
    if kind == "ReplicaSet" and rollout_hash and name.endswith(f"-{rollout_hash}"):
        return Workload("Rollout", namespace, name.removesuffix(f"-{rollout_hash}"))
    return Workload(kind, namespace, name)


@lru_cache(maxsize=4096)
def _build_container_hints(annotations: Annotations, framework: str) -> ContainerHints:
    return ContainerHints(
        annotated_name=annotations.container,
        reason=annotations.container_reason,
        primary_name=annotations.primary,
        default_name=annotations.default,
        framework=framework,
    )


def _get_pool_name(metadata: Metadata, labels: dict[str, str]) -> str:
    for label in _POOL_LABELS:
        if label in labels:
            return labels[label]
    if metadata.owner_references:
        return metadata.owner_references[0].name.removesuffix(f"-{labels.get('pod-template-hash')}")
    return ""


def _suggest_selector(labels: dict[str, str]) -> str:
    for label in _NAMING_LABELS:
        if label in labels:
            return f"{label}={labels[label]}"
    return ""
