"""A container's environment variables and volumes, as a kubelet creates them.

`root` is the directory that represents the container's file system. `allocatable` is the node's, as a ResourcePair.
"""

import base64
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from capacity_agent.core.resources.amounts import RESOURCE_NAMES, RESOURCES, ResourcePair
from capacity_agent.core.resources.quantity import parse_quantity
from tests.support.builders import NODE_CPU, NODE_MEMORY
from tests.support.processes import wait_until

NODE_ALLOCATABLE = ResourcePair(NODE_CPU, NODE_MEMORY)
_DEFAULT_DIVISORS = ResourcePair(1000, 1)  # one core and one byte


@dataclass(frozen=True)
class VolumeRequest:
    """An API request for some of a volume's files. `extract_files` maps the response to their contents by path."""

    method: str
    path: str
    extract_files: Callable[[dict], dict[str, str]]
    body: dict | None = None
    optional: bool = False


def parse_resource_pair(quantities):
    """Return the CPU and memory of `quantities` in millicores and bytes, with None for a missing resource."""
    amounts = []
    for resource in RESOURCES:
        quantity = quantities.get(RESOURCE_NAMES[resource])
        amounts.append(None if quantity is None else parse_quantity(quantity, resource))
    return ResourcePair(*amounts)


def get_effective_limits(pod, container):
    """Return the limits of `container`, with the pod-level limit for each resource that has none."""
    pod_limits = pod["spec"].get("resources", {}).get("limits", {})
    return parse_resource_pair(pod_limits | container.get("resources", {}).get("limits", {}))


def resolve_environment(pod, container, allocatable=NODE_ALLOCATABLE):
    """Return the environment variables of `container`, with the downward API references resolved."""
    environment = {}
    for variable in container.get("env", []):
        value = variable.get("value", "")
        if "valueFrom" in variable:
            value = _resolve_reference(pod, variable["valueFrom"], allocatable, container=container)
        environment[variable["name"]] = value
    return environment


def build_downward_files(pod, volume, allocatable=NODE_ALLOCATABLE):
    """Return the contents of the downward API files of `volume`, by path."""
    files = {}
    for source in _list_sources(volume):
        for item in source.get("downwardAPI", {}).get("items", []):
            files[item["path"]] = _resolve_reference(pod, item, allocatable)
    return files


def list_volume_requests(pod, volume):
    """Return a VolumeRequest for each service account token, ConfigMap and Secret in `volume`."""
    namespace_path = f"/api/v1/namespaces/{pod['metadata']['namespace']}"
    requests = []
    for source in _list_sources(volume):
        if projection := source.get("serviceAccountToken"):
            requests.append(_build_token_request(namespace_path, pod, projection))
        if reference := source.get("configMap"):
            # A kubelet adds an optional ConfigMap later. These files are written only once, so it is required.
            path = f"{namespace_path}/configmaps/{reference['name']}"
            requests.append(VolumeRequest("GET", path, partial(_extract_config_map_files, reference)))
        if reference := source.get("secret"):
            path = f"{namespace_path}/secrets/{reference.get('secretName') or reference['name']}"
            optional = reference.get("optional", False)
            requests.append(VolumeRequest("GET", path, partial(_extract_secret_files, reference), optional=optional))
    return requests


def mount_volumes(cluster, pod, container, *, root, allocatable=NODE_ALLOCATABLE, has_ca=True):
    """Write the volumes of `container` under `root`, and return its environment with the paths rebased on `root`.

    Waits for required objects. With `has_ca=False`, the ConfigMaps are left out, and must be optional.
    The default service account volume is left out, because test processes read a kubeconfig file.
    """
    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    for mount in container["volumeMounts"]:
        if mount["name"].startswith("kube-api-access"):
            continue
        volume = volumes[mount["name"]]
        if not has_ca:
            volume = _remove_config_maps(volume)
        files = build_downward_files(pod, volume, allocatable)
        for request in list_volume_requests(pod, volume):
            files |= _fetch_files(cluster, request)
        write_volume(get_mount_directory(root, mount), files)
    environment = resolve_environment(pod, container, allocatable)
    return {name: rebase_mount_path(root, container, value) for name, value in environment.items()}


