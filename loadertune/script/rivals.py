"""Chooses the settings that are timed on a script's own steps, besides the user's own.

The search ran with a simulated step, called the stand-in. That may be longer than the real step, or may be
slowed more or less by the workers. So the search can favour the wrong worker count, or see no gain where
there is one. Its favourite therefore gets up to two rivals, from these three:

- the best keywords alone, if the favourite has extra code;
- the *guess* of two persistent workers, which is what people try first, and which must not beat our answer;
- the worker count that would be right if the stand-in erred in the likeliest way.

A `line` is the tunings of all loaders that one source line builds, which must get the same settings.
"""

import logging

from loadertune.remedies import used_by
from loadertune.results import Settings
from loadertune.search import tolerance
from loadertune.search.planning.candidates import Candidates
from loadertune.supervisor.challenger import (
    STAND_IN_ERROR,
    Loaders,
    best_keywords_of,
    challenger_of,
    competes_with_the_step,
    may_stay,
    suits_all,
    total_seconds,
)

logger = logging.getLogger(__name__)

_MOST_RIVALS = 2
_GUESSED_WORKERS = 2
_KEEPING_UP = 1.15  # Workers keep up with the step if a batch takes no more than this many steps.


def favourite_of(line: Loaders) -> Settings | None:
    """Return the settings that the search would recommend for the loaders of one DataLoader call.

    Return None if they are the user's own, or if they gain too little over own settings that are safe.
    """
    challenger = challenger_of(line)
    if challenger is None or challenger == line[0].baseline:
        return None
    if may_stay(line) and total_seconds(line, challenger) * tolerance.LEAST_GAIN >= total_seconds(line):
        logger.debug("The search has no favourite, because %s promises too little.", challenger)
        return None
    return challenger


def rivals_of(favourite: Settings | None, line: Loaders) -> list[Settings]:
    """Return up to two more settings to time in the script's own loop, the most useful first.

    They hedge against errors of the simulated step with which the search chose `favourite`. `line` has the
    loaders that one DataLoader call builds. This may run a data check, since only settings whose data was
    checked may be timed.
    """
    if any(loader.runner.forecast is None for loader in line):
        return []
    if favourite is None and _waits_too_little(line):
        logger.debug("Nothing races on real steps, because training hardly waits for data.")
        return []

    best = favourite or line[0].baseline
    racing = [line[0].baseline, best]
    rivals = []
    keywords = best_keywords_of(line) if best.remedies else None
    if keywords and keywords != line[0].baseline:
        rivals.append(keywords)
    guess = _guess(line)
    if guess and _is_worth_turns(guess, best, racing + rivals, line):
        is_safe = all(loader.check_late(guess) for loader in line)
        if is_safe and suits_all(guess, line):
            rivals.append(guess)
    other_count = _other_count(best, line)
    if other_count and _is_worth_turns(other_count, best, racing + rivals, line):
        was_checked = all(loader.was_checked(other_count) for loader in line)
        if was_checked and suits_all(other_count, line):
            rivals.append(other_count)
    return rivals[:_MOST_RIVALS]


def _waits_too_little(line: Loaders) -> bool:
    """Return True if training waits so little for these loaders that even instant ones would show no gain."""
    first = line[0]
    assert first.runner.forecast
    visible_gain = tolerance.Tolerance().visible_gain
    if first.baseline.num_workers > 0 and competes_with_the_step(first.baseline, first):
        # The workers' CPU time may all be taken from the real step, though the simulated one was not slowed.
        step_seconds = first.workload.step_seconds
        batch_cpu_seconds = first.runner.forecast.model.costs.cold.cpu
        if step_seconds + batch_cpu_seconds > visible_gain * step_seconds:
            return False
    steps_alone = sum(loader.workload.training_seconds for loader in line)
    return total_seconds(line) <= visible_gain * steps_alone


def _guess(line: Loaders) -> Settings | None:
    """Return the allowed settings that are nearest to two persistent workers, or None if there are none.

    Most people would try those first, so the recommendation should be timed against them. They must be
    allowed for all of `line`, the loaders that one DataLoader call builds.
    """
    first = line[0]
    space = first.runner.space
    restarting = Settings(
        _GUESSED_WORKERS,
        space.contexts[0],
        pin_memory=space.pins_now,
        in_order=not first.workload.own_out_of_order,
    )
    persistent = restarting.but(persistent_workers=True)
    nearest = [persistent, restarting]
    if all(loader.workload.epochs == 1 for loader in line):
        nearest.reverse()  # Persistence gains nothing in a single pass.

    assert first.runner.forecast
    leader = Candidates(first.runner.forecast, space, first.allows).leader_with_workers()
    if leader:  # It has the start method and the cures that this dataset needs.
        curable = first.workload.curable
        cures = tuple(remedy.name for remedy in used_by(leader.settings) if remedy.cures in curable)
        nearest.append(leader.settings.but(num_workers=_GUESSED_WORKERS, remedies=cures))
    for settings in nearest:
        if suits_all(settings, line):
            return settings
    return None


def _other_count(best: Settings, line: Loaders) -> Settings | None:
    """Return `best` with half or twice its workers, in case the simulated step misled the search.

    Half is tried if the workers compete with the step for cores. Twice as many are tried if the workers keep
    up with the step, but would not with one of half the length. Otherwise, return None.
    """
    first = line[0]
    forecast = first.runner.forecast
    assert forecast
    if best.num_workers == 0:
        return None
    if competes_with_the_step(best, first):
        return best.but(num_workers=best.num_workers // 2)
    step_seconds = first.workload.step_seconds
    keeps_up = forecast.estimate(best).batch_seconds < _KEEPING_UP * step_seconds
    would_keep_up_with_half = forecast.pace(best).supply_seconds < step_seconds / 2
    if keeps_up and not would_keep_up_with_half:
        return best.but(num_workers=2 * best.num_workers)
    return None


def _is_worth_turns(rival: Settings, best: Settings, racing: list[Settings], line: Loaders) -> bool:
    """Return True if the settings `rival` are worth timing in the script's loop, beside those in `racing`.

    They are not if they differ only in `persistent_workers` from one of those that is about as fast, if they
    have failed in a trial, or if even their optimistic time is far behind `best`. Times are summed over
    `line`, the loaders that one DataLoader call builds.
    """
    for other in racing:
        differs_at_most_in_persistence = rival.but(persistent_workers=other.persistent_workers) == other
        is_as_fast = total_seconds(line, other) <= tolerance.LEAST_GAIN * total_seconds(line, rival)
        if differs_at_most_in_persistence and is_as_fast:
            return False
    if any(rival in loader.runner.log.failed for loader in line):
        return False
    if _hopeful_seconds(rival, line) > STAND_IN_ERROR * total_seconds(line, best):
        logger.debug("%s does not race on real steps, because it is too far behind %s.", rival, best)
        return False
    return True


def _hopeful_seconds(settings: Settings, line: Loaders) -> float:
    """Return an optimistic run time of these settings, summed over the loaders of one DataLoader call.

    For each loader it takes the lower of the time that trials suggest and the cost model's own prediction,
    because the simulated step may itself have slowed the trials.
    """
    seconds = 0.0
    for loader in line:
        forecast = loader.runner.forecast
        assert forecast
        seconds += min(forecast.seconds(settings), forecast.model.run_seconds(settings))
    return seconds
