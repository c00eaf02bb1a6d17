"""`selfcheck`."""

import typer

from loadertune.cli.printing import print_text
from loadertune.report import terminal
from loadertune.selfcheck.report import self_check


def selfcheck() -> None:
    """Try known cases here, and print Markdown for a bug report."""
    console = terminal.stderr_console()
    report, has_passed = self_check(
        lambda step: terminal.say(console, step),
        lambda said: console.print(terminal.plain(said), soft_wrap=True),
    )
    print_text(report)
    raise typer.Exit(0 if has_passed else 1)
