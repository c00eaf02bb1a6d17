"""Simulates a DataLoader event by event, so that the search can be tried on machines that we do not have.

The simulation shares no constant and no formula with loadertune's cost model. Workers and the training loop
are coroutines that compute, read and wait. Cores and storage are each shared equally between their users.
Effects such as saturated storage or an empty prefetch queue are not modelled; they follow from that sharing.

A "wave" is one batch from each worker.
"""

import functools
import heapq
import itertools
import math
import random
from dataclasses import dataclass, replace

from loadertune.results import (
    PICKLING,
    BatchShape,
    Calibration,
    Epoch,
    Fetch,
    MemoryInUse,
    Start,
    Trial,
    Usage,
)
from loadertune.results.workload import Workload

BATCH_SIZE = 32

# These are CPU seconds.
LAUNCH_WORKER_SECONDS = 0.007  # The training process spends this for each worker.
WORKER_SET_UP_SECONDS = 0.013  # Each worker spends this, besides its imports.
LAUNCH_FORKSERVER_SECONDS = 0.06
WORKER_EXIT_SECONDS = 0.004
SPAWNED_WORKER_EXIT_SECONDS = 0.45

DEVICE_COPY_SECONDS = 0.009  # Copying a batch that is not pinned to the device takes this long.
STRAGGLER_CHANCE = 1 / 224
SAMPLE_SPREAD = 0.3  # This is the standard deviation of the logarithm of one sample's cost.


@dataclass(frozen=True)
class Load:
    """The costs of a simulated dataset and its training step. Times are seconds for one full batch."""

    cpu: float
    read: float = 0.0  # A batch waits this long for storage that is not saturated.
    channels: float = math.inf  # Storage serves this many reads at once at full speed.
    round_trip: float = 0.0  # A batch of any size waits this long, once.
    send: float = 0.0007  # A worker computes this long to send a batch.
    receive: float = 0.0004  # The training process computes this long to receive a batch.
    batches: int = 1500  # An epoch has this many batches.
    step: float = 0.0
    queued: float = 0.0  # A device runs this last part of the step while the training loop goes on.
    straggler: float = 0.0  # One sample in 224 waits this much longer than the others.
    pin_gain: float | None = None  # Pinning saves this much of a copy to the device. None means no device.
    imports: float = 1.7  # Each worker that is not forked computes this long to import its modules.
    large_pickle: bool = False  # True if the training process waits until each unforked worker has started.
    worker_bytes: int = 0  # This is an unforked worker's private memory, or 0 if the system does not tell.
    hyperthreads: bool = False  # True if the second half of the cores gives a third as much as the first.


LOADS = {
    "in memory": Load(cpu=0.0002, receive=0.001),
    "decode": Load(cpu=0.15),
    "decode, 20 ms step": Load(cpu=0.15, step=0.02),
    "hyperthreads": Load(cpu=0.3, hyperthreads=True),
    "slow storage": Load(cpu=0.004, read=0.4),
    "storage that saturates": Load(cpu=0.01, read=0.3, channels=12),
    "one request a batch": Load(cpu=0.01, round_trip=0.5, step=0.025),
    "large batches": Load(cpu=0.05, send=0.02, receive=0.01),
    "short run": Load(cpu=0.05, read=0.05, batches=60),
    "stragglers": Load(cpu=0.01, straggler=0.5, step=0.01),
    "ten seconds a batch": Load(cpu=1.0, read=9.0, step=0.4, batches=800),
}


def noise_factor(rng, spread):
    """Returns a random log-normal factor whose mean is 1."""
    return rng.lognormvariate(-(spread**2) / 2, spread)


class SharedResource:
    """Cores or storage, whose capacity is split equally between the jobs that use it.

    `capacity(job_count)` returns the total speed for that many jobs. No job runs faster than a speed of 1.
    """

    def __init__(self, capacity):
        # All jobs advance at the same speed, so one counter of the work done for each job serves them all.
        self.served = 0.0
        self.jobs = []  # This is a heap of (value of `served` at the job's end, serial number, coroutine).
        self.speed = 0.0  # This is each job's speed until the next event.
        self.speed_among = functools.cache(lambda job_count: min(1.0, capacity(job_count) / job_count))


