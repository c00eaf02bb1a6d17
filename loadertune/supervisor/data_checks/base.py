"""The readings that both kinds of dataset need, and the steps that each kind fills in."""

import logging
from collections.abc import Callable
from dataclasses import replace

from loadertune import remedies
from loadertune.answer.snippet import snippet_for_trials
from loadertune.checks import CHECKS
from loadertune.checks.comparing.randomness import is_built_on_first_use
from loadertune.checks.judging import data
from loadertune.errors import LoadertuneError
from loadertune.findings.data import FORK_AFTER_READ
from loadertune.protocol.messages import Read, Waits
from loadertune.protocol.reading import Evidence, Reading
from loadertune.results import PICKLING, Calibration, Settings, Workload
from loadertune.search.calibrating import may_start, quickest_start, start_cost
from loadertune.search.runner import TrialRunner
from loadertune.supervisor.processes.pool import ProcessPool

logger = logging.getLogger(__name__)

_MOST_SAMPLES = 50_000  # A pass over a stream ends after this many samples, on all ranks together.
_FEWEST_SAMPLES = 500  # However many ranks there are, each may read this many.
_COSTLY_PASS_SECONDS = 6.0  # Checking one start method takes four passes.
_LARGEST_FETCH = 4  # A reading fetches at most this many samples at once.
_FETCHES_IN_A_HANG = 4  # The watchdog gives up on an idle process after the time of this many fetches.


