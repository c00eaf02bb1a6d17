"""Finds reads of files that the printed cache would not hear of, and so could not check for changes.

The cache hears of Python's `open`, and of the native functions in `PATH_FUNCTIONS`. Any other native code
opens files in silence. Linux counts the bytes that a process reads and lists what it has mapped, so a
profiler looks at both after every call and return, and asks whether a file that the cache heard of explains
each change.
"""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType
from typing import Any

from loadertune.remedies.caching.printed_files import FILE_WATCHER, FilesRead
from loadertune.remedies.caching.printed_versions import unwatched_stat

_PROCESS = Path("/proc/self")
_SOURCES = ("io", "statm", "maps", "fd")
_ATTEMPTS = 3  # The count includes the process's other threads, so only a repeated finding is believed.


def can_be_observed() -> bool:
    return (_PROCESS / "io").exists()


def unheard_read(read: Callable[[], object], held_paths: Iterable[Any]) -> str | None:
    """Calls `read`, and returns the function in which it read a file unheard, if there is one.

    The key covers the files in `held_paths`, which the dataset keeps open.
    """
    function = None
    for _ in range(_ATTEMPTS):
        with contextlib.closing(_Counters()) as counters, FILE_WATCHER.watching() as files:
            function = _Observer(counters, files, list(held_paths)).run(read)
        if function is None:
            break
    return function


class _Counters:
    """What Linux tells about this process. All is opened beforehand, so that the cache hears of none."""

    def __init__(self) -> None:
        self._descriptors = {name: os.open(_PROCESS / name, os.O_RDONLY) for name in _SOURCES}
        self._own_bytes = 0

    def close(self) -> None:
        for descriptor in self._descriptors.values():
            os.close(descriptor)

    def _text_of(self, name: str) -> bytes:
        descriptor = self._descriptors[name]
        os.lseek(descriptor, 0, os.SEEK_SET)
        text = b"".join(iter(lambda: os.read(descriptor, 1 << 16), b""))
        self._own_bytes += len(text)
        return text

    def bytes_read(self) -> int:
        """Returns the bytes that the process has read, less those that were read here."""
        own_bytes = self._own_bytes
        return int(self._text_of("io").split()[1]) - own_bytes

    def pages(self) -> int:
        return int(self._text_of("statm").split()[0])

    def mapped_files(self) -> set[bytes]:
        rows = [line.split(maxsplit=5) for line in self._text_of("maps").splitlines()]
        return {row[-1] for row in rows if row[-1].startswith(b"/") and not row[-1].endswith(b"(deleted)")}

    def open_files(self) -> list[str]:
        return [f"{_PROCESS}/fd/{number}" for number in os.listdir(self._descriptors["fd"])]


class _Observer:
    """Watches one read. A step is what happens between two events of the profiler."""

    def __init__(self, counters: _Counters, files: FilesRead, held_paths: list[Any]) -> None:
        self._counters = counters
        self._files = files
        self._held_paths = held_paths
        self._culprit: str | None = None
        self._patch_depth = 0  # It is above 0 inside one of the functions that the cache patches.
        self._notes = files.notes
        self._mapped_at_first = counters.mapped_files()
        self._pages = counters.pages()
        self._bytes_read = counters.bytes_read()

    def run(self, read: Callable[[], object]) -> str | None:
        users_profiler = sys.getprofile()
        sys.setprofile(self._after_step)
        try:
            read()
        finally:
            sys.setprofile(users_profiler)
        return self._culprit

    def _after_step(self, frame: FrameType, event: str, called: Any) -> None:
        if self._culprit is not None:
            return
        if self._has_read_unheard() or self._has_mapped_unheard():
            self._culprit = _function_that_ran(frame, event, called)
        if frame.f_code.co_name == "noting_path":
            self._patch_depth += {"call": 1, "return": -1}.get(event, 0)

    def _has_read_unheard(self) -> bool:
        bytes_before, self._bytes_read = self._bytes_read, self._counters.bytes_read()
        notes_before, self._notes = self._notes, self._files.notes
        if self._bytes_read == bytes_before:
            return False
        if self._patch_depth > 0 or self._notes > notes_before:
            return False  # The step opened a file and said so, as `numpy.fromfile` does.
        return self._known_files().isdisjoint(_identities_of(self._counters.open_files()))

    def _has_mapped_unheard(self) -> bool:
        pages_before, self._pages = self._pages, self._counters.pages()
        if self._pages == pages_before:
            return False
        mapped = self._counters.mapped_files() - self._mapped_at_first
        return not _identities_of(mapped) <= self._known_files()

    def _known_files(self) -> set[tuple[int, int]]:
        heard_paths = [path for path, _ in list(self._files.versions)]
        return _identities_of(heard_paths + self._held_paths)


def _function_that_ran(frame: FrameType, event: str, called: Any) -> str | None:
    """Names the function that took the step before this event, unless it only asks about the machine."""
    if event in ("c_return", "c_exception"):
        return None if called is os.cpu_count else str(called.__name__)
    if event == "call" and frame.f_back is not None:
        return frame.f_back.f_code.co_name
    return frame.f_code.co_name


def _identities_of(paths: Iterable[Any]) -> set[tuple[int, int]]:
    identities = set()
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            info = unwatched_stat(path)
            identities.add((info.st_dev, info.st_ino))
    return identities
