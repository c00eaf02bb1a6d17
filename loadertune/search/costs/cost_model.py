"""Predicts the run with any settings, from the costs of making a batch, sending it and starting workers.

A batch takes as long as the slowest of three things: the workers that make it, the cores that they share, and
the training process that uses it. `Pace` holds those three times. An epoch adds what happens only once in it,
and a run adds each start and shutdown.
"""

import math
from dataclasses import dataclass, field, replace

from loadertune import remedies
from loadertune.remedies.costs import FORK_START, Costs, StartCost
from loadertune.results import PICKLING, Estimate, Settings, Workload
from loadertune.results.trial import JOIN_TIMEOUT
from loadertune.search.costs.fitting import CpuInTrials, Route, StartMethod, route_of, start_method
from loadertune.search.costs.scaling import Point, slowdown_at
from loadertune.search.costs.warm_epochs import cold_epochs
from loadertune.search.tolerance import PREDICTION_ERROR

# At least this share of a run counts as noisy, even if training steps take nearly all of it.
_LEAST_UNCERTAIN_SHARE = 0.25


def uncertain_share(run_seconds: float, workload: Workload) -> float:
    """Returns the fraction of a run that timing noise can change.

    That is the time spent waiting for data, since a training step is taken to last as long every time.
    """
    waiting_share = 1 - workload.training_seconds / run_seconds
    return max(waiting_share, _LEAST_UNCERTAIN_SHARE)


def with_error(estimate: Estimate, noise: float, workload: Workload) -> Estimate:
    """Returns the estimate with its relative error raised to what timing noise would cause, if lower.

    `noise` is the relative spread of timings. It applies only to the part of the run that waits for data.
    """
    error = noise * uncertain_share(estimate.projected_seconds, workload)
    return replace(estimate, error=max(estimate.error, error))


@dataclass(frozen=True)
class Pace:
    """The seconds that one batch takes at each possible bottleneck: a worker, the cores, and training."""

    # The number of workers that get any batch.
    workers: int
    # The time to make a batch in one worker. Without workers, it is the time of a batch and its step.
    making: float
    # The CPU time of loading a batch, divided by the number of cores.
    cores: float = 0.0
    # The time that the training process spends on a batch: receiving it, and the step.
    using: float = 0.0
    # The CPU time of a step, divided by the number of cores.
    step_cores: float = 0.0
    # The average wait for each batch that rare slow fetches cause, where the prefetch queue runs empty.
    pauses: float = 0.0
    # A stream's wait for its first sample. Unlike the other times, this comes once in an epoch.
    warm_up: float = 0.0

    @property
    def supply_seconds(self) -> float:
        """The time between batches from all workers together, if training took them as fast as they came."""
        return max(self.making / self.workers, self.cores)

    @property
    def batch_seconds(self) -> float:
        """The time between batches during training, which is that of the slowest bottleneck."""
        return max(self.making / self.workers, self.cores + self.step_cores, self.using + self.pauses)

    @property
    def first_wave(self) -> float:
        """The time until every worker has made one batch."""
        return self.workers * self.supply_seconds


