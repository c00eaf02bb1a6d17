"""Decides which settings to recommend. It measures nothing, so it can be asked at any moment.

The user's own settings stay, unless they are ruled out or the best other settings (the *challenger*) are
surely faster. The best evidence that exists decides what is sure: a race on the script's own steps, then a
race with the stand-in step, then the forecast. A challenger has extra code only if that gains enough, and the
decision then names the best plain keywords too.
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
    """Why the decision came out as it did. Each value completes "The answer is this, because ..."."""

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
    """The settings that are recommended for the loaders of one line, and the reason for them."""

    settings: Settings | None  # This is None if every loader keeps its own settings.
    reason: Reason
    challenger: Settings | None = None
    # These loaders do not get what their own search favoured, so that search cannot say what limits them.
    overruled: tuple[LoaderTuning, ...] = ()
    # If the answer has remedies, this has each loader's best safe settings without any, where those exist.
    keywords_only: dict[LoaderTuning, Settings] = field(default_factory=dict)

    def settings_for(self, loader: LoaderTuning) -> Settings:
        """Returns the settings that this loader should use, which may be the ones that it has."""
        return self.settings or loader.baseline


def decide(line: Loaders, is_complete: bool = True) -> Decision:
    """Decides whether the loaders that one call builds keep their settings, or which they take instead.

    `is_complete` is False if the same call also builds a loader that has not been searched. Nothing changes
    then, unless the present settings are ruled out, in which case the answer is no workers.
    """
    settings = None
    if not is_complete:
        if not may_stay(line):
            settings = Settings()
        return Decision(settings, Reason.LINE_NOT_CHECKED, overruled=tuple(line))

    challenger = challenger_of(line)
    reason = _weigh(challenger, line)
    if reason in (Reason.FASTER, Reason.PREDICTED_FASTER, Reason.FASTER_ON_REAL_STEPS):
        settings = challenger
    elif reason is Reason.OWN_SETTINGS_RULED_OUT:
        settings = challenger or Settings()

    keywords_only = {}
    if settings and settings.remedies:
        keywords = best_keywords_of(line)
        if keywords:
            keywords_only = settings_of_each(keywords, line)
    return Decision(settings, reason, challenger, _overruled(line, settings, reason), keywords_only)


def _weigh(challenger: Settings | None, line: Loaders) -> Reason:
    """Returns why `challenger`, the best other settings, should or should not replace the user's own.

    `line` has the loaders that one DataLoader call builds. Timings in the script's own training loop decide
    if there are any, and estimates from the search otherwise.
    """
    if not may_stay(line):
        return Reason.OWN_SETTINGS_RULED_OUT
    if challenger is None or all(challenger == loader.baseline for loader in line):
        return Reason.NOTHING_FASTER

    race = line[0].race
    if race and challenger in race.failed:
        return Reason.FAILED_ON_REAL_STEPS
    if race and race.real_turns:
        real_gain = race.gain_of(challenger)
        if real_gain:
            if _has_won_on_real_steps(challenger, race, real_gain, line):
                return Reason.FASTER_ON_REAL_STEPS
            if race.has_a_favourite:
                return Reason.LOST_ON_REAL_STEPS
            return Reason.NOTHING_FASTER
    return _weigh_without_real_steps(challenger, line)


def _weigh_without_real_steps(challenger: Settings, line: Loaders) -> Reason:
    """Returns why `challenger`, the best other settings, should or should not replace the user's own.

    This is for settings that were not timed in a script's own training loop, so it goes by trials with a
    simulated step, or by predictions. `line` has the loaders that one DataLoader call builds.
    """
    first, *others = line
    race = first.race
    forecast = first.runner.forecast
    if forecast is None:
        return Reason.NO_SURE_GAIN
    gain_in_sum = total_seconds(line) / total_seconds(line, challenger)
    lacks_real_steps = race is not None and race.wants_real_steps and race.has_a_favourite
    # A simulated step hides the CPU that workers take from the real one, so more workers may look too good.
    has_more_workers = challenger.num_workers > first.baseline.num_workers
    may_look_too_good = has_more_workers and competes_with_the_step(challenger, first)
    if lacks_real_steps and may_look_too_good and gain_in_sum < STAND_IN_ERROR:
        return Reason.STAND_IN_TOO_ROUGH

    if others:
        # A sum over several loaders has no confidence interval, so the gain must exceed the usual noise.
        is_sure = gain_in_sum >= forecast.tolerance.timed_tie
    else:
        gain = best_known_gain(first.runner, race, challenger)
        is_sure = wins(gain, forecast.seconds(first.baseline))
    if not is_sure:
        return Reason.NO_SURE_GAIN
    if forecast.estimate(challenger).predicted:
        return Reason.PREDICTED_FASTER
    return Reason.FASTER


def _has_won_on_real_steps(challenger: Settings, race: Race, gain: Gain, line: Loaders) -> bool:
    """Returns True if the speed-up that was timed in the script's own loop is sure, or large and likely.

    `gain` is that of the settings `challenger` over the user's own. `line` has the loaders that one
    DataLoader call builds. Only the first was timed, so the others' estimated runs are added to both sides.
    """
    first, *others = line
    own_seconds = race.real_estimates()[first.baseline].projected_seconds
    before = own_seconds + total_seconds(others)

    def in_sum(ratio: float) -> float:
        """Returns the gain of all the loaders together, if the first one gains this ratio."""
        after = own_seconds / ratio + total_seconds(others, challenger)
        return before / after

    gain_in_sum = replace(gain, ratio=in_sum(gain.ratio), low=in_sum(gain.low), high=in_sum(gain.high))
    return wins(gain_in_sum, before) or is_likely(gain_in_sum)


def _overruled(line: Loaders, settings: Settings | None, reason: Reason) -> tuple[LoaderTuning, ...]:
    """Returns the loaders whose final settings differ from those that their own search favoured.

    That happens if the script's real steps did not bear the search out, or if the loaders of one DataLoader
    call, `line`, had to share settings. Such a loader's search cannot say what limits its speed.
    """
    if reason in (Reason.LOST_ON_REAL_STEPS, Reason.FAILED_ON_REAL_STEPS, Reason.STAND_IN_TOO_ROUGH):
        return tuple(line)
    if len(line) == 1:
        return ()
    # Real steps have confirmed the first loader's settings, whatever its own search favoured.
    unconfirmed = line
    if reason is Reason.FASTER_ON_REAL_STEPS:
        unconfirmed = line[1:]
    overruled = []
    for loader in unconfirmed:
        best_alone = decide([loader]).settings_for(loader)
        decided = settings or loader.baseline
        if best_alone != decided:
            overruled.append(loader)
    return tuple(overruled)
