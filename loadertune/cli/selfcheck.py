"""The command `selfcheck`, which tries loadertune on cases whose answers are known."""

import typer

from loadertune.cli import printing
from loadertune.report import terminal
from loadertune.selfcheck.report import self_check


def selfcheck() -> None:
    """Try known cases on this machine, and print Markdown for a bug report."""
    report, has_passed = self_check(_announce_step, printing.tell)
    printing.print_text(report)
    raise typer.Exit(0 if has_passed else 1)


def _announce_step(step: str) -> None:
    terminal.say(terminal.stderr_console(), step)
