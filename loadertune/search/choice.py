"""Among settings that the noise cannot tell apart, the cheapest wins."""

import math
from collections.abc import Iterable

from loadertune.model.result import Estimate
from loadertune.model.settings import DEFAULT_PREFETCH
from loadertune.model.workload import Workload
from loadertune.search.bench import Space

NEGLIGIBLE_SECONDS = 0.02
WORTH_A_TRIAL = 1.03
_WIDEST_TIE = 0.03  # however noisy the machine, never give away more than this
_REMEDY_MUST_GAIN = 3  # times as much: it costs the reader more than a keyword does


def is_hidden(estimate: Estimate, workload: Workload) -> bool:
    """Behind the step, so that no loader could shorten this run by enough to notice."""
    return 0 < estimate.projected_seconds <= WORTH_A_TRIAL * workload.training_seconds


def ties(slower: Estimate, faster: Estimate) -> bool:
    margin = min(_WIDEST_TIE, math.hypot(slower.error, faster.error))
    if set(faster.settings.remedies) - set(slower.settings.remedies):
        margin *= _REMEDY_MUST_GAIN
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
