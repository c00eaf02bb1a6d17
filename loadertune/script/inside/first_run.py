"""A script's first run finds its training loader, times its step, and sees what it does between epochs.

The run goes through up to three phases:

1. FindLoader lets the script set itself up, until it is clear which loader it trains on. A script that never
   trains stays in this phase, and inference.py follows it.
2. TimeSteps lets it train with that loader, until the step's time is known and no validation is near.
3. WatchEpochEnds cuts a few epochs short, to see whether the script validates or changes its dataset.

A stop in the first phase is an error, unless the script does not train. A stop in a later one,
whatever its reason, sends what has been seen.
"""

import gc
import itertools
import math
import statistics
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import torch

from loadertune.protocol.found import RunLength
from loadertune.protocol.messages import UserError
from loadertune.script.inside import loops, ranks, source, steps
from loadertune.script.inside.events import Fetch, PassCut, Phase, is_being_built
from loadertune.script.inside.host import ScriptHost
from loadertune.script.inside.inference import InferenceWatch
from loadertune.script.inside.instruments import Instruments
from loadertune.script.inside.loaders import SeenLoader, length_of
from loadertune.script.inside.observations import Observations
from loadertune.script.inside.progress import is_optimizer
from loadertune.script.inside.rehearsal.forecast import Rehearsal
from loadertune.script.inside.run_length import framework_loop_in, goes_on_fetching, run_length
from loadertune.script.inside.runner import ScriptRunner
from loadertune.script.inside.set_up_notes import SetUpNotes
from loadertune.script.inside.stops import Stop
from loadertune.trial import internals

_MOST_UPDATES_A_BATCH = 32  # With more than this, the script trains on batches that it has stored.
_UPDATES_TO_FILL_A_QUEUE = 4  # Until then, a thread that reads ahead asks for batches faster than steps.
_VALIDATION_BATCHES = 5  # A validation pass is cut short after this many batches.
_MOST_SHORT_EPOCHS = 10
_SHORT_EPOCHS_SECONDS = 3.0  # No further short epoch begins after this long.
_LONGEST_EPOCH_END = 45.0  # The script is stopped once its short epochs have taken this many seconds.
# Training goes on for this long to time a validation, and for longer if its loader cannot be had otherwise.
_SECONDS_TO_A_VALIDATION = 5.0
_SECONDS_TO_AN_UNBUILT_LOADER = 20.0


def observe_script(host: ScriptHost, notes: SetUpNotes) -> None:
    """Begin to follow a script's first run, which finds its loaders and times its step."""
    runner = ScriptRunner(host)
    runner.install()
    instruments = Instruments(runner, notes)
    instruments.install()
    runner.follow(FindLoader(runner, instruments))


