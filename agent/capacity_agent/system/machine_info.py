"""Reads the machine's CPU and memory capacity, and this process's CPU affinity."""

import re

lazy import psutil  # Only a sidecar outside Kubernetes uses it. Importing it would delay a pod's start.

from capacity_agent.core.errors import InputError
from capacity_agent.core.resources.amounts import ResourcePair
from capacity_agent.system.cgroup import parse_cpuset_millicores
from capacity_agent.system.files import read_text


def read_machine_capacity(root: str) -> ResourcePair[int | None]:
    """Return the online millicores and the total memory in bytes under `root`. An unreadable value is None."""
    online_cpus = _search_file(f"{root}/sys/devices/system/cpu/online", r"(.*)")
    memory_kib = _search_file(f"{root}/proc/meminfo", r"^MemTotal:\s+([1-9][0-9]{0,14}) kB$")
    return ResourcePair(parse_cpuset_millicores(online_cpus), int(memory_kib) << 10 if memory_kib else None)


def read_host_allocatable(root: str) -> ResourcePair[int]:
    """Return the machine's capacity, which is the allocatable outside Kubernetes.

    Raise InputError if the memory is unreadable. If sysfs is unreadable, use the C library's CPU count.
    """
    millicores, memory_bytes = read_machine_capacity(root)
    if memory_bytes is None:
        raise InputError(f"cannot read the machine's memory from {root}/proc/meminfo; mount /proc, or check --root")
    return ResourcePair(millicores or (psutil.cpu_count() or 1) * 1000, memory_bytes)


def read_affinity(root: str) -> str:
    """Return the CPU list that taskset or systemd's CPUAffinity allows this process, or "" if it is unknown."""
    return _search_file(f"{root}/proc/self/status", r"^Cpus_allowed_list:\s+(\S+)$")


def _search_file(path: str, pattern: str) -> str:
    """Return the first group of `pattern` in the file, or "" if there is no match or the file is unreadable."""
    try:
        match = re.search(pattern, read_text(path), re.MULTILINE)
    except OSError:
        return ""
    return match[1] if match else ""
