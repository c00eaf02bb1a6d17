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
from loadertune.trial.reading.fields import size_of
from loadertune.trial.timing.consumer import consume
from loadertune.trial.timing.meter import COUNT_SHARDS, FetchTimer, ShardCounter, TimedBatch
from loadertune.trial.timing.starts import StartTimer

_LONGEST_FETCH = 0.15  # Batches grow until they are full, or take this many seconds.
_GROWTH = 4  # A batch has at most this many times the samples of the largest so far.
_MOST_LATER_SAMPLES = 4  # A fetch from later in the epoch has at most this many samples.
_ELSEWHERE = (0.5, 0.9)  # The later places to read at, as fractions of an epoch.
# The number of fetches for each worker. More would not sharpen the mean, unless they are uneven.
_FEWEST_FETCHES = 3
_MOST_FETCHES = 48
_UNEVEN = 3  # Where a few fetches took most of the time, sampling goes on this many times as long.
_MOST_OVERTIME = 10  # To get enough fetches or full ones, sampling may go on this many times as long.
_MANY_SAMPLES = 1000  # Sampling ends early only once it has read more than this many.
# A stream's *warm-up* is the time of its first fetch. These two are in seconds.
_SLOW_WARM_UP = 0.2
_WARM_UP_NOT_TO_REPEAT = 1.0
_MOST_AFTER_A_WARM_UP = 2000  # This limits the fetches, since all of them are saved.


