"""Chooses among estimates. The simplest settings win, of those that are within noise of the fastest."""

import math
from collections.abc import Iterable

from loadertune.remedies import without_speed_ups
from loadertune.results import KEYWORDS, Estimate, Settings, Workload
from loadertune.results.settings import REMEDIES_TIE_RANK
from loadertune.search import tolerance
from loadertune.search.space import SearchSpace


def loading_is_hidden(estimate: Estimate, workload: Workload) -> bool:
    """Returns True if the run takes hardly longer than its training steps, so no loader could shorten it."""
    return 0 < estimate.projected_seconds <= tolerance.LEAST_GAIN * workload.training_seconds


def ties(slower: Estimate, faster: Estimate) -> bool:
    """Returns True if the `slower` estimate is close enough to the `faster` one to count as equally good.

    The margin is the noise of the two, but never more than the smallest gain that is worth recommending. It
    is wider if the faster settings need extra code, since code must gain more than a keyword.
    """
    noise = math.hypot(slower.error, faster.error)
    margin = min(tolerance.LEAST_SHARE, noise)
    extra_remedies = set(faster.settings.remedies) - set(slower.settings.remedies)
    # With one speed-up the user already has a module of code to keep, so another adds little to read.
    has_a_speed_up = slower.settings != without_speed_ups(slower.settings)
    if extra_remedies and not has_a_speed_up:
        margin *= tolerance.REMEDY_PRICE
    return slower.projected_seconds <= faster.projected_seconds * (1 + margin) + tolerance.LEAST_SECONDS


def fastest(estimates: Iterable[Estimate]) -> Estimate | None:
    """Returns the estimate with the shortest run, or None if there are no estimates."""
    return min(estimates, key=lambda estimate: estimate.projected_seconds, default=None)


def choose(estimates: list[Estimate], space: SearchSpace) -> Estimate | None:
    """Returns the estimate with the simplest settings among those that tie with the fastest, or None."""
    best = fastest(estimates)
    if best is None:
        return None
    tied = [estimate for estimate in estimates if ties(estimate, best)]
    return min(tied, key=lambda estimate: _complexity(estimate, space))


def _complexity(estimate: Estimate, space: SearchSpace) -> tuple[object, ...]:
    """Returns a sort key that puts the simplest settings first.

    Settings that make a worker's exit hang come last. Otherwise the DataLoader keywords and the number of
    remedies (pieces of extra code) are compared in the order of their `tie_rank`. A default value beats any
    other, and then a smaller count wins.
    """
    settings = estimate.settings
    without_workers = Settings(pin_memory=space.pins_now)
    with_one_worker = without_workers.but(num_workers=1, multiprocessing_context=space.contexts[0])
    parts = [(REMEDIES_TIE_RANK, False, len(settings.remedies))]
    for keyword in KEYWORDS:
        value = getattr(settings, keyword.name)
        usual_values = [getattr(without_workers, keyword.name), getattr(with_one_worker, keyword.name)]
        is_unusual = value not in usual_values
        count = 0
        if isinstance(keyword.values, range):
            count = value
        parts.append((keyword.tie_rank, is_unusual, count))
    return estimate.stalls, *sorted(parts)
