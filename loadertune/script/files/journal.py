"""What a script did to files. All its processes on a node append at once, so that a kill loses nothing."""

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
    "created",  # It did not exist, and was made for real.
    "opened",  # The script has opened a file that it created, for writing.
    "finished",  # It has closed that file again. The detail is the file's marks.
    "moved",  # It has renamed what it created. The detail is the new path.
    "gone",  # What it created is no longer ours to remove.
    "shared",  # Another process has written to what it created.
    "diverted",  # The write went to a stand-in.
    "refused",  # A change was refused, and the script may have failed over that.
    "spared",  # Its deletion was only pretended.
    "remade",  # The script has made a folder again, after such a deletion.
    "stuck",  # Another program keeps repeating such a deletion.
    "removed-folder",  # An older folder was removed, which had no file in it.
    "read",  # The first set-up read it, after making it.
    "missed",  # The first set-up looked for it, before making it.
    "open",  # It was still being written as the first run ended.
    "downloaded",  # A server sent the first set-up as many bytes as the detail says.
    "set-up-ended",
]
_NAME = "journal.jsonl"


class Entry(NamedTuple):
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
    marks: list[int] | None = None  # These are known only while the script does not have it open.


class Journal:
    def __init__(self, shared_folder: str, process: str = "") -> None:
        self._process = process
        self._path = Path(shared_folder, _NAME)
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._bytes_read = 0
        self._entries: list[Entry] = []
        self._creations: dict[str, Creation] = {}
        self._locks: dict[int, threading.RLock] = {}  # A fork may copy a lock that another thread holds.

    def add(
        self, kind: Kind, path: str, when: float | None = None, detail: Any = None, process: str = ""
    ) -> None:
        entry = Entry(kind, path, process or self._process, when or time.time(), detail)
        os.write(self._descriptor, json.dumps(entry).encode() + b"\n")

    def entries(self) -> list[Entry]:
        self._catch_up()
        return self._entries

    def creations(self) -> dict[str, Creation]:
        self._catch_up()
        return self._creations

    def close(self) -> None:
        os.close(self._descriptor)

    def _catch_up(self) -> None:
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            if os.fstat(self._descriptor).st_size == self._bytes_read:
                return
            with io.FileIO(self._path) as file:  # The guard's own `open` would come back here.
                file.seek(self._bytes_read)
                *lines, _unfinished = file.read().split(b"\n")
            for line in lines:
                self._bytes_read += len(line) + 1
                self._entries.append(Entry(*json.loads(line)))
                self._follow(self._entries[-1])

    def _follow(self, entry: Entry) -> None:
        creation = self._creations.get(entry.path)
        if entry.kind == "created":
            self._creations[entry.path] = Creation(entry.path, entry.process)
        elif creation is None:
            return
        elif entry.kind == "opened":
            creation.openings += 1
            creation.marks = None
        elif entry.kind == "finished":
            creation.marks = entry.detail
        elif entry.kind == "moved":
            self._move(creation, entry.detail)
        elif entry.kind in ("gone", "shared"):
            del self._creations[entry.path]

    def _move(self, top: Creation, target: str) -> None:
        source = top.path
        moved = [top]
        may_be_a_folder = top.openings == 0  # Only a file is ever opened for writing.
        if may_be_a_folder:
            moved = [creation for path, creation in self._creations.items() if is_inside(path, source)]
        for creation in moved:
            del self._creations[creation.path]
            creation.path = target + creation.path.removeprefix(source)
            self._creations[creation.path] = creation
