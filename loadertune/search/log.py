"""Everything that has been measured for one loader, and what that has shown about its workload."""

import copy
import math
from typing import Any

from loadertune.checks.judging import memory
from loadertune.remedies import without_speed_ups
from loadertune.results import Calibration, Context, Settings, Start, Trial, Workload


class TrialLog:
    """Holds the study's trials, the trials that are no part of the search, and the calibrations."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.trials: list[Trial] = []
        self.calibrations: list[Calibration] = []
        # Each measurement continues in the epoch where the last one stopped, to read uncached samples.
        self.batches_read = 0

    def learn(self, **facts: Any) -> None:
        """Records newly measured facts about the dataset or the run, as new values of `Workload` fields."""
        self.workload = self.workload.but(**facts)

    def for_workload(self, workload: Workload) -> "TrialLog":
        """Returns a log with the same measurements and another workload, to ask what that would change."""
        supposed = copy.copy(self)
        supposed.workload = workload
        return supposed

    def add_trial(self, trial: Trial) -> None:
        """Records a trial, and updates the workload with the size of its batches.

        If the length of an epoch was only assumed and the trial ran a whole one, the real length is recorded.
        """
        self.trials.append(trial)
        self.learn(batch=self.workload.batch.widened(trial.batch))
        if not trial.epochs:
            return
        first_epoch = trial.epochs[0]
        self.batches_read += first_epoch.batches
        shows_the_length = first_epoch.complete and trial.purpose != "if-fixed"
        if shows_the_length and self.workload.batches_from == "assumed":
            self.learn(batches=first_epoch.batches, batches_from="counted")

    def add_calibration(self, calibration: Calibration) -> None:
        """Records a calibration, and what it showed about a stream's shards and a worker's memory."""
        self.calibrations.append(calibration)
        if not calibration.warm:
            self.batches_read += calibration.batches
        if calibration.shards:
            self.learn(shards=calibration.shards)
        if calibration.start:
            self.learn(residence=memory.with_a_measured_worker(calibration.start, self.workload))

    @property
    def starts(self) -> list[Start]:
        """The timings of a worker's start and shutdown, from the calibrations that measured one."""
        return [calibration.start for calibration in self.calibrations if calibration.start]

    @property
    def unread_batches(self) -> int:
        """The number of batches in an epoch that no measurement has read yet.

        It is 0 for a stream, since every measurement reads a stream from its beginning.
        """
        if self.workload.stream:
            return 0
        return max(0, self.workload.batches - self.batches_read)

    def finished_trials(self, settings: Settings) -> list[Trial]:
        """Returns the trials of these settings that did not fail."""
        return [trial for trial in self.trials if trial.ok and trial.settings == settings]

    def first_trial(self, settings: Settings) -> Trial | None:
        """Returns the first trial of these settings that did not fail."""
        finished = self.finished_trials(settings)
        if not finished:
            return None
        return finished[0]

    def was_searched(self, settings: Settings) -> bool:
        """Returns True if the search has already run a trial of these settings, even one that failed."""
        return any(trial.settings == settings and trial.purpose == "search" for trial in self.trials)

    @property
    def failed(self) -> list[Settings]:
        """The settings whose trial failed in a way that counts against their DataLoader keywords.

        That leaves out trials that ran out of time, that were of settings already known to be faulty, or that
        had extra code for speed, such as threads or a cache.
        """
        failed = []
        for trial in self.trials:
            if trial.failure is None or trial.failure.code == "out-of-time" or trial.purpose == "if-fixed":
                continue
            if trial.settings == without_speed_ups(trial.settings):
                failed.append(trial.settings)
        return failed

    def most_workers_to_try(self, context: Context | None) -> float:
        """Returns the highest worker count that is worth trying with this start method.

        After a failure, that is halfway between the most workers that worked and the fewest that failed. It
        is 1 if every trial has failed, and infinite if none has failed with this start method.
        """
        failed = self.failed
        worked = [trial.settings for trial in self.trials if trial.ok]
        if failed and not worked:
            return 1
        failed_counts = _counts_with(context, failed)
        if not failed_counts:
            return math.inf
        most_that_worked = max(_counts_with(context, worked), default=0)
        halfway = (most_that_worked + min(failed_counts)) // 2
        return max(1, most_that_worked, halfway)

    def has_stalled(self, settings: Settings) -> bool:
        """Returns True if workers with this start method and the same extra code have hung at exit.

        torch then waits for a timeout of several seconds for each worker.
        """
        stalled = [trial.settings for trial in self.trials if trial.stalled_workers]
        stalled += [start.settings for start in self.starts if start.stalled]
        for other in stalled:
            starts_alike = other.multiprocessing_context == settings.multiprocessing_context
            if starts_alike and other.remedies == settings.remedies:
                return True
        return False


def _counts_with(context: Context | None, all_settings: list[Settings]) -> list[int]:
    """Returns the worker counts of those settings that use this start method."""
    return [settings.num_workers for settings in all_settings if settings.multiprocessing_context == context]
