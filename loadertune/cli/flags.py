"""The options that several commands share, and the helpers that declare options to typer."""

import functools
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from loadertune.cli.help_text import NO_VALUE
from loadertune.machine.rules import incomplete_launch, torchrun_ranks
from loadertune.options import OPTIONS, flag_of
from loadertune.report import files, page, terminal

INTERRUPTED = 130  # This is the exit status after Ctrl-C.
OUTPUT = "Output"  # This is the title of a panel of --help.
Command = Callable[..., None]

# An option's placeholder in --help says which type typer should give it. Any other placeholder means text.
_TYPE_OF_METAVAR: dict[str, Any] = {"": bool, "N": int | None, "CODE": list[str] | None}


def option(name: str, text: str, panel: str, metavar: str = "") -> Any:
    """Declare an option, with its help text and its panel of --help. A switch has no `metavar`."""
    return typer.Option(
        name, help=text, rich_help_panel=panel, metavar=metavar or NO_VALUE, show_default=False
    )


def argument(metavar: str, text: str) -> Any:
    """Declare a positional argument, with its placeholder and its help text."""
    return typer.Argument(metavar=metavar, help=text, show_default=False)


Output = Annotated[Path | None, option("--output", "Save the result in this JSON file.", OUTPUT, "FILE")]
Html = Annotated[Path | None, option("--html", "Draw the result on one HTML page.", OUTPUT, "FILE")]
Details = Annotated[bool, option("--details", "Also show the trials, the profile and the method.", OUTPUT)]
Verbose = Annotated[bool, option("--verbose", "Show what your code prints.", OUTPUT)]
Debug = Annotated[bool, option("--debug", "Log every decision and its reason.", OUTPUT)]


def taking_options(
    names: Iterable[str], panels: Mapping[str, str] | None = None, **other_help: str
) -> Callable[[Command], Command]:
    """Return a decorator that gives a command a flag for each of these fields of `Options`.

    typer makes flags from a function's signature. So the decorator replaces the command's `given` parameter
    with one parameter for each option. When the command runs, `given` is a dict of the options that the user
    typed.

    `panels` gives some panels of --help another title, and `other_help` gives some options another text.
    """
    option_parameters = [_parameter_for(name, panels or {}, other_help) for name in names]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_flags(**arguments: Any) -> None:
            given = _take_given_options(arguments, option_parameters)
            command(given=given, **arguments)

        parameters = []
        for parameter in signature(command).parameters.values():
            if parameter.name == "given":
                parameters += option_parameters
            else:
                parameters.append(parameter)
        vars(with_flags)["__signature__"] = Signature(parameters)
        return with_flags

    return decorate


def _parameter_for(name: str, panels: Mapping[str, str], other_help: Mapping[str, str]) -> Parameter:
    """Return the function parameter from which typer makes the flag for one field of `Options`."""
    metadata = OPTIONS[name].metadata
    value_type = _TYPE_OF_METAVAR.get(metadata["metavar"], str | None)
    panel = panels.get(metadata["panel"], metadata["panel"])
    help_text = other_help.get(name, metadata["help"])
    flag = option(flag_of(name), help_text, panel, metadata["metavar"])
    default = False if value_type is bool else None
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[value_type, flag])


def _take_given_options(arguments: dict[str, Any], option_parameters: list[Parameter]) -> dict[str, Any]:
    """Remove these options from a command's arguments, and return the ones that the user typed.

    The keys are the names of fields of `Options`. typer gives None or False for an option that was not typed.
    """
    given = {}
    for parameter in option_parameters:
        value = arguments.pop(parameter.name)
        if value is True:
            # A switch turns its option's default around: --no-shuffle means shuffle=False.
            given[parameter.name] = not OPTIONS[parameter.name].default
        elif value is not None and value is not False:
            given[parameter.name] = value
    return given


def launched_ranks() -> int | None:
    """Return how many ranks torchrun or a scheduler has started, or None if this process is not a rank.

    If this process is one of several tasks that cannot join as ranks, the user is warned.
    """
    warning = incomplete_launch()
    if warning:
        terminal.say(terminal.stderr_console(), warning, "yellow")
    return torchrun_ranks()


def check_outputs(outputs: dict[str, Path | None], *inputs: Path) -> None:
    """Raise before any work is done if an output cannot be written, or would overwrite another file in use.

    `outputs` has the path that the user gave for each flag.
    """
    files.check_outputs(outputs, inputs)
    if outputs.get("--html"):
        page.check_can_draw()
