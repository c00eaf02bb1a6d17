"""Finds the challenger: the best settings that could take the place of the user's own.

Only settings whose data was checked can challenge. One line of a script may build several loaders, which must
all take the same keywords. So the functions here take a `line`, which is the list of those loaders. Their
challenger suits every one of them, and gives the shortest total of their runs.

Keywords come first: settings with remedies can challenge only if they beat every safe setting with less code,
by the margin that search/code_price.py sets.
"""

import logging
import math
from collections.abc import Sequence

from loadertune.remedies import wraps
from loadertune.results import Estimate, Settings
from loadertune.search import code_price, tolerance
from loadertune.search.choice import choose
from loadertune.search.code_price import Run, is_plain
from loadertune.search.planning.candidates import Candidates
from loadertune.search.space import Filter, anything
from loadertune.supervisor.loader_tuning import LoaderTuning

logger = logging.getLogger(__name__)

Loaders = Sequence[LoaderTuning]  # These are the loaders that one call builds. A TARGET is a line with one.
_MOST_SHARED_CHECKS = 4
# Where workers take cores from a step that runs on the CPU, the stand-in step can misjudge their gain by
# this ratio. It has promised 1.38 times where the real steps gave 0.94.
STAND_IN_ERROR = 1.5


def challenger_of(line: Loaders) -> Settings | None:
    """Returns the best settings that passed the data checks, to set against the user's own, or None.

    `line` has the loaders that one DataLoader call builds, which must all take the same settings. Settings
    with remedies (extra code) qualify only if they gain enough to justify that code. For a single loader, the
    result may be the user's own settings.
    """
    on_real_steps = _real_estimates(line)
    rivals = _runs_of_rivals(line, on_real_steps)

    def earns_its_code(settings: Settings) -> bool:
        """Returns True if the settings need no extra code, or beat all those with less code by enough."""
        if is_plain(settings):
            return True
        run = _whole_run(settings, line, on_real_steps)
        return code_price.earns_its_code(settings, run, rivals)

    return _best(line, earns_its_code)


def best_keywords_of(line: Loaders) -> Settings | None:
    """Returns the best safe settings that need no extra code, or None if there are none.

    `line` has the loaders that one DataLoader call builds, which must all take the same settings. The result
    may be the settings that the first of them has now.
    """
    best = _best(line, is_plain)
    if not may_stay(line):
        if best is None and not _real_estimates(line) and suits_all(Settings(), line):
            return Settings()  # The decision falls back on these.
        return best
    own = line[0].baseline
    if best is None:
        return own
    if line[0].runner.forecast is None:
        return best
    on_real_steps = _real_estimates(line)
    return min(own, best, key=lambda settings: _whole_run(settings, line, on_real_steps).seconds)


def settings_of_each(settings: Settings, line: Loaders) -> dict[LoaderTuning, Settings]:
    """Returns the settings that each loader would have if `settings` were the answer for all of them.

    `line` has the loaders that one DataLoader call builds. The first loader's own settings are a special
    case. If they are allowed, they mean that nothing changes, so every loader keeps its own.
    """
    if settings == line[0].baseline and may_stay(line):
        return {loader: loader.baseline for loader in line}
    return dict.fromkeys(line, settings)


def code_is_a_close_call(line: Loaders) -> bool:
    """Returns True if more timings in the script's loop could change whether extra code is recommended.

    `line` has the loaders that one DataLoader call builds. The first of them holds the timings so far.
    """
    race = line[0].race
    on_real_steps = _real_estimates(line)
    if race is None or not on_real_steps:
        return False
    rivals = _runs_of_rivals(line, on_real_steps)
    rival = code_price.closest_rival(race.challenger, rivals)
    if rival is None:
        return False
    return code_price.is_a_close_call(rivals[race.challenger], rivals[rival])


def _runs_of_rivals(line: Loaders, on_real_steps: dict[Settings, Estimate]) -> dict[Settings, Run]:
    """Returns the whole run's time with each of the safe settings that extra code may have to beat.

    `line` has the loaders that one DataLoader call builds. `on_real_steps` has the first one's runs as timed
    in the script's own training loop, if they were.
    """
    return {settings: _whole_run(settings, line, on_real_steps) for settings in _rivals_of_code(line)}