class DataChecks:
    """Takes readings, has them judged, and passes the findings on to the search's constraints.

    A tuning calls `check_first_start_method` and `check_pickling` to learn early what is ruled out,
    `ensure_a_reference` once forked workers have been timed, and `verify` for each setting that may win.
    `data_checks_for` returns the subclass for the dataset.
    """

    def __init__(self, runner: TrialRunner, pool: ProcessPool, announce: Callable[[str], None]) -> None:
        self.evidence = Evidence()
        self.seconds = 0.0  # The time that all the readings have taken.
        self._runner = runner
        self._pool = pool
        self._announce = announce
        self._pass_seconds = min(0.6, runner.budget.base / 40)
        self._counting_seconds = runner.budget.base / 20  # How long a stream gets to reach its end.
        self._sample_seconds = 0.0
        self._has_checked_workers = False
        # Until a sample has been timed, an in-process fetch should take this long. None waits for ever.
        self._untimed_fetch_seconds: float | None = None

    @property
    def _workload(self) -> Workload:
        return self._runner.log.workload

    def is_cheap(self) -> bool:
        """Returns True if a data check is quick enough to run before the search.

        If it is not, only the settings that are likely to win are checked.
        """
        runner = self._runner
        if runner.forecast is None:
            return True
        settings = quickest_start(runner, runner.space.contexts[0], 2)
        seconds = self._seconds_to_begin(settings) + self._seconds_for_a_few_samples()
        affordable = min(_COSTLY_PASS_SECONDS, runner.budget.base / 8)
        logger.debug("A pass of a data check needs %.2f s, and under %.2f s is cheap.", seconds, affordable)
        return seconds < affordable

    def check_first_start_method(self) -> None:
        """Checks the data from two workers, restarting and persistent, in the first start method that works.

        If two workers fail, it tries one. This is done only once, to learn early which settings are ruled
        out.
        """
        if self._has_checked_workers:
            return
        self._has_checked_workers = True
        for context in self._runner.space.contexts:
            for workers in (2, 1):
                settings = quickest_start(self._runner, context, workers)
                if not self._runner.constraints.allows(settings):
                    logger.debug("Not reading with %s, which is already ruled out.", settings)
                elif self._check_start_method(settings):
                    return

    def check_pickling(self, reserve: float = 0.0) -> None:
        """Checks that workers which unpickle the dataset get the same data, as on macOS and Windows.

        `reserve` is the share of the budget that must be left afterwards.
        """
        runner = self._runner
        if any(reading.settings.multiprocessing_context in PICKLING for reading in self.evidence.readings):
            logger.debug("Not checking pickling, since such workers have already read the dataset.")
            return
        settings = self._a_worker_that_unpickles()
        if settings is None:
            logger.debug("Not checking pickling, since no worker that unpickles may be started.")
            return
        if not runner.budget.fits(start_cost(runner, settings) + self._pass_seconds, reserve):
            logger.debug("Not checking pickling, since the budget has no room to start %s.", settings)
            return
        request = replace(self._request(settings, (0,)), times_start=True)
        reading = self._read(request, "to see whether the data survives pickling, and to time the start")
        if reading.start:
            runner.log.add_calibration(Calibration(settings, start=reading.start))

    def _a_worker_that_unpickles(self) -> Settings | None:
        """Returns settings for one spawn or forkserver worker, or None if both are ruled out."""
        for context in reversed(PICKLING):
            settings = Settings(1, context)
            if may_start(self._runner, settings):
                return settings
        return None

    def reference_seconds(self) -> float:
        """Returns the time to keep free for reading the dataset without workers.

        The estimate is generous, since the workers' samples cannot be checked without those to compare with.
        """
        return 3 * (self._seconds_to_begin(Settings()) + self._counting_seconds)

    def ensure_a_reference(self) -> None:
        """Reads the dataset without workers, to compare the workers' samples with, unless that was done."""
        if not self.evidence.references:
            self.take_reference()

    def take_reference(self, beside: Reading | None = None) -> Reading:
        """Reads and hashes samples without workers, as the reference that workers' samples must match.

        If possible, it reads in the same process as `beside`, the read with workers that it will be compared
        with. Forked workers must have read first, because this opens handles that they would inherit. If
        loading in-process does not give the user's data, a single worker is read as a further reference.
        """
        known = beside or self._first_good_reading()
        request = self._reference_request(known)
        process = None
        if known:
            process = known.process
        reference = self._take(request, "to have samples to compare the workers' with", process)
        self.evidence.references.append(reference)
        self._after_reference(request)
        if known and self._needs_a_worker_as_reference(reference, known):
            one_worker = self._request(self._one_worker_like(known.settings), request.epochs)
            request = replace(request, settings=one_worker.settings, snippet=one_worker.snippet)
            stand_in = self._take(request, "as the reference, since only a worker gives the user's data")
            self.evidence.references.append(replace(stand_in, process=known.process))
        self._learn(reference)
        return reference

    def verify(self, settings: Settings) -> None:
        """Checks the data that these settings deliver, with their extra code, unless that is known already.

        A fault is recorded as a finding, which then rules the settings out.
        """
        if not remedies.could_change_the_data(settings):
            logger.debug("Not reading with %s, which cannot change the data.", settings)
        elif self._is_covered(settings):
            logger.debug("Not reading with %s, since an earlier reading covers it.", settings)
        else:
            self._read_candidate(settings)
        self._fork_after_a_read(settings)

    def verify_alone(self, settings: Settings, patience_seconds: float) -> None:
        """Runs all the data checks for these settings, for `loadertune check`, which times nothing first.

        In-process loading that is idle for `patience_seconds` without giving a sample counts as hung.
        """
        self._untimed_fetch_seconds = patience_seconds / _FETCHES_IN_A_HANG
        self.verify(settings)
        first = self._first_good_reading()
        if first and len(first.passes) < len(self._epochs(first)):
            # Only that reading could show that a further epoch has to be read.
            self._read_candidate(settings)
        failure = None
        if self.evidence.readings:
            failure = self.evidence.readings[-1].failure
        if failure and not failure.is_unexplained_hang and failure.code != "error":
            logger.debug("No reference is read, since this failure can only be the workers' own.")
            return
        self.ensure_a_reference()

        is_slow = any(reference.sample_seconds > 1 for reference in self.evidence.references)
        for reading in list(self.evidence.readings):
            if is_slow and reading.failure and reading.failure.is_unexplained_hang:
                logger.debug("The workers read again, since the dataset is slow and may not have hung.")
                self.evidence.readings.remove(reading)
        if not any(reading.failure for reading in self.evidence.readings):
            self.verify(settings)  # Some readings can be taken only once there is a reference.

    def judge(self) -> None:
        """Runs every data check on the samples hashed so far, and rules out settings that were faulty.

        It also records which of the faults extra code can cure. It is safe to call again, as is done after
        Ctrl-C.
        """
        constraints = self._runner.constraints
        findings = data.findings_of(self.evidence, self._workload)
        curable = tuple(code for code in data.curable(findings) if code not in constraints.options.allow)
        self._runner.log.learn(curable=curable)
        constraints.update(findings)

    # Each kind of dataset fills in the following steps.

    def _is_covered(self, settings: Settings) -> bool:
        """Returns True if an earlier data check has shown all that one with these settings could."""
        return self.evidence.reading_of(settings, self._workload) is not None

    def _read_candidate(self, settings: Settings) -> None:
        """Reads and hashes samples with these settings, and has them checked."""
        raise NotImplementedError

    def _reference_request(self, known: Reading | None) -> Read:
        """Returns the request for a read without workers, to compare with `known`, a read with workers."""
        raise NotImplementedError

    def _epochs(self, known: Reading | None) -> tuple[int, ...]:
        """Returns the epochs that a data check reads, given what the earlier read `known` has shown."""
        return (0, 1)

    def _one_worker_like(self, settings: Settings) -> Settings:
        """Returns settings for one worker, whose samples are the reference if loading needs a worker."""
        return settings.but(num_workers=1, persistent_workers=False)

    def _needs_a_worker_as_reference(self, reference: Reading, known: Reading) -> bool:
        """Returns True if `reference`, a read without workers, lacks the data that the user trains on.

        Samples are then compared with those of a single worker. `known` is a read with workers.
        """
        return reference.failure is not None and reference.failure.code != "out-of-time"

    def _check_sharding(self, reading: Reading) -> None:
        """Reads further, if need be, to show how the dataset is split between this read's workers."""

    def _after_reference(self, request: Read) -> None:
        """Deals with what this read without workers has done to the dataset in its child process."""

    def _starts_in(self, request: Read) -> int:
        """Returns how often the requested read must wait for a first sample, to predict its time."""
        return len(request.epochs)

    def _with_length_from(self, reading: Reading, workload: Workload) -> Workload:
        """Returns the workload with the length of an epoch corrected, if this read has counted it."""
        return workload

    def _seconds_for_a_few_samples(self) -> float:
        """Returns the predicted time to load the few samples that the shortest useful pass needs."""
        return 5 * self._calibrated_sample_seconds()

    # The remaining steps are the same for both kinds.

    def _check_start_method(self, settings: Settings) -> bool:
        """Checks the data from these workers, first restarting and then persistent.

        Returns True if they worked or time ran out, so that fewer workers or another start method need no
        try.
        """
        request = replace(self._request(settings, (0, 1)), whole_seconds=self._counting_seconds)
        reading = self._read(request, "to check workers that restart")
        if self._deserves_another_try(reading):
            self.evidence.readings.remove(reading)
            reading = self._read(request, "again, since the dataset is slow and had not hung")
        if reading.failure:
            return reading.failure.code == "out-of-time"
        if data.spoiling_faults(reading, self._workload):
            return False

        self._check_sharding(reading)
        if self._workload.epochs < 2:
            logger.debug("Not checking persistent workers, since the run has only one epoch.")
        elif self._sample_seconds > self._pass_seconds:
            logger.debug("Not checking persistent workers yet, since one sample takes longer than a pass.")
        else:
            persistent = self._request(settings.but(persistent_workers=True), self._epochs(reading))
            self._read(persistent, "to check workers that persist")
        return True

    def _deserves_another_try(self, reading: Reading) -> bool:
        """Returns True if this read with workers seemed to hang only because the dataset is slow.

        It should then be repeated. To find out, this reads without workers after a failure, and raises an
        error if the dataset fails there too.
        """
        failure = reading.failure
        if failure is None or self.evidence.references or data.spoiling_faults(reading, self._workload):
            return False
        if not failure.is_unexplained_hang and failure.code != "error":
            return False
        reference = self.take_reference()
        if reference.failure and reference.failure.code == "error" and failure.code == "error":
            message = f"The dataset fails with and without workers:\n{reference.failure.traceback}"
            raise LoadertuneError(message, 1)
        if reference.failure and reference.failure.code == "out-of-time":
            # The dataset is too slow to tell, so the workers are not blamed.
            self.evidence.readings.remove(reading)
            self._learn(reading)
            return False
        return failure.is_unexplained_hang and reference.sample_seconds > 1

    def _fork_after_a_read(self, settings: Settings) -> None:
        """Checks that forked workers still work after the training process has read a sample itself.

        Many scripts look at `dataset[0]` first, which may open files that the workers then share. If that
        spoils the data, the extra code that should cure it is checked too.
        """
        if settings.multiprocessing_context != "fork" or self.evidence.after_a_read is not None:
            return
        if not self._runner.constraints.allows(settings):
            logger.debug("Not forking after a read, since %s is ruled out.", settings)
            return
        reference = self._first_in_process_reference()
        if reference is None or not self._pool.state_of(reference.process):
            logger.debug("Not forking after a read, since no trial process that has read is running.")
            return
        cure = remedies.cure_for(FORK_AFTER_READ.code)
        assert cure is not None
        workers = min(2, settings.num_workers)
        forked = Settings(workers, "fork", remedies=settings.remedies).without(cure.name)
        reading_seconds = self._seconds_to_begin(forked) + self._pass_seconds
        # The remedy may need a second reading.
        if not self._runner.budget.fits_if_essential(2 * reading_seconds):
            logger.debug("Not forking after a read, since the budget has no room for it.")
            return
        reading = self._read_after_a_read(forked, reference)
        self.evidence.after_a_read = reading

        # The remedy is for open files. It could not help against a hang, which is slow to see again.
        cured = forked.adding(cure.name)
        shares_a_file = not reading.hazards and data.spoiling_faults(reading, self._workload)
        if shares_a_file and self._runner.constraints.is_within_options(cured):
            self.evidence.cured_after_a_read = self._read_after_a_read(cured, reference)
        self.judge()

    def _first_in_process_reference(self) -> Reading | None:
        """Returns the first read without workers that delivered samples, or None."""
        for reference in self.evidence.references:
            if reference.passes and reference.settings.num_workers == 0:
                return reference
        return None

    def _read_after_a_read(self, forked: Settings, reference: Reading) -> Reading:
        """Hashes a few samples from workers that are forked from a process that has itself read samples.

        That is the process that read `reference`, so the workers inherit any files that it opened.
        """
        request = replace(self._request(forked, (0,)), after_a_read=True, seconds=self._pass_seconds / 3)
        why = "to see whether workers can be forked after the training process has read a sample"
        return self._take(self._with_probes(request), why, reference.process)

    def _request(self, settings: Settings, epochs: tuple[int, ...]) -> Read:
        """Returns the message that asks a child process to hash samples of these epochs with `settings`."""
        checked, workload = remedies.for_data_checks(settings, self._workload)
        snippet = snippet_for_trials(checked, workload)
        # Rank 0 judges what all the ranks have read, while the others wait for it.
        most_samples = max(_FEWEST_SAMPLES, _MOST_SAMPLES // workload.ranks)
        return Read(settings, snippet, epochs, self._pass_seconds, most_samples)

    def _with_probes(self, request: Read) -> Read:
        """Returns the request with the names of the checks that want to measure something in its workers."""
        if request.times_start or request.settings.num_workers == 0:
            return request
        names = []
        for check in CHECKS:
            if check.wants_probe(request.settings, self.evidence, self._workload):
                names.append(check.name)
        return replace(request, probes=tuple(names))

    def _read(self, request: Read, why: str, checks_sharding: bool = False) -> Reading:
        """Has a child process read and hash samples, records them, and runs the data checks on them.

        `why` is for the debug log. With `checks_sharding`, it also tests how workers split the dataset.
        """
        reading = self._take(self._with_probes(request), why)
        self.evidence.readings.append(reading)
        if checks_sharding:
            self._check_sharding(reading)
        if self._needs_its_own_reference(reading):
            logger.debug("The reference is from another build of the dataset, and does not settle this one.")
            self.take_reference(reading)
        self._learn(reading)
        return reading

    def _needs_its_own_reference(self, reading: Reading) -> bool:
        """Returns True if this read needs a new one without workers, in its own process, to compare with.

        One from another process may lack its epochs, or may differ only because the dataset comes out
        differently each time that it is built.
        """
        reference = self.evidence.reference_for(reading)
        if reading.failure or reference is None or reference.process == reading.process:
            return False
        epochs_read = {seen.epoch for seen in reading.passes}
        reference_epochs = {seen.epoch for seen in reference.passes}
        if reading.sets_epoch and not epochs_read <= reference_epochs:
            return True
        return bool(data.sample_faults(reading, self.evidence, self._workload))

    def _take(self, request: Read, why: str, process: int | None = None) -> Reading:
        """Has a child process read and hash samples, and returns them unchecked.

        `why` completes the debug message "Reading with 2 workers ...". `process` is the number of a preferred
        process. The time budget is extended if need be.
        """
        settings = request.settings
        budget = self._runner.budget
        began = budget.spent
        logger.debug("Reading with %s %s. Its probes are %s.", settings, why, list(request.probes))
        if not request.times_start:
            budget.extend_for_essential_work(self._seconds_for(request), "check the data")
        self._announce(f"Checking the data with {settings}")
        reading = self._pool.read(request, self._waits(settings), process)
        if reading.failure:
            logger.debug("The reading with %s failed: %s.", settings, reading.failure.code)
        self.seconds += budget.spent - began
        return reading

    def _seconds_for(self, request: Read) -> float:
        """Predicts the time of this read: its starts, its passes, and any new build of the dataset."""
        extra_passes = sum(check.extra_passes for check in CHECKS if check.name in request.probes)
        seconds = (self._starts_in(request) + extra_passes) * self._seconds_to_begin(request.settings)
        seconds += (len(request.epochs) + extra_passes) * self._pass_seconds
        if not request.after_a_read:
            seconds += self._pool.seconds_to_ready(request.settings)
        return seconds

    def _waits(self, settings: Settings) -> Waits:
        """Returns how long a fetch and a start should take in a data check, so that a hang is detected."""
        start_seconds = self._runner.waits(settings).start_seconds
        fetch_seconds = max(self._sample_seconds, self._calibrated_sample_seconds()) * _LARGEST_FETCH
        if fetch_seconds == 0 and settings.num_workers == 0:
            # Nothing says yet how slow the dataset is, so in a tuning no wait for it counts as a hang.
            return Waits(self._untimed_fetch_seconds, start_seconds)
        return Waits(fetch_seconds, start_seconds)

    def _learn(self, reading: Reading) -> None:
        """Records what this read shows about the dataset, and runs the data checks anew on all reads.

        That includes the size of its batches, and its cache, threads and random generators.
        """
        if reading.passes:
            self._sample_seconds = reading.sample_seconds
            workload = self._workload
            if not workload.batch.bytes:
                workload = workload.with_batch_of(reading.batch)
            libraries = dict.fromkeys(reading.libraries + workload.thread_controls)  # This drops repeats.
            workload = workload.but(
                cache=reading.cache or workload.cache,
                thread_controls=tuple(libraries),
                threaded=reading.threaded or workload.threaded,
                torch_generators=workload.torch_generators or "torch" in reading.generators.values(),
                lazy_generators=workload.lazy_generators or _has_lazy_generators(reading),
            )
            self._runner.log.workload = self._with_length_from(reading, workload)
        self.judge()

    def _first_good_reading(self) -> Reading | None:
        """Returns the first read of settings under test that delivered samples, or None.

        The references, which are read only for comparison, do not count.
        """
        for reading in self.evidence.readings:
            if reading.passes:
                return reading
        return None

    def _seconds_to_begin(self, settings: Settings) -> float:
        """Predicts the time until a DataLoader with these settings has its first sample."""
        if self._runner.forecast is None:
            return 0.0
        model = self._runner.forecast.model
        return model.start_seconds(settings) + model.pace(settings).warm_up

    def _calibrated_sample_seconds(self) -> float:
        """Returns the measured time to load one sample, or 0 if nothing has been timed yet."""
        if self._runner.forecast is None:
            return 0.0
        return self._runner.forecast.model.costs.cold.seconds / self._workload.batch_samples


def _has_lazy_generators(reading: Reading) -> bool:
    """Returns True if the dataset creates a random generator only when a sample is first read.

    Generators of the collate function do not count.
    """
    paths = [path for path in reading.generators if path not in reading.collate_generators]
    return any(is_built_on_first_use(path, reading) for path in paths)