class Signal:
    """An event that coroutines can wait for. `World.set` sets it, and it then stays set."""

    def __init__(self):
        self.is_set = False
        self.waiting = []


class World:
    """Runs coroutines on a simulated clock.

    A coroutine yields either a Signal to wait for, or a pair of a resource and the seconds of work that it
    needs from that resource. To sleep, it asks for work from `timer`, which never saturates.
    """

    def __init__(self, load, cores):
        physical_cores = cores / 2 if load.hyperthreads else cores

        def capacity_of_cores(job_count):
            busy_hyperthreads = max(0, min(job_count, cores) - physical_cores)
            return physical_cores + busy_hyperthreads / 3

        self.cores = SharedResource(capacity_of_cores)
        self.storage = SharedResource(lambda job_count: load.channels)
        self.timer = SharedResource(lambda job_count: math.inf)
        self.now = 0.0
        self._ready = []  # These coroutines can go on without the clock moving.
        self._serial_numbers = itertools.count()

    def start(self, coroutine):
        """Adds a coroutine, which runs beside the others."""
        self._ready.append(coroutine)

    def set(self, signal):
        """Sets the signal, and wakes the coroutines that wait for it."""
        signal.is_set = True
        self._ready += signal.waiting

    def run(self, main):
        """Runs all coroutines until the coroutine `main` ends, and returns the value that it returns."""
        self.start(main)
        while True:
            while self._ready:
                coroutine = self._ready.pop()
                try:
                    wanted = next(coroutine)
                except StopIteration as end:
                    if coroutine is main:
                        return end.value
                    continue

                if isinstance(wanted, Signal):
                    if wanted.is_set:
                        self._ready.append(coroutine)
                    else:
                        wanted.waiting.append(coroutine)
                    continue
                resource, work = wanted
                if work <= 0:
                    self._ready.append(coroutine)
                else:
                    job = (resource.served + work, next(self._serial_numbers), coroutine)
                    heapq.heappush(resource.jobs, job)
            self._finish_next_job()

    def _finish_next_job(self):
        """Moves the clock to the end of the job that ends first, and wakes that job's coroutine.

        The tests spend much of their time here.
        """
        resources = (self.cores, self.storage, self.timer)
        first_to_finish = None
        seconds = math.inf
        for resource in resources:
            jobs = resource.jobs
            if jobs:
                resource.speed = resource.speed_among(len(jobs))
                work_left = jobs[0][0] - resource.served
                seconds_left = work_left / resource.speed if work_left > 0 else 0.0
                if seconds_left < seconds:
                    first_to_finish = resource
                    seconds = seconds_left
        for resource in resources:
            if resource.jobs:
                resource.served += seconds * resource.speed
        self.now += seconds
        _, _, coroutine = heapq.heappop(first_to_finish.jobs)
        self._ready.append(coroutine)


