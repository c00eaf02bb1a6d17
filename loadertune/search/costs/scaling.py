"""Estimates how far workers slow each other down, at worker counts that were not measured.

Storage, locks and memory bandwidth all saturate at some count, and only measurement shows where. Between two
measured counts the estimate is optimistic: throughput grows in proportion until it reaches the better of the
two. So the count that the estimate favours is the one most worth measuring next.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

_APART = 1.25  # Counts that are closer than this ratio differ by less than the noise.
_FLAT = 0.25  # Throughput is flat if it grew by less than this share of what the added workers should bring.


@dataclass(frozen=True, order=True)
class Point:
    """What was measured at one count of workers."""

    workers: int
    slowdown: float  # This is a batch's time in its worker, divided by the cost model's figure for it.
    cores_full: bool = False

    @property
    def throughput(self) -> float:
        """The rate of batches from all these workers, as a multiple of what the model expects of one."""
        return self.workers / self.slowdown


def slowdown_at(points: Sequence[Point], workers: int, hopeful: bool = False) -> float:
    """Returns the factor by which this many workers slow each other down, estimated from measured points.

    `points` must be ordered by worker count. With `hopeful`, more workers are assumed to help even where the
    last ones did not, unless the cores are full.
    """
    below = [point for point in points if point.workers <= workers]
    above = points[len(below) :]
    if not points:
        return 1.0
    if not below:
        return min(1.0, above[0].slowdown)
    last = below[-1]
    if last.workers == workers or (hopeful and not last.cores_full):
        return last.slowdown
    if above:
        return _between(last, above[0], workers)
    if last.cores_full or _has_stopped_growing(below):
        return workers / last.throughput  # Further workers add no throughput.
    return last.slowdown


def _between(lower: Point, upper: Point, workers: int) -> float:
    """Returns an optimistic slowdown for a worker count that lies between two measured points.

    The slowdown is not assumed to get worse, except that throughput never exceeds the better point's.
    """
    progress = math.log(workers / lower.workers) / math.log(upper.workers / lower.workers)
    improvement = min(1.0, upper.slowdown / lower.slowdown)
    hoped_slowdown = lower.slowdown * math.pow(improvement, progress)
    most_throughput = max(lower.throughput, upper.throughput)
    return max(hoped_slowdown, workers / most_throughput)


def _has_stopped_growing(points: list[Point]) -> bool:
    """Returns True if the highest worker count had hardly more throughput than the next clearly lower one."""
    last = points[-1]
    for earlier in reversed(points):
        if _APART * earlier.workers <= last.workers:
            growth = last.throughput / earlier.throughput - 1
            added_workers = last.workers / earlier.workers - 1
            return growth < _FLAT * added_workers
    return False
