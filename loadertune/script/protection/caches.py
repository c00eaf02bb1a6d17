"""Tells a download or a preprocessed dataset from a script's outputs, so that later set-ups can keep it.

A cache is what the first set-up made, and either read back or had looked for beforehand.
"""

import contextlib
import itertools
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from loadertune.script import source
from loadertune.script.protection.file_guard import replace_function
from loadertune.script.protection.journal import Entry, Journal
from loadertune.script.protection.ownership import is_cache

_SLOW_TO_FILL = 0.5  # seconds. Scripts look for their output folder too, but put a config there at once
_RECORDS = (".yaml", ".yml", ".toml", ".json", ".log", ".txt", ".py")  # of a run, and no sign of a cache
_MOST_WATCHED = 50_000
_CLOCK_TICK = 0.02  # by which a file's time may trail the clock


class CacheWatcher:
    """In the script's first run."""

    def __init__(self) -> None:
        self._began = time.time() - _CLOCK_TICK
        self._read: set[str] = set()
        self._missed: dict[str, float] = {}

    def install(self) -> None:
        replace_function(os, "stat", self._stat)
        sys.addaudithook(self._audit)

    def _stat(self, stat: Callable[..., Any], path: Any, **keywords: Any) -> Any:
        try:
            return stat(path, **keywords)
        except FileNotFoundError:
            callers = itertools.islice(source.frames(sys._getframe(1)), 3)
            if not any(
                f.f_code.co_name == "makedirs" or f.f_globals.get("__package__") == __package__
                for f in callers
            ):
                self._missed.setdefault(os.path.abspath(os.fsdecode(path)), time.time())
            raise

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        reads = event in ("os.scandir", "os.listdir") or (event == "open" and not arguments[2] & os.O_WRONLY)
        is_named = reads and isinstance(arguments[0], str | os.PathLike) and len(self._read) < _MOST_WATCHED
        if is_named and not (event == "open" and arguments[2] & os.O_CREAT):
            self._read.add(os.path.abspath(arguments[0]))

    def record(self, journal: Journal, set_up_ended: float) -> None:
        for path in filter(self._has_changed, list(self._read)):
            journal.add("read", os.path.realpath(path))
        for path in filter(self._has_changed, list(self._missed)):
            journal.add("missed", os.path.realpath(path), self._missed[path])
        for file in psutil.Process().open_files():
            if getattr(file, "mode", "r") in ("w", "a"):  # only Linux tells
                journal.add("open", file.path)
        journal.add("set-up-ended", "", set_up_ended)

    def _has_changed(self, path: str) -> bool:
        with contextlib.suppress(OSError, ValueError):
            return os.lstat(path).st_ctime >= self._began
        return False


def caches_among(new: dict[str, str], entries: list[Entry]) -> list[str]:
    """`new` has each path that the first run created, with where it lies now. A new folder is kept whole,
    since the files that native code reads are never seen.
    """
    ended = max((entry.time for entry in entries if entry.kind == "set-up-ended"), default=0.0)
    logs = {entry.path for entry in entries if entry.kind == "open"}
    files = (path for path, place in new.items() if path not in logs and _is_file(place))
    made = {path: when for path in files if (when := os.lstat(new[path]).st_ctime) <= ended}

    def top_of(path: str) -> str:
        return next((str(up) for up in reversed(Path(path).parents) if str(up) in new), path)

    tops = {path: top_of(path) for path in made}
    data = (path for path in made if not path.endswith(_RECORDS))
    filled = {tops[path]: made[path] for path in sorted(data, key=made.__getitem__)}

    def is_a_sign(entry: Entry) -> bool:
        if entry.path not in new or _is_file(new[entry.path]):
            return entry.path in made
        return entry.kind == "read" or filled.get(top_of(entry.path), 0.0) > entry.time + _SLOW_TO_FILL

    wanted = {top_of(e.path) for e in entries if e.kind in ("read", "missed") and is_a_sign(e)}
    return [path for path in made if tops[path] in wanted or is_cache(path)]


def _is_file(path: str) -> bool:
    return os.path.islink(path) or os.path.isfile(path)
