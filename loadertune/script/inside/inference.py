"""Follows the passes that a script makes before anything learns, in case they are its whole job.

An inference, evaluation or embedding job never learns. Neither does a statistics pass or a sanity check
before training, and the two look alike while they run. So every such pass is timed, and the script decides:
if it learns, they are forgotten, and if it is done, they are its job.

Such a job may take hours, so a pass is cut short once it is timed. Where the source suggests that training
follows, it first gets some time to end by itself. If a script trains or fails after a cut, what it computed
from that pass was wrong, so the supervisor runs it again with every pass whole.
"""

import math
import statistics
import threading
import time
from dataclasses import dataclass, field, replace
from typing import Any

from loadertune.findings.script import STOPPED_EARLY
from loadertune.protocol.found import RunLength
from loadertune.results import Finding
from loadertune.script.inside import loops, ranks, source, steps
from loadertune.script.inside.devices import devices_in_use
from loadertune.script.inside.events import Fetch, PassCut
from loadertune.script.inside.instruments import Instruments
from loadertune.script.inside.loaders import SeenLoader
from loadertune.script.inside.observations import Observations
from loadertune.script.inside.outlook import Outlook, outlook_from
from loadertune.script.inside.rehearsal.forecast import Rehearsal
from loadertune.script.inside.run_length import calls_next, framework_loop_in, run_length
from loadertune.script.inside.runner import ScriptRunner
from loadertune.script.inside.stops import Stop

_BATCHES_BEFORE_A_STEP = 2  # A prefetcher, or a look at the data, takes this many without any step.
_ENOUGH_BATCHES = 64
_ENOUGH_SECONDS = 3.0
_PATIENCE = 15.0  # A pass that training may follow has this long to end by itself.
_COUNTING_SECONDS = 5.0  # Passes over loaders that are timed already are counted for this long.
_FEWEST_REPEATS = 3
_LONGEST_LULL = 45.0  # A script that cannot train is done once it has read no batch for this long.


@dataclass
class _Job:
    """The passes over one loader."""

    seen: Observations
    outlook: Outlook  # This is from the start of its latest pass.
    began_at: float  # This is on `time.time()`, to be compared with the times of files.
    takes_next: bool  # Its batches are taken one by one, so it may not notice that a pass ends.
    framework_limit: int | None
    pass_began: float = field(default_factory=time.monotonic)
    passes: int = 1
    is_more_than_a_look: bool = False
    is_timed: bool = False
    was_cut: bool = False
    longest_pass: int = 0


