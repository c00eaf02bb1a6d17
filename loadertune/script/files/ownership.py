"""Tells the Python guard whose a file is: the user's from before, or one that the script has created.

Wherever no broker keeps the journal, this also puts the script's new files in it.
"""

import contextlib
import os
import stat
import weakref
from pathlib import Path
from typing import IO, Any

from loadertune.script.files.journal import Journal
from loadertune.script.files.paths import everything_in, marks_of
from loadertune.script.files.plan import DEVICES, Plan, innermost


class Ownership:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.journal = Journal(plan.shared_folder, os.path.basename(plan.folder))
        self._open_files: dict[str, weakref.ref[IO[Any]]] = {}

    def needs_guarding(self, path: str) -> bool:
        return self.plan.is_users(path) and not self.plan.isolates(path)

    def has_only_the_guard(self, path: str) -> bool:
        """Returns True if neither an overlay nor the broker would handle a change to the path."""
        return self.needs_guarding(path) and not self.plan.brokers(path)

    def is_older(self, path: str) -> bool:
        """Returns True for a file or a link that we did not see the script create. Times prove nothing."""
        try:
            status = os.lstat(path)
        except OSError:
            return False
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            return False
        if self.plan.brokers(path):
            return path not in self.journal.creations()
        return status.st_nlink > 1 or not self._is_in_a_creation(path)

    def _is_in_a_creation(self, path: str) -> bool:
        """Native code may have made files in a new folder, which the guard does not see."""
        creations = self.journal.creations()
        return any(str(place) in creations for place in (path, *Path(path).parents))

    def may_create(self, path: str) -> bool:
        """Returns False if the fence would refuse a new file or folder there."""
        if self.plan.fence == "none" or self.plan.brokers(path) or innermost(path, DEVICES):
            return True
        folder = os.path.dirname(path)
        return folder in self.plan.open_folders or self._is_in_a_creation(folder)

    def note_a_write(self, path: str) -> None:
        """Is called just before the script creates or changes what is at the path."""
        if not self.has_only_the_guard(path):
            return
        if path in self.journal.creations():
            self.journal.add("opened", path)
        elif not os.path.lexists(path) and self.may_create(path):
            self.journal.add("created", path)

    def note_an_open_file(self, path: str, file: IO[Any]) -> None:
        if self.has_only_the_guard(path):
            self._open_files[path] = weakref.ref(file)

    def note_closed_files(self) -> None:
        for path, reference in list(self._open_files.items()):
            file = reference()
            with contextlib.suppress(ValueError):  # Its buffer has been detached, and may still be open.
                if file is None or file.closed:
                    self._open_files.pop(path, None)
                    self.note_finished(path)

    def note_finished(self, path: str) -> None:
        """Any later change to the file must be another process's, and whatever replaces it is not ours."""
        if not self.has_only_the_guard(path) or path not in self.journal.creations():
            return
        marks = marks_of(path)
        if not marks:
            self.journal.add("gone", path)
        elif not os.path.isdir(path) and path not in self._open_files:
            self.journal.add("finished", path, detail=marks)

    def note_older_folders(self, path: str) -> None:
        with contextlib.suppress(OSError):
            for folder in filter(os.path.isdir, everything_in(path)):
                if not self._is_in_a_creation(folder):
                    self.journal.add("removed-folder", folder)
