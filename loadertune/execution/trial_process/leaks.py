"""Measures, in a worker that is about to end, the memory that loading keeps for good.

It reads the same samples again and again, so caches and copied pages stop growing, and only a leak goes on.
"""

import gc
import itertools
import statistics
import time
from collections.abc import Iterator
from typing import Any

import psutil
from torch.utils.data import IterableDataset

from loadertune.execution.trial_process import internals, seeds

_STRETCH_SECONDS = 0.1
_STRETCHES = 6  # malloc's own growth comes in a few steps, and does not last as long
_LEAST_GROWTH = 128 << 10  # in a stretch
_UNEVEN = 3


def leak_of(dataset: Any, batched: bool, index: Any) -> float:
    """Bytes for each sample, or 0."""
    gc.freeze()  # collecting then skips all that the worker inherited
    samples = _samples(dataset, batched, index)
    next(samples)
    began, count = time.perf_counter(), 0
    while time.perf_counter() - began < _STRETCH_SECONDS:
        next(samples)
        count += 1
    sizes = [_resident()]
    for stretch in range(_STRETCHES):
        if stretch % 2:  # a shuffle buffer grows too, but only until its pass ends
            samples = _samples(dataset, batched, index)
        for _ in range(count):
            next(samples)
        sizes.append(_resident())
        if sizes[-1] - sizes[-2] < _LEAST_GROWTH:
            return 0.0
    growth = [after - before for before, after in itertools.pairwise(sizes)]
    usual = statistics.median(growth)
    return usual / count if _UNEVEN * min(growth) > usual else 0.0


def _samples(dataset: Any, batched: bool, index: Any) -> Iterator[Any]:
    while True:
        seeds.seed_everything(0)  # a sample may draw others into a cache
        if isinstance(dataset, IterableDataset):
            stream = iter(dataset)
            yield next(stream)  # an empty one raises
            yield from stream
        else:
            yield internals.fetch_one(dataset, batched, index)


def _resident() -> int:
    gc.collect()
    return int(psutil.Process().memory_info().rss)
