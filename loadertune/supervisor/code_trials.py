"""Takes the trials that show whether extra code earns its place in the answer.

A sampler looks only for the fastest settings. If those have remedies, the decision also needs the best
keywords alone, and the same settings without each remedy. This module times what is missing, whichever
sampler ran, and times both sides again where the gain is near the least that code must bring.
"""

import logging

from loadertune.remedies import REMEDIES, without_speed_ups
from loadertune.results import Settings
from loadertune.search import calibrating, code_price, tolerance
from loadertune.search.choice import choose, fastest
from loadertune.search.code_price import Run, is_plain
from loadertune.search.planning.candidates import Candidates
from loadertune.search.space import Filter
from loadertune.supervisor.loader_tuning import LoaderTuning

logger = logging.getLogger(__name__)

# At most this many measurements and checks are spent on finding the best plain keywords.
_MOST_KEYWORD_STEPS = 5
_MOST_REPEATS = 3
_MOST_WINNERS = 3  # A winner that loses a remedy leaves a simpler one, whose code is weighed in turn.
_FAR_SLOWER = 1.5  # If the run is predicted to be this much slower without a remedy, no trial need show it.


def weigh_the_code(tuning: LoaderTuning, only: Filter) -> None:
    """Runs the trials that show whether the remedies of the best settings gain enough to be printed.

    It times the best plain keywords, and the best settings without each remedy. Only settings that pass
    `only` are timed. It does nothing if the search's best has no remedy.
    """
    best = tuning.runner.best_timed()
    if best is None or is_plain(best.settings):
        return
    _time_the_best_keywords(tuning, only)
    contender: Settings | None = best.settings
    for _ in range(_MOST_WINNERS):
        if contender is None or is_plain(contender):
            return
        _time_it_without_each_remedy(tuning, contender, only)
        _repeat_a_close_call(tuning, contender, only)
        winner = best_worth_its_code(tuning)
        if winner == contender:
            return
        logger.debug("The answer cannot be %s, since %s does nearly as well.", contender, winner)
        contender = winner


def best_worth_its_code(tuning: LoaderTuning) -> Settings | None:
    """Returns the best timed and eligible settings whose remedies, if any, gain enough to be printed.

    Their data may not have been checked yet. Returns None if no eligible settings were timed.
    """
    runs = _timed_runs(tuning)
    worthy = []
    for estimate in tuning.runner.eligible():
        if code_price.earns_its_code(estimate.settings, runs[estimate.settings], runs):
            worthy.append(estimate)
    best = choose(worthy, tuning.runner.space)
    if best is None:
        return None
    return best.settings


def _timed_runs(tuning: LoaderTuning) -> dict[Settings, Run]:
    """Returns the length of the whole run for each of the eligible settings that were timed."""
    runs = {}
    for estimate in tuning.runner.eligible():
        runs[estimate.settings] = code_price.run_of([estimate], tuning.other_seconds)
    return runs


def _time_the_best_keywords(tuning: LoaderTuning, only: Filter) -> None:
    """Times the best settings without any remedy, and checks their data.

    The check is needed because the screen offers these settings to a user who wants no extra code.
    """
    runner = tuning.runner
    for _ in range(_MOST_KEYWORD_STEPS):
        untimed = _promising_keywords(tuning, only)
        if untimed is not None and _make_time_for(tuning, untimed, "time the best keywords alone"):
            if calibrating.needs_its_start_measured(runner, untimed):
                calibrating.measure_a_start(runner, untimed)  # What this shows may change the favourite.
            else:
                tuning.search.time(untimed, "code is printed only if it beats the best keywords")
            continue
        plain = [estimate for estimate in runner.eligible() if is_plain(estimate.settings)]
        best = choose(plain, runner.space)
        if best is None or not only(best.settings):
            return
        tuning.checks.verify(best.settings)
        if tuning.allows(best.settings):
            return


def _promising_keywords(tuning: LoaderTuning, only: Filter) -> Settings | None:
    """Returns plain settings that have no trial yet, and that may beat all those that have one."""
    runner = tuning.runner
    forecast = runner.forecast
    assert forecast

    def may_try(settings: Settings) -> bool:
        """Returns True for allowed settings without a remedy, with fewer workers than have failed."""
        is_too_many = settings.num_workers > runner.log.most_workers_to_try(settings.multiprocessing_context)
        return is_plain(settings) and not is_too_many and tuning.allows(settings) and only(settings)

    leader = Candidates(forecast, runner.space, may_try).leader()
    if leader is None or runner.log.was_searched(leader.settings):
        return None
    timed = fastest(estimate for estimate in runner.eligible() if is_plain(estimate.settings))
    if timed is None:
        return leader.settings
    could_win = tolerance.LEAST_GAIN * leader.projected_seconds < timed.projected_seconds
    if could_win and not forecast.has_measured_near(leader.settings):
        return leader.settings
    return None


def _time_it_without_each_remedy(tuning: LoaderTuning, settings: Settings, only: Filter) -> None:
    """Times these settings with each remedy left out in turn, wherever the outcome is not known already."""
    for name in settings.remedies:
        without = settings.without(name)
        if not tuning.allows(without) or not only(without) or _is_known_to_pay(tuning, name, settings):
            continue
        if _make_time_for(tuning, without, f"see whether {name} earns its code"):
            tuning.search.time(without, f"{name} is printed only if the run is clearly slower without it")


def _is_known_to_pay(tuning: LoaderTuning, name: str, settings: Settings) -> bool:
    """Returns True if a trial without this remedy would show nothing new."""
    runner = tuning.runner
    forecast = runner.forecast
    assert forecast
    without = settings.without(name)
    if runner.log.was_searched(without) or forecast.has_measured_near(without):
        return True
    if REMEDIES[name].has_a_timed_saving and without != without_speed_ups(without):
        return True
    # A remedy's own costs are hopeful, so the prediction without it is set against the trial with it.
    return forecast.model.run_seconds(without) > _FAR_SLOWER * forecast.seconds(settings)


def _repeat_a_close_call(tuning: LoaderTuning, settings: Settings, only: Filter) -> None:
    """Times these settings and their best rival with less code again, while the two are too close to call."""
    runner = tuning.runner
    for _ in range(_MOST_REPEATS):
        runs = _timed_runs(tuning)
        rival = code_price.closest_rival(settings, runs)
        if settings not in runs or rival is None:
            return
        if not code_price.is_a_close_call(runs[settings], runs[rival]):
            return
        sides = [rival, settings]
        if not all(only(side) and runner.reads_cold(side) for side in sides):
            return
        seconds = sum(runner.cost(side) for side in sides)
        if not runner.budget.could_fit(seconds):
            return
        runner.budget.make_room(seconds, "see whether the extra code earns its lines")
        for side in sides:
            tuning.search.time(side, "the gain of the extra code is near the least that is worth printing")


def _make_time_for(tuning: LoaderTuning, settings: Settings, why: str) -> bool:
    """Extends the budget for an essential trial of these settings. Returns False if it cannot fit."""
    return tuning.runner.budget.extend_for_essential_work(tuning.runner.cost(settings), why)
