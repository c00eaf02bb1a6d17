"""Finds the challenger: the best settings that could take the place of the user's own.

Only settings whose data was checked can challenge. One line of a script may build several loaders, which must
all take the same keywords. Their challenger is the fastest in sum that suits every one of them.
"""

import logging
import math
from collections.abc import Sequence

from loadertune.remedies import wraps
from loadertune.results import Settings
from loadertune.search import tolerance
from loadertune.search.choice import choose
from loadertune.search.planning.candidates import Candidates
from loadertune.supervisor.loader_tuning import LoaderTuning

logger = logging.getLogger(__name__)

Loaders = Sequence[LoaderTuning]  # These are the loaders that one call builds. A TARGET is a line with one.
_MOST_SHARED_CHECKS = 4
# Where workers take cores from a step that runs on the CPU, the stand-in step can misjudge their gain by
# this ratio. It has promised 1.38 times where the real steps gave 0.94.
STAND_IN_ERROR = 1.5


def challenger_of(line: Loaders) -> Settings | None:
    """Returns None if nothing can challenge. For one loader, it may return the user's own settings."""
    race = line[0].race
    if race and race.real_estimates() and suits_all(race.challenger, line):
        return race.challenger
    if len(line) == 1:
        return _best_for_one(line[0])
    checked = []
    for settings in _shared_candidates(line):
        if all(loader.was_checked(settings) for loader in line):
            checked.append(settings)
    return _best_in_sum(checked, line)


def check_the_shared_challenger(line: Loaders) -> None:
    """Each loader was searched alone, so the best for all of them may not have been checked with each."""
    for _ in range(_MOST_SHARED_CHECKS):
        best = _best_in_sum(_shared_candidates(line), line)
        if best is None:
            return
        logger.debug("The best for all the loaders of the line would be %s.", best)
        if all(loader.check_late(best) for loader in line) and suits_all(best, line):
            return


def may_stay(line: Loaders) -> bool:
    """Returns True if nothing rules out the settings that the loaders have now."""
    return all(loader.allows(loader.baseline) for loader in line)


def total_seconds(line: Loaders, settings: Settings | None = None) -> float:
    """Returns the sum of the loaders' runs, with these settings or else with their own."""
    seconds = 0.0
    for loader in line:
        if loader.runner.forecast:
            seconds += loader.runner.forecast.seconds(settings or loader.baseline)
    return seconds


def competes_with_the_step(settings: Settings, loader: LoaderTuning) -> bool:
    """Returns True if the workers and the training step both need cores, and there are too few for both."""
    assert loader.runner.forecast
    cost = loader.runner.forecast.model.costs.cold
    step_cores = loader.workload.step_cores
    loading_computes = cost.cpu > cost.seconds / 2
    step_computes = step_cores > 0.5
    cores_are_short = step_cores + settings.num_workers > loader.runner.space.cpus
    return loading_computes and step_computes and cores_are_short


def _best_for_one(loader: LoaderTuning) -> Settings | None:
    """Prefers settings that were timed. A prediction must beat them by more than its own error."""
    runner = loader.runner
    forecast = runner.forecast
    if forecast is None:
        return None
    timed = [
        estimate for estimate in runner.eligible() if loader.was_checked(estimate.settings, was_timed=True)
    ]
    race = loader.race
    has_raced = race is not None and race.has_a_favourite and bool(race.turns)
    if race and has_raced and any(estimate.settings == race.contenders[0] for estimate in timed):
        return race.contenders[0]  # A rival that now looks faster has had only a single, maybe lucky, trial.
    best = choose(timed, runner.space)
    best_settings = best.settings if best else None

    failed = runner.log.failed
    workers_failed = any(settings.num_workers > 0 for settings in failed)
    if workers_failed or (failed and not timed):
        return (
            best_settings  # A trial failed that the model expected to work, so predictions are not trusted.
        )

    def may_be_predicted(settings: Settings) -> bool:
        return loader.was_checked(settings) and loader.allows(settings)

    leader = Candidates(forecast, runner.space, may_be_predicted).leader()
    seconds_to_beat = best.projected_seconds if best else math.inf
    if leader and leader.projected_seconds * forecast.tolerance.predicted_tie < seconds_to_beat:
        return leader.settings
    return best_settings


def _shared_candidates(line: Loaders) -> list[Settings]:
    def is_eligible(settings: Settings) -> bool:
        return suits_all(settings, line)

    candidates = [Settings()]
    for loader in line:
        forecast = loader.runner.forecast
        if forecast:
            candidates += forecast.measured
            leaders = Candidates(forecast, loader.runner.space, is_eligible).with_workers()
            candidates += [leader.settings for leader in leaders]
    return [settings for settings in dict.fromkeys(candidates) if is_eligible(settings)]


def suits_all(settings: Settings, line: Loaders) -> bool:
    """Returns True if every loader of the line may take these settings."""
    if wraps(settings) and len(line) > 1:
        return False  # A wrapper is checked for one dataset.
    worker_inits = {loader.workload.worker_init for loader in line}
    if settings.remedies and len(worker_inits) > 1:
        return False  # A remedy's worker_init_fn could call only one of them.
    return all(loader.allows(settings) for loader in line)


def _best_in_sum(candidates: list[Settings], line: Loaders) -> Settings | None:
    """Returns the simplest of the fastest, or None if the line had better stay as it is."""
    if not candidates:
        return None
    seconds = {settings: total_seconds(line, settings) for settings in candidates}
    longest = tolerance.SAME_PREDICTION * min(seconds.values())
    if may_stay(line):
        longest = min(longest, total_seconds(line) / tolerance.LEAST_GAIN)
    good = [settings for settings in candidates if seconds[settings] <= longest]
    return min(good, key=lambda settings: (len(settings.remedies), settings.num_workers), default=None)
