"""A machine simulated event by event, to try the search where we have no such machine.

It shares no constant and no formula with the product. Workers and the training loop are coroutines that
compute, read and wait. Cores and storage are each shared equally between whoever is using them, and
whatever follows from that, such as saturation or a queue running dry, is left to happen.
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


@dataclass(frozen=True)
class Load:
    """Seconds for a full batch, unless noted."""

    cpu: float
    read: float = 0.0
    channels: float = math.inf  # reads that storage serves at full speed at once
    round_trip: float = 0.0  # a read that a batch of any size makes once
    send: float = 0.0007
    receive: float = 0.0004
    batches: int = 1500
    step: float = 0.0
    queued: float = 0.0  # the end of the step, which a device runs while the loop goes on
    straggler: float = 0.0  # read by one sample in 224
    pin_gain: float | None = None  # on a copy to the device of 9 ms
    imports: float = 1.7  # CPU, in each worker that is not forked
    large_pickle: bool = False  # its parent waits for each such worker
    worker_bytes: int = 0  # of a worker that is not forked, or 0 if the system does not tell
    hyperthreads: bool = False  # the second half of the cores gives a third as much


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


class Shared:
    """Each job gets an equal part of the capacity, and at most one unit."""

    def __init__(self, capacity):
        self.jobs = []
        self.served = 0.0
        self.speed = 0.0  # This is each job's speed until the next event.
        self.speed_among = functools.cache(lambda jobs: min(1.0, capacity(jobs) / jobs))


class Signal:
    def __init__(self):
        self.is_set, self.waiting = False, []


class World:
    """A coroutine yields a Signal to wait for, or a resource and the work that it needs from it."""

    def __init__(self, load, cores):
        real = cores / 2 if load.hyperthreads else cores
        self.cores = Shared(lambda jobs: real + max(0, min(jobs, cores) - real) / 3)
        self.storage = Shared(lambda jobs: load.channels)
        self.timer = Shared(lambda jobs: math.inf)
        self.now, self._ready, self._numbers = 0.0, [], itertools.count()

    def start(self, coroutine):
        self._ready.append(coroutine)

    def set(self, signal):
        signal.is_set = True
        self._ready += signal.waiting

    def run(self, main):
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
                    (self._ready if wanted.is_set else wanted.waiting).append(coroutine)
                elif wanted[1] <= 0:
                    self._ready.append(coroutine)
                else:
                    resource, work = wanted
                    heapq.heappush(resource.jobs, (resource.served + work, next(self._numbers), coroutine))
            self._finish_next_job()

    def _finish_next_job(self):
        """Moves the clock to the end of the job that ends first. The tests spend much of their time here."""
        resources = (self.cores, self.storage, self.timer)
        first = None
        seconds = math.inf
        for resource in resources:
            jobs = resource.jobs
            if jobs:
                resource.speed = resource.speed_among(len(jobs))
                work_left = jobs[0][0] - resource.served
                seconds_left = work_left / resource.speed if work_left > 0 else 0.0
                if seconds_left < seconds:
                    first = resource
                    seconds = seconds_left
        for resource in resources:
            if resource.jobs:
                resource.served += seconds * resource.speed
        self.now += seconds
        self._ready.append(heapq.heappop(first.jobs)[2])


class Loader:
    """torch's: workers get indices in turn, and a new one is sent for each batch that is taken."""

    def __init__(self, load, cores, settings, draw, speed=1.0):
        self.world, self.load, self.settings, self.draw, self.speed = (
            World(load, cores),
            load,
            settings,
            draw,
            speed,
        )
        self.blocked, self.up = [], []
        self.main_cpu = self.worker_cpu = 0.0

    def start_workers(self):
        world, load, context = self.world, self.load, self.settings.multiprocessing_context
        imports = 0.0 if context == "fork" or "preload" in self.settings.remedies else load.imports

        def come_up(signal):
            yield world.cores, imports + 0.013
            world.set(signal)

        self.up = [Signal() for _ in range(self.settings.num_workers)]
        for signal in self.up:
            began = world.now
            yield world.cores, 0.007
            world.start(come_up(signal))
            if load.large_pickle and context != "fork":
                yield signal
            self.blocked.append(world.now - began)

    def launch_server(self):
        if self.settings.multiprocessing_context == "forkserver":
            yield self.world.cores, self.load.imports if "preload" in self.settings.remedies else 0.06

    def stop_workers(self):
        world, gone = self.world, [Signal() for _ in self.up]

        def leave(signal):
            yield world.cores, 0.45 if self.settings.multiprocessing_context == "spawn" else 0.004
            world.set(signal)

        for signal in gone:
            world.start(leave(signal))
        yield from gone

    def fetch(self, size):
        world, load, share = self.world, self.load, self.speed * size / BATCH_SIZE
        spread = 0.3 / math.sqrt(size)  # samples differ
        cpu, began = load.cpu * share * self.draw.lognormvariate(-(spread**2) / 2, spread), world.now
        slow = sum(self.draw.random() < 1 / 224 for _ in range(size)) if load.straggler else 0
        yield world.storage, load.read * share * self.draw.lognormvariate(-(spread**2) / 2, spread)
        yield world.timer, load.round_trip * self.speed + slow * load.straggler
        computing = world.now
        yield world.cores, cpu
        return Fetch(
            size, world.now - began, cpu, max(0.0, world.now - computing - cpu), load.send, load.receive
        )

    def epoch(self, sizes, step, use):
        """`sizes` is drawn from as indices are sent. `use` is told of each batch once it has been used."""
        world, load, workers = self.world, self.load, self.settings.num_workers
        copy = 0.0 if load.pin_gain is None else 0.009 - load.pin_gain * self.settings.pin_memory
        queued = min(step, load.queued)
        device_done_at = 0.0

        def take_a_step():
            nonlocal device_done_at
            yield world.timer, max(0.0, device_done_at - world.now) + copy + step - queued
            device_done_at = world.now + queued

        if not workers:
            for size in sizes:
                fetch = yield from self.fetch(size)
                self.main_cpu, arrived = self.main_cpu + fetch.cpu_seconds, world.now
                yield from take_a_step()
                use(fetch, arrived)
            return
        sent, made = [], {}

        def work(number, size, before):
            yield before
            made[number] = yield from self.fetch(size)
            yield world.cores, load.send
            self.worker_cpu += made[number].cpu_seconds + load.send
            world.set(sent[number])

        def send_one():
            for size in itertools.islice(sizes, 1):
                number = len(sent)
                sent.append(Signal())
                world.start(
                    work(number, size, sent[number - workers] if number >= workers else self.up[number])
                )

        for _ in range(workers * self.settings.prefetch_factor):
            send_one()
        for number, signal in enumerate(sent):
            yield signal
            yield world.cores, load.receive
            self.main_cpu, arrived = self.main_cpu + load.receive, world.now
            send_one()
            yield from take_a_step()
            use(made.pop(number), arrived)


