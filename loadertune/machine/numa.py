"""Reads the memory of the NUMA nodes that a process is bound to. Only Linux reports this.

A server's memory is divided between its sockets. Under `numactl --membind` or a cgroup's `cpuset.mems`, a
process is killed when its own nodes are full, however much the others have free.
"""

import re
from collections.abc import Collection
from pathlib import Path

_FREE_FIELDS = ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")


class Numa:
    """The machine's NUMA nodes. Tests give another `root` than the real file system's."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._process = root / "proc/self"
        self._nodes = root / "sys/devices/system/node"
        self._all = _numbers_in(_text(self._nodes / "has_memory"))

    def allowed(self) -> set[int]:
        """Returns the NUMA nodes from which this process may take memory, by its cpuset and its policy."""
        nodes = set(self._all)
        if len(nodes) < 2:
            return nodes
        by_cpuset = re.search(r"^Mems_allowed_list:\s*(\S+)", _text(self._process / "status"), re.MULTILINE)
        if by_cpuset:
            nodes &= _numbers_in(by_cpuset[1])
        # The first mapping is the program itself, which has the process's own policy.
        by_policy = re.match(r"\S+ bind\S*:(\S+)", _first_line(self._process / "numa_maps"))
        if by_policy:
            nodes &= _numbers_in(by_policy[1])
        return nodes

    def memory(self, nodes: Collection[int]) -> tuple[int, int] | None:
        """Returns the total and the free bytes of these NUMA nodes. Cached files count as free.

        It returns None if they are all of the machine's nodes, and so limit nothing, or cannot be read.
        """
        if not nodes or self._all.issubset(nodes):
            return None
        total = 0
        free = 0
        for node in nodes:
            text = _text(self._nodes / f"node{node}" / "meminfo")
            kilobytes = dict(re.findall(r"(\S+):\s+(\d+) kB", text))
            if "MemTotal" not in kilobytes:
                return None
            total += int(kilobytes["MemTotal"])
            free += sum(int(kilobytes.get(field, 0)) for field in _FREE_FIELDS)
        return total * 1024, free * 1024


def _numbers_in(text: str) -> set[int]:
    """Returns the numbers in one of the kernel's lists of ranges, such as `0-1,4`."""
    numbers: set[int] = set()
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", text):
        numbers.update(range(int(first), int(last or first) + 1))
    return numbers


def _text(path: Path) -> str:
    """Returns a file's content, or an empty string if it cannot be read."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _first_line(path: Path) -> str:
    """Returns a file's first line, or an empty string if it cannot be read.

    The kernel walks a process's pages for each line of numa_maps, so reading the rest would be slow.
    """
    try:
        with path.open(errors="replace") as file:
            return file.readline()
    except OSError:
        return ""
