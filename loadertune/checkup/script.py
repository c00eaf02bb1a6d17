"""Checks each loader of a script, under the same protection of its files as `loadertune run`.

The script's first run finds its loaders, and sees what it changes in their datasets. It then runs once more
for each loader, as far as that loader's first batch, and the data checks take the loader over.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from loadertune.checks.judging import failures
from loadertune.checkup import verdict
from loadertune.checkup.loader import PATIENCE, check_loader
from loadertune.checkup.target import result_of
from loadertune.errors import LoadertuneError
from loadertune.options import AUTO_BUDGET_SECONDS, Options
from loadertune.privacy import scrub, scrubbed_finding, secrets_of
from loadertune.protocol.found import FailedLoader, FoundLoader
from loadertune.results import Settings
from loadertune.results.checkup import CheckedLoader, CheckResult
from loadertune.script import command
from loadertune.script.launcher import ScriptLauncher
from loadertune.search.backend import Listener
from loadertune.supervisor.environment import Environment
from loadertune.supervisor.processes.launcher import Launcher, RankLost
from loadertune.supervisor.processes.output import Echo
from loadertune.target import Script

if TYPE_CHECKING:
    from loadertune.supervisor.processes.ranks.group import Group


def check_script(
    options: Options,
    listener: Listener,
    echo: Echo | None,
    group: "Group | None",
    _folder: Path | None = None,
) -> CheckResult | None:
    """Checks every loader of a script, with the user's files protected, and returns the result.

    With a `group` of ranks, only rank 0 gets a result, and the others get None. `_folder` is unused, since a
    script's launcher makes its own folder.
    """
    done = command.with_files_protected(_find_and_check, options, listener, echo, group)
    if done is None:
        return None
    loaders, about_files = done
    result = result_of(loaders, options)
    return replace(result, notes=tuple(about_files))


def _find_and_check(
    options: Options, listener: Listener, launcher: Launcher, local: ScriptLauncher
) -> list[CheckedLoader]:
    """Runs the script to find its loaders, and returns the verdict on each.

    If a loader fails in the script's own loop, only that loader is reported. If it merely gave no batch in
    time, it is checked by itself first.
    """
    assert isinstance(options.target, Script)
    script = replace(options.target, is_checked=True)
    patience_seconds = PATIENCE * (options.budget or AUTO_BUDGET_SECONDS)

    def check_those_found_by(first_run: Script) -> list[CheckedLoader]:
        """Runs the script as `first_run` says to find its loaders, and then checks each of them."""
        found = command.find_loaders(first_run, listener, launcher)
        with_loaders = replace(options, target=replace(first_run, found=found))
        return command.on_found_loaders(check_found_loaders, with_loaders, listener, launcher, local)

    try:
        return check_those_found_by(replace(script, patience_seconds=patience_seconds))
    except command.LoaderFailed as error:
        failed = error.failed
    if not failed.failure.is_unexplained_hang:
        return [_failed_in_the_script(failed, options)]

    # A whole batch may just be slow. The checks read a few samples at a time, and can tell that from a hang.
    only_that_loader = replace(script, loader=str(failed.number), measures_step=False)
    checked = check_those_found_by(only_that_loader)[0]
    if checked.outcome == "problem":
        return [checked]
    unknown = (
        f"in the script's own loop, {failed.failure.message}, so its steps and its other loaders were not"
        " seen. A larger --budget waits longer"
    )
    return [verdict.in_doubt(checked, unknown, options.allow)]


def check_found_loaders(
    options: Options, listener: Listener, environment: Environment
) -> list[CheckedLoader]:
    """Checks the data of each loader that the script's first run has found, the training loader first.

    `found.tuned` has the loaders to check, and `found.built` all that the script built. One that has workers
    but was never read is reported as unverified. So is any loader after the first whose check raises an
    error.
    """
    script = options.target
    assert isinstance(script, Script)
    assert script.found
    loaders: list[CheckedLoader] = []
    for found in script.found.tuned:
        if loaders:
            listener.doing(f"Turning to loader {found.number}, at {found.site.place}")
        try:
            loaders.append(check_loader(_options_for(found, script, options), listener, environment))
        except LoadertuneError as error:
            if not loaders or isinstance(error, RankLost):
                raise
            settings = None
            if script.found.built:
                settings = script.found.built[found.number - 1].settings
            loaders.append(_not_reached(found.site.place, settings, _cause_of(error, script), options))

    checked_numbers = {found.number for found in script.found.tuned}
    for number, built in enumerate(script.found.built, start=1):
        has_workers = built.settings is not None and built.settings.num_workers > 0
        if has_workers and number not in checked_numbers and not script.loader:
            why = "The script was stopped before it read this loader"
            loaders.append(_not_reached(built.place, built.settings, why, options))
    return loaders


def _options_for(found: FoundLoader, script: Script, options: Options) -> Options:
    """Returns the options for checking one of a script's loaders, with that loader's epochs and batches.

    If the user gave --epochs or --batches, those describe the training loader.
    """
    assert script.found
    place = script.found.tuned.index(found)
    is_training = place == 0
    epochs = found.passes or options.epochs
    if is_training and not script.reads_epochs:
        epochs = options.epochs
    batches = found.batches
    if is_training and options.batches:
        batches = options.batches
    return replace(options, target=replace(script, tuned=place), epochs=epochs, batches=batches)


def _failed_in_the_script(failed: FailedLoader, options: Options) -> CheckedLoader:
    """Returns the verdict "problem" for a loader that failed in the script's own loop.

    Credentials are removed from the error's text.
    """
    secrets = secrets_of([options.target], os.environ)
    findings = []
    for finding in failures.of_failure(failed.settings, failed.failure, fewer_worked=False):
        findings.append(scrubbed_finding(finding, [failed.failure], secrets))
    return CheckedLoader(failed.place, "problem", failed.settings, findings=tuple(findings))


def _cause_of(error: LoadertuneError, script: Script) -> str:
    """Returns the first and the last line of the error, which may hold a traceback."""
    secrets = secrets_of([script], os.environ)
    first_line, *more_lines = scrub(str(error), secrets).splitlines()
    cause = first_line
    if more_lines:
        cause += f" {more_lines[-1]}"
    return cause.rstrip(".")


def _not_reached(place: str, settings: Settings | None, why: str, options: Options) -> CheckedLoader:
    """Returns the verdict for a loader from which nothing was read, with the sentence `why` as the reason.

    It is "unverified", unless the user has accepted that with --allow.
    """
    unread = CheckedLoader(place, "unverified", settings)
    return verdict.in_doubt(unread, f"nothing was read. {why}", options.allow)
