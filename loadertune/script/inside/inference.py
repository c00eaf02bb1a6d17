"""Follows the passes that a script makes before it trains, in case it never trains at all.

An inference, evaluation or embedding job never runs a backward pass. Neither does a statistics pass or a
sanity check before training, and the two cases look alike while they run. So every such pass is timed. If the
script later trains, those timings are dropped. If it ends without training, the passes are its job.

Such a job may take hours, so a pass is cut short once it is timed. Where the source suggests that training
follows, the pass first gets some time to end by itself. If a script trains or fails after a cut, what it
computed from that pass was wrong, so the supervisor runs it again with every pass whole.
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
from loadertune.script.inside import loops, ranks, steps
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
# A pass has been timed after this many batches, or after this many seconds if its steps agree.
_ENOUGH_BATCHES = 64
_ENOUGH_SECONDS = 3.0
_PATIENCE = 15.0  # A pass that training may follow has this long to end by itself.
_COUNTING_SECONDS = 5.0  # Passes over loaders that are timed already are counted for this long.
_FEWEST_REPEATS = 3  # After this many passes over one loader without training, we stop expecting any.
_LONGEST_LULL = 45.0  # A script that cannot train is done once it has read no batch for this long.


@dataclass
class _Job:
    """What is known about the passes over one loader in which the model has not been trained."""

    observed: Observations
    outlook: Outlook  # This says what the script may still do, as of the start of the latest pass.
    began_at: float  # This is on `time.time()`, to be compared with the times of files.
    takes_next: bool  # True if the script calls next() itself, and so may not notice that a pass ends.
    framework_limit: int | None  # A framework that runs the loop takes at most this many batches in a pass.
    pass_began: float = field(default_factory=time.monotonic)
    passes: int = 1
    is_a_real_pass: bool = False  # False while the script may only be peeking at a batch or two.
    is_timed: bool = False
    was_cut: bool = False
    longest_pass: int = 0


class InferenceWatch:
    """Times a script's passes over loaders while it has not trained, in case it only runs inference.

    A pass is ended early once it has been timed.
    """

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
        """True if we have ended any loop over a loader early, so that the script's results are incomplete."""
        return bool(self._cuts)

    @property
    def may_train(self) -> bool:
        """True unless the script's source shows that no training follows the latest pass."""
        return self._latest is None or self._latest.outlook.may_train

    def batch_wanted(self, seen_loader: SeenLoader, stack: loops.Stack) -> None:
        """Update the record of this loader's passes as the script's main thread asks it for a batch."""
        if threading.current_thread() is not threading.main_thread():
            return
        if not seen_loader.fetches_in_pass:
            with self._instruments.timer.off_the_clock():
                self._begin_a_pass(seen_loader, stack)
        job = self._jobs.get(seen_loader)
        if job is None:
            return
        self._latest = job
        is_surely_a_step = not job.outlook.may_train and not job.takes_next
        is_past_a_peek = seen_loader.fetches > _BATCHES_BEFORE_A_STEP
        if is_surely_a_step or is_past_a_peek:
            self._mark_as_a_real_pass(job, stack)
        if job.is_a_real_pass and is_past_a_peek and not job.outlook.may_train:
            self._instruments.ranks.note_ready_to_answer()
        if job.is_a_real_pass and seen_loader.fetches == 1:
            with self._instruments.timer.off_the_clock():
                self._events.progress.devices |= devices_in_use()

    def _begin_a_pass(self, seen_loader: SeenLoader, stack: loops.Stack) -> None:
        """Note that the script begins to iterate over a loader, and what its source says may follow.

        If it has worked through this loader before, one more pass is counted. If it has at most peeked at a
        batch or two, as with `next(iter(loader))`, the loader's record starts afresh.
        """
        outlook = outlook_from(stack)
        if self._script.needs_whole_passes:
            outlook = replace(outlook, may_train=True)
        job = self._jobs.get(seen_loader)
        if job and job.is_a_real_pass:
            job.outlook = outlook
            job.pass_began = time.monotonic()
            job.passes += 1
            return

        observed = Observations(
            self._script,
            seen_loader,
            stop_at=(seen_loader.number, seen_loader.iterations),
            why="because it takes the longest",
            learns=False,
        )
        users_stack = loops.users_part_of(stack)
        around = loops.loops_in(users_stack)
        observed.length = run_length(users_stack, around, (), self._events.folder, by_names=False)
        if around:
            observed.rehearsal = Rehearsal(
                seen_loader, self._events.loaders.all, users_stack, around, around, self._events.folder
            )

        framework_limit = None
        running = framework_loop_in(stack)
        if running:
            framework, trainer = running
            framework_limit = framework.batches_in_this_pass(trainer, seen_loader.length)
            observed.framework_runs_loop = True
        self._jobs[seen_loader] = _Job(
            observed,
            outlook,
            began_at=time.time(),
            takes_next=calls_next(users_stack),
            framework_limit=framework_limit,
        )

    def _mark_as_a_real_pass(self, job: _Job, stack: loops.Stack) -> None:
        """Note that the script is working through this loader, not just peeking, and watch its dataset."""
        if job.is_a_real_pass:
            return
        job.is_a_real_pass = True
        if not job.outlook.may_train:
            ranks.refuse_a_dispatcher(job.observed.training, stack, self._runner)
            self._events.progress.has_results = True
        with self._instruments.timer.off_the_clock():
            self._events.progress.devices |= devices_in_use()
            self._instruments.watch_the_dataset(job.observed)
            self._instruments.note_spawning(job.observed, job.observed.training)

    def next_batch(self, seen_loader: SeenLoader, iterator: Any, fetch: Fetch) -> Any:
        """Fetch and time the next batch. Once the pass has been timed, cut it short or stop the script."""
        job = self._jobs.get(seen_loader)
        if job is None:
            return self._instruments.timer.fetch(seen_loader, fetch)
        if job.is_a_real_pass and seen_loader.fetches_in_pass and self._is_time_to_cut(job):
            self._stop_if_all_is_seen(job)
            self._cut(job)
        # A script that may be about to leave this pass would wait for paused workers to exit.
        may_pause = seen_loader.fetches_in_pass > 0 and not job.outlook.may_train and not job.is_timed
        iterator_to_pause = iterator if may_pause else None
        try:
            batch = self._instruments.timer.fetch(seen_loader, fetch, iterator_to_pause)
        except StopIteration:
            seen_loader.fetches_in_pass = 0
            self._mark_as_a_real_pass(job, loops.current_stack())
            self._stop_if_all_is_seen(job)
            raise
        finally:
            self._last_batch_at = time.monotonic()
        job.longest_pass = max(job.longest_pass, seen_loader.fetches_in_pass + 1)
        self._instruments.last_batches[seen_loader] = batch
        return batch

    def _is_time_to_cut(self, job: _Job) -> bool:
        """Return True if the script's loop over this loader should be ended early, at this batch.

        That is so once enough batches have been timed, if no training needs the loop's full results. All
        ranks end it at the same batch.
        """
        seen_loader = job.observed.training
        if not job.is_timed and _is_enough(seen_loader.timings):
            job.is_timed = True
            self._last_timed_at = time.monotonic()
        wants_to_cut = job.is_timed and not self._should_finish_its_pass(job)
        pass_name = f"{seen_loader.site.place}/{seen_loader.iterations}"
        return ranks.have_ranks_agreed_to_cut(pass_name, wants_to_cut, seen_loader.fetches_in_pass)

    def _should_finish_its_pass(self, job: _Job) -> bool:
        """Return True if the pass should get more time to end, since training may use its results.

        An example is a loop that computes the dataset's mean before training begins.
        """
        if not job.outlook.may_train or job.was_cut:
            return False
        if self._script.needs_whole_passes:
            return True
        now = time.monotonic()
        is_still_short = now - job.pass_began <= _PATIENCE and job.passes <= _FEWEST_REPEATS
        was_timed_just_now = now - self._last_timed_at <= _PATIENCE / 2
        return is_still_short or was_timed_just_now

    def _cut(self, job: _Job) -> None:
        """Make the loader seem exhausted, by raising a StopIteration in place of its next batch.

        The batch's number is recorded, so that later runs of the script end this pass at the same place.
        """
        seen_loader = job.observed.training
        job.was_cut = True
        self._cuts[seen_loader.number, seen_loader.iterations] = seen_loader.fetches_in_pass
        self._events.progress.has_results = True
        self._instruments.timer.resume_workers()
        self._last_batch_at = time.monotonic()
        raise PassCut

    def _stop_if_all_is_seen(self, job: _Job) -> None:
        """Stop the script at the end of a pass, if running it further would show nothing new.

        The code after a job's last pass saves and publishes its results, so it is better not to run it.
        """
        if not job.outlook.may_train:
            if job.takes_next and job.observed.length.steps and job.is_timed:
                self._runner.stop("its step has been timed, and it counts its batches")
            if not job.outlook.may_read_again:
                self._has_counted_all = True
                self._runner.stop("its step has been timed, and it neither trains nor reads another loader")
        counting_seconds = _COUNTING_SECONDS
        if job.outlook.may_train:
            counting_seconds += _PATIENCE
        has_counted_long = time.monotonic() - self._last_timed_at > counting_seconds
        if job.was_cut and job.passes >= _FEWEST_REPEATS and has_counted_long:
            job.outlook = replace(job.outlook, may_train=False)
            self._runner.stop(f"it has made {job.passes} passes, and nothing has learned")

    def tick(self) -> None:
        """Stop an inference script that has read no batch for long since we ended one of its loops early."""
        has_a_job = self._latest is not None and self._latest.is_a_real_pass
        if has_a_job and self.has_cut and not self.may_train:
            is_between_passes = not any(seen_loader.fetches_in_pass for seen_loader in self._jobs)
            if is_between_passes and time.monotonic() - self._last_batch_at > _LONGEST_LULL:
                self._runner.stop(f"it has read no batch for {_LONGEST_LULL:.0f} s")

    def observations(self, stop: Stop) -> Observations | None:
        """Return what was measured of a script that only runs inference, now that `stop` ends it.

        The result describes the loader that takes the longest, and has the others in `further_jobs`. It is
        None if the script might still have trained, or if it failed through no fault of ours. It is also None
        if the script was stopped after only peeking at its loaders, or did not read the one that `--loader`
        names.
        """
        if self.may_train and not stop.has_finished:
            return None
        has_failed = stop.is_a_crash or stop.error.see_output
        if stop.error.failed_loader or (has_failed and not self.has_cut):
            return None
        jobs = [job for job in self._jobs.values() if job.is_a_real_pass]
        if not jobs and stop.has_finished:
            jobs = list(self._jobs.values())
        if self._script.loader:
            jobs = [job for job in jobs if job.observed.training.is_named_by(self._script.loader)]
        if not jobs:
            return None

        first_pass_began_at = min(job.began_at for job in self._jobs.values())
        self._instruments.note_the_end_of_the_set_up(first_pass_began_at)
        for job in jobs:
            self._set_the_run_length(job, stop.has_finished)
        longest_first = [job.observed for job in jobs]
        longest_first.sort(key=_seconds_in_all, reverse=True)
        observed, *further = longest_first
        observed.further_jobs = further
        for other in further:
            observed.against_spawning |= other.against_spawning
        observed.cuts = dict(self._cuts)
        is_unplanned = not stop.is_planned and not stop.has_finished
        if is_unplanned and self._latest and self._latest.observed.training.fetches_in_pass:
            observed.notes.append(_stopped_early(stop))
        return observed

    def _set_the_run_length(self, job: _Job, has_finished: bool) -> None:
        """Record how many passes an inference script makes over one loader, and the batches in each.

        What we counted replaces the estimate from the source. If the script was stopped before it had made
        all its passes, that estimate still serves where it is higher.
        """
        observed = job.observed
        seen_loader = observed.training
        has_counted_all = has_finished or self._has_counted_all
        if not seen_loader.timings:
            self._instruments.timer.finish_timing(seen_loader)
        if job.takes_next and (job.was_cut or (observed.length.steps and not has_finished)):
            return  # Its loop says how many batches it takes, wherever its passes end.
        forecast = observed.forecast()
        limits = [job.framework_limit]
        if forecast:
            limits.append(forecast.batches_a_pass)
        if not job.was_cut and (has_finished or not seen_loader.fetches_in_pass):
            limits.append(job.longest_pass)
        known_limits = [limit for limit in limits if limit]
        batches = min(known_limits, default=None)

        passes = job.passes
        if not has_counted_all:
            foreseen = observed.length.epochs
            if forecast and forecast.is_complete:
                foreseen = len(forecast.main.starts)
            passes = max(passes, foreseen or 1)
        where_from = "its only pass" if passes == 1 else "the passes that it makes"
        observed.length = RunLength(passes, batches, source=where_from)
        observed.rehearsal = None


def _is_enough(timings: list[steps.StepTiming]) -> bool:
    """Return True if these timings are enough to estimate the step of a job that has no optimizer."""
    if len(timings) >= _ENOUGH_BATCHES:
        return True
    spent = sum(timing.seconds + timing.waited for timing in timings[1:])
    return spent >= _ENOUGH_SECONDS and steps.is_enough(steps.in_cycles_of(1, timings))


def _seconds_in_all(observed: Observations) -> float:
    """Return an estimate of how long the whole run spends on this loader, in steps and in waiting."""
    timings = observed.training.timings
    seconds_a_batch = 0.0
    if timings:
        seconds_a_batch = statistics.median(timing.seconds + timing.waited for timing in timings)
    return seconds_a_batch * observed.batches_in_all()


def _stopped_early(stop: Stop) -> Finding:
    """Return a warning that the step's time is incomplete, because the script was stopped mid-pass."""
    return STOPPED_EARLY.finding(
        f"The script was stopped in the middle of a pass, because {stop.reason}. The step's time leaves out"
        " what it would have done from there on. Give the whole step with --step-time."
    )
