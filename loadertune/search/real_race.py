"""Races the challenger against the baseline on a script's own steps, in turns of some batches each."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from loadertune.model.found import FoundLoader
from loadertune.model.messages import Feed
from loadertune.results import Estimate, Gain, Settings, Trial
from loadertune.search import gain as gains
from loadertune.search.forecast import Forecast
from loadertune.search.projection import estimates_of, project
from loadertune.search.runner import TrialRunner
from loadertune.search.trial_length import start_and_stop_seconds
from loadertune.snippet import snippet_for_trials

Feeder = Callable[[Feed], Trial | str]  # or why the script could take no more steps

_USUAL_ROUNDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 4, 3, 8
_TURN_SECONDS = (1.5, 0.7, 0.3, 0.0)  # of timed batches; the longest that fits is taken
_MOST_TIMED, _FEWEST_TIMED = 400, 2
_SETTLING, _SETTLING_SECONDS = 10, 0.3  # at most, unless a wave of batches is longer
_WARM_UP = 3  # optimizer steps, which allocate, compile and tune


@dataclass(frozen=True)
class Turn:
    settings: Settings
    settling: int
    batches: int  # those included
    seconds: float  # expected


@dataclass(frozen=True)
class Schedule:
    warm_up: Turn
    turns: tuple[Turn, Turn]  # the challenger's, then the baseline's
    rounds: int
    fewest_rounds: int

    def steps(self, rounds: int) -> int:
        return self.warm_up.batches + rounds * sum(turn.batches for turn in self.turns)

    @property
    def round_seconds(self) -> float:
        return sum(turn.seconds for turn in self.turns)

    @property
    def seconds(self) -> float:
        return self.warm_up.seconds + self.rounds * self.round_seconds


@dataclass
class RealRace:
    challenger: Settings
    trials: list[Trial] = field(default_factory=list)
    estimates: dict[Settings, Estimate] = field(default_factory=dict)
    gain: Gain | None = None
    why_not: str = ""  # there is none


def schedule(challenger: Settings, forecast: Forecast, loader: FoundLoader, seconds: float) -> Schedule | str:
    """The longest that fits in the script's steps and in these seconds, or else why none does."""
    baseline = forecast.model.workload.baseline
    ratio = forecast.estimate(baseline).projected_seconds / forecast.estimate(challenger).projected_seconds
    fewest = 2 if ratio > gains.OVERWHELMING else _FEWEST_ROUNDS
    warm_ups = (_turn(s, forecast, 0, _WARM_UP * loader.cycle) for s in (challenger, baseline))
    warm_up = min(warm_ups, key=lambda turn: turn.seconds)
    plans = [
        Schedule(
            warm_up,
            (_timed(challenger, forecast, loader, each), _timed(baseline, forecast, loader, each)),
            n,
            fewest,
        )
        for each in _TURN_SECONDS
        for n in range(_USUAL_ROUNDS, fewest - 1, -1)
    ]
    possible = [plan for plan in plans if plan.steps(plan.rounds) <= loader.most_real_steps]
    if not possible:
        return "the script has too few steps to spare"
    affordable = (plan for plan in possible if plan.seconds <= seconds)
    return next(affordable, "the budget had no time left for them")


def _timed(settings: Settings, forecast: Forecast, loader: FoundLoader, seconds: float) -> Turn:
    """Both marks fall at the end of a wave of batches, and the same distance into an optimizer's cycle."""
    wave, each = max(1, settings.num_workers), max(forecast.estimate(settings).batch_seconds, 1e-4)
    settling = _rounded_up(min(_SETTLING if seconds else 1, _SETTLING_SECONDS / each), wave)
    unit = math.lcm(wave, loader.cycle) if loader.cycle <= wave else loader.cycle
    timed = _rounded_up(max(_FEWEST_TIMED * wave, min(_MOST_TIMED, seconds / each)), unit)
    return _turn(settings, forecast, settling, settling + timed)


def _rounded_up(count: float, unit: int) -> int:
    return unit * max(1, math.ceil(count / unit))


def _turn(settings: Settings, forecast: Forecast, settling: int, batches: int) -> Turn:
    batches, pace = min(batches, forecast.model.workload.batches), forecast.pace(settings)
    ends = (
        pace.warm_up
        + 2 * pace.first_wave * bool(settings.num_workers)
        + start_and_stop_seconds(settings, forecast)
    )
    return Turn(settings, settling, batches, ends + batches * forecast.estimate(settings).batch_seconds)


def run(runner: TrialRunner, plan: Schedule, most_steps: int, feed: Feeder, race: RealRace) -> None:
    """Fills `race` in after each round. How many there are depends on the noise, never on who is ahead."""
    forecast, log = runner.forecast, runner.log
    assert forecast
    workload, offset = log.workload, log.batches_read
    reads_warm = bool(workload.shared_cache) and plan.steps(plan.rounds) > log.unread_batches
    expected = gains.from_estimates(*(forecast.estimate(turn.settings) for turn in plan.turns)).ratio

    def take(turn: Turn) -> Trial | None:
        nonlocal offset
        runner.listener.doing(f"Feeding the script's own steps from {turn.settings}", True)
        snippet = snippet_for_trials(turn.settings, workload)
        start = 0 if reads_warm else offset
        trial = feed(Feed(turn.settings, snippet, start, turn.settling, turn.batches, workload.batches))
        offset += turn.batches + turn.settings.num_workers * turn.settings.prefetch_factor
        if isinstance(trial, str):
            race.why_not = trial
            return None
        return replace(trial, epochs=tuple(replace(epoch, replayed=reads_warm) for epoch in trial.epochs))

    pairs: list[float] = []
    rounds = plan.rounds if take(plan.warm_up) else 0
    while len(pairs) < rounds:
        runs = {}
        for turn in plan.turns[:: -1 if len(pairs) % 2 else 1]:
            if not (trial := take(turn)):
                return
            estimate = project(trial, forecast.model)
            runs[turn] = estimate.projected_seconds
            race.trials.append(trial)
            runner.listener.measured(trial, estimate)
        pairs.append(math.log(runs[plan.turns[1]] / runs[plan.turns[0]]))
        if len(pairs) >= plan.fewest_rounds or (len(pairs) > 1 and statistics.fmean(pairs) < 0):
            race.gain = gains.from_real_steps(pairs)
            race.estimates = _estimates(race.trials, forecast)
        if len(pairs) == plan.rounds:
            rounds = min(_MOST_ROUNDS, gains.pairs_needed(pairs, expected))
        has_room = plan.steps(len(pairs) + 1) <= most_steps and runner.budget.could_fit(plan.round_seconds)
        if len(pairs) >= plan.rounds and (reads_warm != bool(workload.shared_cache) or not has_room):
            return


def _estimates(trials: list[Trial], forecast: Forecast) -> dict[Settings, Estimate]:
    """The two runs' lengths are geometric means, so that their ratio is the gain."""
    pooled = estimates_of(trials, forecast.model)
    for settings, estimate in pooled.items():
        runs = (
            project(trial, forecast.model).projected_seconds for trial in trials if trial.settings == settings
        )
        pooled[settings] = replace(
            estimate, projected_seconds=statistics.geometric_mean(runs), real_steps=True
        )
    return pooled
