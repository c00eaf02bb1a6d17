"""Counts a stream's shards, in a worker that is about to end.

A stream that is split by file gives nothing to a worker whose id is past its last file. So we pose as one of
very many workers, and search by bisection for the first id that gets nothing.
"""

import copy
import time
from collections.abc import Callable
from typing import Any

from loadertune.protocol.reading import FakeWorker
from loadertune.trial.reading import fake_workers

_MOST_SHARDS = 1024
_WORKERS = 4 * _MOST_SHARDS
# How long we wait for an empty share to end.
_LONGEST_WAIT = 0.25
_SHORTEST_WAIT = 0.03


def count_shards(dataset: Any) -> int | None:
    """Returns None if there are very many, or if the stream is split in another way."""
    return first_to_get_nothing(
        dataset, lambda number: FakeWorker(number, _WORKERS), _MOST_SHARDS, _LONGEST_WAIT
    )


def first_to_get_nothing(
    dataset: Any, worker_at: Callable[[int], FakeWorker], last: int, longest_wait: float
) -> int | None:
    """Returns the first number up to `last` whose worker gets nothing. It is None if that is 0, or none."""
    began = time.perf_counter()
    if not _gets_nothing(dataset, worker_at(last), longest_wait):
        return None
    wait = max(_SHORTEST_WAIT, 4 * (time.perf_counter() - began))
    low = 0
    high = last
    while low < high:
        middle = (low + high) // 2
        if _gets_nothing(dataset, worker_at(middle), wait):
            high = middle
        else:
            low = middle + 1
    return low or None


def _gets_nothing(dataset: Any, worker: FakeWorker, wait: float) -> bool:
    """Reads in a thread, since a share that is not empty may take long to give its first sample."""
    samples: list[Any] = []

    def read() -> None:
        # `__iter__` may store its share on the dataset, so each attempt gets a copy.
        twin = copy.copy(dataset)
        fake_workers.pose_as(worker, dataset)
        # An empty share raises StopIteration, or a complaint about too many workers.
        samples.append(next(iter(twin)))

    thread = fake_workers.in_the_background(read)
    thread.join(wait)
    return not thread.is_alive() and not samples
