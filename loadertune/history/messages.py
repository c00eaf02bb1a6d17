"""The sentences about saved tunings: which one a command used, why none was found, and what to run."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path

from loadertune.history import choosing, hardware, project, store
from loadertune.history.command import Command
from loadertune.history.store import SavedTuning
from loadertune.units import counted

# An age is given in the first of these units that it reaches.
_SECONDS_IN = {"day": 24 * 60 * 60, "hour": 60 * 60, "minute": 60}


def using(tuning: SavedTuning) -> str:
    """Return the line that tells the user which saved tuning a command has chosen."""
    adjective = "interrupted" if tuning.label.interrupted else "saved"
    age = _age(time.time() - tuning.label.saved_at)
    return f"Using the {adjective} tuning from {age}: {tuning.command}"


def _age(seconds: float) -> str:
    """Return a time in the past as a phrase, such as "3 hours ago"."""
    for unit, length in _SECONDS_IN.items():
        if seconds >= length:
            return f"{counted(int(seconds // length), unit)} ago"
    return "just now"


def nothing_found(what: str, tune_with: Sequence[str], our_command: str, subject: str | None = None) -> str:
    """Return the error for a command that has found no saved tuning.

    `what` names the missing tuning, and `tune_with` has the commands that would make it. The error also says
    why one other tuning was passed over, if the user may have expected it. With `subject`, which identifies a
    script or a dataset, only its tunings count for that.
    """
    lines = [f"This folder has no saved tuning of {what} on this machine. Make one with:"]
    lines += [f"  {command}" for command in tune_with]
    for tuning in store.all_tunings():
        if subject is not None and tuning.command.subject != subject:
            continue
        reason = _why_it_was_passed_over(tuning, our_command)
        if reason:
            lines.append(reason)
            break
    return "\n".join(lines)


def _why_it_was_passed_over(tuning: SavedTuning, our_command: str) -> str | None:
    """Say why a tuning that the user may have expected is not used. Return None for an unrelated one."""
    label = tuning.label
    here = Path(project.current_folder())
    there = Path(label.project.folder)
    if here != there:
        if here.is_relative_to(there) or there.is_relative_to(here):
            return f"A tuning was made in {there}. To use it, run this command in that folder."
        return None
    if not label.project.is_here():
        return "An earlier tuning in this folder was of code that has mostly changed since."
    if not label.hardware.is_the_same_as(hardware.this_machine()):
        return f"One was made on other hardware. To use it all the same, name its file: {tuning.path}"
    if our_command not in ("exec", "apply"):
        return None
    if label.command.like:
        return f"The one with --like {label.command.like} is not an answer for this machine."
    if label.command.kind != "script":
        return f"{label.command.name} was tuned as a dataset. Paste what `loadertune show` prints."
    return None


def twin_is_missing(tuning: SavedTuning) -> str:
    """Return the error of `compare` when it has only one tuning, with the command that makes the other.

    The other is the same workload with `--like macos`, or without `--like` if this tuning has it.
    """
    command = tuning.command
    if not _can_imitate_a_mac() and command.like is None:
        return (
            "To compare this machine with another, tune on each with --output, and name both files:\n"
            "  loadertune compare linux.json mac.json"
        )
    missing = "without --like" if command.like else "with --like macos"
    if command.kind == "object":
        argument = "without `like`" if command.like else 'with like="macos"'
        return f"It has not been tuned {missing}. Call loadertune.tune() again {argument}, and then compare."
    twin = command.twin()
    advice = "Run this, and then compare again"
    if twin.hides_text:
        advice = "Run this with your own text in place of each ..., and then compare again"
    return f"It has not been tuned {missing}. {advice}:\n  {twin}"


def hint_at_compare(tunings: Sequence[SavedTuning], command: Command, may_mention_a_mac: bool) -> str | None:
    """Return a line that suggests `loadertune compare` after a tuning, or None if it would not help.

    It helps after a tuning with `--like`, which imitates another platform, and if such a tuning of the same
    workload is saved. Otherwise there is a line only if `may_mention_a_mac` is set.
    """
    if choosing.twin_of(tunings, command) is not None:
        other = "this machine's own" if command.like else "the one for macOS"
        return f"To set this tuning beside {other}, run `loadertune compare`."
    if command.like:
        return "To see what differs here, tune without --like, then run `loadertune compare`."
    if may_mention_a_mac and _can_imitate_a_mac():
        return "For a Mac's answer, tune with --like macos, then run `loadertune compare`."
    return None


def _can_imitate_a_mac() -> bool:
    """Return True if `--like macos` says something new here. Windows refuses it, and a Mac needs none."""
    return sys.platform not in ("darwin", "win32")
