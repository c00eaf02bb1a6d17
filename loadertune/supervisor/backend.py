"""Takes the search's measurements in the pool's trial processes."""

import statistics
from dataclasses import replace

from loadertune.privacy import scrub
from loadertune.protocol.messages import Calibrate, Measure, Waits
from loadertune.remedies import could_change_the_data
from loadertune.results import Calibration, Failure, Settings, Trial
from loadertune.search.costs.fitting import is_faster
from loadertune.supervisor.environment import Environment
from loadertune.supervisor.processes.pool import ProcessPool

# The load that other programs put on the machine is sampled this often.
_SECONDS_BETWEEN_LOAD_SAMPLES = 3.0
_WARM_SHARE = 0.4  # A second epoch that takes less than this share of the first was served by a cache.
# A first epoch of fewer seconds than this is too short to compare with the second.
_SHORTEST_TELLING_EPOCH = 0.1


class PoolBackend:
    """Runs the search's trials and calibrations in the pool's processes, and removes secrets from errors.

    It also retires a process whose dataset has filled a cache, since later timings there would be too fast.
    """

    def __init__(self, pool: ProcessPool, environment: Environment, cpus: float, secrets: list[str]) -> None:
        self._pool = pool
        self._environment = environment
        self._cpus = cpus
        self._secrets = secrets
        self._busy_cpus: list[float] = []
        self._next_load_sample = 0.0

    def measure(self, request: Measure, waits: Waits) -> Trial:
        """Times a DataLoader in a child process, and returns the trial with secrets removed from errors.

        If loading without workers has filled a cache in the dataset, that process is not used again, since
        later timings there would be too fast.
        """
        trial = self._pool.measure(request, waits)
        # A cache in a worker or in a wrapper ends with the trial, so only in-process reading matters.
        read_the_dataset_itself = trial.ok and not could_change_the_data(request.settings)
        if read_the_dataset_itself and (request.has_own_cache or _warmed_up(trial)):
            self._pool.retire_warm_processes()
        self._sample_the_machine_load()
        return replace(trial, failure=self._scrubbed(trial.failure))

    def calibrate(self, request: Calibrate, waits: Waits) -> Calibration:
        """Times a few small batches in a child process, and removes secrets from any error.

        If loading without workers has filled a cache, that process is not used again, since later timings
        there would be too fast.
        """
        calibration = self._pool.calibrate(request, waits)
        was_in_process = calibration.ok and request.settings.num_workers == 0
        if was_in_process and is_faster(calibration.rereads, calibration.fetches):
            self._pool.retire_warm_processes()
        self._sample_the_machine_load()
        return replace(calibration, failure=self._scrubbed(calibration.failure))

    def seconds_to_ready(self, settings: Settings) -> float:
        """Returns the time to build the dataset again, or 0 if a running process can time `settings`."""
        return self._pool.seconds_to_ready(settings)

    def kept_workers(self, settings: Settings) -> Settings | None:
        """Returns the settings of any workers left running in the process that would run this trial."""
        return self._pool.kept_workers(settings)

    def busy_cpus(self) -> float:
        """Returns how many cores other programs have kept busy, on average over the samples so far.

        The highest sample is left out, since it may have caught one of our own processes as it exited.
        """
        samples = sorted(self._busy_cpus)
        if not samples:
            return 0.0
        if len(samples) > 1:
            samples.pop()
        return statistics.fmean(samples)

    def _sample_the_machine_load(self) -> None:
        """Records how many cores other programs use: the first two times, and then every few seconds."""
        if self._environment.clock() > self._next_load_sample or len(self._busy_cpus) < 2:
            self._busy_cpus.append(self._environment.busy_cpus(self._cpus))
            self._next_load_sample = self._environment.clock() + _SECONDS_BETWEEN_LOAD_SAMPLES

    def _scrubbed(self, failure: Failure | None) -> Failure | None:
        """Returns the failure with credentials removed from its message and its traceback."""
        if failure is None:
            return None
        message = scrub(failure.message, self._secrets)
        traceback = scrub(failure.traceback, self._secrets)
        return replace(failure, message=message, traceback=traceback)


def _warmed_up(trial: Trial) -> bool:
    """Returns True if the second epoch was much faster, which shows a cache that the checks did not see."""
    first, *later = trial.epochs
    if first.seconds <= _SHORTEST_TELLING_EPOCH or not any(epoch.complete for epoch in later):
        return False
    first_rate = (first.seconds - first.first_batch) / first.batches
    second_rate = later[0].seconds / later[0].batches
    return second_rate < _WARM_SHARE * first_rate
