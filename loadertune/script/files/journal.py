"""What a script did to files. All its processes on a node append at once, so that a kill loses nothing."""

import json
import os
import time
from pathlib import Path
from typing import Literal, NamedTuple

Kind = Literal[
    "created",  # it did not exist
    "diverted",  # it did, and the write went to a scratch file
    "removed-folder",  # an older one, with no file in it
    "undone",  # the creation at that time has been taken back
    "read",  # by the first set-up, after making it
    "missed",  # looked for by the first set-up, before making it
    "open",  # still being written as the first run ended
    "set-up-ended",
]
_NAME = "journal.jsonl"


class Entry(NamedTuple):
    kind: Kind
    path: str
    process: str  # the name of the trial process's folder, which is the same on every rank
    time: float


class Journal:
    def __init__(self, shared_folder: str, process: str = "") -> None:
        self._path, self._process = Path(shared_folder, _NAME), process
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._bytes_read = 0

    def add(self, kind: Kind, path: str, when: float | None = None) -> None:
        os.write(
            self._descriptor, json.dumps([kind, path, self._process, when or time.time()]).encode() + b"\n"
        )

    def unread(self) -> list[Entry]:
        with self._path.open("rb") as file:
            file.seek(self._bytes_read)
            *lines, unfinished = file.read().split(b"\n")
            self._bytes_read = file.tell() - len(unfinished)
        return [Entry(*json.loads(line)) for line in lines]

    def close(self) -> None:
        os.close(self._descriptor)
