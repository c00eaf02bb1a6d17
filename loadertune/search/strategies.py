"""Predict, then confirm: spends the budget on the planner's proposals."""

import functools
from collections.abc import Callable, Iterator

from loadertune.remedies import cached_share
from loadertune.results import Settings
from loadertune.search import calibrating
from loadertune.search.bench import Filter, anything
from loadertune.search.choice import fastest
from loadertune.search.planner import Planner, Proposal
from loadertune.search.runner import TrialRunner

SEARCH_RESERVE = 0.3  # of the budget, that optional trials leave for the last check and the race
_MOST_MEASUREMENTS = 48  # a landscape that takes more is only noise
_HOPELESS = 1.5


def proposals(runner: TrialRunner) -> Iterator[Proposal]:
    log, allows = runner.log, runner.constraints.allows
    if forecast := runner.forecast:
        yield from Planner(log, forecast, runner.space, allows).proposals()
        return
    some_workers = (Settings(1, context, p) for context in runner.space.contexts for p in (False, True))
    for settings in (log.workload.baseline, Settings(), *some_workers):
        if allows(settings) and not log.was_searched(settings):
            yield Proposal(settings, "load a first batch")


def search(runner: TrialRunner, only: Filter = anything) -> None:
    """May be called again once more settings have been ruled out."""
    for _ in range(_MOST_MEASUREMENTS):
        if not any(
            _measure_if_affordable(runner, proposal)
            for proposal in proposals(runner)
            if only(proposal.settings)
        ):
            return


def _measure_if_affordable(runner: TrialRunner, proposal: Proposal) -> bool:
    budget, (seconds, measure) = runner.budget, _next_measurement(runner, proposal.settings)
    if proposal.why and budget.could_fit(seconds):
        budget.make_room(seconds, proposal.why)
    elif not budget.fits(seconds, SEARCH_RESERVE):
        return False
    measure()
    return True


def _next_measurement(runner: TrialRunner, settings: Settings) -> tuple[float, Callable[[], None]]:
    """With its cost. A cheap one goes first if it may show that the trial would be wasted."""
    if settings != runner.log.workload.baseline and runner.forecast:
        if calibrating.needs_its_start_measured(runner, settings):
            measure = functools.partial(calibrating.measure_a_start, runner, settings)
            return (calibrating.start_cost(runner, settings), measure)
        if (seconds := calibrating.small_batches_cost(runner, settings)) is not None:
            return (seconds, functools.partial(calibrating.measure_small_batches, runner, settings))
    return (runner.cost(settings), functools.partial(time_it, runner, settings))


def time_it(runner: TrialRunner, settings: Settings) -> None:
    runner.measure(settings, "search", _hopeless_batch_seconds(runner, settings))


def _hopeless_batch_seconds(runner: TrialRunner, settings: Settings) -> float | None:
    workload, forecast = runner.log.workload, runner.forecast
    is_reference = not settings.num_workers or settings == workload.baseline
    caches = workload.cache or workload.shared_cache or cached_share(settings, workload)
    if forecast is None or is_reference or caches:
        return None  # a cache makes later epochs faster
    best = fastest(e for e in forecast.measured.values() if runner.constraints.allows(e.settings))
    return _HOPELESS * best.projected_seconds / (workload.epochs * workload.batches) if best else None
