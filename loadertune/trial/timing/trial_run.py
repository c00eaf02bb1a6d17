"""Times one setting with a real DataLoader, built from the very snippet that would be printed.

A trial is one or more epochs. To keep it short, its sampler stops issuing indices once enough has been timed,
so that the epoch ends as a real one does, with its workers drained and shut down.
"""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from loadertune.errors import Unsupported
from loadertune.machine.processes import cpu_seconds_of, memory_of, private_memory_of
from loadertune.protocol.messages import Heartbeat, Measure, SendHeartbeat
from loadertune.results import BatchShape, Epoch, RankTiming, Trial, Usage
from loadertune.trial import internals
from loadertune.trial.building.builder import BuiltLoader
from loadertune.trial.loaders import LoaderFactory
from loadertune.trial.peers import Peers
from loadertune.trial.reading.fields import size_of
from loadertune.trial.timing.consumer import consume
from loadertune.trial.timing.epoch_timer import Consumer, EpochEnd, EpochTimer, Stopwatch
from loadertune.trial.timing.step import SimulatedStep
from loadertune.trial.timing.window import Window

_SLOW_START = 0.5  # Workers that take more seconds than this for a first batch are not started again.
# A second epoch is timed only if the first took less than this many times the longest time of sampling.
_LONGEST_REPEATED_EPOCH = 8
_WORKERS_WEIGHED = 3  # The memory of about this many workers is read, and stands for that of all.


class KeptWorkers:
    """A persistent loader whose workers were costly to start, left running for later trials."""

    def __init__(self) -> None:
        self.loader: internals.Loader | None = None
        self.iterator: Any = None

    def release(self) -> None:
        """Kills the persistent workers that a trial left running for later trials, if there are any."""
        internals.kill_workers(self.iterator)
        self.loader = None
        self.iterator = None


