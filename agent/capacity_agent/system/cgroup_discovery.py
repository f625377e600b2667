"""Finds the worker's cgroup: as this process's own, through the worker's /proc/PID/root, or in a host mount."""

import os
import re
from collections.abc import Iterator

from capacity_agent.system.cgroup import CgroupChain
from capacity_agent.system.files import read_text

CONTROLLERS = ("cpu", "memory", "cpuset")
CgroupChains = dict[str, CgroupChain]
_OCTAL_ESCAPE_PATTERN = re.compile(r"\\([0-7]{3})")
# The kubelet's cgroups under either driver, and the service of a runtime that creates its containers as siblings.
# A custom cgroup root may add one ancestor with any name.
_POD_PARENT_PATTERN = re.compile(r"kube|burstable|besteffort|\.service$|^system\.slice$")
_POD_CGROUP_PATTERN = re.compile(r"pod[0-9a-f]{8}")
_MAX_DEPTH = 6


class CgroupNotFoundError(Exception):
    """The worker's cgroup is not visible. The message gives the cause."""


def find_own_cgroup(root: str) -> CgroupChains:
    """Return the chains that /proc/self/cgroup names. On a hybrid host, controllers are in different hierarchies."""
    try:
        memberships = [line.split(":", 2) for line in read_text(f"{root}/proc/self/cgroup").splitlines()]
        mounts = list(_parse_cgroup_mounts(read_text(f"{root}/proc/self/mountinfo")))
    except OSError as error:
        raise CgroupNotFoundError(f"cannot read {error.filename}: {error.strerror}") from None
    paths = {name: entry[2] for entry in memberships if len(entry) == 3 for name in entry[1].split(",")}
    chains = {}
    for controller in CONTROLLERS:
        hierarchy = controller if controller in paths else ""
        if hierarchy not in paths:
            continue
        for names, mount_root, mount_point in mounts:
            relative_parts = _split_relative_path(paths[hierarchy], mount_root)
            if hierarchy in names and relative_parts is not None:
                chains[controller] = CgroupChain(_list_ancestry(root + mount_point, relative_parts), v1=bool(hierarchy))
                break
    return chains


def _parse_cgroup_mounts(mountinfo: str) -> Iterator[tuple[list[str], str, str]]:
    """Yield each cgroup mount's controllers ([""] for v2), root and mount point, the most recent mount first."""
    for line in reversed(mountinfo.splitlines()):
        left, _, right = line.partition(" - ")
        fields = left.split(" ")
        filesystem = right.split(" ")
        if len(fields) > 4 and filesystem[0] in ("cgroup", "cgroup2"):
            mount_root, mount_point = (
                _OCTAL_ESCAPE_PATTERN.sub(lambda code: chr(int(code[1], 8)), path) for path in fields[3:5]
            )
            yield [""] if filesystem[0] == "cgroup2" else filesystem[-1].split(","), mount_root, mount_point


def _split_relative_path(path: str, mount_root: str) -> list[str] | None:
    parts = [part for part in path.split("/") if part]
    base = [part for part in mount_root.split("/") if part]
    relative_parts = parts[len(base) :]
    return relative_parts if parts[: len(base)] == base and ".." not in relative_parts else None


def _list_ancestry(controller_root: str, parts: list[str]) -> tuple[str, ...]:
    return tuple("/".join([controller_root, *parts[:depth]]) for depth in range(len(parts), -1, -1))


