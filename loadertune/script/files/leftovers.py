"""Cleans up the files that a script's processes have left behind.

Each run of the script starts from the user's own files, plus the caches that the first run made. In the end,
everything is undone except the downloads among those caches, and the compiled code of installed libraries.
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
from loadertune.script.files.paths import everything_in, fingerprint_of
from loadertune.script.files.plan import Plan, innermost
from loadertune.script.files.undoing import undo


class Leftovers:
    """Carries the first run's caches over to later runs, and removes all else that the script wrote."""

    def __init__(self, run_folder: str) -> None:
        self.journal = Journal(run_folder)
        self._store = Path(run_folder, "caches")
        self._places: dict[str, str] = {}  # This maps each cache's path to the place where it is stored now.
        self._fingerprints: dict[str, list[int]] = {}

    def keep_caches_of(self, plan: Plan) -> None:
        """Find the caches, such as preprocessed data, that the script's first run made, and set them aside.

        Later runs reuse them, and so start sooner. This is called once that run has ended. Caches in its
        overlays are moved out, since an overlay is thrown away.
        """
        new = {}
        for path, place in in_overlays(plan).items():
            if not os.path.lexists(path):
                new[path] = place
        for path in self.journal.creations():
            new[path] = path

        self._store.mkdir()
        caches = caches_among(new, self.journal.entries())
        for number, path in enumerate(caches):
            place = new[path]
            with contextlib.suppress(OSError):  # The script may have made its folder read-only.
                if place != path:
                    in_the_store = self._store / str(number)
                    Path(place).rename(in_the_store)
                    place = str(in_the_store)
                self._places[path] = place
                self._fingerprints[path] = fingerprint_of(place)

    def _unchanged_caches(self) -> dict[str, str]:
        """Return where each cache file of the first run is stored, by its path, unless it has changed since.

        A later run may have changed it after we ended one of its loops early, so the file cannot be trusted.
        """
        unchanged = {}
        for path, place in self._places.items():
            if fingerprint_of(place) == self._fingerprints[path]:
                unchanged[path] = place
        return unchanged

    def forget_caches(self) -> bool:
        """Stop giving later runs of the script the cache files that its first run made.

        Return True if there were any, besides compiled Python.
        """
        had_any = any("__pycache__" not in path for path in self._places)
        self._places = {}
        return had_any

    def prepare_for(self, plan: Plan, still_running: Collection[str]) -> None:
        """Reset the files for a new run of the script, so that it finds only the first run's caches.

        All else that earlier runs created is removed, and the caches are linked into the new run's overlays.
        The files of the trial processes named in `still_running` stay.
        """
        caches = self._unchanged_caches()
        undo(self.journal, still_running, kept=caches)
        for path, place in caches.items():
            folder = innermost(path, plan.isolated)
            if folder and place != path:
                in_the_layer = upper_layer(plan, folder) / os.path.relpath(path, folder)
                in_the_layer.parent.mkdir(parents=True, exist_ok=True)
                os.link(place, in_the_layer, follow_symlinks=False)

    def keep_downloads(self) -> list[str]:
        """Make the files that the script downloaded permanent at their real paths, and return those paths.

        The user's real run then need not download them again.
        """
        sizes = {entry.detail for entry in self.journal.entries() if entry.kind == "downloaded"}
        places = self._unchanged_caches()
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
        """Keep the `.pyc` files that Python wrote for installed libraries while the script ran.

        Some installers leave the compiling to the first import, which would otherwise be slow in every
        command.
        """
        places = self._unchanged_caches()
        for path in self.journal.creations():
            places[path] = path
        for plan in plans:
            places.update(in_overlays(plan))
        for path, place in places.items():
            if path.endswith(".pyc") and is_library(path) and os.path.isfile(place):
                with contextlib.suppress(OSError):
                    self._keep(path, place)

    def _keep(self, path: str, place: str) -> None:
        """Make a file that the script wrote permanent at `path`. It is now stored at `place`.

        A file from elsewhere is moved under a temporary name first, so that no half-copied file can appear.
        """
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
        """Return the paths that the script wrote to, whether in an overlay, a scratch copy or for real."""
        paths = set(self._places)
        for plan in plans:
            for path, place in in_overlays(plan).items():
                if not os.path.isdir(place):
                    paths.add(path)
        for entry in self.journal.entries():
            if entry.kind == "diverted":
                paths.add(entry.path)
        for path in self.journal.creations():
            if os.path.isfile(path):
                paths.add(path)
        return {path for path in paths if "__pycache__" not in path}

    def close(self) -> None:
        """Remove everything that the script created and we have not kept, and close the log of its files."""
        undo(self.journal)
        self.journal.close()


def in_overlays(plan: Plan) -> dict[str, str]:
    """Return each path that a run of the script wrote or deleted in its overlay mounts.

    Each is mapped to the file in the overlay's upper folder that holds the change.
    """
    places = {}
    for folder in plan.isolated:
        layer = str(upper_layer(plan, folder))
        for place in everything_in(layer):
            if place != layer:
                relative_path = os.path.relpath(place, layer)
                places[os.path.join(folder, relative_path)] = place
    return places
