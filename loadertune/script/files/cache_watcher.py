"""Records what a script's first run reads, looks for and downloads, so that its caches can be told."""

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

_MOST_WATCHED = 50_000
_SMALLEST_DOWNLOAD = 1024  # A smaller file may have the size of some reply by chance.
_CLOCK_TICK = 0.02  # A file's time may trail the clock by this much.


class CacheWatcher(Listener):
    def __init__(self) -> None:
        self._began = time.time() - _CLOCK_TICK
        self._read: set[str] = set()
        self._missed_at: dict[str, float] = {}
        self._announced_sizes: set[int] = set()

    def install(self) -> None:
        patches.redirect_everywhere(os, "stat", self._stat, "to see which missing files the script looks for")
        import_hooks.when_imported("http.client", self._watch_replies)

    def _watch_replies(self, client: ModuleType) -> None:
        read_the_headers = client.HTTPResponse.begin

        def begin(reply: Any) -> None:
            read_the_headers(reply)
            if reply.status == client.OK and (reply.length or 0) >= _SMALLEST_DOWNLOAD:
                self._announced_sizes.add(reply.length)

        patches.replace(client.HTTPResponse, "begin", begin, "to tell downloads by their sizes")

    def opening(self, file: Any, flags: int) -> None:
        if not flags & (os.O_WRONLY | os.O_CREAT):
            self._note_read(file)

    def listing(self, folder: Any) -> None:
        self._note_read(folder)

    def _note_read(self, file: Any) -> None:
        if isinstance(file, str | os.PathLike) and len(self._read) < _MOST_WATCHED:
            self._read.add(os.path.abspath(file))

    def _stat(self, stat: Callable[..., Any], path: Any, **keywords: Any) -> Any:
        try:
            return stat(path, **keywords)
        except FileNotFoundError:
            if _is_the_script_looking(sys._getframe(1)):
                self._missed_at.setdefault(os.path.abspath(os.fsdecode(path)), time.time())
            raise

    def record(self, journal: Journal, set_up_ended: float) -> None:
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
        with contextlib.suppress(OSError, ValueError):
            return os.lstat(path).st_ctime >= self._began
        return False


def _is_the_script_looking(caller: FrameType) -> bool:
    """`os.makedirs` and our own file guard also look for files, but not because they hope for a cache."""
    for frame in itertools.islice(source.frames(caller), 3):
        if frame.f_code.co_name == "makedirs" or frame.f_globals.get("__package__") == __package__:
            return False
    return True
