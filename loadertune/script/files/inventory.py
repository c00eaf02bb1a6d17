"""The size and time of the files in some folders, nearest first, as far as is quick."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterable

from loadertune.script.files.plan import innermost

_MOST_FILES, _MOST_IN_A_FOLDER = 20_000, 2_000
_LONGEST_SCAN = 2.0  # seconds
Marks = tuple[int, int] | None


def _marks(path: str) -> Marks:
    with contextlib.suppress(OSError):
        status = os.lstat(path)
        return (0, 0) if os.path.isdir(path) else (status.st_size, status.st_mtime_ns)
    return None


def _listing(folder: str) -> list[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        paths = (entry.path for entry in entries if entry.name not in ("__pycache__", ".git"))
        return list(itertools.islice(paths, _MOST_IN_A_FOLDER))
    return []


class Inventory:
    def __init__(self, roots: Iterable[str], ignored: list[str]) -> None:
        self.is_whole = True
        self._ignored = ignored
        self._marks: dict[str, Marks] = {}
        self._listed: list[str] = []  # whole, so that a new name there is a new file
        waiting, deadline = list(roots), time.monotonic() + _LONGEST_SCAN
        for path in waiting:
            if len(self._marks) >= _MOST_FILES or time.monotonic() > deadline:
                self.is_whole = False
                break
            if path in self._marks or innermost(path, ignored):
                continue
            self._marks[path] = _marks(path)
            if os.path.isdir(path) and not os.path.islink(path):
                listing = _listing(path)
                waiting += listing
                self._listed += [path] * (len(listing) < _MOST_IN_A_FOLDER)
                self.is_whole &= len(listing) < _MOST_IN_A_FOLDER
        self._known = set(waiting)

    @property
    def files(self) -> int:
        return sum(marks not in (None, (0, 0)) for marks in self._marks.values())

    def changed(self) -> list[str]:
        """Since it was taken. Our own standard output and error do not count."""
        new = (path for folder in self._listed for path in _listing(folder) if path not in self._known)
        paths = [*(path for path, marks in self._marks.items() if _marks(path) != marks), *new]
        return sorted(
            path for path in paths if not innermost(path, self._ignored) and not _is_our_output(path)
        )


def _is_our_output(path: str) -> bool:
    with contextlib.suppress(OSError):
        return any(os.path.samestat(os.stat(path), os.fstat(descriptor)) for descriptor in (1, 2))
    return False
