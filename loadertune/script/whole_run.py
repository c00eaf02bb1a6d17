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
    """One loader's result, and its run's seconds with the present and with the recommended settings."""

    result: Result
    before: float
    after: float


def whole_run(results: Sequence[Result], found: FoundLoaders) -> WholeRun | None:
    """Return the time of a script's whole run, now and with the answer, from its loaders' results.

    The training loader's result comes first in `results`. Return None if any loader's run time is unknown.
    """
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
    """Pair each loader's result with its run times before and after, or return None if any is unknown."""
    parts = []
    for result in results:
        before = result.baseline.projected_seconds
        after = result.recommendation.projected_seconds
        if not before or not after:
            return None
        parts.append(_Part(result, before, after))
    return parts


def _keywords_only_seconds(parts: list[_Part], outside_seconds: float) -> float | None:
    """Return the whole run's time if every loader got its best keywords, and no extra code.

    Return None if no answer has extra code, or if a loader that has some has no time for keywords alone.
    """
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
    """Return the script's seconds outside the tuned loaders: work between epochs, and untuned loaders.

    `trials` and `epochs` are the training loader's. The work after a first epoch includes things that happen
    only once, such as imports, so the times after later epochs are used if any were seen.
    """
    in_the_race: list[float] = []
    for trial in trials:
        in_the_race += trial.epoch_ends
    later = [*found.epoch_ends[1:], *in_the_race[1:]]
    first = [*found.epoch_ends[:1], *in_the_race[:1]]
    epoch_end = min(first, default=0.0)
    if later:
        epoch_end = statistics.fmean(later)
    return epochs * (epoch_end + found.untuned_seconds)


def _seconds_now(parts: list[_Part]) -> float:
    """Return the seconds that all of a script's loaders and their steps take with the present settings.

    A second loader that is read in the training loop shares the first one's steps, so it adds only its waits.
    It adds nothing if the first was timed in the script's own loop, which included those waits.
    """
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
    """Return the seconds that all of a script's loaders take if their own runs take `afters`.

    Each loader's saving is subtracted from the present total. The total cannot fall below the slowest second
    training loader, which sets the pace of training, plus the loaders that are read apart from training.
    """
    seconds = _seconds_now(parts)
    apart_from_training = 0.0
    slowest_beside = 0.0
    for part, after in zip(parts, afters, strict=True):
        seconds -= part.before - after
        if part.result.workload.also_trains:
            slowest_beside = max(slowest_beside, after)
        elif part is not parts[0]:
            apart_from_training += after
    return max(seconds, apart_from_training + slowest_beside)


def _gain(parts: list[_Part], outside_seconds: float, ratio: float) -> Gain | None:
    """Return the whole run's speed-up `ratio` with its interval, or None if no loader has a gain.

    The low end assumes that every loader is at the low end of its own interval, and the high end likewise.
    The facts on how it was timed, such as the number of rounds, are those of the loader that saves the most.
    """
    by_saving = sorted(parts, key=lambda part: part.before - part.after, reverse=True)
    gains = [part.result.gain for part in by_saving if part.result.gain]
    if not gains:
        return None
    slowest = []
    fastest = []
    for part in parts:
        gain = part.result.gain
        if gain is None:
            slowest.append(part.after)
            fastest.append(part.after)
        else:
            slowest.append(part.after * gain.ratio / gain.low)
            fastest.append(part.after * gain.ratio / gain.high)
    before = outside_seconds + _seconds_now(parts)
    low = before / (outside_seconds + _seconds_with(parts, slowest))
    high = before / (outside_seconds + _seconds_with(parts, fastest))
    return replace(gains[0], ratio=ratio, low=low, high=high)
