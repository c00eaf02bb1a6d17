"""The statistics of a gain: how many times faster than the baseline, with a 90% interval.

A *pair* is the logarithm of the gain in one round of a race, in which each side had one turn.
"""

import math
import statistics

from loadertune.results import Estimate, Gain, Workload
from loadertune.search import tolerance
from loadertune.search.costs.cost_model import uncertain_share

USUAL_PAIRS = 3
# The search picks the fastest of many trials, which is partly luck. Luck explains little of a gain above
# the first of these ratios, and nothing of one above the second.
_CLEAR = 1.3
_OVERWHELMING = 3.0
# A gain above this ratio may be recommended even if it is only likely, and not sure.
_TOO_LARGE_TO_DROP = 1.1

# The 95th percentile of the normal distribution gives a two-sided 90% interval.
_Z_95 = 1.645
# These are the 95th percentiles of Student's t, from one degree of freedom up.
_T_95 = (6.31, 2.92, 2.35, 2.13, 2.02, 1.94, 1.89, 1.86)
_PROJECTION_ERROR = 0.012  # Repeats cannot show this error, since every one is projected alike.


def from_estimates(ours: Estimate, baseline: Estimate) -> Gain:
    """Returns how many times faster `ours` is than the user's own settings, from separate estimates.

    This is for settings that were not timed side by side. Its interval is two standard errors wide on each
    side, and rests mostly on assumed noise.
    """
    mean = math.log(baseline.projected_seconds / ours.projected_seconds)
    spread = 2 * math.hypot(ours.error, baseline.error)
    return _gain(mean, spread, rounds=0)


def from_pairs(pairs: list[float], rounds: int, sides: list[Estimate], workload: Workload) -> Gain:
    """Returns the speed-up of one setting over another that was timed in turns with it, with a 90% interval.

    `pairs` has the logarithm of the speed-up in each round. `sides` has the estimates of the two settings.
    Their errors from extrapolating short timings to a whole run widen the interval.
    """
    unseen_errors = [_unseen_error(estimate, workload) for estimate in sides]
    unseen_spread = _Z_95 * math.hypot(*unseen_errors)
    seen_spread = _spread(statistics.stdev(pairs), len(pairs))
    return _gain(statistics.fmean(pairs), math.hypot(seen_spread, unseen_spread), rounds)


def _unseen_error(estimate: Estimate, workload: Workload) -> float:
    """Returns the relative error of projecting a whole run, which repeats share and so cannot reveal."""
    if estimate.timed_whole:
        return 0.0
    error = _PROJECTION_ERROR
    if estimate.predicted:
        error = tolerance.PREDICTION_ERROR
    return error * uncertain_share(estimate.projected_seconds, workload)


def is_clear(expected: Gain) -> bool:
    """Returns True if the expected gain is too large to be explained by lucky timings in the search."""
    return expected.ratio > _CLEAR and expected.low > 1


def fewest_pairs(expected: Gain) -> int:
    """Returns how many side-by-side timings of the two settings are needed to confirm a gain this large."""
    if expected.low > _OVERWHELMING:
        return 2
    return USUAL_PAIRS


def pairs_needed(pairs: list[float], expected_ratio: float) -> int:
    """Returns how many paired timings would tell the expected gain from no gain, at the noise in `pairs`.

    It returns 0 if the noise is not known yet, or if the gain is too small to be worth confirming.
    """
    if len(pairs) < 2 or expected_ratio <= tolerance.LEAST_GAIN:
        return 0
    wanted_spread = math.log(expected_ratio) / 1.5  # The gain should exceed the spread with a margin.
    deviation = statistics.stdev(pairs)
    count = len(pairs)
    while count <= len(_T_95) + 1 and _spread(deviation, count) >= wanted_spread:
        count += 1
    return count


def wins(gain: Gain, baseline_seconds: float) -> bool:
    """Returns True if a speed-up is sure and large enough to recommend.

    It is sure if its whole confidence interval is above 1. `baseline_seconds` is the length of the run with
    the user's own settings.
    """
    saved_seconds = baseline_seconds * (1 - 1 / gain.ratio)
    return gain.low > 1 and gain.ratio > tolerance.LEAST_GAIN and saved_seconds > tolerance.LEAST_SECONDS


def is_likely(gain: Gain) -> bool:
    """Returns True if the gain is over 10%, and would be sure with an interval half as wide.

    Dropping such a gain would be a greater risk than recommending it.
    """
    half_as_low = math.sqrt(gain.low * gain.ratio)
    return gain.ratio > _TOO_LARGE_TO_DROP and half_as_low > 1


def is_ahead(leads: list[float]) -> bool:
    """Returns True if one setting's mean lead over another is worth having, and above its standard error.

    `leads` has, for each round of side-by-side timings, the logarithm of how many times faster it was.
    """
    error = statistics.stdev(leads) / math.sqrt(len(leads))
    return statistics.fmean(leads) > max(math.log(tolerance.LEAST_GAIN), error)


def _spread(deviation: float, pairs: int) -> float:
    """Returns half the width of the 90% interval for the mean of `pairs` values with this deviation."""
    degrees_of_freedom = min(pairs - 1, len(_T_95))
    return _T_95[degrees_of_freedom - 1] * deviation / math.sqrt(pairs)


def _gain(mean: float, spread: float, rounds: int) -> Gain:
    """Returns the `Gain` whose logarithm is `mean`, with an interval of `spread` on either side of that."""
    return Gain(
        ratio=math.exp(mean),
        low=math.exp(mean - spread),
        high=math.exp(mean + spread),
        rounds=rounds,
        interleaved=rounds > 0,
    )
