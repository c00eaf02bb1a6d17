"""The commands `apply` and `exec`, which put a tuning's answer into a training script."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from loadertune.cli import flags, printing, saved, scripts
from loadertune.debug import log_to_stderr
from loadertune.errors import LoadertuneError
from loadertune.report import files, terminal
from loadertune.report.next_steps import as_typed
from loadertune.units import listed

if TYPE_CHECKING:
    from loadertune.answer.apply.change import Change


def apply(
    name: Annotated[
        str | None,
        flags.argument(
            "SCRIPT | RESULT.json",
            "A script that you have tuned, or a file that --output saved. The default is the script that was"
            " last tuned in this folder.",
        ),
    ] = None,
    write: Annotated[bool, flags.option("--write", "Edit the files.", flags.OUTPUT)] = False,
    debug: flags.Debug = False,
) -> None:
    """Print a script's answer as a diff of your code, or edit the code."""
    from loadertune.answer.apply.change import change_for  # This is imported late to keep --help quick.

    if debug:
        log_to_stderr()
    result = files.load(_result_file_for_apply(name))
    change = change_for(result, Path.cwd())
    diff = change.diff()
    summary = _summary_of(change, write)
    if write:
        files.write_together(change.files)
    sys.stdout.buffer.write(diff)
    sys.stdout.buffer.flush()
    terminal.say(terminal.stderr_console(), summary)
    _print_remarks_on(change)
    if write and change.files:
        terminal.say(terminal.stderr_console(), _what_to_do_next(change))


def _result_file_for_apply(name: str | None) -> Path:
    """Return the result file that the user has named, or else that of a saved tuning."""
    if name is not None and saved.is_a_result_file(name):
        return Path(name)
    return saved.for_apply(name)


def _summary_of(change: "Change", write: bool) -> str:
    """Return the sentence that says whether `apply` edits any file."""
    if change.was_made:
        return "The code has this answer already."
    if not change.files:
        return "The code needs no edit."
    names = listed([change.name_of(path) for path in change.files])
    if write:
        return f"Wrote {names}."
    return f"Nothing was written. Add --write to change {names}."


def _what_to_do_next(change: "Change") -> str:
    """Return advice on running and checking the script, once `apply --write` has edited it.

    `change.arguments` are flags of the script's own, such as `-j 4`, that it must be given as well.
    """
    how = "with that setting" if change.arguments else "as usual"
    return (
        f"Next, run your script {how}. To check the edited code's data, give `loadertune check` the script"
        " and the arguments that you gave `loadertune run`."
    )


def _print_remarks_on(change: "Change") -> None:
    """Tell the user what `apply` leaves out or overrides, why it wraps a call, and which flags to give."""
    console = terminal.stderr_console()
    if change.left_out:
        terminal.say(console, f"Left out {listed(change.left_out)}, which might change the data here.")
    if change.files:
        for remark in change.remarks:
            terminal.say(console, remark)
    if change.arguments:
        terminal.say(console, f"Give the script its own setting: {as_typed(change.arguments)}", "bold")


def execute(
    words: Annotated[
        list[str],
        flags.argument(
            "[RESULT.json] SCRIPT [ARGS]",
            "What you would give to python. The script's saved tuning is used, unless a file that --output"
            " saved comes first.",
        ),
    ],
    module: scripts.IsModule = False,
    debug: flags.Debug = False,
) -> None:
    """Really train with a script's answer, and edit no file."""
    from loadertune.answer.exec.command import train  # This is imported late to keep --help quick.

    if debug:
        log_to_stderr()
    if module:
        words = ["-m", *words]

    if saved.is_a_result_file(words[0]):
        result_file = Path(words[0])
        python_arguments = words[1:]
        if python_arguments[:1] == ["--"]:
            python_arguments = python_arguments[1:]
        if not python_arguments:
            raise LoadertuneError(f"Name the script to train with: loadertune exec {result_file} train.py")
    else:
        python_arguments = words
        result_file = saved.for_exec(python_arguments)
    train(files.load(result_file), python_arguments, _warn)


def _warn(text: str) -> None:
    printing.tell(f"loadertune: warning: {text}")
