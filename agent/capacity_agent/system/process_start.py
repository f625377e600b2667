"""Reads the time at which this process started."""

import os
import sys
import time
from pathlib import Path

lazy import psutil

_START_TIME_INDEX = 19  # of `starttime` in /proc/PID/stat, among the fields after the command's name


def read_process_start_time() -> int:
    """Return the start of this process as a `time.time_ns()` value, or the current time if /proc is unreadable."""
    if sys.platform != "linux":
        return round(psutil.Process().create_time() * 10**9)
    # On Linux, psutil adds the boot time in whole seconds, which is less precise than a start is long.
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return time.time_ns()
    boot_time = time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    return boot_time + int(fields[_START_TIME_INDEX]) * 10**9 // os.sysconf("SC_CLK_TCK")