class FindLoader(Phase):
    """The phase that chooses the training loader.

    That is the loader that the model first learns from, or the one that `--loader` names.
    """

    def __init__(self, runner: ScriptRunner, instruments: Instruments) -> None:
        self._runner = runner
        self._instruments = instruments
        self._script = runner.script
        self._events = runner.events
        # These say where and in which thread each loader was last asked for a batch.
        self._stacks: dict[SeenLoader, loops.Stack] = {}
        self._threads: dict[SeenLoader, int] = {}
        self._last_iterator: Callable[[], Any] = lambda: None
        # This says how many loaders had been built as each one gave the first batch of its latest pass.
        self._built_by_first_batch: dict[SeenLoader, int] = {}
        self._inference = InferenceWatch(runner, instruments)

    def batch_wanted(self, seen_loader: SeenLoader, iterator: Any) -> None:
        """Remember where the script asks for a batch, and choose the loader now if that needs no step.

        Normally the first training step shows which loader to tune. We do not wait for one if `--loader`
        names the loader. If the user gave `--step-time`, no step is run at all, so we must guess.
        """
        self._stacks[seen_loader] = loops.current_stack()
        self._threads[seen_loader] = threading.get_ident()
        self._last_iterator = weakref.ref(iterator)
        if not seen_loader.fetches_in_pass:
            self._built_by_first_batch[seen_loader] = len(self._events.loaders.all)

        self._inference.batch_wanted(seen_loader, self._stacks[seen_loader])

        named = self._named_loader()
        if self._script.measures_step:
            if named is seen_loader and self._inference.may_train:
                self._choose(seen_loader, reached=seen_loader, why="as --loader asks")
        elif named and (named is seen_loader or self._inference.may_train):
            self._choose(named, reached=seen_loader, why="as --loader asks")
        elif self._is_best_guess(seen_loader):
            if self._script.loader:
                self._refuse_without_the_named_loader()
            self._choose(seen_loader, reached=seen_loader, why="as a guess, since no step was run")

    def next_batch(self, seen_loader: SeenLoader, iterator: Any, fetch: Fetch) -> Any:
        """Fetch and time the batch as one of an inference job, in case the script never trains."""
        return self._inference.next_batch(seen_loader, iterator, fetch)

    def tick(self) -> None:
        """Stop a script that only runs inference, if it has long ceased to read batches."""
        self._inference.tick()

    def last_answer(self, stop: Stop) -> object:
        """Return the result for a script that was stopped before its training loader was known.

        If it turned out to run only inference, that is the loaders which it read. Otherwise it is an error.
        """
        observed = None
        if not self._events.progress.has_learned:
            observed = self._inference.observations(stop)
        if observed:
            observed.built_before_training = self._built_before_training(observed.training)
            self._instruments.end_the_set_up(observed)
            return self._instruments.answer(observed)

        has_read = any(seen_loader.fetches for seen_loader in self._events.loaders.all)
        if stop.has_finished and not has_read and self._instruments.ranks.has_another_read():
            return UserError(f"{self._script.name} {ranks.ONLY_SOME_RANKS_LOAD}")
        if self._inference.has_cut:
            return UserError(stop.error.message, follows_a_cut=True)
        return stop.error

    def learning(self, optimizer_or_loss: Any) -> None:
        """At the first backward pass or optimizer step, choose the loader that gave the batch.

        If `--loader` names a loader, that one is chosen instead.
        """
        live = self._events.progress.live_loader
        if live is None:
            return
        if self._inference.has_cut:
            self._runner.refuse("began to train after a pass that was cut short.")
        if not self._script.loader:
            self._choose(live, reached=live, why="because the model trained on its batches")
        else:
            named = self._named_loader()
            if named is None:
                self._refuse_without_the_named_loader()
            self._choose(named, reached=live, why="as --loader asks")
        self._events.phase.learning(optimizer_or_loss)  # This step is the next phase's first.

    def _named_loader(self) -> SeenLoader | None:
        """Return the newest loader that matches `--loader`, or None if there is no such option or loader."""
        if self._script.loader:
            for seen_loader in reversed(self._events.loaders.all):
                if seen_loader.is_named_by(self._script.loader):
                    return seen_loader
        return None

    def _refuse_without_the_named_loader(self) -> NoReturn:
        """Stop the script with an error, since it trains before building the loader in `--loader`."""
        advice = self._runner.loader_advice()
        self._runner.refuse(f"began to train with no --loader {self._script.loader}.{advice}")

    def _is_best_guess(self, seen_loader: SeenLoader) -> bool:
        """Return True if this loader, which is being read now, should be chosen without waiting for a step.

        A training loader is read with gradients enabled. If any loader is shuffled or streams, it is one of
        those. In a script that cannot train, any loader will do, unless `--loader` names one.
        """
        if not self._inference.may_train:
            return not self._script.loader
        likely = [other for other in self._events.loaders.all if other.looks_like_training()]
        return torch.is_grad_enabled() and (not likely or seen_loader in likely)

    def _choose(self, chosen: SeenLoader, reached: SeenLoader, why: str) -> None:
        """Make `chosen` the loader to tune, and go on to time the script's steps with it.

        `reached` is the loader that is being read now. Later runs of the script stop at this same point, to
        take the chosen loader for trials. `why` is shown to the user.
        """
        self._refuse_if_unsupported(chosen)
        ranks.refuse_a_dispatcher(reached, self._stacks[reached], self._runner)
        self._instruments.forget_the_passes_so_far()
        stop_at = (reached.number, reached.iterations)
        observed = Observations(self._script, chosen, stop_at=stop_at, why=why)
        observed.learns = self._events.progress.has_learned or self._inference.may_train
        observed.built_before_training = self._built_before_training(reached)
        observed.is_read_ahead = self._threads[reached] != threading.get_ident()
        self._instruments.ranks.note_ready_to_answer()
        next_phase = TimeSteps(self._runner, self._instruments, observed)
        self._events.enter(next_phase, f"it chose loader {chosen}, {why}")
        self._instruments.end_the_set_up(observed)

        if chosen is not reached:
            self._runner.stop("it would train with another loader than the chosen one")
        with self._instruments.timer.off_the_clock():
            self._read_the_training_loop(observed)
            self._instruments.watch_the_dataset(observed)
        if not self._script.measures_step:
            self._runner.stop("the step's time was given, so no step has to run")

    def _built_before_training(self, reached: SeenLoader) -> list[SeenLoader]:
        """Return the loaders that existed as `reached` began its latest pass, and that are still alive.

        A later run of the script can take any of these for trials without running a training step.
        """
        count = self._built_by_first_batch[reached]
        built = self._events.loaders.all[:count]
        return [other for other in built if other.loader() is not None]

    def _refuse_if_unsupported(self, chosen: SeenLoader) -> None:
        """Stop the script if the chosen loader has made batches without using torch's own iterator."""
        if not chosen.fetches:
            return
        if not self._events.has_started_a_torch_iterator:
            self._runner.refuse(
                f"is unsupported: its loader {chosen} makes batches without torch's workers or iterator."
            )

    def _read_the_training_loop(self, observed: Observations) -> None:
        """Fill in `observed` with what the script's stack and source say about the rest of its run.

        That is how long it would train, whether it reuses stored batches, and which other loaders it reads.
        """
        training = observed.training
        stack = self._stacks.get(training) or loops.current_stack()
        around_the_fetch = []
        if threading.current_thread() is threading.main_thread():
            around_the_fetch = self._events.progress.loops_in(stack)
        present_stack = loops.current_stack()
        around_the_step = self._events.progress.loops_in(present_stack)
        if observed.is_read_ahead or _has_fetched_ahead(around_the_fetch, around_the_step):
            # The batch was fetched outside the training loop, so only the step shows that loop.
            stack = present_stack
            around_the_fetch = around_the_step
        observed.length = self._run_length(observed, stack, around_the_fetch)

        has_read_a_whole_pass = training.fetches > 0 and not training.fetches_in_pass
        has_stored_its_batches = has_read_a_whole_pass and not around_the_fetch
        observed.is_replayed = has_stored_its_batches or _is_in_a_cycle(self._last_iterator())

        self._note_the_framework(observed, stack)
        users_loops = [loop for loop in around_the_step if source.is_users_code(loop.frame)]
        if users_loops and not observed.framework_runs_loop and not observed.is_replayed:
            loaders = self._events.loaders.all
            observed.rehearsal = Rehearsal(
                training, loaders, present_stack, users_loops, around_the_fetch, self._events.folder
            )
        self._stacks.clear()  # Their frames would keep the script's objects alive.

    def _note_the_framework(self, observed: Observations, stack: loops.Stack) -> None:
        """Record whether a framework such as Lightning runs the loop, and if so, its validation loaders."""
        running = framework_loop_in(stack)
        observed.framework_runs_loop = bool(running)
        if not running or not observed.learns:
            return
        framework, trainer = running
        for seen_loader in self._runner.frameworks_validation_loaders(stack):
            length = length_of(seen_loader.loader())
            observed.frameworks_loaders[seen_loader] = framework.batches_in_a_validation(trainer, length)

    def _run_length(self, observed: Observations, stack: loops.Stack, around: list[loops.Loop]) -> RunLength:
        """Return how many epochs or steps the script would run. `around` has the loops around its fetch."""
        folder = self._events.folder
        if not observed.learns:
            users_stack = loops.users_part_of(stack)
            users_loops = loops.loops_in(users_stack)
            length = run_length(users_stack, users_loops, (), folder, by_names=False)
            if length.source:
                return length
            return RunLength(1, source="its only pass")

        length = run_length(stack, around, self._script.arguments, folder)
        if length.counts_updates and length.epochs and length.steps == length_of(observed.training.loader()):
            # A variable such as `num_steps` holds the steps of one epoch, and not those of the whole run.
            return replace(length, steps=None)
        return length


