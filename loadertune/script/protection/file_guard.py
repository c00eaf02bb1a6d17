"""Keeps Python code from changing older files wherever Linux does not isolate them.

A write goes to a scratch copy instead. What cannot be diverted, such as a deletion, is stopped beforehand.
"""

import builtins
import contextlib
import errno
import functools
import hashlib
import importlib
import io
import os
import pkgutil
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from loadertune.script.protection import commands
from loadertune.script.protection.ownership import Ownership, everything_in, real_path
from loadertune.script.protection.plan import Plan

_LARGEST_COPY = 256 << 20
_WRITING = os.O_WRONLY | os.O_RDWR
_CREATES = {"os.mkdir": 0, "os.link": 1, "os.symlink": 1, "sqlite3.connect": 0}  # the path's place
_CHANGES = {"os.remove": "delete", "os.rmdir": "delete", "shutil.rmtree": "delete", "os.truncate": "truncate"}
Redirect = Callable[..., Any]  # takes a function and a call's arguments, and makes the call


def deny(harm: str) -> None:
    raise PermissionError(f"loadertune stopped this before it could {harm}")


class _Replacement(functools.partial[Any]):
    """Like a built-in, it does not become a method when a class holds it, and it pickles by name."""

    place = ""

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.place,)


def replace_function(owner: Any, name: str, redirect: Redirect) -> None:
    """Also in modules that have taken a reference to it, as tarfile does with `open`."""
    original = getattr(owner, name)
    replacement = _Replacement(redirect, original)
    functools.update_wrapper(replacement, original)
    replacement.place = f"{owner.__name__}:{name}"
    for module in list(sys.modules.values()):
        names = vars(module) if type(module) is type(sys) and module.__name__ != os.name else {}
        names.update({key: replacement for key, value in list(names.items()) if value is original})
    for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if original in abilities:
            abilities.add(replacement)


def guard_a_child(folder: Path) -> None:
    FileGuard(Plan.load(folder)).install()


