"""Reads the limits of a cgroup and its ancestors, in cgroup v2 or v1."""

import os
import re
from contextlib import suppress

from msgspec import Struct

from capacity_agent.core.errors import quote_value
from capacity_agent.core.model.decision import CgroupLimit
from capacity_agent.core.model.node_view import CgroupLimits
from capacity_agent.core.resources.amounts import CPU, MEMORY, RESOURCE_NAMES, Resource, min_optional
from capacity_agent.core.resources.cpusets import count_millicores, parse_cpu_mask
from capacity_agent.system.files import read_text

_V1_FILES = {
    "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"],
    "memory": ["memory.limit_in_bytes"],
    "cpuset": ["cpuset.effective_cpus", "cpuset.cpus"],  # Older kernels and some sandboxes have only the second.
}
_V2_FILES = {"cpu": ["cpu.max"], "memory": ["memory.max"], "cpuset": ["cpuset.cpus.effective"]}
# v1 writes "no limit" as the largest int64, rounded down to a page.
_V1_UNLIMITED = 2**62
_CPU_MAX_PATTERN = re.compile(r"(max|-1|[1-9][0-9]{0,17})\s+([1-9][0-9]{0,17})")
_BYTES_PATTERN = re.compile(r"max|-1|[1-9][0-9]{0,19}")
_HIERARCHICAL_LIMIT_PATTERN = re.compile(r"^hierarchical_memory_limit ([1-9][0-9]{0,19})$", re.MULTILINE)


class CgroupChain(Struct, frozen=True):
    """The visible cgroup directories of one hierarchy. Each tuple is ordered from the leaf to the root."""

    own: tuple[str, ...]
    shared: tuple[str, ...] = ()  # ancestors that also contain other pods
    v1: bool = False
    in_pod: bool = False  # If true, hidden ancestors belong to the kubelet and contain other pods.


class _InvalidLimitError(Exception):
    pass


def read_limit(chain: CgroupChain, resource: Resource) -> tuple[CgroupLimit, CgroupLimits]:
    """Return the lowest limit of `resource` in `chain`, and the limited ancestors of its cgroup from inner to outer."""
    limits, unknown_reason = _read_own_limits(chain, resource)
    shared_limit = min_optional(*(_read_optional_limit(directory, resource, chain.v1) for directory in chain.shared))
    if chain.v1 and resource is MEMORY and (hidden_limit := _read_hidden_memory_limit((chain.own + chain.shared)[-1])):
        if chain.in_pod:
            shared_limit = min_optional(shared_limit, hidden_limit)
        else:
            # That cgroup is not visible, so workers on one node with the same hidden limit are assumed to share it.
            limits[f"above:{hidden_limit}"] = hidden_limit
    if unknown_reason:
        return CgroupLimit(None, unknown_reason, min_optional(shared_limit, *limits.values())), ()
    if not limits:
        return CgroupLimit("max", shared_limit=shared_limit), ()
    # Of equal limits the outermost is chosen, because more workers may share it.
    cgroup_id = min(reversed(limits), key=limits.__getitem__)
    parent_cgroups = tuple(limits.items())[list(limits).index(cgroup_id) + 1 :]
    return CgroupLimit(limits[cgroup_id], shared_limit=shared_limit, cgroup_id=cgroup_id), parent_cgroups


def _read_own_limits(chain: CgroupChain, resource: Resource) -> tuple[dict[str, int], str]:
    """Return the limits in `chain.own` by cgroup ID, and why they are incomplete ("" if they are complete)."""
    limits: dict[str, int] = {}
    errors = []
    has_controller = False
    for directory in chain.own:
        try:
            limit = _read_cgroup_limit(directory, resource, chain.v1)
        except FileNotFoundError as error:
            # Neither the root cgroup nor a cgroup without the controller has the file, and neither has a limit.
            is_root = has_controller and directory == chain.own[-1]
            if not is_root and not _lacks_controller(directory, resource):
                errors.append(f"{error.filename} is missing")
        except OSError as error:
            errors.append(f"cannot read {error.filename}: {error.strerror}")
        except _InvalidLimitError as error:
            errors.append(str(error))
        else:
            has_controller = True
            if limit is not None:
                limits[_get_cgroup_id(directory)] = limit
    if not has_controller:
        errors.append(f"the {RESOURCE_NAMES[resource]} controller is not enabled for {chain.own[0]}")
    return limits, errors[0] if errors else ""


def list_limit_files(chain: CgroupChain, controller: str) -> list[str]:
    """Return the paths of the files in which `controller` limits the worker or its pod."""
    return [path for directory in chain.own for path in _get_file_paths(directory, controller, chain.v1)]


def _get_file_paths(directory: str, controller: str, v1: bool) -> list[str]:
    return [f"{directory}/{name}" for name in (_V1_FILES if v1 else _V2_FILES)[controller]]


def _read_cgroup_limit(directory: str, resource: Resource, v1: bool) -> int | None:
    paths = _get_file_paths(directory, RESOURCE_NAMES[resource], v1)
    text = " ".join(map(read_text, paths))
    if resource is CPU and (match := _CPU_MAX_PATTERN.fullmatch(text)):
        return None if match[1] in ("max", "-1") else max(1, int(match[1]) * 1000 // int(match[2]))
    if resource is MEMORY and _BYTES_PATTERN.fullmatch(text):
        return None if text in ("max", "-1") or int(text) >= _V1_UNLIMITED else int(text)
    raise _InvalidLimitError(
        f"{paths[0]} holds {quote_value(text)}, which is not a valid limit" if text else f"{paths[0]} is empty"
    )


def _read_hidden_memory_limit(top: str) -> int | None:
    """Return the memory limit of an unmounted ancestor of the v1 cgroup `top`, if it is lower than the limit of `top`.

    In v1, memory.stat has the lowest limit of a cgroup and all its ancestors.
    """
    try:
        match = _HIERARCHICAL_LIMIT_PATTERN.search(read_text(f"{top}/memory.stat"))
    except OSError:
        return None
    visible_limit = _read_optional_limit(top, MEMORY, v1=True) or _V1_UNLIMITED
    return int(match[1]) if match and int(match[1]) < visible_limit else None


def _read_optional_limit(directory: str, resource: Resource, v1: bool) -> int | None:
    try:
        return _read_cgroup_limit(directory, resource, v1)
    except OSError, _InvalidLimitError:
        return None


def _lacks_controller(directory: str, resource: Resource) -> bool:
    try:
        return RESOURCE_NAMES[resource] not in read_text(f"{directory}/cgroup.controllers").split()
    except OSError:
        return False


def _get_cgroup_id(directory: str) -> str:
    """Return "device:inode", which, unlike the path, is the same in every cgroup namespace."""
    try:
        status = os.stat(directory)
    except OSError:
        return directory
    return f"{status.st_dev}:{status.st_ino}"


def read_cpuset(chain: CgroupChain) -> str:
    """Return the CPUs that the leaf cgroup may use, in the kernel's list format, or "" if unknown."""
    for directory in chain.own + chain.shared:
        for path in _get_file_paths(directory, "cpuset", chain.v1):
            with suppress(OSError):
                if cpus := read_text(path):
                    return cpus
    return ""


def parse_cpuset_millicores(cpus: str) -> int | None:
    """Return the size in millicores of a CPU list such as `0-3,8`, or None if `cpus` is invalid."""
    return count_millicores(parse_cpu_mask(cpus)) or None
