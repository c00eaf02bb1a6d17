"""What a script's processes have left behind: kept for later set-ups if it is a cache, and else undone."""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

from loadertune.script.files.caches import caches_among
from loadertune.script.files.journal import Entry, Journal
from loadertune.script.files.ownership import everything_in
from loadertune.script.files.plan import innermost
from loadertune.script.files.undoing import undo


class Leftovers:
    def __init__(self, run_folder: Path, isolated: list[str]) -> None:
        self.caches: list[str] = []
        self.cache_layers = run_folder / "caches"
        self._run_folder, self._isolated = run_folder, isolated
        self._journal = Journal(str(run_folder))
        self._entries: list[Entry] = []

    @property
    def entries(self) -> list[Entry]:
        self._entries += self._journal.unread()
        return self._entries

    def in_overlays(self, process: str) -> dict[str, str]:
        """Each path that a trial process wrote or deleted there, and where that was recorded."""
        layers = (str(self._run_folder / process / "written" / str(n)) for n in range(len(self._isolated)))
        return {
            folder + place.removeprefix(layer): place
            for folder, layer in zip(self._isolated, layers, strict=True)
            for place in everything_in(layer)
            if place != layer
        }

    def keep_caches_of(self, process: str) -> None:
        overlaid = {
            path: place for path, place in self.in_overlays(process).items() if not os.path.lexists(path)
        }
        guarded = {entry.path: entry.path for entry in self.entries if entry.kind == "created"}
        self.caches = caches_among(guarded | overlaid, self.entries)
        for path in filter(overlaid.__contains__, self.caches):
            folder = innermost(path, self._isolated) or ""
            kept = self.cache_layers / str(self._isolated.index(folder)) / os.path.relpath(path, folder)
            kept.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(OSError):  # the script may have made its folder read-only
                os.rename(overlaid[path], kept)

    def undo(self, but_for: Collection[str] = ()) -> None:
        """Removes only what the guard saw created, by trial processes other than these, which still run."""
        due = [entry for entry in self.entries if entry.process not in but_for]
        undo(self._journal, due, kept=set(self.caches))

    def close(self) -> None:
        self.caches = []
        self.undo()
        self._journal.close()
