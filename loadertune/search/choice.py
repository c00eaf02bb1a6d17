"""Among settings that the noise cannot tell apart, the cheapest wins."""

import math
from collections.abc import Iterable

from loadertune.results import KEYWORDS, Estimate, Settings, Workload
from loadertune.results.settings import REMEDIES_TIE_RANK
from loadertune.search.bench import SearchSpace

NEGLIGIBLE_SECONDS = 0.02
WORTH_A_TRIAL = 1.03
_WIDEST_TIE = 0.03  # however noisy the machine, never give away more than this
_REMEDY_MUST_GAIN = 3  # times as much: it costs the reader more than a keyword does


def is_hidden(estimate: Estimate, workload: Workload) -> bool:
    """Whether loading is hidden behind the step, so that no loader could shorten the run noticeably."""
    return 0 < estimate.projected_seconds <= WORTH_A_TRIAL * workload.training_seconds


def ties(slower: Estimate, faster: Estimate) -> bool:
    margin = min(_WIDEST_TIE, math.hypot(slower.error, faster.error))
    if set(faster.settings.remedies) - set(slower.settings.remedies):
        margin *= _REMEDY_MUST_GAIN
    return slower.projected_seconds <= faster.projected_seconds * (1 + margin) + NEGLIGIBLE_SECONDS


def price(estimate: Estimate, space: SearchSpace) -> tuple[object, ...]:
    """What it asks of the user. Lower is simpler: the default first, then smaller counts."""
    settings, alone = estimate.settings, Settings(pin_memory=space.pins_now)
    usual = alone.but(num_workers=1, multiprocessing_context=space.contexts[0])
    ranked = [(REMEDIES_TIE_RANK, False, len(settings.remedies))]
    for keyword in KEYWORDS:
        value = getattr(settings, keyword.name)
        is_unusual = value not in (getattr(alone, keyword.name), getattr(usual, keyword.name))
        ranked.append((keyword.tie_rank, is_unusual, value if isinstance(keyword.values, range) else 0))
    return estimate.stalls, *sorted(ranked)


def fastest(estimates: Iterable[Estimate]) -> Estimate | None:
    return min(estimates, key=lambda estimate: estimate.projected_seconds, default=None)


def choose(estimates: list[Estimate], space: SearchSpace) -> Estimate | None:
    best = fastest(estimates)
    return best and min((e for e in estimates if ties(e, best)), key=lambda e: price(e, space))
