"""Writes, lists and deletes the saved tunings in the state folder.

Each tuning has two files of one name. `NAME.json` is an ordinary result file, which is safe to share.
`NAME.label` says what it is for, and so has the user's paths and arguments.

Many processes, on many machines, may use the folder at once, and there is no lock. Every tuning gets a new
name, each file appears whole or not at all, and the label is written last and deleted first.
"""

import contextlib
import json
import logging
import os
import re
import secrets
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from loadertune.history import hardware, project
from loadertune.history.command import Command, command_of, source_file_of
from loadertune.options import Options
from loadertune.results import Result
from loadertune.results.codec import decode, encode

logger = logging.getLogger(__name__)

VARIABLE = "LOADERTUNE_STATE"
# A project keeps this many tunings of scripts on each machine, and as many of datasets.
MOST_IN_A_PROJECT = 20
MOST_IN_ALL = 200

_NAME_OF_A_LABEL = re.compile(r"\d{8}-\d{6}-[0-9a-f]{8}\.label")
_ONLY_FOR_ITS_OWNER = 0o700
# Each platform has a variable that may name the parent of the state folder, and a usual place for it.
_PLACES = {
    "linux": ("XDG_STATE_HOME", "~/.local/state"),
    "darwin": ("XDG_STATE_HOME", "~/Library/Application Support"),
    "win32": ("LOCALAPPDATA", "~/AppData/Local"),
}


@dataclass(frozen=True)
class Label:
    """What a saved result is for. Later releases must read it, so a new field needs a default."""

    project: project.Project
    command: Command
    hardware: hardware.Hardware
    saved_at: float  # This is in seconds since 1970.
    interrupted: bool


@dataclass(frozen=True)
class SavedTuning:
    """A result file in the state folder, with its label."""

    path: Path
    label: Label

    @property
    def command(self) -> Command:
        return self.label.command


class CannotSave(Exception):
    """The state folder cannot be written. The message is one line for the user."""


def state_folder() -> Path:
    """Return the folder that LOADERTUNE_STATE names, or else this platform's usual place for state."""
    chosen = os.environ.get(VARIABLE)
    if chosen:
        return Path(os.path.abspath(os.path.expanduser(chosen)))

    variable, usual_place = _PLACES.get(sys.platform, _PLACES["linux"])
    base = os.environ.get(variable, "")
    if not os.path.isabs(base):
        base = os.path.expanduser(usual_place)
    if not os.path.isabs(base):
        # This happens in a container whose user has no home. A relative path would write into the project.
        raise FileNotFoundError(0, "this user has no home folder")
    return Path(base, "loadertune")


def save(result: Result, options: Options) -> SavedTuning:
    """Save a tuning's result, and delete the tunings that it replaces or pushes out.

    Raises CannotSave if the state folder cannot be written.
    """
    place = "a state folder"
    try:
        folder = state_folder()
        place = str(folder)
        saved = _write(result, _label_for(result, options), folder)
    except OSError as error:
        raise CannotSave(
            f"Could not remember this result in {place}: {error.strerror}. Set {VARIABLE} to another folder."
        ) from None
    logger.debug("The result is saved as %s.", saved.path)
    _delete_outdated(saved)
    return saved


def _label_for(result: Result, options: Options) -> Label:
    """Return the record that is saved beside a result, of the project, command and machine it is for."""
    return Label(
        project=project.this_project(_tuned_files(result, options)),
        command=command_of(options),
        hardware=hardware.this_machine(),
        saved_at=time.time(),
        interrupted=result.interrupted,
    )


def _tuned_files(result: Result, options: Options) -> list[str]:
    """Return the user's source files by which the project will be recognised.

    Their lines are hashed, so that another project in the same folder is not given this answer.
    """
    names = []
    named_file = source_file_of(options.target)
    if named_file is not None:
        names.append(named_file)
    site = result.workload.site
    if site is not None:
        # A result gives an absolute path only for a file outside the project.
        names += [name for name, _ in site.sources if not os.path.isabs(name)]
    return names


