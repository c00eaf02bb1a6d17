"""`tune` and `run`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from loadertune.cli import flags
from loadertune.cli.flags import RUN
from loadertune.cli.results import print_result
from loadertune.errors import LoadertuneError
from loadertune.model.finding import RANK_LOST
from loadertune.model.options import Options, parse_options
from loadertune.model.result import Result
from loadertune.model.target import Script
from loadertune.model.units import parse_duration
from loadertune.report import files, page, terminal
from loadertune.report.progress import Progress
from loadertune.system.rules import torchrun_ranks


def tune(
    target: Annotated[
        str,
        flags.argument(
            "TARGET",
            "module:name or file.py:name of a Dataset, a DataLoader, or what returns one. It may be called:"
            " 'data:Photos(\"train\", size=224)'",
        ),
    ],
    batch_size: flags.BatchSize = None,
    collate_fn: flags.CollateFn = None,
    no_shuffle: Annotated[
        bool, flags.option("--no-shuffle", "Read a map-style dataset in order.", RUN)
    ] = False,
    epochs: flags.Epochs = 10,
    batches: flags.Batches = None,
    step_time: Annotated[
        str, flags.option("--step-time", "The training step, such as 50ms.", RUN, "TIME")
    ] = "0",
    ranks: Annotated[
        int | None, flags.option("--ranks", "Training processes on this machine.", RUN, "N")
    ] = None,
    budget: flags.Budget = "auto",
    max_workers: flags.MaxWorkers = None,
    max_memory: flags.MaxMemory = None,
    contexts: flags.Contexts = None,
    like: flags.Like = None,
    sampler: flags.Sampler = "structured",
    no_remedies: flags.NoRemedies = False,
    out_of_order: flags.OutOfOrder = False,
    study: flags.Study = None,
    output: flags.Output = None,
    html: flags.Html = None,
    verbose: flags.Verbose = False,
) -> None:
    """Print DataLoader kwargs for a dataset. This is the default command."""
    options = parse_options(
        target,
        batch_size=flags.parse_batch_size(batch_size),
        collate_fn=collate_fn,
        shuffle=not no_shuffle,
        step_time=step_time,
        ranks=1 if ranks is None else ranks,
        epochs=epochs,
        batches=batches,
        budget=budget,
        max_workers=max_workers,
        max_memory=max_memory,
        contexts=contexts,
        like=like,
        sampler=sampler,
        remedies=not no_remedies,
        out_of_order=out_of_order,
        study=study,
    )
    outputs = {"--output": output, "--html": html, "--study": study}
    launched = torchrun_ranks()
    if launched and ranks is not None:
        raise LoadertuneError("Under torchrun, drop --ranks: its --nproc-per-node sets them.")
    if launched and launched > 1:
        result = _tune_as_a_rank(replace(options, ranks=launched), outputs, verbose)
    else:
        flags.check_outputs(outputs)
        result = _tune_here(options, verbose)
    if result:
        _deliver(result, output, html)


def run(
    command: Annotated[list[str], flags.argument("SCRIPT [ARGS]", "What you would give to python.")],
    module: Annotated[bool, flags.option("-m", "SCRIPT is a module, as for python -m.", RUN)] = False,
    loader: Annotated[
        str | None, flags.option("--loader", "Which to tune, if not the training one.", RUN, "N|FILE:LINE")
    ] = None,
    epochs: flags.Epochs = 10,
    batches: flags.Batches = None,
    step_time: Annotated[
        str | None, flags.option("--step-time", "Assume this step, and run none.", RUN, "TIME")
    ] = None,
    deadline: Annotated[
        str, flags.option("--deadline", "To reach the first steps; 5min unless given.", flags.LIMITS, "TIME")
    ] = "5min",
    budget: flags.Budget = "auto",
    max_workers: flags.MaxWorkers = None,
    max_memory: flags.MaxMemory = None,
    contexts: flags.Contexts = None,
    like: flags.Like = None,
    sampler: flags.Sampler = "structured",
    no_remedies: flags.NoRemedies = False,
    out_of_order: flags.OutOfOrder = False,
    study: flags.Study = None,
    output: flags.Output = None,
    html: flags.Html = None,
    verbose: flags.Verbose = False,
) -> None:
    """Tune the loader that a training script builds. Our options go first."""
    if torchrun_ranks():
        raise LoadertuneError(
            "`loadertune run` follows one process, so it does not work under torchrun. Name a function that"
            " builds the dataset or the loader:\n  torchrun ... -m loadertune my_module:make_loader"
        )
    if module and not all(part.isidentifier() for part in command[0].split(".")):
        raise LoadertuneError(f"-m needs a module's name, such as my_package.train, not {command[0]!r}.")
    if not module and not os.path.isfile(command[0]):
        raise LoadertuneError(
            f"There is no file {command[0]} (looking from {Path.cwd()}). Write it as you would after"
            " `python`:\n  loadertune run train.py --lr 0.1\n  loadertune run -m my_package.train --lr 0.1"
        )
    seconds = parse_duration(deadline, "--deadline")
    script = Script(command[0], module, tuple(command[1:]), loader, seconds, measures_step=step_time is None)
    options = parse_options(
        script,
        step_time=step_time or 0,
        epochs=epochs,
        batches=batches,
        budget=budget,
        max_workers=max_workers,
        max_memory=max_memory,
        contexts=contexts,
        like=like,
        sampler=sampler,
        remedies=not no_remedies,
        out_of_order=out_of_order,
        study=study,
    )
    flags.check_outputs({"--output": output, "--html": html, "--study": study}, Path(script.name))
    steps = "and a few training steps once" if script.measures_step else "but no training step"
    terminal.say(
        terminal.stderr_console(),
        f"{script.name} will really run: its set-up two or three times, {steps}. Files that it writes are"
        " listed afterwards.",
        "yellow",
    )
    _deliver(_tune_here(options, verbose), output, html)


# These import late, so that --help needs neither Optuna nor torch.
def _tune_here(options: Options, verbose: bool) -> Result:
    from loadertune.tuning.start import tune_here

    with Progress(terminal.stderr_console(), verbose) as listener:
        return tune_here(options, listener, listener.echo)


def _tune_as_a_rank(options: Options, outputs: dict[str, Path | None], verbose: bool) -> Result | None:
    from loadertune.ranks.group import Group
    from loadertune.ranks.team import team_of
    from loadertune.tuning import pipeline

    listener = Progress(terminal.stderr_console(), verbose)
    with team_of(Group(), listener.echo) as team:
        if team is None:
            return None
        flags.check_outputs(outputs)
        with listener:
            return pipeline.run(options, listener, team)


def _deliver(result: Result, output: Path | None, html: Path | None) -> None:
    try:
        print_result(result)
    finally:  # neither a closed pipe nor a full disk may cost the other copy
        if output:
            files.save(result, output)
    if html:
        files.write_atomically(html, page.of_result(result))
    if result.interrupted:
        raise typer.Exit(1 if any(f.code == RANK_LOST for f in result.findings) else flags.INTERRUPTED)
