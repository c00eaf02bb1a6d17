"""Times one setting: a real DataLoader, through the very snippet that would be printed."""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from loadertune.host import internals, order
from loadertune.host.fields import shape_of
from loadertune.host.peers import Peers
from loadertune.host.step import Step
from loadertune.host.subject import Subject
from loadertune.host.window import Window
from loadertune.model.messages import Beat, Measure
from loadertune.model.trial import Epoch, Pace, Trial, Usage
from loadertune.model.workload import BatchShape
from loadertune.system.processes import cpu_seconds_of, memory_of

_SLOW_START = 0.5


class Stopwatch:
    """A clock that our own bookkeeping can be taken off."""

    def __init__(self) -> None:
        self._began = time.perf_counter()

    def read(self) -> float:
        return time.perf_counter() - self._began

    def rewind_to(self, seconds: float) -> None:
        self._began = time.perf_counter() - seconds


class TrialRun:
    def __init__(self, subject: Subject, request: Measure, beat: Callable[[Beat], None]) -> None:
        self._subject, self._request, self._beat = subject, request, beat
        self._wave = max(1, request.settings.num_workers)
        self._stalls = internals.StallWatch(request.stall_known)
        self._iterator: Any = None
        self._window = self._new_window()
        self._issued: list[Any] = []
        self._all_issued = False
        self._cut_short = False
        self._replaying = False
        self._offset = request.offset
        self._usage: Usage | None = None
        self._batch = BatchShape()
        workload = subject.workload
        self._step = Step(workload.step_seconds, workload.step_cores, workload.step_products)
        self._peers = Peers()
        self._enough = False  # for any rank, so that all stop after the same batch
        self._pace: Pace | None = None
        self._alive = Beat()

    def run(self, paste: Callable[[], dict[str, Any]]) -> Trial:
        if self._subject.accelerator:
            self._subject.accelerator.warm_up()
        clock = Stopwatch()
        loader = internals.reconfigured(self._subject.loader, paste())
        internals.set_index_sampler(loader, order.Tap(internals.index_sampler(loader), self._indices))
        setup_seconds = clock.read()
        try:
            with self._peers.excused_while_waiting(lambda: self._beat(self._alive)):
                self._peers.any(True)  # all ranks start together
                with internals.pickling_clock() as pickling:
                    epochs = [self._epoch(loader)]
                while not self._peers.any(not self._wants_another(epochs))[0]:
                    self._replaying = self._request.replay and not epochs[-1].complete
                    epochs.append(self._epoch(loader))
            clock = Stopwatch()
            skipped = self._stalls.seconds_skipped
            internals.shut_down(self._iterator)
            closing = clock.read() + self._stalls.seconds_skipped - skipped
        finally:
            internals.abandon(self._iterator)
            self._step.close()
        epochs[-1] = replace(epochs[-1], shutdown=epochs[-1].shutdown + closing)
        return Trial(
            self._request.settings,
            epochs=tuple(epochs),
            setup_seconds=setup_seconds,
            usage=self._usage,
            batch=self._batch,
            pickling_seconds=sum(pickling),
            stalled_workers=self._stalls.stalled,
            pruned=self._window.pruned,
            paces=(self._pace,) if self._pace and self._peers.present else (),
        )

    def _new_window(self) -> Window:
        return Window(self._request.effort, self._wave, self._request.expected_batches)

    def _wants_another(self, epochs: list[Epoch]) -> bool:
        settings, effort = self._request.settings, self._request.effort
        if len(epochs) >= effort.epochs or self._window.pruned:
            return False
        if len(epochs) >= 2:
            spent = sum(epoch.seconds + epoch.shutdown for epoch in epochs[1:])
            return epochs[-1].complete and spent * len(epochs) / (len(epochs) - 1) < effort.least
        if not settings.num_workers and not epochs[0].complete:
            return self._request.replay  # a second sample would only be more of the first
        if not settings.persistent_workers and self._stalls.stalled:
            return False
        if settings.num_workers and settings.multiprocessing_context == "forkserver":
            return True  # only its first epoch starts the server
        if not settings.persistent_workers and settings.num_workers and epochs[0].first_batch > _SLOW_START:
            return False  # new workers would only repeat the first epoch
        return epochs[0].seconds - epochs[0].start < 8 * effort.most or self._request.replay

    def _indices(self) -> Iterator[Any]:
        source = iter(self._issued) if self._replaying else order.indices(self._subject.loader, self._offset)
        self._issued = []
        self._cut_short = self._replaying
        for index in itertools.islice(source, self._request.limit):
            issued = len(self._issued)
            if self._enough and issued % self._wave == 0 and issued != self._request.expected_batches:
                self._cut_short = True
                break
            self._issued.append(index)
            yield index
        self._all_issued = True

    def _epoch(self, loader: internals.Loader) -> Epoch:
        accelerator = self._subject.accelerator
        window = self._window = self._new_window()
        self._all_issued = self._enough = False
        self._peers.waited_seconds = self._step.cpu_seconds = 0.0
        if not self._request.settings.persistent_workers:
            self._stalls.stalled = 0
        skipped, first_batch, seconds = self._stalls.seconds_skipped, 0.0, 0.0
        self._beat(Beat(starting=True))
        # Persistent workers' later epochs show the CPU time of loading without that of starting.
        wants_usage = self._usage is None or self._request.settings.persistent_workers
        workers_began = cpu_seconds_of(internals.worker_pids(self._iterator)) if wants_usage else 0.0
        clock = Stopwatch()
        batches = iter(loader)
        start, host_began = clock.read(), time.process_time()
        beat = self._watch(loader, batches, starting=True)
        for batch in batches:
            if accelerator:
                accelerator.copy(batch)
                accelerator.synchronize()
            if not window.batches:
                first_batch = clock.read()
                beat = self._watch(loader, batches, starting=False)
                self._batch = self._batch.widened(shape_of(batch))
            self._step.take()
            _, self._enough = self._peers.any(True, window.enough)
            seconds = clock.read()
            window.count(seconds)
            self._enough |= window.enough and not self._peers.present
            self._beat(beat)
            if wants_usage and self._is_last_batch():
                wants_usage = False
                host_cpu = time.process_time() - host_began - self._step.cpu_seconds
                cpu = max(0.0, host_cpu), max(0.0, cpu_seconds_of(beat.workers) - workers_began)
                own_seconds = seconds - start - self._peers.waited_seconds
                self._usage = Usage(*self._memory(beat.workers), *cpu, window.batches, own_seconds)
                clock.rewind_to(seconds)
            if self._enough and not self._issued:  # a subclass that ignores its sampler
                self._cut_short = True
                break
        if not window.batches:
            raise NoBatches
        shutdown = clock.read() - seconds + self._stalls.seconds_skipped - skipped
        self._offset += window.batches
        complete = not self._cut_short
        self._pace = Pace(window.batches, complete, seconds, self._peers.waited_seconds)
        while self._peers.any(False, False)[0]:  # another rank has more batches; DDP would hang here
            pass
        marks = tuple((count, round(at, 6)) for count, at in window.marks)
        return Epoch(start, first_batch, marks, window.batches, seconds, shutdown, complete, self._replaying)

    def _watch(self, loader: internals.Loader, batches: object, starting: bool) -> Beat:
        self._iterator = internals.live_iterator(loader, batches)
        self._stalls.watch(self._iterator)
        beat = Beat(internals.worker_pids(self._iterator), starting)
        if self._iterator is not None and len(beat.workers) != self._request.settings.num_workers:
            raise RuntimeError(f"{type(loader).__name__} keeps its own workers. Name its dataset instead.")
        self._alive = beat
        self._beat(beat)
        return beat

    def _is_last_batch(self) -> bool:
        done = self._window.batches
        if not self._request.settings.num_workers and self._enough:
            return True
        return done == self._request.expected_batches or (
            self._all_issued and internals.drained(self._iterator)
        )

    def _memory(self, workers: tuple[int, ...]) -> tuple[int, int]:
        if self._usage:
            return self._usage.host_bytes, self._usage.worker_bytes
        some = workers[:: max(1, len(workers) // 4)]  # reading them all takes long, and they are alike
        return memory_of([os.getpid()]), memory_of(some) * len(workers) // max(1, len(some))


class NoBatches(Exception):
    def __str__(self) -> str:
        return "an epoch gave no batches"
