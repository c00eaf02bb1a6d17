"""The arguments of the commands that run a training script."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from loadertune.cli import flags
from loadertune.errors import LoadertuneError
from loadertune.options import LIMITS, RUN
from loadertune.target import Script
from loadertune.units import parse_duration

IsModule = Annotated[bool, flags.option("-m", "SCRIPT is a module, as for python -m.", RUN)]
Deadline = Annotated[
    str | None, flags.option("--deadline", "To reach the first steps; 5min unless given.", LIMITS, "TIME")
]
NoIsolation = Annotated[
    bool,
    flags.option("--no-isolation", "Use no overlay, and run even if only the Python guard is left.", RUN),
]


def script_of(
    our_command: str,
    words: list[str],
    is_module: bool,
    loader: str | None,
    deadline: str | None,
    no_isolation: bool,
    given: dict[str, Any],
) -> Script:
    """`words` are the script's name and its arguments, and `given` has the options that the user typed."""
    name, *arguments = words
    if is_module and not all(part.isidentifier() for part in name.split(".")):
        raise LoadertuneError(f"-m needs a module's name, such as my_package.train, not {name!r}.")
    if not is_module and not os.path.isfile(name):
        raise LoadertuneError(
            f"There is no file {name} (looking from {Path.cwd()}). Write it as you would after `python`:\n"
            f"  loadertune {our_command} train.py --lr 0.1\n"
            f"  loadertune {our_command} -m my_package.train --lr 0.1"
        )
    script = Script(
        name,
        is_module,
        tuple(arguments),
        loader,
        deadline_seconds=parse_duration("5min" if deadline is None else deadline, "--deadline"),
        measures_step="step_time" not in given,
        reads_epochs="epochs" not in given,
        isolates=not no_isolation,
    )
    return _with_consent(script)


def _with_consent(script: Script) -> Script:
    """Asks before a script runs without a fence. With nobody to ask, the run itself is refused later."""
    can_ask = sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()
    if not script.isolates or not can_ask or flags.launched_ranks():
        return script
    from loadertune.script.files import protection, statements  # --help does without these.

    if protection.has_a_fence(script):
        return script
    if not typer.confirm(f"{statements.NO_FENCE}\nRun {script.name} all the same?", err=True):
        raise LoadertuneError(f"{script.name} was not run.")
    return replace(script, isolates=False)
