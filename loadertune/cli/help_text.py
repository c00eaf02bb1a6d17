"""Keeps Python's type names and typer's own notation out of --help."""

from typing import Any

from typer.core import TyperArgument, TyperCommand

# A switch takes no value. Without this blank placeholder, typer would write "<bool>" beside it.
NO_VALUE = " "


def as_a_switch(help_option: Any) -> Any:
    """Return typer's own --help option, shown as a flag that takes no value.

    typer would otherwise write `<bool>` beside it in the help. `help_option` is None for a command without
    one.
    """
    if help_option is not None:
        help_option.metavar = NO_VALUE
    return help_option


class PlainCommand(TyperCommand):
    """A command whose --help shows its arguments as the manual writes them."""

    def get_help_option(self, ctx: Any) -> Any:
        """Return the --help option, changed so that the help shows no `<bool>` beside it."""
        return as_a_switch(super().get_help_option(ctx))

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Return the words of the usage line, in which typer would write `{SCRIPT [ARGS]}...`."""
        pieces = ["[OPTIONS]"]
        for argument in self._arguments():
            if argument.required:
                pieces.append(f"{argument.metavar}")
            else:
                pieces.append(f"[{argument.metavar}]")
        return pieces

    def format_help(self, ctx: Any, formatter: Any) -> None:
        """Print the help, without a type such as `<list[str]>` beside each argument."""
        for argument in self._arguments():
            vars(argument)["display_type_rich"] = lambda ctx: None
        super().format_help(ctx, formatter)

    def _arguments(self) -> list[TyperArgument]:
        return [parameter for parameter in self.params if isinstance(parameter, TyperArgument)]
