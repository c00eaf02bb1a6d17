"""Removes what a script has created outside an overlay. The clean-up process calls it too, without torch.

A file is left alone if there is any sign that another process has written to it, and so is its folder.
"""

import contextlib
import os
import stat
import sys
from collections.abc import Collection

import psutil

from loadertune.machine.processes import ignore_if_gone
from loadertune.script.files.journal import Creation, Journal
from loadertune.script.files.paths import fingerprint_of


def undo(journal: Journal, still_running: Collection[str] = (), kept: Collection[str] = ()) -> None:
    """Remove the files that the script created, and restore the empty folders that it removed.

    `journal` is the log of those changes. `still_running` names the trial processes whose files must stay for
    now, and `kept` has paths that stay too. A file also stays if another process has changed it, or has it
    open for writing.
    """
    due = []
    # In reverse order, a folder's contents come before the folder.
    for path, creation in sorted(journal.creations().items(), reverse=True):
        if creation.process not in still_running and path not in kept:
            due.append(creation)
    has_files = any(os.path.isfile(creation.path) for creation in due)
    in_use = _files_open_for_writing() if has_files else set()
    for creation in due:
        if _was_changed_by_another(creation):
            journal.add("shared", creation.path)
        elif creation.path not in in_use:
            with contextlib.suppress(OSError):
                _remove(creation.path)
                journal.add("gone", creation.path)  # The user may make a file of that name afterwards.

    for entry in journal.entries():
        if entry.kind == "removed-folder" and entry.process not in still_running:
            with contextlib.suppress(OSError):
                os.makedirs(entry.path, exist_ok=True)


def undo_the_rest(run_folder: str) -> None:
    """Remove whatever the script created that is still there, going by the log in the run's folder."""
    with contextlib.closing(Journal(run_folder)) as journal:
        undo(journal)


def _was_changed_by_another(creation: Creation) -> bool:
    """Return True if a file differs from how the script left it when it last closed the file."""
    fingerprint = fingerprint_of(creation.path)
    return bool(fingerprint) and creation.fingerprint is not None and fingerprint != creation.fingerprint


def _files_open_for_writing() -> set[str]:
    """Return the paths of the files that any process which we can inspect has open for writing."""
    if sys.platform == "win32":
        return set()  # Windows itself refuses to delete an open file.
    paths = set()
    for process in psutil.process_iter():
        with ignore_if_gone:
            for file in process.open_files():
                if getattr(file, "mode", "w") != "r":  # Only Linux tells the mode.
                    paths.add(file.path)
    return paths


def _remove(path: str) -> None:
    """Remove a file, a link, or a folder with only sockets and pipes. A fuller folder raises OSError."""
    if not os.path.lexists(path):
        return
    if os.path.islink(path) or not os.path.isdir(path):
        os.remove(path)
        return
    for name in os.listdir(path):
        inner = os.path.join(path, name)
        mode = os.lstat(inner).st_mode
        if stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode):  # These hold no data, and no journal has them.
            os.remove(inner)
    os.rmdir(path)
