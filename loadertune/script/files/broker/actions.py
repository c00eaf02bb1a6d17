"""What the broker does in place of a paused system call.

What the script has created is really changed, and the journal follows it. An older file never is: a write to
it goes to a stand-in, and its deletion is only pretended. Each public method is an action of system_calls.py.
It returns the descriptor that the caller gets, if any, and its OSError becomes the caller's error.
"""

import errno
import os
import shutil
import stat
import struct
import sys
from typing import NoReturn

from loadertune.script.files import stand_ins
from loadertune.script.files.broker.other_writers import OtherWriters
from loadertune.script.files.broker.system_calls import WRITING_FLAGS, Call
from loadertune.script.files.fences import libc
from loadertune.script.files.journal import Journal, Kind
from loadertune.script.files.paths import everything_in, resolved
from loadertune.script.files.plan import Plan

_NO_FOLLOW, _REMOVE_FOLDER, _FOLLOW = 0x100, 0x200, 0x400
_NO_REPLACE = 1
_TWO_TIMES = struct.calcsize("4q")
_DEVICES = ("/dev/", "/proc/")


class NotOurs(Exception):
    """The call is left to the fence, which allows it on a device, in an overlay or on a writable path."""


class Actions:
    def __init__(self, plan: Plan, journal: Journal, other_writers: OtherWriters) -> None:
        self._plan = plan
        self._journal = journal
        self._other_writers = other_writers
        self._stand_ins = stand_ins.StandIns(plan.folder)
        self._pretended_gone: set[str] = set()

    def open(self, call: Call) -> int:
        if sys.platform != "linux":
            raise NotImplementedError
        is_exclusive = bool(call.flags & os.O_CREAT and call.flags & os.O_EXCL)
        path = self._path(call, follow=not is_exclusive and not call.flags & os.O_NOFOLLOW)
        if call.flags & os.O_TMPFILE == os.O_TMPFILE:
            return os.open(path, call.flags, call.mode)  # It has no name, and goes when it is closed.
        if not os.path.lexists(path):
            return self._create(path, call)
        if is_exclusive and path not in self._pretended_gone:
            raise _error(errno.EEXIST)
        if not stat.S_ISREG(os.lstat(path).st_mode):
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
        descriptor = os.open(path, call.flags | os.O_EXCL, call.mode)
        self._note("created", path)
        self._note_an_opening(path, call)
        self._other_writers.watch(path)
        return descriptor

    def _note_an_opening(self, path: str, call: Call) -> None:
        if call.flags & (os.O_WRONLY | os.O_RDWR):
            self._note("opened", path)

    def _open_a_stand_in(self, path: str, call: Call) -> int:
        anew = bool(call.flags & os.O_TRUNC) or path in self._pretended_gone
        self._pretended_gone.discard(path)
        stand_in = self._stand_ins.make(path, anew, appends=bool(call.flags & os.O_APPEND))
        if stand_in is None:  # It is most likely a dataset, which is only read.
            self._note("refused", path)
            return os.open(path, call.flags & ~WRITING_FLAGS)
        self._note("diverted", path)
        return os.open(stand_in, call.flags & ~os.O_EXCL)

    def make_folder(self, call: Call) -> None:
        path = self._path(call, follow=False)
        if path in self._pretended_gone:
            self._pretended_gone.remove(path)
            return
        os.mkdir(path, call.mode)
        self._note("created", path)

    def remove(self, call: Call) -> None:
        if call.flags & _REMOVE_FOLDER:
            self.remove_folder(call)
            return
        path = self._path(call, follow=False)
        if stat.S_ISDIR(os.lstat(path).st_mode):
            raise _error(errno.EISDIR)
        if self._is_new(path):
            os.remove(path)
            self._note("gone", path)
        else:
            self._pretend_to_remove(path)

    def remove_folder(self, call: Call) -> None:
        path = self._path(call, follow=False)
        if self._is_new(path):
            os.rmdir(path)
            self._note("gone", path)
            return
        if any(os.path.join(path, name) not in self._pretended_gone for name in os.listdir(path)):
            raise _error(errno.ENOTEMPTY)
        self._pretend_to_remove(path)

    def _pretend_to_remove(self, path: str) -> None:
        self._pretended_gone.add(path)
        self._note("spared", path)

    def rename(self, call: Call) -> None:
        source, target = self._both_paths(call, follow=False)
        if not (self._plan.brokers(source) and self._plan.brokers(target)):
            raise _error(errno.EXDEV)  # The caller then copies it, as between two disks.
        os.lstat(source)
        if call.flags & ~_NO_REPLACE:
            raise _error(errno.EINVAL)
        if not all(map(self._is_new, everything_in(source))):
            self._refuse(source)
        if os.path.lexists(target):
            if call.flags & _NO_REPLACE:
                raise _error(errno.EEXIST)
            if not self._is_new(target):
                self._replace_a_stand_in(source, target)
                return
        os.rename(source, target)
        self._journal.add("moved", source, detail=target)

    def _replace_a_stand_in(self, source: str, target: str) -> None:
        if os.path.isdir(source) or os.path.isdir(target):
            self._refuse(target)
        self._stand_ins.replace(source, target)
        self._note("gone", source)
        self._note("diverted", target)

    def link(self, call: Call) -> None:
        source, target = self._both_paths(call, follow=bool(call.flags & _FOLLOW))
        if not (self._plan.brokers(source) and self._plan.brokers(target)):
            raise _error(errno.EXDEV)
        if os.path.lexists(target):
            raise _error(errno.EEXIST)
        if self._is_new(source):
            os.link(source, target, follow_symlinks=False)
        elif os.path.getsize(source) <= stand_ins.LARGEST_COPY:
            shutil.copy2(source, target, follow_symlinks=False)  # A write through a link would reach it.
        else:
            self._refuse(source)
        self._note("created", target)

    def symlink(self, call: Call) -> None:
        path = self._resolve(call, call.new_folder, call.new_path, follow=False)
        if not self._plan.brokers(path):
            raise NotOurs
        if path not in self._pretended_gone:
            os.symlink(call.text_at(call.path), path)
            self._note("created", path)

    def truncate(self, call: Call) -> None:
        call.flags = os.O_WRONLY
        descriptor = self.open(call)
        try:
            os.ftruncate(descriptor, call.length)
        finally:
            os.close(descriptor)

    def set_mode(self, call: Call) -> None:
        path = self._path(call, follow=True)
        os.lstat(path)
        if self._is_new(path):
            os.chmod(path, call.mode)

    def set_owner(self, call: Call) -> None:
        """Only pretends to, since no script depends on it. Programs that copy files do it in passing."""
        os.lstat(self._path(call, follow=False))

    set_attribute = set_owner

    def set_times(self, call: Call) -> None:
        path = self._path(call, follow=not call.flags & _NO_FOLLOW)
        os.lstat(path)
        if self._is_new(path):
            times = call.read(call.times, _TWO_TIMES) if call.times else None
            libc.call("utimensat", 0, path, times, _NO_FOLLOW)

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
        # Workers wait for this with each tensor that they share, and /proc/self would mean ourselves.
        if path.startswith(_DEVICES):
            raise NotOurs
        return resolved(path, follow)

    def _is_new(self, path: str) -> bool:
        self._other_writers.catch_up()
        if path in self._journal.creations():
            return True
        # The fence lets a script make sockets and pipes itself. They hold no data.
        mode = os.lstat(path).st_mode
        is_in_a_new_folder = os.path.dirname(path) in self._journal.creations()
        return is_in_a_new_folder and (stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode))

    def _refuse(self, path: str) -> NoReturn:
        self._note("refused", path)
        raise _error(errno.EACCES)

    def _note(self, kind: Kind, path: str) -> None:
        self._journal.add(kind, path, process=os.path.basename(self._plan.folder))


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))
