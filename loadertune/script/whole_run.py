"""Adds a script's loaders, and the time that it spends outside them, up to its whole run.

The user times a run from its first batch to its last. The gain in the training loop alone would overstate
that, wherever the script also validates, saves or logs between epochs.
"""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from loadertune.protocol.found import FoundLoaders
from loadertune.results import Gain, Result, Trial, WholeRun


class _Part(NamedTuple):
    """One loader's run, now and with the answer."""

    result: Result
    before: float
    after: float


def whole_run(results: Sequence[Result], found: FoundLoaders) -> WholeRun | None:
    """`results` has the training loader's first. Returns None if some loader's run has no time."""
    parts = _parts_of(results)
    if parts is None:
        return None

    outside_seconds = seconds_outside(results[0].trials, results[0].workload.epochs, found)
    whole_before = outside_seconds + _seconds_now(parts)
    whole_after = outside_seconds + _seconds_with(parts, [part.after for part in parts])
    gain = _gain(parts, outside_seconds, whole_before / whole_after)
    keywords_only_seconds = _keywords_only_seconds(parts, outside_seconds)
    return WholeRun(whole_before, whole_after, outside_seconds, gain, keywords_only_seconds)


def _parts_of(results: Sequence[Result]) -> list[_Part] | None:
    parts = []
    for result in results:
        before = result.baseline.projected_seconds
        after = result.recommendation.projected_seconds
        if not before or not after:
            return None
        parts.append(_Part(result, before, after))
    return parts


def _keywords_only_seconds(parts: list[_Part], outside_seconds: float) -> float | None:
    """Returns None if no answer has code, or if one that has code has no keywords to compare with."""
    if not any(part.result.recommendation.settings.remedies for part in parts):
        return None
    afters = []
    for part in parts:
        keywords = part.result.keywords_only
        if not part.result.recommendation.settings.remedies:
            afters.append(part.after)
        elif keywords and keywords.projected_seconds:
            afters.append(keywords.projected_seconds)
        else:
            return None
    return outside_seconds + _seconds_with(parts, afters)


def seconds_outside(trials: Sequence[Trial], epochs: int, found: FoundLoaders) -> float:
    """Returns the time that no tuned loader feeds. `trials` and `epochs` are the training loader's.

    The first end of an epoch also does what is done only once, so later ones count if any were seen.
    """
    in_the_race = [seconds for trial in trials for seconds in trial.epoch_ends]
    later = [*found.epoch_ends[1:], *in_the_race[1:]]
    first = [*found.epoch_ends[:1], *in_the_race[:1]]
    epoch_end = statistics.fmean(later) if later else min(first, default=0.0)
    return epochs * (epoch_end + found.untuned_seconds)


def _seconds_now(parts: list[_Part]) -> float:
    """A second training loader adds only its waits, and real steps have included those already."""
    training, *others = parts
    estimate = training.result.estimate_of(training.result.baseline.settings)
    is_on_real_steps = estimate is not None and estimate.real_steps
    seconds = training.before
    for part in others:
        workload = part.result.workload
        if not workload.also_trains:
            seconds += part.before
        elif not is_on_real_steps:
            seconds += max(0.0, part.before - workload.training_seconds)
    return seconds


def _seconds_with(parts: list[_Part], afters: list[float]) -> float:
    """Loaders that are read side by side save time together, but the slowest of them sets the pace."""
    seconds = _seconds_now(parts)
    at_least = 0.0
    slowest_beside = 0.0
    for part, after in zip(parts, afters, strict=True):
        seconds -= part.before - after
        if part.result.workload.also_trains:
            slowest_beside = max(slowest_beside, after)
        elif part is not parts[0]:
            at_least += after
    return max(seconds, at_least + slowest_beside)


def _gain(parts: list[_Part], outside_seconds: float, ratio: float) -> Gain | None:
    """Each end of the interval takes that end for every loader. The largest saving says how it was timed."""
    by_saving = sorted(parts, key=lambda part: part.before - part.after, reverse=True)
    gains = [part.result.gain for part in by_saving if part.result.gain]
    if not gains:
        return None
    slowest = []
    fastest = []
    for part in parts:
        gain = part.result.gain
        slowest.append(part.after * gain.ratio / gain.low if gain else part.after)
        fastest.append(part.after * gain.ratio / gain.high if gain else part.after)
    before = outside_seconds + _seconds_now(parts)
    low = before / (outside_seconds + _seconds_with(parts, slowest))
    high = before / (outside_seconds + _seconds_with(parts, fastest))
    return replace(gains[0], ratio=ratio, low=low, high=high)
