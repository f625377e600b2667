"""Finds the files that a pod's containers expect from the export volume, but that its sidecar does not write."""

import posixpath

from capacity_agent.core.model.export_files import STANDARD_FILE_NAMES
from capacity_agent.core.model.pod_resources import SIDECAR_CONTAINER_NAME
from capacity_agent.kube.objects.limit_references import get_limit_files
from capacity_agent.kube.objects.pod_spec import VolumeMount
from capacity_agent.kube.objects.raw_lists import decode_list
from capacity_agent.kube.objects.schema import Spec

_EXPORT_VOLUME_PREFIX = f"{SIDECAR_CONTAINER_NAME}-export"


def find_missing_files(spec: Spec, exported_paths: frozenset[str]) -> tuple[str, ...]:
    """Return the container paths that lack a file. `exported_paths` has the files and directories of --export-files."""
    containers = (spec.containers or ()) + (spec.init_containers or ())
    mounts = [mount for container in containers for mount in decode_list(VolumeMount, container.volume_mounts)]
    export_mounts = [mount for mount in mounts if mount.name.startswith(_EXPORT_VOLUME_PREFIX) and mount.sub_path]
    missing_paths = []
    standard_file_paths = set()
    for mount in export_mounts:
        if mount.sub_path in STANDARD_FILE_NAMES:
            standard_file_paths.add(mount.mount_path)
        elif posixpath.normpath(mount.sub_path) not in exported_paths:
            missing_paths.append(mount.mount_path)
    if standard_file_paths:
        mounted_volumes = {mount.name for mount in mounts}
        missing_paths += _find_removed_files(spec, mounted_volumes=mounted_volumes, file_paths=standard_file_paths)
    return tuple(missing_paths)


def _find_removed_files(spec: Spec, *, mounted_volumes: set[str], file_paths: set[str]) -> list[str]:
    """Return the files of each unmounted downward API volume that the mounts at `file_paths` replace only in part."""
    directories = {posixpath.dirname(path) for path in file_paths}
    removed_paths: list[str] = []
    for volume_name, items in get_limit_files(spec.volumes or ()).items():
        if volume_name in mounted_volumes:
            continue
        for directory in directories:
            expected_paths = {posixpath.join(directory, path) for path, _ in items}
            if expected_paths & file_paths:
                removed_paths += expected_paths - file_paths
    return sorted(removed_paths)
