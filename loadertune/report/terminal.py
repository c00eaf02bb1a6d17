"""Shows blocks and messages in the terminal."""

import io
import re
import sys
import textwrap
from collections.abc import Sequence
from typing import TextIO

import rich.table
from rich.console import Console
from rich.text import Text

from loadertune.report.blocks import (
    Alert,
    Block,
    Callout,
    Commands,
    Fit,
    Gallery,
    Group,
    Heading,
    Paragraph,
    Plot,
    Row,
    Snippet,
    Table,
    Title,
    Tone,
    Verbatim,
)
from loadertune.units import printable

WIDTH = 80
# A terminal with fewer columns than this is narrow, and its tables give way.
_NARROW = 64
# A table of text gives each of its columns about this many characters.
_TEXT_COLUMN = 20
# A file may hold a name of megabytes, and wrapping takes quadratic time, so texts are clipped to this length.
_LONGEST_TEXT = 1 << 16
_MOST_VERBATIM_LINES = 100
_VERBATIM_MARGIN = " " * 4
_NUMBER_AND_UNIT = re.compile(r"(\d) (?=(?:ms|s|min|h|[KMGT]B)\b)")
_STYLES = {
    Tone.PLAIN: "",
    Tone.DIM: "dim",
    Tone.STRONG: "bold",
    Tone.CAUTION: "yellow",
    Tone.GOOD_VERDICT: "bold green",
    Tone.OPEN_VERDICT: "bold yellow",
    Tone.BAD_VERDICT: "bold red",
}


def stderr_console() -> Console:
    return _console_on(sys.stderr)


def stdout_console() -> Console:
    """Return a console on standard output, which escapes any character that it cannot encode."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A user's name may not fit a pipe's code page.
    return _console_on(sys.stdout)


def _console_on(stream: TextIO) -> Console:
    """Return a console that prints text literally, in at most WIDTH columns."""
    console = Console(file=stream, markup=False, highlight=False, emoji=False, force_jupyter=False)
    if console.is_terminal:
        console.width = min(console.width, WIDTH)
    else:
        console.width = WIDTH
    return console


def plain(text: str, style: str = "") -> Text:
    """Return text that is safe to print: rich reads no markup in it, and it has no control characters."""
    return Text(printable(_clipped(text)), style)


def _clipped(text: str) -> str:
    """Return the text, with its middle replaced by "..." if it is too long to wrap in reasonable time."""
    if len(text) <= _LONGEST_TEXT:
        return text
    half = _LONGEST_TEXT // 2
    return f"{text[:half]} ... {text[-half:]}"


def say(console: Console, text: str, style: str = "", indent: int = 0) -> None:
    """Print wrapped text. A line never ends between a number and its unit, or inside a --flag."""
    margin = " " * indent
    with_no_break_spaces = _NUMBER_AND_UNIT.sub("\\1\xa0", printable(_clipped(text)))
    for paragraph in with_no_break_spaces.split("\n"):
        wrapped = textwrap.fill(
            paragraph, console.width, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False
        )
        console.print(Text(wrapped.replace("\xa0", " "), style), soft_wrap=True)


def print_error(console: Console, message: str) -> None:
    """Print an error message. It is not wrapped, so that paths and commands in it can be copied."""
    console.print(Text("Error: ", "bold red") + plain(message), soft_wrap=True)


def print_blocks(console: Console, blocks: Sequence[Block]) -> None:
    """Print the blocks with an empty line before, between and after them."""
    console.print()
    for block in blocks:
        _print_block(console, block)
        console.print()


def render(blocks: Sequence[Block]) -> str:
    """Return the blocks as plain text without colour, for standard output or a file."""
    text = io.StringIO()
    console = Console(
        file=text,
        width=WIDTH,
        color_system=None,
        force_terminal=False,
        force_jupyter=False,
        legacy_windows=False,
    )
    print_blocks(console, blocks)
    return text.getvalue().strip("\n") + "\n"


def _print_block(console: Console, block: Block) -> None:
    """Print one block. A terminal cannot show plots, so they print nothing."""
    match block:
        case Title() | Heading():
            say(console, block.text, "bold")
        case Paragraph():
            say(console, block.text, _STYLES[block.tone])
        case Alert():
            say(console, f"Warning: {block.text}", "bold yellow")
        case Callout():
            say(console, block.code, "bold yellow")
            say(console, block.text, indent=2)
            _print_verbatim(console, block.fix)
        case Verbatim():
            _print_verbatim(console, block.text)
        case Snippet():
            _print_verbatim(console, block.code)
        case Commands():
            _print_commands(console, block)
        case Table():
            _print_table(console, block)
        case Group():
            for member in block.blocks:
                _print_block(console, member)
        case Plot() | Gallery():
            pass


def _print_verbatim(console: Console, text: str) -> None:
    """Print code or a traceback, indented and in colour. Very long text loses its first lines."""
    # The end of a traceback says the most, so that is the part which is kept.
    for line in text.splitlines()[-_MOST_VERBATIM_LINES:]:
        indented = _VERBATIM_MARGIN + line
        console.print(plain(indented, "cyan"), soft_wrap=len(indented) <= WIDTH)


def _print_commands(console: Console, commands: Commands) -> None:
    """Print each command beside its purpose, or all below their purposes if any does not fit.

    A command is never wrapped, so that it can be copied.
    """
    label_width = max(len(f"{purpose}: ") for purpose, _ in commands.steps)
    command_width = max(len(command) for _, command in commands.steps)
    fits = label_width + command_width <= console.width
    for purpose, command in commands.steps:
        label = f"{purpose}:".ljust(label_width)
        if not fits:
            label = f"{purpose}:\n  "
        console.print(plain(label, "bold") + plain(command, "cyan"), soft_wrap=True)


def _print_table(console: Console, table: Table) -> None:
    """Print a table's caption, and then the table in the way that its `fit` asks for."""
    if table.caption:
        say(console, table.caption)
    match table.fit:
        case Fit.FULL_WIDTH:
            _print_full_width(console, table)
        case Fit.COMPACT:
            _print_compact(console, table)
        case Fit.TURN:
            _print_turning(console, table)
        case Fit.SPLIT:
            _print_split(console, table)


