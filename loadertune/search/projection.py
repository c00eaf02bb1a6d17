"""From the epochs that a trial timed to the user's whole run. The cost model adds what it did not time."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from loadertune.model.trial_figures import steady_part, steady_rate
from loadertune.results import Epoch, Estimate, Settings, Trial
from loadertune.search.cost_model import CostModel, with_error
from loadertune.search.tolerance import ASSUMED_NOISE, PREDICTION_ERROR
from loadertune.search.warm_epochs import cold_epochs

_SHORTEST_TELLING_RUN = 0.05  # The spread of shorter runs says nothing about the machine's noise.


def _rate(epochs: Iterable[Epoch]) -> tuple[float, float]:
    """Seconds a batch over all these epochs' steady parts, and its relative error."""
    batches = seconds = variance = 0.0
    for epoch in epochs:
        marks = epoch.marks or ((epoch.batches, epoch.seconds),)
        steady = steady_part(marks)
        count, span = steady[-1][0] - steady[0][0], steady[-1][1] - steady[0][1]
        if len(marks) == 1:
            span -= epoch.start
        batches, seconds = batches + count, seconds + span
        variance += (steady_rate(marks)[1] * span) ** 2
    return (seconds / batches, math.sqrt(variance) / seconds) if batches and seconds > 0 else (0.0, 0.0)


class _Projection:
    def __init__(self, trial: Trial, model: CostModel) -> None:
        self._trial, self._model = trial, model
        self._settings, self._workload = trial.settings, model.workload
        self._timed = trial.epochs[: model.workload.epochs]
        self._pace = model.pace(trial.settings, warm=self._timed[0].replayed)
        self._restarts = bool(trial.settings.num_workers) and not trial.settings.persistent_workers
        first = self._timed[0]
        self._rate, self._rate_error = _rate(e for e in self._timed if e.replayed == first.replayed)
        self._once = model.start_cost(trial.settings).once
        if trial.reused_workers:
            self._start = self._once + model.start_seconds(trial.settings)
        else:
            filling = self._pace.warm_up + self._pace.first_wave
            self._start = max(first.start, first.first_batch - filling)
            # Workers start alike, so a longer wait than the first one's start is the dataset's own.
            self._start += min(self._start, self._wait_for_other_workers(first))

    def _wait_for_other_workers(self, epoch: Epoch) -> float:
        """The first batch shows only that one worker has started. By the first mark, all have."""
        if self._settings.num_workers < 2 or not epoch.marks:
            return 0.0
        batches, seconds = epoch.marks[0]
        return max(0.0, seconds - epoch.first_batch - batches * self._rate)

    def _with_whole_steps(self, rate: float) -> float:
        """Adds back the part of the step that the trial skipped, less the waiting that it would hide."""
        skipped = self._trial.skipped_step_seconds
        if not skipped or not self._settings.num_workers:
            return rate + skipped
        return max(rate, min(rate + skipped, self._pace.using))

    def _whole(self, epoch: Epoch) -> float:
        """The epoch's length had it run to its end."""
        workload, pace = self._workload, self._pace
        timed = self._rate if epoch.replayed == self._timed[0].replayed else _rate([epoch])[0]
        rate = self._with_whole_steps(timed)
        seconds = epoch.seconds + epoch.batches * (rate - timed)
        if self._trial.skipped_step_seconds:
            seconds = max(seconds, epoch.first_batch + epoch.batches * workload.step_seconds)
        if not epoch.complete:
            if workload.sampler_batch_seconds:  # the trial's last batches needed no more draws
                rate = max(rate, pace.using)
            if workload.stream and epoch.batches <= self._model.costs.pause_every * pace.workers:
                rate = max(rate, pace.batch_seconds)  # it ended before the stream's next pause
            missing = workload.batches - epoch.batches
            in_waves = math.ceil(missing / pace.workers) * min(pace.making, pace.workers * rate)
            seconds += max(missing * rate, in_waves) + self._model.uneven_end_seconds(pace)
        return max(seconds, epoch.first_batch) + workload.shuffle_seconds

    def _predicted_epoch(self, warm: bool) -> float:
        return self._model.epoch_seconds(self._model.pace(self._settings, warm))

    def _loading(self) -> tuple[float, float]:
        """The first epoch with its start, and all the others with theirs."""
        workload, timed = self._workload, self._timed
        lengths = [self._whole(epoch) for epoch in timed]
        lengths[0] += self._start if self._trial.reused_workers else 0.0
        restart = max(0.0, self._start - self._once) if self._restarts else 0.0
        cold, others = lengths[0] - self._start, workload.epochs - 1
        misses = cold_epochs(self._settings, workload) - 1
        if timed[0].replayed:  # a cache held its samples, as it will not in a real first epoch
            warm = statistics.fmean(lengths[1:]) - restart if lengths[1:] else cold
            cold = max(warm, self._predicted_epoch(warm=False))
        elif misses >= others:  # every epoch is like the first
            later = statistics.fmean(lengths[1:]) if lengths[1:] else cold + restart
            return lengths[0], others * later
        elif len(timed) == 1:
            warm = min(cold, self._predicted_epoch(warm=True))
        else:
            warm = self._warm(cold, lengths[-1] - restart)
        return self._start + cold, others * (restart + warm) + misses * (cold - warm)

    def _warm(self, cold: float, last: float) -> float:
        """Takes out the last timed epoch's share of cache misses."""
        workload, count = self._workload, len(self._timed)
        before, after = (cold_epochs(self._settings, replace(workload, epochs=n)) for n in (count - 1, count))
        misses = 0.0 if self._timed[-1].replayed else after - before
        return min(cold, max((last - cold * misses) / (1 - misses), workload.batches * workload.step_seconds))

    def estimate(self) -> Estimate:
        trial, workload, timed = self._trial, self._workload, self._timed
        first, others = self._loading()
        if trial.kept_workers:
            shutdown = self._model.shutdown_seconds(self._settings)
        else:
            shutdown = statistics.fmean(e.shutdown for e in (timed if self._restarts else trial.epochs[-1:]))
        starts = workload.epochs if self._restarts else 1
        to_first_batch = timed[0].first_batch + (self._start if trial.reused_workers else 0.0)
        total = max(trial.setup_seconds + first + others + starts * shutdown, 1e-6)
        complete = all(epoch.complete for epoch in timed)
        modelled = timed[0].replayed and (others < first or workload.shared_cache != "fits")
        estimate = Estimate(
            settings=self._settings,
            projected_seconds=total,
            error=0.0 if complete else self._rate_error * max(0.25, 1 - workload.training_seconds / total),
            start_seconds=to_first_batch,
            epoch_seconds=others / (workload.epochs - 1)
            if others
            else first - self._start * (not self._restarts),
            shutdown_seconds=shutdown,
            run_start_seconds=to_first_batch + (starts - 1) * max(0.0, to_first_batch - self._once),
            run_shutdown_seconds=starts * shutdown,
            batch_seconds=self._with_whole_steps(self._rate),
            memory_bytes=None,
            timed_whole=complete
            and len(timed) == workload.epochs
            and not (timed[0].replayed or trial.skipped_step_seconds or trial.kept_workers),
            trials=1,
            stalls=trial.stalled_workers > 0
            or (trial.kept_workers and self._model.start_cost(self._settings).stall > 0),
            predicted=modelled,
        )
        return with_error(estimate, PREDICTION_ERROR, workload) if modelled else estimate