class InferenceWatch:
    def __init__(self, runner: ScriptRunner, instruments: Instruments) -> None:
        self._runner = runner
        self._instruments = instruments
        self._events = runner.events
        self._script = runner.script
        self._jobs: dict[SeenLoader, _Job] = {}
        self._latest: _Job | None = None
        # For each pass that was cut, by its loader's number and its own, this says after how many batches.
        self._cuts: dict[tuple[int, int], int] = {}
        self._last_batch_at = time.monotonic()
        self._last_timed_at = math.inf
        self._has_counted_all = False

    @property
    def has_cut(self) -> bool:
        return bool(self._cuts)

    @property
    def may_train(self) -> bool:
        return self._latest is None or self._latest.outlook.may_train

    def batch_wanted(self, used: SeenLoader, stack: loops.Stack) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        if not used.fetches_in_pass:
            with self._instruments.timer.off_the_clock():
                self._begin_a_pass(used, stack)
        job = self._jobs.get(used)
        if job is None:
            return
        self._latest = job
        is_surely_a_step = not job.outlook.may_train and not job.takes_next
        if is_surely_a_step or used.fetches > _BATCHES_BEFORE_A_STEP:
            self._take_seriously(job, stack)
        if job.is_more_than_a_look and used.fetches > _BATCHES_BEFORE_A_STEP and not job.outlook.may_train:
            self._instruments.ranks.note_an_answer()
        if job.is_more_than_a_look and used.fetches == 1:
            with self._instruments.timer.off_the_clock():
                self._events.progress.devices |= devices_in_use()

    def _begin_a_pass(self, used: SeenLoader, stack: loops.Stack) -> None:
        outlook = outlook_from(stack)
        if self._script.needs_whole_passes:
            outlook = replace(outlook, may_train=True)
        job = self._jobs.get(used)
        if job and job.is_more_than_a_look:
            job.outlook = outlook
            job.pass_began = time.monotonic()
            job.passes += 1
            return

        seen = Observations(
            self._script,
            used,
            stop_at=(used.number, used.iterations),
            why="which takes the longest",
            learns=False,
        )
        their_stack = [(frame, line) for frame, line in stack if source.is_theirs(frame)]
        around = loops.loops_in(their_stack)
        seen.length = run_length(their_stack, around, (), self._events.folder, by_names=False)
        if around:
            seen.rehearsal = Rehearsal(
                used, self._events.loaders.all, their_stack, around, around, self._events.folder
            )
        running = framework_loop_in(stack)
        limit = running[0].batches_in_this_pass(running[1], used.length) if running else None
        seen.framework_runs_loop = bool(running)
        self._jobs[used] = _Job(seen, outlook, time.time(), calls_next(their_stack), limit)

    def _take_seriously(self, job: _Job, stack: loops.Stack) -> None:
        if job.is_more_than_a_look:
            return
        job.is_more_than_a_look = True
        if not job.outlook.may_train:
            ranks.refuse_a_dispatcher(job.seen.training, stack, self._runner)
            self._events.progress.has_results = True
        with self._instruments.timer.off_the_clock():
            self._events.progress.devices |= devices_in_use()
            self._instruments.watch_the_dataset(job.seen)
            self._instruments.note_spawning(job.seen, job.seen.training)

    def next_batch(self, used: SeenLoader, iterator: Any, fetch: Fetch) -> Any:
        job = self._jobs.get(used)
        if job is None:
            return self._instruments.timer.fetch(used, fetch)
        if job.is_more_than_a_look and used.fetches_in_pass and self._is_time_to_cut(job):
            self._stop_if_all_is_seen(job)
            self._cut(job)
        # A script that may be about to leave this pass would wait for paused workers to exit.
        may_pause = used.fetches_in_pass > 0 and not job.outlook.may_train and not job.is_timed
        try:
            batch = self._instruments.timer.fetch(used, fetch, iterator if may_pause else None)
        except StopIteration:
            used.fetches_in_pass = 0
            self._take_seriously(job, loops.current_stack())
            self._stop_if_all_is_seen(job)
            raise
        finally:
            self._last_batch_at = time.monotonic()
        job.longest_pass = max(job.longest_pass, used.fetches_in_pass + 1)
        self._instruments.last_batches[used] = batch
        return batch

    def _is_time_to_cut(self, job: _Job) -> bool:
        used = job.seen.training
        if not job.is_timed and _is_enough(used.gaps):
            job.is_timed = True
            self._last_timed_at = time.monotonic()
        wants_to = job.is_timed and not self._should_finish_its_pass(job)
        return ranks.is_agreed(f"{used.site.place}/{used.iterations}", wants_to, used.fetches_in_pass)

    def _should_finish_its_pass(self, job: _Job) -> bool:
        """Training may follow and use the pass's results, so the pass gets some time to end by itself."""
        if not job.outlook.may_train or job.was_cut:
            return False
        if self._script.needs_whole_passes:
            return True
        now = time.monotonic()
        is_still_short = now - job.pass_began <= _PATIENCE and job.passes <= _FEWEST_REPEATS
        was_timed_just_now = now - self._last_timed_at <= _PATIENCE / 2
        return is_still_short or was_timed_just_now

    def _cut(self, job: _Job) -> None:
        used = job.seen.training
        job.was_cut = True
        self._cuts[used.number, used.iterations] = used.fetches_in_pass
        self._events.progress.has_results = True
        self._instruments.timer.resume_workers()
        self._last_batch_at = time.monotonic()
        raise PassCut

    def _stop_if_all_is_seen(self, job: _Job) -> None:
        """What follows a job's last pass saves and publishes its results, so it is better not run."""
        if not job.outlook.may_train:
            if job.takes_next and job.seen.length.steps and job.is_timed:
                self._runner.stop("its step has been timed, and it counts its batches")
            if not job.outlook.may_read_again:
                self._has_counted_all = True
                self._runner.stop("its step has been timed, and it neither trains nor reads another loader")
        counting_seconds = _COUNTING_SECONDS + (_PATIENCE if job.outlook.may_train else 0)
        has_counted_long = time.monotonic() - self._last_timed_at > counting_seconds
        if job.was_cut and job.passes >= _FEWEST_REPEATS and has_counted_long:
            job.outlook = replace(job.outlook, may_train=False)
            self._runner.stop(f"it has made {job.passes} passes, and nothing has learned")

    def tick(self) -> None:
        has_a_job = self._latest is not None and self._latest.is_more_than_a_look
        if has_a_job and self.has_cut and not self.may_train:
            is_between_passes = not any(used.fetches_in_pass for used in self._jobs)
            if is_between_passes and time.monotonic() - self._last_batch_at > _LONGEST_LULL:
                self._runner.stop(f"it has read no batch for {_LONGEST_LULL:.0f} s")

    def observations(self, stop: Stop) -> Observations | None:
        """Returns None unless the passes so far are the script's job, given that it ends with this stop."""
        if self.may_train and not stop.has_finished:
            return None
        has_failed = stop.is_a_crash or stop.error.see_output
        if stop.error.failed_loader or (has_failed and not self.has_cut):
            return None
        jobs = [job for job in self._jobs.values() if job.is_more_than_a_look]
        if not jobs and stop.has_finished:
            jobs = list(self._jobs.values())
        if self._script.loader:
            jobs = [job for job in jobs if job.seen.training.is_named_by(self._script.loader)]
        if not jobs:
            return None

        self._instruments.note_the_end_of_the_set_up(min(job.began_at for job in self._jobs.values()))
        for job in jobs:
            self._count(job, stop.has_finished)
        seen, *further = sorted((job.seen for job in jobs), key=_seconds_in_all, reverse=True)
        seen.further_jobs = further
        for other in further:
            seen.against_spawning |= other.against_spawning
        seen.cuts = dict(self._cuts)
        is_unplanned = not stop.is_planned and not stop.has_finished
        if is_unplanned and self._latest and self._latest.seen.training.fetches_in_pass:
            seen.notes.append(_stopped_early(stop))
        return seen

    def _count(self, job: _Job, has_finished: bool) -> None:
        """Puts the passes that were counted in the place of those that the source suggested."""
        seen = job.seen
        used = seen.training
        has_counted_all = has_finished or self._has_counted_all
        if not used.gaps:
            self._instruments.timer.close_gap(used)
        if job.takes_next and (job.was_cut or (seen.length.steps and not has_finished)):
            return  # Its loop says how many batches it takes, wherever its passes end.
        forecast = seen.forecast()
        limits = [job.framework_limit, forecast.batches_a_pass if forecast else None]
        if not job.was_cut and (has_finished or not used.fetches_in_pass):
            limits.append(job.longest_pass)
        passes = job.passes
        if not has_counted_all:
            foreseen = len(forecast.main.starts) if forecast and forecast.is_complete else seen.length.epochs
            passes = max(passes, foreseen or 1)
        where_from = "its only pass" if passes == 1 else "the passes that it makes"
        seen.length = RunLength(passes, min(filter(None, limits), default=None), source=where_from)
        seen.rehearsal = None


def _is_enough(gaps: list[steps.Gap]) -> bool:
    if len(gaps) >= _ENOUGH_BATCHES:
        return True
    spent = sum(gap.seconds + gap.waited for gap in gaps[1:])
    return spent >= _ENOUGH_SECONDS and steps.is_enough(steps.in_cycles_of(1, gaps))


def _seconds_in_all(seen: Observations) -> float:
    gaps = seen.training.gaps
    seconds_a_batch = statistics.median(gap.seconds + gap.waited for gap in gaps) if gaps else 0.0
    return seconds_a_batch * seen.batches_in_all()


def _stopped_early(stop: Stop) -> Finding:
    return STOPPED_EARLY.finding(
        f"The script was stopped in the middle of a pass, because {stop.reason}. The step's time leaves out"
        " what it would have done from there on. Give the whole step with --step-time."
    )
