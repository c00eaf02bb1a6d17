"""A log of what a script has done to files, from which its changes are later undone.

All the script's processes on a node append to one file, and each entry is written at once, so that nothing is
lost if a process is killed.
"""

import io
import json
import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from loadertune.script.files.plan import is_inside

Kind = Literal[
    "created",  # The path did not exist, and the script has really made it.
    "opened",  # The script has opened a file that it created, for writing.
    "finished",  # The script has closed that file again. The detail is the file's fingerprint.
    "moved",  # The script has renamed what it created. The detail is the new path.
    "gone",  # What the script created is no longer ours to remove.
    "shared",  # Another process has written to a file that the script created.
    "diverted",  # A write to the path went to a stand-in.
    "refused",  # A change was refused, which may have made the script fail.
    "spared",  # The script deleted the path, but we only pretended to do so.
    "remade",  # The script has made a folder again, after a pretended deletion.
    "stuck",  # Another program keeps repeating a pretended deletion.
    "removed-folder",  # The script has removed a preexisting folder, which had no file in it.
    "read",  # The first set-up read the path, after making it.
    "missed",  # The first set-up looked for the path, before making it.
    "open",  # The file was still being written as the first run ended.
    "downloaded",  # A server sent the first set-up as many bytes as the detail says.
    "set-up-ended",  # The first set-up ended at this entry's time.
]
_NAME = "journal.jsonl"


class Entry(NamedTuple):
    """One line of the journal, which says that something happened to a path."""

    kind: Kind
    path: str
    process: str  # This is the name of the trial process's folder, which is the same on every rank.
    time: float
    detail: Any = None


@dataclass
class Creation:
    """A file, a link or a folder that the script has made for real, and that is ours to remove."""

    path: str
    process: str
    openings: int = 0
    fingerprint: list[int] | None = None  # This is known only while the script does not have the file open.


class Journal:
    """One process's handle on the log of what a script has done to files, from which that is undone.

    All of the script's processes append to the same file, and each can read the entries of all.
    """

    def __init__(self, shared_folder: str, process: str = "") -> None:
        self._process = process
        self._path = Path(shared_folder, _NAME)
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._bytes_read = 0
        self._entries: list[Entry] = []
        self._creations: dict[str, Creation] = {}
        # Each process id has its own lock, since a fork may copy a lock that another thread holds.
        self._locks: dict[int, threading.RLock] = {}

    def add(
        self, kind: Kind, path: str, when: float | None = None, detail: Any = None, process: str = ""
    ) -> None:
        """Append an entry with a single write, so that entries of different processes cannot be mixed up."""
        entry = Entry(kind, path, process or self._process, when or time.time(), detail)
        line = json.dumps(entry) + "\n"
        os.write(self._descriptor, line.encode())

    def entries(self) -> list[Entry]:
        """Return all the entries that any process has added so far, oldest first."""
        self._catch_up()
        return self._entries

    def creations(self) -> dict[str, Creation]:
        """Return the files and folders that the script has created and we should remove, by present path.

        Those that are gone, or that another process has written to, are left out.
        """
        self._catch_up()
        return self._creations

    def close(self) -> None:
        os.close(self._descriptor)

    def _catch_up(self) -> None:
        """Read the complete lines that have been appended to the file since the last call."""
        lock = self._locks.setdefault(os.getpid(), threading.RLock())
        with lock:
            if os.fstat(self._descriptor).st_size == self._bytes_read:
                return
            with io.FileIO(self._path) as file:  # The guard's own `open` would come back here.
                file.seek(self._bytes_read)
                *lines, _unfinished = file.read().split(b"\n")
            for line in lines:
                self._bytes_read += len(line) + 1
                entry = Entry(*json.loads(line))
                self._entries.append(entry)
                self._update_creations(entry)

    def _update_creations(self, entry: Entry) -> None:
        """Apply one entry to the table of the paths that the script has created."""
        creation = self._creations.get(entry.path)
        if entry.kind == "created":
            self._creations[entry.path] = Creation(entry.path, entry.process)
        elif creation is None:
            return
        elif entry.kind == "opened":
            creation.openings += 1
            creation.fingerprint = None
        elif entry.kind == "finished":
            creation.fingerprint = entry.detail
        elif entry.kind == "moved":
            self._move(creation, entry.detail)
        elif entry.kind in ("gone", "shared"):
            del self._creations[entry.path]

    def _move(self, top: Creation, target: str) -> None:
        """Update our table after the script has renamed a file or folder that it created to `target`.

        Everything that it created inside that folder gets its new path too.
        """
        source = top.path
        moved = [top]
        may_be_a_folder = top.openings == 0  # Only a file is ever opened for writing.
        if may_be_a_folder:
            moved = [creation for path, creation in self._creations.items() if is_inside(path, source)]
        for creation in moved:
            del self._creations[creation.path]
            creation.path = target + creation.path.removeprefix(source)
            self._creations[creation.path] = creation
