"""Prints a result in the terminal. Everything here goes to standard error."""

import re
import sys
import textwrap

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from loadertune.model.options import ALLOWABLE
from loadertune.report import wording
from loadertune.report.comparison import Comparison
from loadertune.results import Finding, Result

WIDTH = 80
_SIDE_BY_SIDE = 3
_NUMBER_AND_UNIT = re.compile(r"(\d) (?=(?:ms|s|min|h|[KMGT]B)\b)")


def stderr_console() -> Console:
    console = Console(file=sys.stderr, markup=False, highlight=False, emoji=False, force_jupyter=False)
    console.width = min(console.width, WIDTH) if console.is_terminal else WIDTH
    return console


def plain(text: str, style: str = "") -> Text:
    return Text(wording.printable(text), style)


def say(console: Console, text: str, style: str = "", indent: int = 0) -> None:
    margin = " " * indent
    for paragraph in _NUMBER_AND_UNIT.sub("\\1\xa0", wording.printable(text)).split("\n"):
        wrapped = textwrap.fill(
            paragraph, console.width, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False
        )
        console.print(Text(wrapped.replace("\xa0", " "), style), soft_wrap=True)


def print_error(console: Console, message: str) -> None:
    """Unwrapped, so that paths and commands in it can be copied."""
    console.print(Text("Error: ", "bold red") + plain(message), soft_wrap=True)


def print_result(console: Console, result: Result) -> None:
    console.print()
    say(console, result.workload.target, "bold")
    say(console, wording.machine_line(result.machine), "yellow" if result.machine.like else "dim")
    console.print()
    leading = wording.against_baseline(result)
    if waiting := wording.waiting(result):
        say(console, waiting, "bold")
    say(console, wording.verdict(result), "bold red" if leading else "bold green")
    for paragraph in wording.other_loaders(result):
        say(console, paragraph, "bold")
    console.print()
    for finding in (*leading, *wording.problems_of_other_loaders(result)):
        _print_problem(console, finding)
    if result.estimates:
        console.print(_table(result))
        console.print()
    if result.nodes:
        console.print(_nodes(result))
        console.print()
    others = [finding for finding in result.findings if finding not in leading]
    named = [f for f in others if f.level == "problem" or f.fix or (f.bans and f.code in ALLOWABLE)]
    for finding in named:
        _print_problem(console, finding)
    if notes := [finding for finding in others if finding not in named]:
        for finding in notes:
            say(console, finding.message)
        console.print()
    if rows := wording.sizing(result):
        console.print(_sizing(rows))
        console.print()
    say(console, f"{wording.assumptions(result)} {wording.method(result)}", "dim")
    console.print()
    if where := wording.where_to_paste(result):
        say(console, where, "bold")
        console.print()


def print_comparison(console: Console, comparison: Comparison) -> None:
    console.print()
    for warning in comparison.warnings:
        say(console, f"Warning: {warning}", "bold yellow")
        console.print()
    for first in range(0, len(comparison.names), _SIDE_BY_SIDE):
        shown = slice(first, first + _SIDE_BY_SIDE)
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


def _print_problem(console: Console, finding: Finding) -> None:
    say(console, finding.code, "bold yellow")
    say(console, wording.finding_text(finding), indent=2)
    for line in finding.fix.splitlines():
        console.print(plain(f"    {line}", "cyan"), soft_wrap=len(line) <= WIDTH - 4)
    console.print()


def _wide_table(title: str, columns: tuple[str, ...]) -> Table:
    first = Column(f"  {title}", ratio=1, overflow="fold")
    others = (Column(name, justify="right", no_wrap=True) for name in columns)
    return Table(
        first, *others, box=None, pad_edge=False, header_style="dim", padding=(0, 0, 0, 2), expand=True
    )


def _table(result: Result) -> Table:
    table = _wide_table("Settings", wording.COLUMNS)
    for estimate in wording.worth_comparing(result):
        chosen = estimate.settings == result.recommendation.settings
        label = Table.grid(padding=(0, 1))
        label.add_row(">" if chosen else " ", wording.label(estimate, result))
        table.add_row(label, *wording.figures(estimate), style="bold" if chosen else "")
    return table


def _nodes(result: Result) -> Table:
    table = _wide_table("Node", wording.NODE_COLUMNS)
    for name, cells in wording.node_rows(result):
        table.add_row(plain(f"  {name}"), *cells)
    return table


def _sizing(rows: list[tuple[str, str]]) -> Table:
    table = Table(box=None, pad_edge=False, show_header=False)
    table.add_column()
    for _ in rows:
        table.add_column(justify="right")
    table.add_row("For a step of at least", *(step for step, _ in rows))
    table.add_row("these workers are enough", *(workers for _, workers in rows))
    return table
