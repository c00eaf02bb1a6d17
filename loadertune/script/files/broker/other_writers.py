"""Notices when another process writes to a file that the script has created, which must then be kept.

Linux's inotify does not say who wrote, but it reports each time that a file which was open for writing is
closed. All of the script's openings pass through a broker and are in the journal. So if there are more closes
than openings, another process has written. Linux counts for the file and not for its name, so the openings of
all its hard links are added up.

inotify does not report what another machine does to a shared disk. So each time that the script is done with
a file, the file's fingerprint goes into the journal, and a file that differs from it in the end is kept too.
"""

import contextlib
import os
import struct
from dataclasses import dataclass, field

from loadertune.script.files.fences import libc
from loadertune.script.files.journal import Creation, Journal
from loadertune.script.files.paths import fingerprint_of

# These are inotify's IN_ATTRIB, IN_CLOSE_WRITE, IN_DELETE_SELF and IN_DONT_FOLLOW.
_LINKS_CHANGED = 0x4
_CLOSED_AFTER_WRITING = 0x8
_DELETED = 0x400
_DO_NOT_FOLLOW = 0x2000000
_WATCHED_FOR = _LINKS_CHANGED | _CLOSED_AFTER_WRITING | _DELETED | _DO_NOT_FOLLOW

# These are the flags IN_NONBLOCK and IN_CLOEXEC of `inotify_init1`.
_NON_BLOCKING = 0x800
_CLOSE_ON_EXEC = 0x80000

_EVENT = struct.Struct("iIII")  # An event has its watch, its kind, a cookie and the length of a name.
_EVENTS_IN_A_READ = 256


@dataclass
class _File:
    """A watched file, with its hard links and the number of times that it was closed after writing."""

    inode: int
    names: list[Creation] = field(default_factory=list)  # A name stays here after it has been deleted.
    closes: int = 0


class OtherWriters:
    """Watches the script's new files with inotify, so that those another process changes are not removed."""

    def __init__(self, journal: Journal) -> None:
        self.descriptor = libc.call("inotify_init1", _NON_BLOCKING | _CLOSE_ON_EXEC)
        self._journal = journal
        self._watched: dict[int, _File] = {}

    def watch(self, path: str) -> None:
        """Begin to watch a file that the script has just created, in case another process writes to it."""
        with contextlib.suppress(OSError):  # A user has only so many watches.
            watch = libc.call("inotify_add_watch", self.descriptor, path, _WATCHED_FOR)
            inode = os.lstat(path).st_ino
            file = self._watched.setdefault(watch, _File(inode))
            file.names.append(self._journal.creations()[path])

    def note_our_own_change(self, path: str) -> None:
        """Record the new size and time of a closed file that the script has changed without opening it.

        The change would otherwise be taken for another process's, and the file would not be removed after the
        run.
        """
        creation = self._journal.creations().get(path)
        if creation is not None and creation.fingerprint is not None:
            self._journal.add("finished", path, detail=fingerprint_of(path))

    def catch_up(self) -> None:
        """Handle the waiting inotify events without blocking, to learn which files others have changed."""
        with contextlib.suppress(BlockingIOError):
            while True:
                events = os.read(self.descriptor, _EVENTS_IN_A_READ * _EVENT.size)
                for watch, kind, _, _ in _EVENT.iter_unpack(events):
                    if watch in self._watched:
                        self._handle_event(watch, kind)

    def _handle_event(self, watch: int, kind: int) -> None:
        """Handle one inotify event about a file that the script has created.

        The file is logged as shared, and so will not be removed, if another process has written, replaced or
        deleted it. A write shows as more closes than the script has made openings.
        """
        creations = self._journal.creations()
        file = self._watched[watch]
        if kind & _CLOSED_AFTER_WRITING:
            file.closes += 1
        openings = sum(name.openings for name in file.names)
        was_written = file.closes > openings
        for name in file.names:
            if creations.get(name.path) is not name:
                continue  # The script's own deletions are in the journal by now.
            # Linux reports a deletion only once the file's last name has gone.
            lost_this_name = len(file.names) > 1 and fingerprint_of(name.path)[:1] != [file.inode]
            if was_written or lost_this_name or kind & _DELETED:
                self._journal.add("shared", name.path)
            elif file.closes == openings:
                self._journal.add("finished", name.path, detail=fingerprint_of(name.path))
