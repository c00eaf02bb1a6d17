"""Runs a tuning or a check on a script, with the user's files protected from it.

The script runs once to find its loaders. The job then works on those loaders, and last the user is told what
became of the files that the script wrote.
"""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from loadertune.errors import LoadertuneError, Unsupported
from loadertune.options import Options
from loadertune.privacy import scrub, secrets_of
from loadertune.protocol.found import FailedLoader, FoundLoaders
from loadertune.protocol.messages import FindLoaders, UserError
from loadertune.results import Failure, Finding, Result
from loadertune.script import blame, trackers
from loadertune.script.files import statements
from loadertune.script.files.inventory import Inventory
from loadertune.script.job import ScriptJob
from loadertune.script.launcher import ScriptLauncher
from loadertune.search.backend import Listener
from loadertune.supervisor.environment import Environment
from loadertune.supervisor.processes.launcher import Launcher, RankLost, answer_or_raise
from loadertune.supervisor.processes.output import Echo
from loadertune.supervisor.start import JobFunction
from loadertune.target import Script
from loadertune.units import listed

if TYPE_CHECKING:
    from loadertune.supervisor.processes.ranks.group import Group

T = TypeVar("T")
# The trial process keeps its own deadline. We wait this much longer, in case native code holds it up.
_GRACE_SECONDS = 60.0


class LoaderFailed(LoadertuneError):
    """The script's first run ended because one of its own loaders gave no batch."""

    def __init__(self, message: str, failed: FailedLoader) -> None:
        super().__init__(message)
        self.failed = failed


def run(options: Options, listener: Listener, echo: Echo | None, group: "Group | None") -> Result | None:
    """Tune a script's loaders, as `loadertune run` does. In a group of ranks, only rank 0 gets a result."""
    done = with_files_protected(_tune, options, listener, echo, group)
    if done is None:
        return None
    result, about_files = done
    return replace(result, findings=(*result.findings, *about_files))


def with_files_protected(
    job: Callable[[Options, Listener, Launcher, ScriptLauncher], T],
    options: Options,
    listener: Listener,
    echo: Echo | None,
    group: "Group | None",
) -> tuple[T, list[Finding]] | None:
    """Run `job` while the user's files are protected from the script.

    Return the job's outcome, and findings that say what became of the files. Ranks other than 0 only start
    processes for rank 0, and get None. The job is given two launchers: one that starts a trial process on
    every rank, and this rank's own.
    """
    script = options.target
    assert isinstance(script, Script)
    with contextlib.ExitStack() as stack:
        local, launcher = stack.enter_context(_launchers(script, echo, group))
        if launcher is None:
            return None
        protection = local.files.protection
        if script.isolates and protection.plan.fence == "none":
            raise LoadertuneError(statements.NEEDS_CONSENT)
        listener.warn(_announcement(script, local))
        local.input.tell = listener.warn
        our_paths = [str(path.resolve()) for path in (local.folder, options.study) if path]
        inventory = Inventory(protection.named, ignored=[*our_paths, *local.run_folders])

        def close_and_report_files() -> list[Finding]:
            """Stop the script's processes, and return findings on what became of the files that it wrote."""
            stack.close()
            secrets = secrets_of([script], os.environ)
            findings = statements.afterwards(inventory, local.files.discarded, local.files.downloads)
            return [replace(finding, message=scrub(finding.message, secrets)) for finding in findings]

        try:
            outcome = job(options, listener, launcher, local)
        except LoadertuneError as error:
            paragraphs = [str(error)]
            refusals = local.files.about_refusals(str(error))
            if refusals:
                paragraphs.append(scrub(refusals, secrets_of([script], os.environ)))
            paragraphs += [finding.message for finding in close_and_report_files()]
            raise LoadertuneError("\n".join(paragraphs), error.exit_code) from None
        return outcome, close_and_report_files()


