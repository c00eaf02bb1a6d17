"""Records the sizes and times of the user's files before a run, so that we can report any that changed.

The folders are scanned breadth first, and the scan ends early if it meets too many files or takes too long.
"""

import contextlib
import itertools
import os
import time
from collections.abc import Iterable

from loadertune.script.files.plan import innermost

_MOST_FILES = 20_000
_MOST_IN_A_FOLDER = 2_000
_LONGEST_SCAN_SECONDS = 2.0

# This is a file's size and modification time. It is None if the path is missing.
Fingerprint = tuple[int, int] | None
_FOLDER = (0, 0)  # Every folder has this fingerprint, since its own time changes with its contents.


def _fingerprint_of(path: str) -> Fingerprint:
    """Return a file's size and modification time, a constant for a folder, or None for a missing path."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    if os.path.isdir(path):
        return _FOLDER
    return status.st_size, status.st_mtime_ns


def _listing(folder: str) -> list[str]:
    """Return the paths of a folder's first entries, without `__pycache__` and `.git`, or none on an error."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        paths = (entry.path for entry in entries if entry.name not in ("__pycache__", ".git"))
        return list(itertools.islice(paths, _MOST_IN_A_FOLDER))
    return []


class Inventory:
    """A snapshot of the sizes and modification times of the files under some folders."""

    def __init__(self, roots: Iterable[str], ignored: list[str]) -> None:
        """Scan the paths in `roots`, nearest first, and skip everything inside the `ignored` folders."""
        self.is_whole = True  # False if a limit kept the scan from reaching every file.
        self._ignored = ignored
        self._fingerprints: dict[str, Fingerprint] = {}
        self._fully_listed: list[str] = []  # An unknown name in one of these folders is a new file.

        waiting = list(roots)
        deadline = time.monotonic() + _LONGEST_SCAN_SECONDS
        for path in waiting:  # The list grows as it is read.
            if len(self._fingerprints) >= _MOST_FILES or time.monotonic() > deadline:
                self.is_whole = False
                break
            if path in self._fingerprints or innermost(path, ignored):
                continue
            self._fingerprints[path] = _fingerprint_of(path)
            if os.path.isdir(path) and not os.path.islink(path):
                listing = _listing(path)
                waiting += listing
                if len(listing) < _MOST_IN_A_FOLDER:
                    self._fully_listed.append(path)
                else:
                    self.is_whole = False
        self._known = set(waiting)

    @property
    def files(self) -> int:
        """The number of files in the snapshot, without folders and missing paths."""
        count = 0
        for fingerprint in self._fingerprints.values():
            if fingerprint not in (None, _FOLDER):
                count += 1
        return count

    def changed(self) -> list[str]:
        """Return the paths that were changed, deleted or added since the snapshot was taken.

        A file that our own standard output or error is redirected to does not count.
        """
        paths = []
        for path, fingerprint in self._fingerprints.items():
            if _fingerprint_of(path) != fingerprint:
                paths.append(path)
        for folder in self._fully_listed:
            paths += [path for path in _listing(folder) if path not in self._known]

        changed = []
        for path in paths:
            if not innermost(path, self._ignored) and not _is_our_output(path):
                changed.append(path)
        return sorted(changed)


def _is_our_output(path: str) -> bool:
    """Return True if this process's standard output or standard error is redirected to this file."""
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return any(os.path.samestat(status, os.fstat(descriptor)) for descriptor in (1, 2))
    return False
