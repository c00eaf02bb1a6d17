"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from loadertune.errors import LoadertuneError
from loadertune.report import files, page

INTERRUPTED = 130
RUN, LIMITS, SEARCH, OUTPUT = "Your run", "Limits", "Search", "Output"


def option(name: str, text: str, panel: str, metavar: str = " ") -> Any:
    """The blank default keeps "<bool>" out of a flag's help."""
    return typer.Option(name, help=text, rich_help_panel=panel, metavar=metavar, show_default=False)


def argument(metavar: str, text: str) -> Any:
    return typer.Argument(metavar=metavar, help=text, show_default=False)


BatchSize = Annotated[str | None, option("--batch-size", "32 unless given; never tuned.", RUN, "N|none")]
CollateFn = Annotated[str | None, option("--collate-fn", "Your collate function.", RUN, "MODULE:NAME")]
Epochs = Annotated[int, option("--epochs", "The run to optimise for; 10 unless given.", RUN, "N")]
Batches = Annotated[int | None, option("--batches", "Batches in an epoch, if not all.", RUN, "N")]
Budget = Annotated[
    str,
    option("--budget", "The most time to spend. auto is 60s, or more for a long run.", LIMITS, "TIME|auto"),
]
MaxWorkers = Annotated[int | None, option("--max-workers", "The most workers to try.", LIMITS, "N")]
MaxMemory = Annotated[
    str | None, option("--max-memory", "For all loading on a machine, such as 8GB.", LIMITS, "SIZE")
]
Contexts = Annotated[str | None, option("--contexts", "Any of fork,forkserver,spawn.", LIMITS, "A,B")]
Like = Annotated[str | None, option("--like", "Search under macos or windows rules.", SEARCH, "OS")]
Sampler = Annotated[str, option("--sampler", "structured (the default), tpe or grid.", SEARCH, "NAME")]
NoRemedies = Annotated[bool, option("--no-remedies", "Keywords only, no set-up lines.", SEARCH)]
OutOfOrder = Annotated[bool, option("--out-of-order", "Also try in_order=False.", SEARCH)]
Study = Annotated[Path | None, option("--study", "Keep trials here, and resume from them.", SEARCH, "FILE")]
Output = Annotated[Path | None, option("--output", "Save the result as JSON.", OUTPUT, "FILE")]
Html = Annotated[Path | None, option("--html", "Draw it on one self-contained page.", OUTPUT, "FILE")]
Verbose = Annotated[bool, option("--verbose", "Show what your code prints.", OUTPUT)]


def parse_batch_size(text: str | None) -> int | Literal["default"] | None:
    if text is None:
        return "default"
    if text.lower() == "none":
        return None
    if not text.isdecimal():
        raise LoadertuneError(f"--batch-size needs a whole number from 1 up or none, not {text!r}.")
    return int(text)


def check_outputs(outputs: dict[str, Path | None], *inputs: Path) -> None:
    files.check_outputs(outputs, inputs)
    if outputs.get("--html"):
        page.check_can_draw()