class Loader:
    """A simulated DataLoader, whose methods are coroutines for its own World.

    As in torch, the workers get batches in turn, and one more batch is requested for each that is taken.
    `slowdown` multiplies the time of every fetch.
    """

    def __init__(self, load, cores, settings, rng, slowdown=1.0):
        self.world = World(load, cores)
        self.load = load
        self.settings = settings
        self.rng = rng
        self.slowdown = slowdown
        # This has the time that the training process spent on starting each worker.
        self.blocked_seconds = []
        self.workers_ready = []  # Each worker sets its Signal here once it can fetch.
        self.main_cpu = 0.0
        self.worker_cpu = 0.0

    def launch_forkserver(self):
        """Spends the time to launch the forkserver, if the settings use one."""
        if self.settings.multiprocessing_context != "forkserver":
            return
        if "preload" in self.settings.remedies:
            yield self.world.cores, self.load.imports
        else:
            yield self.world.cores, LAUNCH_FORKSERVER_SECONDS

    def start_workers(self):
        """Launches the workers one after another. They may still be importing when this coroutine ends."""
        world = self.world
        is_forked = self.settings.multiprocessing_context == "fork"
        import_seconds = self.load.imports
        if is_forked or "preload" in self.settings.remedies:
            import_seconds = 0.0

        def set_up_worker(ready):
            yield world.cores, import_seconds + WORKER_SET_UP_SECONDS
            world.set(ready)

        self.workers_ready = [Signal() for _ in range(self.settings.num_workers)]
        for ready in self.workers_ready:
            began = world.now
            yield world.cores, LAUNCH_WORKER_SECONDS
            world.start(set_up_worker(ready))
            if self.load.large_pickle and not is_forked:
                yield ready
            self.blocked_seconds.append(world.now - began)

    def reuse_workers(self):
        """Makes all workers ready at no cost, as if an earlier trial had left them running."""
        self.workers_ready = [Signal() for _ in range(self.settings.num_workers)]
        for ready in self.workers_ready:
            self.world.set(ready)

    def stop_workers(self):
        """Lets all workers exit at once, and waits for the last of them."""
        world = self.world
        exit_seconds = WORKER_EXIT_SECONDS
        if self.settings.multiprocessing_context == "spawn":
            exit_seconds = SPAWNED_WORKER_EXIT_SECONDS

        def exit_worker(exited):
            yield world.cores, exit_seconds
            world.set(exited)

        workers_exited = [Signal() for _ in self.workers_ready]
        for exited in workers_exited:
            world.start(exit_worker(exited))
        yield from workers_exited

    def fetch(self, size):
        """Reads and computes a batch of `size` samples, with random variation, and returns its timing."""
        world = self.world
        load = self.load
        began = world.now
        scale = self.slowdown * size / BATCH_SIZE
        spread = SAMPLE_SPREAD / math.sqrt(size)  # Differences between samples even out in a larger batch.
        cpu_seconds = load.cpu * scale * noise_factor(self.rng, spread)
        stragglers = 0
        if load.straggler:
            stragglers = sum(self.rng.random() < STRAGGLER_CHANCE for _ in range(size))

        yield world.storage, load.read * scale * noise_factor(self.rng, spread)
        yield world.timer, load.round_trip * self.slowdown + stragglers * load.straggler
        computing_began = world.now
        yield world.cores, cpu_seconds
        core_wait_seconds = max(0.0, world.now - computing_began - cpu_seconds)
        return Fetch(size, world.now - began, cpu_seconds, core_wait_seconds, load.send, load.receive)

    def epoch(self, sizes, step, after_step=lambda fetch, arrived_at: None):
        """Trains on one batch for each size in the iterator `sizes`, with a training step of `step` seconds.

        A size is taken from the iterator only when its batch is requested. `after_step` is called after each
        step, with the batch's Fetch and the time at which the batch arrived.
        """
        world = self.world
        copy_seconds = self._device_copy_seconds()
        queued_seconds = min(step, self.load.queued)
        device_done_at = 0.0

        def train_on(fetch):
            nonlocal device_done_at
            arrived_at = world.now
            device_wait = max(0.0, device_done_at - world.now)
            yield world.timer, device_wait + copy_seconds + step - queued_seconds
            device_done_at = world.now + queued_seconds
            after_step(fetch, arrived_at)

        if self.settings.num_workers:
            return self._epoch_with_workers(sizes, train_on)
        return self._epoch_without_workers(sizes, train_on)

    def _device_copy_seconds(self):
        """Returns the time to copy a batch to the device, which is 0 if the load has no device."""
        if self.load.pin_gain is None:
            return 0.0
        if self.settings.pin_memory:
            return DEVICE_COPY_SECONDS - self.load.pin_gain
        return DEVICE_COPY_SECONDS

    def _epoch_without_workers(self, sizes, train_on):
        """Fetches each batch in the training process, and runs the coroutine `train_on` on it."""
        for size in sizes:
            fetch = yield from self.fetch(size)
            self.main_cpu += fetch.cpu_seconds
            yield from train_on(fetch)

    def _epoch_with_workers(self, sizes, train_on):
        """Has the workers fetch ahead, and runs the coroutine `train_on` on their batches in order."""
        world = self.world
        load = self.load
        workers = self.settings.num_workers
        batches_sent = []  # Each requested batch has a Signal here, which is set once its worker has sent it.
        fetches = {}

        def make_batch(number, size, worker_is_free):
            yield worker_is_free
            fetches[number] = yield from self.fetch(size)
            yield world.cores, load.send
            self.worker_cpu += fetches[number].cpu_seconds + load.send
            world.set(batches_sent[number])

        def request_next_batch():
            size = next(sizes, None)
            if size is None:
                return
            number = len(batches_sent)
            batches_sent.append(Signal())
            is_workers_first = number < workers
            worker_is_free = (
                self.workers_ready[number] if is_workers_first else batches_sent[number - workers]
            )
            world.start(make_batch(number, size, worker_is_free))

        for _ in range(workers * self.settings.prefetch_factor):
            request_next_batch()
        # The list grows during this loop, until `sizes` runs out.
        for number, sent in enumerate(batches_sent):
            yield sent
            yield world.cores, load.receive
            self.main_cpu += load.receive
            request_next_batch()
            yield from train_on(fetches.pop(number))


