"""Times one setting: a real DataLoader, through the very snippet that would be printed."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from loadertune.errors import Unsupported
from loadertune.execution.trial_process import internals
from loadertune.execution.trial_process.building import BuiltLoader
from loadertune.execution.trial_process.consumer import consume
from loadertune.execution.trial_process.fields import shape_of
from loadertune.execution.trial_process.loaders import LoaderFactory
from loadertune.execution.trial_process.peers import Peers
from loadertune.execution.trial_process.step import SimulatedStep
from loadertune.execution.trial_process.window import Window
from loadertune.model.messages import Heartbeat, Measure, SendHeartbeat
from loadertune.results import BatchShape, Epoch, RankTiming, Trial, Usage
from loadertune.system.processes import cpu_seconds_of, memory_of, private_memory_of

_SLOW_START = 0.5


class Stopwatch:
    """A clock that our own bookkeeping can be taken off."""

    def __init__(self) -> None:
        self._began = time.perf_counter()

    def read(self) -> float:
        return time.perf_counter() - self._began

    def rewind_to(self, seconds: float) -> None:
        self._began = time.perf_counter() - seconds


class KeptWorkers:
    """A persistent loader whose workers were costly to start, left running for later trials."""

    def __init__(self) -> None:
        self.loader: internals.Loader | None = None
        self.iterator: Any = None

    def release(self) -> None:
        internals.abandon(self.iterator)
        self.loader = self.iterator = None


class TrialRun:
    def __init__(
        self, built: BuiltLoader, request: Measure, heartbeat: SendHeartbeat, kept: KeptWorkers
    ) -> None:
        self._built, self._request, self._heartbeat, self._kept = built, request, heartbeat, kept
        self._wave = max(1, request.settings.num_workers)
        self._stalls = internals.SlowExitCounter(request.stall_known)
        self._iterator: Any = None
        self._window = self._new_window()
        self._source: Iterator[Any] = iter(())
        self._issued: list[Any] = []
        self._all_issued = False
        self._cut_short = False
        self._replaying = False
        self._offset = request.offset
        self._usage: Usage | None = None
        self._batch = BatchShape()
        self._step = SimulatedStep.of(built.workload, request.length.skipped_step_seconds)
        self._peers = Peers()
        self._enough = False  # for any rank, so that all stop after the same batch
        self._rank_timing: RankTiming | None = None
        self._alive = Heartbeat()

    def run(self, loaders: LoaderFactory) -> Trial:
        accelerator, request = self._built.accelerator, self._request
        with contextlib.closing(self._step), contextlib.ExitStack() as stack:
            if accelerator:
                stack.enter_context(accelerator.warm_pinned_memory(request.settings, request.batch))
            if self._request.reuse_workers and self._kept.loader is not None:
                return self._on_kept_workers(self._kept.loader)
            return self._on_new_workers(loaders)

    def _on_kept_workers(self, loader: internals.Loader) -> Trial:
        settings, self._iterator = self._request.settings, self._kept.iterator
        internals.index_sampler(loader).source = self._indices
        with internals.using_only(self._iterator, settings.num_workers, settings.prefetch_factor):
            return replace(self._epochs(loader), reused_workers=True, kept_workers=True)

    def _on_new_workers(self, loaders: LoaderFactory) -> Trial:
        clock = Stopwatch()
        loader = loaders.real(self._indices)
        setup_seconds = clock.read()
        try:
            trial = replace(self._epochs(loader), setup_seconds=setup_seconds)
            if self._request.keep_workers and internals.is_plain(self._iterator):
                self._kept.loader, self._kept.iterator, self._iterator = loader, self._iterator, None
                return replace(trial, kept_workers=True)
            clock, skipped = Stopwatch(), self._stalls.seconds_skipped
            internals.shut_down(self._iterator)
            closing = max(0.0, clock.read() + self._stalls.seconds_skipped - skipped)
        finally:
            internals.abandon(self._iterator)
        *earlier, last = trial.epochs
        last = replace(last, shutdown=last.shutdown + closing)
        return replace(trial, epochs=(*earlier, last), stalled_workers=self._stalls.stalled)

    def _epochs(self, loader: internals.Loader) -> Trial:
        with self._peers.heartbeats_while_waiting(lambda: self._heartbeat(self._alive)):
            self._peers.any(True)  # all ranks start together
            with internals.timing_starts() as starts:
                epochs = [self._epoch(loader)]
            while not self._peers.any(not self._wants_another(epochs))[0]:
                self._replaying = self._request.replay and not epochs[-1].complete
                epochs.append(self._epoch(loader))
        further = starts.blocked[1 : self._request.settings.num_workers]  # the first may launch a forkserver
        return Trial(
            self._request.settings,
            epochs=tuple(epochs),
            usage=self._usage,
            batch=self._batch,
            pickling_seconds=starts.pickling,
            pruned=self._window.pruned,
            paces=(self._rank_timing,) if self._rank_timing and self._peers.present else (),
            blocked_seconds=sum(further) / max(1, len(further)),
            skipped_step_seconds=self._request.length.skipped_step_seconds,
        )

    def _new_window(self) -> Window:
        return Window(self._request.length, self._wave, self._request.expected_batches)

    def _wants_another(self, epochs: list[Epoch]) -> bool:
        settings, length = self._request.settings, self._request.length
        if len(epochs) >= length.epochs or self._window.pruned:
            return False
        if len(epochs) >= 2:
            spent = sum(epoch.seconds + epoch.shutdown for epoch in epochs[1:])
            return epochs[-1].complete and spent * len(epochs) / (len(epochs) - 1) < length.least
        if not epochs[0].complete:
            return self._request.replay  # else a second sample would only be more of the first
        if not settings.persistent_workers and self._stalls.stalled:
            return False
        if settings.num_workers and settings.multiprocessing_context == "forkserver":
            return True  # only its first epoch starts the server
        if not settings.persistent_workers and settings.num_workers and epochs[0].first_batch > _SLOW_START:
            return False  # new workers would only repeat the first epoch
        return epochs[0].seconds - epochs[0].start < 8 * length.most or self._request.replay

    def _indices(self) -> Iterator[Any]:
        self._issued = []
        self._cut_short = self._replaying
        most = self._request.length.most_batches
        for index in itertools.islice(self._source, self._request.limit):
            issued = len(self._issued)
            has_enough = issued == most or (self._enough and issued % self._wave == 0)
            if has_enough and issued != self._request.expected_batches:
                self._cut_short = True
                break
            self._issued.append(index)
            yield index
        self._all_issued = True
        self._stalls.mid_stream = self._cut_short and self._built.workload.stream

    def _epoch(self, loader: internals.Loader) -> Epoch:
        window = self._window = self._new_window()
        indices, scatters = self._built.indices, self._request.scatters
        self._source = iter(self._issued) if self._replaying else indices.starting_at(self._offset, scatters)
        self._all_issued = self._enough = False
        self._peers.waited_seconds = self._step.cpu_seconds = 0.0
        if not self._request.settings.persistent_workers:
            self._stalls.stalled = 0
        skipped, first_batch, seconds = self._stalls.seconds_skipped, 0.0, 0.0
        self._heartbeat(Heartbeat(starting=True))
        # Persistent workers' later epochs show the CPU time of loading without that of starting.
        wants_usage = self._usage is None or self._request.settings.persistent_workers
        workers_began = cpu_seconds_of(internals.worker_pids(self._iterator)) if wants_usage else 0.0
        clock = Stopwatch()
        batches = iter(loader)
        start, main_began = clock.read(), time.process_time()
        heartbeat = self._watch(loader, batches, starting=True)
        for batch in batches:
            consume(batch, self._built.accelerator)
            if not window.batches:
                first_batch = clock.read()
                heartbeat = self._watch(loader, batches, starting=False)
                self._batch = self._batch.widened(shape_of(batch))
                clock.rewind_to(first_batch)
            self._step.take()
            _, self._enough = self._peers.any(True, window.enough)
            seconds = clock.read()
            window.count(seconds)
            self._enough |= window.enough and not self._peers.present
            self._heartbeat(heartbeat)
            if wants_usage and self._is_last_batch():
                wants_usage = False
                main_cpu = time.process_time() - main_began - self._step.cpu_seconds
                cpu = max(0.0, main_cpu), max(0.0, cpu_seconds_of(heartbeat.workers) - workers_began)
                own_seconds = seconds - start - self._peers.waited_seconds
                self._usage = self._usage_of(heartbeat.workers, cpu, own_seconds)
                clock.rewind_to(seconds)
            if self._enough and not self._issued:  # a subclass that ignores its sampler
                self._cut_short = True
                break
        if not window.batches:
            raise RuntimeError("an epoch gave no batches")
        shutdown = max(0.0, clock.read() - seconds + self._stalls.seconds_skipped - skipped)
        self._offset += window.batches
        complete = not self._cut_short
        if complete:
            self._built.indices.reshuffle()
        with_steps = seconds + window.batches * self._request.length.skipped_step_seconds
        self._rank_timing = RankTiming(window.batches, complete, with_steps, self._peers.waited_seconds)
        while self._peers.any(False, False)[0]:  # another rank has more batches; DDP would hang here
            pass
        marks = tuple((count, round(at, 6)) for count, at in window.marks)
        return Epoch(start, first_batch, marks, window.batches, seconds, shutdown, complete, self._replaying)

    def _watch(self, loader: internals.Loader, batches: object, starting: bool) -> Heartbeat:
        self._iterator = internals.live_iterator(loader, batches)
        self._stalls.watch(self._iterator)
        heartbeat = Heartbeat(internals.worker_pids(self._iterator), starting)
        if self._iterator is not None and len(heartbeat.workers) != self._request.settings.num_workers:
            raise Unsupported(
                f"{type(loader).__name__} is unsupported: it ignores `num_workers`. Name its dataset instead"
            )
        self._alive = heartbeat
        self._heartbeat(heartbeat)
        return heartbeat

    def _is_last_batch(self) -> bool:
        done = self._window.batches
        ends_here = self._enough or done == self._request.length.most_batches
        if ends_here and not self._request.settings.num_workers:
            return True
        is_drained = self._all_issued and internals.drained(self._iterator)
        return is_drained or done == self._request.expected_batches

    def _usage_of(self, workers: tuple[int, ...], cpu: tuple[float, float], seconds: float) -> Usage:
        batches = self._window.batches
        if old := self._usage:  # memory is read only once
            private, samples = old.private_bytes, old.samples_read
            return Usage(old.host_bytes, old.worker_bytes, *cpu, batches, seconds, private, samples)
        some = workers[:: max(1, len(workers) // 3)]  # reading them all takes long, and they are alike
        in_workers = memory_of(some) * len(workers) // max(1, len(some))
        private = private_memory_of(workers[0]) if workers else 0
        samples = batches * self._built.workload.batch_samples // self._wave
        return Usage(memory_of([os.getpid()]), in_workers, *cpu, batches, seconds, private, samples)
