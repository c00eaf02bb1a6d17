"""Hands a finished tuning to the user: it saves the result, prints it, and writes the files asked for."""

import contextlib
import tempfile
from dataclasses import dataclass
from pathlib import Path

import typer

from loadertune.cli import flags, printing, saved
from loadertune.errors import LoadertuneError
from loadertune.findings.ranks import RANK_LOST
from loadertune.history import messages, store
from loadertune.history.command import command_of
from loadertune.options import Options
from loadertune.report import files, next_steps, page, terminal
from loadertune.results import Result


@dataclass(frozen=True)
class _Remembered:
    """What came of saving a result in the state folder."""

    file_for_next_steps: str | None  # This is None if `exec` and `apply` need no file name, or have none.
    hint: str | None = None  # This points the user to `compare`.
    failure: str | None = None  # This says why the result could not be saved.


def deliver(result: Result, options: Options, output: Path | None, html: Path | None, details: bool) -> None:
    """Save and print a tuning's result. If the tuning was interrupted, exit with the status that says so."""
    remembered = _remember(result, options, has_its_own_file=output is not None)
    result_file = remembered.file_for_next_steps
    if output:
        result_file = str(output)

    # Each copy of the result is written even if another fails, as with a closed pipe or a full disk.
    with contextlib.ExitStack() as afterwards:
        if html:
            afterwards.callback(_draw, result, html, result_file)
        if output:
            afterwards.callback(files.save, result, output)
        printing.print_result(result, details, result_file, command_of(options).arguments)
        if remembered.failure:
            printing.tell(remembered.failure)
        if remembered.hint:
            terminal.say(terminal.stderr_console(), remembered.hint + "\n", "dim")
        printing.print_answer(result)

    if RANK_LOST.first_in(result.findings) and result.interrupted:
        raise typer.Exit(1)
    if result.interrupted:
        raise typer.Exit(flags.INTERRUPTED)


def _draw(result: Result, html: Path, result_file: str | None) -> None:
    """Save the result as an HTML page, whose suggested commands name `result_file` unless that is None."""
    files.write_atomically(html, page.of_result(result, result_file))


def _remember(result: Result, options: Options, has_its_own_file: bool) -> _Remembered:
    """Save a result in the user's state folder, so that later commands find it without a file name.

    If that fails, a script's result goes into a temporary file, unless --output saves it anyway
    (`has_its_own_file`).
    """
    # A project's first tuning mentions --like macos, unless that would compete with `exec` and `apply`.
    may_mention_a_mac = not store.tunings_here() and not next_steps.commands(result, None)
    try:
        tuning = store.save(result, options)
    except store.CannotSave as error:
        # `exec` and `apply` could not use a script's answer without some file.
        if result.workload.site is not None and not has_its_own_file:
            return _Remembered(_save_in_a_temporary_folder(result), failure=str(error))
        return _Remembered(None, failure=str(error))

    hint = None
    if not result.interrupted:
        hint = messages.hint_at_compare(store.tunings_here(), tuning.command, may_mention_a_mac)
    return _Remembered(saved.file_for_next_steps(tuning), hint)


def _save_in_a_temporary_folder(result: Result) -> str | None:
    """Return the path of a new file that holds the result, or None if that cannot be written either."""
    try:
        path = Path(tempfile.mkdtemp(prefix="loadertune-"), "result.json")
        files.save(result, path)
    except (OSError, LoadertuneError):
        return None
    return str(path)
