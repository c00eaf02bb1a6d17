"""A result or a comparison in the terminal."""

from rich.console import Console

from loadertune.report import layout, terminal
from loadertune.report.comparison import Comparison
from loadertune.results import Result


def print_result(console: Console, result: Result, details: bool = False, saved: str | None = None) -> None:
    """`saved` names the result's file, if it has one."""
    if details:
        terminal.print_blocks(console, layout.detailed_screen(result, saved))
    else:
        terminal.print_blocks(console, layout.short_screen(result, saved))


def print_comparison(console: Console, comparison: Comparison) -> None:
    """The snippet is left out, because it goes to standard output."""
    terminal.print_blocks(console, layout.comparison_screen(comparison))
