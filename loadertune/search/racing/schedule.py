"""Plans a race on a script's own steps: how many batches each turn has, and how many rounds there are.

The script can take only so many steps before it would end or save, and the budget has only so many seconds.
The schedule is the longest that fits in both.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from loadertune.protocol.found import FoundLoader
from loadertune.results import Settings
from loadertune.search.costs.forecast import Forecast
from loadertune.search.costs.trial_length import start_and_stop_seconds
from loadertune.search.racing import gain as gains

TOO_FEW_STEPS = "the script has too few steps to spare"
NO_TIME_LEFT = "the budget had no time left for them"
# If the script has fewer training steps than this to spare, settings are compared on a simulated step.
FEWEST_REAL_STEPS = 24

_USUAL_ROUNDS = 4
_TURN_SECONDS = (1.5, 0.7, 0.3, 0.0)  # A turn's timed batches last for the first of these that fits.
_SHORTEST_TURNS = (0.0, 0.3, 0.7)  # These are the least seconds with no, one and two optional contenders.
_MOST_TIMED_BATCHES = 400
_FEWEST_TIMED_WAVES = 2
# Before the timed batches, a turn lets the queue settle for the shorter of these, or for one wave.
_SETTLING_BATCHES = 10
_SETTLING_SECONDS = 0.3
_WARM_UP_UPDATES = 3  # The optimizer's first steps allocate, compile and tune.


@dataclass(frozen=True)
class Turn:
    """The plan for one stretch of a script's training loop that is fed with one setting."""

    settings: Settings
    # This many batches at the start are not timed, while the prefetch queue settles.
    settling: int
    batches: int  # This includes the settling ones.
    expected_seconds: float


@dataclass(frozen=True)
class Schedule:
    """The plan of a race: one untimed warm-up, and then `rounds` rounds with a turn for each setting."""

    warm_up: Turn
    turns: dict[Settings, Turn]
    rounds: int

    def steps(self, rounds: int) -> int:
        """Returns the batches that the script has taken after this many rounds."""
        batches_in_a_round = sum(turn.batches for turn in self.turns.values())
        return self.warm_up.batches + rounds * batches_in_a_round

    @property
    def round_seconds(self) -> float:
        """The expected time of one round, in which every setting is timed once."""
        return sum(turn.expected_seconds for turn in self.turns.values())

    @property
    def seconds(self) -> float:
        """The expected time of the whole race."""
        return self.warm_up.expected_seconds + self.rounds * self.round_seconds


def schedule(
    contenders: list[Settings], forecast: Forecast, loader: FoundLoader, seconds: float
) -> Schedule | str:
    """Plans how to time `contenders` and the user's own settings, in turns, in a script's training loop.

    It returns the longest plan that fits in the steps that the script can spare and in `seconds`, or the
    reason why none does.
    """
    why_not = too_few_steps(contenders, forecast, loader)
    for plan in _plans(contenders, forecast, loader):
        if plan.steps(plan.rounds) > loader.most_real_steps:
            continue
        if plan.seconds <= seconds:
            return plan
        why_not = NO_TIME_LEFT
    return why_not


def too_few_steps(contenders: list[Settings], forecast: Forecast, loader: FoundLoader) -> str:
    """Returns the reason that a script is too short to time `contenders` on, with the steps that it needs."""
    fewest = min(plan.steps(plan.rounds) for plan in _plans(contenders, forecast, loader))
    needed = max(fewest, FEWEST_REAL_STEPS) + 1  # The script's last step is never taken.
    return f"{TOO_FEW_STEPS}, and needs at least {needed} with this loader"


def _plans(contenders: list[Settings], forecast: Forecast, loader: FoundLoader) -> Iterator[Schedule]:
    """Yields every plan for timing `contenders` against the user's own settings, the most thorough first.

    The last contenders are left out where they would make every timing too short. If the first needs extra
    code, the second always stays if it needs none, since the code must be shown to beat it.
    """
    baseline = forecast.model.workload.baseline
    expected = gains.from_estimates(forecast.estimate(contenders[0]), forecast.estimate(baseline))
    fewest_rounds = gains.fewest_pairs(expected)
    warm_up_batches = _WARM_UP_UPDATES * loader.cycle
    warm_ups = [_turn(settings, forecast, 0, warm_up_batches) for settings in (contenders[0], baseline)]
    warm_up = min(warm_ups, key=lambda turn: turn.expected_seconds)

    for sides, turn_seconds in _ways_to_race(contenders, baseline):
        turns = {settings: _timed_turn(settings, forecast, loader.cycle, turn_seconds) for settings in sides}
        for rounds in reversed(range(fewest_rounds, _USUAL_ROUNDS + 1)):
            yield Schedule(warm_up, turns, rounds)


def _ways_to_race(contenders: list[Settings], baseline: Settings) -> Iterator[tuple[list[Settings], float]]:
    """Yields each choice of the settings to compare and the seconds to time each, the most thorough first.

    The timings get shorter first, and then the last `contenders` are left out. The user's own settings,
    `baseline`, are always included.
    """
    fewest = 1
    if len(contenders) > 1 and contenders[0].remedies and not contenders[1].remedies:
        fewest = 2
    for count in reversed(range(fewest, len(contenders) + 1)):
        for turn_seconds in _TURN_SECONDS:
            if turn_seconds >= _SHORTEST_TURNS[count - fewest]:
                yield [*contenders[:count], baseline], turn_seconds


def _timed_turn(settings: Settings, forecast: Forecast, cycle: int, seconds: float) -> Turn:
    """Plans one timing of about `seconds` in a script's loop, after a few batches that fill the queue.

    The timed part covers whole optimizer steps, of `cycle` batches each. Unless a cycle is longer than a wave
    (one batch from each worker), it covers whole waves too.
    """
    wave = max(1, settings.num_workers)
    batch_seconds = max(forecast.estimate(settings).batch_seconds, 1e-4)
    most_settling = 1
    if seconds:
        most_settling = _SETTLING_BATCHES
    wanted_settling = min(most_settling, _SETTLING_SECONDS / batch_seconds)
    settling = _rounded_up(wanted_settling, wave)

    unit = cycle
    if cycle <= wave:
        unit = math.lcm(wave, cycle)
    wanted = min(_MOST_TIMED_BATCHES, seconds / batch_seconds)
    timed = _rounded_up(max(_FEWEST_TIMED_WAVES * wave, wanted), unit)
    return _turn(settings, forecast, settling, settling + timed)


def _rounded_up(count: float, unit: int) -> int:
    """Returns `count` rounded up to a multiple of `unit`, and at least one `unit`."""
    return unit * max(1, math.ceil(count / unit))


def _turn(settings: Settings, forecast: Forecast, settling: int, batches: int) -> Turn:
    """Returns the plan to feed a script's loop `batches` batches, with the time that it should take.

    It is cut to an epoch at most. The first `settling` batches are not timed, while the prefetch queue fills.
    """
    batches = min(batches, forecast.model.workload.batches)
    pace = forecast.pace(settings)
    seconds = pace.warm_up + start_and_stop_seconds(settings, forecast)
    if settings.num_workers > 0:
        seconds += 2 * pace.first_wave  # The queue fills at the start, and drains at the end.
    seconds += batches * forecast.estimate(settings).batch_seconds
    return Turn(settings, settling, batches, seconds)
