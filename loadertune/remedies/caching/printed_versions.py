import os
import stat
import time
from typing import Any

TICK = 0.02  # Two writes this many seconds apart get different times.
COARSE_TICK = 2  # Some file systems keep times only to this many seconds.
unwatched_stat = os.stat  # The file watcher does not see calls of this name.


def version_of(path: Any, is_listed: bool = False) -> Any:
    """Returns a value that changes whenever the file does.

    It returns None for a pipe or a device. A folder's times count only if
    `is_listed` says that its list of names was read.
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
    """Returns the file's version, once a later write is sure to change it.

    Two writes in quick succession can get the same timestamp, so this waits
    briefly for a file that has just been written. It returns None if `waits`
    is False, or if the wait would be long.
    """
    version = version_of(path, is_listed)
    if not isinstance(version, tuple):
        return version
    times = version[:2]
    age = min(abs(time.time_ns() - moment) for moment in times) / 1e9
    has_whole_seconds = times[0] % 10**9 == 0
    if age < COARSE_TICK and has_whole_seconds:
        return None
    if age < TICK:
        if not waits:
            return None
        time.sleep(TICK)
    return version
