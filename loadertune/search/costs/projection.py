"""Projects the user's whole run from the parts of one or two epochs that a trial timed.

Each timed epoch is extended to its full length at its steady rate. The later epochs are copies of those, made
warmer where a cache would help. The cost model adds whatever the trial left out, such as the start of workers
that it reused.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from loadertune.results import Epoch, Estimate, Settings, Trial
from loadertune.results.trial_figures import steady_part, steady_rate
from loadertune.search.costs.cost_model import CostModel, uncertain_share, with_error
from loadertune.search.costs.warm_epochs import cold_epochs
from loadertune.search.tolerance import ASSUMED_NOISE, PREDICTION_ERROR

_SHORTEST_TELLING_RUN = 0.05  # The spread of shorter runs says nothing about the machine's noise.


def _rate(epochs: Iterable[Epoch]) -> tuple[float, float]:
    """Returns the seconds for each batch, and the relative error of that figure, over these epochs.

    Only the steady part of each epoch counts, which leaves out the start and the first prefetched batches.
    """
    batches = 0
    seconds = 0.0
    variance = 0.0
    for epoch in epochs:
        marks = epoch.marks  # A mark is a number of batches, and the time by which they had arrived.
        if not marks:
            marks = ((epoch.batches, epoch.seconds),)
        steady = steady_part(marks)
        first_batches, first_seconds = steady[0]
        last_batches, last_seconds = steady[-1]
        span = last_seconds - first_seconds
        if len(marks) == 1:
            span -= epoch.start
        batches += last_batches - first_batches
        seconds += span
        _, error = steady_rate(marks)
        variance += (error * span) ** 2
    if batches == 0 or seconds <= 0:
        return 0.0, 0.0
    return seconds / batches, math.sqrt(variance) / seconds


class _Projection:
    """Extends what one trial timed to the user's whole run. A *rate* is in seconds for each batch."""

    def __init__(self, trial: Trial, model: CostModel) -> None:
        """Takes the trial's steady time for a batch and its workers' start, to extrapolate from.

        An epoch is `replayed` if its samples had been read before, so that a cache may have served them. Only
        the epochs that are like the first in this respect count towards the time for a batch.
        """
        self._trial = trial
        self._model = model
        self._settings = trial.settings
        self._workload = model.workload
        self._timed = trial.epochs[: model.workload.epochs]
        self._began_warm = self._timed[0].replayed
        self._pace = model.pace(trial.settings, warm=self._began_warm)
        self._restarts = trial.settings.workers_restart
        like_the_first = [epoch for epoch in self._timed if epoch.replayed == self._began_warm]
        self._rate, self._rate_error = _rate(like_the_first)
        self._server_seconds = model.start_cost(trial.settings).once
        self._start_seconds = self._first_start_seconds()

    def _first_start_seconds(self) -> float:
        """Returns the time that the workers take to start for the first epoch, without making a batch.

        If the trial reused running workers, the figure comes from the cost model.
        """
        if self._trial.reused_workers:
            return self._server_seconds + self._model.start_seconds(self._settings)
        epoch = self._timed[0]
        making_the_first_batch = self._pace.warm_up + self._pace.first_wave
        one_worker = max(epoch.start, epoch.first_batch - making_the_first_batch)
        # All workers take about as long to start, so any wait beyond that is caused by the dataset.
        return one_worker + min(one_worker, self._wait_for_other_workers(epoch))

    def _wait_for_other_workers(self, epoch: Epoch) -> float:
        """Returns how long the epoch still waited for workers to start after its first batch had arrived.

        The first batch shows only that one worker has started. By the first of the epoch's `marks`, which
        record when a number of batches had arrived, all of them have.
        """
        if self._settings.num_workers < 2 or not epoch.marks:
            return 0.0
        batches, seconds = epoch.marks[0]
        return max(0.0, seconds - epoch.first_batch - batches * self._rate)

    def _with_whole_steps(self, rate: float) -> float:
        """Returns the seconds for each batch with a training step of full length, given the timed `rate`.

        A trial may shorten its simulated step to save time. The skipped part of the step is added back, less
        the waiting for workers that it would have hidden.
        """
        with_the_rest = rate + self._trial.skipped_step_seconds
        if self._settings.num_workers == 0:
            return with_the_rest
        return max(rate, min(with_the_rest, self._pace.using))

    def _whole_epoch_seconds(self, epoch: Epoch) -> float:
        """Returns how long a full epoch of real training would take, going by this timed part of one.

        A trial may stop an epoch early and shorten its simulated training steps, and this makes up for both.
        An epoch that read samples again (`replayed`) may have been served by a cache. So it is extended at
        its own rate if the first epoch differs from it in that.
        """
        workload = self._workload
        timed_rate = self._rate
        if epoch.replayed != self._began_warm:
            timed_rate, _ = _rate([epoch])
        rate = self._with_whole_steps(timed_rate)
        seconds = epoch.seconds + epoch.batches * (rate - timed_rate)
        if self._trial.skipped_step_seconds:
            seconds = max(seconds, epoch.first_batch + epoch.batches * workload.step_seconds)
        if not epoch.complete:
            seconds += self._rest_of_the_epoch_seconds(epoch, rate)
        return max(seconds, epoch.first_batch) + workload.shuffle_seconds

    def _rest_of_the_epoch_seconds(self, epoch: Epoch, rate: float) -> float:
        """Returns the time for the batches that the trial did not reach, at `rate` seconds for each.

        The rate is raised where the timed part missed a cost, such as a slow sampler, or an IterableDataset's
        pauses between blocks of samples.
        """
        workload = self._workload
        pace = self._pace
        if workload.sampler_batch_seconds:  # The trial's last batches needed no more draws from the sampler.
            rate = max(rate, pace.using)
        ended_before_a_pause = epoch.batches <= self._model.costs.pause_every * pace.workers
        if workload.stream and ended_before_a_pause:
            rate = max(rate, pace.batch_seconds)
        batches = workload.batches - epoch.batches
        waves = math.ceil(batches / pace.workers)
        wave_seconds = min(pace.making, pace.workers * rate)
        return max(batches * rate, waves * wave_seconds) + self._model.uneven_end_seconds(pace)

    def _predicted_epoch_seconds(self, warm: bool) -> float:
        """Returns the cost model's length for an epoch, with cached samples if `warm`."""
        return self._model.epoch_seconds(self._model.pace(self._settings, warm))

    def _loading_seconds(self) -> tuple[float, float]:
        """Returns the length of the first epoch, and the total of all later ones, with their worker starts.

        Below, `cold` is the length of an epoch that loads every sample in full, and `warm` is the length of
        one that a cache serves.
        """
        epoch_lengths = [self._whole_epoch_seconds(epoch) for epoch in self._timed]
        first, *later = epoch_lengths
        if self._trial.reused_workers:
            first += self._start_seconds
        restart = 0.0
        if self._restarts:
            restart = max(0.0, self._start_seconds - self._server_seconds)
        cold = first - self._start_seconds
        later_epochs = self._workload.epochs - 1
        later_cold_epochs = cold_epochs(self._settings, self._workload) - 1

        if self._began_warm:  # A cache held its samples, as it will not in a real first epoch.
            warm = cold
            if later:
                warm = statistics.fmean(later) - restart
            cold = max(warm, self._predicted_epoch_seconds(warm=False))
        elif later_cold_epochs >= later_epochs:  # Every epoch is like the first.
            each = cold + restart
            if later:
                each = statistics.fmean(later)
            return first, later_epochs * each
        elif later:
            warm = self._warm_epoch_seconds(cold, later[-1] - restart)
        else:
            warm = min(cold, self._predicted_epoch_seconds(warm=True))
        others = later_epochs * (restart + warm) + later_cold_epochs * (cold - warm)
        return self._start_seconds + cold, others

    def _warm_epoch_seconds(self, cold: float, last_timed: float) -> float:
        """Returns the length of an epoch in which a cache serves every sample.

        `last_timed` is the length of the last timed epoch, which may still have had cache misses. Their share
        is taken out, at the cost that `cold`, the length of an uncached epoch, has shown.
        """
        workload = self._workload
        missed_share = 0.0
        if not self._timed[-1].replayed:
            epochs = len(self._timed)
            missed_before = cold_epochs(self._settings, workload.but(epochs=epochs - 1))
            missed_share = cold_epochs(self._settings, workload.but(epochs=epochs)) - missed_before
        warm = (last_timed - cold * missed_share) / (1 - missed_share)
        steps_alone = workload.batches * workload.step_seconds
        return min(cold, max(warm, steps_alone))

    def _shutdown_seconds(self) -> float:
        """Returns the time of one shutdown, which is predicted if the trial left its workers running."""
        if self._trial.kept_workers:
            return self._model.shutdown_seconds(self._settings)
        if self._restarts:
            return statistics.fmean(epoch.shutdown for epoch in self._timed)
        return self._trial.epochs[-1].shutdown

    def _stalls(self) -> bool:
        """Returns True if these workers hang at exit until torch's timeout, as seen or as predicted."""
        if self._trial.stalled_workers > 0:
            return True
        return self._trial.kept_workers and self._model.start_cost(self._settings).stall > 0

    def estimate(self) -> Estimate:
        """Returns the projected run: every epoch, with each start and shutdown of the workers."""
        trial = self._trial
        workload = self._workload
        first_epoch, later_epochs = self._loading_seconds()
        starts = 1
        if self._restarts:
            starts = workload.epochs
        shutdown_seconds = self._shutdown_seconds()
        run_seconds = trial.setup_seconds + first_epoch + later_epochs + starts * shutdown_seconds
        run_seconds = max(run_seconds, 1e-6)  # Other code divides by this.

        to_first_batch = self._timed[0].first_batch
        if trial.reused_workers:
            to_first_batch += self._start_seconds
        to_first_batch_again = max(0.0, to_first_batch - self._server_seconds)
        if workload.epochs > 1:
            epoch_seconds = later_epochs / (workload.epochs - 1)
        elif self._restarts:
            epoch_seconds = first_epoch
        else:
            epoch_seconds = first_epoch - self._start_seconds

        is_complete = all(epoch.complete for epoch in self._timed)
        error = 0.0
        if not is_complete:
            error = self._rate_error * uncertain_share(run_seconds, workload)
        took_a_short_cut = self._began_warm or trial.skipped_step_seconds > 0 or trial.kept_workers
        # A trial that began warm leaves the cold epochs to the model, and they may be most of the run.
        is_mostly_cold = later_epochs < first_epoch or workload.shared_cache != "fits"
        is_predicted = self._began_warm and is_mostly_cold
        estimate = Estimate(
            settings=self._settings,
            projected_seconds=run_seconds,
            error=error,
            start_seconds=to_first_batch,
            epoch_seconds=epoch_seconds,
            shutdown_seconds=shutdown_seconds,
            run_start_seconds=to_first_batch + (starts - 1) * to_first_batch_again,
            run_shutdown_seconds=starts * shutdown_seconds,
            batch_seconds=self._with_whole_steps(self._rate),
            memory_bytes=None,
            timed_whole=is_complete and len(self._timed) == workload.epochs and not took_a_short_cut,
            trials=1,
            stalls=self._stalls(),
            predicted=is_predicted,
        )
        if is_predicted:
            return with_error(estimate, PREDICTION_ERROR, workload)
        return estimate


