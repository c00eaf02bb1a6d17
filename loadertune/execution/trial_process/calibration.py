"""Runs a calibration: small batches, no training step, and each fetch timed where it is made."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from loadertune.execution.trial_process import internals, meter
from loadertune.execution.trial_process.building import BuiltLoader
from loadertune.execution.trial_process.consumer import consume
from loadertune.execution.trial_process.fields import shape_of
from loadertune.execution.trial_process.loaders import IndexSource, LoaderFactory
from loadertune.execution.trial_process.starts import StartTimer
from loadertune.model.messages import Calibrate, Heartbeat, SendHeartbeat
from loadertune.results import BatchShape, Calibration, Fetch
from loadertune.results.workload import SMALL_TENSOR_BYTES

_LONGEST_FETCH = 0.15  # seconds; batches grow until they are full or take this long
_GROWTH = 4
_ELSEWHERE = (0.5, 0.9)  # of the way through an epoch
_FEWEST_FETCHES, _MOST_FETCHES = 3, 48  # for each worker; more would not sharpen the mean of even ones
_UNEVEN = 3  # times as long to sample, where a few fetches took most of the time
_SLOW_WARM_UP = 0.2
_MOST_AFTER_A_WARM_UP = 2000  # fetches, which are all saved


class CalibrationRun:
    def __init__(self, built: BuiltLoader, request: Calibrate, heartbeat: SendHeartbeat) -> None:
        self._built, self._request, self._heartbeat = built, request, heartbeat
        self._stream = built.workload.stream
        self._batched = built.loader.batch_sampler is not None
        self._wave = max(1, request.settings.num_workers)
        self._fetches: list[Fetch] = []  # each worker's first included
        self._issued: list[Any] = []
        self._sampling_began = 0.0
        self._batches = self._samples = 0
        self._shape, self._shape_of_samples = BatchShape(), 0
        self._shards: int | None = None
        self._iterator: Any = None
        self._timer = StartTimer(request.settings, request.stall_known)

    def run(self, loaders: LoaderFactory) -> Calibration:
        request, collate_fn = self._request, meter.TimingCollate(self._built.loader.collate_fn, self._batched)
        # With a queue of one, a lone worker idles during the hand-over, so the two costs stay apart.
        depth = min(2, self._wave)
        loader = loaders.instrumented(self._new_indices, collate_fn, meter.StartClock, prefetch_factor=depth)
        workers, threads, rereads = request.settings.num_workers, torch.get_num_threads(), list[Fetch]()
        elsewhere: list[Fetch] = []
        try:
            torch.set_num_threads(threads if workers else 1)  # as in a worker
            self._pass(loader, self._new_indices, self._fetches)
            if request.explores and self._fetches and self._warm_up < 1:
                self._pass(loader, self._old_indices, rereads)
            if request.explores and self._fetches and self._built.indices.at(_ELSEWHERE):
                self._pass(loader, self._later_indices, elsewhere)
            start = self._timer.stop(self._iterator, self._stream) if workers == 1 else None
        finally:
            internals.abandon(self._iterator)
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

    def _pass(self, loader: internals.Loader, source: IndexSource, fetches: list[Fetch]) -> None:
        internals.index_sampler(loader).source = source
        self._heartbeat(Heartbeat(starting=True))
        if not loader.num_workers:
            meter.StartClock(None)(0)
        self._iterator = iterator = self._timer.start(loader) if self._iterator is None else iter(loader)
        pids = internals.worker_pids(iterator)
        self._heartbeat(Heartbeat(pids, starting=True))
        cpu = time.process_time()
        for timed_batch in iterator:
            consume(timed_batch.batch, self._built.accelerator)
            received = time.process_time() - cpu if pids else 0.0
            fetches.append(replace(timed_batch.fetch, receive_seconds=received))
            if fetches is self._fetches and len(fetches) == self._wave:
                self._timer.first_batch(iterator, timed_batch.fetch.seconds)
                self._sampling_began = time.perf_counter()
            self._weigh(timed_batch)
            self._shards = timed_batch.shards or self._shards
            self._heartbeat(Heartbeat(pids, starting=len(fetches) < self._wave))
            del timed_batch
            cpu = time.process_time()

    def _weigh(self, timed_batch: meter.TimedBatch) -> None:
        if timed_batch.batch is not None and timed_batch.fetch.samples > self._shape_of_samples:
            shape, self._shape_of_samples = shape_of(timed_batch.batch), timed_batch.fetch.samples
            scale = max(1.0, self._built.workload.batch_samples / timed_batch.fetch.samples)
            shared = int(shape.shared_bytes * scale)
            small = shape.small_tensors if shared <= shape.tensors * SMALL_TENSOR_BYTES else 0
            self._shape = BatchShape(int(shape.bytes * scale), shared, shape.tensors, small)

    def _hooked(self, index: Any, counts_shards: bool = False) -> Any:
        arguments = index, len(index) if self._batched else 1, counts_shards
        if self._request.settings.num_workers:
            return internals.CallWhenUnpickled(meter.begin, *arguments)
        return meter.begin(*arguments)

    def _new_indices(self) -> Iterator[Any]:
        for index in self._pieces():
            self._issued.append(index)
            self._samples += len(index) if self._batched else 1
            yield self._hooked(index)
            if len(self._issued) % self._wave == 0 and self._has_enough():
                break
        if self._counts_shards and self._warm_up >= 1:  # no second pass follows
            yield self._hooked(self._issued[0], counts_shards=True)

    def _old_indices(self) -> Iterator[Any]:
        began = time.perf_counter()
        for number, index in enumerate(self._issued):
            is_late = number > 0 and time.perf_counter() - began > self._request.seconds / 3
            is_last = is_late or number == len(self._issued) - 1
            yield self._hooked(index, is_last and self._counts_shards)
            if is_last:
                return

    def _later_indices(self) -> Iterator[Any]:
        """Two fetches at each place, since the first may have to open or seek."""
        timed = self._fetches[1:] or self._fetches
        each = sum(fetch.seconds for fetch in timed) / sum(fetch.samples for fetch in timed)
        size = max(1, min(4, int(_LONGEST_FETCH / 4 / each)))
        for index in self._built.indices.at(_ELSEWHERE):
            keys = list(index) if self._batched else []
            for piece in (keys[:1], keys[1 : 1 + size] or keys) if self._batched else (index, index):
                yield self._hooked(piece)

    @property
    def _counts_shards(self) -> bool:
        return self._stream and self._request.explores and bool(self._fetches)

    def _pieces(self) -> Iterator[Any]:
        """The sampler's batches, cut up."""
        for index in self._built.indices.starting_at(self._request.offset, self._request.scatters):
            self._batches += 1
            if not self._batched:
                yield index
                continue
            rest = list(index)
            while rest:
                size = self._next_size()
                piece, rest = rest[:size], [] if self._request.scatters else rest[size:]
                yield piece

    def _next_size(self) -> int:
        """Batches start at one and two samples and then grow, which separates a batch's fixed cost."""
        request, timed = self._request, self._fetches[1:]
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
        request, waves = self._request, len(self._issued) // self._wave - 1
        if request.most_samples and self._samples >= request.most_samples:
            return waves > 0
        if not request.seconds or not self._sampling_began:
            return not request.seconds and waves > 0
        sampled, timed = time.perf_counter() - self._sampling_began, self._fetches[self._wave :]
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
