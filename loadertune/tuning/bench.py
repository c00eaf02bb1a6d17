"""The search's bench, backed by real trial processes."""

import statistics
from dataclasses import replace

from loadertune.execution.supervisor.pool import ProcessPool
from loadertune.model.messages import Calibrate, Measure, Waits
from loadertune.model.privacy import scrub
from loadertune.remedies import could_change_the_data
from loadertune.results import Calibration, Failure, Trial
from loadertune.search.fitting import is_faster
from loadertune.tuning.environment import Environment

_LOOK_EVERY = 3.0  # seconds, at what else the machine is doing


class LiveBench:
    def __init__(self, pool: ProcessPool, environment: Environment, cpus: float, secrets: list[str]) -> None:
        self.seconds_to_ready, self.kept_workers = pool.seconds_to_ready, pool.kept_workers
        self._pool, self._cpus, self._secrets = pool, cpus, secrets
        self._environment = environment
        self._busy: list[float] = []
        self._next_look = 0.0

    def measure(self, request: Measure, waits: Waits) -> Trial:
        trial = self._pool.measure(request, waits)
        is_plain = trial.ok and not could_change_the_data(request.settings)  # a wrapper's cache goes with it
        if is_plain and (request.has_own_cache or _warmed_up(trial)):
            self._pool.retire_warm_processes()
        self._look()
        return replace(trial, failure=self._scrubbed(trial.failure))

    def calibrate(self, request: Calibrate, waits: Waits) -> Calibration:
        calibration = self._pool.calibrate(request, waits)
        was_in_process = calibration.ok and not request.settings.num_workers
        if was_in_process and is_faster(calibration.rereads, calibration.fetches):
            self._pool.retire_warm_processes()
        self._look()
        return replace(calibration, failure=self._scrubbed(calibration.failure))

    def busy_cpus(self) -> float:
        """The mean of the samples but the highest, which may have caught one of our own processes exiting."""
        return statistics.fmean(sorted(self._busy)[:-1] or self._busy or [0.0])

    def _look(self) -> None:
        if self._environment.clock() > self._next_look or len(self._busy) < 2:
            self._busy.append(self._environment.busy_cpus(self._cpus))
            self._next_look = self._environment.clock() + _LOOK_EVERY

    def _scrubbed(self, failure: Failure | None) -> Failure | None:
        if failure is None:
            return None
        message, traceback = (scrub(text, self._secrets) for text in (failure.message, failure.traceback))
        return replace(failure, message=message, traceback=traceback)


def _warmed_up(trial: Trial) -> bool:
    """A second epoch much faster than the first: the dataset caches in some way that we did not see."""
    first, *later = trial.epochs
    return (
        any(epoch.complete for epoch in later)
        and first.seconds > 0.1
        and later[0].seconds / later[0].batches < 0.4 * (first.seconds - first.first_batch) / first.batches
    )
