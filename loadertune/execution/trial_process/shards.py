"""Counts a stream's shards, in a worker that is about to end: past the last shard, a worker gets nothing."""

import copy
import time
from typing import Any

from loadertune.execution.trial_process import internals
from loadertune.execution.trial_process.posing import in_the_background

_MOST_SHARDS = 1024
_WORKERS = 4 * _MOST_SHARDS
_LONGEST_WAIT, _SHORTEST_WAIT = 0.25, 0.03  # for an empty share to end


def count_shards(dataset: Any) -> int | None:
    """None if there are very many, or if the stream is split in another way."""
    began = time.perf_counter()
    if not _gets_nothing(dataset, _MOST_SHARDS, _LONGEST_WAIT):
        return None
    wait = max(_SHORTEST_WAIT, 4 * (time.perf_counter() - began))
    low, high = 0, _MOST_SHARDS
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if _gets_nothing(dataset, middle, wait) else (middle + 1, high)
    return low or None


def _gets_nothing(dataset: Any, worker: int, wait: float) -> bool:
    """In a thread, since a share that is not empty may take long to give its first sample."""
    samples: list[Any] = []

    def read() -> None:
        twin = copy.copy(dataset)  # __iter__ may store its share on the dataset
        internals.fake_worker_info(_WORKERS, number=worker)
        samples.append(next(iter(twin)))  # StopIteration, or a complaint about too many workers

    thread = in_the_background(read)
    thread.join(wait)
    return not thread.is_alive() and not samples
