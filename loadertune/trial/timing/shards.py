"""Counts a stream's shards, in a worker that is about to end.

A stream that is split by file gives nothing to a worker whose id is past its last file. So we pose as one of
very many workers, and search by bisection for the first id that gets nothing.
"""

import copy
import time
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
    began = time.perf_counter()
    if not _gets_nothing(dataset, _MOST_SHARDS, _LONGEST_WAIT):
        return None
    wait = max(_SHORTEST_WAIT, 4 * (time.perf_counter() - began))
    low = 0
    high = _MOST_SHARDS
    while low < high:
        middle = (low + high) // 2
        if _gets_nothing(dataset, middle, wait):
            high = middle
        else:
            low = middle + 1
    return low or None


def _gets_nothing(dataset: Any, worker_id: int, wait: float) -> bool:
    """Reads in a thread, since a share that is not empty may take long to give its first sample."""
    samples: list[Any] = []

    def read() -> None:
        # `__iter__` may store its share on the dataset, so each attempt gets a copy.
        twin = copy.copy(dataset)
        fake_workers.pose_as(FakeWorker(worker_id, _WORKERS), dataset)
        # An empty share raises StopIteration, or a complaint about too many workers.
        samples.append(next(iter(twin)))

    thread = fake_workers.in_the_background(read)
    thread.join(wait)
    return not thread.is_alive() and not samples
