"""The command `check`, which tests the data under the user's present settings."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from loadertune.cli import flags, scripts
from loadertune.cli.help_text import PlainCommand
from loadertune.cli.printing import print_check
from loadertune.debug import log_to_stderr
from loadertune.errors import LoadertuneError, Unsupported
from loadertune.options import CHECK_OPTIONS, RUN, SEARCH, Options, flag_of, parse_options
from loadertune.report import files, terminal
from loadertune.report.progress import Progress
from loadertune.results.checkup import CheckResult, Outcome
from loadertune.target import Script
from loadertune.units import listed

_EXIT_STATUSES: dict[Outcome, int] = {"passed": 0, "problem": 3, "unverified": 4}
_PANEL = "What to check"
_ONLY_FOR_A_TARGET = ("batch_size", "collate_fn", "shuffle")
# If one of these follows a script's name, the user may well have meant it for loadertune.
_EASILY_MISPLACED = ("--workers", "--allow", "--like", "--ranks", "--output")


class CheckCommand(PlainCommand):
    """Lets loadertune's options follow a TARGET, while all that follows a script's name is the script's."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse the command line of `check`, where all that follows a script's name belongs to the script.

        After a dataset's name, our own options are still allowed. So a first pass only finds out which of the
        two is named.
        """
        ctx.allow_interspersed_args = False
        parser = self.make_parser(ctx)
        first_reading, _, _ = parser.parse_args(list(args))
        words = first_reading.get("words")
        if isinstance(words, tuple | list) and words:
            is_module = first_reading.get("module") is True
            ctx.allow_interspersed_args = not _is_a_script(words[0], is_module)
        return super().parse_args(ctx, args)


def _is_a_script(name: str, is_module: bool) -> bool:
    """Return True if the first argument of `check` names a script, and not a dataset as module:name."""
    return is_module or name.endswith(".py") or os.path.isfile(name)


@flags.taking_options(
    CHECK_OPTIONS,
    panels={SEARCH: _PANEL},
    batch_size="The batch size for a bare dataset; 32 by default.",
    epochs="The length of your run; by default 10, or a script's own.",
    step_time="Assume a step this long, and run none of a script's.",
    like="Check under macos or windows rules.",
    budget="The most time to spend on one loader. More time may verify an unverified one.",
    allow="Accept a finding, or `unverified`.",
)
def check(
    words: Annotated[
        list[str],
        flags.argument(
            "TARGET | SCRIPT [ARGS]",
            "A Dataset or a DataLoader as module:name, or what you would give to python. Put loadertune's"
            " options before a script's name.",
        ),
    ],
    workers: Annotated[
        int | None,
        flags.option("--workers", "Check this many workers in place of your own count.", _PANEL, "N"),
    ] = None,
    module: scripts.IsModule = False,
    loader: Annotated[
        str | None, flags.option("--loader", "Check only this one of a script's loaders.", RUN, "N|FILE:LINE")
    ] = None,
    deadline: scripts.Deadline = None,
    no_isolation: scripts.NoIsolation = False,
    *,
    given: dict[str, Any],
    output: flags.Output = None,
    details: Annotated[bool, flags.option("--details", "Also show every note.", flags.OUTPUT)] = False,
    verbose: flags.Verbose = False,
    debug: flags.Debug = False,
) -> None:
    """Test whether your present settings deliver your data, and time nothing.

    Exits with 0 if they do, 3 for a problem, and 4 if that could not be verified.
    """
    if debug:
        log_to_stderr()
    if _is_a_script(words[0], module):
        flags_for_a_target = [flag_of(name) for name in _ONLY_FOR_A_TARGET if name in given]
        _refuse(flags_for_a_target, "a TARGET")
        script = scripts.script_of("check", words, module, loader, deadline, no_isolation, given)
        options = parse_options(script, workers, **given)
        flags.check_outputs({"--output": output}, Path(script.name))
        _point_out_misplaced_options(script)
    else:
        options = parse_options(_the_target(words), workers, **given)
        script_options = {"--loader": loader, "--deadline": deadline, "--no-isolation": no_isolation}
        flags_for_a_script = [flag for flag, value in script_options.items() if value]
        _refuse(flags_for_a_script, "a script")
        flags.check_outputs({"--output": output})

    launched = flags.launched_ranks()
    if launched and "ranks" in given:
        raise LoadertuneError("Under torchrun, drop --ranks: its --nproc-per-node sets them.")
    try:
        result = _check(options, launched, verbose)
    except LoadertuneError as error:
        # An unsupported loader or a lost rank is neither a wrong call nor a problem with the data.
        if isinstance(error, Unsupported) or error.exit_code == 1:
            raise LoadertuneError(str(error), _EXIT_STATUSES["unverified"]) from None
        raise
    if result is None:
        return
    # The file is saved even if standard output is a closed pipe.
    with contextlib.ExitStack() as afterwards:
        if output:
            afterwards.callback(files.save, result, output)
        print_check(result, details)
    raise typer.Exit(_EXIT_STATUSES[result.outcome])


def _the_target(words: list[str]) -> str:
    """Return the module:name of the dataset or loader to check. Raise unless that is the only argument."""
    target, *more = words
    if ":" not in target:
        raise LoadertuneError(
            f"{target!r} is neither a TARGET nor a file. Name one of these:\n"
            "  loadertune check my_data:make_loader\n"
            "  loadertune check train.py --lr 0.1\n"
            "  loadertune check -m my_package.train --lr 0.1"
        )
    if more:
        raise LoadertuneError(
            f"`check` takes one TARGET, and {more[0]!r} follows it. Quote a TARGET that has spaces in it."
        )
    return target


def _refuse(given_flags: list[str], what_takes_them: str) -> None:
    """Raise if the user gave any flag that does not apply to what is being checked.

    `what_takes_them` is "a script" or "a TARGET", which is a dataset or a loader that is named as
    module:name.
    """
    if given_flags:
        raise LoadertuneError(f"Only {what_takes_them} takes {listed(given_flags)}. Drop that.")


def _point_out_misplaced_options(script: Script) -> None:
    """Warn if the script's arguments include options that were probably meant for loadertune."""
    names = {argument.partition("=")[0] for argument in script.arguments}
    misplaced = [flag for flag in _EASILY_MISPLACED if flag in names]
    if misplaced:
        text = f"{script.name} is given {listed(misplaced)}. Options for loadertune go before its name."
        terminal.say(terminal.stderr_console(), text, "yellow")


def _check(options: Options, launched_ranks: int | None, verbose: bool) -> CheckResult | None:
    """Run the data checks on a script, a dataset or a loader, and show their progress.

    `launched_ranks` is the number of ranks that torchrun has started, if it has. Every rank but 0 then gets
    None.
    """
    # These are imported late to keep --help quick.
    from loadertune.checkup.script import check_script
    from loadertune.checkup.target import check_target
    from loadertune.supervisor import start

    is_a_script = isinstance(options.target, Script)
    group = None
    if launched_ranks and (is_a_script or launched_ranks > 1):
        from loadertune.supervisor.processes.ranks.group import Group

        group = Group()
        options = replace(options, ranks=launched_ranks)
    console = None
    if group is None or group.rank == 0:
        console = terminal.stderr_console()

    with Progress(console, verbose, has_a_best_so_far=False) as listener:
        echo = listener.echo
        if is_a_script and group is None and options.ranks > 1:
            return start.on_ranks(check_script, options, listener, echo)
        if is_a_script:
            return check_script(options, listener, echo, group)
        if group:
            return start.run_as_a_rank(check_target, options, listener, echo, group)
        return start.run_here(check_target, options, listener, echo)
