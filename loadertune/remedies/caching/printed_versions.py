import os
import stat
import time
from typing import Any

TICK = 0.02  # Two writes this many seconds apart get different times.
COARSE_TICK = 2  # The same, where the file system keeps whole seconds.
unwatched_stat = os.stat


def version_of(path: Any, is_listed: bool = False) -> Any:
    """Returns a value that changes with the file, or None if there is none.

    A folder's times count only if its list of names was read.
    """
    try:
        info = unwatched_stat(path)
    except (OSError, ValueError):
        return "missing"
    if stat.S_ISDIR(info.st_mode) and not is_listed:
        return "folder"
    if not stat.S_ISDIR(info.st_mode) and not stat.S_ISREG(info.st_mode):
        return None
    times = info.st_mtime_ns, info.st_ctime_ns
    return *times, info.st_dev, info.st_ino, info.st_size


def settled_version_of(
    path: Any,
    is_listed: bool = False,
    waits: bool = True,
) -> Any:
    """Waits until a further write could not get the same times.

    If it may not wait, or that would take long, it returns None.
    """
    version = version_of(path, is_listed)
    if not isinstance(version, tuple):
        return version
    times = version[:2]
    age = min(abs(time.time_ns() - moment) for moment in times) / 1e9
    if age < COARSE_TICK and times[0] % 10**9 == 0:
        return None
    if age < TICK:
        if not waits:
            return None
        time.sleep(TICK)
    return version
