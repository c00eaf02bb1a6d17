"""`apply` and `exec`."""

import sys
from pathlib import Path
from typing import Annotated

from loadertune.cli import flags
from loadertune.debug import log_to_stderr
from loadertune.errors import LoadertuneError
from loadertune.report import files, terminal
from loadertune.report.next_steps import as_typed
from loadertune.units import listed

ScriptResult = Annotated[Path, flags.argument("RESULT.json", "A file saved by `loadertune run --output`.")]


def apply(
    result_file: ScriptResult,
    write: Annotated[bool, flags.option("--write", "Make the change.", flags.OUTPUT)] = False,
    debug: flags.Debug = False,
) -> None:
    """Print the answer as a diff of your code, or edit the code."""
    from loadertune.answer.apply.change import change_for

    if debug:
        log_to_stderr()
    change = change_for(files.load(result_file), Path.cwd())
    diff = change.diff()
    names = listed([change.name_of(path) for path in change.files])
    if write:
        files.write_together(change.files)
    sys.stdout.buffer.write(diff)
    sys.stdout.buffer.flush()
    if change.was_made:
        said = "The code has this answer already."
    elif not change.files:
        said = "The code needs no edit."
    elif write:
        said = f"Wrote {names}."
    else:
        said = f"Nothing was written. Add --write to change {names}."
    console = terminal.stderr_console()
    terminal.say(console, said)
    if change.left_out:
        terminal.say(console, f"Left out {listed(change.left_out)}, which might change the data here.")
    if change.files and change.overridden:
        terminal.say(console, f"With this edit, {listed(change.overridden)} no longer sets the worker count.")
    if change.arguments:
        terminal.say(console, f"Give the script its own setting: {as_typed(change.arguments)}", "bold")


def execute(
    result_file: ScriptResult,
    command: Annotated[list[str], flags.argument("SCRIPT [ARGS]", "What you would give to python.")],
    debug: flags.Debug = False,
) -> None:
    """Really train, with the answer put in and no file edited."""
    from loadertune.answer.exec.command import train

    def warn(text: str) -> None:
        terminal.stderr_console().print(terminal.plain(f"loadertune: warning: {text}"), soft_wrap=True)

    if result_file.suffix == ".py":
        raise LoadertuneError(f"The result comes first: loadertune exec RESULT.json {result_file} ...")
    if debug:
        log_to_stderr()
    if command[0] == "--":
        command = command[1:]
    train(files.load(result_file), command, warn)
