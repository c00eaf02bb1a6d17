"""Notices when another process writes to a file that the script has created, which must then be kept.

Linux does not say who wrote, but it does say each time that a file which was open for writing is closed. All
of the script's openings pass through a broker and are in the journal. So one close too many was another's.
Linux counts for the file and not for its name, so the openings of all its hard links are added up.
"""

import contextlib
import os
import struct
from dataclasses import dataclass, field

from loadertune.script.files.fences import libc
from loadertune.script.files.journal import Creation, Journal
from loadertune.script.files.paths import marks_of

_LINKS_CHANGED, _CLOSED_AFTER_WRITING, _DELETED = 0x4, 0x8, 0x400
_DO_NOT_FOLLOW = 0x2000000
_WATCHED_FOR = _LINKS_CHANGED | _CLOSED_AFTER_WRITING | _DELETED | _DO_NOT_FOLLOW
_NON_BLOCKING, _CLOSE_ON_EXEC = 0x800, 0x80000
_EVENT = struct.Struct("iIII")


@dataclass
class _File:
    inode: int
    names: list[Creation] = field(default_factory=list)  # A name stays here after it has been deleted.
    closes: int = 0


class OtherWriters:
    def __init__(self, journal: Journal) -> None:
        self.descriptor = libc.call("inotify_init1", _NON_BLOCKING | _CLOSE_ON_EXEC)
        self._journal = journal
        self._watched: dict[int, _File] = {}

    def watch(self, path: str) -> None:
        with contextlib.suppress(OSError):  # A user has only so many watches.
            watch = libc.call("inotify_add_watch", self.descriptor, path, _WATCHED_FOR)
            file = self._watched.setdefault(watch, _File(os.lstat(path).st_ino))
            file.names.append(self._journal.creations()[path])

    def catch_up(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                events = os.read(self.descriptor, 256 * _EVENT.size)
                for watch, kind, _, _ in _EVENT.iter_unpack(events):
                    if watch in self._watched:
                        self._hear(watch, kind)

    def _hear(self, watch: int, kind: int) -> None:
        creations = self._journal.creations()
        file = self._watched[watch]
        if kind & _CLOSED_AFTER_WRITING:
            file.closes += 1
        was_written = file.closes > sum(name.openings for name in file.names)
        for name in file.names:
            if creations.get(name.path) is not name:
                continue  # The script's own deletions are in the journal by now.
            # Linux reports a deletion only once the file's last name has gone.
            lost_this_name = len(file.names) > 1 and marks_of(name.path)[:1] != [file.inode]
            if was_written or lost_this_name or kind & _DELETED:
                self._journal.add("shared", name.path)
