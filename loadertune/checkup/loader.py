"""Builds one loader, chooses the settings to check, and has the data checks read with them."""

import logging
from dataclasses import replace

from loadertune.checkup import verdict
from loadertune.findings import table
from loadertune.options import Options
from loadertune.results import Finding, Settings, Workload
from loadertune.results.checkup import CheckedLoader, SettingsFrom
from loadertune.search.backend import Listener
from loadertune.search.runner import TrialRunner
from loadertune.supervisor.environment import Environment
from loadertune.supervisor.setup import prepare

logger = logging.getLogger(__name__)

# A bare dataset has no workers to check. Two are the fewest that can disagree with each other.
_EXAMPLE_WORKERS = 2
# Loading that gives nothing for this share of the budget counts as hung.
PATIENCE = 0.5


def check_loader(options: Options, listener: Listener, environment: Environment) -> CheckedLoader:
    """Builds one loader, tests whether its settings deliver the right data, and returns the verdict.

    The settings are the user's own, or those with the count from --workers. Nothing is read if it is unsafe
    even to start those workers.
    """
    # No batch is copied to a device, so a GPU that is training is left alone.
    prepared = prepare(replace(options, device="cpu", remedies=False), listener, environment)
    runner = prepared.runner
    settings, settings_from = _settings_to_check(runner.log.workload, options.workers)
    # A `worker_init_fn` may set the data up. Under --workers 0, only the user's workers can show that.
    needs_own_workers = settings.num_workers == 0 and runner.log.workload.has_worker_init
    if settings_from != "own" and not needs_own_workers:
        _treat_as_the_users_own(settings, runner)

    to_read_with = runner.log.workload.baseline
    objection = _objection_to_starting(to_read_with, runner)
    runner.budget.resume()
    try:
        if objection:
            logger.debug("Nothing is read with %s, because of the finding %s.", settings, objection.code)
        else:
            prepared.checks.verify_alone(to_read_with, PATIENCE * runner.budget.base)
    finally:
        prepared.pool.close()
    return verdict.on_loader(prepared, settings, settings_from, objection)


def _settings_to_check(workload: Workload, workers: int | None) -> tuple[Settings, SettingsFrom]:
    """Returns the settings to check, and where they come from. `workers` is the value of --workers.

    They are the loader's own settings, unless another count was asked for. A bare dataset gets two workers.
    """
    own = workload.own_settings
    if own is not None and workers in (None, own.num_workers):
        return own, "own"
    if workers is None:
        return _with_workers(_EXAMPLE_WORKERS, workload), "example"
    return _with_workers(workers, workload), "asked"


def _with_workers(workers: int, workload: Workload) -> Settings:
    """Returns the settings that the loader would have if only its `num_workers` were changed."""
    own = workload.baseline
    if own.num_workers > 0:
        return own.but(num_workers=workers)
    context = workload.default_context_of(Settings(workers, workload.default_context))
    return own.but(
        num_workers=workers, multiprocessing_context=context, persistent_workers=workload.workers_persist
    )


def _treat_as_the_users_own(settings: Settings, runner: TrialRunner) -> None:
    """Makes the data checks treat these settings, such as those from --workers, as the user's present ones.

    A hazard that is only suspected rules out all settings but the user's own. `loadertune check` would
    otherwise report such a suspicion as a problem with the settings that it was asked to check.
    """
    workload = runner.log.workload
    runner.log.workload = workload.but(own_settings=settings, real_workers=workload.baseline.num_workers)


def _objection_to_starting(settings: Settings, runner: TrialRunner) -> Finding | None:
    """Returns the problem that makes it unsafe even to start these workers, or None if there is none.

    Workers are not started if they would garble a connection, run a script again, or exhaust memory. The
    first two are known from inspecting the dataset, as a fault in the data or one that rules out spawn and
    forkserver (`leaves_only_fork`). Limits are tested only for an IterableDataset (`stream`), which is read
    with all its workers.
    """
    for finding in runner.constraints.findings:
        kind = table.kind_of(finding)
        if finding.rules_out(settings) and (kind.is_about_data or kind.leaves_only_fork):
            return finding
    if runner.log.workload.stream:
        return runner.constraints.limit_on_one_pass(settings)
    return None  # A map-style dataset is read with two workers at most.