def _is_uneven(fetches: list[Fetch]) -> bool:
    """Returns True if the mean time of a sample is over twice the median, as when a few fetches are slow."""
    if not fetches:
        return False
    median_seconds = statistics.median(fetch.seconds / fetch.samples for fetch in fetches)
    total_seconds = sum(fetch.seconds for fetch in fetches)
    total_samples = sum(fetch.samples for fetch in fetches)
    return total_seconds > 2 * median_seconds * total_samples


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

        self._fetches: list[Fetch] = []  # These are all the first pass's timings, from its first fetch.
        self._issued: list[Any] = []  # These are the indices that the first pass has asked for.
        self._sampling_began = 0.0
        self._batches = 0
        self._samples = 0
        self._shape = BatchShape()
        self._shape_of_samples = 0
        self._shards: int | None = None

    def run(self, loaders: LoaderFactory) -> Calibration:
        """Times a few small fetches, from which the search predicts the speed of other settings.

        The first pass reads new samples. If the request `explores`, a second reads them again to find a
        cache, and a third reads from later in the epoch.
        """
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
            threads_while_timing = threads if workers else 1
            torch.set_num_threads(threads_while_timing)
            self._time_one_pass(loader, self._new_indices(), self._fetches)
            if request.explores and self._fetches and self._warm_up < _WARM_UP_NOT_TO_REPEAT:
                self._time_one_pass(loader, self._old_indices(), rereads)
            if request.explores and self._fetches and self._built.indices.at(_ELSEWHERE):
                self._time_one_pass(loader, self._later_indices(), elsewhere)
            if workers == 1:
                start = self._timer.stop(loader.iterator, self._stream)
        finally:
            loader.stop_workers()
            if not workers:
                torch.set_num_threads(threads)

        first_fetch = self._fetches[0] if self._fetches else None
        # Each worker's first fetch includes its warm-up, and is left out unless there are no others.
        warm_fetches = self._fetches[self._wave :] or self._fetches
        return Calibration(
            request.settings,
            first=first_fetch,
            fetches=tuple(warm_fetches),
            rereads=tuple(rereads[1:]),
            elsewhere=tuple(elsewhere[1::2]),  # Only the second of the two fetches at each place counts.
            start=start,
            batches=self._batches,
            batch=self._shape,
            shards=self._shards,
        )

    def _time_one_pass(
        self, loader: InstrumentedLoader, orders: Iterator[FetchOrder], fetches: list[Fetch]
    ) -> None:
        """Makes the fetches in `orders` in one pass of the loader, and appends timings to `fetches`."""
        is_first_pass = loader.iterator is None
        has_workers = self._request.settings.num_workers > 0

        def receive(reports: Reports) -> None:
            """Uses one batch as training would, and records its timing and its size."""
            timed: TimedBatch = reports["timing"]
            consume(timed.batch, self._built.accelerator)
            receive_seconds = 0.0
            if has_workers:
                receive_seconds = time.process_time() - loader.cpu_before_wait
            fetches.append(replace(timed.fetch, receive_seconds=receive_seconds))
            if is_first_pass and len(fetches) == self._wave:
                self._timer.first_batch(loader.iterator, timed.fetch.seconds)
                self._sampling_began = time.perf_counter()
            self._estimate_batch_size(timed)
            self._shards = reports.get("shards", self._shards)

        start_timer = self._timer if is_first_pass else None
        loader.start_pass(orders, start_timer)
        loader.finish_pass(receive, starting_fetches=self._wave)

    def _estimate_batch_size(self, timed: TimedBatch) -> None:
        """Estimates a full batch's bytes and tensors, by scaling up the largest partial batch so far."""
        if timed.batch is None or timed.fetch.samples <= self._shape_of_samples:
            return
        self._shape_of_samples = timed.fetch.samples
        shape = size_of(timed.batch)
        scale = max(1.0, self._built.workload.batch_samples / timed.fetch.samples)
        shared_bytes = int(shape.shared_bytes * scale)
        small_tensors = 0
        stays_small = shared_bytes <= shape.tensors * SMALL_TENSOR_BYTES
        if stays_small:
            small_tensors = shape.small_tensors
        self._shape = BatchShape(int(shape.bytes * scale), shared_bytes, shape.tensors, small_tensors)

    def _new_indices(self) -> Iterator[FetchOrder]:
        """Yields the first pass's fetches, of samples not read before, until enough has been timed.

        Each worker gets the same number of fetches.
        """
        for index in self._pieces():
            self._issued.append(index)
            samples = len(index) if self._batched else 1
            self._samples += samples
            yield FetchOrder(index)
            if len(self._issued) % self._wave == 0 and self._has_enough():
                break
        if self._counts_shards and self._warm_up >= _WARM_UP_NOT_TO_REPEAT:
            # A stream that is this slow to start gets no second pass, in which the shards would be counted.
            yield FetchOrder(self._issued[0], COUNT_SHARDS)

    def _old_indices(self) -> Iterator[FetchOrder]:
        """Yields the first pass's fetches again, for a third of its time. A cache would make them faster."""
        began = time.perf_counter()
        for number, index in enumerate(self._issued):
            is_late = number > 0 and time.perf_counter() - began > self._request.seconds / 3
            is_last = is_late or number == len(self._issued) - 1
            if is_last:
                plan = COUNT_SHARDS if self._counts_shards else None
                yield FetchOrder(index, plan)
                return
            yield FetchOrder(index)

    def _later_indices(self) -> Iterator[FetchOrder]:
        """Yields small fetches from later in the epoch, to show whether samples cost more there.

        It makes two fetches at each place, since the first may have to open a file or to seek.
        """
        timed = self._fetches[1:] or self._fetches
        total_seconds = sum(fetch.seconds for fetch in timed)
        total_samples = sum(fetch.samples for fetch in timed)
        sample_seconds = total_seconds / total_samples
        allowed_seconds = _LONGEST_FETCH / 4  # There are four fetches in all.
        affordable_samples = int(allowed_seconds / sample_seconds)
        size = max(1, min(_MOST_LATER_SAMPLES, affordable_samples))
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
        """True if the dataset is iterable, and the request asks how many shards, such as files, it has."""
        return self._stream and self._request.explores and bool(self._fetches)

    def _pieces(self) -> Iterator[Any]:
        """Yields the sampler's batches of indices, cut into smaller lists of the size to be timed next."""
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
        """Returns the number of samples for the next fetch.

        Fetches start at one and two samples and then grow, which separates a batch's fixed cost from a
        sample's.
        """
        request = self._request
        timed = self._fetches[1:]
        if len(self._issued) < self._wave:
            return 1
        if request.size:
            return request.size
        size = 2.0
        if timed:
            quickest_fetch = min(fetch.seconds for fetch in timed)
            sample_seconds = min(fetch.seconds / fetch.samples for fetch in timed)
            largest = max(fetch.samples for fetch in timed)
            # If even the quickest fetch is slow, one may take three times as long, so that it can grow.
            allowed_seconds = max(_LONGEST_FETCH, 3 * quickest_fetch)
            size = min(_GROWTH * largest, allowed_seconds / sample_seconds)
        if request.most_bytes and self._shape.bytes:
            samples_that_fit = request.most_bytes * self._built.workload.batch_samples / self._shape.bytes
            size = min(size, samples_that_fit)
        return max(1, int(size))

    @property
    def _warm_up(self) -> float:
        """The seconds that an iterable dataset took for its first fetch. It is 0 for a map-style one."""
        if self._stream and self._fetches:
            return self._fetches[0].seconds
        return 0.0

    def _has_enough(self) -> bool:
        """Returns True once enough fetches have been timed to estimate what a sample and a batch cost.

        It goes past the requested time if the fetches are few, still growing in size, or uneven. A wave is
        one fetch for each worker.
        """
        request = self._request
        waves = len(self._issued) // self._wave - 1  # The first wave only warms the workers up.
        has_all_its_samples = request.most_samples and self._samples >= request.most_samples
        if has_all_its_samples or not request.seconds:
            return waves > 0
        if not self._sampling_began:
            return False

        elapsed = time.perf_counter() - self._sampling_began
        timed = self._fetches[self._wave :]
        may_go_on = elapsed < _MOST_OVERTIME * request.seconds
        if waves == 0 or (waves < _FEWEST_FETCHES and may_go_on):
            return False
        if self._is_growing(timed) and may_go_on:
            return False
        if self._warm_up > _SLOW_WARM_UP:
            # The stream may read its data in large blocks, of which the slow first fetch was only the first.
            return elapsed > max(request.seconds, self._warm_up / 4) or waves > _MOST_AFTER_A_WARM_UP
        if elapsed < request.seconds:
            return waves >= _MOST_FETCHES and self._samples > _MANY_SAMPLES
        if _is_uneven(timed):
            return elapsed > _UNEVEN * request.seconds
        return True

    def _is_growing(self, timed: list[Fetch]) -> bool:
        """Returns True if the next fetch would be clearly larger than any of these, and so worth timing."""
        if self._request.size:
            return False
        largest = max((fetch.samples for fetch in timed), default=1)
        next_size = min(self._next_size(), self._built.workload.batch_samples)
        return next_size > 1.5 * largest
