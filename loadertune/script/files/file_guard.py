"""The Python guard, which protects the paths that have no overlay. It runs in the script and its workers.

Its patches divert the writes that they can, so that the script can go on behind a fence. As a listener of the
audit hook, it stops the script just before anything that it cannot divert, such as a deletion, and it puts
each new file in the journal. Where there is a broker, it leaves those two jobs to the broker. Without a
fence, the guard is the only protection.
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
    """Make a harmful file operation fail with PermissionError, where the whole script cannot be stopped."""
    raise PermissionError(f"loadertune stopped this before it could {harm}")


def guard_a_child(folder: Path) -> None:
    """Protect the user's files in a spawned child or the forkserver, before that imports the script.

    Such a process inherits none of our patches of Python's file functions. `folder` holds the saved plan that
    says which paths need them.
    """
    private_log.separate()
    guard = FileGuard(Plan.load(folder), stop=deny, report_write=lambda path, anew: None)
    guard.install()
    audit.install(lambda: [guard])
    child_processes.call_first_in_spawned_children(guard_a_child, folder)


class FileGuard(Listener):
    """Sends a script's writes to scratch copies, and stops it before it harms a preexisting file."""

    def __init__(
        self, plan: Plan, stop: Callable[[str], None], report_write: Callable[[str, bool], None]
    ) -> None:
        """`stop` is given a phrase for what the script is about to do, and must not return.

        An example is "delete data.csv". `report_write` is told of each write to a file of the user's, even if
        an overlay takes it.
        """
        self.stop = stop
        self.files = Ownership(plan)
        self._diverter = Diverter(self.files, report_write)

    def install(self) -> None:
        """Patch Python's file functions, and libraries that write in native code, to use scratch copies.

        To see deletions and other programs too, this object must also be given the events of Python's audit
        hook.
        """
        self._diverter.install()
        NativeWriters(self._diverter).install()

    def tick(self) -> None:
        """Note which files have been closed, and stop the script if it is stuck deleting the same file."""
        self.files.note_closed_files()
        view = self._diverter.view
        if view.has_changes() and view.stuck_on:
            self.stop(
                f"go on deleting {view.stuck_on} for ever. loadertune only pretends to delete an older file,"
                " so programs other than Python still see it"
            )

    def opening(self, file: Any, flags: int) -> None:
        """Stop the script before it opens a preexisting file for writing, or else record the write.

        Our patch of `open` sends such writes to a scratch copy, so one that still names a preexisting file
        has bypassed it. A new file is recorded so that it can be removed after the run.
        """
        if not flags & _WRITING:
            return
        path = self._guarded_path(file, follow=True)
        # A folder is named here by `tempfile`, as it is about to make a new file in it.
        if path and not os.path.isdir(path):
            if not flags & os.O_EXCL:
                self._stop_if_preexisting("overwrite", path)
            self.files.note_a_write(path)

    def creating(self, file: Any) -> None:
        """Record a folder, link or database that is about to be created, to remove it after the run."""
        path = self._guarded_path(file, follow=False)
        if path and not os.path.lexists(path):
            self.files.note_a_write(path)

    def destroying(self, file: Any, verb: str) -> None:
        """Stop the script before it deletes or truncates a preexisting file, or a folder that holds one."""
        follow = verb == "truncate"  # Deleting a link spares its target.
        path = self._guarded_path(file, follow)
        if path:
            self._stop_if_preexisting(verb, path)
            self.files.note_preexisting_folders(path)

    def renaming(self, old: Any, new: Any) -> None:
        """Stop the script before it moves or replaces a preexisting file.

        Otherwise record the new names, so that those files can be removed after the run.
        """
        source = self._guarded_path(old, follow=False)
        if source:
            self._stop_if_preexisting("move", source)
            self.files.note_preexisting_folders(source)
        target = self._guarded_path(new, follow=False)
        if target:
            self._stop_if_preexisting("replace", target)
            top = real_path(old, follow=False) or ""
            for path in everything_in(top):
                self.files.note_a_write(target + path.removeprefix(top))

    def command_starting(self, command: Command) -> None:
        """Stop the script before it runs a program that would change a preexisting file.

        If the operating system does not restrict its writes, it is also stopped when we cannot tell which
        files the program changes.
        """
        for name in changed_by(command):
            if name != UNKNOWN:
                self._stop_if_it_changes_a_preexisting_file(command, name)
            elif self.files.plan.fence == "none":
                # The line is cut between words, since part of a secret could not be scrubbed from a log.
                line = textwrap.shorten(command.words[-1], 60, placeholder=" ...", break_on_hyphens=False)
                self.stop(f"run `{line}`, which may change any file")

    def _stop_if_it_changes_a_preexisting_file(self, command: Command, name: str) -> None:
        """Stop the script if `name`, which a command would change, or its link target is preexisting."""
        for follow in (False, True):
            path = self._guarded_path(name, follow)
            if path:
                program = os.path.basename(command.words[0])
                self._stop_if_preexisting(f"run `{program}` on", path)

    def _guarded_path(self, file: Any, follow: bool) -> str | None:
        """Return the real path of a file if this object must protect it, and otherwise None.

        It need not if the file's changes land in an overlay, or loadertune intercepts them as system calls,
        or it is a device or listed as writable.
        """
        path = real_path(file, follow)
        if path and self.files.has_only_the_guard(path):
            return path
        return None

    def _stop_if_preexisting(self, verb: str, top: str) -> None:
        """Stop the script if `top` is, or contains, a preexisting file.

        `verb` says what it was about to do. A file is skipped if an overlay or the interception of system
        calls already protects it, or if it is only compiled Python or an empty lock file.
        """
        for path in everything_in(top):
            if not self.files.has_only_the_guard(path):
                continue
            if self.files.is_preexisting(path) and not _is_expendable(path):
                self.stop(f"{verb} {path}")


def _is_expendable(path: str) -> bool:
    """Return True for compiled Python or an empty lock file, which may be lost without harm.

    Python replaces the former, and libraries remove the latter, without the script asking for it.
    """
    is_a_lock = path.endswith(".lock") and not os.lstat(path).st_size
    return is_a_lock or "__pycache__" in Path(path).parts
