"""Keeps a script from changing the files that were there before it, and notes those that it writes.

A write to an older file goes to a scratch file instead. What cannot be diverted, such as a deletion, stops
the script beforehand. Native code that opens files by itself is not seen, but for torch.save and safetensors.
"""

import builtins
import contextlib
import functools
import glob
import importlib
import io
import os
import re
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from loadertune.script import journal, launches, source

_CACHES = {"__pycache__", "site-packages"}
_REMOVALS = {"os.remove": "delete", "shutil.rmtree": "delete", "os.truncate": "truncate", "os.rename": "move"}
_MOST_COPIED = 256 << 20


class FileGuard:
    def __init__(
        self, scratch: Path, began: float, stop: Callable[[str], None], saving: Callable[[], None]
    ) -> None:
        """`saving` is told before a checkpoint goes anywhere but to a scratch file."""
        self.active = True
        self._scratch, self._began, self._stop, self._saving = scratch, began, stop, saving
        self._ours = os.path.join(os.path.realpath(scratch.parent), "")
        caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._caches = os.path.join(os.path.realpath(caches), "")
        self._diverted: dict[str, str] = {}
        self._copied = 0
        self._noted = set(journal.read(scratch.parent))
        self._at_top_level: list[str] = []
        self._journal = journal.Writer(scratch.parent)

    def install(self) -> None:
        self._wrap([builtins, io], "open", 0, "file")
        self._wrap([Path], "open", 0, "self")  # on Python 3.10 it holds its own reference to io.open
        self._wrap([torch, torch.serialization], "save", 1, "f", saves=True)
        with contextlib.suppress(ImportError):
            safetensors = importlib.import_module("safetensors.torch")
            self._wrap([safetensors], "serialize_file", 1, "filename", saves=True)
        vars(os)["mkdir"] = functools.partial(self._make_folder, os.mkdir)
        sys.addaudithook(self._audit)

    def _make_folder(self, make: Callable[..., None], path: Any, *arguments: Any, **keywords: Any) -> None:
        """One that an earlier run of the script made must not fail this one."""
        known = self._path_of(path) if self.active and "dir_fd" not in keywords else None
        if not (known and ("folder", known) in self._noted and os.path.isdir(known)):
            make(path, *arguments, **keywords)
            if known:
                self._note("folder", known, anew=False)

    def rewritten_at_top_level(self) -> str | None:
        """A file that each spawned worker would write anew as it imports the script."""
        return next((path for path in self._at_top_level if os.path.isfile(path)), None)

    def _wrap(self, owners: list[Any], name: str, place: int, keyword: str, saves: bool = False) -> None:
        original = getattr(owners[0], name)

        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            mode = "w" if saves else keywords.get("mode") or (arguments[1] if len(arguments) > 1 else "r")
            if len(arguments) > place:
                path = self._divert(arguments[place], str(mode), saves)
                arguments = (*arguments[:place], path, *arguments[place + 1 :])
            elif keyword in keywords:
                keywords[keyword] = self._divert(keywords[keyword], str(mode), saves)
            return original(*arguments, **keywords)

        # A partial, like the built-in that it replaces, does not become a method when a class holds it.
        replacement = wrapper if owners == [Path] else functools.partial(wrapper)
        for owner in owners:
            setattr(owner, name, functools.update_wrapper(replacement, original))

    def _divert(self, file: Any, mode: str, saves: bool) -> Any:
        writes = "w" in mode or "a" in mode or "+" in mode
        if not self.active or not (writes or self._diverted):
            return file
        path = self._path_of(file, in_caches=saves)
        if writes and path and path not in self._diverted and self._is_older(path):
            self._make_stand_in(path, mode)
        if saves and path not in self._diverted:
            self._saving()
        if writes and path:
            self._note("kept" if path in self._diverted else "written", path, anew="w" in mode)
        return Path(self._diverted[path]) if path and path in self._diverted else file

    def _make_stand_in(self, path: str, mode: str) -> None:
        stand_in = str(self._scratch / f"kept-{os.getpid()}-{len(self._diverted)}")
        size = os.path.getsize(path)
        if "w" not in mode and self._copied + size <= _MOST_COPIED:
            self._copied += size
            shutil.copyfile(path, stand_in)
        elif "r" in mode:
            return  # r+ is numpy.memmap's default, so a file this large is most likely a dataset being read
        self._diverted[path] = stand_in

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self.active:
            return
        if event == "open":
            flags = arguments[2]
            if flags & (os.O_WRONLY | os.O_RDWR) and (path := self._path_of(arguments[0])):
                if flags & (os.O_TRUNC | os.O_APPEND):
                    self._stop_for_older("overwrite", path)
                self._note("written", path, anew=bool(flags & os.O_TRUNC))
        elif command := launches.command_of(event, arguments):
            for verb, path in _harmed_by(command):
                self._stop_for_older(verb, os.path.abspath(path))
        elif event in _REMOVALS:
            inside_rmtree = event == "os.remove" and arguments[1] not in (-1, None)  # and checked with it
            if not inside_rmtree and (path := self._path_of(arguments[0], follow=False)):
                self._stop_for_older(_REMOVALS[event], path)
            if event == "os.rename" and (path := self._path_of(arguments[1], follow=False)):
                self._stop_for_older("replace", path)
                self._note("written", path, anew=True)

    def _path_of(self, file: Any, follow: bool = True, in_caches: bool = False) -> str | None:
        """None for what is not the user's: descriptors, buffers, caches and our own folder."""
        if not isinstance(file, str | bytes | os.PathLike):
            return None
        path = os.path.realpath(os.fsdecode(file)) if follow else os.path.abspath(os.fsdecode(file))
        cached = path.startswith(self._caches) or _CACHES.intersection(Path(path).parts)
        return None if path.startswith(self._ours) or (cached and not in_caches) else path

    def _is_older(self, path: str) -> bool:
        try:
            status = os.lstat(path)
        except OSError:
            return False
        # The time tells what native code made for the script. One in the future is from another clock.
        ours = ("written", path) in self._noted or self._began <= status.st_mtime <= time.time()
        return stat.S_ISREG(status.st_mode) and status.st_size > 0 and not ours

    def _stop_for_older(self, verb: str, path: str) -> None:
        if older := next(filter(self._is_older, _files_in(path)), None):
            self._stop(f"{verb} {older}")

    def _note(self, what: journal.Kind, path: str, anew: bool) -> None:
        if what == "written" and self._is_older(path):
            return
        if (what, path) not in self._noted:
            self._noted.add((what, path))
            self._journal.add(what, path)
        if anew and path not in self._at_top_level and source.runs_again_in_workers():
            self._at_top_level.append(path)


def _harmed_by(command: list[str]) -> Iterator[tuple[str, str]]:
    """What a plain rm, mv or cp in a shell command would take away."""
    for part in re.split(r"[;&|\n]", " ".join(command).partition(" -c ")[2] or " ".join(command)):
        program, *words = [word.strip("'\"") for word in part.split() if not word.startswith("-")] or [""]
        paths = [path for word in words for path in glob.glob(os.path.expanduser(word))]
        name = os.path.basename(program)
        if name == "rm":
            yield from (("delete", path) for path in paths)
        elif name in ("mv", "cp") and len(words) > 1:
            sources, into = [path for path in paths if path != words[-1]], words[-1]
            yield from (("move", path) for path in sources if name == "mv")
            for path in sources:
                yield "overwrite", os.path.join(into, os.path.basename(path)) if os.path.isdir(into) else into


def _files_in(path: str) -> Iterator[str]:
    yield path
    if not os.path.islink(path):
        yield from (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
