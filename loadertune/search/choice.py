"""Chooses among estimates: of those that the noise cannot tell from the fastest, the simplest wins."""

import math
from collections.abc import Iterable

from loadertune.remedies import without_speed_ups
from loadertune.results import KEYWORDS, Estimate, Settings, Workload
from loadertune.results.settings import REMEDIES_TIE_RANK
from loadertune.search import tolerance
from loadertune.search.space import SearchSpace


def loading_is_hidden(estimate: Estimate, workload: Workload) -> bool:
    """Returns True if loading hides behind the step, so that no loader could shorten the run noticeably."""
    return 0 < estimate.projected_seconds <= tolerance.LEAST_GAIN * workload.training_seconds


def ties(slower: Estimate, faster: Estimate) -> bool:
    """However noisy the machine is, a tie never gives away a gain that would be worth printing."""
    noise = math.hypot(slower.error, faster.error)
    margin = min(tolerance.LEAST_SHARE, noise)
    extra_remedies = set(faster.settings.remedies) - set(slower.settings.remedies)
    # An answer that has a speed-up is a module to save already, and one more costs its reader little.
    has_a_speed_up = slower.settings != without_speed_ups(slower.settings)
    if extra_remedies and not has_a_speed_up:
        margin *= tolerance.REMEDY_PRICE
    return slower.projected_seconds <= faster.projected_seconds * (1 + margin) + tolerance.LEAST_SECONDS


def fastest(estimates: Iterable[Estimate]) -> Estimate | None:
    return min(estimates, key=lambda estimate: estimate.projected_seconds, default=None)


def choose(estimates: list[Estimate], space: SearchSpace) -> Estimate | None:
    best = fastest(estimates)
    if best is None:
        return None
    tied = [estimate for estimate in estimates if ties(estimate, best)]
    return min(tied, key=lambda estimate: _price(estimate, space))


def _price(estimate: Estimate, space: SearchSpace) -> tuple[object, ...]:
    """Returns a sort key that puts the simplest settings first: defaults, and then smaller counts."""
    settings = estimate.settings
    without_workers = Settings(pin_memory=space.pins_now)
    with_one_worker = without_workers.but(num_workers=1, multiprocessing_context=space.contexts[0])
    parts = [(REMEDIES_TIE_RANK, False, len(settings.remedies))]
    for keyword in KEYWORDS:
        value = getattr(settings, keyword.name)
        usual_values = getattr(without_workers, keyword.name), getattr(with_one_worker, keyword.name)
        count = value if isinstance(keyword.values, range) else 0
        parts.append((keyword.tie_rank, value not in usual_values, count))
    return estimate.stalls, *sorted(parts)
