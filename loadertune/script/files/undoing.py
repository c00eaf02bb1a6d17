"""Takes back what the Python guard saw a script do. The clean-up process calls it, without torch."""

import contextlib
import os
from collections.abc import Collection

from loadertune.script.files.journal import Entry, Journal


def undo(journal: Journal, entries: list[Entry], kept: Collection[str] = ()) -> None:
    """Each creation is undone only once, since the user may make a file of that name afterwards."""
    undone = {(entry.path, entry.time) for entry in entries if entry.kind == "undone"}
    for entry in sorted(entries, key=lambda entry: entry.path, reverse=True):
        if entry.kind == "created" and entry.path not in kept and (entry.path, entry.time) not in undone:
            with contextlib.suppress(OSError):
                is_folder = os.path.isdir(entry.path) and not os.path.islink(entry.path)
                if os.path.lexists(entry.path):
                    (os.rmdir if is_folder else os.remove)(entry.path)
                journal.add("undone", entry.path, entry.time)
    for entry in entries:
        if entry.kind == "removed-folder":
            with contextlib.suppress(OSError):
                os.makedirs(entry.path, exist_ok=True)


def undo_the_rest(run_folder: str) -> None:
    with contextlib.closing(Journal(run_folder)) as journal:
        undo(journal, journal.unread())
