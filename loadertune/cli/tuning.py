"""`tune` and `run`."""

import contextlib
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from loadertune.cli import flags, scripts
from loadertune.cli.results import print_result
from loadertune.debug import log_to_stderr
from loadertune.errors import LoadertuneError
from loadertune.findings.ranks import RANK_LOST
from loadertune.machine.rules import torchrun_ranks
from loadertune.options import OPTIONS, RUN, Options, parse_options
from loadertune.report import files, page, terminal
from loadertune.report.progress import Progress
from loadertune.results import Result

_SCRIPT_OPTIONS = [name for name in OPTIONS if name not in ("batch_size", "collate_fn", "shuffle", "ranks")]


@flags.taking_options(OPTIONS)
def tune(
    target: Annotated[
        str,
        flags.argument(
            "TARGET",
            "module:name or file.py:name of a Dataset, a DataLoader, or what returns one. It may be called:"
            " \"data:Photos('train', size=224)\"",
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
    launched = flags.launched_ranks()
    if launched and "ranks" in given:
        raise LoadertuneError("Under torchrun, drop --ranks: its --nproc-per-node sets them.")
    if launched and launched > 1:
        result = _tune_as_a_rank(replace(options, ranks=launched), outputs, verbose)
    else:
        flags.check_outputs(outputs)
        result = _tune_here(options, verbose)
    if result:
        _deliver(result, output, html, details)


@flags.taking_options(
    _SCRIPT_OPTIONS, step_time="Assume this step, and run none.", epochs="If not the script's own."
)
def run(
    command: Annotated[list[str], flags.argument("SCRIPT [ARGS]", "What you would give to python.")],
    module: scripts.IsModule = False,
    loader: Annotated[
        str | None, flags.option("--loader", "Which to tune, if not the training one.", RUN, "N|FILE:LINE")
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
    """Tune the loader that a training script builds. Our options go first."""
    if debug:
        log_to_stderr()
    script = scripts.script_of("run", command, module, loader, deadline, no_isolation, given)
    options = replace(parse_options(script, **given), ranks=flags.launched_ranks() or 1)
    flags.check_outputs({"--output": output, "--html": html, "--study": options.study}, Path(script.name))
    if result := _run_script(options, verbose):
        _deliver(result, output, html, details)


# These import late, so that --help needs neither Optuna nor torch.
def _tune_here(options: Options, verbose: bool) -> Result:
    from loadertune.supervisor.start import tune_here

    with Progress(terminal.stderr_console(), verbose) as listener:
        return tune_here(options, listener, listener.echo)


def _run_script(options: Options, verbose: bool) -> Result | None:
    from loadertune.script import command

    group = None
    if torchrun_ranks():
        from loadertune.supervisor.processes.ranks.group import Group

        group = Group()
    is_silent = group is not None and group.rank > 0
    with Progress(None if is_silent else terminal.stderr_console(), verbose) as listener:
        return command.run(options, listener, listener.echo, group)


def _tune_as_a_rank(options: Options, outputs: dict[str, Path | None], verbose: bool) -> Result | None:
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


def _deliver(result: Result, output: Path | None, html: Path | None, details: bool) -> None:
    if output is None and result.workload.site and sys.stderr.isatty():  # `exec` and `apply` need a file
        output = Path(tempfile.mkdtemp(prefix="loadertune-"), "result.json")
    with contextlib.ExitStack() as afterwards:  # neither a closed pipe nor a full disk may cost another copy
        if html:
            afterwards.callback(
                lambda: files.write_atomically(html, page.of_result(result, str(output or "RESULT.json")))
            )
        if output:
            afterwards.callback(files.save, result, output)
        print_result(result, details, output)
    if result.interrupted:
        raise typer.Exit(1 if RANK_LOST.first_in(result.findings) else flags.INTERRUPTED)
