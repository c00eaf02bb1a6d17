"""The race, in which the search's winner and the user's own settings take turns.

The winner was the fastest of many single trials, so its lead is partly luck. The race measures every side
afresh. Their order is reversed in each round, so that a machine that speeds up or slows down favours none.

On a script's own steps the winner may have rivals. All of them are *contenders*, and the *challenger* is the
one whose gain over the user's settings counts: the first, unless another has been clearly faster. A contender
that is far behind after two rounds takes no more turns, unless it is what another's code must beat.

The number of rounds depends on the gain that was expected and on the noise, and never on who is ahead.
Stopping when the result looks good would make the interval too narrow.

A `Track` takes the turns. One uses the stand-in step, and the other feeds a script's own loop.
"""

import logging
import math
import statistics
from dataclasses import dataclass, field, replace
from typing import Protocol

from loadertune.results import Estimate, Gain, Settings, Trial, Workload
from loadertune.search import tolerance
from loadertune.search.code_price import has_less_code
from loadertune.search.costs import projection
from loadertune.search.costs.cost_model import CostModel
from loadertune.search.racing import gain as gains
from loadertune.search.racing.real_step import with_the_real_step
from loadertune.search.runner import TrialRunner
from loadertune.units import counted

logger = logging.getLogger(__name__)

_MOST_ROUNDS = 8
_TELLING_ROUNDS = 2  # Contenders are compared with each other only after this many rounds.
_FAR_BEHIND = 1.15
# On real steps, the race goes on until it could tell a gain of this size, whatever the stand-in promised.
_TELLABLE_GAIN = 1.16


class Track(Protocol):
    def take_turn(self, settings: Settings) -> Trial | None:
        """Times these settings once. Returns None if that failed, which ends the race."""

    def may_continue(self, sides: list[Settings], is_extra: bool) -> bool:
        """Returns True if these sides have room for another round. An extra one is beyond the plan."""


