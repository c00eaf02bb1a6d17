"""The race, in which the search's winner and the user's own settings take turns.

The winner was the fastest of many single trials, so its lead is partly luck. The race measures both sides
afresh. They swap places in each round, so that a machine that speeds up or slows down favours neither.

The number of rounds depends on the gain that was expected and on the noise, and never on who is ahead.
Stopping when the result looks good would make the interval too narrow.

A `Track` takes the turns. One uses the stand-in step, and the other feeds a script's own loop.
"""

import logging
import math
import statistics
from dataclasses import dataclass, field, replace
from typing import Protocol

from loadertune.results import Estimate, Gain, Settings, Trial
from loadertune.search.costs import projection
from loadertune.search.racing import gain as gains
from loadertune.search.runner import TrialRunner
from loadertune.units import counted

logger = logging.getLogger(__name__)

_MOST_ROUNDS = 8


class Track(Protocol):
    def take_turn(self, settings: Settings) -> Trial | None:
        """Times these settings once. Returns None if that failed, which ends the race."""

    def may_continue(self, rounds_done: int, is_extra: bool) -> bool:
        """Returns True if there is room for another round. An extra one is beyond those that were planned."""


@dataclass
class Race:
    """It is filled in turn by turn, so that Ctrl-C keeps the rounds that were finished."""

    runner: TrialRunner
    challenger: Settings
    turns: list[Trial] = field(default_factory=list)
    # True for a script, whose figure should come from its own steps. If it does not, the text says why.
    wants_real_steps: bool = False
    why_no_real_steps: str = "the race was interrupted"
    challenger_failed: bool = (
        False  # True if its loader failed, or its process died, in the script's own loop.
    )

    def run(self, track: Track, planned_rounds: int) -> None:
        expected = self.expected_gain()
        logger.debug("The race of %s is planned for %s.", self.challenger, counted(planned_rounds, "round"))
        if not self._run_until(track, planned_rounds, is_extra=False):
            return
        pairs = self._pairs()
        needed = gains.pairs_needed(pairs, expected.ratio)
        if needed > len(pairs):
            rounds = min(needed, _MOST_ROUNDS)
            logger.debug("The turns were noisy, so the race goes on to %d rounds if it can.", rounds)
            self._run_until(track, rounds, is_extra=True)

    def _run_until(self, track: Track, rounds: int, is_extra: bool) -> bool:
        """Returns False if the race ended before it had that many rounds."""
        while self._rounds < rounds:
            if not track.may_continue(self._rounds, is_extra):
                logger.debug("The race has no room for more than %d rounds.", self._rounds)
                return False
            order = [self.challenger, self._baseline]
            if self._rounds % 2 == 1:
                order.reverse()
            for settings in order:
                trial = track.take_turn(settings)
                if trial is None:
                    logger.debug("The race ends, because a turn of %s could not be taken.", settings)
                    return False
                self.turns.append(trial)
        return True

    @property
    def _baseline(self) -> Settings:
        return self.runner.log.workload.baseline

    @property
    def _rounds(self) -> int:
        return len(self.turns) // 2

    @property
    def real_turns(self) -> list[Trial]:
        """The turns that fed a script's own loop. The log does not hold these."""
        return [trial for trial in self.turns if trial.real_steps]

    def expected_gain(self) -> Gain:
        """Returns the gain as the forecast has it."""
        return unraced_gain(self.runner, self.challenger)

    def gain(self) -> Gain | None:
        """Returns the gain that the race measured, or None if it has too few rounds to tell."""
        pairs = self._pairs()
        # Two pairs are too few to confirm most gains, but they are enough to drop a challenger that loses.
        shows_a_loss = len(pairs) >= 2 and statistics.fmean(pairs) < 0
        if len(pairs) < gains.fewest_pairs(self.expected_gain()) and not shows_a_loss:
            return None
        estimates = self._estimates()
        sides = [estimates[self.challenger], estimates[self._baseline]]
        gain = gains.from_pairs(pairs, self._rounds, sides, self.runner.log.workload)
        return replace(gain, real_steps=bool(self.real_turns))

    def real_estimates(self) -> dict[Settings, Estimate]:
        """Returns the runs of both sides as a script's own steps project them, if those gave a gain."""
        if self.real_turns and self.gain():
            return self._estimates()
        return {}

    def _estimates(self) -> dict[Settings, Estimate]:
        forecast = self.runner.forecast
        assert forecast
        if not self.real_turns:
            return forecast.measured
        runs = projection.runs_by_settings(self.turns[: 2 * self._rounds], forecast.model)
        estimates = {}
        for settings, estimate in projection.pooled(runs, forecast.model).items():
            # With geometric means, the ratio of the two runs is the gain.
            seconds = statistics.geometric_mean(run.projected_seconds for run in runs[settings])
            estimates[settings] = replace(estimate, projected_seconds=seconds, real_steps=True)
        return estimates

    def _pairs(self) -> list[float]:
        finished = self.turns[: 2 * self._rounds]
        ours = [trial for trial in finished if trial.settings == self.challenger]
        theirs = [trial for trial in finished if trial.settings == self._baseline]
        if 0 < self._rounds < gains.USUAL_PAIRS and not self.real_turns:
            # The search's own two trials had the same stand-in step, so they fill a short race up.
            ours += self._search_trials(self.challenger)
            theirs += self._search_trials(self._baseline)
        pairs = []
        for our_trial, their_trial in zip(ours, theirs, strict=False):
            pairs.append(math.log(self._run_seconds(their_trial) / self._run_seconds(our_trial)))
        return pairs

    def _search_trials(self, settings: Settings) -> list[Trial]:
        trials = self.runner.log.finished_trials(settings)
        return [trial for trial in trials if trial.purpose == "search" and not trial.pruned]

    def _run_seconds(self, trial: Trial) -> float:
        estimate = self.runner.projection_of(trial)
        assert estimate
        return estimate.projected_seconds


def unraced_gain(runner: TrialRunner, settings: Settings) -> Gain:
    forecast = runner.forecast
    assert forecast
    return gains.from_estimates(forecast.estimate(settings), forecast.estimate(runner.log.workload.baseline))


def best_known_gain(runner: TrialRunner, race: Race | None, settings: Settings) -> Gain:
    """Returns the race's gain if it has one for these settings, and else the forecast's."""
    if race and race.challenger == settings:
        gain = race.gain()
        if gain:
            return gain
    return unraced_gain(runner, settings)