def find_cgroup_by_process(root: str, uid: str, container_id: str) -> CgroupChains:
    """Return the chains of container `container_id` in pod `uid`, through /proc/PID/root of one of its processes."""
    for pid in _list_subdirectories(f"{root}/proc"):
        try:
            if not pid.isdigit() or container_id not in read_text(f"{root}/proc/{pid}/cgroup"):
                continue
        except OSError:
            continue
        mount = f"{root}/proc/{pid}/root/sys/fs/cgroup"
        try:
            os.listdir(mount)
        except OSError as error:
            raise CgroupNotFoundError(
                f"cannot read {mount}: {error.strerror}; run both as one user and group"
            ) from None
        # A privileged worker sees the host's whole tree. Any other sees its own cgroup as the root.
        controller_roots = _find_controller_roots(mount)
        own = {
            name: CgroupChain((controller_root,), v1=controller_root != mount, in_pod=True)
            for name, controller_root in controller_roots.items()
        }
        return _find_container_chains(controller_roots, uid, container_id) or own
    raise CgroupNotFoundError("the worker's processes are not visible; use shareProcessNamespace or --host-cgroup")


def find_cgroup_in_host_mount(mount: str, uid: str, container_id: str) -> CgroupChains:
    """Return the chains of container `container_id` in pod `uid`, under the host's cgroup filesystem at `mount`."""
    if chains := _find_container_chains(_find_controller_roots(mount), uid, container_id):
        return chains
    raise CgroupNotFoundError(f"the worker's cgroup is not under {mount}; mount the host's /sys/fs/cgroup there")


def _find_controller_roots(mount: str) -> dict[str, str]:
    """Return each controller's root directory: a subdirectory of `mount` in v1, and `mount` itself in v2."""
    directories = {name: f"{mount}/{entry}" for entry in _list_subdirectories(mount) for name in entry.split(",")}
    return {name: directories.get(name, mount) for name in CONTROLLERS}


def _find_container_chains(controller_roots: dict[str, str], uid: str, container_id: str) -> CgroupChains:
    pod_names = f"pod{uid}", f"pod{uid.replace('-', '_')}"
    parts_by_root = {
        controller_root: _find_container(
            controller_root=controller_root, parts=[], pod_names=pod_names, container_id=container_id
        )
        for controller_root in set(controller_roots.values())
    }
    chains = {}
    for controller, controller_root in controller_roots.items():
        if parts := parts_by_root[controller_root]:
            directories = _list_ancestry(controller_root, parts)
            is_v1 = controller in os.path.basename(controller_root).split(",")
            own_count = 1 if _is_flat(parts[-1], pod_names) else 2  # the container's cgroup, and the pod's if any
            chains[controller] = CgroupChain(directories[:own_count], directories[own_count:], v1=is_v1, in_pod=True)
    return chains


def _find_container(
    controller_root: str, parts: list[str], *, pod_names: tuple[str, str], container_id: str
) -> list[str] | None:
    directory = "/".join([controller_root, *parts])
    for name in _list_subdirectories(directory):
        if _is_flat(name, pod_names):
            if name.endswith(f":{container_id}"):
                return [*parts, name]
        elif any(pod_name in name for pod_name in pod_names):
            # CRI-O gives its monitor a cgroup with the same id.
            children = _list_subdirectories(f"{directory}/{name}")
            matches = [child for child in children if container_id in child and "conmon" not in child]
            if matches:
                return [*parts, name, matches[0]]
        elif _may_contain_pods(name, len(parts)):
            container_parts = _find_container(
                controller_root, [*parts, name], pod_names=pod_names, container_id=container_id
            )
            if container_parts:
                return container_parts
    return None


def _is_flat(name: str, pod_names: tuple[str, str]) -> bool:
    """Return whether `name` is the kubelet's `SLICE:PREFIX:ID`, which a non-systemd runtime uses as one directory."""
    return ".slice:" in name and any(pod_name in name for pod_name in pod_names)


def _may_contain_pods(name: str, depth: int) -> bool:
    return (
        depth < _MAX_DEPTH
        and not _POD_CGROUP_PATTERN.search(name)
        and (depth == 0 or bool(_POD_PARENT_PATTERN.search(name)))
    )


def _list_subdirectories(directory: str) -> list[str]:
    try:
        with os.scandir(directory) as entries:
            return sorted(entry.name for entry in entries if entry.is_dir())
    except OSError:
        return []
