"""Decides the answer. Nothing else does, and this measures nothing, so it can be asked at any moment.

The user's own settings stay, unless they are ruled out or a challenger is surely faster. The best evidence
that exists decides what is sure: a race on the script's own steps, then a race with the stand-in step, then
the forecast. A challenger has code only if that earns its lines, and the decision then names the best
keywords too.
"""

import enum
from dataclasses import dataclass, field, replace

from loadertune.results import Gain, Settings
from loadertune.search.racing.gain import is_likely, wins
from loadertune.search.racing.race import Race, best_known_gain
from loadertune.supervisor.challenger import (
    STAND_IN_ERROR,
    Loaders,
    best_keywords_of,
    challenger_of,
    competes_with_the_step,
    may_stay,
    settings_of_each,
    total_seconds,
)
from loadertune.supervisor.loader_tuning import LoaderTuning


class Reason(enum.Enum):
    """Each value continues the sentence "The answer is this, because"."""

    NOTHING_FASTER = "nothing that is eligible and checked is faster than your own settings"
    OWN_SETTINGS_RULED_OUT = "your own settings are ruled out"
    FASTER = "it is surely faster than your own settings"
    PREDICTED_FASTER = "it is predicted to be faster than your own settings, though no trial has timed it"
    FASTER_ON_REAL_STEPS = "it was faster on the script's own steps"
    NO_SURE_GAIN = "the challenger's gain is too small, or too uncertain"
    LOST_ON_REAL_STEPS = "the challenger was not surely faster on the script's own steps"
    FAILED_ON_REAL_STEPS = "the challenger failed in the script's own loop"
    STAND_IN_TOO_ROUGH = "the challenger's gain is within the error of the stand-in step"
    LINE_NOT_CHECKED = "the same line builds a loader that was not tuned"


@dataclass(frozen=True)
class Decision:
    settings: Settings | None  # This is None if every loader keeps its own settings.
    reason: Reason
    challenger: Settings | None = None
    # These loaders do not get what their own search favoured, so that search cannot say what limits them.
    overruled: tuple[LoaderTuning, ...] = ()
    # If the answer has remedies, this has each loader's best safe settings without any, where those exist.
    keywords_only: dict[LoaderTuning, Settings] = field(default_factory=dict)

    def settings_for(self, loader: LoaderTuning) -> Settings:
        return self.settings or loader.baseline


def decide(line: Loaders, is_complete: bool = True) -> Decision:
    """`is_complete` is False if the same call also builds a loader that has not been searched."""
    if not is_complete:
        settings = None if may_stay(line) else Settings()
        return Decision(settings, Reason.LINE_NOT_CHECKED, overruled=tuple(line))

    challenger = challenger_of(line)
    reason = _weigh(challenger, line)
    settings = None
    if reason in (Reason.FASTER, Reason.PREDICTED_FASTER, Reason.FASTER_ON_REAL_STEPS):
        settings = challenger
    elif reason is Reason.OWN_SETTINGS_RULED_OUT:
        settings = challenger or Settings()
    keywords = best_keywords_of(line) if settings and settings.remedies else None
    keywords_only = settings_of_each(keywords, line) if keywords else {}
    return Decision(settings, reason, challenger, _overruled(line, settings, reason), keywords_only)


def _weigh(challenger: Settings | None, line: Loaders) -> Reason:
    first, *others = line
    if not may_stay(line):
        return Reason.OWN_SETTINGS_RULED_OUT
    if challenger is None or all(challenger == loader.baseline for loader in line):
        return Reason.NOTHING_FASTER

    if first.race and challenger in first.race.failed:
        return Reason.FAILED_ON_REAL_STEPS
    race = first.race
    real_gain = race.gain_of(challenger) if race and race.real_turns else None
    if race and real_gain:
        if _has_won_on_real_steps(challenger, race, real_gain, line):
            return Reason.FASTER_ON_REAL_STEPS
        return Reason.LOST_ON_REAL_STEPS if race.has_a_favourite else Reason.NOTHING_FASTER

    forecast = first.runner.forecast
    if forecast is None:
        return Reason.NO_SURE_GAIN
    gain_in_sum = total_seconds(line) / total_seconds(line, challenger)
    lacks_real_steps = race is not None and race.wants_real_steps and race.has_a_favourite
    # The stand-in hides what workers take from the real step, which flatters only a larger count.
    has_more_workers = challenger.num_workers > first.baseline.num_workers
    may_be_flattered = has_more_workers and competes_with_the_step(challenger, first)
    if lacks_real_steps and may_be_flattered and gain_in_sum < STAND_IN_ERROR:
        return Reason.STAND_IN_TOO_ROUGH
    if others:
        # A sum over several loaders has no interval.
        is_sure = gain_in_sum >= forecast.tolerance.timed_tie
    else:
        is_sure = wins(best_known_gain(first.runner, race, challenger), forecast.seconds(first.baseline))
    if not is_sure:
        return Reason.NO_SURE_GAIN
    return Reason.PREDICTED_FASTER if forecast.estimate(challenger).predicted else Reason.FASTER


def _has_won_on_real_steps(challenger: Settings, race: Race, gain: Gain, line: Loaders) -> bool:
    """Only the line's first loader is raced, so the others' runs are added to both sides."""
    first, *others = line
    own_seconds = race.real_estimates()[first.baseline].projected_seconds
    before = own_seconds + total_seconds(others)

    def in_sum(ratio: float) -> float:
        return before / (own_seconds / ratio + total_seconds(others, challenger))

    gain_in_sum = replace(gain, ratio=in_sum(gain.ratio), low=in_sum(gain.low), high=in_sum(gain.high))
    return wins(gain_in_sum, before) or is_likely(gain_in_sum)


def _overruled(line: Loaders, settings: Settings | None, reason: Reason) -> tuple[LoaderTuning, ...]:
    if reason in (Reason.LOST_ON_REAL_STEPS, Reason.FAILED_ON_REAL_STEPS, Reason.STAND_IN_TOO_ROUGH):
        return tuple(line)
    if len(line) == 1:
        return ()
    # Real steps have confirmed the first loader's settings, whatever its own search favoured.
    unconfirmed = line[1:] if reason is Reason.FASTER_ON_REAL_STEPS else line
    overruled = []
    for loader in unconfirmed:
        if decide([loader]).settings_for(loader) != (settings or loader.baseline):
            overruled.append(loader)
    return tuple(overruled)
