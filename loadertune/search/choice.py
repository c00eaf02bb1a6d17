"""Among settings that the noise cannot tell apart, the cheapest wins."""

import math
from collections.abc import Iterable

from loadertune.model.result import Estimate
from loadertune.model.settings import DEFAULT_PREFETCH
from loadertune.search.bench import Space

NEGLIGIBLE_SECONDS = 0.02
_WIDEST_TIE = 0.03  # however noisy the machine, never give away more than this
_REMEDY_MUST_GAIN = 0.1  # it costs the reader more than a keyword does


def ties(slower: Estimate, faster: Estimate) -> bool:
    margin = min(_WIDEST_TIE, math.hypot(slower.error, faster.error))
    if set(faster.settings.remedies) - set(slower.settings.remedies):
        margin = min(_REMEDY_MUST_GAIN, margin * 3)
    return slower.projected_seconds <= faster.projected_seconds * (1 + margin) + NEGLIGIBLE_SECONDS


def price(estimate: Estimate, space: Space) -> tuple[object, ...]:
    settings = estimate.settings
    return (
        estimate.stalls,
        settings.multiprocessing_context not in (None, space.contexts[0]),
        len(settings.remedies),
        not settings.in_order,
        settings.num_workers,
        settings.prefetch_factor != DEFAULT_PREFETCH,
        settings.prefetch_factor,
        settings.pin_memory,
        settings.persistent_workers,
    )


def fastest(estimates: Iterable[Estimate]) -> Estimate | None:
    return min(estimates, key=lambda estimate: estimate.projected_seconds, default=None)


def choose(estimates: list[Estimate], space: Space) -> Estimate | None:
    best = fastest(estimates)
    return best and min((e for e in estimates if ties(e, best)), key=lambda e: price(e, space))