@contextlib.contextmanager
def _launchers(
    script: Script, echo: Echo | None, group: "Group | None"
) -> Iterator[tuple[ScriptLauncher, Launcher | None]]:
    """Yield this rank's own launcher, and one that starts a process on every rank.

    The second is None on ranks other than 0. Without a group of ranks, both are the same launcher.
    """
    if group is None:
        with contextlib.closing(ScriptLauncher(script, echo)) as local:
            yield local, local
        return
    # These import torch, which a single process does without.
    from loadertune.supervisor.processes.ranks.group import node_of_this_rank
    from loadertune.supervisor.processes.ranks.launcher import rank_launcher

    local = ScriptLauncher(script, echo, node_of_this_rank(), group.exchange)
    with rank_launcher(group, local) as launcher:
        yield local, launcher


def _announcement(script: Script, launcher: ScriptLauncher) -> str:
    """Return the warning that the script will really run, and how the user's files are protected."""
    steps = "a few steps" if script.measures_step else "no step"
    return (
        f"{script.name} will really run: its set-up several times, and {steps}. Trackers are off"
        f" ({listed(trackers.NAMES, most=2)}). {statements.beforehand(launcher.files.protection)}"
    )


def _tune(options: Options, listener: Listener, launcher: Launcher, local: ScriptLauncher) -> Result:
    """Run the script once to find its loaders, and then tune them."""
    assert isinstance(options.target, Script)
    script = replace(options.target, found=find_loaders(options.target, listener, launcher))
    return on_found_loaders(ScriptJob.run, replace(options, target=script), listener, launcher, local)


def on_found_loaders(
    job: JobFunction[T], options: Options, listener: Listener, launcher: Launcher, local: ScriptLauncher
) -> T:
    """Run the job on a script whose loaders have been found, and try once more if a cache broke it.

    Files from the script's first run that look like a cache are given to its later runs. If the job fails and
    there were such files, they may be the cause, so the job runs again without them.
    """
    try:
        return job(options, listener, Environment(launcher))
    except (RankLost, Unsupported):
        raise
    except LoadertuneError:
        if not local.files.forget_caches():
            raise
    listener.doing("Starting again, without the files that looked like a cache")
    return job(options, listener, Environment(launcher))


def _first_run(launcher: Launcher, request: FindLoaders) -> blame.Outcome:
    """Run the script in a new process until its DataLoaders are found, and return them or the failure."""
    process = launcher.start(file_system_sharing=False)
    deadline = time.monotonic() + request.script.deadline_seconds + _GRACE_SECONDS
    answer = process.ask(request, deadline)
    process.stop()
    return answer


def find_loaders(script: Script, listener: Listener, launcher: Launcher) -> FoundLoaders:
    """Run the script to find its loaders, or raise an error that says why that failed.

    It is run again if it wanted to restart itself with other environment variables, or if it may have failed
    only because we ended one of its loops over a loader early to save time.
    """
    if script.measures_step:
        listener.doing(f"Running {script.name} up to its first steps")
    else:
        listener.doing(f"Running {script.name}")
    run_once = functools.partial(_first_run, launcher)
    if isinstance(launcher, ScriptLauncher):
        answer = blame.run_and_explain(FindLoaders(script), run_once, listener)
    else:
        # With several ranks nobody is blamed, since one may fail just because another was stopped.
        answer = run_once(FindLoaders(script))
    if isinstance(answer, UserError) and isinstance(launcher, ScriptLauncher):
        is_the_first_restart = not launcher.scripts_variables
        if answer.restarts_with and is_the_first_restart:
            launcher.scripts_variables = answer.restarts_with
            return find_loaders(script, listener, launcher)
    if isinstance(answer, UserError) and answer.follows_a_cut:
        return find_loaders(replace(script, needs_whole_passes=True), listener, launcher)
    if isinstance(answer, Failure) and answer.code == "out-of-time":
        answer = replace(answer, message="--deadline passed")
    if isinstance(answer, UserError) and answer.failed_loader:
        raise LoaderFailed(answer.message, answer.failed_loader)
    return answer_or_raise(answer, f"While running {script.name}")
