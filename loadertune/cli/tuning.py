"""The commands `tune`, which tunes a dataset, and `run`, which tunes a training script."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from loadertune.cli import flags, scripts
from loadertune.cli.delivering import deliver
from loadertune.debug import log_to_stderr
from loadertune.errors import LoadertuneError
from loadertune.machine.rules import torchrun_ranks
from loadertune.options import OPTIONS, RUN, Options, parse_options
from loadertune.report import terminal
from loadertune.report.progress import Progress
from loadertune.results import Result

# A script decides these itself, so `run` does not take them.
_ONLY_FOR_A_TARGET = ("batch_size", "collate_fn", "shuffle", "ranks")
_SCRIPT_OPTIONS = [name for name in OPTIONS if name not in _ONLY_FOR_A_TARGET]


@flags.taking_options(OPTIONS)
def tune(
    target: Annotated[
        str,
        flags.argument(
            "TARGET",
            "A Dataset, a DataLoader, or a function that returns one, as module:name or file.py:name. It may"
            " have arguments: \"data:Photos('train', size=224)\"",
        ),
    ],
    *,
    given: dict[str, Any],
    output: flags.Output = None,
    html: flags.Html = None,
    details: flags.Details = False,
    verbose: flags.Verbose = False,
    debug: flags.Debug = False,
) -> None:
    """Print DataLoader kwargs for a dataset. This is the default command."""
    if debug:
        log_to_stderr()
    options = parse_options(target, **given)
    outputs = {"--output": output, "--html": html, "--study": options.study}
    launched_ranks = flags.launched_ranks()
    if launched_ranks and "ranks" in given:
        raise LoadertuneError("Under torchrun, drop --ranks: its --nproc-per-node sets them.")

    if launched_ranks and launched_ranks > 1:
        options = replace(options, ranks=launched_ranks)
        result = _tune_as_a_rank(options, outputs, verbose)
    else:
        flags.check_outputs(outputs)
        result = _tune_here(options, verbose)
    if result is not None:
        deliver(result, options, output, html, details)


@flags.taking_options(
    _SCRIPT_OPTIONS,
    step_time="Assume a step this long, and run none of the script's.",
    epochs="The length of your run, if it is not the script's own.",
)
def run(
    command: Annotated[list[str], flags.argument("SCRIPT [ARGS]", "What you would give to python.")],
    module: scripts.IsModule = False,
    loader: Annotated[
        str | None,
        flags.option("--loader", "The loader to tune, if not the training one.", RUN, "N|FILE:LINE"),
    ] = None,
    deadline: scripts.Deadline = None,
    no_isolation: scripts.NoIsolation = False,
    *,
    given: dict[str, Any],
    output: flags.Output = None,
    html: flags.Html = None,
    details: flags.Details = False,
    verbose: flags.Verbose = False,
    debug: flags.Debug = False,
) -> None:
    """Tune the loaders that a training script builds. Put loadertune's options before the script."""
    if debug:
        log_to_stderr()
    script = scripts.script_of("run", command, module, loader, deadline, no_isolation, given)
    options = parse_options(script, **given)
    options = replace(options, ranks=flags.launched_ranks() or 1)
    flags.check_outputs({"--output": output, "--html": html, "--study": options.study}, Path(script.name))

    result = _run_script(options, verbose)
    if result is not None:
        deliver(result, options, output, html, details)


# The functions below import late, so that --help needs neither Optuna nor torch.


def _tune_here(options: Options, verbose: bool) -> Result:
    """Tune a dataset or a loader when no launcher such as torchrun has started this process."""
    from loadertune.supervisor.start import tune_here

    with Progress(terminal.stderr_console(), verbose) as listener:
        return tune_here(options, listener, listener.echo)


def _run_script(options: Options, verbose: bool) -> Result | None:
    """Tune a script. Under torchrun, only rank 0 shows progress and gets the result; the others get None."""
    from loadertune.script import command

    group = None
    if torchrun_ranks():
        from loadertune.supervisor.processes.ranks.group import Group

        group = Group()
    console = None
    if group is None or group.rank == 0:
        console = terminal.stderr_console()
    with Progress(console, verbose) as listener:
        return command.run(options, listener, listener.echo, group)


def _tune_as_a_rank(options: Options, outputs: dict[str, Path | None], verbose: bool) -> Result | None:
    """Tune a dataset as one of torchrun's ranks. Rank 0 leads and gets the result; the others get None."""
    from loadertune.supervisor.environment import Environment
    from loadertune.supervisor.job import Job
    from loadertune.supervisor.processes.launcher import LocalLauncher
    from loadertune.supervisor.processes.ranks.group import Group
    from loadertune.supervisor.processes.ranks.launcher import rank_launcher

    listener = Progress(terminal.stderr_console(), verbose)
    with rank_launcher(Group(), LocalLauncher(listener.echo)) as launcher:
        if launcher is None:
            return None
        flags.check_outputs(outputs)
        with listener:
            return Job.run(options, listener, Environment(launcher))
