"""Counts this process's open files, and reads and moves its limit on them.

Under torch's file_system sharing, each spawned worker starts a torch_shm_manager. The process that receives
the worker's batches connects to that manager, and never closes the socket. A trial process starts many more
workers than any one setting would, so `LostDescriptors` raises its limit by just what it has lost. Each trial
then has the room that the user's training will have.
"""

import contextlib
import os
import stat
import sys

import psutil

MAC_LIMIT = 256  # This is the soft limit of every process on macOS, until something raises it.


def count_open() -> int:
    """Returns how many files this process has open, or 0 where the system does not tell, as on Windows."""
    with contextlib.suppress(AttributeError, psutil.Error, OSError):
        return int(psutil.Process().num_fds())  # type: ignore[attr-defined, unused-ignore]
    return 0


def limit() -> int | None:
    """Returns the soft limit on this process's open files (`ulimit -n`), or None if there is none."""
    if sys.platform == "win32":
        return None
    else:  # noqa: RET505 (mypy needs the branch)
        import resource

        soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft == resource.RLIM_INFINITY:
            return None
        return soft


def set_limit(wanted: int) -> None:
    """Moves the soft limit on open files as near to `wanted` as the hard limit allows."""
    if sys.platform != "win32":
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if hard != resource.RLIM_INFINITY:
            wanted = min(wanted, hard)
        with contextlib.suppress(OSError, ValueError):  # macOS also has a limit that it does not report.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def imitate_macos_limit() -> None:
    """Sets the limit on open files to macOS's default, to imitate a Mac.

    A real Mac keeps the limit that its user has set.
    """
    if sys.platform != "darwin":
        set_limit(MAC_LIMIT)


def make_room_for_loaders(count: int) -> None:
    """Multiplies the limit on open files, so that this process can hold `count` DataLoaders at once.

    The user's training will have only one of them.
    """
    for_one = limit()
    if for_one is not None:
        set_limit(count * for_one)


class LostDescriptors:
    """Raises the limit on open files by the number of sockets that torch has leaked in this process.

    Create it once the user's code has set the limit that it wants, and before any worker starts.
    """

    def __init__(self) -> None:
        self._users_limit = limit()
        self._sockets_at_first = _count_sockets()

    def raise_limit(self) -> None:
        """Sets the limit on open files to the user's own, plus the sockets that torch has leaked so far.

        Leaks from earlier trials then take no room from the next one. Call it while no workers run.
        """
        if self._users_limit is not None:
            lost = max(0, _count_sockets() - self._sockets_at_first)
            set_limit(self._users_limit + lost)


def _count_sockets() -> int:
    """Returns how many of this process's open files are sockets, or 0 if they cannot be listed."""
    try:
        names = os.listdir("/dev/fd")
    except OSError:
        return 0
    sockets = 0
    for name in names:
        with contextlib.suppress(OSError):  # The listing's own descriptor has been closed by now.
            if stat.S_ISSOCK(os.fstat(int(name)).st_mode):
                sockets += 1
    return sockets
