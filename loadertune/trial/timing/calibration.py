"""Runs a calibration: small batches, no training step, and each fetch timed where it is made.

The first pass reads new samples in growing batches, which separates a batch's fixed cost from a sample's. A
calibration that *explores* then reads the same samples again, to find a cache, and a few from later in the
epoch, to see whether those cost more. A *wave* is one fetch for each worker.
"""

import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from loadertune.protocol.messages import Calibrate, SendHeartbeat
from loadertune.results import BatchShape, Calibration, Fetch
from loadertune.results.workload import SMALL_TENSOR_BYTES
from loadertune.trial.building.builder import BuiltLoader
from loadertune.trial.instrument import Reports
from loadertune.trial.instrumented import FetchOrder, InstrumentedLoader
from loadertune.trial.loaders import LoaderFactory
from loadertune.trial.reading.fields import shape_of
from loadertune.trial.timing.consumer import consume
from loadertune.trial.timing.meter import COUNT_SHARDS, FetchTimer, ShardCounter, TimedBatch
from loadertune.trial.timing.starts import StartTimer

_LONGEST_FETCH = 0.15  # Batches grow until they are full, or take this many seconds.
_GROWTH = 4
_ELSEWHERE = (0.5, 0.9)  # The later places to read at, as fractions of an epoch.
# The number of fetches for each worker. More would not sharpen the mean, unless they are uneven.
_FEWEST_FETCHES = 3
_MOST_FETCHES = 48
_UNEVEN = 3  # Where a few fetches took most of the time, sampling goes on this many times as long.
_SLOW_WARM_UP = 0.2
_MOST_AFTER_A_WARM_UP = 2000  # This limits the fetches, since all of them are saved.


