"""The command line: parse, call, print. Standard output carries the answer and nothing else."""

import errno
import functools
import os
import signal
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from loadertune.cli import adopting, checking, decorator, handoff, results, selfcheck, tuning, watching
from loadertune.cli.help_text import NO_VALUE, PlainCommand, as_a_switch
from loadertune.errors import LoadertuneError
from loadertune.report import terminal
from loadertune.version import VERSION


class TuneByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Take `loadertune TARGET` as `loadertune tune TARGET`, if the first word is not a command."""
        if args and args[0] not in (*self.commands, "--help", "-h", "--version"):
            args = ["tune", *args]
        return super().parse_args(ctx, args)

    def get_help_option(self, ctx: Any) -> Any:
        """Return the --help option, changed so that the help shows no `<bool>` beside it."""
        return as_a_switch(super().get_help_option(ctx))


# Our options go before the script's name, and all that follows it is the script's.
_THEN_THE_SCRIPTS = {"allow_interspersed_args": False}
# Python's own options, such as -m and -u, may also come before that name.
_THEN_PYTHONS = _THEN_THE_SCRIPTS | {"ignore_unknown_options": True}
app = typer.Typer(
    cls=TuneByDefault,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_command = functools.partial(app.command, cls=PlainCommand)
_command(rich_help_panel="Measure")(tuning.tune)
_command(rich_help_panel="Measure", context_settings=_THEN_THE_SCRIPTS)(tuning.run)
_command(rich_help_panel="Measure", cls=checking.CheckCommand)(checking.check)
_command(rich_help_panel="Measure", context_settings=_THEN_PYTHONS)(watching.watch)
_command(rich_help_panel="Measure")(handoff.handoff)
_command(rich_help_panel="Measure")(selfcheck.selfcheck)
_command("exec", rich_help_panel="Use the answer", context_settings=_THEN_THE_SCRIPTS)(adopting.execute)
_command(rich_help_panel="Use the answer")(adopting.apply)
_command(rich_help_panel="Use the answer")(decorator.decorator)
_command(rich_help_panel="Read saved results")(results.show)
_command(rich_help_panel="Read saved results")(results.compare)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"loadertune {VERSION}")
        raise typer.Exit


_VERSION = typer.Option(
    "--version", help="Print the version.", metavar=NO_VALUE, callback=_print_version, is_eager=True
)


@app.callback()
def loadertune(version: Annotated[bool, _VERSION] = False) -> None:
    """Find the fastest PyTorch DataLoader settings that still deliver your data.

    Start with `loadertune my_module:MyDataset` or `loadertune run train.py`.
    To learn whether loading slows your training at all, use `loadertune watch train.py`.
    """


def main() -> None:
    """Run the `loadertune` command. An expected error or a full disk gives a message, and no traceback."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that clean-up runs
    try:
        app(prog_name="loadertune", windows_expand_args=False)  # a script's arguments stay as typed
    except LoadertuneError as error:
        terminal.print_error(terminal.stderr_console(), str(error))
        sys.exit(error.exit_code)
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        terminal.print_error(terminal.stderr_console(), f"Could not write: {error.strerror}. Free some room.")
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python tries again as it exits
        sys.exit(1)
