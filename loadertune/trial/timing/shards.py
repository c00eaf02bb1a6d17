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
# We wait between these numbers of seconds for a worker's empty share to end.
_LONGEST_WAIT = 0.25
_SHORTEST_WAIT = 0.03


def count_shards(dataset: Any) -> int | None:
    """Returns how many shards, such as files, an iterable dataset splits among its workers.

    It pretends to be one of thousands of workers, and finds the first id that gets no sample. It returns None
    if there are very many shards, or if the dataset is not split by shard.
    """

    def worker_with_id(worker_id: int) -> FakeWorker:
        return FakeWorker(worker_id, _WORKERS)

    return first_to_get_nothing(dataset, worker_with_id, _MOST_SHARDS, _LONGEST_WAIT)


def first_to_get_nothing(
    dataset: Any, worker_at: Callable[[int], FakeWorker], last: int, longest_wait: float
) -> int | None:
    """Returns the lowest number for which an iterable dataset gives no sample to `worker_at(number)`.

    That is a made-up worker, which this process pretends to be. A caller makes `number` the worker's id, to
    count the dataset's shards, or else varies the number of workers with it. The search is a bisection, and
    returns None if the dataset gives nothing already for 0, or still gives samples for `last`.
    """
    began = time.perf_counter()
    if not _gets_nothing(dataset, worker_at(last), longest_wait):
        return None
    empty_share_seconds = time.perf_counter() - began
    wait = max(_SHORTEST_WAIT, 4 * empty_share_seconds)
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
    """Returns True if an iterable dataset ends within `wait` seconds without a sample for this worker.

    This process pretends to be that worker. It reads in a thread, since a worker that does get samples may
    wait long for the first.
    """
    samples: list[Any] = []

    def read() -> None:
        """Poses as the worker, and appends the stream's first sample to `samples` if it has one."""
        # `__iter__` may store its share on the dataset, so each attempt gets a copy.
        twin = copy.copy(dataset)
        fake_workers.pose_as(worker, dataset)
        # An empty share raises StopIteration, or a complaint about too many workers.
        samples.append(next(iter(twin)))

    thread = fake_workers.in_the_background(read)
    thread.join(wait)
    return not thread.is_alive() and not samples
