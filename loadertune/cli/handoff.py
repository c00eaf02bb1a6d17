"""`handoff`."""

from pathlib import Path
from typing import Annotated

import typer

from loadertune.cli import flags
from loadertune.cli.results import print_text
from loadertune.errors import LoadertuneError
from loadertune.handoff import session
from loadertune.handoff.model import Question, Shape
from loadertune.handoff.question import check_pace, parse_shape
from loadertune.handoff.table import text_of
from loadertune.model.options import Options, parse_options
from loadertune.model.units import parse_duration, parse_size
from loadertune.report import files
from loadertune.report.progress import Progress
from loadertune.report.terminal import stderr_console

_SHAPE = "Or a made-up batch"


def handoff(
    target: Annotated[str | None, flags.argument("TARGET", "As for tune. Its first batch is sent.")] = None,
    batch_size: flags.BatchSize = None,
    collate_fn: flags.CollateFn = None,
    producers: Annotated[
        int, flags.option("--producers", "Processes that send; 1 unless given.", flags.RUN, "N")
    ] = 1,
    rate: Annotated[
        float | None,
        flags.option("--rate", "Batches a second from all of them; else flat out.", flags.RUN, "N"),
    ] = None,
    shape: Annotated[str | None, flags.option("--shape", "Such as 720,1280,3.", _SHAPE, "A,B,C")] = None,
    dtype: Annotated[str | None, flags.option("--dtype", "float32 unless given.", _SHAPE, "NAME")] = None,
    tensors: Annotated[
        int | None, flags.option("--tensors", "Of that shape; 1 unless given.", _SHAPE, "N")
    ] = None,
    budget: Annotated[
        str, flags.option("--budget", "The most time to spend; 45s unless given.", flags.LIMITS, "TIME")
    ] = "45s",
    max_memory: Annotated[
        str | None, flags.option("--max-memory", "Caps the backlog; 2GB unless given.", flags.LIMITS, "SIZE")
    ] = None,
    output: Annotated[
        Path | None, flags.option("--output", "Save it as JSON, or the table as .txt.", flags.OUTPUT, "FILE")
    ] = None,
    verbose: flags.Verbose = False,
) -> None:
    """Time the ways to move a batch between processes."""
    batch: Shape | Options
    if target and not shape and dtype is None and tensors is None:
        batch = parse_options(target, batch_size=flags.parse_batch_size(batch_size), collate_fn=collate_fn)
    elif shape and not (target or batch_size or collate_fn):
        batch = parse_shape(shape, dtype, tensors)
    else:
        raise LoadertuneError(
            "Give either a TARGET (with --batch-size and --collate-fn) or --shape (with --dtype and"
            " --tensors):\n  loadertune handoff my_module:MyDataset\n  loadertune handoff --shape 720,1280,3"
        )
    seconds = parse_duration(budget, "--budget")
    check_pace(producers, rate, seconds)
    cap = None if max_memory is None else parse_size(max_memory, "--max-memory")
    flags.check_outputs({"--output": output})
    with Progress(stderr_console(), verbose) as progress:
        result = session.measure(
            Question(batch, producers, rate, seconds, cap), progress.doing, progress.echo
        )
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