class TrialRun:
    """Decides how many epochs a trial has, and starts, keeps or ends its workers."""

    def __init__(
        self, built: BuiltLoader, request: Measure, heartbeat: SendHeartbeat, kept: KeptWorkers
    ) -> None:
        self._built = built
        self._request = request
        self._send_heartbeat = heartbeat
        self._kept = kept
        self._stalls = internals.SlowExitCounter(request.stall_known)
        self._indices = _TrialIndices(built, request, self._stalls)
        self._peers = Peers()
        self._steps = _StandInSteps(built, request, self._indices, self._stalls, self._peers)
        self._timer: EpochTimer | None = None

    def run(self, loaders: LoaderFactory) -> Trial:
        """Times a DataLoader with the request's settings, on new workers or on those of an earlier trial."""
        request = self._request
        accelerator = self._built.accelerator
        with contextlib.closing(self._steps), contextlib.ExitStack() as stack:
            if accelerator:
                stack.enter_context(accelerator.warm_pinned_memory(request.settings, request.batch))
            if request.reuse_workers and self._kept.loader is not None:
                return self._on_kept_workers(self._kept.loader)
            return self._on_new_workers(loaders)

    def _on_kept_workers(self, loader: internals.Loader) -> Trial:
        """Runs the trial on as many of an earlier trial's persistent workers as its settings ask for."""
        settings = self._request.settings
        self._steps.iterator = self._kept.iterator
        internals.index_sampler(loader).source = self._indices.issue
        with internals.using_only(self._kept.iterator, settings.num_workers, settings.prefetch_factor):
            trial = self._time_epochs(loader)
            return replace(trial, reused_workers=True, kept_workers=True)

    def _on_new_workers(self, loaders: LoaderFactory) -> Trial:
        """Times a new loader. Its workers are then left for later trials, or else their shutdown is timed."""
        clock = Stopwatch()
        loader = loaders.real(self._indices.issue)
        setup_seconds = clock.read()
        try:
            trial = self._time_epochs(loader)
            trial = replace(trial, setup_seconds=setup_seconds)
            if self._request.keep_workers and internals.is_plain(self._steps.iterator):
                self._kept.loader = loader
                self._kept.iterator = self._steps.iterator
                self._steps.iterator = None
                return replace(trial, kept_workers=True)
            closing_seconds = self._time_the_shutdown()
        finally:
            internals.kill_workers(self._steps.iterator)
        *earlier, last = trial.epochs
        last = replace(last, shutdown=last.shutdown + closing_seconds)
        return replace(trial, epochs=(*earlier, last), stalled_workers=self._stalls.stalled)

    def _time_the_shutdown(self) -> float:
        """Shuts the workers down, and returns how many seconds that would take in real training.

        Torch waits 5 s for each worker that hangs as it exits. We cut those waits short, but count them
        whole.
        """
        skipped_before = self._stalls.seconds_skipped
        clock = Stopwatch()
        internals.shut_down(self._steps.iterator)
        skipped = self._stalls.seconds_skipped - skipped_before
        return max(0.0, clock.read() + skipped)

    def _time_epochs(self, loader: internals.Loader) -> Trial:
        """Times one epoch after another until the trial has enough, and returns the trial's record."""
        request = self._request
        with self._peers.heartbeats_while_waiting(self._repeat_the_heartbeat):
            self._peers.any(True)  # All ranks start together.
            with internals.timing_starts() as starts:
                epochs = [self._time_one_epoch(loader, replays=False)]
            while not self._is_any_rank_done(epochs):
                replays = request.replay and not epochs[-1].complete
                epochs.append(self._time_one_epoch(loader, replays))

        # The first worker's start is left out, since it may also launch a forkserver.
        later_starts = starts.blocked[1 : request.settings.num_workers]
        paces: tuple[RankTiming, ...] = ()
        if self._peers.present and self._steps.rank_timing:
            paces = (self._steps.rank_timing,)
        return Trial(
            request.settings,
            epochs=tuple(epochs),
            usage=self._steps.usage,
            batch=self._steps.batch_shape,
            pickling_seconds=starts.pickling,
            pruned=self._steps.window.pruned,
            paces=paces,
            blocked_seconds=sum(later_starts) / max(1, len(later_starts)),
            skipped_step_seconds=request.length.skipped_step_seconds,
        )

    def _repeat_the_heartbeat(self) -> None:
        """Tells the supervising process again that we are alive, while this rank waits for the others."""
        heartbeat = Heartbeat()
        if self._timer:
            heartbeat = self._timer.heartbeat
        self._send_heartbeat(heartbeat)

    def _time_one_epoch(self, loader: internals.Loader, replays: bool) -> Epoch:
        """Times one epoch. If `replays` is True, it reads the same samples as the epoch before."""
        self._indices.begin_epoch(replays)
        self._steps.prepare()
        self._timer = EpochTimer(loader, self._steps, self._send_heartbeat)
        epoch = self._timer.run()
        self._indices.end_epoch(epoch)
        self._wait_for_ranks_with_more_batches()
        return epoch

    def _wait_for_ranks_with_more_batches(self) -> None:
        """Keeps joining the exchange after each step of the other ranks, until all have ended the epoch.

        Real DDP would hang here, if the ranks had different numbers of batches.
        """
        is_any_rank_stepping = True
        while is_any_rank_stepping:
            is_any_rank_stepping, _ = self._peers.any(False, False)

    def _is_any_rank_done(self, epochs: list[Epoch]) -> bool:
        """Returns True if any rank wants no further epoch. All ranks must time the same number of them."""
        (is_done,) = self._peers.any(not self._wants_another(epochs))
        return is_done

    def _wants_another(self, epochs: list[Epoch]) -> bool:
        """Returns True if one more epoch would show something new and is affordable.

        A later epoch shows the cost of an epoch's start without one-time work. If the request has `replay`,
        it reads the same samples again, which shows the gain of a cache.
        """
        settings = self._request.settings
        length = self._request.length
        if len(epochs) >= length.epochs or self._steps.window.pruned:
            return False
        if len(epochs) >= 2:
            # Very short epochs are repeated, until those after the first fill the least time of sampling.
            later_epochs = epochs[1:]
            spent = sum(epoch.seconds + epoch.shutdown for epoch in later_epochs)
            with_one_more = spent * (len(later_epochs) + 1) / len(later_epochs)
            return epochs[-1].complete and with_one_more < length.least

        first = epochs[0]
        if not first.complete:
            return self._request.replay  # Without a replay, a second sample would only be more of the first.
        if not settings.persistent_workers and self._stalls.stalled:
            return False  # New workers would only hang again as they exit.
        if settings.num_workers and settings.multiprocessing_context == "forkserver":
            return True  # Only its first epoch starts the server.
        if not settings.persistent_workers and settings.num_workers and first.first_batch > _SLOW_START:
            return False  # New workers would only repeat the first epoch.
        is_short = first.seconds - first.start < _LONGEST_REPEATED_EPOCH * length.most
        return is_short or self._request.replay