class CalibrationRun:
    """Answers one `Calibrate` request."""

    def __init__(self, built: BuiltLoader, request: Calibrate, heartbeat: SendHeartbeat) -> None:
        self._built = built
        self._request = request
        self._heartbeat = heartbeat
        self._stream = built.workload.stream
        self._batched = built.loader.batch_sampler is not None
        self._wave = max(1, request.settings.num_workers)
        self._timer = StartTimer(request.settings, request.stall_known)

        self._fetches: list[Fetch] = []  # Those of the first pass, with each worker's first.
        self._issued: list[Any] = []
        self._sampling_began = 0.0
        self._batches = 0
        self._samples = 0
        self._shape = BatchShape()
        self._shape_of_samples = 0
        self._shards: int | None = None

    def run(self, loaders: LoaderFactory) -> Calibration:
        request = self._request
        workers = request.settings.num_workers
        # The timer comes first, so that it does not time the counter.
        probes = {"timing": FetchTimer(), "shards": ShardCounter()}
        # With a queue of one, a lone worker idles during the hand-over, so the two costs stay apart.
        depth = min(2, self._wave)
        loader = InstrumentedLoader(
            self._built.loader, loaders, probes, self._heartbeat, prefetch_factor=depth
        )
        threads = torch.get_num_threads()
        rereads: list[Fetch] = []
        elsewhere: list[Fetch] = []
        start = None
        try:
            # A worker has one thread, so in-process loading gets one too.
            torch.set_num_threads(threads if workers else 1)
            self._pass(loader, self._new_indices(), self._fetches)
            if request.explores and self._fetches and self._warm_up < 1:
                self._pass(loader, self._old_indices(), rereads)
            if request.explores and self._fetches and self._built.indices.at(_ELSEWHERE):
                self._pass(loader, self._later_indices(), elsewhere)
            if workers == 1:
                start = self._timer.stop(loader.iterator, self._stream)
        finally:
            loader.stop_workers()
            if not workers:
                torch.set_num_threads(threads)
        return Calibration(
            request.settings,
            first=next(iter(self._fetches), None),
            fetches=tuple(self._fetches[self._wave :] or self._fetches),
            rereads=tuple(rereads[1:]),
            elsewhere=tuple(elsewhere[1::2]),
            start=start,
            batches=self._batches,
            batch=self._shape,
            shards=self._shards,
        )

    def _pass(self, loader: InstrumentedLoader, orders: Iterator[FetchOrder], fetches: list[Fetch]) -> None:
        """Makes one pass, and appends its timings to `fetches`."""
        is_first_pass = loader.iterator is None
        has_workers = self._request.settings.num_workers > 0

        def receive(reports: Reports) -> None:
            timed: TimedBatch = reports["timing"]
            consume(timed.batch, self._built.accelerator)
            receive_seconds = time.process_time() - loader.cpu_before_wait if has_workers else 0.0
            fetches.append(replace(timed.fetch, receive_seconds=receive_seconds))
            if is_first_pass and len(fetches) == self._wave:
                self._timer.first_batch(loader.iterator, timed.fetch.seconds)
                self._sampling_began = time.perf_counter()
            self._weigh(timed)
            self._shards = reports.get("shards", self._shards)

        loader.start_pass(orders, self._timer if is_first_pass else None)
        loader.finish_pass(receive, starting_fetches=self._wave)

    def _weigh(self, timed: TimedBatch) -> None:
        """Estimates a full batch's size from the largest batch so far."""
        if timed.batch is None or timed.fetch.samples <= self._shape_of_samples:
            return
        self._shape_of_samples = timed.fetch.samples
        shape = shape_of(timed.batch)
        scale = max(1.0, self._built.workload.batch_samples / timed.fetch.samples)
        shared = int(shape.shared_bytes * scale)
        small = shape.small_tensors if shared <= shape.tensors * SMALL_TENSOR_BYTES else 0
        self._shape = BatchShape(int(shape.bytes * scale), shared, shape.tensors, small)

    def _new_indices(self) -> Iterator[FetchOrder]:
        for index in self._pieces():
            self._issued.append(index)
            self._samples += len(index) if self._batched else 1
            yield FetchOrder(index)
            if len(self._issued) % self._wave == 0 and self._has_enough():
                break
        if self._counts_shards and self._warm_up >= 1:
            # A stream that is this slow to start gets no second pass, in which the shards would be counted.
            yield FetchOrder(self._issued[0], COUNT_SHARDS)

    def _old_indices(self) -> Iterator[FetchOrder]:
        began = time.perf_counter()
        for number, index in enumerate(self._issued):
            is_late = number > 0 and time.perf_counter() - began > self._request.seconds / 3
            if is_late or number == len(self._issued) - 1:
                yield FetchOrder(index, COUNT_SHARDS if self._counts_shards else None)
                return
            yield FetchOrder(index)

    def _later_indices(self) -> Iterator[FetchOrder]:
        """Makes two fetches at each place, since the first may have to open or seek."""
        timed = self._fetches[1:] or self._fetches
        sample_seconds = sum(fetch.seconds for fetch in timed) / sum(fetch.samples for fetch in timed)
        size = max(1, min(4, int(_LONGEST_FETCH / 4 / sample_seconds)))
        for index in self._built.indices.at(_ELSEWHERE):
            if self._batched:
                keys = list(index)
                yield FetchOrder(keys[:1])
                yield FetchOrder(keys[1 : 1 + size] or keys)
            else:
                yield FetchOrder(index)
                yield FetchOrder(index)

    @property
    def _counts_shards(self) -> bool:
        return self._stream and self._request.explores and bool(self._fetches)

    def _pieces(self) -> Iterator[Any]:
        """Gives the sampler's batches, cut into pieces of the size to be timed next."""
        for index in self._built.indices.starting_at(self._request.offset, self._request.scatters):
            self._batches += 1
            if not self._batched:
                yield index
                continue
            rest = list(index)
            while rest:
                size = self._next_size()
                yield rest[:size]
                if self._request.scatters:
                    break
                rest = rest[size:]

    def _next_size(self) -> int:
        """Batches start at one and two samples and then grow, which separates a batch's fixed cost."""
        request = self._request
        timed = self._fetches[1:]
        if len(self._issued) < self._wave:
            return 1
        if request.size:
            return request.size
        size = 2.0
        if timed:
            quickest = min(fetch.seconds for fetch in timed)
            each = min(fetch.seconds / fetch.samples for fetch in timed)
            largest = max(fetch.samples for fetch in timed)
            size = min(_GROWTH * largest, max(_LONGEST_FETCH, 3 * quickest) / each)
        if request.most_bytes and self._shape.bytes:
            size = min(size, request.most_bytes * self._built.workload.batch_samples / self._shape.bytes)
        return max(1, int(size))

    @property
    def _warm_up(self) -> float:
        return self._fetches[0].seconds if self._stream and self._fetches else 0.0

    def _has_enough(self) -> bool:
        request = self._request
        waves = len(self._issued) // self._wave - 1
        if request.most_samples and self._samples >= request.most_samples:
            return waves > 0
        if not request.seconds or not self._sampling_began:
            return not request.seconds and waves > 0
        sampled = time.perf_counter() - self._sampling_began
        timed = self._fetches[self._wave :]
        if waves < _FEWEST_FETCHES and (sampled < 10 * request.seconds or not waves):
            return False
        largest = max((fetch.samples for fetch in timed), default=1)
        full = self._built.workload.batch_samples
        is_growing = not request.size and 1.5 * largest < min(self._next_size(), full)
        if is_growing and sampled < 10 * request.seconds:
            return False
        if self._warm_up > _SLOW_WARM_UP:  # it may be the first of many blocks that are each read whole
            return sampled > max(request.seconds, self._warm_up / 4) or waves > _MOST_AFTER_A_WARM_UP
        if sampled < request.seconds:
            return waves >= _MOST_FETCHES and self._samples > 1000
        usual = statistics.median(fetch.seconds / fetch.samples for fetch in timed) if timed else 0.0
        is_uneven = sum(fetch.seconds for fetch in timed) > 2 * usual * sum(fetch.samples for fetch in timed)
        return not is_uneven or sampled > _UNEVEN * request.seconds
