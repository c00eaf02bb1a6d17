"""Carries out a script's paused system calls on its behalf, without changing any preexisting file.

What the script has created is really changed, and the journal records that. For a preexisting file, a write
goes to a stand-in, a deletion is only pretended, and a move is a copy with a pretended deletion.

Each public method is one of the actions in system_calls.py. It returns the descriptor that the caller gets,
if any. An OSError that it raises becomes the error of the caller's system call.
"""

import contextlib
import errno
import os
import shutil
import stat
import struct
import sys
from collections import Counter
from typing import NoReturn

from loadertune.script.files import stand_ins
from loadertune.script.files.broker.other_writers import OtherWriters
from loadertune.script.files.broker.system_calls import WRITING_FLAGS, Call, umask_of
from loadertune.script.files.fences import libc
from loadertune.script.files.journal import Journal, Kind
from loadertune.script.files.paths import everything_in, resolved
from loadertune.script.files.plan import Plan, is_inside
from loadertune.script.files.view import View, mode_of

# These are Linux's flags AT_SYMLINK_NOFOLLOW, AT_REMOVEDIR, AT_SYMLINK_FOLLOW and RENAME_NOREPLACE.
_NO_FOLLOW = 0x100
_REMOVE_FOLDER = 0x200
_FOLLOW = 0x400
_NO_REPLACE = 1

_TWO_TIMES = struct.calcsize("4q")  # This is the size of the two `timespec` structures of `utimensat`.
_DEVICES = ("/dev/", "/proc/")
_PERMISSIONS = 0o777
_MOST_COPIED = 10_000  # A folder with more preexisting files is most likely a dataset.
_MOST_REPEATED_DELETIONS = 200


class NotOurs(Exception):
    """We do not carry out this system call, and leave Linux to run it under the script's restrictions.

    Those allow it only on a device, in an overlay, or on a path that the user has listed as writable.
    """