class _TrialIndices:
    """Issues the user's own indices to the loader, and ends the epoch early once enough has been timed."""

    def __init__(self, built: BuiltLoader, request: Measure, stalls: internals.SlowExitCounter) -> None:
        self.wave = max(1, request.settings.num_workers)  # Batches arrive in waves of this many.
        self.issued: list[Any] = []
        self.all_issued = False
        self.has_enough = False  # This is set for all ranks at once, so that they stop after the same batch.
        self.is_cut_short = False
        self.replays = False  # This epoch reads the last one's samples again.
        self._built = built
        self._request = request
        self._stalls = stalls
        self._offset = request.offset
        self._source: Iterator[Any] = iter(())

    def begin_epoch(self, replays: bool) -> None:
        """Chooses the next epoch's indices: the last epoch's again if `replays`, or else unread ones."""
        self.replays = replays
        self.all_issued = False
        self.has_enough = False
        if replays:
            self._source = iter(self.issued)
        else:
            self._source = self._built.indices.starting_at(self._offset, self._request.scatters)

    def issue(self) -> Iterator[Any]:
        """Acts as the loader's sampler: yields the epoch's indices, and stops once enough has been timed."""
        self.issued = []
        self.is_cut_short = self.replays
        for index in itertools.islice(self._source, self._request.limit):
            if self._should_stop():
                self.is_cut_short = True
                break
            self.issued.append(index)
            yield index
        self.all_issued = True
        self._stalls.mid_stream = self.is_cut_short and self._built.workload.stream

    def _should_stop(self) -> bool:
        """Returns True if the sampler should end the epoch now, because enough batches have been timed.

        It waits for the end of a wave, which is one batch for each worker, unless `most_batches` is reached.
        """
        count = len(self.issued)
        if count == self._request.expected_batches:
            return False  # The epoch is about to end by itself, and then it counts as whole.
        if count == self._request.length.most_batches:
            return True
        ends_a_wave = count % self.wave == 0
        return self.has_enough and ends_a_wave

    def end_epoch(self, epoch: Epoch) -> None:
        """Moves past the batches that the epoch has read, and reshuffles if it read them all."""
        self._offset += epoch.batches
        if epoch.complete:
            self._built.indices.reshuffle()


