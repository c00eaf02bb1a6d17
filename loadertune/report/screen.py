"""Prints the report of a result or a comparison in the terminal."""

from collections.abc import Sequence

from rich.console import Console

from loadertune.report import layout, terminal
from loadertune.report.comparison import Comparison
from loadertune.results import Result


def print_result(
    console: Console,
    result: Result,
    details: bool = False,
    saved: str | None = None,
    arguments: Sequence[str] = (),
) -> None:
    """Print a tuning's report, without its snippet.

    `saved` is the result file that the suggested commands name, or None if they find the result without one.
    `arguments` are the script's own, for the `exec` command.
    """
    if details:
        terminal.print_blocks(console, layout.detailed_screen(result, saved, arguments))
    else:
        terminal.print_blocks(console, layout.short_screen(result, saved, arguments))


def print_comparison(console: Console, comparison: Comparison) -> None:
    """Print a comparison's report. Its snippet is left out, because that goes to standard output."""
    terminal.print_blocks(console, layout.comparison_screen(comparison))
