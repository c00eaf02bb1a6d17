"""Chooses the settings that race on a script's own steps, besides the user's own.

The search ran with a stand-in step, which may be longer than the real one, or may lose more or less to the
workers. So it can favour the wrong count, or see no gain where there is one. Its favourite therefore gets
up to two of these rivals:

- the best keywords alone, if the favourite has code;
- the *guess* of two persistent workers, which is what people try first, and which must not beat our answer;
- the count that would be right if the stand-in erred in the likeliest way.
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
    """Returns what the search would recommend, or None if that is no change or promises too little."""
    challenger = challenger_of(line)
    if challenger is None or challenger == line[0].baseline:
        return None
    if may_stay(line) and total_seconds(line, challenger) * tolerance.LEAST_GAIN >= total_seconds(line):
        logger.debug("The search has no favourite, because %s promises too little.", challenger)
        return None
    return challenger


def rivals_of(favourite: Settings | None, line: Loaders) -> list[Settings]:
    """Returns the most needed first. It may take a data check, since only checked settings can race."""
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
    """Returns True if not even a loader that took no time could show a gain."""
    first = line[0]
    assert first.runner.forecast
    visible_gain = tolerance.Tolerance().visible_gain
    if first.baseline.num_workers > 0 and competes_with_the_step(first.baseline, first):
        # All their work may come out of the real step, even though the stand-in did not feel it.
        step_seconds = first.workload.step_seconds
        if step_seconds + first.runner.forecast.model.costs.cold.cpu > visible_gain * step_seconds:
            return False
    steps_alone = sum(loader.workload.training_seconds for loader in line)
    return total_seconds(line) <= visible_gain * steps_alone


def _guess(line: Loaders) -> Settings | None:
    """Returns the eligible settings that are nearest to two persistent workers."""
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
    return next((settings for settings in nearest if suits_all(settings, line)), None)


def _other_count(best: Settings, line: Loaders) -> Settings | None:
    """Fewer workers win if they cost the real step more than the stand-in, and more win if it is shorter."""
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
    """Trials may have been slowed by the stand-in itself, so the plain cost model counts too."""
    seconds = 0.0
    for loader in line:
        forecast = loader.runner.forecast
        assert forecast
        seconds += min(forecast.seconds(settings), forecast.model.run_seconds(settings))
    return seconds
