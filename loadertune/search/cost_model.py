"""Predicts any setting's run from what a batch, a hand-over and a start cost."""

import math
from dataclasses import dataclass, field, replace

from loadertune import remedies
from loadertune.model.costs import FORK_START, Costs, StartCost
from loadertune.results import PICKLING, Estimate, Settings, Workload
from loadertune.results.trial import JOIN_TIMEOUT
from loadertune.search.fitting import Route, StartMethod, route_of, start_method
from loadertune.search.scaling import Point, slowdown_at
from loadertune.search.tolerance import PREDICTION_ERROR
from loadertune.search.warm_epochs import cold_epochs

_LEAST_UNCERTAIN_SHARE = 0.25


def uncertain_share(run_seconds: float, workload: Workload) -> float:
    """Returns the share of a run that noise can change. A training step takes as long every time."""
    waiting_share = 1 - workload.training_seconds / run_seconds
    return max(waiting_share, _LEAST_UNCERTAIN_SHARE)


def with_error(estimate: Estimate, noise: float, workload: Workload) -> Estimate:
    """Raises the estimate's error to what this much noise in its waiting would cause."""
    error = noise * uncertain_share(estimate.projected_seconds, workload)
    return replace(estimate, error=max(estimate.error, error))


@dataclass(frozen=True)
class CostModel:
    workload: Workload
    cores: float
    costs: Costs
    starts: dict[StartMethod, StartCost] = field(default_factory=dict)
    cpu_in_trials: dict[Route, tuple[float, float]] = field(default_factory=dict)
    points: tuple[Point, ...] = ()  # from small batches
    platform: str = "linux"

    def start_cost(self, settings: Settings) -> StartCost:
        """Where it has not been timed, a hopeful guess: whatever that favours is measured next."""
        if (context := settings.multiprocessing_context) is None:
            return StartCost()
        timed = self.starts.get(start_method(settings))
        cost = timed or (FORK_START if context == "fork" else self._guessed_start(context == "spawn"))
        for remedy in remedies.used_by(settings):
            cost = cost if timed and remedy.changes == "start" else remedy.start_cost(cost, self.workload)
        return cost

    def _guessed_start(self, spawns: bool) -> StartCost:
        """Spawn and forkserver import and unpickle alike."""
        imports = self.workload.reimport_seconds
        known = next(filter(None, (self.starts.get((context, ())) for context in PICKLING)), None)
        cost = known or StartCost(parallel=imports, parallel_cpu=imports)
        stall = JOIN_TIMEOUT if spawns and self.platform == "darwin" else 0.0
        return replace(cost, once=0.0, exit=imports / 3 if spawns else FORK_START.exit, stall=stall)

    def costs_with(self, settings: Settings) -> Costs:
        costs = self.costs
        for remedy in remedies.used_by(settings):
            costs = remedy.costs(costs, settings, self.workload, self.cores)
        return costs

    def start_seconds(self, settings: Settings) -> float:
        """Each time that workers start, until they can fetch at their usual pace."""
        first_use = 0.0 if self.workload.stream else self.costs.warm_up
        return self.start_cost(settings).start_seconds(settings.num_workers, self.cores) + first_use

    def shutdown_seconds(self, settings: Settings) -> float:
        return self.start_cost(settings).shutdown_seconds(settings.num_workers, self.cores)

    def receive_seconds(self, settings: Settings) -> float:
        guess = self.costs_with(settings).receive
        return self.cpu_in_trials.get(route_of(settings), (guess,))[0] if settings.num_workers else 0.0

    def pace(self, settings: Settings, warm: bool = False, slowdown: float | None = None) -> "Pace":
        costs, workload, workers = self.costs_with(settings), self.workload, settings.num_workers
        cost = costs.warm if warm else costs.cold
        warm_up = costs.warm_up if workload.stream else 0.0
        between_batches = workload.step_seconds + workload.sampler_batch_seconds
        if not workers:
            return Pace(1, cost.seconds + between_batches, 0.0, 0.0, 0.0, warm_up, 0.0)
        slowdown = slowdown or slowdown_at(self.points, workers)
        receive = self.receive_seconds(settings)
        in_trials = self.cpu_in_trials.get(route_of(settings), (0.0, math.inf))[1]
        cpu = min((cost.cpu + costs.send) * min(1.0, slowdown), in_trials) + receive
        active = min(workers, workload.batches, workload.shards or workers)
        return Pace(
            workers=active,
            making=(cost.seconds + costs.send) * slowdown,
            cores=cpu / self.cores,
            using=between_batches + receive,
            step_cores=workload.step_seconds * workload.step_cores / self.cores,
            warm_up=warm_up * max(1.0, active * min(1.0, cost.cpu / cost.seconds) / self.cores),
            pauses=self._exposed_pauses(settings, active, between_batches + receive),
        )

    def _exposed_pauses(self, settings: Settings, workers: int, using: float) -> float:
        """Seconds a batch of the pauses that outlast a full queue."""
        costs, depth = self.costs, settings.prefetch_factor
        if not costs.pause or not (settings.in_order or self.workload.stream):
            return 0.0
        covered = workers * depth * using
        if self.workload.stream:  # its workers all reach the end of a block together
            return max(0.0, costs.pause - covered) / (costs.pause_every * workers)
        # While the queue is used up once, the unluckiest worker meets some number of pauses.
        chance, at_most, before, exposed = 1 / costs.pause_every, 0.0, 0.0, 0.0
        for count in range(depth + 1):
            at_most += math.comb(depth, count) * chance**count * (1 - chance) ** (depth - count)
            exposed += (at_most**workers - before) * max(0.0, count * costs.pause - covered)
            before = at_most**workers
        return exposed / (workers * depth)

    def uneven_end_seconds(self, pace: "Pace") -> float:
        """Where a stream's shards do not divide evenly, its last ones are read by too few workers."""
        shards = self.workload.shards or 0
        if not (left := shards % pace.workers):
            return 0.0
        return self.workload.batches / shards * max(0.0, pace.making - left * pace.batch_seconds)

    def epoch_seconds(self, pace: "Pace") -> float:
        """With workers that have started."""
        batches, workers = self.workload.batches, pace.workers
        last_wave = batches % workers or workers
        by_workers = math.ceil(batches / workers) * pace.making + last_wave * pace.using
        by_cores = batches * (pace.cores + pace.step_cores)
        by_consumer = pace.first_wave + batches * (pace.using + pace.pauses)
        fixed = pace.warm_up + self.workload.shuffle_seconds + self.uneven_end_seconds(pace)
        return fixed + max(by_workers, by_cores, by_consumer)

    def _loading(self, settings: Settings, cold: "Pace", slowdown: float | None) -> tuple[float, float]:
        """The first epoch and all of them, without starts."""
        first, misses = self.epoch_seconds(cold), cold_epochs(settings, self.workload)
        hits = self.workload.epochs - misses
        warm = self.epoch_seconds(self.pace(settings, True, slowdown)) if hits else 0.0
        return first, misses * first + hits * warm

    def run_seconds(self, settings: Settings, slowdown: float | None = None) -> float:
        restarts = settings.num_workers and not settings.persistent_workers
        each = self.start_seconds(settings) + self.shutdown_seconds(settings)
        loading = self._loading(settings, self.pace(settings, False, slowdown), slowdown)[1]
        return self.start_cost(settings).once + each * (self.workload.epochs if restarts else 1) + loading

    def predict(self, settings: Settings, slowdown: float | None = None) -> Estimate:
        workload, cold = self.workload, self.pace(settings, False, slowdown)
        first, loading = self._loading(settings, cold, slowdown)
        start, shutdown = self.start_seconds(settings), self.shutdown_seconds(settings)
        restarts = bool(settings.num_workers) and not settings.persistent_workers
        starts, once = workload.epochs if restarts else 1, self.start_cost(settings).once
        later = (loading - first) / (workload.epochs - 1) if workload.epochs > 1 else first
        first_wave = cold.first_wave - (0 if settings.num_workers else workload.step_seconds)
        to_first_batch = start + cold.warm_up + first_wave
        estimate = Estimate(
            settings=settings,
            projected_seconds=self.run_seconds(settings, slowdown),
            error=0.0,
            start_seconds=once + to_first_batch,
            epoch_seconds=later + (start if restarts else 0.0),
            shutdown_seconds=shutdown,
            run_start_seconds=once + starts * to_first_batch,
            run_shutdown_seconds=starts * shutdown,
            batch_seconds=cold.batch_seconds,
            memory_bytes=None,
            timed_whole=False,
            trials=0,
            stalls=self.start_cost(settings).stall > 0,
            predicted=True,
        )
        return with_error(estimate, PREDICTION_ERROR, workload)


@dataclass(frozen=True)
class Pace:
    """The seconds that one batch takes of each possible bottleneck."""

    workers: int  # that get any batch
    making: float  # of one worker; without workers the training step is included, since nothing overlaps
    cores: float  # of all the cores together
    using: float  # of the training process
    step_cores: float
    warm_up: float  # an epoch
    pauses: float

    @property
    def supply_seconds(self) -> float:
        """Between batches, if they were taken as fast as they came."""
        return max(self.making / self.workers, self.cores)

    @property
    def batch_seconds(self) -> float:
        return max(self.making / self.workers, self.cores + self.step_cores, self.using + self.pauses)

    @property
    def first_wave(self) -> float:
        return self.workers * self.supply_seconds
