"""What a script's processes have left behind.

Each set-up starts from the user's files alone, but for the caches that the first one made. In the end
everything is undone, but for the downloads among those caches, and the compiled code of installed libraries.
"""

import contextlib
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from loadertune.analysis.source import is_library
from loadertune.script.files import downloads
from loadertune.script.files.caches import caches_among
from loadertune.script.files.fences.mounts import upper_layer
from loadertune.script.files.journal import Journal
from loadertune.script.files.paths import everything_in, marks_of
from loadertune.script.files.plan import Plan, innermost
from loadertune.script.files.undoing import undo


class Leftovers:
    def __init__(self, run_folder: str) -> None:
        self.journal = Journal(run_folder)
        self._store = Path(run_folder, "caches")
        self._places: dict[str, str] = {}  # This says where each cache lies now.
        self._marks: dict[str, list[int]] = {}

    def keep_caches_of(self, plan: Plan) -> None:
        """Is called once the first run has ended."""
        new = {path: place for path, place in in_overlays(plan).items() if not os.path.lexists(path)}
        new.update((path, path) for path in self.journal.creations())
        self._store.mkdir()
        for number, path in enumerate(caches_among(new, self.journal.entries())):
            place = new[path]
            with contextlib.suppress(OSError):  # The script may have made its folder read-only.
                if place != path:
                    place = str(Path(place).rename(self._store / str(number)))
                self._places[path] = place
                self._marks[path] = marks_of(place)

    def _caches(self) -> dict[str, str]:
        """Leaves out what a later run has changed, which may have been after a pass that we cut short."""
        return {path: place for path, place in self._places.items() if marks_of(place) == self._marks[path]}

    def forget_caches(self) -> bool:
        """Returns True if there were any, besides compiled Python."""
        had_any = any("__pycache__" not in path for path in self._places)
        self._places = {}
        return had_any

    def prepare_for(self, plan: Plan, still_running: Collection[str]) -> None:
        """Undoes what earlier processes have made, and puts the caches in the new process's overlays."""
        caches = self._caches()
        undo(self.journal, still_running, kept=caches)
        for path, place in caches.items():
            folder = innermost(path, plan.isolated)
            if folder and place != path:
                in_the_layer = upper_layer(plan, folder) / os.path.relpath(path, folder)
                in_the_layer.parent.mkdir(parents=True, exist_ok=True)
                os.link(place, in_the_layer, follow_symlinks=False)

    def keep_downloads(self) -> list[str]:
        """Returns the files that are now kept for good."""
        sizes = {entry.detail for entry in self.journal.entries() if entry.kind == "downloaded"}
        places = self._caches()
        wanted = downloads.worth_keeping(places, sizes)
        # A link comes after the file that it points to.
        wanted.sort(key=lambda path: os.path.islink(places[path]))
        kept = []
        for path in wanted:
            with contextlib.suppress(OSError):
                self._keep(path, places[path])
                kept.append(path)
        return kept

    def keep_compiled_libraries(self, plans: Collection[Plan]) -> None:
        """Some installers leave the compiling to the first import, which would be slow in every command."""
        places = self._caches()
        places.update((path, path) for path in self.journal.creations())
        for plan in plans:
            places.update(in_overlays(plan))
        for path, place in places.items():
            if path.endswith(".pyc") and is_library(path) and os.path.isfile(place):
                with contextlib.suppress(OSError):
                    self._keep(path, place)

    def _keep(self, path: str, place: str) -> None:
        if place == path:
            self.journal.add("gone", path)  # The journal forgets it, so it will not be undone.
        elif not os.path.lexists(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            draft = f"{path}.{os.getpid()}.partial"
            try:
                shutil.move(place, draft)
                os.rename(draft, path)
            finally:
                Path(draft).unlink(missing_ok=True)

    def written_by(self, plans: Collection[Plan]) -> set[str]:
        """Returns the files that the script has written, wherever those writes went."""
        paths = set(self._places)
        for plan in plans:
            paths.update(path for path, place in in_overlays(plan).items() if not os.path.isdir(place))
        paths.update(entry.path for entry in self.journal.entries() if entry.kind == "diverted")
        paths.update(filter(os.path.isfile, self.journal.creations()))
        return {path for path in paths if "__pycache__" not in path}

    def close(self) -> None:
        undo(self.journal)
        self.journal.close()


def in_overlays(plan: Plan) -> dict[str, str]:
    """Returns each path that the process wrote or deleted in an overlay, with its place in the layer."""
    places = {}
    for folder in plan.isolated:
        layer = str(upper_layer(plan, folder))
        for place in everything_in(layer):
            if place != layer:
                places[os.path.join(folder, os.path.relpath(place, layer))] = place
    return places
