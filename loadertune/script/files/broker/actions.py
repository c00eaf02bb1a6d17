"""What the broker does in place of a paused system call.

What the script has created is really changed, and the journal follows it. An older file never is. A write to
it goes to a stand-in, its deletion is only pretended, and a move is a copy with such a deletion.

Each public method is an action of system_calls.py. It returns the descriptor that the caller gets, if any,
and its OSError becomes the caller's error.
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

_NO_FOLLOW, _REMOVE_FOLDER, _FOLLOW = 0x100, 0x200, 0x400
_NO_REPLACE = 1
_TWO_TIMES = struct.calcsize("4q")
_DEVICES = ("/dev/", "/proc/")
_PERMISSIONS = 0o777
_MOST_COPIED = 10_000  # A folder with more older files is most likely a dataset.
_MOST_REPEATED_DELETIONS = 200


class NotOurs(Exception):
    """The call is left to the fence, which allows it on a device, in an overlay or on a writable path."""


class Actions:
    def __init__(self, plan: Plan, journal: Journal, other_writers: OtherWriters) -> None:
        self._plan = plan
        self._journal = journal
        self._other_writers = other_writers
        self._view = View(plan.folder, journal)
        self._repeated_deletions: Counter[str] = Counter()
        self._own_umask = umask_of(os.getpid())

    def open(self, call: Call) -> int:
        if sys.platform != "linux":
            raise NotImplementedError
        is_exclusive = bool(call.flags & os.O_CREAT and call.flags & os.O_EXCL)
        path = self._path(call, follow=not is_exclusive and not call.flags & os.O_NOFOLLOW)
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
        call.flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        return self.open(call)

    def _create(self, path: str, call: Call) -> int:
        if not call.flags & os.O_CREAT:
            raise _error(errno.ENOENT)
        place = self._room_for(path)
        umask = call.umask()
        descriptor = os.open(place, call.flags | os.O_EXCL, call.mode & ~umask)
        self._note_made(path, place)
        self._note_an_opening(path, call)
        self._apply_umask(place, call.mode, umask)
        return descriptor

    def _room_for(self, path: str) -> str:
        """Returns where to make a file or a link. It is a stand-in if something older has that name."""
        if os.path.lexists(path):
            return self._view.stand_ins.clear(path)
        return path

    def _note_made(self, path: str, place: str) -> None:
        self._repeated_deletions.clear()  # A script that makes new files is not stuck.
        if place == path:
            self._note("created", path)
            self._other_writers.watch(path)
        else:
            self._view.note_diverted(path)

    def _apply_umask(self, place: str, mode: int, umask: int) -> None:
        """Linux has applied the broker's umask, which may be stricter than the caller's."""
        if umask != self._own_umask:
            special_bits = stat.S_IMODE(mode_of(place)) & ~_PERMISSIONS
            with contextlib.suppress(OSError):  # Some file systems have no modes.
                os.chmod(place, special_bits | (mode & _PERMISSIONS & ~umask))

    def _note_an_opening(self, path: str, call: Call) -> None:
        if call.flags & (os.O_WRONLY | os.O_RDWR):
            self._note("opened", path)

    def _open_a_stand_in(self, path: str, call: Call) -> int:
        anew = bool(call.flags & os.O_TRUNC)
        stand_in = self._view.stand_ins.make(path, anew, appends=bool(call.flags & os.O_APPEND))
        if stand_in is None:  # It is most likely a dataset, which is only read.
            self._note("refused", path)
            return os.open(path, call.flags & ~WRITING_FLAGS)
        self._view.note_diverted(path)
        return os.open(stand_in, call.flags & ~os.O_EXCL)

    def make_folder(self, call: Call) -> None:
        path = self._path(call, follow=False)
        umask = call.umask()
        self._make_folder(path, call.mode & ~umask)
        if self._is_new(path):
            self._apply_umask(path, call.mode, umask)

    def _make_folder(self, path: str, mode: int) -> None:
        if self._view.place_of(path):
            raise _error(errno.EEXIST)
        if not os.path.lexists(path):
            os.mkdir(path, mode)
            self._note("created", path)
        elif _is_a_folder(path):
            self._view.note_remade(path)  # The older files in it still count as deleted.
        else:
            self._refuse(path)  # No program could reach into a folder that stands in for a file.

    def remove(self, call: Call) -> None:
        if call.flags & _REMOVE_FOLDER:
            self.remove_folder(call)
            return
        path = self._path(call, follow=False)
        if self._view.is_gone(path):
            self._remove_again(path)
            return
        if _is_a_folder(self._existing(path)):
            raise _error(errno.EISDIR)
        self._remove_file(path)

    def _remove_again(self, path: str) -> None:
        """Lets the call succeed, since it is from a program that still sees the file and may wait on that."""
        self._repeated_deletions[path] += 1
        if self._repeated_deletions[path] == _MOST_REPEATED_DELETIONS:
            self._view.note_stuck(path)

    def _remove_file(self, path: str) -> None:
        if self._is_new(path):
            os.remove(path)
            self._note("gone", path)
        else:
            self._view.stand_ins.clear(path)
            self._view.note_removed(path)

    def remove_folder(self, call: Call) -> None:
        path = self._path(call, follow=False)
        if self._view.is_gone(path):
            self._remove_again(path)
        else:
            self._remove_folder(path)

    def _remove_folder(self, path: str) -> None:
        if not _is_a_folder(self._existing(path)):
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
        source, target = self._both_paths(call, follow=False)
        if not (self._plan.brokers(source) and self._plan.brokers(target)):
            raise _error(errno.EXDEV)  # The caller then copies it, as between two disks.
        if call.flags & ~_NO_REPLACE:
            raise _error(errno.EINVAL)
        self._existing(source)
        if call.flags & _NO_REPLACE and self._view.place_of(target):
            raise _error(errno.EEXIST)
        if source != target:
            self._check_the_target(source, target)
            self._check_the_size(source)
            self._move(source, target)

    def _check_the_target(self, source: str, target: str) -> None:
        """Raises what Linux would, before anything has been moved."""
        if is_inside(target, source):
            raise _error(errno.EINVAL)
        replaced = self._view.place_of(target)
        if replaced is None:
            return
        moves_a_folder = _is_a_folder(self._existing(source))
        if moves_a_folder != _is_a_folder(replaced):
            raise _error(errno.ENOTDIR if moves_a_folder else errno.EISDIR)
        if moves_a_folder and self._view.names_in(target):
            raise _error(errno.ENOTEMPTY)

    def _check_the_size(self, top: str) -> None:
        """Refuses if the older files at or below the path are too many or too large to copy."""
        paths = everything_in(top) if _is_a_folder(self._existing(top)) else [top]
        count = 0
        size = 0
        for path in paths:
            if self._view.place_of(path) == path and not self._is_new(path):
                count += 1
                size += os.lstat(path).st_size
            if count > _MOST_COPIED or size > stand_ins.LARGEST_COPY:
                self._refuse(top)

    def _move(self, source: str, target: str) -> None:
        place = self._existing(source)
        replaces_an_older_one = os.path.lexists(target) and not self._is_new(target)
        if not replaces_an_older_one and all(map(self._is_new, everything_in(source))):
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
        place = self._room_for(target)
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
        source, target = self._both_paths(call, follow=bool(call.flags & _FOLLOW))
        if not (self._plan.brokers(source) and self._plan.brokers(target)):
            raise _error(errno.EXDEV)
        original = self._existing(source)
        if self._view.place_of(target):
            raise _error(errno.EEXIST)
        if self._is_new(source) and not os.path.lexists(target):
            os.link(source, target, follow_symlinks=False)
            self._note_made(target, target)
        else:
            # A real link to an older file would let the script write to it, so the script gets a copy.
            self._check_the_size(source)
            self._copy(original, target)

    def symlink(self, call: Call) -> None:
        path = self._resolve(call, call.new_folder, call.new_path, follow=False)
        if not self._plan.brokers(path):
            raise NotOurs
        if self._view.place_of(path):
            raise _error(errno.EEXIST)
        place = self._room_for(path)
        os.symlink(call.text_at(call.path), place)
        self._note_made(path, place)

    def truncate(self, call: Call) -> None:
        call.flags = os.O_WRONLY
        descriptor = self.open(call)
        try:
            os.ftruncate(descriptor, call.length)
        finally:
            os.close(descriptor)

    def set_mode(self, call: Call) -> None:
        path = self._path(call, follow=True)
        place = self._existing(path)
        if place != path or self._is_new(path):
            os.chmod(place, call.mode)

    def set_owner(self, call: Call) -> None:
        """Only pretends to, since no script depends on it. Programs that copy files do it in passing."""
        self._existing(self._path(call, follow=False))

    set_attribute = set_owner

    def set_times(self, call: Call) -> None:
        path = self._path(call, follow=not call.flags & _NO_FOLLOW)
        place = self._existing(path)
        if place != path or self._is_new(path):
            times = call.read(call.times, _TWO_TIMES) if call.times else None
            libc.call("utimensat", 0, place, times, _NO_FOLLOW)

    def _path(self, call: Call, follow: bool) -> str:
        path = self._resolve(call, call.folder, call.path, follow)
        if not self._plan.brokers(path):
            raise NotOurs
        return path

    def _both_paths(self, call: Call, follow: bool) -> tuple[str, str]:
        source = self._resolve(call, call.folder, call.path, follow)
        target = self._resolve(call, call.new_folder, call.new_path, follow=False)
        if not self._plan.brokers(source) and not self._plan.brokers(target):
            raise NotOurs
        return source, target

    def _resolve(self, call: Call, folder: int, address: int, follow: bool) -> str:
        try:
            path = call.absolute_path(folder, address)
        except OSError:
            raise NotOurs from None
        # This comes before any link is resolved, for two reasons. A worker opens a file in /dev/shm for each
        # tensor that it shares, so the answer must be quick. And here /proc/self would name the broker.
        if path.startswith(_DEVICES):
            raise NotOurs
        if self._view.has_changes():
            return self._view.resolve(path, follow)
        return resolved(path, follow)

    def _existing(self, path: str) -> str:
        """Returns where the thing that the script sees at the path really lies."""
        place = self._view.place_of(path)
        if place is None:
            raise _error(errno.ENOENT)
        return place

    def _is_new(self, path: str) -> bool:
        self._other_writers.catch_up()
        if path in self._journal.creations():
            return True
        # The fence lets a script make sockets and pipes itself. They hold no data.
        mode = mode_of(path)
        is_in_a_new_folder = os.path.dirname(path) in self._journal.creations()
        return is_in_a_new_folder and (stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode))

    def _refuse(self, path: str) -> NoReturn:
        self._note("refused", path)
        raise _error(errno.EACCES)

    def _note(self, kind: Kind, path: str) -> None:
        self._journal.add(kind, path, process=os.path.basename(self._plan.folder))


def _is_a_folder(place: str) -> bool:
    return stat.S_ISDIR(mode_of(place))


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))