def _has_fetched_ahead(around_the_fetch: list[loops.Loop], around_the_step: list[loops.Loop]) -> bool:
    """Return True if the script took its first batch just before the loop that takes the others."""
    if len(around_the_step) <= len(around_the_fetch):
        return False
    return goes_on_fetching(around_the_step[0])


def _is_in_a_cycle(iterator: Any) -> bool:
    """Return True if an `itertools.cycle` holds this iterator, and so stores and repeats its batches."""
    if iterator is None:
        return False
    return any(type(holder) is itertools.cycle for holder in gc.get_referrers(iterator))


class _Training(Phase):
    """The base class of the two phases after FindLoader, in which the script trains on the chosen loader.

    We already have an answer in these phases, so stopping the script is not an error.
    """

    def __init__(self, runner: ScriptRunner, instruments: Instruments, observed: Observations) -> None:
        self._runner = runner
        self._instruments = instruments
        self._observed = observed
        self._timer = instruments.timer
        self._ranks = instruments.ranks
        self._updates_at_last_batch = 0

    def _before_a_training_batch(self) -> None:
        """Decide, before each training batch is fetched, whether to end the epoch or stop the script."""
        raise NotImplementedError

    def _end_the_epoch(self) -> NoReturn:
        """End the current epoch, either by making the loader seem exhausted or by stopping the script."""
        raise NotImplementedError

    def pass_starting(self, seen_loader: SeenLoader, loader: internals.Loader) -> None:
        """Record when each loader is iterated over, which shows how often the script validates.

        An iterator that the loader's own constructor creates does not count.
        """
        if not is_being_built(loader):
            self._observed.first_pass.setdefault(seen_loader, seen_loader.iterations)
            self._observed.note_a_pass(seen_loader)

    def next_batch(self, seen_loader: SeenLoader, iterator: Any, fetch: Fetch) -> Any:
        """Fetch and time the next batch, of the training loader or of any other."""
        if seen_loader is self._observed.training:
            return self._training_batch(iterator, fetch)
        return self._other_batch(seen_loader, fetch)

    def learning(self, optimizer_or_loss: Any) -> None:
        """At a backward pass or an optimizer step, stop the script if it might otherwise escape our control.

        We can end an epoch only when the script asks for a batch. So it is stopped if it has made many
        updates without asking, or is about to step on the last batch of an epoch.
        """
        training = self._observed.training
        if self._timer.updates - self._updates_at_last_batch >= _MOST_UPDATES_A_BATCH:
            self._timer.discard_timing(training)
            self._runner.stop("it goes on training without asking for another batch")
        if is_optimizer(optimizer_or_loss) and self._is_the_last_batch(training.fetches_in_pass):
            self._runner.stop("it was about to step on the last batch of an epoch or of its run")

    def last_answer(self, stop: Stop) -> object:
        """Return the loaders found so far, whatever the reason for the stop."""
        return self._instruments.answer(self._observed)

    def _training_batch(self, iterator: Any, fetch: Fetch) -> Any:
        """Fetch the next training batch, wait until every rank has its own, and begin to time the step."""

        def in_step_with_other_ranks() -> Any:
            """Get the batch, remember it, and wait until every rank has its own."""
            batches = self._instruments.last_batches
            if self._observed.is_read_ahead and training.fetches_in_pass > 0 and training in batches:
                # A thread that reads ahead asks for batches at the step's pace only if it never has to wait
                # for one. So it gets the last batch again.
                batch = batches[training]
            else:
                batch = fetch()
            batches[training] = batch
            self._ranks.any(True)  # Wait for the other ranks, or their loading would count as our step.
            return batch

        training = self._observed.training
        self._observed.note_the_passes_left()
        self._before_a_training_batch()
        self._updates_at_last_batch = self._timer.updates
        # After a first batch no worker is paused, since `next(iter(loader))` would wait for it to exit.
        iterator_to_pause = iterator if training.fetches_in_pass else None
        try:
            return self._timer.fetch(training, in_step_with_other_ranks, iterator_to_pause)
        except StopIteration:
            self._end_the_epoch()

    def _other_batch(self, seen_loader: SeenLoader, fetch: Fetch) -> Any:
        """Fetch and time a batch of a loader other than the training loader.

        A validation pass is cut short after a few batches, which are enough to time it.
        """
        self._instruments.note_spawning(self._observed, seen_loader)
        epochs_read_after = self._observed.epochs_read_after.setdefault(seen_loader, set())
        epochs_read_after.add(self._observed.epochs_ended)
        latest_timings = seen_loader.timings[-_VALIDATION_BATCHES:]
        trains_on_it = any(timing.learned for timing in latest_timings)
        if seen_loader.fetches_in_pass >= _VALIDATION_BATCHES and not trains_on_it:
            self._observed.cut_by_us.add(seen_loader)
            raise PassCut
        return self._timer.fetch(seen_loader, fetch)

    def _is_the_last_batch(self, number: int) -> bool:
        """Return True if that batch of this pass, counted from 1, is the last of the epoch or of the run.

        A loop that counts its batches asks for none after that one, so we could not end its epoch later.
        """
        training = self._observed.training
        length = self._observed.length
        limits = [limit for limit in (training.length, length.batches) if limit]
        if length.steps:
            in_earlier_passes = training.fetches - training.fetches_in_pass
            limits.append(length.steps - in_earlier_passes)
        return number >= min(limits, default=math.inf)

    def _is_the_last_epoch(self) -> bool:
        """Return True if the current epoch is the script's last.

        An unknown number of epochs counts as one.
        """
        return self._observed.epochs_ended + 1 >= (self._observed.length.epochs or 1)

    def _why_not_to_end_the_epoch(self) -> str | None:
        """Return why running past the end of this epoch would show nothing new, or None if it might.

        We let a script run past an epoch's end only to see whether it validates or changes its dataset there.
        """
        observed = self._observed
        loop = self._runner.events.progress.training_loop
        if self._runner.script.loader:
            return "--loader names the only loader to tune"
        if observed.framework_runs_loop:
            return "its framework has told us about its epochs"
        if observed.length.steps:
            return "it counts steps and not epochs"
        if observed.is_replayed:
            return "it reads its loader only once"
        if loop is None or (loop.depth <= 1 and (observed.length.epochs or 0) <= 1):
            return "it has no loop over epochs"
        has_read_every_loader = all(seen_loader.fetches for seen_loader in self._runner.events.loaders.all)
        if self._is_the_last_epoch() and has_read_every_loader:
            return "this is its last epoch, and it has read all of its loaders"
        return None

    def _cut_the_epoch_short(self) -> NoReturn:
        """Count the epoch as ended, and make the training loader seem exhausted by raising a StopIteration.

        The script then goes on to what follows an epoch, such as validation, which we want to see.
        """
        is_last = self._is_the_last_epoch()
        self._observed.epochs_ended += 1
        self._timer.resume_workers()
        self._runner.cut_the_epoch_short(is_last)