@dataclass(frozen=True)
class CostModel:
    """Predicts the length of a run with any settings, from the fitted costs of one workload.

    A *slowdown* is the factor by which workers slow each other down. Where a method is given one, it replaces
    the slowdown that calibrations on small batches have shown.
    """

    workload: Workload
    cores: float
    costs: Costs
    starts: dict[StartMethod, StartCost] = field(default_factory=dict)
    cpu_in_trials: dict[Route, CpuInTrials] = field(default_factory=dict)
    points: tuple[Point, ...] = ()  # These are the slowdowns that were measured on small batches.
    platform: str = "linux"
    # The planner asks about thousands of settings, several times each, so these two answers are remembered.
    _start_costs: dict[StartMethod, StartCost] = field(default_factory=dict, init=False, compare=False)
    _loading_costs: dict[Settings, Costs] = field(default_factory=dict, init=False, compare=False)

    def start_cost(self, settings: Settings) -> StartCost:
        """Returns what it costs to start and to stop the workers of these settings. The result is cached.

        A start method that has not been timed gets an optimistic guess. If that guess makes it the favourite,
        the search measures it next.
        """
        key = settings.multiprocessing_context, settings.remedies
        if key not in self._start_costs:
            self._start_costs[key] = self._work_out_start_cost(settings)
        return self._start_costs[key]

    def _work_out_start_cost(self, settings: Settings) -> StartCost:
        """Returns the cost of starting and stopping these workers, as timed or else as guessed.

        It is adjusted for each remedy (piece of extra code) whose effect that timing did not include.
        """
        context = settings.multiprocessing_context
        if context is None:
            return StartCost()
        timed = self.starts.get(start_method(settings))
        if timed:
            cost = timed
        elif context == "fork":
            cost = FORK_START
        else:
            cost = self._guessed_start(spawns=context == "spawn")
        for remedy in remedies.used_by(settings):
            was_timed_with_it = timed is not None and remedy.changes == "start"
            if not was_timed_with_it:
                cost = remedy.start_cost(cost, self.workload)
        return cost

    def _guessed_start(self, spawns: bool) -> StartCost:
        """Returns a guess at the start cost of spawn (if `spawns`) or of forkserver, which was not timed.

        Both import and unpickle alike, so a timed start of the other is used if there is one. Otherwise the
        guess is the time of the imports.
        """
        import_seconds = self.workload.reimport_seconds
        cost = StartCost(parallel=import_seconds, parallel_cpu=import_seconds)
        for context in PICKLING:
            without_remedies: StartMethod = (context, ())
            if without_remedies in self.starts:
                cost = self.starts[without_remedies]
                break

        exit_seconds = FORK_START.exit
        stall_seconds = 0.0
        if spawns:
            exit_seconds = import_seconds / 3  # A spawned worker tears down a whole interpreter.
            if self.platform == "darwin":
                stall_seconds = JOIN_TIMEOUT  # On macOS, torch waits this long for each spawned worker.
        return replace(cost, once=0.0, exit=exit_seconds, stall=stall_seconds)

    def costs_with(self, settings: Settings) -> Costs:
        """Returns the time costs of a batch, less what the extra code in these settings should save."""
        if not settings.remedies:
            return self.costs
        if settings not in self._loading_costs:
            self._loading_costs[settings] = remedies.costs_with(
                self.costs, settings, self.workload, self.cores
            )
        return self._loading_costs[settings]

    def start_seconds(self, settings: Settings) -> float:
        """Returns the time from each start of the workers until they can fetch at their usual pace."""
        seconds = self.start_cost(settings).start_seconds(settings.num_workers, self.cores)
        if not self.workload.stream:  # A stream warms up in every epoch, so its pace has that cost.
            seconds += self.costs.warm_up
        return seconds

    def shutdown_seconds(self, settings: Settings) -> float:
        """Returns the time to stop the workers of these settings once."""
        return self.start_cost(settings).shutdown_seconds(settings.num_workers, self.cores)

    def receive_seconds(self, settings: Settings) -> float:
        """Returns the training process's time to receive one batch from a worker.

        A trial's figure is used if its batches took the same route, which means the same extra loading code
        and the same `pin_memory`. Otherwise the time is predicted.
        """
        if settings.num_workers == 0:
            return 0.0
        measured = self.cpu_in_trials.get(route_of(settings))
        if measured:
            return measured.in_training_process
        return self.costs_with(settings).receive

    def pace(self, settings: Settings, warm: bool = False, slowdown: float | None = None) -> Pace:
        """Returns the seconds that a batch takes at each possible bottleneck with these settings.

        The bottlenecks are the workers, the cores and the training process. With `warm`, the samples come
        from a cache, as they may after the first epoch. `slowdown` is the factor by which the workers slow
        each other down, and defaults to what small batches showed.
        """
        workload = self.workload
        costs = self.costs_with(settings)
        cost = costs.cold
        if warm:
            cost = costs.warm
        warm_up = 0.0
        if workload.stream:
            warm_up = costs.warm_up
        if settings.num_workers == 0:
            waiting_seconds = workload.exposed_seconds(cost.seconds + workload.sampler_batch_seconds)
            return Pace(workers=1, making=workload.step_seconds + waiting_seconds, warm_up=warm_up)

        slowdown = slowdown or slowdown_at(self.points, settings.num_workers)
        worker_cpu = (cost.cpu + costs.send) * min(1.0, slowdown)
        measured = self.cpu_in_trials.get(route_of(settings))
        if measured:
            worker_cpu = min(worker_cpu, measured.in_worker)
        receive_seconds = self.receive_seconds(settings)
        fetch_seconds = receive_seconds + workload.sampler_batch_seconds
        using_seconds = workload.step_seconds + workload.exposed_seconds(fetch_seconds)
        active_workers = min(settings.num_workers, workload.batches)
        if workload.shards:
            active_workers = min(active_workers, workload.shards)
        cores_wanted = active_workers * min(1.0, cost.cpu / cost.seconds)
        return Pace(
            workers=active_workers,
            making=(cost.seconds + costs.send) * slowdown,
            cores=(worker_cpu + receive_seconds) / self.cores,
            using=using_seconds,
            step_cores=workload.step_seconds * workload.step_cores / self.cores,
            pauses=self._exposed_pauses(settings, active_workers, using_seconds),
            warm_up=warm_up * max(1.0, cores_wanted / self.cores),
        )

    def _exposed_pauses(self, settings: Settings, workers: int, using_seconds: float) -> float:
        """Returns the average wait for each batch that rare slow fetches (pauses) cause in training.

        The prefetch queue hides a pause for as long as training needs to use up the queued batches.
        """
        costs = self.costs
        others_can_overtake = not settings.in_order and not self.workload.stream
        if not costs.pause or others_can_overtake:
            return 0.0
        depth = settings.prefetch_factor
        covered_seconds = workers * depth * using_seconds
        if self.workload.stream:  # A stream's workers all pause together, at the end of a block of samples.
            return max(0.0, costs.pause - covered_seconds) / (costs.pause_every * workers)

        # For each filling of the queue, a worker makes `depth` batches, and training waits for the worker
        # that meets the most pauses. This loop takes the expected wait over that maximum of binomial counts.
        chance = 1 / costs.pause_every
        chance_one_has_at_most = 0.0
        chance_all_have_fewer = 0.0
        exposed_seconds = 0.0
        for count in range(depth + 1):
            chance_one_has_exactly = math.comb(depth, count) * chance**count * (1 - chance) ** (depth - count)
            chance_one_has_at_most += chance_one_has_exactly
            chance_all_have_at_most = chance_one_has_at_most**workers
            chance_of_this_maximum = chance_all_have_at_most - chance_all_have_fewer
            waiting_seconds = max(0.0, count * costs.pause - covered_seconds)
            exposed_seconds += chance_of_this_maximum * waiting_seconds
            chance_all_have_fewer = chance_all_have_at_most
        return exposed_seconds / (workers * depth)

    def uneven_end_seconds(self, pace: Pace) -> float:
        """Returns the time that an epoch loses if an IterableDataset's shards divide unevenly.

        The last shards are then read by only some of the workers, while the others are idle.
        """
        shards = self.workload.shards or 0
        last_shards = shards % pace.workers
        if last_shards == 0:
            return 0.0
        batches_in_a_shard = self.workload.batches / shards
        return batches_in_a_shard * max(0.0, pace.making - last_shards * pace.batch_seconds)

    def epoch_seconds(self, pace: Pace) -> float:
        """Returns the length of an epoch at this pace, not counting the start of the workers.

        The slowest of the workers, the cores and the training process sets it. A *wave* is one batch from
        each worker.
        """
        batches = self.workload.batches
        waves = math.ceil(batches / pace.workers)
        batches_in_the_last_wave = batches - (waves - 1) * pace.workers
        by_workers = waves * pace.making + batches_in_the_last_wave * pace.using
        by_cores = batches * (pace.cores + pace.step_cores)
        by_training_process = pace.first_wave + batches * (pace.using + pace.pauses)
        once = pace.warm_up + self.workload.shuffle_seconds + self.uneven_end_seconds(pace)
        return once + max(by_workers, by_cores, by_training_process)

    def _loading_seconds(self, settings: Settings, slowdown: float | None) -> float:
        """Returns the length of all the epochs, without starts and shutdowns."""
        cold = cold_epochs(settings, self.workload)
        warm = self.workload.epochs - cold
        seconds = cold * self.epoch_seconds(self.pace(settings, warm=False, slowdown=slowdown))
        if warm:
            seconds += warm * self.epoch_seconds(self.pace(settings, warm=True, slowdown=slowdown))
        return seconds

    def _starts(self, settings: Settings) -> int:
        """Returns how many times the workers are started in the whole run."""
        if settings.workers_restart:
            return self.workload.epochs
        return 1

    def run_seconds(self, settings: Settings, slowdown: float | None = None) -> float:
        """Returns the predicted length of the whole run: all epochs, with each worker start and shutdown.

        `slowdown` is the factor by which workers slow each other down. It defaults to what small batches
        showed.
        """
        start_and_shutdown = self.start_seconds(settings) + self.shutdown_seconds(settings)
        fixed_seconds = self.start_cost(settings).once + self._starts(settings) * start_and_shutdown
        return fixed_seconds + self._loading_seconds(settings, slowdown)

    def predict(self, settings: Settings, slowdown: float | None = None) -> Estimate:
        """Returns the predicted run with these settings, split into its starts, epochs and shutdowns.

        `slowdown` is the factor by which workers slow each other down. It defaults to what small batches
        showed.
        """
        workload = self.workload
        pace = self.pace(settings, warm=False, slowdown=slowdown)
        start_cost = self.start_cost(settings)
        start_seconds = self.start_seconds(settings)
        shutdown_seconds = self.shutdown_seconds(settings)
        starts = self._starts(settings)

        to_first_batch = start_seconds + pace.warm_up + pace.first_wave
        if settings.num_workers == 0:
            # Without workers the pace includes the step, and no step comes before the first batch to hide it.
            to_first_batch -= workload.step_seconds
            to_first_batch += min(workload.step_overlap_seconds, self.costs_with(settings).cold.seconds)
        later_epoch = self.epoch_seconds(pace)
        if workload.epochs > 1:
            later_epochs = self._loading_seconds(settings, slowdown) - self.epoch_seconds(pace)
            later_epoch = later_epochs / (workload.epochs - 1)
        if settings.workers_restart:
            later_epoch += start_seconds

        estimate = Estimate(
            settings=settings,
            projected_seconds=self.run_seconds(settings, slowdown),
            error=0.0,
            start_seconds=start_cost.once + to_first_batch,
            epoch_seconds=later_epoch,
            shutdown_seconds=shutdown_seconds,
            run_start_seconds=start_cost.once + starts * to_first_batch,
            run_shutdown_seconds=starts * shutdown_seconds,
            batch_seconds=pace.batch_seconds,
            memory_bytes=None,
            timed_whole=False,
            trials=0,
            stalls=start_cost.stall > 0,
            predicted=True,
        )
        return with_error(estimate, PREDICTION_ERROR, workload)
