"""`handoff`."""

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
from loadertune.handoff.model import HandoffOptions, Shape
from loadertune.handoff.table import text_of
from loadertune.options import LIMITS, RUN, Options, count, parse_options
from loadertune.report import files
from loadertune.report.progress import Progress
from loadertune.report.terminal import stderr_console
from loadertune.units import parse_duration, parse_size

_SHAPE = "Or a made-up batch"
_MOST_TENSORS = 100_000


@flags.taking_options(["batch_size", "collate_fn"])
def handoff(
    target: Annotated[str | None, flags.argument("TARGET", "As for tune. Its first batch is sent.")] = None,
    *,
    given: dict[str, Any],
    producers: Annotated[int, option("--producers", "Processes that send; 1 unless given.", RUN, "N")] = 1,
    rate: Annotated[
        float | None, option("--rate", "Batches a second from all of them; else flat out.", RUN, "N")
    ] = None,
    shape: Annotated[str | None, option("--shape", "Such as 720,1280,3.", _SHAPE, "A,B,C")] = None,
    dtype: Annotated[str | None, option("--dtype", "float32 unless given.", _SHAPE, "NAME")] = None,
    tensors: Annotated[int | None, option("--tensors", "Of that shape; 1 unless given.", _SHAPE, "N")] = None,
    budget: Annotated[
        str, option("--budget", "The most time to spend; 45s unless given.", LIMITS, "TIME")
    ] = "45s",
    max_memory: Annotated[
        str | None, option("--max-memory", "Caps the backlog; 2GB unless given.", LIMITS, "SIZE")
    ] = None,
    output: Annotated[
        Path | None, option("--output", "Save it as JSON, or the table as .txt.", flags.OUTPUT, "FILE")
    ] = None,
    verbose: flags.Verbose = False,
) -> None:
    """Time the ways to move a batch between processes."""
    batch: Shape | Options
    if target and not shape and dtype is None and tensors is None:
        batch = parse_options(target, **given)
    elif shape and not (target or given):
        batch = _parse_shape(shape, dtype, tensors)
    else:
        raise LoadertuneError(
            "Give either a TARGET (with --batch-size and --collate-fn) or --shape (with --dtype and"
            " --tensors):\n  loadertune handoff my_module:MyDataset\n  loadertune handoff --shape 720,1280,3"
        )
    seconds = parse_duration(budget, "--budget")
    count(1)(producers, "--producers")
    if rate is not None and not 0 < rate < math.inf:
        raise LoadertuneError(f"--rate needs batches a second, above zero, not {rate:g}.")
    if not seconds:
        raise LoadertuneError("--budget must be more than zero, such as 45s.")
    cap = None if max_memory is None else parse_size(max_memory, "--max-memory")
    flags.check_outputs({"--output": output})
    with Progress(stderr_console(), verbose) as progress:
        options = HandoffOptions(batch, producers, rate, seconds, cap)
        result = session.measure(options, progress.doing, progress.echo)
    text = text_of(result)
    try:
        print_text(text)
    finally:
        if output and output.suffix == ".txt":
            files.write_atomically(output, text)
        elif output:
            files.save(result, output)
    if result.interrupted:
        raise typer.Exit(flags.INTERRUPTED)
    if all(timing.not_measured for timing in result.timings):
        raise typer.Exit(1)


def _parse_shape(text: str, dtype: str | None, tensors: int | None) -> Shape:
    parts = re.split(r"\s*[,x×]\s*", text.strip("()[] ,"))
    if not all(part.isdecimal() and int(part) for part in parts):
        raise LoadertuneError(f"--shape needs sizes from 1 up, such as 720,1280,3, not {text!r}.")
    tensors = count(1)(1 if tensors is None else tensors, "--tensors")
    if tensors > _MOST_TENSORS:
        raise LoadertuneError(f"--tensors takes at most {_MOST_TENSORS:,}, not {tensors:,}.")
    return Shape(tuple(map(int, parts)), dtype or "float32", tensors)
