"""Prints what a command has found.

A report goes to standard error. Standard output gets only the answer, so that it can be saved as a module.
"""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from loadertune.answer.names import file_name_for
from loadertune.answer.snippet import is_long, workloads_of
from loadertune.report import checkup, next_steps, screen, terminal
from loadertune.results import Result
from loadertune.results.checkup import CheckResult


def print_result(result: Result, details: bool, result_file: str | None, arguments: Sequence[str]) -> None:
    """Print a tuning's report. `result_file` is None if `exec` and `apply` need no file name to find it.

    `arguments` are the script's own, with any secrets hidden. They are empty if they are not known.
    """
    screen.print_result(terminal.stderr_console(), result, details, result_file, arguments)


def print_answer(result: Result) -> None:
    """Print the code to paste (the snippet) on standard output.

    A pipe or a file always gets it. A terminal does not if there is nothing to change, or if the snippet is
    long and the report has just offered `exec` in its place.
    """
    snippet = result.recommendation.snippet
    file_name = file_name_for(workloads_of(result))
    if sys.stdout.isatty():
        if not next_steps.changes_anything(result):
            return
        if is_long(snippet) and next_steps.commands(result, None):
            lines = snippet.count("\n")
            path = _save_in_a_temporary_folder(snippet, file_name)
            tell(f"To paste it by hand, the answer's {lines} lines are in {path}")
            return
    print_snippet(snippet, file_name)


def print_snippet(snippet: str, file_name: str) -> None:
    """Print a snippet on standard output, and say where a long one is to be saved.

    A long snippet would scroll the verdict off a terminal. There it goes into a temporary file, and only its
    last part is shown.
    """
    if not is_long(snippet):
        print(snippet, end="", flush=True)
        return
    lines = snippet.count("\n")
    advice = f"The answer has {lines} lines. Save it as {file_name}, and import from it."
    terminal.say(terminal.stderr_console(), advice)
    if sys.stdout.isatty():
        path = _save_in_a_temporary_folder(snippet, file_name)
        tell(f"It is in {path}, and ends:\n")
        start_of_the_last_part = max(0, snippet.find("# Use as"))
        snippet = snippet[start_of_the_last_part:]
    print(snippet, end="", flush=True)


def _save_in_a_temporary_folder(snippet: str, file_name: str) -> Path:
    path = Path(tempfile.mkdtemp(prefix="loadertune-"), file_name)
    path.write_text(snippet, encoding="utf-8")
    return path


def print_check(result: CheckResult, details: bool) -> None:
    """Print the report of `check`. A check has no snippet, so its report goes to standard output."""
    terminal.print_blocks(terminal.stdout_console(), checkup.screen(result, details))


def print_text(text: str) -> None:
    """Write text to standard output as UTF-8, whatever the console's code page is."""
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def tell(line: str) -> None:
    """Print a line on standard error without wrapping it, so that a path or a command can be copied."""
    terminal.stderr_console().print(terminal.plain(line), soft_wrap=True)
