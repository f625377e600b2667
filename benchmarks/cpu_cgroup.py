"""A child of this process's CPU cgroup, configured as the kubelet configures a container's."""

import os
from contextlib import contextmanager
from pathlib import Path

from capacity_agent.system.cgroup_discovery import find_own_cgroup

_PERIOD_MICROSECONDS = 100_000


@contextmanager
def create_cpu_cgroup(request, limit=None):
    """Yield the directory of a cgroup with `request` and `limit` in millicores. Raises OSError if not permitted."""
    chain = find_own_cgroup("").get("cpu")
    if not chain:
        raise OSError("no CPU cgroup is mounted")
    shares = max(2, request * 1024 // 1000)
    quota = limit * _PERIOD_MICROSECONDS // 1000 if limit else None
    if chain.v1:
        settings = {"cpu.shares": shares, "cpu.cfs_period_us": _PERIOD_MICROSECONDS, "cpu.cfs_quota_us": quota or -1}
    else:
        weight = 1 + (shares - 2) * 9999 // 262142  # This maps the range of shares onto that of weights.
        settings = {"cpu.weight": weight, "cpu.max": f"{quota or 'max'} {_PERIOD_MICROSECONDS}"}
    directory = Path(chain.own[0], f"capacity-agent-benchmark-{os.getpid()}")
    directory.mkdir()
    try:
        for name, value in settings.items():
            (directory / name).write_text(str(value))
        yield directory
    finally:
        directory.rmdir()
