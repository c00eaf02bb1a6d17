"""Text for the terminal. Everything here goes to standard error."""

import re
import sys
import textwrap

from rich.console import Console
from rich.table import Table
from rich.text import Text

from loadertune.model.units import printable
from loadertune.report.comparison import Comparison

WIDTH = 80
_COLUMN = 20  # of a comparison
_LONGEST = 1 << 16  # characters; a file may hold a name of megabytes, and wrapping is quadratic
_NUMBER_AND_UNIT = re.compile(r"(\d) (?=(?:ms|s|min|h|[KMGT]B)\b)")


def stderr_console() -> Console:
    console = Console(file=sys.stderr, markup=False, highlight=False, emoji=False, force_jupyter=False)
    console.width = min(console.width, WIDTH) if console.is_terminal else WIDTH
    return console


def _clipped(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]} ... {text[-_LONGEST // 2 :]}"


def plain(text: str, style: str = "") -> Text:
    return Text(printable(_clipped(text)), style)


def say(console: Console, text: str, style: str = "", indent: int = 0) -> None:
    margin = " " * indent
    for paragraph in _NUMBER_AND_UNIT.sub("\\1\xa0", printable(_clipped(text))).split("\n"):
        wrapped = textwrap.fill(
            paragraph, console.width, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False
        )
        console.print(Text(wrapped.replace("\xa0", " "), style), soft_wrap=True)


def print_error(console: Console, message: str) -> None:
    """Unwrapped, so that paths and commands in it can be copied."""
    console.print(Text("Error: ", "bold red") + plain(message), soft_wrap=True)


def print_comparison(console: Console, comparison: Comparison) -> None:
    console.print()
    for warning in comparison.warnings:
        say(console, f"Warning: {warning}", "bold yellow")
        console.print()
    across = max(1, console.width // _COLUMN - 1)
    for first in range(0, len(comparison.names), across):
        shown = slice(first, first + across)
        table = Table(box=None, pad_edge=False, header_style="bold")
        table.add_column(style="dim", max_width=22, overflow="fold")
        for name in comparison.names[shown]:
            table.add_column(plain(name), overflow="fold")
        for title, cells in comparison.rows:
            table.add_row(plain(title), *map(plain, cells[shown]))
        console.print(table)
        console.print()
    for sentence in comparison.explanation:
        say(console, sentence)
        console.print()
