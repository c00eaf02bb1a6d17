"""Reads a process's memory on macOS as Activity Monitor shows it.

Its resident size would count torch's libraries once for each worker, and psutil needs root for anything
better. The kernel tells the *physical footprint* of any process of the same user.
"""

import ctypes
import functools
from typing import Any

_FIRST_VERSION = 0  # This is RUSAGE_INFO_V0, which every macOS has.


class _Usage(ctypes.Structure):
    """This is `rusage_info_v0` from sys/resource.h."""

    _fields_ = (
        ("uuid", ctypes.c_uint8 * 16),
        ("earlier_counters", ctypes.c_uint64 * 7),
        ("physical_footprint", ctypes.c_uint64),
        ("start_and_exit_times", ctypes.c_uint64 * 2),
    )


@functools.cache
def _proc_pid_rusage() -> Any:
    """Returns macOS's C function that reports a process's use of resources, or None on other systems."""
    try:
        return ctypes.CDLL("/usr/lib/libSystem.B.dylib").proc_pid_rusage
    except (OSError, AttributeError):
        return None


def physical_footprint(pid: int) -> int | None:
    """Returns a process's memory in bytes, as macOS counts it. Returns None elsewhere, or if it is gone."""
    read_usage = _proc_pid_rusage()
    usage = _Usage()
    if read_usage is None or read_usage(pid, _FIRST_VERSION, ctypes.byref(usage)) != 0:
        return None
    return int(usage.physical_footprint)
