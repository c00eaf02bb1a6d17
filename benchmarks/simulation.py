"""Benches without processes, for comparing samplers: a simulated machine, or a recorded landscape."""

import math
import random
from dataclasses import dataclass, replace

from loadertune.model.trial import Epoch, Trial, Usage
from loadertune.model.workload import BatchShape, Residence, Workload
from loadertune.search.bench import Space
from loadertune.search.projection import project

IMPORT_SECONDS = 2.0


@dataclass(frozen=True)
class Load:
    """Seconds for each batch."""

    cpu: float
    wait: float = 0.0
    receive: float = 0.0005
    batches: int = 5000
    step: float = 0.0
    straggler: float = 0.0  # added to every seventh batch


LOADS = {
    "in memory": Load(cpu=0.0002, receive=0.001),
    "decode": Load(cpu=0.15),
    "decode, 20 ms step": Load(cpu=0.15, step=0.02),
    "slow storage": Load(cpu=0.004, wait=0.4),
    "large batches": Load(cpu=0.05, receive=0.01),
    "short run": Load(cpu=0.05, wait=0.05, batches=60),
    "stragglers": Load(cpu=0.01, straggler=0.5, step=0.01),
}


class CountingBench:
    """Stands in for the live bench."""

    def __init__(self, space, workload, most_trials=math.inf):
        self.space, self.workload, self.most_trials = space, workload, most_trials
        self.trials = []
        self.banned = []

    def allows(self, settings):
        return not any(ban.covers(settings) for ban in self.banned)

    def affords(self, settings, purpose):
        return len(self.trials) < self.most_trials

    def measure(self, settings, purpose, hopeless_batch_seconds=None):
        self.trials.append(replace(self.trial_of(settings), purpose=purpose))
        return self.trials[-1]


class SimulatedBench(CountingBench):
    def __init__(
        self, load, cpus, seed=0, noise=0.04, epochs=10, most_trials=math.inf, pin_gain=None, **space
    ):
        workload = Workload(
            "simulated:load",
            epochs,
            load.batches,
            step_seconds=load.step,
            batch=BatchShape(1 << 20, 1 << 20, 1),
            residence=Residence(200 << 20),
            import_seconds=IMPORT_SECONDS,
        )
        space = {"contexts": ("fork", "forkserver", "spawn"), "max_workers": max(128, 4 * cpus), **space}
        super().__init__(Space(cpus=cpus, can_pin=pin_gain is not None, **space), workload, most_trials)
        self.load, self.noise, self.pin_gain, self.random = load, noise, pin_gain, random.Random(seed)

    def true_seconds(self, settings):
        return project(self.trial_of(settings, noisy=False), self.workload).projected_seconds

    def trial_of(self, settings, noisy=True):
        speed = self.random.lognormvariate(0, self.noise) if noisy else 1.0
        first = self._epoch(settings, speed, starts=True)
        second = self._epoch(settings, speed, starts=not settings.persistent_workers)
        if settings.persistent_workers:
            first = replace(first, shutdown=0.0)
        cpu, receive = (seconds * first.batches * speed for seconds in (self.load.cpu, self.load.receive))
        spent = (receive, cpu) if settings.num_workers else (cpu, 0)
        usage = Usage(0, 0, *spent, first.batches, first.seconds - first.start)
        return Trial(settings, epochs=(first, second), usage=usage, batch=self.workload.batch)

    def _start(self, settings):
        workers = settings.num_workers
        if settings.multiprocessing_context == "fork":
            return 0.01 * workers
        if "preload" in settings.remedies:
            return IMPORT_SECONDS + 0.02 * workers
        return IMPORT_SECONDS * max(1, workers / self.space.cpus) + 0.02 * workers

    def _epoch(self, settings, speed, starts):
        """Workers take batches in turn, each running at most `prefetch_factor` ahead of the consumer."""
        load, workers = self.load, settings.num_workers
        wave = max(1, workers)
        count = min(load.batches, wave * max(14, 56 // wave))
        start = self._start(settings) if workers and starts else 0.0
        crowding = max(
            1.0, workers * load.cpu / (load.cpu + load.wait + load.straggler / 7) / self.space.cpus
        )
        copy = 0.0 if self.pin_gain is None else 0.01 - self.pin_gain * settings.pin_memory
        free, used, now = [start] * wave, [], start
        for number in range(count):
            work = (load.cpu + load.wait) * crowding**1.03 * speed + load.straggler * (number % 7 == 3)
            if workers:
                ahead = number - workers * settings.prefetch_factor
                free[number % wave] = max(free[number % wave], used[ahead] if ahead >= 0 else 0) + work
                now = max(now, free[number % wave]) + load.receive * speed
            else:
                now += work
            now += load.step + copy
            used.append(now)
        marks = tuple((n, used[n - 1]) for n in range(wave, count + 1, wave))
        return Epoch(start, used[0], marks, count, now, 0.003 * workers, count == load.batches)


class RecordedBench(CountingBench):
    """Replays trials measured for real. Settings that were not recorded do not exist."""

    def __init__(self, trials, workload, cpus, seed=0, most_trials=math.inf):
        self.recorded = {}
        for trial in trials:
            if trial.ok:
                self.recorded.setdefault(trial.settings, []).append(trial)
        most = max(settings.num_workers for settings in self.recorded)
        super().__init__(Space(("fork",), most, cpus, remedies=False), workload, most_trials)
        self.random = random.Random(seed)

    def allows(self, settings):
        return settings in self.recorded

    def trial_of(self, settings):
        return self.random.choice(self.recorded[settings])

    def true_seconds(self, settings):
        runs = [project(trial, self.workload).projected_seconds for trial in self.recorded[settings]]
        return sum(runs) / len(runs)
