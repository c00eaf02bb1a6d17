"""The files as the script should see them, where no overlay shows it its own changes.

An older file stays on the disk whatever the script does to it. The journal says which ones the script has
deleted, and a stand-in holds whatever it has put at such a path. The broker and the Python guard both read
those two, so they agree on what lies where.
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
    def __init__(self, process_folder: str, journal: Journal) -> None:
        self.stand_ins = StandIns(process_folder)
        self._folder = process_folder
        self._journal = journal
        self._entries_seen = 0
        self._removed: set[str] = set()
        self._names: set[str] = set()
        self.stuck_on: str | None = None  # Another program keeps deleting this, since it still sees it.

    def note_removed(self, path: str) -> None:
        self._journal.add("spared", path, detail=self._folder)

    def note_remade(self, folder: str) -> None:
        self._journal.add("remade", folder, detail=self._folder)

    def note_diverted(self, path: str) -> None:
        self._journal.add("diverted", path, detail=self._folder)

    def note_stuck(self, path: str) -> None:
        self._journal.add("stuck", path, detail=self._folder)

    def has_changes(self) -> bool:
        """Returns False while the script's view is still the same as the disk."""
        entries = self._journal.entries()
        count = len(entries)
        for entry in entries[self._entries_seen : count]:
            if entry.kind == "created":
                self._removed.discard(entry.path)  # Another job has really deleted the older one.
            if entry.detail != self._folder:
                continue
            self._names.add(os.path.basename(entry.path))
            if entry.kind == "spared":
                self._removed.add(entry.path)
            elif entry.kind == "remade":
                self._removed.discard(entry.path)
            elif entry.kind == "stuck":
                self.stuck_on = entry.path
        self._entries_seen = count
        return bool(self._names)

    def has_changed(self, name: str) -> bool:
        """Returns True if the script has changed something of that name, in any folder."""
        return name in self._names

    def may_differ(self, path: str) -> bool:
        """Rules most paths out without resolving them, which keeps a dataset's reads nearly free."""
        for _ in range(_MOST_LINKS):
            names = path.replace(os.sep, "/").split("/")
            if not self._names.isdisjoint(names):
                return True
            try:
                target = unpatched.readlink(path)
            except (OSError, ValueError):
                return False
            path = os.path.join(os.path.dirname(path), target)
        return False

    def is_removed(self, path: str) -> bool:
        """Returns True if the script has deleted the older file or folder, whatever it put there since."""
        return self.has_changes() and path in self._removed

    def is_gone(self, path: str) -> bool:
        """Returns True if the script has deleted the older file or folder, and put nothing there since."""
        return self.is_removed(path) and self.place_of(path) is None

    def place_of(self, path: str) -> str | None:
        """Returns where the thing at a resolved path really lies, or None if the script sees nothing."""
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
        return [name for name in unpatched.listdir(folder) if self.place_of(os.path.join(folder, name))]

    def resolve(self, path: str, follow: bool) -> str:
        """Follows the links that the script sees. With `follow`, that includes the path's last name.

        It raises FileNotFoundError if the path leads through a folder or a link that the script has deleted.
        """
        if os.name == "nt":  # It has short names and mapped drives, and no broker that could change a link.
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
    """Returns the kind and the permissions of what is really there, or 0 if nothing is."""
    try:
        return int(unpatched.lstat(place).st_mode)
    except (OSError, ValueError):
        return 0
