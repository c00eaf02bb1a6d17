"""Notices when another process writes to a file that the script has created, which must then be kept.

Linux does not say who wrote, but it does say each time that a file which was open for writing is closed. All
of the script's openings pass through a broker and are in the journal. So one close too many was another's.
"""

import contextlib
import os
import struct
from collections import Counter

from loadertune.script.files.fences import libc
from loadertune.script.files.journal import Creation, Journal

_CLOSED_AFTER_WRITING, _DELETED = 0x8, 0x400
_NON_BLOCKING, _CLOSE_ON_EXEC = 0x800, 0x80000
_EVENT = struct.Struct("iIII")


class OtherWriters:
    def __init__(self, journal: Journal) -> None:
        self.descriptor = libc.call("inotify_init1", _NON_BLOCKING | _CLOSE_ON_EXEC)
        self._journal = journal
        self._watched: dict[int, Creation] = {}
        self._closes: Counter[int] = Counter()

    def watch(self, path: str) -> None:
        with contextlib.suppress(OSError):  # A user has only so many watches.
            watch = libc.call("inotify_add_watch", self.descriptor, path, _CLOSED_AFTER_WRITING | _DELETED)
            self._watched[watch] = self._journal.creations()[path]

    def catch_up(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                events = os.read(self.descriptor, 256 * _EVENT.size)
                for watch, kind, _, _ in _EVENT.iter_unpack(events):
                    if watch in self._watched:
                        self._hear(watch, kind)

    def _hear(self, watch: int, kind: int) -> None:
        creations = self._journal.creations()
        creation = self._watched[watch]
        if creations.get(creation.path) is not creation:
            return
        if kind & _CLOSED_AFTER_WRITING:
            self._closes[watch] += 1
        was_replaced = bool(kind & _DELETED)  # The script's own deletions are in the journal by now.
        if was_replaced or self._closes[watch] > creation.openings:
            self._journal.add("shared", creation.path)
