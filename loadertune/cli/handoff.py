"""The command `handoff`, which times the ways to move a batch from one process to another."""

import math
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from loadertune.cli import flags
from loadertune.cli.flags import option
from loadertune.cli.printing import print_text
from loadertune.errors import LoadertuneError
from loadertune.handoff import session
from loadertune.handoff.model import Handoff, HandoffOptions, Shape
from loadertune.handoff.table import text_of
from loadertune.options import LIMITS, RUN, Options, count, parse_options
from loadertune.report import files
from loadertune.report.progress import Progress
from loadertune.report.terminal import stderr_console
from loadertune.units import parse_duration, parse_size

_SHAPE = "Or a made-up batch"  # This is the title of a panel of --help.
_MOST_TENSORS = 100_000
_require_a_positive_count = count(1)


@flags.taking_options(["batch_size", "collate_fn"])
def handoff(
    target: Annotated[
        str | None, flags.argument("TARGET", "A dataset, named as for tune. Its first batch is sent.")
    ] = None,
    *,
    given: dict[str, Any],
    producers: Annotated[int, option("--producers", "How many processes send; 1 by default.", RUN, "N")] = 1,
    rate: Annotated[
        float | None, option("--rate", "Batches a second from all producers; unlimited by default.", RUN, "N")
    ] = None,
    shape: Annotated[
        str | None, option("--shape", "The shape of each tensor, such as 720,1280,3.", _SHAPE, "A,B,C")
    ] = None,
    dtype: Annotated[
        str | None, option("--dtype", "The dtype of each tensor; float32 by default.", _SHAPE, "NAME")
    ] = None,
    tensors: Annotated[
        int | None, option("--tensors", "How many tensors a batch has; 1 by default.", _SHAPE, "N")
    ] = None,
    budget: Annotated[
        str, option("--budget", "The most time to spend; 45s by default.", LIMITS, "TIME")
    ] = "45s",
    max_memory: Annotated[
        str | None,
        option("--max-memory", "The most memory for waiting batches; 2GB by default.", LIMITS, "SIZE"),
    ] = None,
    output: Annotated[
        Path | None,
        option("--output", "Save the result as JSON, or its table as .txt.", flags.OUTPUT, "FILE"),
    ] = None,
    verbose: flags.Verbose = False,
) -> None:
    """Time the ways to move a batch between processes."""
    batch = _batch_to_send(target, given, shape, dtype, tensors)
    options = _parse_options(batch, producers, rate, budget, max_memory)
    flags.check_outputs({"--output": output})
    with Progress(stderr_console(), verbose) as progress:
        result = session.measure(options, progress.doing, progress.echo)

    _print_and_save(result, output)
    if result.interrupted:
        raise typer.Exit(flags.INTERRUPTED)
    if all(timing.not_measured for timing in result.timings):
        raise typer.Exit(1)


def _batch_to_send(
    target: str | None, given: dict[str, Any], shape: str | None, dtype: str | None, tensors: int | None
) -> Shape | Options:
    """Return what `handoff` is to send: a dataset's first batch, or a made-up batch of some shape.

    The first is described by `target` and the options `given`, and the second by the other parameters. It
    raises unless the user gave exactly one of the two.
    """
    if target and not shape and dtype is None and tensors is None:
        return parse_options(target, **given)
    if shape and not target and not given:
        return _parse_shape(shape, dtype, tensors)
    raise LoadertuneError(
        "Give either a TARGET (with --batch-size and --collate-fn) or --shape (with --dtype and"
        " --tensors):\n  loadertune handoff my_module:MyDataset\n  loadertune handoff --shape 720,1280,3"
    )


def _parse_shape(text: str, dtype: str | None, tensors: int | None) -> Shape:
    """Parse the options of a made-up batch. Its shape may be written as `3,4`, `3x4` or `(3, 4)`."""
    without_brackets = text.strip("()[] ,")
    sizes = []
    for part in re.split(r"\s*[,x×]\s*", without_brackets):
        if not part.isdecimal() or int(part) == 0:
            raise LoadertuneError(f"--shape needs sizes from 1 up, such as 720,1280,3, not {text!r}.")
        sizes.append(int(part))

    if tensors is None:
        tensors = 1
    _require_a_positive_count(tensors, "--tensors")
    if tensors > _MOST_TENSORS:
        raise LoadertuneError(f"--tensors takes at most {_MOST_TENSORS:,}, not {tensors:,}.")
    return Shape(tuple(sizes), dtype or "float32", tensors)


def _parse_options(
    batch: Shape | Options, producers: int, rate: float | None, budget: str, max_memory: str | None
) -> HandoffOptions:
    """Parse the options that say how the batch is sent, and raise for a value that makes no sense."""
    budget_seconds = parse_duration(budget, "--budget")
    _require_a_positive_count(producers, "--producers")
    if rate is not None and not 0 < rate < math.inf:
        raise LoadertuneError(f"--rate needs batches a second, above zero, not {rate:g}.")
    if budget_seconds == 0:
        raise LoadertuneError("--budget must be more than zero, such as 45s.")
    max_bytes = None
    if max_memory is not None:
        max_bytes = parse_size(max_memory, "--max-memory")
    return HandoffOptions(batch, producers, rate, budget_seconds, max_bytes)


def _print_and_save(result: Handoff, output: Path | None) -> None:
    """Print the table of timings. The file is saved even if standard output is a closed pipe."""
    text = text_of(result)
    try:
        print_text(text)
    finally:
        if output and output.suffix == ".txt":
            files.write_atomically(output, text)
        elif output:
            files.save(result, output)