class _StandInSteps(Consumer):
    """Uses each batch as training would, decides when enough has been timed, and reads what loading costs."""

    def __init__(
        self,
        built: BuiltLoader,
        request: Measure,
        indices: _TrialIndices,
        stalls: internals.SlowExitCounter,
        peers: Peers,
    ) -> None:
        self._built = built
        self._request = request
        self._indices = indices
        self._stalls = stalls
        self._peers = peers
        self._step = SimulatedStep.of(built.workload, request.length.skipped_step_seconds)
        self.iterator: Any = None  # This is torch's latest iterator with workers.
        self.usage: Usage | None = None
        self.batch_shape = BatchShape()
        self.rank_timing: RankTiming | None = None
        # The rest is for one epoch.
        self.window = self._new_window()
        self._last_step_at = 0.0
        self._wants_usage = True
        self._skipped_before = 0.0
        self._own_cpu_before = 0.0
        self._workers_cpu_before = 0.0

    def close(self) -> None:
        """Restores torch's thread count, which the simulated step may have changed."""
        self._step.close()

    def _new_window(self) -> Window:
        """Returns a new `Window`, which decides when enough of one epoch has been timed."""
        return Window(self._request.length, self._indices.wave, self._request.expected_batches)

    def prepare(self) -> None:
        """Resets what is counted for each epoch, before its timing starts.

        That is the time spent waiting for other ranks, CPU time and slow worker exits. A new `window` counts
        the epoch's batches, and decides when enough of them have been timed.
        """
        persists = self._request.settings.persistent_workers
        self.window = self._new_window()
        self._peers.waited_seconds = 0.0
        self._step.cpu_seconds = 0.0
        if not persists:
            self._stalls.stalled = 0
        self._skipped_before = self._stalls.seconds_skipped
        # Persistent workers' later epochs show the CPU time of loading without that of starting.
        self._wants_usage = self.usage is None or persists
        if self._wants_usage:
            self._workers_cpu_before = cpu_seconds_of(internals.worker_pids(self.iterator))

    def begin(self, timer: EpochTimer) -> None:
        """Notes this process's CPU time, and starts to watch the workers that the loader has started."""
        self._own_cpu_before = time.process_time()
        self._watch_workers(timer)

    def receive(self, batch: Any, timer: EpochTimer) -> None:
        """Waits until the simulated GPU has finished its last step, and then copies or reads the batch."""
        self._step.await_the_device()
        consume(batch, self._built.accelerator)

    def inspect_first(self, batch: Any, timer: EpochTimer) -> None:
        """Records the first batch's size, and looks again for workers, which may have started only now."""
        self._watch_workers(timer)
        self.batch_shape = self.batch_shape.widened(size_of(batch))

    def step(self, timer: EpochTimer) -> bool:
        """Takes one simulated training step, in time with the other ranks. Returns False to end the epoch."""
        indices = self._indices
        self._step.take()
        # The first flag says that this rank is still stepping, and the second that it has timed enough.
        _, indices.has_enough = self._peers.any(True, self.window.enough)
        self._last_step_at = timer.clock.read()
        self.window.count(self._last_step_at)
        if self.window.enough and not self._peers.present:
            indices.has_enough = True

        if self._wants_usage and self._is_last_batch():
            self._wants_usage = False
            self.usage = self._read_usage(timer)
            timer.clock.rewind_to(self._last_step_at)

        # A DataLoader subclass may never ask our sampler, and then only we can end its epoch.
        ignores_its_sampler = not indices.issued
        if indices.has_enough and ignores_its_sampler:
            indices.is_cut_short = True
            return False
        return True

    def finish(self, timer: EpochTimer) -> EpochEnd:
        """Returns the epoch's timings. The time since the last training step counts as the workers' shutdown.

        A long step is shortened to save time, so this rank's `rank_timing` has the skipped part added back.
        """
        if not timer.batches:
            raise RuntimeError("an epoch gave no batches")
        seconds = self._last_step_at
        skipped = self._stalls.seconds_skipped - self._skipped_before
        shutdown = max(0.0, timer.clock.read() - seconds + skipped)
        self._step.await_the_device()
        seconds += self._step.overlap_seconds
        complete = not self._indices.is_cut_short
        with_skipped_time = seconds + timer.batches * self._request.length.skipped_step_seconds
        self.rank_timing = RankTiming(timer.batches, complete, with_skipped_time, self._peers.waited_seconds)
        marks = tuple((batches, round(elapsed, 6)) for batches, elapsed in self.window.marks)
        return EpochEnd(marks, seconds, complete, shutdown, self._indices.replays)

    def _watch_workers(self, timer: EpochTimer) -> None:
        """Watches the workers for slow exits, and raises if the loader has ignored `num_workers`."""
        self.iterator = timer.iterator
        self._stalls.watch(self.iterator)
        if self.iterator is not None and len(timer.heartbeat.workers) != self._request.settings.num_workers:
            name = type(timer.loader).__name__
            raise Unsupported(f"{name} is unsupported: it ignores `num_workers`. Name its dataset instead")

    def _is_last_batch(self) -> bool:
        """Returns True if the batch that was just used is the last of this epoch.

        Memory and CPU time must be read then, since the workers may exit at the next fetch.
        """
        done = self.window.batches
        ends_here = self._indices.has_enough or done == self._request.length.most_batches
        if ends_here and not self._request.settings.num_workers:
            return True
        is_drained = self._indices.all_issued and internals.drained(self.iterator)
        return is_drained or done == self._request.expected_batches

    def _read_usage(self, timer: EpochTimer) -> Usage:
        """Reads CPU time and memory at an epoch's last batch, while its workers are still alive."""
        workers = timer.heartbeat.workers
        own_cpu = max(0.0, time.process_time() - self._own_cpu_before - self._step.cpu_seconds)
        workers_cpu = max(0.0, cpu_seconds_of(workers) - self._workers_cpu_before)
        seconds = self._last_step_at - timer.start_seconds - self._peers.waited_seconds
        if self.usage:  # Memory is read only once.
            return replace(
                self.usage,
                host_cpu_seconds=own_cpu,
                worker_cpu_seconds=workers_cpu,
                batches=timer.batches,
                seconds=seconds,
            )

        # Reading every worker's memory takes long, and they are alike.
        stride = max(1, len(workers) // _WORKERS_WEIGHED)
        some_workers = workers[::stride]
        worker_bytes = memory_of(some_workers) * len(workers) // max(1, len(some_workers))
        private_bytes = 0
        if workers:
            private_bytes = private_memory_of(workers[0])
        return Usage(
            host_bytes=memory_of([os.getpid()]),
            worker_bytes=worker_bytes,
            host_cpu_seconds=own_cpu,
            worker_cpu_seconds=workers_cpu,
            batches=timer.batches,
            seconds=seconds,
            private_bytes=private_bytes,
            samples_read=timer.batches * self._built.workload.batch_samples // self._indices.wave,
        )