def _cells_of(row: Row) -> list[Text]:
    """Return a row's cells as printable text. A row without cells gives the reason why it has none."""
    return [plain(cell) for cell in row.cells or [row.instead]]


def _print_full_width(console: Console, table: Table) -> None:
    """Print a table across the terminal, with ">" at the chosen row.

    A narrow terminal shows only the table's essential columns.
    """
    title, *columns = table.header
    shown = slice(None)
    if table.essential_columns and console.width < _NARROW:
        shown = slice(-table.essential_columns, None)

    drawn = rich.table.Table(box=None, pad_edge=False, header_style="dim", padding=(0, 0, 0, 2), expand=True)
    drawn.add_column(plain(f"  {title}"), ratio=1, overflow="fold")
    for column in columns[shown]:
        drawn.add_column(plain(column), justify="right", no_wrap=True)

    for row in table.rows:
        # The marker has a column of its own, so that a name which wraps stays to the right of it.
        name = rich.table.Table.grid(padding=(0, 1))
        name.add_column()
        name.add_column(overflow="fold")
        marker = " "
        style = ""
        if row.is_chosen:
            marker = ">"
            style = "bold"
        name.add_row(marker, plain(row.name))
        drawn.add_row(name, *_cells_of(row)[shown], style=style)
    console.print(drawn)


def _print_compact(console: Console, table: Table) -> None:
    """Print an indented table that is only as wide as its cells.

    The cells are padded by hand, because a row without cells shows one text across all columns, which rich
    cannot do.
    """
    rows = list(table.rows)
    if any(row.cells for row in rows):
        rows.insert(0, Row(table.header[0], table.header[1:]))
    name_width = max(len(row.name) for row in rows)
    cells_by_row = [row.cells for row in rows if row.cells]
    columns = zip(*cells_by_row, strict=True)
    widths = [max(map(len, column)) for column in columns]

    for row in rows:
        start = f"  {row.name.ljust(name_width)}  "
        if row.cells:
            padded = [cell.rjust(width) for cell, width in zip(row.cells, widths, strict=True)]
            text = start + "  ".join(padded)
        else:
            instead = printable(_clipped(row.instead))
            margin = " " * len(start)
            text = textwrap.fill(instead, console.width, initial_indent=start, subsequent_indent=margin)
        console.print(plain(text), soft_wrap=True)


def _print_turning(console: Console, table: Table) -> None:
    """Print a table with few rows and many columns, transposed if the terminal is narrow."""
    lines: list[Sequence[str]] = [table.header]
    for row in table.rows:
        lines.append([row.name, *row.cells])

    drawn = rich.table.Table(box=None, pad_edge=False, show_header=False)
    if console.width < _NARROW:
        lines = list(zip(*lines, strict=True))
    else:
        drawn.add_column()
        for _ in table.header[1:]:
            drawn.add_column(justify="right")
    for line in lines:
        drawn.add_row(*map(plain, line))
    console.print(drawn)


def _print_split(console: Console, table: Table) -> None:
    """Print a table of text. Columns that do not fit the terminal continue in another table below."""
    title, *columns = table.header
    # The rows' names take the room of one column.
    across = max(1, console.width // _TEXT_COLUMN - 1)
    for first in range(0, len(columns), across):
        if first > 0:
            console.print()
        shown = slice(first, first + across)
        drawn = rich.table.Table(box=None, pad_edge=False, header_style="bold")
        drawn.add_column(plain(title), style="dim", max_width=22, overflow="fold")
        for column in columns[shown]:
            drawn.add_column(plain(column), overflow="fold")
        for row in table.rows:
            drawn.add_row(plain(row.name), *_cells_of(row)[shown])
        console.print(drawn)
