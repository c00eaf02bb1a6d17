"""Keeps a script from changing the files that were there before it, and notes those that it writes.

A write to an older file goes to a scratch file instead. What cannot be diverted, such as a deletion, stops
the script beforehand. Native code that opens files by itself is not seen, but for torch.save and safetensors.
"""

import builtins
import contextlib
import functools
import importlib
import io
import json
import os
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from loadertune.host.script import source
from loadertune.model.messages import JOURNAL

_CACHES = {"__pycache__", ".cache", "site-packages"}
_REMOVALS = {"os.remove": "delete", "shutil.rmtree": "delete", "os.truncate": "truncate", "os.rename": "move"}


class Protection:
    def __init__(self, scratch: Path, run_folder: Path, began: float, stop: Callable[[str], None]) -> None:
        self.active = True
        self._scratch, self._run_folder, self._began, self._stop = scratch, run_folder, began, stop
        self._diverted: dict[str, str] = {}
        self._noted: set[tuple[str, str]] = set()
        self._at_top_level: list[str] = []
        self._journal = os.open(run_folder / JOURNAL, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def install(self) -> None:
        self._wrap([builtins, io], "open", 0, "file")
        self._wrap([Path], "open", 0, "self")  # on Python 3.10 it holds its own reference to io.open
        self._wrap([torch, torch.serialization], "save", 1, "f", "w")
        with contextlib.suppress(ImportError):
            self._wrap([importlib.import_module("safetensors.torch")], "serialize_file", 1, "filename", "w")
        sys.addaudithook(self._audit)

    def rewritten_at_top_level(self) -> str | None:
        """A file that each spawned worker would write anew as it imports the script."""
        return next((path for path in self._at_top_level if os.path.isfile(path)), None)

    def _wrap(self, owners: list[Any], name: str, place: int, keyword: str, mode: str | None = None) -> None:
        original = getattr(owners[0], name)

        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            how = mode or keywords.get("mode") or (arguments[1] if len(arguments) > 1 else "r")
            if len(arguments) > place:
                path = self._divert(arguments[place], how)
                arguments = (*arguments[:place], path, *arguments[place + 1 :])
            elif keyword in keywords:
                keywords[keyword] = self._divert(keywords[keyword], how)
            return original(*arguments, **keywords)

        # A partial, like the built-in that it replaces, does not become a method when a class holds it.
        replacement = wrapper if owners == [Path] else functools.partial(wrapper)
        for owner in owners:
            setattr(owner, name, functools.update_wrapper(replacement, original))

    def _divert(self, file: Any, mode: Any) -> Any:
        writes = isinstance(mode, str) and ("w" in mode or "a" in mode)
        if not self.active or not (writes or self._diverted) or not (path := self._path_of(file)):
            return file
        if writes and path not in self._diverted and self._is_older(path):
            self._diverted[path] = str(self._scratch / f"kept-{os.getpid()}-{len(self._diverted)}")
        if writes:
            self._note("kept" if path in self._diverted else "written", path, anew="w" in mode)
        return Path(self._diverted[path]) if path in self._diverted else file

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self.active:
            return
        if event == "open":
            flags = arguments[2]
            if flags & (os.O_WRONLY | os.O_RDWR) and (path := self._path_of(arguments[0])):
                if flags & (os.O_TRUNC | os.O_APPEND):
                    self._stop_for_older("overwrite", path)
                self._note("written", path, anew=bool(flags & os.O_TRUNC))
        elif event in _REMOVALS:
            relative_to_a_descriptor = event == "os.remove" and arguments[1] not in (
                -1,
                None,
            )  # inside rmtree
            if not relative_to_a_descriptor and (path := self._path_of(arguments[0], follow=False)):
                self._stop_for_older(_REMOVALS[event], path)
            if event == "os.rename" and (path := self._path_of(arguments[1], follow=False)):
                self._stop_for_older("replace", path)
                self._note("written", path, anew=True)

    def _path_of(self, file: Any, follow: bool = True) -> str | None:
        """None for what is not the user's: descriptors, buffers, caches and our own folder."""
        if not isinstance(file, str | bytes | os.PathLike):
            return None
        path = os.path.realpath(os.fsdecode(file)) if follow else os.path.abspath(os.fsdecode(file))
        ours = path.startswith(os.path.realpath(self._run_folder))
        return None if ours or _CACHES.intersection(Path(path).parts) else path

    def _is_older(self, path: str) -> bool:
        try:
            status = os.lstat(path)
        except OSError:
            return False
        ours = ("written", path) in self._noted
        return (
            stat.S_ISREG(status.st_mode) and status.st_size > 0 and status.st_mtime < self._began and not ours
        )

    def _stop_for_older(self, verb: str, path: str) -> None:
        if older := next(filter(self._is_older, _files_in(path)), None):
            self._stop(f"{verb} {older}")

    def _note(self, what: str, path: str, anew: bool) -> None:
        if (what, path) in self._noted or (what == "written" and self._is_older(path)):
            return
        self._noted.add((what, path))
        os.write(self._journal, json.dumps([what, path]).encode() + b"\n")
        if anew and source.runs_again_in_workers():
            self._at_top_level.append(path)


def _files_in(path: str) -> Iterator[str]:
    yield path
    if not os.path.islink(path):
        yield from (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
