"""Sends a script's writes to scratch copies, called stand-ins, by patching Python's own file functions.

The script can then go on without changing the user's files. A write is diverted if it would change a
preexisting file, or make a new one where the fence refuses that. Without a broker, a new log is diverted too,
since another job's lines in it would go unnoticed. showing.py then sends the reads of such a path to its
stand-in.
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
    """A preexisting file is too large for the script to be given a scratch copy to write to.

    It is most likely a dataset, which the caller may open read-only instead.
    """


class Diverter:
    """Replaces `open`, `os.rename` and their relatives with versions that spare preexisting files."""

    def __init__(self, files: Ownership, report_write: Callable[[str, bool], None]) -> None:
        """`report_write` is told of each write to a file of the user's, whether or not it is diverted."""
        self.files = files
        self._report_write = report_write
        self.view = View(files.plan.folder, files.journal)
        self._stand_ins = self.view.stand_ins
        self._showing = Showing(self.view)
        self._diverted: set[str] = set()

    def install(self) -> None:
        """Patch the functions that write, create, rename or delete files, and those that read them back."""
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
        """Return the path to read instead of `file`: its scratch copy if it has one, or else `file` itself.

        This raises FileNotFoundError if the script has deleted the file.
        """
        return self._showing.locate(file)

    def for_writing(
        self, file: Any, anew: bool = False, appends: bool = False, is_a_log: bool = False
    ) -> Any:
        """Return the path to write instead of `file`: a scratch copy if it needs one, or else `file` itself.

        The scratch copy keeps the script from changing one of the user's files. `anew` says that the write
        discards the old contents, and `appends` that it only adds to them. `is_a_log` says that text is being
        appended.
        """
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
        self._note_diverted(path)
        return place

    def _place_for(self, path: str, anew: bool, appends: bool, is_a_log: bool) -> str | None:
        """Return the scratch file that a write to this path must go to, or None to write the real path.

        A preexisting file gets a scratch copy, or raises TooLargeToCopy. A new file gets a scratch file if
        the operating system would refuse it, or if it is a log in which another job's lines would go
        unnoticed. `anew` says that the old contents are discarded, and `appends` that they are only added to.
        """
        if self._has_a_stand_in(path):
            return self._stand_ins.place_of(path)
        if self.view.is_removed(path):
            return self._stand_ins.clear(path)
        if self.files.is_preexisting(path):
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

    def _note_diverted(self, path: str) -> None:
        """Record, once, that writes to this path go to a scratch copy, so that reads are sent there too."""
        if path not in self._diverted:
            self._diverted.add(path)
            self.view.note_diverted(path)
            logger.debug("Diverted the writes to %s.", path)

    def _open(
        self, open_: Callable[..., Any], /, file: Any, mode: str = "r", *rest: Any, **keywords: Any
    ) -> Any:
        """Run in place of the built-in `open`, which is `open_`, so that no preexisting file is changed.

        A write to such a file goes to a scratch copy, and so do later reads. If it is too large to copy, it
        is opened read-only.
        """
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
            read_only_mode = mode.replace("+", "")
            return open_(file, read_only_mode, *rest, **keywords)
        # The file gets no variable here. Python closes it when the script drops it only if nothing else
        # refers to it, and a traceback could keep this frame alive.
        return self._track_until_closed(target, open_(target, mode, *rest, **keywords))

    def _track_until_closed(self, file: Any, opened: Any) -> Any:
        """Return the file object `opened`, after noting it so that its closing will be seen.

        Any change to the file after that is another process's, and keeps us from removing it after the run.
        """
        path = real_path(file)
        if path:
            self.files.note_an_open_file(path, opened)
        return opened

    def _open_descriptor(
        self, open_: Callable[..., int], /, path: Any, flags: int, *rest: Any, **keywords: Any
    ) -> int:
        """Run in place of `os.open`, which is `open_`, so that no preexisting file is changed.

        A write to such a file goes to a scratch copy, and so do later reads. If it is too large to copy, it
        is opened read-only.
        """
        if not flags & (_WRITING | os.O_CREAT):
            follow = not flags & getattr(os, "O_NOFOLLOW", 0)
            place = self._showing.locate(path, follow, keywords.get("dir_fd"))
            return open_(place, flags, *rest, **keywords)
        if keywords.get("dir_fd") is not None or self._is_left_to_the_broker(path, flags):
            return open_(path, flags, *rest, **keywords)
        if not flags & _WRITING or (flags & os.O_EXCL and _exists(path)):
            return open_(self.for_reading(path), flags, *rest, **keywords)
        try:
            anew = bool(flags & os.O_TRUNC)
            appends = bool(flags & os.O_APPEND)
            path = self.for_writing(path, anew=anew, appends=appends)
        except TooLargeToCopy:
            flags &= ~(_WRITING | os.O_CREAT)  # The file is opened read-only instead.
        return open_(path, flags, *rest, **keywords)

    def _is_left_to_the_broker(self, file: Any, flags: int) -> bool:
        """Return True if `os.open` should go ahead unchanged for a file that is created but not written.

        Lock files are opened that way. The result is True only where the broker, a thread of loadertune's
        main process, intercepts the system call. It can make the file anew even if the script has deleted a
        preexisting one of that name.
        """
        path = real_path(file)
        return not flags & _WRITING and path is not None and self.files.plan.brokers(path)

    def _guarded_path(self, file: Any, keywords: dict[str, Any], follow: bool = False) -> str | None:
        """Return the real path of a file if these patches must protect it, and otherwise None.

        They need not if its changes land in an overlay, or loadertune intercepts them as system calls, or it
        is a device or listed as writable. The result is also None if `keywords` makes the name relative to a
        folder's descriptor.
        """
        if any(keywords.get(name) is not None for name in ("dir_fd", "src_dir_fd", "dst_dir_fd")):
            return None
        path = real_path(file, follow)
        if path and self.files.has_only_the_guard(path):
            return path
        return None

    def _make_folder(self, make: Callable[..., None], /, path: Any, *rest: Any, **keywords: Any) -> None:
        """Run in place of `os.mkdir`, and make a scratch folder if the system would refuse the real one.

        It would if the sandbox that protects the user's files allows no new names there.
        """
        real = self._guarded_path(path, keywords)
        if real and not os.path.lexists(real) and not self.files.may_create(real):
            if not os.path.isdir(os.path.dirname(real)):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            path = self._stand_ins.make_room_for(real)
            self._note_diverted(real)
        make(path, *rest, **keywords)

    def _remove(self, remove: Callable[..., None], /, path: Any, **keywords: Any) -> None:
        """Run in place of `os.remove`, `os.unlink` or `os.rmdir`.

        If the path exists only as a scratch file of ours, that is removed. A preexisting file is protected
        elsewhere: by our audit hook, an overlay, or the interception of the system call.
        """
        self._showing.locate(path, follow=False, dir_fd=keywords.get("dir_fd"))  # This raises if it is gone.
        real = self._guarded_path(path, keywords)
        if real and not os.path.lexists(real):
            path = self.for_reading(path)
        remove(path, **keywords)
        if real:
            self.files.note_finished(real)

    def _set_metadata(self, change: Callable[..., None], /, path: Any, *rest: Any, **keywords: Any) -> None:
        """Run in place of `os.utime` or `os.chmod`, and silently skip the change for a preexisting file."""
        real = self._guarded_path(path, keywords, follow=True)
        if real is None:
            change(path, *rest, **keywords)
        elif not self.files.is_preexisting(real):
            change(self.for_reading(path), *rest, **keywords)
            self.files.note_finished(real)

    def _rename(self, rename: Callable[..., None], /, src: Any, dst: Any, **keywords: Any) -> None:
        """Run in place of `os.rename` or `os.replace`, so that no preexisting file is replaced.

        Such a target is swapped for a scratch path, and a source that exists only as a scratch file is taken
        from there. Where the two are on different file systems, as an overlay or a scratch path may make
        them, the file is copied.
        """
        source = self._guarded_path(src, keywords)
        target = self._guarded_path(dst, keywords)
        if source and not os.path.lexists(source):
            src = self.for_reading(src)
        if target and self._needs_a_stand_in(target):
            dst = self._stand_ins.make_room_for(target)
            self._note_diverted(target)
        try:
            rename(src, dst, **keywords)
        except OSError as error:
            uses_descriptors = any(value is not None for value in keywords.values())
            if error.errno != errno.EXDEV or uses_descriptors:
                raise
            _copy_and_remove(src, dst)
        for path in (source, target):
            if path:
                self.files.note_finished(path)

    def _needs_a_stand_in(self, target: str) -> bool:
        """Return True if a rename must go to a scratch path instead of `target`.

        It must if `target` already has a scratch copy, is a preexisting file, or is a new name that the
        operating system would refuse.
        """
        if self._has_a_stand_in(target) or self.files.is_preexisting(target):
            return True
        return not os.path.lexists(target) and not self.files.may_create(target)


def _exists(file: Any) -> bool:
    """Return True if something has this path, even a broken link. A descriptor gives False."""
    if isinstance(file, int):
        return False
    return os.path.exists(file) or Path(os.fsdecode(file)).is_symlink()


def _copy_and_remove(source: Any, target: Any) -> None:
    """Imitate a rename by copying the source and then deleting it.

    An overlay cannot rename a preexisting folder, and nothing can be renamed into or out of an overlay.
    """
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