def workload_of(load, epochs):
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
    """`noise` is how much the whole machine's speed differs from one measurement to the next."""

    def __init__(self, load, cores, seed=0, noise=0.03, epochs=3):
        self.load, self.cores, self.noise, self.epochs = load, cores, noise, epochs
        self.workload, self.now, self.workers_started = workload_of(load, epochs), 0.0, 0
        self._draw = random.Random(seed)
        self._true_seconds = {}

    def true_seconds(self, settings):
        """Returns the length of the whole run, without noise."""
        if settings not in self._true_seconds:
            self._true_seconds[settings] = self._whole_run(settings)
        return self._true_seconds[settings]

    def _whole_run(self, settings):
        loader = Loader(self.load, self.cores, settings, random.Random(1))

        def run():
            yield from loader.launch_server()
            for epoch in range(self.epochs):
                if not epoch or not settings.persistent_workers:
                    yield from loader.start_workers()
                yield from loader.epoch(
                    iter([BATCH_SIZE] * self.load.batches), self.load.step, lambda *_: None
                )
                if epoch == self.epochs - 1 or not settings.persistent_workers:
                    yield from loader.stop_workers()

        loader.world.run(run())
        return loader.world.now

    def _loader(self, settings):
        speed = self._draw.lognormvariate(-(self.noise**2) / 2, self.noise)
        return Loader(self.load, self.cores, settings, self._draw, speed)

    def _spend(self, loader, coroutine):
        answer = loader.world.run(coroutine)
        self.now += loader.world.now
        self.workers_started += len(loader.blocked)
        return answer

    def measure(self, request):
        loader = self._loader(request.settings)
        return self._spend(loader, self._trial(loader, request))

    def _trial(self, loader, request):
        world, settings, length = loader.world, request.settings, request.length
        reuses, keeps, epochs = request.reuse_workers, request.reuse_workers or request.keep_workers, []
        while not epochs or (epochs[-1].complete and len(epochs) < min(2, length.epochs)):
            began = world.now
            if reuses:
                loader.up = [Signal() for _ in range(settings.num_workers)]
                for signal in loader.up:
                    world.set(signal)
            elif not epochs or not settings.persistent_workers:
                yield from loader.launch_server() if not epochs else ()
                yield from loader.start_workers()
            start, loader.main_cpu, loader.worker_cpu = world.now - began, 0.0, 0.0
            arrived, used = yield from self._sample(loader, length, began)
            is_last = len(used) < self.load.batches or len(epochs) + 1 == min(2, length.epochs)
            if not keeps and (is_last or not settings.persistent_workers):
                yield from loader.stop_workers()
            wave = max(1, settings.num_workers)
            marks = tuple((count, used[count - 1]) for count in range(wave, len(used) + 1, wave))
            shutdown = world.now - began - used[-1]
            epochs.append(
                Epoch(start, arrived, marks, len(used), used[-1], shutdown, len(used) == self.load.batches)
            )
        further = loader.blocked[1 : settings.num_workers]
        usage = Usage(0, 0, loader.main_cpu, loader.worker_cpu, len(used), used[-1] - start)
        if settings.multiprocessing_context in PICKLING:
            usage = replace(usage, private_bytes=self.load.worker_bytes)
        return Trial(
            settings,
            epochs=tuple(epochs),
            usage=usage,
            wall_seconds=world.now,
            blocked_seconds=sum(further) / max(1, len(further)),
            skipped_step_seconds=length.skipped_step_seconds,
            reused_workers=reuses,
            kept_workers=keeps,
        )

    def _sample(self, loader, length, began):
        world, wave, arrivals, used = loader.world, max(1, loader.settings.num_workers), [], []
        long_enough = length.most if self.load.straggler else length.least

        def sizes():
            for sent in range(min(self.load.batches, length.most_batches or math.inf)):
                if sent % wave == 0 and len(used) >= 2 * wave and used[-1] - used[wave - 1] > long_enough:
                    return
                yield BATCH_SIZE

        def use(fetch, arrived):
            arrivals.append(arrived - began)
            used.append(world.now - began)

        yield from loader.epoch(sizes(), self.load.step - length.skipped_step_seconds, use)
        return arrivals[0], used

    def read_samples(self, settings, epochs, samples):
        """Spends the time of a data check, and returns how its first workers started."""
        loader = Loader(self.load, self.cores, settings, random.Random(2))
        start = loader.world.run(self._reading(loader, epochs, samples))
        self.now += loader.world.now
        return start

    def _reading(self, loader, epochs, samples):
        world = loader.world
        settings = loader.settings
        yield from loader.launch_server()
        server = world.now
        yield from loader.start_workers()
        blocked = world.now - server
        yield from loader.up
        ready = world.now - server - blocked
        for epoch in range(epochs):
            if epoch > 0 and not settings.persistent_workers:
                yield from loader.stop_workers()
                yield from loader.start_workers()
            fetches = [samples // 3] * 3 * max(1, settings.num_workers)
            yield from loader.epoch(iter(fetches), 0.0, lambda *_: None)
        ended = world.now
        yield from loader.stop_workers()
        return Start(settings, server, blocked, ready, ready, 0.0, world.now - ended)

    def calibrate(self, request):
        loader = self._loader(request.settings)
        return self._spend(loader, self._calibration(loader, request))

    def _calibration(self, loader, request):
        world, settings, fetches, arrivals = loader.world, request.settings, [], []
        wave = max(1, settings.num_workers)

        def sizes():
            yield from [1] * wave
            if request.size:
                yield from [request.size] * wave * (3 if request.seconds else 1)
                return
            for number in itertools.count():
                if len(fetches) > 3 and (world.now > arrivals[0] + request.seconds or number > 60):
                    return
                is_slow = fetches[1:] and fetches[-1].seconds / fetches[-1].samples > 0.05
                yield min(BATCH_SIZE, 2 * 3 ** min(number, 1 if is_slow else 3))

        def use(fetch, arrived):
            fetches.append(fetch)
            arrivals.append(arrived)

        yield from loader.launch_server()
        server = world.now
        yield from loader.start_workers()
        yield from loader.epoch(sizes(), 0.0, use)
        ended = world.now
        yield from loader.stop_workers()
        ready = max(0.0, arrivals[0] - server - sum(loader.blocked) - fetches[0].seconds)
        start = Start(settings, server, sum(loader.blocked), ready, ready, 0.0, world.now - ended)
        start = replace(start, private_bytes=self.load.worker_bytes)
        is_one = settings.num_workers == 1
        return Calibration(settings, fetches[0], tuple(fetches[wave:]), start=start if is_one else None)
