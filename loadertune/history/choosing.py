"""Picks the saved tuning that `show`, `exec`, `apply` or `compare` should use.

Every function here is given the tunings of this project on this machine, newest first. Those that return a
list keep that order.
"""

from collections.abc import Sequence

from loadertune.history.command import Command, subject_of_script
from loadertune.history.store import SavedTuning


def of_name(tunings: Sequence[SavedTuning], name: str | None) -> list[SavedTuning]:
    """Return the tunings of the script, module or dataset with this name, or all if `name` is None."""
    if name is None:
        return list(tunings)
    subjects = (name, subject_of_script(name, is_module=False))
    named = []
    for tuning in tunings:
        command = tuning.command
        # A TARGET's arguments may be hidden, so `data:Photos` also stands for `data:Photos('train')`.
        name_without_arguments = command.name.partition("(")[0]
        if command.subject in subjects or name in (command.name, name_without_arguments):
            named.append(tuning)
    return named


def usable_for_training(tunings: Sequence[SavedTuning]) -> list[SavedTuning]:
    """Return the tunings whose answer may go into a script here.

    A tuning with `--like` is another platform's answer. An interrupted tuning gives way to a finished one of
    the same script and arguments, so that a stray Ctrl-C does not cost the user a good answer.
    """
    native = [tuning for tuning in tunings if tuning.command.kind == "script" and not tuning.command.like]
    finished_programs = [tuning.command.program_key for tuning in native if not tuning.label.interrupted]
    usable = []
    for tuning in native:
        was_ever_finished = tuning.command.program_key in finished_programs
        if not tuning.label.interrupted or not was_ever_finished:
            usable.append(tuning)
    return usable


def for_apply(tunings: Sequence[SavedTuning]) -> SavedTuning | None:
    """Return the newest tuning whose answer may be written into its script."""
    usable = usable_for_training(tunings)
    if not usable:
        return None
    return usable[0]


def for_exec(
    tunings: Sequence[SavedTuning], subject: str, arguments_hash: str, ranks: int | None
) -> SavedTuning | None:
    """Return the saved tuning that `loadertune exec` should train with, or None if the script has none.

    `subject` is the script's real path. The same arguments count most, since they may choose the dataset. The
    same number of ranks comes next, and then the newest tuning. `ranks` is None if there will be several, but
    their number is not known.
    """

    def closeness(tuning: SavedTuning) -> tuple[bool, bool]:
        has_the_arguments = tuning.command.arguments_hash == arguments_hash
        if ranks is None:
            return has_the_arguments, tuning.command.ranks > 1
        return has_the_arguments, tuning.command.ranks == ranks

    of_the_script = [tuning for tuning in usable_for_training(tunings) if tuning.command.subject == subject]
    # Among equals, max() returns the first, which is the newest.
    return max(of_the_script, key=closeness, default=None)


def is_found_without_a_name(tunings: Sequence[SavedTuning], tuning: SavedTuning) -> bool:
    """Return True if `apply`, and `exec` with the tuned arguments, would both choose this tuning.

    The commands that a report suggests then need not name its result file.
    """
    command = tuning.command
    chosen_by_exec = for_exec(tunings, command.subject, command.arguments_hash, command.ranks)
    return chosen_by_exec == tuning and for_apply(tunings) == tuning


def twin_of(tunings: Sequence[SavedTuning], command: Command) -> SavedTuning | None:
    """Return the saved tuning that `loadertune compare` should set beside this command's, or None.

    That is one of the same workload with `--like macos`, which imitates a Mac, or without `--like` if
    `command` has it.

    A finished tuning is preferred, then one that searched with the same options, and then the newest.
    """
    wanted = command.twin()

    def closeness(tuning: SavedTuning) -> tuple[bool, bool]:
        return not tuning.label.interrupted, tuning.command.full_key == wanted.full_key

    twins = []
    for tuning in tunings:
        if tuning.command.like == wanted.like and tuning.command.workload_key == wanted.workload_key:
            twins.append(tuning)
    return max(twins, key=closeness, default=None)
