"""Sends a script's writes to stand-ins, by patching Python's own functions, so that the script can go on.

A write is diverted if it would change an older file, or make a new one where the fence refuses that. A new
log is diverted too, since another job may append to the same one. Python code that then reads such a path,
or asks whether it exists, gets the stand-in.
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
from loadertune.script.files.stand_ins import StandIns
from loadertune.trial import patches

logger = logging.getLogger(__name__)

_WRITING = os.O_WRONLY | os.O_RDWR
_PATH_MODULES = ("posixpath", "ntpath", "genericpath")


class TooLargeToCopy(PermissionError):
    """The file is most likely a dataset, which the caller may open read-only instead."""


class Diverter:
    def __init__(self, files: Ownership, report_write: Callable[[str, bool], None]) -> None:
        """`report_write` is told of each write to a file of the user's, whether or not it is diverted."""
        self.files = files
        self._report_write = report_write
        self._stand_ins = StandIns(files.plan.folder)
        self._names: set[str] = set()  # Comparing only names keeps other reads nearly free.
        self._entries_seen = 0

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
        for name in ("stat", "listdir", "scandir", "chdir", "listxattr", "getxattr"):
            if hasattr(os, name):  # Only Linux has the last two.
                redirect(os, name, self._look, "to show what was diverted")
        redirect(os, "lstat", self._look_without_following, "to show what was diverted")
        for name in ("utime", "chmod"):
            redirect(os, name, self._set_metadata, "to keep the times and modes of older files")

        accessor = getattr(Path, "_accessor", None)  # Python 3.10's pathlib keeps the real functions there.
        if accessor:
            patches.replace(accessor, "open", io.open, diverts)
            for name in ("mkdir", "rename", "replace", "unlink", "stat"):
                patches.replace(accessor, name, getattr(os, name), diverts)
        windows = sys.modules.get("_winapi")
        if windows:
            patches.remove(windows, "CopyFile2", "to make shutil.copy2 use `open`")

    def for_reading(self, file: Any) -> Any:
        """Returns the stand-in if the path has been diverted, and otherwise what it was given."""
        if not self._names or not isinstance(file, str | os.PathLike):
            return file
        if os.path.basename(os.path.normpath(file)) not in self._names:
            return file
        path = os.path.realpath(file)
        place = self._stand_ins.place_of(path)
        if not os.path.lexists(place):
            return file
        # A real folder is mirrored too, as soon as a file in it has a stand-in.
        is_only_a_mirror = os.path.lexists(path) and os.path.isdir(place)
        return file if is_only_a_mirror else place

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
        place = self._place_for(path, anew, appends, is_a_log)
        if place is None:
            self.files.note_a_write(path)
            return file
        self._remember(path)
        self._names.add(os.path.basename(os.fsdecode(file)))  # A link has a name of its own.
        return place

    def _place_for(self, path: str, anew: bool, appends: bool, is_a_log: bool) -> str | None:
        if self._has_a_stand_in(path):
            return self._stand_ins.place_of(path)
        if self.files.is_older(path):
            place = self._stand_ins.make(path, anew, appends)
            if place is None:
                self.files.journal.add("refused", path)
                raise TooLargeToCopy(errno.EACCES, "It is too large for loadertune to copy", path)
            return place
        if os.path.lexists(path) or not os.path.isdir(os.path.dirname(path)):
            return None
        # The broker sees another job's writes itself. So there, a list that is built line by line stays real.
        if self.files.plan.brokers(path) and "log" not in os.path.basename(path).lower():
            return None
        if is_a_log or not self.files.may_create(path):
            return self._stand_ins.make_room_for(path)
        return None

    def _has_a_stand_in(self, path: str) -> bool:
        return os.path.isfile(self._stand_ins.place_of(path))

    def _remember(self, path: str) -> None:
        if os.path.basename(path) not in self._names:
            self._names.add(os.path.basename(path))
            self.files.journal.add("diverted", path)
            logger.debug("Diverted the writes to %s.", path)

    def _learn_what_the_broker_diverted(self) -> None:
        entries = self.files.journal.entries()
        for entry in entries[self._entries_seen :]:
            self._entries_seen += 1
            if entry.kind == "diverted":
                self._names.add(os.path.basename(entry.path))

    def _open(
        self, open_: Callable[..., Any], /, file: Any, mode: str = "r", *rest: Any, **keywords: Any
    ) -> Any:
        if keywords.get("opener"):
            return open_(file, mode, *rest, **keywords)
        if {"w", "a", "x", "+"}.isdisjoint(mode):
            if self.files.plan.is_brokered and not isinstance(file, int):
                self._learn_what_the_broker_diverted()
            return open_(self.for_reading(file), mode, *rest, **keywords)
        if "x" in mode and _exists(file):
            return open_(self.for_reading(file), mode, *rest, **keywords)  # This fails, as it should.

        try:
            is_a_log = "a" in mode and "b" not in mode
            target = self.for_writing(file, anew="w" in mode, appends="a" in mode, is_a_log=is_a_log)
        except TooLargeToCopy:
            return open_(file, mode.replace("+", ""), *rest, **keywords)
        # A variable here could outlive the call, and so delay the closing of a file that the script drops.
        return self._followed(target, open_(target, mode, *rest, **keywords))

    def _followed(self, file: Any, opened: Any) -> Any:
        path = real_path(file)
        if path:
            self.files.note_an_open_file(path, opened)
        return opened

    def _open_descriptor(
        self, open_: Callable[..., int], /, path: Any, flags: int, *rest: Any, **keywords: Any
    ) -> int:
        if keywords.get("dir_fd") is not None:
            return open_(path, flags, *rest, **keywords)
        if not flags & _WRITING or (flags & os.O_EXCL and _exists(path)):
            return open_(self.for_reading(path), flags, *rest, **keywords)
        try:
            path = self.for_writing(path, anew=bool(flags & os.O_TRUNC), appends=bool(flags & os.O_APPEND))
        except TooLargeToCopy:
            flags &= ~(_WRITING | os.O_CREAT)
        return open_(path, flags, *rest, **keywords)

    def _look(self, look: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if self._names and arguments and keywords.get("dir_fd") is None:
            return look(self.for_reading(arguments[0]), *arguments[1:], **keywords)
        return look(*arguments, **keywords)

    def _look_without_following(self, look: Callable[..., Any], /, path: Any, **keywords: Any) -> Any:
        """`os.path` resolves paths with this, and the guard tells whose a file is. Both need the truth."""
        if self._names and keywords.get("dir_fd") is None:
            caller = sys._getframe(1).f_globals
            needs_the_truth = (
                caller.get("__name__") in _PATH_MODULES or caller.get("__package__") == __package__
            )
            if not needs_the_truth and not os.path.islink(path):
                path = self.for_reading(path)
        return look(path, **keywords)

    def _guarded(self, file: Any, keywords: dict[str, Any], follow: bool = False) -> str | None:
        """Returns the real path if it needs guarding, unless the call names it relative to a descriptor."""
        if any(keywords.get(name) is not None for name in ("dir_fd", "src_dir_fd", "dst_dir_fd")):
            return None
        path = real_path(file, follow)
        return path if path and self.files.needs_guarding(path) else None

    def _make_folder(self, make: Callable[..., None], /, path: Any, *rest: Any, **keywords: Any) -> None:
        real = self._guarded(path, keywords)
        if real and not os.path.lexists(real) and not self.files.may_create(real):
            if not os.path.isdir(os.path.dirname(real)):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            path = self._stand_ins.make_room_for(real)
            self._remember(real)
        make(path, *rest, **keywords)

    def _remove(self, remove: Callable[..., None], /, path: Any, **keywords: Any) -> None:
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
    return not isinstance(file, int) and (os.path.exists(file) or os.path.islink(file))


def _copy_and_remove(source: Any, target: Any) -> None:
    """An overlay cannot rename an older folder, and nothing can be renamed into or out of one."""
    if os.path.isdir(source) and not os.path.islink(source):
        shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
        shutil.rmtree(source)
    else:
        shutil.copy2(source, target, follow_symlinks=False)
        os.remove(source)
