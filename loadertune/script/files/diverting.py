"""Sends a script's writes to stand-ins, by patching Python's own functions, so that the script can go on.

A write is diverted if it would change an older file, or make a new one where the fence refuses that. Without
a broker a new log is diverted too, since another job's lines in it would go unnoticed. showing.py then sends
the reads of such a path to its stand-in.
"""

import builtins
import errno
import io
import logging
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from loadertune.script.files.ownership import Ownership
from loadertune.script.files.paths import real_path
from loadertune.script.files.showing import Showing
from loadertune.script.files.view import View
from loadertune.trial import patches

logger = logging.getLogger(__name__)

_WRITING = os.O_WRONLY | os.O_RDWR


class TooLargeToCopy(PermissionError):
    """The file is most likely a dataset, which the caller may open read-only instead."""


class Diverter:
    def __init__(self, files: Ownership, report_write: Callable[[str, bool], None]) -> None:
        """`report_write` is told of each write to a file of the user's, whether or not it is diverted."""
        self.files = files
        self._report_write = report_write
        self.view = View(files.plan.folder, files.journal)
        self._stand_ins = self.view.stand_ins
        self._showing = Showing(self.view)
        self._diverted: set[str] = set()

    def install(self) -> None:
        redirect = patches.redirect_everywhere
        diverts = "to divert writes to older files"
        redirect(builtins, "open", self._open, diverts)
        redirect(os, "open", self._open_descriptor, diverts)
        redirect(os, "mkdir", self._make_folder, diverts)
        for name in ("rename", "replace"):
            redirect(os, name, self._rename, diverts)
        for name in ("remove", "unlink", "rmdir"):
            redirect(os, name, self._remove, diverts)
        self._showing.install()
        for name in ("utime", "chmod"):
            redirect(os, name, self._set_metadata, "to keep the times and modes of older files")

        accessor = getattr(Path, "_accessor", None)  # Python 3.10's pathlib keeps the real functions there.
        if accessor:
            patches.replace(accessor, "open", io.open, diverts)
            for name in ("mkdir", "rename", "replace", "unlink"):
                patches.replace(accessor, name, getattr(os, name), diverts)
        windows = sys.modules.get("_winapi")
        if windows:
            patches.remove(windows, "CopyFile2", "to make shutil.copy2 use `open`")

    def for_reading(self, file: Any) -> Any:
        """Returns the stand-in if the path has one. It raises if the script has deleted the file."""
        return self._showing.locate(file)

    def for_writing(
        self, file: Any, anew: bool = False, appends: bool = False, is_a_log: bool = False
    ) -> Any:
        """Returns a stand-in if the write must be diverted, and otherwise what it was given."""
        path = real_path(file)
        if path is None or not self.files.plan.is_users(path):
            return file
        self._report_write(path, anew)
        if not self.files.needs_guarding(path):
            return file
        if self.files.plan.brokers(path) and self.view.has_changes():
            path = self.view.resolve(os.fsdecode(file), follow=True)  # The script may have changed a link.
            if not self.files.needs_guarding(path):
                return path
        place = self._place_for(path, anew, appends, is_a_log)
        if place is None:
            self.files.note_a_write(path)
            return file
        self._remember(path)
        return place

    def _place_for(self, path: str, anew: bool, appends: bool, is_a_log: bool) -> str | None:
        if self._has_a_stand_in(path):
            return self._stand_ins.place_of(path)
        if self.view.is_removed(path):
            return self._stand_ins.clear(path)
        if self.files.is_older(path):
            place = self._stand_ins.make(path, anew, appends)
            if place is None:
                self.files.journal.add("refused", path)
                raise TooLargeToCopy(errno.EACCES, "It is too large for loadertune to copy", path)
            return place
        if os.path.lexists(path) or not os.path.isdir(os.path.dirname(path)):
            return None
        if self.files.plan.brokers(path):
            return None  # The broker makes the new file, and notices if another job writes to it.
        if is_a_log or not self.files.may_create(path):
            return self._stand_ins.make_room_for(path)
        return None

    def _has_a_stand_in(self, path: str) -> bool:
        return os.path.isfile(self._stand_ins.place_of(path))

    def _remember(self, path: str) -> None:
        if path not in self._diverted:
            self._diverted.add(path)
            self.view.note_diverted(path)
            logger.debug("Diverted the writes to %s.", path)

    def _open(
        self, open_: Callable[..., Any], /, file: Any, mode: str = "r", *rest: Any, **keywords: Any
    ) -> Any:
        if keywords.get("opener"):
            return open_(file, mode, *rest, **keywords)
        if {"w", "a", "x", "+"}.isdisjoint(mode):
            return open_(self.for_reading(file), mode, *rest, **keywords)
        if "x" in mode and _exists(file):
            return open_(self.for_reading(file), mode, *rest, **keywords)  # This fails, as it should.

        try:
            is_a_log = "a" in mode and "b" not in mode
            target = self.for_writing(file, anew="w" in mode, appends="a" in mode, is_a_log=is_a_log)
        except TooLargeToCopy:
            return open_(file, mode.replace("+", ""), *rest, **keywords)
        # The file gets no variable here. Python closes it when the script drops it only if nothing else
        # refers to it, and a traceback could keep this frame alive.
        return self._followed(target, open_(target, mode, *rest, **keywords))

    def _followed(self, file: Any, opened: Any) -> Any:
        path = real_path(file)
        if path:
            self.files.note_an_open_file(path, opened)
        return opened

    def _open_descriptor(
        self, open_: Callable[..., int], /, path: Any, flags: int, *rest: Any, **keywords: Any
    ) -> int:
        if not flags & (_WRITING | os.O_CREAT):
            follow = not flags & getattr(os, "O_NOFOLLOW", 0)
            place = self._showing.locate(path, follow, keywords.get("dir_fd"))
            return open_(place, flags, *rest, **keywords)
        if keywords.get("dir_fd") is not None or self._is_left_to_the_broker(path, flags):
            return open_(path, flags, *rest, **keywords)
        if not flags & _WRITING or (flags & os.O_EXCL and _exists(path)):
            return open_(self.for_reading(path), flags, *rest, **keywords)
        try:
            path = self.for_writing(path, anew=bool(flags & os.O_TRUNC), appends=bool(flags & os.O_APPEND))
        except TooLargeToCopy:
            flags &= ~(_WRITING | os.O_CREAT)
        return open_(path, flags, *rest, **keywords)

    def _is_left_to_the_broker(self, file: Any, flags: int) -> bool:
        """A file that is created only to be read, as a lock is, may be one that the script has deleted."""
        path = real_path(file)
        return not flags & _WRITING and path is not None and self.files.plan.brokers(path)

    def _guarded(self, file: Any, keywords: dict[str, Any], follow: bool = False) -> str | None:
        """Returns the real path if only the guard protects it, and no descriptor is part of its name."""
        if any(keywords.get(name) is not None for name in ("dir_fd", "src_dir_fd", "dst_dir_fd")):
            return None
        path = real_path(file, follow)
        return path if path and self.files.has_only_the_guard(path) else None

    def _make_folder(self, make: Callable[..., None], /, path: Any, *rest: Any, **keywords: Any) -> None:
        real = self._guarded(path, keywords)
        if real and not os.path.lexists(real) and not self.files.may_create(real):
            if not os.path.isdir(os.path.dirname(real)):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            path = self._stand_ins.make_room_for(real)
            self._remember(real)
        make(path, *rest, **keywords)

    def _remove(self, remove: Callable[..., None], /, path: Any, **keywords: Any) -> None:
        self._showing.locate(path, follow=False, dir_fd=keywords.get("dir_fd"))  # This raises if it is gone.
        real = self._guarded(path, keywords)
        if real and not os.path.lexists(real):
            path = self.for_reading(path)
        remove(path, **keywords)
        if real:
            self.files.note_finished(real)

    def _set_metadata(self, change: Callable[..., None], /, path: Any, *rest: Any, **keywords: Any) -> None:
        real = self._guarded(path, keywords, follow=True)
        if real is None:
            change(path, *rest, **keywords)
        elif not self.files.is_older(real):
            change(self.for_reading(path), *rest, **keywords)
            self.files.note_finished(real)

    def _rename(self, rename: Callable[..., None], /, src: Any, dst: Any, **keywords: Any) -> None:
        source = self._guarded(src, keywords)
        target = self._guarded(dst, keywords)
        if source and not os.path.lexists(source):
            src = self.for_reading(src)
        if target and self._needs_a_stand_in(target):
            dst = self._stand_ins.make_room_for(target)
            self._remember(target)
        try:
            rename(src, dst, **keywords)
        except OSError as error:
            if error.errno != errno.EXDEV or any(value is not None for value in keywords.values()):
                raise
            _copy_and_remove(src, dst)
        for path in filter(None, (source, target)):
            self.files.note_finished(path)

    def _needs_a_stand_in(self, target: str) -> bool:
        if self._has_a_stand_in(target) or self.files.is_older(target):
            return True
        return not os.path.lexists(target) and not self.files.may_create(target)


def _exists(file: Any) -> bool:
    if isinstance(file, int):
        return False
    return os.path.exists(file) or Path(os.fsdecode(file)).is_symlink()


def _copy_and_remove(source: Any, target: Any) -> None:
    """An overlay cannot rename an older folder, and nothing can be renamed into or out of one."""
    if os.path.isdir(source) and not os.path.islink(source):
        if os.path.lexists(target):
            os.rmdir(target)  # Like a rename, this fails unless the target is an empty folder.
        shutil.copytree(source, target, symlinks=True)
        shutil.rmtree(source)
    elif os.path.isdir(target) and not os.path.islink(target):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), target)
    else:
        if os.path.islink(source) or os.path.islink(target):
            Path(os.fsdecode(target)).unlink(missing_ok=True)  # A rename replaces a link, and not its target.
        shutil.copy2(source, target, follow_symlinks=False)
        os.remove(source)
