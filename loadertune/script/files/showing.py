"""Shows a script's Python code its own changes to older files, by patching the functions that read and list.

Reads never pause for the broker, so they would find an older file that the script has overwritten or deleted.
Here each one is sent to where view.py says that the path now leads. Until the script has changed an older
file, a call costs only a look at the journal's size.
"""

import contextlib
import errno
import glob
import importlib.machinery
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from loadertune.script.files.view import View, unpatched
from loadertune.trial import patches

_PATH_MODULES = ("posixpath", "ntpath", "genericpath")
_PURPOSE = "to show the script its changes to older files"


class Showing:
    def __init__(self, view: View) -> None:
        self._view = view

    def install(self) -> None:
        for name in ("stat", "access", "chdir", "listxattr", "getxattr"):
            if hasattr(os, name):  # Only Linux has the last two.
                patches.redirect_everywhere(os, name, self._look, _PURPOSE)
        for name in ("lstat", "readlink"):
            patches.redirect_everywhere(os, name, self._look_without_following, _PURPOSE)
        patches.redirect_everywhere(os, "listdir", self._list_names, _PURPOSE)
        patches.redirect_everywhere(os, "scandir", self._list_entries, _PURPOSE)
        for name in ("get_data", "path_stats"):
            self._show_to_imports(name)

        # The pathlib of Python 3.10 and that of 3.13 keep the real functions in these.
        for holder in (getattr(Path, "_accessor", None), getattr(glob, "_StringGlobber", None)):
            for name in ("stat", "lstat", "readlink", "listdir", "scandir"):
                if getattr(holder, name, None) is getattr(unpatched, name):
                    patches.replace(holder, name, staticmethod(getattr(os, name)), _PURPOSE)

    def _show_to_imports(self, method: str) -> None:
        read = getattr(importlib.machinery.SourceFileLoader, method)

        def read_what_is_shown(loader: Any, path: str) -> Any:
            return read(loader, self.locate(path))

        patches.replace(importlib.machinery.SourceFileLoader, method, read_what_is_shown, _PURPOSE)

    def locate(self, file: Any, follow: bool = True, dir_fd: int | None = None) -> Any:
        """Returns where the file really lies if that is elsewhere, and otherwise what it was given.

        It raises FileNotFoundError if the script has deleted the file.
        """
        if not isinstance(file, str | bytes | os.PathLike) or not self._view.has_changes():
            return file
        name = os.fsdecode(file)
        if dir_fd is not None:
            folder = _folder_behind(dir_fd)
            if folder is None:
                return file
            name = os.path.join(folder, name)
        if name.startswith(("/proc/", "/dev/fd/", "/dev/std")) or not self._view.may_differ(name):
            return file

        path = self._view.resolve(name, follow or name.endswith(os.sep))
        place = self._view.place_of(path)
        if place is None and self._view.is_removed(path):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(file))
        place = place or path
        if _identity(place, follow) == _identity(name, follow):
            return file
        return os.fsencode(place) if isinstance(file, bytes) else place

    def _look(self, look: Callable[..., Any], /, path: Any, *rest: Any, **keywords: Any) -> Any:
        try:
            place = self.locate(path, keywords.get("follow_symlinks", True), keywords.get("dir_fd"))
        except FileNotFoundError:
            if look is unpatched.access:
                return False
            raise
        return look(place, *rest, **keywords)

    def _look_without_following(self, look: Callable[..., Any], /, path: Any, **keywords: Any) -> Any:
        if self._view.has_changes() and not _is_the_guard(sys._getframe(1)):
            path = self.locate(path, follow=False, dir_fd=keywords.get("dir_fd"))
        return look(path, **keywords)

    def _list_names(self, listdir: Callable[..., Any], /, path: Any = None) -> Any:
        if not self._view.has_changes():
            return listdir(path)
        names = listdir(self.locate(path))
        folder = self._resolve_folder(path)
        return [name for name in names if not self._is_hidden(folder, os.fsdecode(name))]

    def _list_entries(self, scandir: Callable[..., Any], /, path: Any = None) -> Any:
        if not self._view.has_changes():
            return scandir(path)
        place = self.locate(path)
        folder = self._resolve_folder(path)
        given = os.curdir if path is None else path
        shown = []
        with scandir(place) as entries:
            for entry in entries:
                name = os.fsdecode(entry.name)
                if folder is None or (place is path and not self._may_differ(folder, entry)):
                    shown.append(entry)
                elif not self._is_hidden(folder, name):
                    spelled = entry.name if isinstance(given, int) else os.path.join(given, entry.name)
                    shown.append(_Entry(entry.name, spelled, Path(folder, name)))
        return _Listing(iter(shown))

    def _may_differ(self, folder: str, entry: "os.DirEntry[Any]") -> bool:
        name = os.fsdecode(entry.name)
        if entry.is_symlink():
            return self._view.may_differ(os.path.join(folder, name))
        return self._view.has_changed(name)

    def _resolve_folder(self, folder: Any) -> str | None:
        if isinstance(folder, int):
            return _folder_behind(folder)
        return self._view.resolve(os.fsdecode(folder or os.curdir), follow=True)

    def _is_hidden(self, folder: str | None, name: str) -> bool:
        if folder is None or not self._view.has_changed(name):
            return False
        return self._view.place_of(os.path.join(folder, name)) is None


class _Entry:
    """Takes the place of an `os.DirEntry`, which would describe the older file."""

    def __init__(self, name: Any, path: Any, resolved: Path) -> None:
        self.name = name
        self.path = path
        self._resolved = resolved

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._resolved, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_symlink(self) -> bool:
        return self._resolved.is_symlink()

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._resolved.is_dir() and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._resolved.is_file() and (follow_symlinks or not self.is_symlink())


class _Listing(contextlib.AbstractContextManager["_Listing"]):
    """Takes the place of what `os.scandir` returns."""

    def __init__(self, entries: Iterator[Any]) -> None:
        self._entries = entries

    def __iter__(self) -> "_Listing":
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def _identity(path: str, follow: bool) -> tuple[int, int] | None:
    try:
        status = unpatched.stat(path, follow_symlinks=follow)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _folder_behind(descriptor: int) -> str | None:
    """Returns None on any system but Linux, which is the only one with a broker."""
    try:
        return str(unpatched.readlink(f"/proc/self/fd/{descriptor}"))
    except OSError:
        return None


def _is_the_guard(caller: FrameType) -> bool:
    """The guard must see the disk as it is, also when it asks through `os.path`."""
    while caller.f_back and caller.f_globals.get("__name__") in _PATH_MODULES:
        caller = caller.f_back
    return caller.f_globals.get("__package__") == __package__
