"""Shows a script its own changes to preexisting files, by patching the Python functions that read and list.

The broker sees only writes, so a read would still find a preexisting file that the script has overwritten or
deleted. Here each read is sent to where view.py says that the path now leads. Until the script has changed a
preexisting file, a call costs only a look at the journal's size.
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
    """Patches `os.stat`, `os.listdir` and the like, so that a script sees the changes that we only pretend.

    Its writes to preexisting files went to scratch copies, and the files that it deleted are still on the
    disk.
    """

    def __init__(self, view: View) -> None:
        self._view = view

    def install(self) -> None:
        """Patch the functions that inspect paths and list folders, and those that read imported source."""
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
        """Patch a method of Python's source loader, so that imports see a file that the script has rewritten.

        The new contents are in a scratch copy, since the user's own file is never changed.
        """
        read = getattr(importlib.machinery.SourceFileLoader, method)

        def read_what_is_shown(loader: Any, path: str) -> Any:
            return read(loader, self.locate(path))

        patches.replace(importlib.machinery.SourceFileLoader, method, read_what_is_shown, _PURPOSE)

    def locate(self, file: Any, follow: bool = True, dir_fd: int | None = None) -> Any:
        """Return the scratch copy that holds what the script has written to a path, or else `file` itself.

        This raises FileNotFoundError if the script has deleted the file, although we have left it on the
        disk. `follow` and `dir_fd` mean what `follow_symlinks` and `dir_fd` do for `os.stat`.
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
        """Run in place of a function like `os.stat`, which is `look`, so that the script sees its changes.

        A file whose writes went to a scratch copy is looked up there, and one that we only pretended to
        delete is missing.
        """
        try:
            follow = keywords.get("follow_symlinks", True)
            place = self.locate(path, follow, keywords.get("dir_fd"))
        except FileNotFoundError:
            if look is unpatched.access:
                return False
            raise
        return look(place, *rest, **keywords)

    def _look_without_following(self, look: Callable[..., Any], /, path: Any, **keywords: Any) -> Any:
        """Run in place of `os.lstat` or `os.readlink`, so that the script sees its changes to older files.

        Calls from loadertune's own file protection see the real disk, where those files are unchanged.
        """
        if self._view.has_changes() and not _is_the_guard(sys._getframe(1)):
            path = self.locate(path, follow=False, dir_fd=keywords.get("dir_fd"))
        return look(path, **keywords)

    def _list_names(self, listdir: Callable[..., Any], /, path: Any = None) -> Any:
        """Run in place of `os.listdir`, and leave out the files that we only pretended to delete."""
        if not self._view.has_changes():
            return listdir(path)
        names = listdir(self.locate(path))
        folder = self._resolve_folder(path)
        return [name for name in names if not self._is_hidden(folder, os.fsdecode(name))]

    def _list_entries(self, scandir: Callable[..., Any], /, path: Any = None) -> Any:
        """Run in place of `os.scandir`, so that the script sees its changes to preexisting files.

        Files that we only pretended to delete are left out, and those whose writes went to a scratch copy are
        described by that copy.
        """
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
                    # As in a real DirEntry, the path begins with the folder as the caller gave it.
                    entry_path = entry.name if isinstance(given, int) else os.path.join(given, entry.name)
                    shown.append(_Entry(entry.name, entry_path, Path(folder, name)))
        return _Listing(iter(shown))

    def _may_differ(self, folder: str, entry: "os.DirEntry[Any]") -> bool:
        """Return True if the script may have changed this entry of a folder, or the file that it links to."""
        name = os.fsdecode(entry.name)
        if entry.is_symlink():
            return self._view.may_differ(os.path.join(folder, name))
        return self._view.has_changed(name)

    def _resolve_folder(self, folder: Any) -> str | None:
        """Return the real path of a folder that is given as a path, as a descriptor, or as None for "."."""
        if isinstance(folder, int):
            return _folder_behind(folder)
        return self._view.resolve(os.fsdecode(folder or os.curdir), follow=True)

    def _is_hidden(self, folder: str | None, name: str) -> bool:
        """Return True if the script has deleted this entry of a folder, although it is still on the disk."""
        if folder is None or not self._view.has_changed(name):
            return False
        return self._view.place_of(os.path.join(folder, name)) is None


class _Entry:
    """Replaces an `os.DirEntry`, which would describe a preexisting file and not its scratch copy."""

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
    """Return the device and inode of what is really at a path, or None if nothing is."""
    try:
        status = unpatched.stat(path, follow_symlinks=follow)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _folder_behind(descriptor: int) -> str | None:
    """Return the path of the folder that a descriptor refers to, or None if that cannot be read.

    This works only on Linux. That is enough, since only there do we pretend to delete files.
    """
    try:
        return str(unpatched.readlink(f"/proc/self/fd/{descriptor}"))
    except OSError:
        return None


def _is_the_guard(caller: FrameType) -> bool:
    """Return True if the caller is loadertune's file protection, even if it called through `os.path`.

    That code must see the disk as it really is, without the changes that we pretend to the script.
    """
    while caller.f_back and caller.f_globals.get("__name__") in _PATH_MODULES:
        caller = caller.f_back
    return caller.f_globals.get("__package__") == __package__