def project(trial: Trial, model: CostModel) -> Estimate:
    return _Projection(trial, model).estimate()


def runs_by_settings(trials: Iterable[Trial], model: CostModel) -> dict[Settings, list[Estimate]]:
    """Projects each trial. Pruned and warm trials count only for settings that have no others."""
    trials_by_settings: dict[Settings, list[Trial]] = defaultdict(list)
    for trial in trials:
        if trial.ok and trial.purpose != "if-fixed":
            trials_by_settings[trial.settings].append(trial)
    runs = {}
    for settings, repeats in trials_by_settings.items():
        thorough = [trial for trial in repeats if not trial.pruned and not trial.epochs[0].replayed]
        runs[settings] = [project(trial, model) for trial in thorough or repeats]
    return runs


def noise_of(runs: dict[Settings, list[Estimate]]) -> float:
    """Returns the relative spread between repeats, pooled over settings and pulled towards the assumed."""
    degrees_of_freedom = 2
    squares = degrees_of_freedom * ASSUMED_NOISE**2
    for repeats in runs.values():
        seconds = [run.projected_seconds for run in repeats]
        if len(seconds) > 1 and min(seconds) > _SHORTEST_TELLING_RUN:
            squares += statistics.variance(map(math.log, seconds)) * (len(seconds) - 1)
            degrees_of_freedom += len(seconds) - 1
    return math.sqrt(squares / degrees_of_freedom)


def pooled(runs: dict[Settings, list[Estimate]], model: CostModel) -> dict[Settings, Estimate]:
    """Returns one estimate for each setting, which is the mean of its runs."""
    noise = noise_of(runs)
    return {settings: _pooled(repeats, noise, model) for settings, repeats in runs.items()}


def _pooled(runs: list[Estimate], noise: float, model: CostModel) -> Estimate:
    names = (name for name in vars(runs[0]) if name.endswith("_seconds") or name == "error")
    means = {name: statistics.fmean(getattr(run, name) for run in runs) for name in names}
    pooled = with_error(replace(runs[0], **means), noise, model.workload)  # type: ignore[arg-type]
    return replace(
        pooled,
        error=pooled.error / (1.0 if pooled.predicted else math.sqrt(len(runs))),
        timed_whole=all(run.timed_whole for run in runs),
        trials=len(runs),
        stalls=any(run.stalls for run in runs),
    )