class FileGuard:
    def __init__(self, plan: Plan) -> None:
        self.stop: Callable[[str], None] = deny
        self.writing: Callable[[str, bool], None] = lambda path, anew: (
            None
        )  # told of every file of the user's
        self.files = Ownership(plan)
        self._scratch = Path(plan.folder, "diverted")
        self._diverted: set[str] = set()  # by name alone, so that other reads cost next to nothing

    def install(self) -> None:
        replace_function(builtins, "open", self._open)
        replace_function(os, "open", self._open_descriptor)
        replace_function(torch, "save", functools.partial(self._save, 1, "f"))
        replace_function(np, "savetxt", functools.partial(self._save, 0, "fname"))
        for name in ("utime", "chmod"):
            replace_function(os, name, self._set_metadata)
        for name in ("rename", "replace"):
            replace_function(os, name, _rename)
        with contextlib.suppress(ImportError):
            replace_function(importlib.import_module("sqlite3"), "connect", self._connect)
        with contextlib.suppress(ImportError):
            safetensors = importlib.import_module("safetensors")
            replace_function(safetensors, "serialize_file", functools.partial(self._save, 1, "filename"))
        if accessor := getattr(Path, "_accessor", None):  # Python 3.10
            accessor.open = io.open
        if windows := sys.modules.get("_winapi"):
            vars(windows).pop("CopyFile2", None)  # shutil.copy2 then uses `open`
        _map_large_files_privately()
        sys.addaudithook(self._audit)

    def _open(
        self, open_: Callable[..., Any], file: Any, mode: str = "r", *rest: Any, **keywords: Any
    ) -> Any:
        if not {"w", "a", "+"}.isdisjoint(mode) and "opener" not in keywords:
            file = self._for_writing(file, anew="w" in mode, appends="a" in mode)
        elif self._diverted:
            file = self._for_reading(file)
        return open_(file, mode, *rest, **keywords)

    def _open_descriptor(
        self, open_: Callable[..., int], path: Any, flags: int, *rest: Any, **more: Any
    ) -> int:
        if flags & _WRITING and not flags & os.O_EXCL and more.get("dir_fd") is None:
            path = self._for_writing(path, bool(flags & os.O_TRUNC), bool(flags & os.O_APPEND))
        return open_(path, flags, *rest, **more)

    def _save(self, place: int, name: str, save: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """For functions that open the file in native code."""
        given = list(arguments)
        where: Any = (given, place) if len(given) > place else (keywords, name)
        with contextlib.suppress(KeyError):
            where[0][where[1]] = self._for_writing(where[0][where[1]], anew=True, even_in_a_cache=True)
        return save(*given, **keywords)

    def _connect(self, connect: Callable[..., Any], database: Any, *rest: Any, **keywords: Any) -> Any:
        name = os.fsdecode(database)
        if keywords.get("uri") and name.startswith("file:"):
            name, _, query = name.removeprefix("file:").partition("?")
            name = "" if "mode=ro" in query or "immutable" in query else name
        path = real_path(name) if name not in ("", ":memory:") else None
        if not (path and self.files.needs_guarding(path) and self.files.is_older(path)):
            return connect(database, *rest, **keywords)
        if os.path.getsize(path) > _LARGEST_COPY:  # most likely the dataset
            return connect(f"{Path(path).as_uri()}?mode=ro", *rest, **keywords | {"uri": True})
        return connect(self._for_writing(path), *rest, **keywords)

    def _set_metadata(self, change: Callable[..., None], path: Any, *rest: Any, **keywords: Any) -> None:
        real = real_path(path)
        if not (real and self.files.needs_guarding(real) and self.files.is_older(real)):
            change(path, *rest, **keywords)

    def _stand_in(self, path: str) -> Path:
        return self._scratch / hashlib.sha256(os.fsencode(path)).hexdigest()[:16] / os.path.basename(path)

    def _for_reading(self, file: Any) -> Any:
        if isinstance(file, str | os.PathLike) and os.path.basename(file) in self._diverted:
            stand_in = self._stand_in(os.path.realpath(file))
            return stand_in if stand_in.exists() else file
        return file

    def _for_writing(
        self, file: Any, anew: bool = False, appends: bool = False, even_in_a_cache: bool = False
    ) -> Any:
        if not ((path := real_path(file)) and self.files.is_users(path)):
            return file
        self.writing(path, anew)
        if not self.files.needs_guarding(path, even_in_a_cache):
            return file
        if not self.files.is_older(path):
            if self.files.needs_guarding(path):
                self.files.note_if_new(path)
            return file
        stand_in = self._stand_in(path)
        if not stand_in.exists():
            is_small = os.path.getsize(path) <= _LARGEST_COPY
            if not (anew or appends or is_small):
                self.stop(f"open {path} for writing, which is too large to copy")
            content = Path(path).read_bytes() if is_small and not anew else b""
            stand_in.parent.mkdir(parents=True, exist_ok=True)
            stand_in.write_bytes(content)
            self.files.journal.add("diverted", path)
        self._diverted |= {os.path.basename(path), os.path.basename(os.fsdecode(file))}
        return str(stand_in)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            if arguments[2] & _WRITING and (path := self._guarded(arguments[0])):
                if not arguments[2] & os.O_EXCL:
                    self._stop_for_older("overwrite", path)
                self.files.note_if_new(path)
        elif event in _CREATES:
            if path := self._guarded(arguments[_CREATES[event]], follow=False):
                self.files.note_if_new(path)
        elif event in _CHANGES:
            # rmtree names what it removes relative to a descriptor, and has been checked as a whole.
            is_relative = event in ("os.remove", "os.rmdir") and arguments[1] not in (-1, None)
            if not is_relative and (path := self._guarded(arguments[0], follow=event == "os.truncate")):
                self._stop_for_older(_CHANGES[event], path)
                self.files.note_older_folders(path)
        elif event == "os.rename":
            self._check_rename(*arguments[:2])
        elif event in commands.STARTS and (words := commands.command_of(event, arguments)):
            folder = arguments[2] if event == "subprocess.Popen" else None
            self._check_command(words, real_path(folder or os.curdir) or commands.UNKNOWN)

    def _guarded(self, file: Any, follow: bool = True) -> str | None:
        path = real_path(file, follow)
        return path if path and self.files.needs_guarding(path) else None

    def _stop_for_older(self, verb: str, path: str) -> None:
        guarded = filter(self.files.needs_guarding, everything_in(path))
        if older := next(filter(self.files.is_older, guarded), None):
            self.stop(f"{verb} {older}")

    def _check_rename(self, old: Any, new: Any) -> None:
        source, target = (real_path(path, follow=False) or "" for path in (old, new))
        if self.files.needs_guarding(source):
            self._stop_for_older("move", source)
            self.files.note_older_folders(source)
        if self.files.needs_guarding(target):
            self._stop_for_older("replace", target)
            for path in everything_in(source):
                self.files.note_if_new(target + path.removeprefix(source))

    def _check_command(self, words: list[str], folder: str) -> None:
        for name in commands.changed_by(words, folder):
            if name == commands.UNKNOWN:
                self.stop(f"run `{words[-1]:.60}`, which may change any file")
            for path in filter(None, {self._guarded(name, follow) for follow in (False, True)}):
                self._stop_for_older(f"run `{os.path.basename(words[0])}` on", path)


def _rename(rename: Callable[..., None], src: Any, dst: Any, **keywords: Any) -> None:
    """An overlay cannot rename an older folder, and nothing can be renamed into or out of one."""
    try:
        rename(src, dst, **keywords)
    except OSError as error:
        if error.errno != errno.EXDEV or keywords:
            raise
        if os.path.isdir(src):
            shutil.copytree(src, dst, symlinks=True, dirs_exist_ok=True)
            shutil.rmtree(src)
        else:
            shutil.copy2(src, dst, follow_symlinks=False)
            os.remove(src)


def _map_large_files_privately() -> None:
    """numpy.memmap opens for writing by default, and either protection would then copy a whole dataset."""
    original: Any = np.memmap.__new__
    began = time.time()

    def __new__(
        kind: Any, filename: Any, dtype: Any = np.uint8, mode: str = "r+", *rest: Any, **more: Any
    ) -> Any:
        path = real_path(filename) if mode in ("r+", "readwrite") else None
        is_large = path and os.path.isfile(path) and os.path.getsize(path) > _LARGEST_COPY
        is_older = path and is_large and os.path.getmtime(path) < began
        return original(kind, filename, dtype, "c" if is_older else mode, *rest, **more)

    np.memmap.__new__ = __new__  # type: ignore[method-assign,assignment]
