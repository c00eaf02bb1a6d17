"""Finds reads of files that the printed cache would not detect, and so could not check for changes.

The cache detects Python's `open`, and the native functions in `PATH_FUNCTIONS`. Any other native code opens
files unseen. Linux counts the bytes that a process reads and lists what it has mapped. So a profiler looks at
both after every call and return, and asks whether a file that the cache detected explains each change.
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
    """Returns True if the system counts the bytes that this process reads, as Linux does."""
    return (_PROCESS / "io").exists()


def undetected_read(read: Callable[[], object], held_paths: Iterable[Any]) -> str | None:
    """Calls `read`, and returns the name of a function that read a file undetected by the cache, or None.

    The cache could not tell when such a file changes, and would serve stale samples. The files in
    `held_paths` count as detected. The dataset keeps them open, so the cache's key covers them.
    """
    function = None
    for _ in range(_ATTEMPTS):
        with contextlib.closing(_Counters()) as counters, FILE_WATCHER.watching() as files:
            function = _Observer(counters, files, list(held_paths)).run(read)
        if function is None:
            break
    return function


class _Counters:
    """Reads this process's I/O and memory figures from /proc.

    Its files are opened beforehand, so that the cache does not take them for the dataset's.
    """

    def __init__(self) -> None:
        self._descriptors = {name: os.open(_PROCESS / name, os.O_RDONLY) for name in _SOURCES}
        self._own_bytes = 0

    def close(self) -> None:
        for descriptor in self._descriptors.values():
            os.close(descriptor)

    def _text_of(self, name: str) -> bytes:
        """Returns the present content of one file of /proc/self.

        It adds up the bytes that this reads, so that `bytes_read` does not blame the dataset for them.
        """
        descriptor = self._descriptors[name]
        os.lseek(descriptor, 0, os.SEEK_SET)
        chunks = []
        while True:
            chunk = os.read(descriptor, 1 << 16)
            if not chunk:
                break
            chunks.append(chunk)
        text = b"".join(chunks)
        self._own_bytes += len(text)
        return text

    def bytes_read(self) -> int:
        """Returns the bytes that the process has read, less those that this object read from /proc."""
        own_bytes = self._own_bytes
        words = self._text_of("io").split()  # The file begins with "rchar: BYTES".
        return int(words[1]) - own_bytes

    def pages(self) -> int:
        """Returns the size of the process's address space in pages, which grows when a file is mapped."""
        return int(self._text_of("statm").split()[0])

    def mapped_files(self) -> set[bytes]:
        """Returns the paths of the existing files that the process has mapped into memory."""
        paths = set()
        for line in self._text_of("maps").splitlines():
            path = line.split(maxsplit=5)[-1]
            if path.startswith(b"/") and not path.endswith(b"(deleted)"):
                paths.add(path)
        return paths

    def open_files(self) -> list[str]:
        """Returns a path in /proc for each file that the process has open."""
        return [f"{_PROCESS}/fd/{number}" for number in os.listdir(self._descriptors["fd"])]


class _Observer:
    """Profiles one read of a sample, to find native code that reads a file behind the cache's back.

    A *step* is what happens between two events of the profiler.
    """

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
        """Calls `read` under the profiler, and returns the first function that read a file undetected."""
        users_profiler = sys.getprofile()
        sys.setprofile(self._after_step)
        try:
            read()
        finally:
            sys.setprofile(users_profiler)
        return self._culprit

    def _after_step(self, frame: FrameType, event: str, called: Any) -> None:
        """Serves as the hook for `sys.setprofile`, and records the first function that reads a file unseen.

        A read is unseen if the cache did not detect the file, and so would not notice a change to it.
        """
        if self._culprit is not None:
            return
        if self._has_read_undetected() or self._has_mapped_undetected():
            self._culprit = _function_that_ran(frame, event, called)
        if frame.f_code.co_name == "noting_path":
            # This is the function in which the cache wraps each of PATH_FUNCTIONS.
            if event == "call":
                self._patch_depth += 1
            elif event == "return":
                self._patch_depth -= 1

    def _has_read_undetected(self) -> bool:
        """Returns True if bytes were read since the last profiler event, but no detected file explains it.

        The cache detects files that are opened through Python or through a function that it patches.
        """
        bytes_before = self._bytes_read
        self._bytes_read = self._counters.bytes_read()
        notes_before = self._notes
        self._notes = self._files.notes
        if self._bytes_read == bytes_before:
            return False
        if self._patch_depth > 0 or self._notes > notes_before:
            return False  # The step opened a file and said so, as `numpy.fromfile` does.
        return self._known_files().isdisjoint(_identities_of(self._counters.open_files()))

    def _has_mapped_undetected(self) -> bool:
        """Returns True if a file that the cache did not detect was memory-mapped since the last event."""
        pages_before = self._pages
        self._pages = self._counters.pages()
        if self._pages == pages_before:
            return False
        mapped = self._counters.mapped_files() - self._mapped_at_first
        return not _identities_of(mapped) <= self._known_files()

    def _known_files(self) -> set[tuple[int, int]]:
        """Returns the device and inode of each file whose changes the cache would notice."""
        detected_paths = [path for path, _ in list(self._files.versions)]
        return _identities_of(detected_paths + self._held_paths)


def _function_that_ran(frame: FrameType, event: str, called: Any) -> str | None:
    """Returns the name of the function that was running just before this event of the profiler.

    It returns None for `os.cpu_count`, which reads a file of the system's and no data.
    """
    if event in ("c_return", "c_exception"):
        if called is os.cpu_count:
            return None
        return str(called.__name__)
    if event == "call" and frame.f_back is not None:
        return frame.f_back.f_code.co_name
    return frame.f_code.co_name


def _identities_of(paths: Iterable[Any]) -> set[tuple[int, int]]:
    """Returns the device and inode of each of these paths that exists."""
    identities = set()
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            info = unwatched_stat(path)
            identities.add((info.st_dev, info.st_ino))
    return identities