def _best(line: Loaders, only: Filter) -> Settings | None:
    """Returns the best settings that pass `only` and whose data was checked, or None if there are none.

    They must suit all of `line`, the loaders that one DataLoader call builds. Timings in the script's own
    training loop decide if there are any. Otherwise the search's trials and predictions do.
    """
    race = line[0].race
    if race and _real_estimates(line):
        raced = [settings for settings in race.able if only(settings) and suits_all(settings, line)]
        if not raced:
            return None
        return race.best_of(raced)
    if len(line) == 1:
        return _best_for_one(line[0], only)
    candidates = [settings for settings in _checked_candidates(line) if only(settings)]
    return _best_in_sum(candidates, line)


def _real_estimates(line: Loaders) -> dict[Settings, Estimate]:
    """Returns the first loader's run with each setting, as timed on the script's own training steps.

    `line` has the loaders that one DataLoader call builds. The result is empty if there are no such timings,
    or if the settings that won them are ruled out for any of those loaders.
    """
    race = line[0].race
    if race is None or not suits_all(race.challenger, line):
        return {}
    return race.real_estimates()


def _rivals_of_code(line: Loaders) -> list[Settings]:
    """Returns the safe settings that any with more extra code must beat in order to be recommended.

    They suit all of `line`, the loaders that one DataLoader call builds.
    """
    first = line[0]
    if any(loader.runner.forecast is None for loader in line):
        return []
    if first.race and _real_estimates(line):
        # Figures from a stand-in step do not compare with these.
        rivals = [settings for settings in first.race.able if suits_all(settings, line)]
    elif len(line) == 1:
        rivals = [estimate.settings for estimate in _timed_and_checked(first)]
    else:
        rivals = _checked_candidates(line)
    keywords = best_keywords_of(line)
    if keywords:
        rivals.append(keywords)
    return rivals


def _whole_run(settings: Settings, line: Loaders, on_real_steps: dict[Settings, Estimate]) -> Run:
    """Returns the whole run's time if all the loaders of one DataLoader call took these settings.

    The first loader's part comes from `on_real_steps`, where it was timed in the script's own training loop.
    The rest is estimated from the search's trials.
    """
    first = line[0]
    estimates = []
    for loader, its_settings in settings_of_each(settings, line).items():
        forecast = loader.runner.forecast
        if loader is first and settings in on_real_steps:
            estimates.append(on_real_steps[settings])
        elif forecast:
            estimates.append(forecast.estimate(its_settings))
    return code_price.run_of(estimates, first.other_seconds)


def check_the_shared_challenger(line: Loaders) -> None:
    """Checks the data of each loader that one DataLoader call builds, with the best settings for all.

    Each loader was searched alone, so those settings may not have been checked with each. If they need extra
    code, the best plain keywords are checked too.
    """
    best = _check_the_best_in_sum(line, anything)
    if best and not is_plain(best):
        _check_the_best_in_sum(line, is_plain)


def _check_the_best_in_sum(line: Loaders, only: Filter) -> Settings | None:
    """Returns the settings with the shortest total run that pass `only` and the data checks, or None.

    The checks run on each of `line`, the loaders that one DataLoader call builds. A failed check rules its
    settings out, and the next best are then checked, a few times at most.
    """
    for _ in range(_MOST_SHARED_CHECKS):
        candidates = [settings for settings in _shared_candidates(line) if only(settings)]
        best = _best_in_sum(candidates, line)
        if best is None:
            return None
        logger.debug("The best for all the loaders of the line would be %s.", best)
        if all(loader.check_late(best) for loader in line) and suits_all(best, line):
            return best
    return None


def may_stay(line: Loaders) -> bool:
    """Returns True if each of these loaders may keep its present settings, since nothing rules them out."""
    return all(loader.allows(loader.baseline) for loader in line)


def total_seconds(line: Loaders, settings: Settings | None = None) -> float:
    """Returns the sum of these loaders' estimated runs, with `settings` or else with their own."""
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


