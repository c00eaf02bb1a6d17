"""Reads the CPU and memory limits of this process's control groups, of version 1 or 2.

A container may use far less than its machine has, and psutil reports only the machine. Other platforms than
Linux have no such files, so no limit is found there.
"""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_UNLIMITED = 1 << 60  # Version 1 writes a number above this to mean that there is no limit.
_MEMORY_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")


def _text(path: Path) -> str:
    """Returns a file's content, or an empty string if it cannot be read."""
    try:
        return path.read_text()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    """Returns the number in a cgroup's file, or None if the file is missing or means "unlimited"."""
    text = _text(path).strip()
    if text.isdigit() and int(text) < _UNLIMITED:
        return int(text)
    return None


def _cpu_quota(folder: Path) -> float | None:
    """Returns how many cores' worth of time the cgroup in this folder may use, or None without a quota."""
    words = _text(folder / "cpu.max").split()
    if not words:  # Version 1 has the two numbers in separate files.
        words = [_text(folder / name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")]
    if len(words) != 2:
        return None
    quota, period = words
    if not quota.isdigit() or not period.isdigit():
        return None
    return int(quota) / int(period)


def _memory_limit(folder: Path) -> int | None:
    """Returns the lowest memory limit of the cgroup in this folder, in bytes, or None if it has none."""
    limits = []
    for name in _MEMORY_LIMIT_FILES:
        limit = _number(folder / name)
        if limit is not None:
            limits.append(limit)
    return min(limits, default=None)


def _memory_in_use(folder: Path) -> int:
    """Returns the bytes that this folder's cgroup uses, less its page cache, which the kernel can drop."""
    used = _number(folder / "memory.current") or _number(folder / "memory.usage_in_bytes") or 0
    statistics = {}
    for line in _text(folder / "memory.stat").splitlines():
        name, value = line.split()[:2]
        statistics[name] = value
    cached = 0
    for name in ("inactive_file", "active_file"):
        own = statistics.get(name, 0)
        # In version 1, only the total_ figure includes the groups below this one.
        cached += int(statistics.get(f"total_{name}", own))
    return max(0, used - cached)


class Cgroups:
    """The control groups that limit this process. Tests give another `root` than the real file system's."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._cpu_folders = list(self._folders("cpu"))
        self._memory_folders = []
        for folder in self._folders("memory"):
            if _memory_limit(folder) is not None:
                self._memory_folders.append(folder)

    def _folders(self, controller: str) -> Iterator[Path]:
        """Yields the folders of this process's cgroup and of its ancestors, since any may hold the limit.

        `controller` is "cpu" or "memory".
        """
        for line in _text(self._root / "proc/self/mountinfo").splitlines():
            mount, _, filesystem = line.partition(" - ")
            for group in self._groups_on(filesystem.split(), controller):
                # A container may mount only a part of the hierarchy, which begins at `mount_root`.
                mount_root, mount_point = mount.split()[3:5]
                inside = PurePosixPath()
                if group.is_relative_to(mount_root):
                    inside = group.relative_to(mount_root)
                for folder in (inside, *inside.parents):
                    yield self._root / mount_point.lstrip("/") / folder

    def _groups_on(self, filesystem: list[str], controller: str) -> list[PurePosixPath]:
        """Returns this process's cgroups for a controller on one mount, or none for another kind of mount.

        `filesystem` has the last fields of the mount's line in mountinfo: its type, source and options.
        """
        if filesystem[:1] == ["cgroup2"]:
            wanted = ""  # Version 2 has one hierarchy, whose line names no controller.
        elif filesystem[:1] == ["cgroup"] and controller in filesystem[-1].split(","):
            wanted = controller
        else:
            return []
        groups = []
        for line in _text(self._root / "proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if wanted in controllers.split(","):
                groups.append(PurePosixPath(path))
        return groups

    def cpus(self) -> float | None:
        """Returns how many cores' worth of time the tightest CPU quota allows, or None if there is none."""
        quotas = []
        for folder in self._cpu_folders:
            quota = _cpu_quota(folder)
            if quota is not None:
                quotas.append(quota)
        return min(quotas, default=None)

    def memory(self) -> tuple[int, int] | None:
        """Returns the limit and the free bytes of the cgroup that has the least free, or None if unlimited.

        Cached files count as free.
        """
        limits_and_free = []
        for folder in self._memory_folders:
            limit = _memory_limit(folder) or 0
            free = max(0, limit - _memory_in_use(folder))
            limits_and_free.append((limit, free))
        return min(limits_and_free, key=lambda pair: pair[1], default=None)
