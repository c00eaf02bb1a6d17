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

from loadertune.protocol.probing import FinishedPasses, Probe, ProbedFetch, ProbedLoader
from loadertune.trial import internals, seeds

_SLOWEST_SAMPLE_SECONDS = 0.5  # Slower datasets are not measured, since that takes at least eight samples.
_STRETCH_SECONDS = 0.1  # Memory is measured after each stretch of reading, which takes about this long.
_STRETCHES = 6  # malloc's own growth comes in a few steps, and does not last this long.
_LEAST_GROWTH = 128 << 10  # A leak adds at least this many bytes in every stretch.
_UNEVEN = 3  # Growth is no leak if the median stretch adds this many times as much as the smallest.


class LeakProbe(Probe):
    """Measures the bytes that a worker leaks for each sample."""

    def wants_last_pass(self, passes: FinishedPasses) -> bool:
        """Returns True if samples come quickly enough to afford an extra pass that measures a memory leak."""
        return max(passes.sample_seconds, passes.restart_seconds) <= _SLOWEST_SAMPLE_SECONDS

    def in_last_pass(self, fetch: ProbedFetch) -> float | None:
        """Returns the bytes that this worker leaks for each sample, or None if that cannot be measured."""
        try:
            return _bytes_kept_for_each_sample(fetch)
        except Exception:
            # Some streams cannot be read a second time.
            return None

    def after_reading(self, probed: ProbedLoader, reports: list[float]) -> float:
        """Returns the bytes leaked for each sample, which is 0 if no worker measured them."""
        return max(reports, default=0.0)


def _bytes_kept_for_each_sample(fetch: ProbedFetch) -> float:
    """Reads the same samples repeatedly, and returns the bytes leaked for each, or 0 if there is no leak.

    Only steady growth counts: resident memory must rise by a similar amount in each of several short periods.
    """
    # After this, a collection skips all that the worker inherited.
    gc.freeze()
    samples = _samples_forever(fetch)
    next(samples)

    samples_in_a_stretch = 0
    began = time.perf_counter()
    while time.perf_counter() - began < _STRETCH_SECONDS:
        next(samples)
        samples_in_a_stretch += 1

    sizes = [_resident_bytes()]
    for stretch in range(_STRETCHES):
        if stretch % 2:
            # A shuffle buffer grows too, but only until its pass ends.
            samples = _samples_forever(fetch)
        for _ in range(samples_in_a_stretch):
            next(samples)
        sizes.append(_resident_bytes())
        if sizes[-1] - sizes[-2] < _LEAST_GROWTH:
            return 0.0

    growth = [after - before for before, after in itertools.pairwise(sizes)]
    usual = statistics.median(growth)
    if _UNEVEN * min(growth) <= usual:
        return 0.0
    return usual / samples_in_a_stretch


def _samples_forever(fetch: ProbedFetch) -> Iterator[Any]:
    """Yields the same samples without end: one index of a map-style dataset, or a stream's passes."""
    while True:
        # A sample may draw others at random, and a cache of those would look like a leak.
        seeds.seed_everything(0)
        if isinstance(fetch.dataset, IterableDataset):
            stream = iter(fetch.dataset)
            # An empty stream raises here, where it would otherwise loop for ever.
            yield next(stream)
            yield from stream
        else:
            yield internals.fetch_one(fetch.dataset, fetch.is_batched, fetch.index)


def _resident_bytes() -> int:
    """Collects garbage, and returns this process's resident memory."""
    gc.collect()
    return int(psutil.Process().memory_info().rss)