def _timed_and_checked(loader: LoaderTuning) -> list[Estimate]:
    """Returns the estimates of the settings that were timed and data-checked, and are not ruled out."""
    eligible = loader.runner.eligible()
    return [estimate for estimate in eligible if loader.was_checked(estimate.settings, was_timed=True)]


def _best_for_one(loader: LoaderTuning, only: Filter) -> Settings | None:
    """Returns a single loader's best settings that pass `only` and whose data was checked, or None.

    Settings that were timed are preferred. A prediction must beat them by more than its own error.
    """
    runner = loader.runner
    forecast = runner.forecast
    if forecast is None:
        return None
    timed = [estimate for estimate in _timed_and_checked(loader) if only(estimate.settings)]
    race = loader.race
    has_raced = race is not None and race.has_a_favourite and bool(race.turns)
    if race and has_raced and any(estimate.settings == race.contenders[0] for estimate in timed):
        return race.contenders[0]  # A rival that now looks faster has had only a single, maybe lucky, trial.
    best = choose(timed, runner.space)
    best_settings = None
    seconds_to_beat = math.inf
    if best:
        best_settings = best.settings
        seconds_to_beat = best.projected_seconds

    failed = runner.log.failed
    workers_failed = any(settings.num_workers > 0 for settings in failed)
    if workers_failed or (failed and not timed):
        # A trial failed that the model expected to work, so predictions are not trusted.
        return best_settings

    def may_be_predicted(settings: Settings) -> bool:
        """Returns True if the settings could be recommended without a trial of their own."""
        return only(settings) and loader.was_checked(settings) and loader.allows(settings)

    leader = Candidates(forecast, runner.space, may_be_predicted).leader()
    if leader and leader.projected_seconds * forecast.tolerance.predicted_tie < seconds_to_beat:
        return leader.settings
    return best_settings


def _checked_candidates(line: Loaders) -> list[Settings]:
    """Returns the settings that passed the data checks for every loader that one DataLoader call builds."""
    checked = []
    for settings in _shared_candidates(line):
        if all(loader.was_checked(settings) for loader in line):
            checked.append(settings)
    return checked


def _shared_candidates(line: Loaders) -> list[Settings]:
    """Returns the settings worth considering that all the loaders of one DataLoader call may take.

    They are no workers, whatever was timed for any loader, and each loader's predicted best with workers.
    """

    def is_eligible(settings: Settings) -> bool:
        return suits_all(settings, line)

    def is_plain_and_eligible(settings: Settings) -> bool:
        return is_plain(settings) and is_eligible(settings)

    candidates = [Settings()]
    for loader in line:
        forecast = loader.runner.forecast
        if forecast:
            candidates += forecast.measured
            leaders = Candidates(forecast, loader.runner.space, is_eligible).with_workers()
            leaders += Candidates(forecast, loader.runner.space, is_plain_and_eligible).with_workers()
            candidates += [leader.settings for leader in leaders]
    without_repeats = dict.fromkeys(candidates)
    return [settings for settings in without_repeats if is_eligible(settings)]


def suits_all(settings: Settings, line: Loaders) -> bool:
    """Returns True if all the loaders that one DataLoader call builds may take these same settings."""
    if wraps(settings) and len(line) > 1:
        return False  # A wrapper is checked for one dataset.
    worker_inits = {loader.workload.worker_init for loader in line}
    if settings.remedies and len(worker_inits) > 1:
        return False  # A remedy's worker_init_fn could call only one of them.
    return all(loader.allows(settings) for loader in line)


def _best_in_sum(candidates: list[Settings], line: Loaders) -> Settings | None:
    """Returns the simplest of the candidates that give the shortest total run of these loaders.

    It returns None if the loaders may keep their own settings, and no candidate is noticeably faster.
    """
    if not candidates:
        return None
    seconds = {settings: total_seconds(line, settings) for settings in candidates}
    longest = tolerance.SAME_PREDICTION * min(seconds.values())
    if may_stay(line):
        longest = min(longest, total_seconds(line) / tolerance.LEAST_GAIN)
    good = [settings for settings in candidates if seconds[settings] <= longest]
    return min(good, key=lambda settings: (len(settings.remedies), settings.num_workers), default=None)
