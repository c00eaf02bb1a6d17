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

_DEFAULT_DEADLINE = "5min"

IsModule = Annotated[bool, flags.option("-m", "SCRIPT is a module's name, as with python -m.", RUN)]
Deadline = Annotated[
    str | None,
    flags.option("--deadline", "The time allowed to reach the first steps; 5min by default.", LIMITS, "TIME"),
]
NoIsolation = Annotated[
    bool,
    flags.option(
        "--no-isolation",
        "Run the script without an overlay on your files, even if the system cannot protect them.",
        RUN,
    ),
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
    """Return the script that a command such as `run` is to run. Raise if there is no such script.

    `words` are the script's name and its arguments, and `given` has the options that the user typed.
    """
    name, *arguments = words
    _check_name(name, is_module, our_command)
    if deadline is None:
        deadline = _DEFAULT_DEADLINE
    script = Script(
        name,
        is_module,
        tuple(arguments),
        loader,
        deadline_seconds=parse_duration(deadline, "--deadline"),
        measures_step="step_time" not in given,
        reads_epochs="epochs" not in given,
        isolates=not no_isolation,
    )
    return _with_consent(script)


def _check_name(name: str, is_module: bool, our_command: str) -> None:
    """Raise unless the name is that of an existing file, or with -m has the form of a module's name."""
    if is_module and not all(part.isidentifier() for part in name.split(".")):
        raise LoadertuneError(f"-m needs a module's name, such as my_package.train, not {name!r}.")
    if not is_module and not os.path.isfile(name):
        raise LoadertuneError(
            f"There is no file {name} (looking from {Path.cwd()}). Write it as you would after `python`:\n"
            f"  loadertune {our_command} train.py --lr 0.1\n"
            f"  loadertune {our_command} -m my_package.train --lr 0.1"
        )


def _with_consent(script: Script) -> Script:
    """Ask the user before a script runs on a system that cannot keep it from their files.

    If the user agrees, the script is returned as if --no-isolation had been given. With no terminal to ask
    on, it is returned unchanged, and the run is refused later.
    """
    can_ask = sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()
    if not script.isolates or not can_ask or flags.launched_ranks():
        return script
    from loadertune.script.files import protection, statements  # This is imported late to keep --help quick.

    if protection.has_a_fence(script):
        return script
    if not typer.confirm(f"{statements.NO_FENCE}\nRun {script.name} all the same?", err=True):
        raise LoadertuneError(f"{script.name} was not run.")
    return replace(script, isolates=False)