def write_volume(directory, files):
    """Write `files` as the kubelet's atomic writer does: as symlinks through `..data`, which one rename replaces."""
    directory.mkdir(parents=True, exist_ok=True)
    if not files:
        return
    version_directory = directory / f"..{len(list(directory.iterdir()))}"
    version_directory.mkdir()
    for name, text in files.items():
        (version_directory / name).write_text(text)
    (directory / "..data_tmp").symlink_to(version_directory.name)
    (directory / "..data_tmp").replace(directory / "..data")
    for name in files:
        if not (directory / name).is_symlink():
            (directory / name).symlink_to(f"..data/{name}")


def get_mount_directory(root, mount):
    """Return the directory under `root` for the volumeMount `mount`."""
    return root / mount["mountPath"].lstrip("/")


def rebase_mount_path(root, container, text):
    """Return `text`, an argument or a variable's value, with `root` before its first mount path of `container`."""
    pattern = "|".join(re.escape(mount["mountPath"]) for mount in container["volumeMounts"])
    return re.sub(pattern, lambda match: f"{root}{match[0]}", text, count=1)


def _list_sources(volume):
    return [volume, *volume.get("projected", {}).get("sources", [])]


def _remove_config_maps(volume):
    sources = []
    for source in volume.get("projected", {}).get("sources", []):
        if "configMap" in source:
            assert source["configMap"].get("optional"), f"a kubelet would wait for {source['configMap']['name']}"
        else:
            sources.append(source)
    return volume | {"projected": {"sources": sources}}


def _resolve_reference(pod, reference, allocatable, *, container=None):
    """Return the value of a fieldRef or resourceFieldRef. `container` is the variable's, or None for a file."""
    if "fieldRef" in reference:
        return _get_field(pod, reference["fieldRef"]["fieldPath"])
    selector = reference["resourceFieldRef"]
    is_variable = container is not None
    if name := selector.get("containerName"):
        containers = pod["spec"]["containers"] + pod["spec"].get("initContainers", [])
        (container,) = (candidate for candidate in containers if candidate["name"] == name)
    kind, resource_name = selector["resource"].split(".")
    resource = RESOURCES[RESOURCE_NAMES.index(resource_name)]
    amount = parse_resource_pair(container.get("resources", {}).get(kind, {}))[resource] or 0
    if kind == "limits" and is_variable:
        # Only a variable falls back to the pod-level limit.
        amount = get_effective_limits(pod, container)[resource]
    if kind == "limits" and not amount:
        amount = allocatable[resource]
    divisor = parse_quantity(selector.get("divisor", "0"), resource) or _DEFAULT_DIVISORS[resource]
    return str(-(-amount // divisor))


def _get_field(pod, field_path):
    section, name, key = re.fullmatch(r"(\w+)\.(\w+)(?:\['(.*)'\])?", field_path).groups()
    if key:
        return pod[section].get(name, {}).get(key, "")
    return pod[section].get(name, "")


def _build_token_request(namespace_path, pod, projection):
    metadata = pod["metadata"]
    spec = {
        "audiences": [projection["audience"]] if "audience" in projection else [],
        "boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": metadata["name"], "uid": metadata["uid"]},
    }
    return VolumeRequest(
        method="POST",
        path=f"{namespace_path}/serviceaccounts/{pod['spec']['serviceAccountName']}/token",
        extract_files=lambda response: {projection["path"]: response["status"]["token"]},
        body={"spec": spec},
    )


def _extract_config_map_files(reference, config_map):
    return _select_files(reference, config_map.get("data", {}))


def _extract_secret_files(reference, secret):
    data = {key: base64.b64decode(value).decode() for key, value in secret.get("data", {}).items()}
    return _select_files(reference, data)


def _select_files(reference, data):
    if not reference.get("items"):
        return data
    return {item["path"]: data[item["key"]] for item in reference["items"] if item["key"] in data}


def _fetch_files(cluster, request):
    def send_request():
        response = cluster.request(request.method, request.path, request.body)
        if response.status == 404:
            return None
        assert response.status < 300, response.data.decode()
        return response.json()

    document = send_request() if request.optional else wait_until(send_request, request.path)
    return request.extract_files(document) if document else {}