class TimeSteps(_Training):
    """The phase in which the script trains until its step's time is known, or its epoch is nearly over."""

    def pass_starting(self, seen_loader: SeenLoader, loader: internals.Loader) -> None:
        """Stop the script if it restarts its training loader after leaving an epoch early by itself."""
        if seen_loader is self._observed.training:
            self._timer.finish_timing(seen_loader)
            has_trained = len(seen_loader.timings) > 1 and seen_loader.timings[-1].learned
            if has_trained and not self._observed.takes_one_batch_a_pass():
                self._runner.stop("it broke its epoch off by itself")
        super().pass_starting(seen_loader, loader)

    def last_answer(self, stop: Stop) -> object:
        """Return the loaders to tune, now that the script has been stopped, or an error for the user.

        It is an error if the script crashed through no fault of ours, or if a thread of its own read batches
        so far ahead that no step could be timed.
        """
        if stop.is_a_crash and not self._observed.cut_by_us:
            return stop.error  # We have cut no pass short yet, so the fault is the script's.
        training = self._observed.training
        has_timed_a_step = any(timing.learned for timing in training.timings)
        if self._observed.is_read_ahead and self._runner.script.measures_step and not has_timed_a_step:
            return UserError(
                f"{self._runner.script.name} is unsupported as it stands: a background thread reads its"
                f" loader {training} far ahead, which hides how long a step takes. Give that time, as in"
                " --step-time 50ms."
            )
        return super().last_answer(stop)

    def _before_a_training_batch(self) -> None:
        """End the epoch once any rank has timed enough steps, or is about to fetch its last batch."""
        training = self._observed.training
        if self._observed.is_read_ahead and self._timer.updates < _UPDATES_TO_FILL_A_QUEUE:
            training.timings.clear()
        is_timed = steps.is_enough(training.timings) and not self._is_a_validation_near()
        is_done = is_timed or self._is_the_last_batch(training.fetches_in_pass + 1)
        if self._ranks.any(is_done):
            self._end_the_epoch()

    def _is_a_validation_near(self) -> bool:
        """Return True if a few more steps would reach a validation in the middle of the epoch.

        Training then goes on, so that the validation loader can be timed too. A dry run of the script's loops
        says after how many training batches each other loader is first read.
        """
        training = self._observed.training
        with self._timer.off_the_clock():
            forecast = self._observed.forecast()
        if forecast is None or self._runner.script.loader:
            return False
        seconds_a_batch = statistics.median(timing.seconds + timing.waited for timing in training.timings)
        for other, reads in forecast.others.items():
            is_built = isinstance(other, SeenLoader)
            # This many training batches come before the validation. One at the very start does not count.
            later_starts = [start for start in reads.starts if start > 1]
            due = later_starts[0] if later_starts else 0
            is_within_the_epoch = due < (forecast.batches_a_pass or math.inf) - 1
            if other in self._observed.first_pass or not is_within_the_epoch or training.fetches > due + 1:
                continue
            most_seconds = _SECONDS_TO_A_VALIDATION if is_built else _SECONDS_TO_AN_UNBUILT_LOADER
            seconds_until_due = (due - training.fetches) * seconds_a_batch
            if seconds_until_due < most_seconds:
                return True
        return False

    def _end_the_epoch(self) -> NoReturn:
        """Finish timing the steps, and then stop the script or end its epoch early.

        The epoch is ended if what follows it may show something new, such as a validation loader.
        """
        self._observed.first_epoch_timings = list(self._observed.training.timings)
        self._observed.first_epochs_batches = self._observed.training.fetches
        # The forecast is computed and cached now, since short epochs would upset the script's counters.
        self._observed.forecast()
        timed = f"{len(self._observed.first_epoch_timings)} of its steps have been timed"
        why_not = self._why_not_to_end_the_epoch()
        if why_not:
            self._runner.stop(f"{timed}, and {why_not}")
        next_phase = WatchEpochEnds(self._runner, self._instruments, self._observed)
        self._runner.events.enter(next_phase, timed)
        self._cut_the_epoch_short()


