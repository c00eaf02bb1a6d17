"""Records which files a script's first run reads, looks for and downloads.

caches.py uses these records to tell the script's caches, which later runs may reuse, from its outputs.
"""

import contextlib
import itertools
import os
import sys
import time
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import psutil

from loadertune.machine.processes import ignore_if_gone
from loadertune.script.files.journal import Journal
from loadertune.script.inside import source
from loadertune.script.inside.listener import Listener
from loadertune.trial import import_hooks, patches

_MOST_WATCHED = 50_000  # No more paths than this are remembered as read.
_CALLERS_CHECKED = 3  # `os.makedirs` reaches `os.stat` within this many frames.
_SMALLEST_DOWNLOAD = 1024  # A smaller file may have the size of some reply by chance.
_CLOCK_TICK = 0.02  # A file's time may trail the clock by this much.


class CacheWatcher(Listener):
    """Notes the files that the script reads or fails to find, and the sizes of its HTTP downloads."""

    def __init__(self) -> None:
        self._began = time.time() - _CLOCK_TICK
        self._read: set[str] = set()
        self._missed_at: dict[str, float] = {}
        self._announced_sizes: set[int] = set()

    def install(self) -> None:
        """Patch `os.stat` and `http.client`, to see failed looks for files and the sizes of downloads."""
        patches.redirect_everywhere(os, "stat", self._stat, "to see which missing files the script looks for")
        import_hooks.when_imported("http.client", self._watch_replies)

    def _watch_replies(self, client: ModuleType) -> None:
        """Patch `http.client` to record the announced size of each successful response that is not tiny."""
        read_the_headers = client.HTTPResponse.begin

        def begin(reply: Any) -> None:
            read_the_headers(reply)
            if reply.status == client.OK and (reply.length or 0) >= _SMALLEST_DOWNLOAD:
                self._announced_sizes.add(reply.length)

        patches.replace(client.HTTPResponse, "begin", begin, "to tell downloads by their sizes")

    def opening(self, file: Any, flags: int) -> None:
        """Remember a file that the script opens for reading."""
        if not flags & (os.O_WRONLY | os.O_CREAT):
            self._note_read(file)

    def listing(self, folder: Any) -> None:
        self._note_read(folder)

    def _note_read(self, file: Any) -> None:
        """Remember that the script has read a path. Descriptors are ignored, and so is any excess."""
        if isinstance(file, str | os.PathLike) and len(self._read) < _MOST_WATCHED:
            self._read.add(os.path.abspath(file))

    def _stat(self, stat: Callable[..., Any], path: Any, **keywords: Any) -> Any:
        """Call the real `os.stat`, and remember when the script first looked for a path that was missing."""
        try:
            return stat(path, **keywords)
        except FileNotFoundError:
            if _is_the_script_looking(sys._getframe(1)):
                full_path = os.path.abspath(os.fsdecode(path))
                self._missed_at.setdefault(full_path, time.time())
            raise

    def record(self, journal: Journal, set_up_ended: float) -> None:
        """Log the script's reads, failed looks for files and downloads, once it has been stopped.

        They later show which of its new files are caches that another run may reuse. A read or a failed look
        is logged only if that file was made or changed during this run. `set_up_ended` is the time at which
        the script began its main loop.
        """
        for path in list(self._read):
            if self._has_changed(path):
                journal.add("read", os.path.realpath(path))
        for path, missed_at in list(self._missed_at.items()):
            if self._has_changed(path):
                journal.add("missed", os.path.realpath(path), missed_at)
        open_files = []
        with ignore_if_gone:
            open_files = psutil.Process().open_files()
        for file in open_files:
            if getattr(file, "mode", "r") in ("w", "a"):  # Only Linux tells the mode.
                journal.add("open", file.path)
        for size in list(self._announced_sizes):
            journal.add("downloaded", "", detail=size)
        journal.add("set-up-ended", "", set_up_ended)

    def _has_changed(self, path: str) -> bool:
        """Return True if the file exists, and was created or changed after the script started."""
        with contextlib.suppress(OSError, ValueError):
            return os.lstat(path).st_ctime >= self._began
        return False


def _is_the_script_looking(caller: FrameType) -> bool:
    """Return False if a call of `os.stat` comes from `os.makedirs`, `shutil` or loadertune's file patches.

    A script that looks for a missing file and then creates it is probably filling a cache. These callers also
    look for missing files, but that is no such sign.
    """
    for frame in itertools.islice(source.frames(caller), _CALLERS_CHECKED):
        is_ours = frame.f_globals.get("__package__") == __package__
        is_copying = frame.f_globals.get("__name__") == "shutil"
        if is_ours or is_copying or frame.f_code.co_name == "makedirs":
            return False
    return True
