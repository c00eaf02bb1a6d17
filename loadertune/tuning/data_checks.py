"""Decides which readings the data checks need, and takes them."""

import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from loadertune import remedies
from loadertune.checks.comparing import indexed, streams
from loadertune.diagnose import data
from loadertune.errors import LoadertuneError
from loadertune.execution.supervisor.pool import ProcessPool
from loadertune.model.messages import Read, ReadShares, Waits
from loadertune.model.reading import MANY_WORKERS, Evidence, Reading
from loadertune.results import PICKLING, Calibration, Settings
from loadertune.search.calibrating import may_start, quickest_start, start_cost
from loadertune.search.runner import TrialRunner
from loadertune.snippet import snippet_for_trials

_FEWEST_SAMPLES, _MOST_SAMPLES = 500, 50_000  # of a stream
_COSTLY_PASS = 6.0  # seconds; checking a start method takes four
_SMALL_CACHE = 256 << 20  # holds what a check reads
_SLOWEST_GROUP = 4  # samples that a check fetches at once


class DataChecks:
    def __init__(self, runner: TrialRunner, pool: ProcessPool, announce: Callable[[str], None]) -> None:
        self.evidence = Evidence()
        self.seconds = 0.0
        self._runner, self._log, self._pool, self._announce = runner, runner.log, pool, announce
        self._is_stream = runner.log.workload.stream
        self._allows = runner.constraints.allows
        self._pass_seconds = min(0.6, runner.budget.base / 40)
        self._counting = runner.budget.base / 20  # how long a stream gets to reach its end
        self._sample_seconds = 0.0
        self._has_checked_workers = False

    def is_cheap(self) -> bool:
        """Enough to check up front. If not, only settings that may be recommended are checked."""
        runner, settings = self._runner, quickest_start(self._runner, self._runner.space.contexts[0], 2)
        if runner.forecast is None:
            return True
        costs = runner.forecast.model.costs
        reading = costs.pause * self._is_stream + 5 * costs.cold.seconds / self._log.workload.batch_samples
        return self._seconds_to_begin(settings) + reading < min(_COSTLY_PASS, runner.budget.base / 8)

    def _seconds_to_begin(self, settings: Settings) -> float:
        """Until a pass has its first sample."""
        model = self._runner.forecast and self._runner.forecast.model
        return model.start_seconds(settings) + model.pace(settings).warm_up if model else 0.0

    def check_first_start_method(self) -> None:
        """Reads with two workers, restarting and persistent, in the first start method that works."""
        if self._has_checked_workers:
            return
        self._has_checked_workers = True
        for context in self._runner.space.contexts:
            for workers in (2, 1):
                settings = quickest_start(self._runner, context, workers)
                if self._allows(settings) and self._check_start_method(settings):
                    return

    def check_pickling(self, reserve: float = 0.0) -> None:
        """Whether workers that unpickle the dataset get the same data, as they must on macOS and Windows."""
        if any(reading.settings.multiprocessing_context in PICKLING for reading in self.evidence.readings):
            return
        runner, candidates = self._runner, (Settings(1, context) for context in PICKLING[::-1])
        settings = next((some for some in candidates if may_start(runner, some)), None)
        if settings and runner.budget.fits(start_cost(runner, settings) + self._pass_seconds, reserve):
            reading = self._read(settings, (0,), times_start=True)
            if reading.start:
                self._log.add_calibration(Calibration(settings, start=reading.start))

    def reference_seconds(self) -> float:
        """Roughly, with room to spare: without the reference no setting counts as checked."""
        return 3 * (self._seconds_to_begin(Settings()) + self._counting)

    def ensure_a_reference(self) -> None:
        if not self.evidence.references:
            self.take_reference()

    def _check_start_method(self, settings: Settings) -> bool:
        reading = self._read(settings, (0, 1), whole_seconds=self._counting)
        if reading.failure and not any(reading.records.values()) and self._deserves_another_try(reading):
            self.evidence.readings.remove(reading)
            reading = self._read(settings, (0, 1), whole_seconds=self._counting)
        if reading.failure or data.of_records(reading):
            return bool(reading.failure and reading.failure.code == "out-of-time")
        self._test_sharding_if_needed(reading)
        if self._log.workload.epochs > 1 and self._sample_seconds <= self._pass_seconds:
            self._read(settings.but(persistent_workers=True), self._epochs(reading))
        return True

    def _test_sharding_if_needed(self, reading: Reading) -> None:
        if self._is_stream and self.evidence.one_of_many is None and reading.passes:
            first = reading.passes[0]
            if not first.complete or self._pool.one_at_a_time or first.seconds > self._counting / 2:
                self._read_as_one_of_many(reading.settings.but(persistent_workers=False))
                one_of_many = self.evidence.one_of_many
                may_be_sharded = streams.is_sharded(self.evidence) or (one_of_many and one_of_many.failure)
                if may_be_sharded and not reading.endless:
                    self._read_many_shares(reading.settings.but(persistent_workers=False))
                self.judge()

    def _read_many_shares(self, settings: Settings) -> None:
        runner, began = self._runner, time.monotonic()
        at_once = next((n for n in (8, 3) if not runner.constraints.limit_on(settings.but(num_workers=n))), 1)
        # Only the start method's cost matters here, so Linux forks even under another platform's rules.
        can_fork = sys.platform == "linux" and (runner.space.platform != "linux" or self._has_forked())
        context = "fork" if can_fork else settings.multiprocessing_context or "spawn"
        start = self._seconds_to_begin(settings.but(num_workers=at_once, multiprocessing_context=context))
        if runner.budget.could_fit(2 * start + self._counting):
            runner.budget.make_room(2 * start + self._counting / 2, "check the data")
            self._announce("Checking how the stream is split")
            seconds = self._counting / 2 + (1.5 * start if can_fork else 0.0)
            request = ReadShares(settings, context, at_once, seconds, 3 * start + self._counting)
            self.evidence.posed = self._pool.read(request, Waits()).posed
        self.seconds += time.monotonic() - began

    def _has_forked(self) -> bool:
        return any(r.passes and r.settings.multiprocessing_context == "fork" for r in self.evidence.readings)

    def _fork_after_a_read(self, settings: Settings) -> None:
        """Many scripts look at `dataset[0]` first."""
        reference = next(
            (r for r in self.evidence.references if r.passes and not r.settings.num_workers), None
        )
        is_due = settings.multiprocessing_context == "fork" and self.evidence.after_a_read is None
        if is_due and reference and self._allows(settings) and self._pool.state_of(reference.process):
            forked = Settings(min(2, settings.num_workers), "fork", remedies=settings.remedies)
            if self._runner.budget.could_fit(2 * (self._seconds_to_begin(forked) + self._pass_seconds)):
                request = replace(
                    self._request(forked, (0,), after_a_read=True), seconds=self._pass_seconds / 3
                )
                self.evidence.after_a_read = self._take(request, reference.process)
                self.judge()

    def _deserves_another_try(self, reading: Reading) -> bool:
        """Reading in-process tells a broken dataset, or a merely slow one, from a fault of the workers."""
        failure = reading.failure
        assert failure
        silent = failure.is_silence
        if self.evidence.references or not (silent or failure.code == "error"):
            return False
        reference = self.take_reference()
        if reference.failure and reference.failure.code == "error" == failure.code:
            raise LoadertuneError(
                f"The dataset fails with and without workers:\n{reference.failure.traceback}", 1
            )
        if reference.failure and reference.failure.code == "out-of-time":
            self.evidence.readings.remove(reading)
            self._learn(reading)
            return False
        return silent and reference.sample_seconds > 1

    def _epochs(self, known: Reading | None) -> tuple[int, ...]:
        last = self._log.workload.epochs - 1
        return (0, 1, last) if known and known.sets_epoch and last > 1 and not self._is_stream else (0, 1)

    def _read_as_one_of_many(self, settings: Settings) -> None:
        among = max(MANY_WORKERS, self._log.workload.samples or 0)
        start = 0.0 if settings.multiprocessing_context == "fork" else 2 * self._log.workload.startup_seconds
        plan = {"fake_worker_count": among, "start_seconds": start, "whole_seconds": self._counting}
        request = self._request(settings.but(num_workers=1), (0,), **plan)
        self.evidence.one_of_many = self._take(request)

    def take_reference(self, beside: Reading | None = None) -> Reading:
        """Reads in-process. Forked workers go first, because this opens handles that they would inherit."""
        readings = [r for r in self.evidence.readings if r.passes]
        known = beside or next(iter(readings), None)
        epochs = self._epochs(known) if known and known.sets_epoch else (0,)
        extra: dict[str, Any] = {"is_reference": True}
        if self._is_stream:
            epochs = (0, *epochs)
            ended = known is None or known.passes[0].complete
            to_count = min(2.5 * self._counting, max(self._pass_seconds, self._runner.budget.left / 4))
            extra["whole_seconds"] = to_count if ended else self._counting / 3
            one_of_many = self.evidence.one_of_many
            if not ended and one_of_many and one_of_many.passes and not one_of_many.passes[0].samples:
                extra["end_as_one_of"] = MANY_WORKERS
        reference = self._take(self._request(Settings(), epochs, **extra), known.process if known else None)
        self.evidence.references.append(reference)
        if "end_as_one_of" in extra and not self._pool.one_at_a_time:
            self._pool.retire_warm_processes()  # the dataset may have stored that empty share
        if known and self._needs_a_worker(reference, known):
            # The user's own data is what a worker gives, so one worker stands in.
            one_worker = known.settings.but(num_workers=1, persistent_workers=self._is_stream)
            stand_in = self._take(self._request(one_worker, epochs, **extra))
            self.evidence.references.append(replace(stand_in, process=known.process))
        self._learn(reference)
        return reference

    def _needs_a_worker(self, reference: Reading, known: Reading) -> bool:
        workload = self._log.workload
        if reference.failure:
            return reference.failure.code != "out-of-time"
        if self._is_stream or not (workload.has_worker_init and workload.baseline.num_workers):
            return False
        changed = indexed.differing_fields(known.passes[0].of(0), reference.passes[0])
        self.evidence.changed_by_worker_init = changed
        return bool(changed)

    def verify(self, settings: Settings) -> None:
        """Checks these very settings, remedies and all. What fails shows in the constraints' findings."""
        workload = self._log.workload
        reading = self.evidence.reading_of(settings, workload)
        firsts = (reference.passes[0] for reference in self.evidence.references if reference.passes)
        counted = next((first for first in firsts if first.complete), None)
        needs_counting = self._is_stream and (counted is not None or not self.evidence.references)
        is_unread = reading is None or (needs_counting and not reading.passes[0].complete)
        if remedies.could_change_the_data(settings) and is_unread:
            checked = settings if self._is_stream else settings.but(num_workers=min(settings.num_workers, 2))
            whole = 0.0 if not needs_counting else 2 * counted.seconds + 1 if counted else self._counting
            epochs = self._epochs(next((r for r in self.evidence.readings if r.passes), None))
            self._read(checked, epochs, whole_seconds=whole, tests_sharding=settings.num_workers > 1)
        self._fork_after_a_read(settings)

    def _needs_its_own_reference(self, reading: Reading) -> bool:
        """One from another process may lack these epochs, or differ only because two builds do."""
        reference = self.evidence.reference_for(reading)
        if reading.failure or reference is None or reference.process == reading.process:
            return False
        epochs = [{seen.epoch for seen in some.passes} for some in (reading, reference)]
        lacks_epochs = bool(reading.sets_epoch) and not epochs[0] <= epochs[1]
        return lacks_epochs or bool(data.judge(reading, self.evidence, self._log.workload))

    def _request(self, settings: Settings, epochs: tuple[int, ...], **extra: Any) -> Read:
        # Rank 0 judges what all ranks read, while they wait for it.
        extra["most_samples"] = max(_FEWEST_SAMPLES, _MOST_SAMPLES // self._log.workload.ranks)
        workload = self._log.workload
        comparable = (remedy.name for remedy in remedies.used_by(settings) if remedy.is_comparable(workload))
        snippet = snippet_for_trials(
            settings.but(remedies=tuple(comparable)), workload.but(cache_bytes=_SMALL_CACHE)
        )
        return Read(settings, snippet, epochs, self._pass_seconds, **extra)

    def _read(
        self, settings: Settings, epochs: tuple[int, ...], tests_sharding: bool = False, **extra: Any
    ) -> Reading:
        is_unmeasured = settings.num_workers > 0 and all(r.leak is None for r in self.evidence.readings)
        extra["measures_leak"] = (
            is_unmeasured and self._log.workload.epochs > 1 and "times_start" not in extra
        )
        reading = self._take(self._request(settings, epochs, **extra))
        self.evidence.readings.append(reading)
        if tests_sharding:
            self._test_sharding_if_needed(reading)
        if self._needs_its_own_reference(reading):
            self.take_reference(reading)
        self._learn(reading)
        return reading

    def _take(self, request: Read, process: int | None = None) -> Reading:
        settings, began = request.settings, time.monotonic()
        starts = 1 if settings.persistent_workers and not self._is_stream else len(request.epochs)
        if not request.times_start:
            cost = starts * self._seconds_to_begin(settings) + len(request.epochs) * self._pass_seconds
            building = 0.0 if request.after_a_read else self._pool.seconds_to_ready(settings)
            self._runner.budget.make_room(cost + building, "check the data")
        self._announce(f"Checking the data with {settings}")
        model = self._runner.forecast and self._runner.forecast.model
        calibrated = model.costs.cold.seconds / self._log.workload.batch_samples if model else 0.0
        known = max(self._sample_seconds, calibrated) * _SLOWEST_GROUP
        batch_seconds = known if known or settings.num_workers else None
        waits = Waits(batch_seconds, self._runner.waits(settings).start_seconds)
        reading = self._pool.read(request, waits, process)
        self.seconds += time.monotonic() - began
        return reading

    def _learn(self, reading: Reading) -> None:
        workload = self._log.workload
        if reading.passes:
            self._sample_seconds = reading.sample_seconds
            workload = workload if workload.batch.bytes else workload.with_batch_of(reading.batch)
            workload = workload.but(
                cache=reading.cache or workload.cache,
                thread_controls=tuple(dict.fromkeys(reading.libraries + workload.thread_controls)),
                threaded=reading.threaded or workload.threaded,
                torch_generators="torch" in reading.generators.values(),
            )
            first = reading.passes[0]
            if self._is_stream and first.complete and reading.settings == Settings():
                if not first.samples:
                    raise LoadertuneError(
                        f"{workload.target} is empty: it yields no samples. Check its path and its arguments."
                    )
                batches = max(1, workload.batches_in(len(first.samples)))
                if workload.batches_from != "given" or batches < workload.batches:
                    workload = replace(workload, batches=batches, batches_from="counted")
        self._log.workload = workload
        self.judge()

    def judge(self) -> None:
        """All the readings so far. Ctrl-C may come between taking one and judging it."""
        constraints, findings = self._runner.constraints, data.findings_of(self.evidence, self._log.workload)
        curable = tuple(code for code in data.curable(findings) if code not in constraints.options.allow)
        self._log.workload = self._log.workload.but(curable=curable)
        constraints.update(findings)