def project(trial: Trial, model: CostModel) -> Estimate:
    """Returns the user's whole run, extrapolated from the part that this trial timed."""
    return _Projection(trial, model).estimate()


def runs_by_settings(trials: Iterable[Trial], model: CostModel) -> dict[Settings, list[Estimate]]:
    """Returns the whole training run as extrapolated from each successful trial, grouped by settings.

    Trials that were stopped early or served by a cache count only for settings that have no other trial.
    Those that only show what fixing a faulty dataset would gain ("if-fixed") never count.
    """
    trials_by_settings: dict[Settings, list[Trial]] = defaultdict(list)
    for trial in trials:
        if trial.ok and trial.purpose != "if-fixed":
            trials_by_settings[trial.settings].append(trial)
    runs = {}
    for settings, repeats in trials_by_settings.items():
        thorough = [trial for trial in repeats if not trial.pruned and not trial.epochs[0].replayed]
        counted = thorough or repeats
        runs[settings] = [project(trial, model) for trial in counted]
    return runs


def noise_of(runs: dict[Settings, list[Estimate]]) -> float:
    """Returns the relative standard deviation between repeats of the same settings, pooled over all.

    The assumed noise counts as two more observations, so that a few repeats cannot give an extreme figure.
    """
    degrees_of_freedom = 2
    squares = degrees_of_freedom * ASSUMED_NOISE**2
    for repeats in runs.values():
        seconds = [run.projected_seconds for run in repeats]
        if len(seconds) > 1 and min(seconds) > _SHORTEST_TELLING_RUN:
            relative_variance = statistics.variance(map(math.log, seconds))
            squares += relative_variance * (len(seconds) - 1)
            degrees_of_freedom += len(seconds) - 1
    return math.sqrt(squares / degrees_of_freedom)


def pooled(runs: dict[Settings, list[Estimate]], model: CostModel) -> dict[Settings, Estimate]:
    """Returns one estimate for each setting, which is the mean of those from its repeated trials."""
    noise = noise_of(runs)
    return {settings: _pooled(repeats, noise, model) for settings, repeats in runs.items()}


def _pooled(runs: list[Estimate], noise: float, model: CostModel) -> Estimate:
    """Returns the mean of several projected runs of one setting, with an error that shrinks with repeats."""
    means: dict[str, Any] = {}
    for name in vars(runs[0]):
        if name.endswith("_seconds") or name == "error":
            means[name] = statistics.fmean(getattr(run, name) for run in runs)
    mean = replace(runs[0], **means)
    mean = with_error(mean, noise, model.workload)
    error = mean.error
    if not mean.predicted:  # Repeats average out noise, but not the model's own error.
        error /= math.sqrt(len(runs))
    return replace(
        mean,
        error=error,
        timed_whole=all(run.timed_whole for run in runs),
        trials=len(runs),
        stalls=any(run.stalls for run in runs),
    )
