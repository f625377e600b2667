"""Finds where a pod's containers read a limit from the downward API. Pods of one template share cached results."""

from collections.abc import Iterator
from functools import lru_cache

import msgspec

from capacity_agent.core.model.export_files import ORIGINALS_DIRECTORY
from capacity_agent.core.model.pod_resources import SIDECAR_CONTAINER_NAME
from capacity_agent.kube.objects.pod_spec import DownwardSource, EnvVar, ResourceFieldRef, VolumeMount
from capacity_agent.kube.objects.raw_lists import decode_list
from capacity_agent.kube.objects.schema import Fields, Spec, Volume

LimitReference = tuple[
    str, str, str
]  # container name, resource field, and the "$VARIABLE" or file path that exposes it
_LimitFiles = tuple[tuple[str, ResourceFieldRef], ...]  # each file's path in its volume, and its reference


class _DownwardVolume(Fields, frozen=True):
    items: tuple[DownwardSource, ...] | None = None


class _Projection(Fields, frozen=True):
    downward: _DownwardVolume | None = msgspec.field(default=None, name="downwardAPI")


class _ProjectedVolume(Fields, frozen=True):
    sources: tuple[_Projection, ...] | None = None


def find_limit_references(spec: Spec) -> tuple[LimitReference, ...]:
    """Return the resourceFieldRef variables and mounted files of every container except the sidecar."""
    references: list[LimitReference] = []
    files_by_volume = get_limit_files(spec.volumes or ())
    for container in (spec.containers or ()) + (spec.init_containers or ()):
        if container.name == SIDECAR_CONTAINER_NAME:
            continue
        env = bytes(container.env)
        if b"resourceFieldRef" in env:
            references += _find_variable_references(container.name, env)
        if files_by_volume:
            references += _find_mount_references(bytes(container.volume_mounts), tuple(files_by_volume.items()))
    return tuple(references)


def get_limit_files(volumes: tuple[Volume, ...]) -> dict[str, _LimitFiles]:
    """Return the resourceFieldRef items of each downwardAPI or projected volume but the sidecar's, by volume name."""
    files_by_volume = {}
    for volume in volumes:
        if volume.name.startswith(SIDECAR_CONTAINER_NAME):
            continue
        downward = bytes(volume.downward)
        projected = bytes(volume.projected)
        if b"resourceFieldRef" in downward or b"resourceFieldRef" in projected:
            files_by_volume[volume.name] = _parse_limit_files(downward, projected)
    return files_by_volume


@lru_cache(maxsize=1024)
def _find_variable_references(container_name: str, env: bytes) -> tuple[LimitReference, ...]:
    references = []
    for variable in decode_list(EnvVar, env):
        field_ref = variable.value_from.resource_field_ref if variable.value_from else None
        if field_ref:
            references.append((field_ref.container_name or container_name, field_ref.resource, f"${variable.name}"))
    return tuple(references)


@lru_cache(maxsize=1024)
def _find_mount_references(mounts: bytes, volumes: tuple[tuple[str, _LimitFiles], ...]) -> tuple[LimitReference, ...]:
    files_by_volume = dict(volumes)
    references: list[LimitReference] = []
    for mount in decode_list(VolumeMount, mounts):
        references += _find_file_references(mount, files_by_volume.get(mount.name, ()))
    return tuple(references)


def _find_file_references(mount: VolumeMount, files: _LimitFiles) -> Iterator[LimitReference]:
    if mount.mount_path.startswith(f"{ORIGINALS_DIRECTORY}/"):  # Exported files replace this mount's limit files.
        return
    for path, field_ref in files:
        if mount.sub_path and not f"{path}/".startswith(f"{mount.sub_path}/"):
            continue
        relative_path = path.removeprefix(mount.sub_path).lstrip("/")
        container_path = f"{mount.mount_path.rstrip('/')}/{relative_path}".rstrip("/")
        yield field_ref.container_name, field_ref.resource, container_path


@lru_cache(maxsize=1024)
def _parse_limit_files(downward: bytes, projected: bytes) -> _LimitFiles:
    try:
        projected_volume = msgspec.json.decode(projected, type=_ProjectedVolume | None) or _ProjectedVolume()
        volumes = [msgspec.json.decode(downward, type=_DownwardVolume | None)]
    except msgspec.ValidationError:
        return ()
    volumes += [source.downward for source in projected_volume.sources or ()]
    items = [item for volume in volumes if volume for item in volume.items or ()]
    return tuple((item.path, item.resource_field_ref) for item in items if item.resource_field_ref)
