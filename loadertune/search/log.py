"""Everything that has been measured, and what that showed about the workload."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from loadertune.remedies import without_speed_ups
from loadertune.results import Calibration, Context, Settings, Start, Trial, Workload


@dataclass
class TrialLog:
    workload: Workload
    trials: list[Trial] = field(default_factory=list)
    calibrations: list[Calibration] = field(default_factory=list)
    batches_read: int = 0  # of the sampler's epoch, which each measurement goes on with

    @property
    def starts(self) -> list[Start]:
        return [calibration.start for calibration in self.calibrations if calibration.start]

    @property
    def unread_batches(self) -> int:
        """A stream can only be read from its beginning."""
        return 0 if self.workload.stream else max(0, self.workload.batches - self.batches_read)

    def learn(self, **facts: Any) -> None:
        """Records what a measurement has shown, as new values of the workload's fields."""
        self.workload = self.workload.but(**facts)

    def for_workload(self, workload: Workload) -> "TrialLog":
        """Returns a log with the same measurements and another workload, to ask what that would change."""
        return replace(self, workload=workload)

    def add_trial(self, trial: Trial) -> None:
        self.trials.append(trial)
        self.batches_read += sum(epoch.batches for epoch in trial.epochs[:1])
        workload = self.workload.with_batch_of(trial.batch)
        first = trial.epochs[0] if trial.epochs and trial.purpose != "if-fixed" else None
        if first and first.complete and workload.batches_from == "assumed":
            workload = replace(workload, batches=first.batches, batches_from="counted")
        self.workload = workload

    def add_calibration(self, calibration: Calibration) -> None:
        self.calibrations.append(calibration)
        self.batches_read += 0 if calibration.warm else calibration.batches
        if calibration.shards:
            self.workload = self.workload.but(shards=calibration.shards)

    def was_searched(self, settings: Settings) -> bool:
        return any(trial.settings == settings and trial.purpose == "search" for trial in self.trials)

    @property
    def failed(self) -> list[Settings]:
        """Settings whose trial failed, other than for lack of time, a known fault or a speed-up."""
        trials = (
            t for t in self.trials if t.purpose != "if-fixed" and t.settings == without_speed_ups(t.settings)
        )
        return [trial.settings for trial in trials if trial.failure and trial.failure.code != "out-of-time"]

    def most_workers_to_try(self, context: Context | None) -> float:
        """After a failure, halfway between what worked and what did not. If nothing has worked, one."""
        failed = [s.num_workers for s in self.failed if s.multiprocessing_context == context]
        if self.failed and not any(trial.ok for trial in self.trials):
            return 1
        if not failed:
            return math.inf
        worked = (t.settings for t in self.trials if t.ok and t.settings.multiprocessing_context == context)
        most = max((settings.num_workers for settings in worked), default=0)
        return max(1, most, (most + min(failed)) // 2)

    def has_stalled(self, settings: Settings) -> bool:
        """Whether torch has been seen to wait out the exit of workers like these."""
        stalled = [trial.settings for trial in self.trials if trial.stalled_workers]
        stalled += [start.settings for start in self.starts if start.stalled]
        kinds = {(other.multiprocessing_context, other.remedies) for other in stalled}
        return (settings.multiprocessing_context, settings.remedies) in kinds
