"""Works out which files the script should see, where no overlay shows it its own changes.

A preexisting file stays on the disk whatever the script does to it. The journal says which ones the script
has deleted, and a stand-in holds whatever it has put at such a path. The broker and the Python guard both
read those two, so they agree on what lies where.
"""

import errno
import importlib
import os
import stat
from pathlib import PurePath

from loadertune.script.files.journal import Journal
from loadertune.script.files.paths import resolved
from loadertune.script.files.stand_ins import StandIns

# The guard patches `os`, but not the built-in module behind it.
unpatched = importlib.import_module(os.name)
_MOST_LINKS = 40


class View:
    """The files as a script should see them: the real disk, plus its scratch copies, minus its deletions.

    Preexisting files are never really changed. Writes to them go to scratch copies, and deletions are only
    recorded.
    """

    def __init__(self, process_folder: str, journal: Journal) -> None:
        self.stand_ins = StandIns(process_folder)
        self._folder = process_folder
        self._journal = journal
        self._entries_seen = 0
        self._removed: set[str] = set()
        self._changed_names: set[str] = set()
        self.stuck_on: str | None = None  # Another program keeps deleting this path, since it still sees it.

    def note_removed(self, path: str) -> None:
        """Record that the script has deleted a preexisting path, which really stays on the disk."""
        self._journal.add("spared", path, detail=self._folder)

    def note_remade(self, folder: str) -> None:
        """Record that the script has made a folder again, after we pretended to delete the older one."""
        self._journal.add("remade", folder, detail=self._folder)

    def note_diverted(self, path: str) -> None:
        """Record that the script's writes to this path went to a scratch file, which reads must now use."""
        self._journal.add("diverted", path, detail=self._folder)

    def note_stuck(self, path: str) -> None:
        """Record that a program keeps deleting this path, because it cannot see our pretended deletion.

        It might never end, so the script is then stopped.
        """
        self._journal.add("stuck", path, detail=self._folder)

    def has_changes(self) -> bool:
        """Return True if the script has written to a scratch copy, or deleted a file that we really kept.

        What it should see then differs from the disk. This first reads the new entries in the log of such
        changes, which all of its processes share.
        """
        entries = self._journal.entries()
        count = len(entries)
        for entry in entries[self._entries_seen : count]:
            if entry.kind == "created":
                self._removed.discard(entry.path)  # Another job has really deleted the preexisting one.
            if entry.detail != self._folder:
                continue  # The entry is not about this trial process's view.
            self._changed_names.add(os.path.basename(entry.path))
            if entry.kind == "spared":
                self._removed.add(entry.path)
            elif entry.kind == "remade":
                self._removed.discard(entry.path)
            elif entry.kind == "stuck":
                self.stuck_on = entry.path
        self._entries_seen = count
        return bool(self._changed_names)

    def has_changed(self, name: str) -> bool:
        """Return True if the script has changed something of this base name, in any folder.

        The answer is as of the last call of `has_changes`.
        """
        return name in self._changed_names

    def may_differ(self, path: str) -> bool:
        """Return False if the script surely sees the real file at this path, and True if it may not.

        It may not if a name in the path, or in the target of a link at its end, is that of a file which it
        has overwritten or deleted. Comparing names rules most paths out without resolving them, which keeps a
        dataset's reads nearly free.
        """
        for _ in range(_MOST_LINKS):
            names = path.replace(os.sep, "/").split("/")
            if not self._changed_names.isdisjoint(names):
                return True
            try:
                target = unpatched.readlink(path)
            except (OSError, ValueError):
                return False
            path = os.path.join(os.path.dirname(path), target)
        return False

    def is_removed(self, path: str) -> bool:
        """Return True if the script has deleted the preexisting path, whatever it has put there since."""
        return self.has_changes() and path in self._removed

    def is_gone(self, path: str) -> bool:
        """Return True if the script has deleted the preexisting path, and has put nothing there since."""
        return self.is_removed(path) and self.place_of(path) is None

    def place_of(self, path: str) -> str | None:
        """Return where the contents of a resolved path really are, or None if the script sees nothing there.

        The result is the scratch file that took the script's writes to that path, or else the path itself.
        """
        stand_in = self.stand_ins.place_of(path)
        mode = mode_of(stand_in)
        if mode and not stat.S_ISDIR(mode):
            return stand_in
        if self.is_removed(path):
            return None
        if mode_of(path):
            return path
        # Without a broker, even a new folder may have been diverted.
        return stand_in if mode else None

    def names_in(self, folder: str) -> list[str]:
        """Return the names in a real folder, without those that the script has deleted."""
        names = []
        for name in unpatched.listdir(folder):
            if self.place_of(os.path.join(folder, name)):
                names.append(name)
        return names

    def resolve(self, path: str, follow: bool) -> str:
        """Return a path with its links resolved as the script sees them, like `os.path.realpath`.

        The path's last name is resolved only with `follow`. This raises FileNotFoundError if the path leads
        through a folder or a link that the script has deleted.
        """
        if os.name == "nt":  # Windows has short names and mapped drives, and no broker to change a link.
            return resolved(path, follow)
        if not os.path.isabs(path):
            path = os.path.join(os.getcwd(), path)
        current, *names = PurePath(path).parts
        links = 0
        while names:
            name = names.pop(0)
            if name == os.pardir:
                current = os.path.dirname(current)
                continue
            current = os.path.join(current, name)
            place = self.place_of(current)
            if names and place is None and self.is_removed(current):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            if place and (names or follow) and stat.S_ISLNK(mode_of(place)):
                links += 1
                if links > _MOST_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
                target = unpatched.readlink(place)
                current, *names = PurePath(os.path.dirname(current), target, *names).parts
        return current


def mode_of(place: str) -> int:
    """Return the `st_mode` of what is really at a place, without following links, or 0 if nothing is."""
    try:
        return int(unpatched.lstat(place).st_mode)
    except (OSError, ValueError):
        return 0