class Actions:
    """Carries out a script's file-changing system calls for it, so that no preexisting file changes.

    The script itself is denied the right to write. Linux pauses each such call, and hands it to us.
    """

    def __init__(self, plan: Plan, journal: Journal, other_writers: OtherWriters) -> None:
        self._plan = plan
        self._journal = journal
        self._other_writers = other_writers
        self._view = View(plan.folder, journal)
        self._repeated_deletions: Counter[str] = Counter()
        self._own_umask = umask_of(os.getpid())

    def open(self, call: Call) -> int:
        """Carry out an `open` for writing, and return the descriptor that the script gets.

        A missing file is created, and one that the script created is really opened. For a preexisting file, a
        scratch copy is opened instead.
        """
        if sys.platform != "linux":
            raise NotImplementedError
        is_exclusive = bool(call.flags & os.O_CREAT and call.flags & os.O_EXCL)
        path = self._brokered_path(call, follow=not is_exclusive and not call.flags & os.O_NOFOLLOW)
        if call.flags & os.O_TMPFILE == os.O_TMPFILE:
            return os.open(path, call.flags, call.mode)  # It has no name, and goes when it is closed.
        place = self._view.place_of(path)
        if place is None:
            return self._create(path, call)
        if is_exclusive:
            raise _error(errno.EEXIST)
        if not stat.S_ISREG(mode_of(place)):
            raise NotOurs
        if not self._is_new(path):
            return self._open_a_stand_in(path, call)
        descriptor = os.open(path, call.flags & ~os.O_CREAT)
        self._note_an_opening(path, call)
        return descriptor

    def create(self, call: Call) -> int:
        """Carry out the `creat` system call, which is an `open` with fixed flags."""
        call.flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        return self.open(call)

    def _create(self, path: str, call: Call) -> int:
        """Create a file where the script sees none, record it for removal, and return its descriptor."""
        if not call.flags & os.O_CREAT:
            raise _error(errno.ENOENT)
        place = self._place_for_a_new_file(path)
        umask = call.umask()
        descriptor = os.open(place, call.flags | os.O_EXCL, call.mode & ~umask)
        self._note_made(path, place)
        self._note_an_opening(path, call)
        self._apply_umask(place, call.mode, umask)
        return descriptor

    def _place_for_a_new_file(self, path: str) -> str:
        """Return where to really make the new file or link that the script wants at `path`.

        That is `path` itself, or a scratch path if the disk still has a file there that we only pretended to
        delete.
        """
        if os.path.lexists(path):
            return self._view.stand_ins.clear(path)
        return path

    def _note_made(self, path: str, place: str) -> None:
        """Record a new file that the script sees at `path`, and that we have really made at `place`.

        A file at its real path is to be removed after the run, unless another process writes to it. Otherwise
        `place` is a scratch file, to which the script's reads of `path` are then sent.
        """
        self._repeated_deletions.clear()  # A script that makes new files is not stuck.
        if place == path:
            self._note("created", path)
            self._other_writers.watch(path)
        else:
            self._view.note_diverted(path)

    def _apply_umask(self, place: str, mode: int, umask: int) -> None:
        """Give a new file the mode that the script's umask would, since we created it under our own umask."""
        if umask != self._own_umask:
            special_bits = stat.S_IMODE(mode_of(place)) & ~_PERMISSIONS
            with contextlib.suppress(OSError):  # Some file systems have no modes.
                permissions = mode & _PERMISSIONS & ~umask
                os.chmod(place, special_bits | permissions)

    def _note_an_opening(self, path: str, call: Call) -> None:
        """Record that the script opens this file for writing, if it does.

        If the file is closed more often than that, another process has written to it, and it must be kept.
        """
        if call.flags & (os.O_WRONLY | os.O_RDWR):
            self._note("opened", path)

    def _open_a_stand_in(self, path: str, call: Call) -> int:
        """Open a scratch copy of a preexisting file, or the original read-only if it is too large to copy.

        If it is too large to copy, open the original read-only.
        """
        anew = bool(call.flags & os.O_TRUNC)
        appends = bool(call.flags & os.O_APPEND)
        stand_in = self._view.stand_ins.make(path, anew, appends)
        if stand_in is None:  # It is most likely a dataset, which is only read.
            self._note("refused", path)
            return os.open(path, call.flags & ~WRITING_FLAGS)
        self._view.note_diverted(path)
        return os.open(stand_in, call.flags & ~os.O_EXCL)

    def make_folder(self, call: Call) -> None:
        """Carry out `mkdir`, with the caller's umask."""
        path = self._brokered_path(call, follow=False)
        umask = call.umask()
        self._make_folder(path, call.mode & ~umask)
        if self._is_new(path):
            self._apply_umask(path, call.mode, umask)

    def _make_folder(self, path: str, mode: int) -> None:
        """Make a folder where the script sees none. A preexisting one that it had deleted is shown again."""
        if self._view.place_of(path):
            raise _error(errno.EEXIST)
        if not os.path.lexists(path):
            os.mkdir(path, mode)
            self._note("created", path)
        elif _is_a_folder(path):
            self._view.note_remade(path)  # The preexisting files in it still count as deleted.
        else:
            self._refuse(path)  # No program could reach into a folder that stands in for a file.

    def remove(self, call: Call) -> None:
        """Carry out `unlink` or `unlinkat`. The latter removes a folder if its flags say so."""
        if call.flags & _REMOVE_FOLDER:
            self.remove_folder(call)
            return
        path = self._brokered_path(call, follow=False)
        if self._view.is_gone(path):
            self._remove_again(path)
            return
        if _is_a_folder(self._place_or_raise(path)):
            raise _error(errno.EISDIR)
        self._remove_file(path)

    def _remove_again(self, path: str) -> None:
        """Count another deletion of a path that we only pretended to delete, and let the call succeed.

        The call comes from a program that still sees the file. If it keeps trying, the script is reported as
        stuck.
        """
        self._repeated_deletions[path] += 1
        if self._repeated_deletions[path] == _MOST_REPEATED_DELETIONS:
            self._view.note_stuck(path)

    def _remove_file(self, path: str) -> None:
        """Delete a file that the script created. For a preexisting file, only pretend to."""
        if self._is_new(path):
            os.remove(path)
            self._note("gone", path)
        else:
            self._view.stand_ins.clear(path)
            self._view.note_removed(path)

    def remove_folder(self, call: Call) -> None:
        """Carry out `rmdir`."""
        path = self._brokered_path(call, follow=False)
        if self._view.is_gone(path):
            self._remove_again(path)
        else:
            self._remove_folder(path)

    def _remove_folder(self, path: str) -> None:
        """Remove a folder that looks empty to the script.

        If it is preexisting, or holds files that we only pretended to delete, it is only hidden from the
        script.
        """
        if not _is_a_folder(self._place_or_raise(path)):
            raise _error(errno.ENOTDIR)
        if self._view.names_in(path):
            raise _error(errno.ENOTEMPTY)
        # A new folder may still hold another job's file, which the script has deleted only in its view.
        if self._is_new(path) and not os.listdir(path):
            os.rmdir(path)
            self._note("gone", path)
        else:
            self._view.note_removed(path)

    def rename(self, call: Call) -> None:
        """Carry out `rename` or one of its variants, after the checks that Linux would make."""
        source, target = self._both_paths(call, follow=False)
        if not (self._plan.brokers(source) and self._plan.brokers(target)):
            raise _error(errno.EXDEV)  # The caller then copies it, as between two disks.
        if call.flags & ~_NO_REPLACE:
            raise _error(errno.EINVAL)
        self._place_or_raise(source)
        if call.flags & _NO_REPLACE and self._view.place_of(target):
            raise _error(errno.EEXIST)
        if source != target:
            self._check_the_target(source, target)
            self._refuse_if_too_large(source)
            self._move(source, target)

    def _check_the_target(self, source: str, target: str) -> None:
        """Raise the error that Linux would give if `source` cannot be renamed to `target`."""
        if is_inside(target, source):
            raise _error(errno.EINVAL)
        replaced = self._view.place_of(target)
        if replaced is None:
            return
        moves_a_folder = _is_a_folder(self._place_or_raise(source))
        if moves_a_folder != _is_a_folder(replaced):
            raise _error(errno.ENOTDIR if moves_a_folder else errno.EISDIR)
        if moves_a_folder and self._view.names_in(target):
            raise _error(errno.ENOTEMPTY)

    def _refuse_if_too_large(self, top: str) -> None:
        """Refuse the call if the preexisting files at or below a path are too many or too large to copy.

        We imitate moving or linking a preexisting file by copying it, so that the original stays as it is.
        """
        is_a_folder = _is_a_folder(self._place_or_raise(top))
        paths = everything_in(top) if is_a_folder else [top]
        count = 0
        size = 0
        for path in paths:
            if self._view.place_of(path) == path and not self._is_new(path):
                count += 1
                size += os.lstat(path).st_size
            if count > _MOST_COPIED or size > stand_ins.LARGEST_COPY:
                self._refuse(top)

    def _move(self, source: str, target: str) -> None:
        """Move a file or a folder as far as the script can see, leaving preexisting files on the disk.

        It is really renamed if only the script's own creations are involved. Otherwise each file is copied,
        and the original is deleted or, if it is preexisting, only hidden.
        """
        place = self._place_or_raise(source)
        replaces_a_preexisting_one = os.path.lexists(target) and not self._is_new(target)
        if not replaces_a_preexisting_one and all(self._is_new(path) for path in everything_in(source)):
            os.rename(source, target)
            self._journal.add("moved", source, detail=target)
        elif _is_a_folder(place):
            if self._view.place_of(target) is None:
                self._make_folder(target, stat.S_IMODE(mode_of(place)) | stat.S_IRWXU)
            for name in self._view.names_in(source):
                self._move(os.path.join(source, name), os.path.join(target, name))
            self._remove_folder(source)
        else:
            if self._view.place_of(target):
                self._remove_file(target)
            self._copy(place, target)
            self._remove_file(source)

    def _copy(self, original: str, target: str) -> None:
        """Copy a file or a link so that the script sees it at `target`, and record it for later removal."""
        place = self._place_for_a_new_file(target)
        if os.path.islink(original):
            os.symlink(os.readlink(original), place)
            self._note_made(target, place)
            return
        if not os.path.isfile(original):
            self._refuse(original)
        # The file is in the journal before it is filled, so that a full disk or a kill leaves nothing.
        with open(original, "rb") as old, open(place, "xb") as new:
            self._note_made(target, place)
            self._note("opened", target)
            shutil.copyfileobj(old, new)
        with contextlib.suppress(OSError):  # Some file systems have no modes.
            shutil.copystat(original, place)

    def link(self, call: Call) -> None:
        """Carry out `link`. Only a file that the script created gets a real hard link; others are copied."""
        source, target = self._both_paths(call, follow=bool(call.flags & _FOLLOW))
        if not (self._plan.brokers(source) and self._plan.brokers(target)):
            raise _error(errno.EXDEV)
        original = self._place_or_raise(source)
        if self._view.place_of(target):
            raise _error(errno.EEXIST)
        if self._is_new(source) and not os.path.lexists(target):
            os.link(source, target, follow_symlinks=False)
            self._note_made(target, target)
        else:
            # A real link to a preexisting file would let the script write to it.
            self._refuse_if_too_large(source)
            self._copy(original, target)

    def symlink(self, call: Call) -> None:
        """Carry out `symlink`, and record the new link for later removal."""
        path = self._resolve(call, call.new_folder, call.new_path, follow=False)
        if not self._plan.brokers(path):
            raise NotOurs
        if self._view.place_of(path):
            raise _error(errno.EEXIST)
        place = self._place_for_a_new_file(path)
        os.symlink(call.text_at(call.path), place)
        self._note_made(path, place)

    def truncate(self, call: Call) -> None:
        """Carry out `truncate`, on a scratch copy if the file is preexisting."""
        call.flags = os.O_WRONLY
        descriptor = self.open(call)
        try:
            os.ftruncate(descriptor, call.length)
        finally:
            os.close(descriptor)

    def set_mode(self, call: Call) -> None:
        """Carry out `chmod` on a new file or a scratch copy. For a preexisting file, only pretend to."""
        path = self._brokered_path(call, follow=True)
        place = self._place_or_raise(path)
        if place != path or self._is_new(path):
            os.chmod(place, call.mode)

    def set_owner(self, call: Call) -> None:
        """Pretend to carry out `chown` or `setxattr`, failing only if the path does not exist.

        No script depends on those calls, but programs that copy files make them in passing.
        """
        path = self._brokered_path(call, follow=False)
        self._place_or_raise(path)

    set_attribute = set_owner

    def set_times(self, call: Call) -> None:
        """Carry out `utimensat` on a new file or a scratch copy. For a preexisting file, only pretend to."""
        path = self._brokered_path(call, follow=not call.flags & _NO_FOLLOW)
        place = self._place_or_raise(path)
        if place != path or self._is_new(path):
            times = None  # This stands for the present time.
            if call.times:
                times = call.read(call.times, _TWO_TIMES)
            libc.call("utimensat", 0, place, times, _NO_FOLLOW)
            self._other_writers.note_our_own_change(path)

    def _brokered_path(self, call: Call, follow: bool) -> str:
        """Return the resolved path that a system call names, if it is one that we must change for the script.

        For a device, an overlay or a path listed as writable, this raises NotOurs, and Linux runs the call
        itself.
        """
        path = self._resolve(call, call.folder, call.path, follow)
        if not self._plan.brokers(path):
            raise NotOurs
        return path

    def _both_paths(self, call: Call, follow: bool) -> tuple[str, str]:
        """Return the resolved source and target of a rename or a link.

        If both are on a device, in an overlay or listed as writable, this raises NotOurs, and Linux runs the
        call itself.
        """
        source = self._resolve(call, call.folder, call.path, follow)
        target = self._resolve(call, call.new_folder, call.new_path, follow=False)
        if not self._plan.brokers(source) and not self._plan.brokers(target):
            raise NotOurs
        return source, target

    def _resolve(self, call: Call, folder: int, address: int, follow: bool) -> str:
        """Read a path from `address` in the caller's memory, and resolve it as the script sees the files.

        A relative path starts at the descriptor `folder`. For a device or an unreadable path, this raises
        NotOurs, so that Linux runs the call itself.
        """
        try:
            path = call.absolute_path(folder, address)
        except OSError:
            raise NotOurs from None
        # This comes before any link is resolved, for two reasons. A worker opens a file in /dev/shm for each
        # tensor that it shares, so the answer must be quick. And here /proc/self would name the broker.
        if path.startswith(_DEVICES) and self._plan.leaves_open(os.path.normpath(path)):
            raise NotOurs
        if self._view.has_changes():
            return self._view.resolve(path, follow)
        return resolved(path, follow)

    def _place_or_raise(self, path: str) -> str:
        """Return the path's scratch copy if it has one, and otherwise the path itself.

        This raises ENOENT if the script should see nothing there, as after a deletion that we only pretended.
        """
        place = self._view.place_of(path)
        if place is None:
            raise _error(errno.ENOENT)
        return place

    def _is_new(self, path: str) -> bool:
        """Return True if the script created this path, and no other process has written to it since."""
        self._other_writers.catch_up()
        if path in self._journal.creations():
            return True
        # The fence lets a script make sockets and pipes itself. They hold no data.
        mode = mode_of(path)
        is_in_a_new_folder = os.path.dirname(path) in self._journal.creations()
        return is_in_a_new_folder and (stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode))

    def _refuse(self, path: str) -> NoReturn:
        """Fail the system call with "permission denied", and record that so that the user can be told."""
        self._note("refused", path)
        raise _error(errno.EACCES)

    def _note(self, kind: Kind, path: str) -> None:
        """Append an entry, in this trial process's name, to the log from which file changes are undone."""
        self._journal.add(kind, path, process=os.path.basename(self._plan.folder))


def _is_a_folder(place: str) -> bool:
    return stat.S_ISDIR(mode_of(place))


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))