class WatchEpochEnds(_Training):
    """The phase that gives the script epochs of one batch, to see what it does between epochs.

    Even a crash in this phase gives an answer, since the short epochs may have caused it.
    """

    def __init__(self, runner: ScriptRunner, instruments: Instruments, observed: Observations) -> None:
        super().__init__(runner, instruments, observed)
        self._began = time.monotonic()
        self._updates_at_last_batch = self._timer.updates

    def pass_starting(self, seen_loader: SeenLoader, loader: internals.Loader) -> None:
        """As another training epoch begins, stop the script unless that may show how often it validates."""
        if seen_loader is self._observed.training:
            self._stop_unless_another_epoch_helps()
        super().pass_starting(seen_loader, loader)

    def tick(self) -> None:
        """Stop the script if its work between epochs, such as validating and saving, has taken too long."""
        if time.monotonic() - self._began > _LONGEST_EPOCH_END:
            self._runner.stop(f"the ends of its epochs have taken {_LONGEST_EPOCH_END:.0f} s")

    def _before_a_training_batch(self) -> None:
        """End the epoch after its first batch. Before that batch, stop the script if enough has been seen."""
        if self._observed.training.fetches_in_pass:
            self._end_the_epoch()
        self._stop_unless_another_epoch_helps()

    def _end_the_epoch(self) -> NoReturn:
        """Cut this epoch short, or stop the script if the epoch's end would show nothing new."""
        why_not = self._why_not_to_end_the_epoch()
        if why_not:
            self._runner.stop(why_not)
        self._cut_the_epoch_short()

    def _stop_unless_another_epoch_helps(self) -> None:
        """Stop the script, unless another short epoch is quick and may show how often it validates."""
        observed = self._observed
        observed.epochs_seen = observed.epochs_ended
        for epochs in observed.epochs_read_after.values():
            if 1 in epochs and 2 in epochs:
                self._runner.stop("it has validated after both of its first two epochs")
        next_step_ends = time.monotonic() + observed.training.timings[-1].seconds
        if next_step_ends >= self._began + _SHORT_EPOCHS_SECONDS:
            self._runner.stop("another short epoch would take too long")
        if observed.epochs_ended >= _MOST_SHORT_EPOCHS:
            self._runner.stop(f"{observed.epochs_ended} of its epochs have been seen to end")
        if self._runner.events.progress.is_past_the_last_epoch:
            self._runner.stop("its last epoch has ended")