def workload_of(load, epochs):
    """Returns the description of the dataset that a trial process would report for this load."""
    return Workload(
        "simulated:load",
        epochs,
        load.batches,
        step_seconds=load.step,
        step_overlap_seconds=load.queued,
        batch=BatchShape(1 << 20, 1 << 20, 1),
        import_seconds=load.imports,
        residence=MemoryInUse(200 << 20),
    )


class SimulatedBench:
    """Simulates the measurements that a trial process would make of one load, and knows the true run times.

    `noise` is how much the whole machine's speed differs from one measurement to the next. `now` adds up the
    simulated seconds that all measurements have taken.
    """

    def __init__(self, load, cores, seed=0, noise=0.03, epochs=3):
        self.load = load
        self.cores = cores
        self.noise = noise
        self.epochs = epochs
        self.workload = workload_of(load, epochs)
        self.now = 0.0
        self.workers_started = 0
        self._rng = random.Random(seed)
        self._true_seconds = {}

    def true_seconds(self, settings):
        """Returns the time of the whole training run with these settings, without noise."""
        if settings not in self._true_seconds:
            loader = Loader(self.load, self.cores, settings, random.Random(1))
            loader.world.run(self._whole_run(loader))
            self._true_seconds[settings] = loader.world.now
        return self._true_seconds[settings]

    def _whole_run(self, loader):
        """Simulates every epoch of training, with each start and stop of the workers."""
        restarts_workers = not loader.settings.persistent_workers
        yield from loader.launch_forkserver()
        for epoch in range(self.epochs):
            if epoch == 0 or restarts_workers:
                yield from loader.start_workers()
            yield from loader.epoch(itertools.repeat(BATCH_SIZE, self.load.batches), self.load.step)
            if epoch == self.epochs - 1 or restarts_workers:
                yield from loader.stop_workers()

    def _noisy_loader(self, settings):
        """Returns a loader for one measurement, during which the machine is randomly faster or slower."""
        slowdown = noise_factor(self._rng, self.noise)
        return Loader(self.load, self.cores, settings, self._rng, slowdown)

    def _run_and_count(self, loader, coroutine):
        """Runs a measurement and returns its result. Its time and its workers are added to the totals."""
        result = loader.world.run(coroutine)
        self.now += loader.world.now
        self.workers_started += len(loader.blocked_seconds)
        return result

    def measure(self, request):
        """Simulates the trial that a Measure request asks for, and returns the Trial."""
        loader = self._noisy_loader(request.settings)
        return self._run_and_count(loader, self._trial(loader, request))

    def _trial(self, loader, request):
        """Times part of an epoch, and returns the Trial. If it was a whole epoch, a second one may follow."""
        settings = request.settings
        most_epochs = min(2, request.length.epochs)
        epochs = []
        while not epochs or (epochs[-1].complete and len(epochs) < most_epochs):
            is_last = len(epochs) + 1 == most_epochs
            epoch = yield from self._timed_epoch(loader, request, is_first=not epochs, is_last=is_last)
            epochs.append(epoch)

        last = epochs[-1]
        usage = Usage(
            host_bytes=0,
            worker_bytes=0,
            host_cpu_seconds=loader.main_cpu,
            worker_cpu_seconds=loader.worker_cpu,
            batches=last.batches,
            seconds=last.seconds - last.start,
        )
        if settings.multiprocessing_context in PICKLING:
            usage = replace(usage, private_bytes=self.load.worker_bytes)
        blocked_by_later_workers = loader.blocked_seconds[1 : settings.num_workers]
        return Trial(
            settings,
            epochs=tuple(epochs),
            usage=usage,
            wall_seconds=loader.world.now,
            blocked_seconds=sum(blocked_by_later_workers) / max(1, len(blocked_by_later_workers)),
            skipped_step_seconds=request.length.skipped_step_seconds,
            reused_workers=request.reuse_workers,
            kept_workers=request.reuse_workers or request.keep_workers,
        )

    def _timed_epoch(self, loader, request, is_first, is_last):
        """Simulates one epoch of a trial, with any start and stop of its workers, and returns the Epoch."""
        world = loader.world
        restarts_workers = not request.settings.persistent_workers
        began = world.now
        if request.reuse_workers:
            loader.reuse_workers()
        elif is_first:
            yield from loader.launch_forkserver()
            yield from loader.start_workers()
        elif restarts_workers:
            yield from loader.start_workers()
        start_seconds = world.now - began

        loader.main_cpu = 0.0
        loader.worker_cpu = 0.0
        first_arrival, step_ends = yield from self._time_batches(loader, request.length, began)
        is_complete = len(step_ends) == self.load.batches

        keeps_workers = request.reuse_workers or request.keep_workers
        ends_trial = is_last or not is_complete
        if not keeps_workers and (ends_trial or restarts_workers):
            yield from loader.stop_workers()

        wave = max(1, request.settings.num_workers)
        wave_ends = []
        for batches_done in range(wave, len(step_ends) + 1, wave):
            wave_ends.append((batches_done, step_ends[batches_done - 1]))
        return Epoch(
            start=start_seconds,
            first_batch=first_arrival,
            marks=tuple(wave_ends),
            batches=len(step_ends),
            seconds=step_ends[-1],
            shutdown=world.now - began - step_ends[-1],
            complete=is_complete,
        )

    def _time_batches(self, loader, length, began):
        """Trains on whole waves of batches until the trial is long enough, or the epoch ends.

        Returns when the first batch arrived, and a list of when each step ended, in seconds since `began`.
        """
        world = loader.world
        wave = max(1, loader.settings.num_workers)
        enough_seconds = length.most if self.load.straggler else length.least
        most_batches = min(self.load.batches, length.most_batches or math.inf)
        arrivals = []
        step_ends = []

        def is_long_enough():
            return len(step_ends) >= 2 * wave and step_ends[-1] - step_ends[wave - 1] > enough_seconds

        def sizes():
            for requested in range(most_batches):
                if requested % wave == 0 and is_long_enough():
                    return
                yield BATCH_SIZE

        def record(fetch, arrived_at):
            arrivals.append(arrived_at - began)
            step_ends.append(world.now - began)

        yield from loader.epoch(sizes(), self.load.step - length.skipped_step_seconds, record)
        return arrivals[0], step_ends

    def read_samples(self, settings, epochs, samples):
        """Spends the time of a data check, and returns a Start with its workers' start-up times."""
        loader = Loader(self.load, self.cores, settings, random.Random(2))
        start = loader.world.run(self._reading(loader, epochs, samples))
        self.now += loader.world.now
        return start

    def _reading(self, loader, epochs, samples):
        """Simulates short epochs in which each worker reads `samples` samples, and returns their Start."""
        world = loader.world
        settings = loader.settings
        yield from loader.launch_forkserver()
        server_seconds = world.now
        yield from loader.start_workers()
        blocked_seconds = world.now - server_seconds
        yield from loader.workers_ready
        ready_seconds = world.now - server_seconds - blocked_seconds

        fetches_for_each_worker = 3
        fetch_size = samples // fetches_for_each_worker
        fetch_count = fetches_for_each_worker * max(1, settings.num_workers)
        for epoch in range(epochs):
            if epoch > 0 and not settings.persistent_workers:
                yield from loader.stop_workers()
                yield from loader.start_workers()
            yield from loader.epoch(itertools.repeat(fetch_size, fetch_count), step=0.0)

        reading_ended = world.now
        yield from loader.stop_workers()
        return Start(
            settings,
            server_seconds=server_seconds,
            blocked_seconds=blocked_seconds,
            ready_seconds=ready_seconds,
            cpu_seconds=ready_seconds,
            shutdown_seconds=world.now - reading_ended,
        )

    def calibrate(self, request):
        """Simulates the few small fetches that a Calibrate request asks for, and returns the Calibration."""
        loader = self._noisy_loader(request.settings)
        return self._run_and_count(loader, self._calibration(loader, request))

    def _calibration(self, loader, request):
        """Starts the workers, times some fetches with no training step, and returns the Calibration."""
        world = loader.world
        settings = request.settings
        fetches = []
        arrivals = []

        def record(fetch, arrived_at):
            fetches.append(fetch)
            arrivals.append(arrived_at)

        yield from loader.launch_forkserver()
        server_seconds = world.now
        yield from loader.start_workers()
        yield from loader.epoch(_calibration_sizes(request, world, fetches, arrivals), 0.0, record)
        fetching_ended = world.now
        yield from loader.stop_workers()

        start = None
        if settings.num_workers == 1:
            blocked_seconds = sum(loader.blocked_seconds)
            ready_seconds = max(0.0, arrivals[0] - server_seconds - blocked_seconds - fetches[0].seconds)
            start = Start(
                settings,
                server_seconds=server_seconds,
                blocked_seconds=blocked_seconds,
                ready_seconds=ready_seconds,
                cpu_seconds=ready_seconds,
                shutdown_seconds=world.now - fetching_ended,
                private_bytes=self.load.worker_bytes,
            )
        wave = max(1, settings.num_workers)
        return Calibration(settings, fetches[0], tuple(fetches[wave:]), start=start)


def _calibration_sizes(request, world, fetches, arrivals):
    """Yields the number of samples for each fetch of a calibration.

    Each worker first fetches one sample. Later fetches have the size that the request gives, or else they
    grow until the request's time is up. The caller adds each finished fetch to `fetches`, and its time to
    `arrivals`.
    """
    wave = max(1, request.settings.num_workers)
    yield from itertools.repeat(1, wave)
    if request.size:
        waves = 3 if request.seconds else 1
        yield from itertools.repeat(request.size, waves * wave)
        return

    for number in itertools.count():
        if len(fetches) > 3:
            is_time_up = world.now > arrivals[0] + request.seconds
            if is_time_up or number > 60:
                return
        # The sizes triple from 2, up to a full batch. If a sample takes over 50 ms, they stay at 6.
        largest_size = BATCH_SIZE
        if len(fetches) > 1 and fetches[-1].seconds / fetches[-1].samples > 0.05:
            largest_size = 6
        yield min(largest_size, 2 * 3**number)