@dataclass
class Race:
    """It is filled in turn by turn, so that Ctrl-C keeps the rounds that were finished."""

    runner: TrialRunner
    contenders: list[Settings]  # In a tie, an earlier one is preferred.
    has_a_favourite: bool = True  # False if the search did not propose the first contender, or any other.
    # True for a script, whose figure should come from its own steps. If it does not, the text says why.
    wants_real_steps: bool = False
    why_no_real_steps: str = "the race was interrupted"
    # The other loaders that the same line builds would take this long with each contender.
    seconds_beside: dict[Settings, float] = field(default_factory=dict)
    # This says why, for each contender whose loader failed or whose process died in the script's own loop.
    failed: dict[Settings, str] = field(default_factory=dict)
    turns: list[Trial] = field(default_factory=list)
    _rounds: list[dict[Settings, Trial]] = field(default_factory=list)
    _withdrawn: list[Settings] = field(default_factory=list)

    @property
    def able(self) -> list[Settings]:
        """The contenders that have neither failed nor been withdrawn."""
        out = [*self.failed, *self._withdrawn]
        return [settings for settings in self.contenders if settings not in out]

    @property
    def challenger(self) -> Settings:
        return self.best_of(self.able or self.contenders[:1])

    def best_of(self, contenders: list[Settings]) -> Settings:
        """Returns the first of these able contenders, unless another has been clearly faster."""
        leader, *rivals = contenders
        if len(self._rounds) < _TELLING_ROUNDS:
            return leader
        for rival in rivals:
            if gains.is_ahead(self._leads(rival, leader)):
                leader = rival
        return leader

    def withdraw(self, contenders: list[Settings]) -> None:
        self._withdrawn += contenders

    def start_again(self) -> None:
        """Forgets the turns so far, since those of another process would not compare with them."""
        self.turns = []
        self._rounds = []

    def run(self, track: Track, planned_rounds: int) -> None:
        names = " and ".join(map(str, self.able))
        logger.debug("The race of %s is planned for %s.", names, counted(planned_rounds, "round"))
        if not self._run_until(track, planned_rounds, is_extra=False):
            return
        pairs = self._pairs(self.challenger)
        needed = gains.pairs_needed(pairs, self._gain_to_tell())
        if needed > len(pairs):
            rounds = min(needed, _MOST_ROUNDS)
            logger.debug("The turns were noisy, so the race goes on to %d rounds if it can.", rounds)
            self._run_until(track, rounds, is_extra=True)

    def run_another_round(self, track: Track) -> bool:
        """Returns False if there was no room for one."""
        rounds = len(self._rounds) + 1
        return rounds <= _MOST_ROUNDS and self._run_until(track, rounds, is_extra=True)

    def _gain_to_tell(self) -> float:
        expected = self.expected_gain().ratio
        if not self.real_turns or tolerance.LEAST_GAIN < expected < _TELLABLE_GAIN:
            return expected
        return _TELLABLE_GAIN

    def _run_until(self, track: Track, rounds: int, is_extra: bool) -> bool:
        """Returns False if the race ended before it had that many rounds."""
        while len(self._rounds) < rounds:
            self._withdraw_those_far_behind()
            first, *others = self.able
            sides = [first, self._baseline, *others]
            if not track.may_continue(sides, is_extra):
                logger.debug("The race has no room for more than %d rounds.", len(self._rounds))
                return False
            if len(self._rounds) % 2 == 1:
                sides.reverse()
            this_round = {}
            for settings in sides:
                trial = track.take_turn(settings)
                if trial is None:
                    logger.debug("The race ends, because a turn of %s could not be taken.", settings)
                    return False
                self.turns.append(trial)
                this_round[settings] = trial
            self._rounds.append(this_round)
        return True

    def _withdraw_those_far_behind(self) -> None:
        if len(self._rounds) < _TELLING_ROUNDS:
            return
        leader = self.challenger
        for rival in self.able:
            if rival == leader or any(has_less_code(rival, other) for other in self.able):
                continue
            if min(self._leads(leader, rival)) > math.log(_FAR_BEHIND):
                logger.debug("%s takes no more turns, because it is far behind %s.", rival, leader)
                self.withdraw([rival])

    def _leads(self, ahead: Settings, behind: Settings) -> list[float]:
        """Returns, for each round, the logarithm of how many times faster the whole line was with `ahead`."""
        leads = []
        for turns in self._rounds:
            ours = self._run_seconds(turns[ahead]) + self.seconds_beside.get(ahead, 0.0)
            theirs = self._run_seconds(turns[behind]) + self.seconds_beside.get(behind, 0.0)
            leads.append(math.log(theirs / ours))
        return leads

    @property
    def _baseline(self) -> Settings:
        return self.runner.log.workload.baseline

    @property
    def real_turns(self) -> list[Trial]:
        """The turns that fed a script's own loop. The log does not hold these."""
        return [trial for trial in self.turns if trial.real_steps]

    @property
    def workload(self) -> Workload:
        """The workload, with the step that the script took in this race."""
        return with_the_real_step(self.runner.log.workload, self.real_turns)

    @property
    def _model(self) -> CostModel:
        forecast = self.runner.forecast
        assert forecast
        if not self.real_turns:
            return forecast.model
        return replace(forecast.model, workload=self.workload)

    def projection_of(self, turn: Trial) -> Estimate:
        """Returns the whole run as this one turn projects it."""
        return projection.project(turn, self._model)

    def expected_gain(self) -> Gain:
        """Returns the gain as the forecast has it."""
        return unraced_gain(self.runner, self.challenger)

    def gain(self) -> Gain | None:
        """Returns the challenger's gain, or None if the race has too few rounds to tell."""
        return self.gain_of(self.challenger)

    def gain_of(self, settings: Settings) -> Gain | None:
        """Returns None also if these settings did not race to the end."""
        if settings not in self.able or not self._has_enough_rounds():
            return None
        estimates = self._estimates()
        sides = [estimates[settings], estimates[self._baseline]]
        gain = gains.from_pairs(self._pairs(settings), len(self._rounds), sides, self.workload)
        return replace(gain, real_steps=bool(self.real_turns))

    def _has_enough_rounds(self) -> bool:
        pairs = self._pairs(self.challenger)
        if len(pairs) < 2:
            return False
        # Two pairs are too few to confirm most gains, but they are enough to drop a challenger that loses.
        shows_a_loss = statistics.fmean(pairs) < 0
        return shows_a_loss or len(pairs) >= gains.fewest_pairs(self.expected_gain())

    def real_estimates(self) -> dict[Settings, Estimate]:
        """Returns the run of each side as a script's own steps project it, if those gave a gain."""
        if self.real_turns and self.gain():
            return self._estimates()
        return {}

    def _estimates(self) -> dict[Settings, Estimate]:
        forecast = self.runner.forecast
        assert forecast
        if not self.real_turns:
            return forecast.measured
        model = self._model
        finished = [trial for turns in self._rounds for trial in turns.values()]
        runs = projection.runs_by_settings(finished, model)
        estimates = {}
        for settings, estimate in projection.pooled(runs, model).items():
            # With geometric means, the ratio of two runs is the gain.
            seconds = statistics.geometric_mean(run.projected_seconds for run in runs[settings])
            estimates[settings] = replace(estimate, projected_seconds=seconds, real_steps=True)
        return estimates

    def _pairs(self, challenger: Settings) -> list[float]:
        ours = [turns[challenger] for turns in self._rounds]
        theirs = [turns[self._baseline] for turns in self._rounds]
        if 0 < len(self._rounds) < gains.USUAL_PAIRS and not self.real_turns:
            # The search's own two trials had the same stand-in step, so they fill a short race up.
            ours += self._search_trials(challenger)
            theirs += self._search_trials(self._baseline)
        pairs = []
        for our_trial, their_trial in zip(ours, theirs, strict=False):
            pairs.append(math.log(self._run_seconds(their_trial) / self._run_seconds(our_trial)))
        return pairs

    def _search_trials(self, settings: Settings) -> list[Trial]:
        trials = self.runner.log.finished_trials(settings)
        return [trial for trial in trials if trial.purpose == "search" and not trial.pruned]

    def _run_seconds(self, trial: Trial) -> float:
        return self.projection_of(trial).projected_seconds


def unraced_gain(runner: TrialRunner, settings: Settings) -> Gain:
    forecast = runner.forecast
    assert forecast
    return gains.from_estimates(forecast.estimate(settings), forecast.estimate(runner.log.workload.baseline))


def best_known_gain(runner: TrialRunner, race: Race | None, settings: Settings) -> Gain:
    """Returns the race's gain if it has one for these settings, and else the forecast's."""
    gain = race.gain_of(settings) if race else None
    return gain or unraced_gain(runner, settings)
