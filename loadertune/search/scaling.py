"""How far workers slow each other down, at counts that were not measured.

Storage, locks and memory bandwidth all give out somewhere, and only measurement shows where. Between two
measured counts this is hopeful: throughput grows in proportion until it reaches the better of the two. So
the count that it favours is the one most worth measuring next.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

_APART = 1.25  # closer counts differ by less than the noise
_FLAT = 0.25  # of the growth that the added workers should have brought


@dataclass(frozen=True, order=True)
class Point:
    workers: int
    slowdown: float  # a batch's time in its worker, over the cost model's
    cores_full: bool = False

    @property
    def throughput(self) -> float:
        return self.workers / self.slowdown


def slowdown_at(points: Sequence[Point], workers: int, hopeful: bool = False) -> float:
    """`points` are in order. With `hopeful`, more workers pay even where the last ones did not."""
    below = [point for point in points if point.workers <= workers]
    above = next((point for point in points if point.workers > workers), None)
    if not below:
        return min(1.0, above.slowdown) if above else 1.0
    last = below[-1]
    if last.workers == workers or (hopeful and not last.cores_full):
        return last.slowdown
    if above:
        most = max(last.throughput, above.throughput)
        way = math.log(workers / last.workers) / math.log(above.workers / last.workers)
        return max(last.slowdown * min(1.0, above.slowdown / last.slowdown) ** way, workers / most)
    before = next((point for point in reversed(below) if _APART * point.workers <= last.workers), None)
    if last.cores_full or (before and _is_flat(before, last)):
        return workers / last.throughput
    return last.slowdown


def _is_flat(before: Point, last: Point) -> bool:
    return last.throughput / before.throughput - 1 < _FLAT * (last.workers / before.workers - 1)
