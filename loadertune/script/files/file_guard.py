"""The Python guard, which runs in the script and in its workers, for all paths that have no overlay.

Its patches divert what they can, so that the script goes on behind a fence. As a listener, it stops what it
cannot divert, such as a deletion, just before that happens, and puts each new file in the journal. It leaves
both of those to the broker where there is one. Without a fence, it is the only protection.
"""

import os
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

from loadertune.script.files.command_changes import changed_by
from loadertune.script.files.commands import UNKNOWN, Command
from loadertune.script.files.diverting import Diverter
from loadertune.script.files.native_writers import NativeWriters
from loadertune.script.files.ownership import Ownership
from loadertune.script.files.paths import everything_in, real_path
from loadertune.script.files.plan import Plan
from loadertune.script.inside import audit
from loadertune.script.inside.listener import Listener
from loadertune.trial import child_processes, private_log

_WRITING = os.O_WRONLY | os.O_RDWR


def deny(harm: str) -> None:
    raise PermissionError(f"loadertune stopped this before it could {harm}")


def guard_a_child(folder: Path) -> None:
    """Runs in each spawned child and in the forkserver, before they import the script."""
    private_log.separate()
    guard = FileGuard(Plan.load(folder), stop=deny, report_write=lambda path, anew: None)
    guard.install()
    audit.install(lambda: [guard])
    child_processes.call_first_in_spawned_children(guard_a_child, folder)


class FileGuard(Listener):
    def __init__(
        self, plan: Plan, stop: Callable[[str], None], report_write: Callable[[str, bool], None]
    ) -> None:
        """`stop` is given the harm that is about to be done, and must not return.

        `report_write` is told of each write to a file of the user's, whether or not it needs guarding.
        """
        self.stop = stop
        self.files = Ownership(plan)
        self._diverter = Diverter(self.files, report_write)

    def install(self) -> None:
        """Makes the patches. The guard must also be among the listeners of the audit hook."""
        self._diverter.install()
        NativeWriters(self._diverter).install()

    def tick(self) -> None:
        self.files.note_closed_files()
        view = self._diverter.view
        if view.has_changes() and view.stuck_on:
            self.stop(
                f"go on deleting {view.stuck_on} for ever. loadertune only pretends to delete an older file,"
                " so programs other than Python still see it"
            )

    def opening(self, file: Any, flags: int) -> None:
        """A write that reaches an older file here has got past the patches."""
        if not flags & _WRITING:
            return
        path = self._guarded_path(file, follow=True)
        # A folder is named here by `tempfile`, as it is about to make a new file in it.
        if path and not os.path.isdir(path):
            if not flags & os.O_EXCL:
                self._stop_for_older("overwrite", path)
            self.files.note_a_write(path)

    def creating(self, file: Any) -> None:
        path = self._guarded_path(file, follow=False)
        if path and not os.path.lexists(path):
            self.files.note_a_write(path)

    def destroying(self, file: Any, verb: str) -> None:
        path = self._guarded_path(file, follow=verb == "truncate")  # Deleting a link spares its target.
        if path:
            self._stop_for_older(verb, path)
            self.files.note_older_folders(path)

    def renaming(self, old: Any, new: Any) -> None:
        source = self._guarded_path(old, follow=False)
        if source:
            self._stop_for_older("move", source)
            self.files.note_older_folders(source)
        target = self._guarded_path(new, follow=False)
        if target:
            self._stop_for_older("replace", target)
            top = real_path(old, follow=False) or ""
            for path in everything_in(top):
                self.files.note_a_write(target + path.removeprefix(top))

    def command_starting(self, command: Command) -> None:
        for name in changed_by(command):
            if name != UNKNOWN:
                self._stop_if_it_names_an_older_file(command, name)
            elif self.files.plan.fence == "none":
                # It is cut between words, since part of a secret could not be scrubbed from a log.
                line = textwrap.shorten(command.words[-1], 60, placeholder=" ...", break_on_hyphens=False)
                self.stop(f"run `{line}`, which may change any file")

    def _stop_if_it_names_an_older_file(self, command: Command, name: str) -> None:
        for follow in (False, True):
            path = self._guarded_path(name, follow)
            if path:
                self._stop_for_older(f"run `{os.path.basename(command.words[0])}` on", path)

    def _guarded_path(self, file: Any, follow: bool) -> str | None:
        path = real_path(file, follow)
        if path and self.files.has_only_the_guard(path):
            return path
        return None

    def _stop_for_older(self, verb: str, top: str) -> None:
        for path in everything_in(top):
            if self.files.has_only_the_guard(path) and self.files.is_older(path) and not _is_expendable(path):
                self.stop(f"{verb} {path}")


def _is_expendable(path: str) -> bool:
    """Python replaces its compiled files, and libraries remove their empty locks, without being asked."""
    is_a_lock = path.endswith(".lock") and not os.lstat(path).st_size
    return is_a_lock or "__pycache__" in Path(path).parts
