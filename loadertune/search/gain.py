"""How much faster than the baseline, with a 90% interval."""

import math
import statistics
from dataclasses import replace

from loadertune.results import Estimate, Gain, Settings, Trial
from loadertune.search.choice import NEGLIGIBLE_SECONDS
from loadertune.search.cost_model import PREDICTION_ERROR, CostModel
from loadertune.search.forecast import Forecast
from loadertune.search.projection import project

_USUAL_PAIRS = 3
_CLEAR, OVERWHELMING = 1.3, 3.0  # gains that owe little, and nothing, to the winner's luck in the search
LEAST_GAIN = 1.02
_Z_95 = 1.645
_T_95 = (6.31, 2.92, 2.35, 2.13, 2.02, 1.94, 1.89, 1.86)  # Student's t, from one degree of freedom up
_PROJECTION_ERROR = 0.012  # that repeats cannot show, since every one is projected alike


def from_estimates(ours: Estimate, baseline: Estimate) -> Gain:
    """Without a race, the noise is for the most part assumed."""
    mean = math.log(baseline.projected_seconds / ours.projected_seconds)
    return _gain(mean, 2 * math.hypot(ours.error, baseline.error), rounds=0)


def is_clear(expected: Gain) -> bool:
    return expected.ratio > _CLEAR and expected.low > 1


def rounds_for(expected: Gain) -> int:
    """With fewer than three, the search's own two trials make one more pair."""
    return 1 if expected.low > OVERWHELMING else 2 if is_clear(expected) else _USUAL_PAIRS


def pairs_of(trials: list[Trial], model: CostModel, challenger: Settings) -> list[float]:
    """The logarithm of each round's gain. A short race is filled up with each side's search trial."""

    def runs(settings: Settings, purpose: str, trials: list[Trial]) -> list[float]:
        own = (t for t in trials if t.purpose == purpose and t.ok and not t.pruned and t.settings == settings)
        return [project(trial, model).projected_seconds for trial in own]

    baseline = model.workload.baseline
    ours = runs(challenger, "race", trials)
    theirs = runs(baseline, "race", trials)[-len(ours) :] if ours else []
    pairs = list(zip(theirs, ours, strict=False))
    if 0 < len(pairs) < _USUAL_PAIRS:
        pairs += zip(runs(baseline, "search", trials), runs(challenger, "search", trials), strict=False)
    return [math.log(slow / fast) for slow, fast in pairs]


def pairs_needed(pairs: list[float], expected_ratio: float) -> int:
    """To tell the expected gain from none, at the noise that these pairs show."""
    if len(pairs) < 2 or expected_ratio <= LEAST_GAIN:
        return 0
    wanted = math.log(expected_ratio) / 1.5
    counts = range(len(pairs), len(_T_95) + 2)
    return next((n for n in counts if _t(n) * statistics.stdev(pairs) / math.sqrt(n) < wanted), counts.stop)


def gain_of(trials: list[Trial], forecast: Forecast, challenger: Settings) -> Gain:
    ours, theirs = (forecast.estimate(s) for s in (challenger, forecast.model.workload.baseline))
    pairs = pairs_of(trials, forecast.model, challenger)
    unraced = from_estimates(ours, theirs)
    if len(pairs) < min(_USUAL_PAIRS, rounds_for(unraced) + 1):
        return unraced
    training = forecast.model.workload.training_seconds
    unseen = (
        (0.0 if e.timed_whole else PREDICTION_ERROR if e.predicted else _PROJECTION_ERROR)
        * max(0.25, 1 - training / e.projected_seconds)
        for e in (ours, theirs)
    )
    seen = _t(len(pairs)) * statistics.stdev(pairs) / math.sqrt(len(pairs))
    rounds = sum(trial.purpose == "race" and trial.ok and trial.settings == challenger for trial in trials)
    spread = math.hypot(seen, _Z_95 * math.hypot(*unseen))
    return _gain(statistics.fmean(pairs), spread, min(rounds, len(pairs)))


def from_real_steps(pairs: list[float]) -> Gain:
    """From the logarithm of each round's gain."""
    seen = _t(len(pairs)) * statistics.stdev(pairs) / math.sqrt(len(pairs))
    gain = _gain(statistics.fmean(pairs), math.hypot(seen, _Z_95 * _PROJECTION_ERROR), len(pairs))
    return replace(gain, real_steps=True)


def wins(gain: Gain, baseline: Estimate) -> bool:
    """A tie keeps the baseline."""
    saved = baseline.projected_seconds * (1 - 1 / gain.ratio)
    return gain.low > 1 and gain.ratio > LEAST_GAIN and saved > NEGLIGIBLE_SECONDS


def _t(pairs: int) -> float:
    return _T_95[min(pairs - 2, len(_T_95) - 1)]


def _gain(mean: float, spread: float, rounds: int) -> Gain:
    return Gain(math.exp(mean), math.exp(mean - spread), math.exp(mean + spread), rounds, rounds > 0)