def _write(result: Result, label: Label, state: Path) -> SavedTuning:
    """Write a result and its label under a new name, where only this user can read them."""
    folder = state / "results"
    state.mkdir(_ONLY_FOR_ITS_OWNER, parents=True, exist_ok=True)
    folder.mkdir(_ONLY_FOR_ITS_OWNER, exist_ok=True)

    date = time.strftime("%Y%m%d-%H%M%S", time.gmtime(label.saved_at))
    path = folder / f"{date}-{secrets.token_hex(4)}.json"
    _write_privately(path, json.dumps(encode(result), indent=1))
    try:
        _write_privately(path.with_suffix(".label"), json.dumps(encode(label)))
    except BaseException:
        path.unlink()  # A result without a label would never be found, and never be deleted.
        raise
    return SavedTuning(path, label)


def _write_privately(path: Path, text: str) -> None:
    """Create a file that appears whole or not at all, and that only its owner can read."""
    descriptor, draft = tempfile.mkstemp(prefix=".loadertune-", suffix=".tmp", dir=path.parent)
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(text + "\n")
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def all_tunings() -> list[SavedTuning]:
    """Return the saved tunings of every project and machine, newest first."""
    try:
        paths = list((state_folder() / "results").iterdir())
    except OSError:
        return []
    tunings = []
    for path in paths:
        label = _read_label(path)
        if label is not None:
            tunings.append(SavedTuning(path.with_suffix(".json"), label))
    return sorted(tunings, key=_age_order, reverse=True)


def _age_order(tuning: SavedTuning) -> tuple[float, Path]:
    """Return a key that sorts older tunings first. The path breaks ties, so that all processes agree."""
    return tuning.label.saved_at, tuning.path


def _read_label(path: Path) -> Label | None:
    """Return the label in a file, or None if the file is not a label that loadertune wrote."""
    if not _NAME_OF_A_LABEL.fullmatch(path.name) or not os.path.isfile(path):
        return None
    try:
        return decode(Label, json.loads(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        logger.debug("Ignoring %s, which cannot be read: %s", path, error)
        return None


def tunings_here() -> list[SavedTuning]:
    """Return the saved tunings of this project on this machine, newest first."""
    this_machine = hardware.this_machine()
    tunings = []
    for tuning in all_tunings():
        is_from_here = tuning.label.hardware.is_the_same_as(this_machine) and tuning.label.project.is_here()
        if is_from_here and os.path.isfile(tuning.path):  # The user may have moved the result away.
            tunings.append(tuning)
    return tunings


def _delete_outdated(new: SavedTuning) -> None:
    """Delete the saved tunings that a new one repeats, and the oldest ones if too many are kept.

    Scripts and datasets each have a limit within a project, and there is one for all projects together.
    """
    scripts = []
    datasets = []
    for tuning in tunings_here():
        if _replaces(new, tuning):
            _delete(tuning)
        elif tuning.command.kind == "script":
            scripts.append(tuning)
        else:
            datasets.append(tuning)
    if new.command.kind == "script":
        _delete_beyond(MOST_IN_A_PROJECT, scripts, new)
    else:
        _delete_beyond(MOST_IN_A_PROJECT, datasets, new)
    _delete_beyond(MOST_IN_ALL, all_tunings(), new)


def _replaces(new: SavedTuning, other: SavedTuning) -> bool:
    """Return True if `new` repeats an older tuning. An interrupted one never replaces a finished one."""
    # Of two tunings that end together, only one is the older, so they cannot delete each other.
    if _age_order(other) >= _age_order(new):
        return False
    if new.label.interrupted and not other.label.interrupted:
        return False
    return new.command.full_key == other.command.full_key


def _delete_beyond(limit: int, newest_first: list[SavedTuning], new: SavedTuning) -> None:
    """Delete the oldest tunings until `limit` are left. The new one stays even if this clock is behind."""
    others = [tuning for tuning in newest_first if tuning.path != new.path]
    for tuning in others[limit - 1 :]:
        _delete(tuning)


def _delete(tuning: SavedTuning) -> None:
    """Delete a tuning's two files. Another process may be doing the same, so a failure is ignored."""
    logger.debug("Deleting the older result %s.", tuning.path)
    with contextlib.suppress(OSError):
        tuning.path.with_suffix(".label").unlink()
        tuning.path.unlink()
