"""Predicts the pod that admission creates from a running pod's spec: with LimitRange defaults and the sidecar."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from capacity_agent.core.errors import InputError
from capacity_agent.core.model.pod_resources import SIDECAR_CONTAINER_NAME
from capacity_agent.core.model.pods import CONTAINER_ANNOTATION, Pod, infer_worker_container
from capacity_agent.core.model.sidecar_settings import (
    ANNOTATED_FLAGS,
    ANNOTATION_PREFIX,
    VARIABLE_PREFIX,
    parse_settings,
)
from capacity_agent.core.resources.amounts import RESOURCE_NAMES, RESOURCES, Resource, ResourcePair, map_resources
from capacity_agent.core.resources.quantity import parse_quantity
from capacity_agent.kube.objects.namespace_policies import LimitRangeItem, NamespacePolicies, Quantities
from capacity_agent.kube.objects.pods import parse_pod
from capacity_agent.kube.objects.schema import decode_object

# A test compares these with deploy/source/sidecar.yaml.
DEFAULT_SIDECAR_REQUESTS = {"cpu": "5m", "memory": "64Mi"}
SIDECAR_LIMITS = {"cpu": "100m", "memory": "96Mi"}
_Manifest = dict[str, Any]


class ContainerResources(Struct, frozen=True):
    """The `resources` of a container or a pod, in millicores and bytes. An unset value is None."""

    requests: ResourcePair[int | None]
    limits: ResourcePair[int | None]


class AdmittedPod(Struct, frozen=True):
    """A new pod after mutating admission, and before the registry sets its limits."""

    pod: Pod
    worker_name: str
    containers: Mapping[str, ContainerResources]  # by name, with the init containers
    pod_level: ContainerResources
    quota_scopes: Mapping[str, str]  # Only the scope PriorityClass has a value.


def predict_admitted_pod(
    pod: Pod, data: bytes, *, policies: NamespacePolicies, sidecar_requests: Quantities, container_flag: str
) -> AdmittedPod:
    """Return the pod that replaces `pod`, whose JSON is `data`, once its workload has the injection label.

    Raise InputError if it has an invalid quantity.
    """
    manifest = msgspec.json.decode(data)
    manifest.pop("status", None)
    spec = manifest["spec"]
    ranges = [item for limit_range in policies.limit_ranges for item in limit_range.list_items("Container")]
    worker = infer_worker_container(pod, container_flag or _get_namespace_container(pod, policies))
    if worker is None:
        raise InputError(f"pod {pod.namespaced_name} has no worker container")
    _apply_defaults(spec, ranges)
    if pod.sidecar is None:
        _add_metadata(manifest["metadata"], pod, worker_name=worker.name, defaults=policies.annotations)
        sidecar = _build_sidecar(manifest, worker.name, default_requests=sidecar_requests, ranges=ranges)
        spec["initContainers"] = [sidecar, *spec.get("initContainers", ())]
        _apply_defaults(spec, ranges)
    admitted_pod = parse_pod(decode_object(msgspec.json.encode(manifest)), ())
    assert admitted_pod is not None  # It has no phase.
    return AdmittedPod(
        pod=admitted_pod,
        worker_name=worker.name,
        containers={container["name"]: _parse_resources(container) for container in _list_containers(spec)},
        pod_level=_parse_resources(spec),
        quota_scopes=_get_quota_scopes(spec),
    )


def parse_amount(quantities: Quantities, resource: Resource) -> int | None:
    """Return the entry of `resource` in `quantities` in millicores or bytes, or None if there is none."""
    text = quantities.get(RESOURCE_NAMES[resource])
    return None if text is None else parse_quantity(text, resource)


def _get_namespace_container(pod: Pod, policies: NamespacePolicies) -> str:
    name = policies.annotations.get(CONTAINER_ANNOTATION, "")
    return name if any(container.name == name for container in pod.resources.containers) else ""


def _list_containers(spec: _Manifest) -> list[_Manifest]:
    return [*spec.get("initContainers", ()), *spec["containers"]]


def _apply_defaults(spec: _Manifest, ranges: list[LimitRangeItem]) -> None:
    for container in _list_containers(spec):
        resources = container.setdefault("resources", {})
        for item in ranges:
            resources["limits"] = {**item.default, **resources.get("limits", {})}
            resources["requests"] = {**item.default_request, **resources.get("requests", {})}


def _add_metadata(metadata: _Manifest, pod: Pod, *, worker_name: str, defaults: Mapping[str, str]) -> None:
    settings = {key: value for key, value in defaults.items() if key.startswith(ANNOTATION_PREFIX)}
    metadata["annotations"] = settings | metadata.get("annotations", {}) | {CONTAINER_ANNOTATION: worker_name}
    if workload_key := pod.slot_settings.workload_key:
        metadata.setdefault("labels", {})["capacity-agent/workload"] = workload_key


def _build_sidecar(
    manifest: _Manifest, worker_name: str, *, default_requests: Quantities, ranges: list[LimitRangeItem]
) -> _Manifest:
    spec = manifest["spec"]
    annotations = manifest["metadata"]["annotations"]

    def get_setting(name: str) -> str:
        return str(annotations.get(ANNOTATION_PREFIX + name, ""))

    variables = {flag.upper().replace("-", "_"): get_setting(flag) for flag in ANNOTATED_FLAGS}
    if _parse_switch(get_setting("export"), default=False):
        variables["EXPORT"] = "/run/capacity"
    runs_once = _parse_switch(get_setting("once"), default=spec.get("restartPolicy", "Always") != "Always")
    (worker,) = (container for container in _list_containers(spec) if container["name"] == worker_name)
    worker_limits = _parse_resources(worker).limits
    pod_level = _parse_resources(spec)
    requests = {}
    limits = {}
    for resource in RESOURCES:
        name = RESOURCE_NAMES[resource]
        if pod_level.requests[resource] is not None or pod_level.limits[resource] is not None:
            continue
        sizes = [get_setting(f"sidecar-{name}") or default_requests[name]]
        sizes += [item.min[name] for item in ranges if name in item.min]
        requests[name] = _get_largest_quantity(sizes, resource)
        if worker_limits[resource]:
            limits[name] = _get_largest_quantity([requests[name], SIDECAR_LIMITS[name]], resource)
    return {
        "name": SIDECAR_CONTAINER_NAME,
        "args": ["run", "--once"] if runs_once else ["run"],
        "restartPolicy": None if runs_once else "Always",
        "env": [{"name": VARIABLE_PREFIX + name, "value": value} for name, value in variables.items()],
        "resources": {"requests": requests, "limits": limits},
    }


def _parse_switch(text: str, *, default: bool) -> bool:
    return bool(parse_settings({"once": text}).get("once", default))


def _get_largest_quantity(quantities: list[str], resource: Resource) -> str:
    return max(quantities, key=lambda text: parse_quantity(text, resource))


def _parse_resources(owner: _Manifest) -> ContainerResources:
    resources = owner.get("resources", {})
    return ContainerResources(
        requests=map_resources(lambda resource: parse_amount(resources.get("requests", {}), resource)),
        limits=map_resources(lambda resource: parse_amount(resources.get("limits", {}), resource)),
    )


def _get_quota_scopes(spec: _Manifest) -> dict[str, str]:
    """Return the pod's scopes. The sidecar's requests make every pod NotBestEffort."""
    scopes = {"NotBestEffort": "", "Terminating" if "activeDeadlineSeconds" in spec else "NotTerminating": ""}
    if priority_class := spec.get("priorityClassName"):
        scopes["PriorityClass"] = priority_class
    return scopes
