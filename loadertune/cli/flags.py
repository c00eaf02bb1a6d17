"""The options that several commands share."""

import functools
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from loadertune.machine.rules import incomplete_launch, torchrun_ranks
from loadertune.options import OPTIONS, flag_of
from loadertune.report import files, page, terminal

INTERRUPTED = 130
OUTPUT = "Output"
Command = Callable[..., None]


def option(name: str, text: str, panel: str, metavar: str = "") -> Any:
    """A blank keeps "<bool>" out of a switch's help."""
    return typer.Option(name, help=text, rich_help_panel=panel, metavar=metavar or " ", show_default=False)


def argument(metavar: str, text: str) -> Any:
    return typer.Argument(metavar=metavar, help=text, show_default=False)


Output = Annotated[Path | None, option("--output", "Save the result as JSON.", OUTPUT, "FILE")]
Html = Annotated[Path | None, option("--html", "Draw it on one self-contained page.", OUTPUT, "FILE")]
Details = Annotated[bool, option("--details", "Also show the trials, the profile and the method.", OUTPUT)]
Verbose = Annotated[bool, option("--verbose", "Show what your code prints.", OUTPUT)]
Debug = Annotated[bool, option("--debug", "Log every decision and its reason.", OUTPUT)]


def taking_options(
    names: Iterable[str], panels: Mapping[str, str] | None = None, **other_help: str
) -> Callable[[Command], Command]:
    """Turns a command's `given` parameter into a flag for each of these OPTIONS. It gets those given.

    `panels` gives some panels of --help another title.
    """

    def parameter(name: str) -> Parameter:
        about = OPTIONS[name].metadata
        kind = {"": bool, "N": int | None, "CODE": list[str] | None}.get(about["metavar"], str | None)
        panel = (panels or {}).get(about["panel"], about["panel"])
        flag = option(flag_of(name), other_help.get(name, about["help"]), panel, about["metavar"])
        default = False if kind is bool else None
        return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, flag])

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_flags(**arguments: Any) -> None:
            values = {flag.name: arguments.pop(flag.name) for flag in flags}
            given = {name: value for name, value in values.items() if not (value is None or value is False)}
            switched = {name: not OPTIONS[name].default for name, value in given.items() if value is True}
            command(given=given | switched, **arguments)

        flags, own = list(map(parameter, names)), signature(command).parameters.values()
        parameters = [new for old in own for new in (flags if old.name == "given" else [old])]
        vars(with_flags)["__signature__"] = Signature(parameters)
        return with_flags

    return decorate


def launched_ranks() -> int | None:
    """Returns how many ranks torchrun or a scheduler has started, if this process is one of them."""
    if warning := incomplete_launch():
        terminal.say(terminal.stderr_console(), warning, "yellow")
    return torchrun_ranks()


def check_outputs(outputs: dict[str, Path | None], *inputs: Path) -> None:
    files.check_outputs(outputs, inputs)
    if outputs.get("--html"):
        page.check_can_draw()
