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
_ROUNDS_TO_COMPARE = 2  # Contenders are compared with each other only after this many rounds.
# A contender drops out if the leader was this many times faster in every round.
_FAR_BEHIND = 1.15
# On real steps, the race goes on until it could tell a gain of this size, whatever the stand-in promised.
_DETECTABLE_GAIN = 1.16


class Track(Protocol):
    """Takes the timings of a race. A *turn* times one setting once, and a *round* has a turn of each."""

    def take_turn(self, settings: Settings) -> Trial | None:
        """Times these settings once. Returns None if that failed, which ends the comparison."""

    def may_continue(self, sides: list[Settings], is_extra: bool) -> bool:
        """Returns True if each of `sides` can be timed once more. `is_extra` means beyond the plan."""


@dataclass
class Race:
    """Times the contenders and the user's own settings in alternation, to measure the gain fairly.

    It is filled in turn by turn, so that Ctrl-C keeps the rounds that were finished.
    """

    runner: TrialRunner
    contenders: list[Settings]  # In a tie, an earlier one is preferred.
    has_a_favourite: bool = True  # False if the search did not propose the first contender, or any other.
    # True for a script, whose gain should be timed on its own training steps. If that does not happen,
    # `why_no_real_steps` says why.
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
        """The settings that are still being compared with the user's own: neither failed nor withdrawn."""
        out = [*self.failed, *self._withdrawn]
        return [settings for settings in self.contenders if settings not in out]

    @property
    def challenger(self) -> Settings:
        """The settings whose speed-up over the user's own is reported.

        They are the first of the candidates that are still in the race, unless another is clearly faster.
        """
        if not self.able:
            return self.contenders[0]
        return self.best_of(self.able)

    def best_of(self, contenders: list[Settings]) -> Settings:
        """Returns the first of these settings, unless another was clearly faster in the rounds so far."""
        leader, *rivals = contenders
        if len(self._rounds) < _ROUNDS_TO_COMPARE:
            return leader
        for rival in rivals:
            if gains.is_ahead(self._leads(rival, leader)):
                leader = rival
        return leader

    def withdraw(self, contenders: list[Settings]) -> None:
        """Leaves these settings out of all further rounds of timing."""
        self._withdrawn += contenders

    def start_again(self) -> None:
        """Forgets the timings so far, since those from a new run of the script would not compare."""
        self.turns = []
        self._rounds = []

    def run(self, track: Track, planned_rounds: int) -> None:
        """Times the candidate settings and the user's own in turns, for `planned_rounds` rounds.

        Further rounds follow if the timings were too noisy to show the expected speed-up. `track` takes each
        timing, with a simulated training step or in the script's own loop.
        """
        names = " and ".join(map(str, self.able))
        logger.debug("The race of %s is planned for %s.", names, counted(planned_rounds, "round"))
        if not self._run_until(track, planned_rounds, is_extra=False):
            return
        pairs = self._pairs(self.challenger)
        needed = gains.pairs_needed(pairs, self._gain_to_detect())
        if needed > len(pairs):
            rounds = min(needed, _MOST_ROUNDS)
            logger.debug("The turns were noisy, so the race goes on to %d rounds if it can.", rounds)
            self._run_until(track, rounds, is_extra=True)

    def run_another_round(self, track: Track) -> bool:
        """Times each remaining setting once more. Returns False if that failed, or no round is left."""
        rounds = len(self._rounds) + 1
        return rounds <= _MOST_ROUNDS and self._run_until(track, rounds, is_extra=True)

    def _gain_to_detect(self) -> float:
        """Returns the speed-up ratio that there should be enough rounds of timing to tell from noise.

        That is the expected gain. On a script's own steps it is at most `_DETECTABLE_GAIN`, and it is that
        figure too where no gain is expected.
        """
        expected = self.expected_gain().ratio
        if not self.real_turns or tolerance.LEAST_GAIN < expected < _DETECTABLE_GAIN:
            return expected
        return _DETECTABLE_GAIN

    def _run_until(self, track: Track, rounds: int, is_extra: bool) -> bool:
        """Runs rounds until the race has `rounds` of them. Returns False if it had to stop before that.

        Each round times every remaining candidate and the user's settings. Every second round reverses the
        order, so that a drift in the machine's speed favours none. `is_extra` marks rounds beyond the plan.
        """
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
        """Stops timing each candidate that was far slower than the best one in every round.

        A candidate with less extra code than another stays, since that code must be shown to beat it.
        """
        if len(self._rounds) < _ROUNDS_TO_COMPARE:
            return
        leader = self.challenger
        for rival in self.able:
            if rival == leader or any(has_less_code(rival, other) for other in self.able):
                continue
            if min(self._leads(leader, rival)) > math.log(_FAR_BEHIND):
                logger.debug("%s takes no more turns, because it is far behind %s.", rival, leader)
                self.withdraw([rival])

    def _leads(self, ahead: Settings, behind: Settings) -> list[float]:
        """Returns, for each round, the logarithm of how many times faster `ahead` was than `behind`.

        If the script's DataLoader call builds other loaders too, their estimated runs are added to both
        sides.
        """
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
        """The timings that were taken in a script's own training loop. The trial log does not hold these."""
        return [trial for trial in self.turns if trial.real_steps]

    @property
    def workload(self) -> Workload:
        """The workload, with the training step's time as this race measured it, if it ran a real script."""
        return with_the_real_step(self.runner.log.workload, self.real_turns)

    @property
    def _model(self) -> CostModel:
        """The model that predicts run times, with the best known time for a training step.

        If the competing settings were timed in the script's own training loop (`real_turns`), then
        `self.workload` has the step time from that loop. Otherwise the search's model is used as it is.
        """
        forecast = self.runner.forecast
        assert forecast
        if not self.real_turns:
            return forecast.model
        return replace(forecast.model, workload=self.workload)

    def projection_of(self, turn: Trial) -> Estimate:
        """Returns the whole training run as extrapolated from this one timing."""
        return projection.project(turn, self._model)

    def expected_gain(self) -> Gain:
        """Returns the best candidate's speed-up over the user's settings, as their estimates suggest.

        Unlike `gain`, it does not compare the race's timings round by round.
        """
        return unraced_gain(self.runner, self.challenger)

    def gain(self) -> Gain | None:
        """Returns the best candidate's measured speed-up over the user's own settings.

        It returns None if there have been too few rounds of timing to tell.
        """
        return self.gain_of(self.challenger)

    def gain_of(self, settings: Settings) -> Gain | None:
        """Returns the speed-up of these settings over the user's own, from timing the two in turns.

        It returns None if they dropped out of the race, or if the race has too few rounds.
        """
        if settings not in self.able or not self._has_enough_rounds():
            return None
        estimates = self._estimates()
        sides = [estimates[settings], estimates[self._baseline]]
        gain = gains.from_pairs(self._pairs(settings), len(self._rounds), sides, self.workload)
        return replace(gain, real_steps=bool(self.real_turns))

    def _has_enough_rounds(self) -> bool:
        """Returns True if there are enough paired timings to confirm or to reject the best candidate."""
        pairs = self._pairs(self.challenger)
        if len(pairs) < 2:
            return False
        # Two pairs are too few to confirm most gains, but they are enough to drop a challenger that loses.
        shows_a_loss = statistics.fmean(pairs) < 0
        return shows_a_loss or len(pairs) >= gains.fewest_pairs(self.expected_gain())

    def real_estimates(self) -> dict[Settings, Estimate]:
        """Returns each setting's whole run, as timed in the user's script's own training loop.

        It is empty if the race used a simulated step, or has too few rounds.
        """
        if self.real_turns and self.gain():
            return self._estimates()
        return {}

    def _estimates(self) -> dict[Settings, Estimate]:
        """Returns each setting's run: from the rounds on a script's own steps, or else from all trials."""
        forecast = self.runner.forecast
        assert forecast
        if not self.real_turns:
            return forecast.measured
        model = self._model
        finished: list[Trial] = []
        for turns in self._rounds:
            finished.extend(turns.values())
        runs = projection.runs_by_settings(finished, model)
        estimates = {}
        for settings, estimate in projection.pooled(runs, model).items():
            # With geometric means, the ratio of two runs is the gain.
            seconds = statistics.geometric_mean(run.projected_seconds for run in runs[settings])
            estimates[settings] = replace(estimate, projected_seconds=seconds, real_steps=True)
        return estimates

    def _pairs(self, challenger: Settings) -> list[float]:
        """Returns, for each round, the logarithm of how many times faster `challenger` was.

        It is compared with the user's own settings in the same round.
        """
        ours = [turns[challenger] for turns in self._rounds]
        theirs = [turns[self._baseline] for turns in self._rounds]
        if 0 < len(self._rounds) < gains.USUAL_PAIRS and not self.real_turns:
            # The search's own two trials had the same stand-in step, so they fill a short race up.
            ours += self._search_trials(challenger)
            theirs += self._search_trials(self._baseline)
        pairs = []
        for our_trial, their_trial in zip(ours, theirs, strict=False):
            ratio = self._run_seconds(their_trial) / self._run_seconds(our_trial)
            pairs.append(math.log(ratio))
        return pairs

    def _search_trials(self, settings: Settings) -> list[Trial]:
        """Returns the trials of these settings that the search ran to their end, before the race."""
        trials = self.runner.log.finished_trials(settings)
        return [trial for trial in trials if trial.purpose == "search" and not trial.pruned]

    def _run_seconds(self, trial: Trial) -> float:
        """Returns the length of the whole training run as extrapolated from this one trial."""
        return self.projection_of(trial).projected_seconds


def unraced_gain(runner: TrialRunner, settings: Settings) -> Gain:
    """Returns the speed-up of these settings over the user's own, as the ratio of their estimated runs.

    This is less exact than a race, which compares timings that were taken side by side.
    """
    forecast = runner.forecast
    assert forecast
    ours = forecast.estimate(settings)
    baseline = forecast.estimate(runner.log.workload.baseline)
    return gains.from_estimates(ours, baseline)


def best_known_gain(runner: TrialRunner, race: Race | None, settings: Settings) -> Gain:
    """Returns the speed-up of these settings over the user's own, from the best evidence there is.

    That is the race, which times the two in turns, if it has a result for them. Otherwise it is the ratio of
    their estimated runs.
    """
    if race:
        gain = race.gain_of(settings)
        if gain:
            return gain
    return unraced_gain(runner, settings)
