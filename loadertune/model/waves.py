"""The steady rate in an epoch's marks. The host uses it to stop sampling, and the search to project."""

import itertools
import math
from collections.abc import Sequence

_CHUNKS = 8


def steady_part(marks: Sequence[tuple[int, float]]) -> Sequence[tuple[int, float]]:
    """The first waves hold the start-up, and what early workers prefetched while late ones started."""
    if len(marks) < 2:
        return [(0, 0.0), *marks]
    return marks[1:] if len(marks) >= 5 else marks


def steady_rate(marks: Sequence[tuple[int, float]]) -> tuple[float, float]:
    """Mean seconds a batch, and its relative standard error. A median would hide stragglers."""
    steady = steady_part(marks)
    batches, seconds = steady[-1][0] - steady[0][0], steady[-1][1] - steady[0][1]
    if batches <= 0 or seconds <= 0:
        return 0.0, 0.0
    rate = seconds / batches
    edges = [*steady[: -1 : max(1, (len(steady) - 1) // _CHUNKS)], steady[-1]]
    misses = [(t1 - t0) - rate * (n1 - n0) for (n0, t0), (n1, t1) in itertools.pairwise(edges)]
    if len(misses) < 2:
        return rate, 0.1
    return rate, math.sqrt(sum(miss**2 for miss in misses) * len(misses) / (len(misses) - 1)) / seconds
