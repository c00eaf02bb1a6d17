"""Finds the saved tuning that a command needs, and tells the user which one it is."""

import os
from collections.abc import Sequence
from pathlib import Path

from loadertune.cli.printing import tell
from loadertune.cli.python_arguments import script_among
from loadertune.errors import LoadertuneError
from loadertune.history import choosing, messages, store
from loadertune.history.command import hash_of_arguments, subject_of_script
from loadertune.history.store import SavedTuning
from loadertune.machine.rules import torchrun_ranks
from loadertune.report.next_steps import as_typed

_TUNE_A_SCRIPT = "loadertune run train.py ARGS"
_TUNE_A_DATASET = "loadertune my_module:MyDataset"
# A comparison's columns get these titles. The keys are values of `sys.platform` and of `--like`.
_PLATFORM_TITLES: dict[str | None, str] = {
    "linux": "Linux",
    "darwin": "macOS",
    "macos": "macOS",
    "win32": "Windows",
    "windows": "Windows",
}


def is_a_result_file(word: str) -> bool:
    """Return True if a command's first argument names a result file, and not a script or a module:name.

    A result file may have any name, or be a pipe. A script without `.py` is known by its `#!` line, or by
    having been tuned.
    """
    if word.lower().endswith(".json"):
        return True
    if word.lower().endswith(".py") or word.startswith("-"):
        return False
    if choosing.of_name(store.tunings_here(), word):
        return False
    if os.path.isfile(word):
        return not _begins_like_a_script(word)
    is_a_target = ":" in word and not os.path.isabs(word)
    return not is_a_target


def _begins_like_a_script(path: str) -> bool:
    """Return True if a file begins with `#!`."""
    try:
        with open(path, "rb") as file:
            return file.read(2) == b"#!"
    except OSError:
        return False


def _latest(name: str | None, our_command: str) -> SavedTuning:
    """Return this project's newest tuning, or the newest of the script or TARGET that the user has named."""
    tunings = choosing.of_name(store.tunings_here(), name)
    if not tunings:
        raise _nothing_found(name, our_command, [_TUNE_A_DATASET, _TUNE_A_SCRIPT])
    return tunings[0]


def for_show(name: str | None) -> SavedTuning:
    """Return the tuning that `show` should print, and tell the user which it is."""
    tuning = _latest(name, "show")
    tell(messages.using(tuning))
    return tuning


def for_apply(name: str | None) -> Path:
    """Return the result file that `apply` should use, and tell the user which tuning it is from."""
    tunings = choosing.of_name(store.tunings_here(), name)
    chosen = choosing.for_apply(tunings)
    if chosen is None:
        raise _nothing_found(name, "apply", [_TUNE_A_SCRIPT], unnamed="a script")
    tell(messages.using(chosen))

    for other in choosing.usable_for_training(tunings):
        if other.command.subject != chosen.command.subject:
            example = as_typed(["loadertune", "apply", other.command.name])
            tell(f"For another script's answer, name the script: {example}")
            break
    return chosen.path


def _nothing_found(
    name: str | None, our_command: str, examples: Sequence[str], unnamed: str = "a dataset or a script"
) -> LoadertuneError:
    """Return the error for a command, such as `show`, that has found no saved tuning.

    `name` is the script or dataset that the user asked for. If it is None, the message says `unnamed` in its
    place, and suggests the commands in `examples`.
    """
    if name is None:
        return LoadertuneError(messages.nothing_found(unnamed, examples, our_command))
    is_a_target = ":" in name and not os.path.isfile(name)
    if not is_a_target:
        subject = subject_of_script(name, is_module=False)
        examples = [f"loadertune run {as_typed([name])} ARGS"]
        return LoadertuneError(messages.nothing_found(name, examples, our_command, subject))
    if our_command == "apply":
        return LoadertuneError("`apply` edits a script. For a dataset, paste what `loadertune show` prints.")
    return LoadertuneError(messages.nothing_found(name, [as_typed(["loadertune", name])], our_command, name))


def for_exec(python_arguments: Sequence[str]) -> Path:
    """Return the saved result that `loadertune exec` should train with, and tell the user which it is.

    `python_arguments` are the words that would follow `python`. It raises if their script has no saved
    tuning.
    """
    script = script_among(python_arguments)
    if script is None:
        raise LoadertuneError("Name the script to train with, as in: loadertune exec train.py --lr 0.1")
    if not script.is_module and not os.path.exists(script.name):
        raise LoadertuneError(f"There is no file {script.name} (looking from {Path.cwd()}).")

    subject = subject_of_script(script.name, script.is_module)
    arguments_hash = hash_of_arguments(script.arguments)
    ranks = None  # A launcher that has yet to run will start some number of them.
    if not script.starts_ranks:
        ranks = torchrun_ranks() or 1
    chosen = choosing.for_exec(store.tunings_here(), subject, arguments_hash, ranks)

    # An error shows ARGS for the script's arguments, since they may hold a secret.
    typed = as_typed([script.name])
    if script.is_module:
        typed = f"-m {typed}"
    if script.arguments:
        typed += " ARGS"
    if chosen is None:
        not_found = messages.nothing_found(script.name, [f"loadertune run {typed}"], "exec", subject)
        raise LoadertuneError(
            f"{not_found}\nOr name a file that --output saved. The result comes first:\n"
            f"  loadertune exec RESULT.json {typed}"
        )

    is_the_first_rank = os.environ.get("RANK", "0") == "0"
    if is_the_first_rank:
        tell(messages.using(chosen))
        if chosen.command.arguments_hash != arguments_hash:
            tell("That tuning had other arguments. If yours change how data is loaded, tune again with them.")
    return chosen.path


def for_compare(name: str | None) -> list[tuple[str, Path]]:
    """Return a column title and a result file for each of two saved tunings, and say which they are.

    They are the latest tuning and its twin: the same workload with `--like macos`, or without `--like` if the
    latest has it. The one for this machine's own platform comes first. It raises if there is no twin.
    """
    tuning = _latest(name, "compare")
    twin = choosing.twin_of(store.tunings_here(), tuning.command)
    if twin is None:
        tell(messages.using(tuning))
        raise LoadertuneError(messages.twin_is_missing(tuning))

    native = tuning
    imitated = twin
    if tuning.command.like:
        native = twin
        imitated = tuning
    tell(messages.using(native))
    tell(messages.using(imitated))
    if not native.label.project.has_the_same_code_as(imitated.label.project):
        tell("The code was edited between these two tunings. If that changed loading, repeat the older one.")
    native_title = _PLATFORM_TITLES.get(native.label.hardware.platform, "this machine")
    imitated_title = _PLATFORM_TITLES.get(imitated.command.like, "platform")
    return [(native_title, native.path), (f"emulated {imitated_title}", imitated.path)]


def file_for_next_steps(tuning: SavedTuning) -> str | None:
    """Return the file that `exec` and `apply` must be given to use this tuning, or None if they need none."""
    if choosing.is_found_without_a_name(store.tunings_here(), tuning):
        return None
    return str(tuning.path)
