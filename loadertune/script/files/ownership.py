"""Tells the Python guard whether a file is preexisting, or one that the script has created.

Where no broker keeps the journal, this module also puts the script's new files in it.
"""

import contextlib
import os
import stat
import weakref
from pathlib import Path
from typing import IO, Any

from loadertune.script.files.journal import Journal
from loadertune.script.files.paths import everything_in, fingerprint_of
from loadertune.script.files.plan import Plan


class Ownership:
    """Says how each path is protected and who made it, and records the script's new files for removal."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.journal = Journal(plan.shared_folder, os.path.basename(plan.folder))
        self._open_files: dict[str, weakref.ref[IO[Any]]] = {}

    def needs_guarding(self, path: str) -> bool:
        """Return True if a path is one of the user's, and no overlay keeps changes to it from the disk.

        Devices, and the paths that the user has listed as writable, do not count as the user's.
        """
        return self.plan.is_users(path) and not self.plan.isolates(path)

    def has_only_the_guard(self, path: str) -> bool:
        """Return True if it falls to our patches of Python's file functions to handle changes to this path.

        That is so for a user's path that is in no overlay, and whose system calls loadertune does not
        intercept. The operating system may still deny a write there, but would not let the script carry on.
        """
        return self.needs_guarding(path) and not self.plan.brokers(path)

    def is_preexisting(self, path: str) -> bool:
        """Return True for a file or a link that we did not see the script create.

        Timestamps are not used, since another job may have made the file just now. Where we do not intercept
        the script's system calls, a file with several hard links counts as preexisting too.
        """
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
        """Return True if the script created this path, or a folder around it.

        Our Python patches do not see the files that native code makes, but those in a new folder must be new.
        """
        creations = self.journal.creations()
        path_and_parents = (path, *Path(path).parents)
        return any(str(candidate) in creations for candidate in path_and_parents)

    def may_create(self, path: str) -> bool:
        """Return False if the sandbox that the script runs in would refuse a new file or folder there."""
        if self.plan.fence == "none" or self.plan.brokers(path) or self.plan.leaves_open(path):
            return True
        folder = os.path.dirname(path)
        return folder in self.plan.open_folders or self._is_in_a_creation(folder)

    def note_a_write(self, path: str) -> None:
        """Record that the script is about to create a path, or to write again to one that it created.

        Such files are removed after the run. Nothing is recorded for a path in an overlay, or one whose
        system calls loadertune intercepts, since those take care of it.
        """
        if not self.has_only_the_guard(path):
            return
        if path in self.journal.creations():
            self.journal.add("opened", path)
        elif not os.path.lexists(path) and self.may_create(path):
            self.journal.add("created", path)

    def note_an_open_file(self, path: str, file: IO[Any]) -> None:
        """Remember a file object that is open for writing, so that `note_closed_files` can see it close."""
        if self.has_only_the_guard(path):
            self._open_files[path] = weakref.ref(file)

    def note_closed_files(self) -> None:
        """Record the final size and time of each new file that the script has closed since the last call.

        A later change to it must then be another process's, and keeps us from removing it after the run. This
        covers the file objects that `note_an_open_file` was given.
        """
        for path, reference in list(self._open_files.items()):
            file = reference()
            with contextlib.suppress(ValueError):  # Its buffer has been detached, and may still be open.
                if file is None or file.closed:
                    self._open_files.pop(path, None)
                    self.note_finished(path)

    def note_finished(self, path: str) -> None:
        """Record the inode, size and time of a new file that the script is done with, or that it is gone.

        Any later change to the file, and any new file of that name, must then be another process's, so we do
        not remove it after the run.
        """
        if not self.has_only_the_guard(path) or path not in self.journal.creations():
            return
        fingerprint = fingerprint_of(path)
        if not fingerprint:
            self.journal.add("gone", path)
        elif not os.path.isdir(path) and path not in self._open_files:
            self.journal.add("finished", path, detail=fingerprint)

    def note_preexisting_folders(self, path: str) -> None:
        """Record the preexisting folders that the script is about to delete or move, to restore them."""
        with contextlib.suppress(OSError):
            for inner in everything_in(path):
                if os.path.isdir(inner) and not self._is_in_a_creation(inner):
                    self.journal.add("removed-folder", inner)
