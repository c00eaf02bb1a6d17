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
_VALIDATION_BATCHES = 5
_MOST_SHORT_EPOCHS = 10
_SHORT_EPOCHS_SECONDS = 3.0  # No further short epoch begins after this long.
_LONGEST_EPOCH_END = 45.0
# Training goes on for this long to time a validation, and for longer if its loader cannot be had otherwise.
_SECONDS_TO_A_VALIDATION = 5.0
_SECONDS_TO_AN_UNBUILT_LOADER = 20.0


def observe_script(host: ScriptHost, notes: SetUpNotes) -> None:
    runner = ScriptRunner(host)
    runner.install()
    instruments = Instruments(runner, notes)
    instruments.install()
    runner.follow(FindLoader(runner, instruments))


class FindLoader(Phase):
    """Chooses the loader that the model first learns from, or the one that `--loader` names."""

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

    def batch_wanted(self, used: SeenLoader, iterator: Any) -> None:
        self._stacks[used] = loops.current_stack()
        self._threads[used] = threading.get_ident()
        self._last_iterator = weakref.ref(iterator)
        if not used.fetches_in_pass:
            self._built_by_first_batch[used] = len(self._events.loaders.all)

        self._inference.batch_wanted(used, self._stacks[used])

        named = self._named_loader()
        if self._script.measures_step:
            if named is used and self._inference.may_train:
                self._choose(used, reached=used, why="as --loader asks")
        elif named and (named is used or self._inference.may_train):
            self._choose(named, reached=used, why="as --loader asks")
        elif self._is_best_guess(used):
            if self._script.loader:
                self._refuse_without_the_named_loader()
            self._choose(used, reached=used, why="a guess, since no step was run")

    def next_batch(self, used: SeenLoader, iterator: Any, fetch: Fetch) -> Any:
        return self._inference.next_batch(used, iterator, fetch)

    def tick(self) -> None:
        self._inference.tick()

    def last_answer(self, stop: Stop) -> object:
        seen = None if self._events.progress.has_learned else self._inference.observations(stop)
        if seen:
            seen.built_in_time = self._built_in_time(seen.training)
            self._instruments.end_the_set_up(seen)
            return self._instruments.answer(seen)
        has_read = any(used.fetches for used in self._events.loaders.all)
        if stop.has_finished and not has_read and self._instruments.ranks.has_another_read():
            return UserError(f"{self._script.name} {ranks.ONLY_SOME_RANKS_LOAD}")
        if self._inference.has_cut:
            return UserError(stop.error.message, follows_a_cut=True)
        return stop.error

    def learning(self, learner: Any) -> None:
        live = self._events.progress.live_loader
        if live is None:
            return
        if self._inference.has_cut:
            self._runner.refuse("began to train after a pass that was cut short.")
        if not self._script.loader:
            self._choose(live, reached=live, why="which was live as the model learned")
        else:
            named = self._named_loader() or self._refuse_without_the_named_loader()
            self._choose(named, reached=live, why="as --loader asks")
        self._events.phase.learning(learner)  # This step is the next phase's first.

    def _named_loader(self) -> SeenLoader | None:
        if self._script.loader:
            for used in reversed(self._events.loaders.all):
                if used.is_named_by(self._script.loader):
                    return used
        return None

    def _refuse_without_the_named_loader(self) -> NoReturn:
        advice = self._runner.loader_advice()
        self._runner.refuse(f"began to train with no --loader {self._script.loader}.{advice}")

    def _is_best_guess(self, used: SeenLoader) -> bool:
        if not self._inference.may_train:
            return not self._script.loader
        likely = [other for other in self._events.loaders.all if other.looks_like_training()]
        return torch.is_grad_enabled() and (not likely or used in likely)

    def _choose(self, chosen: SeenLoader, reached: SeenLoader, why: str) -> None:
        """Begins the next phase. `reached` is the loader being read now, at which later runs will stop."""
        self._refuse_if_unsupported(chosen)
        ranks.refuse_a_dispatcher(reached, self._stacks[reached], self._runner)
        self._instruments.forget_the_passes_so_far()
        seen = Observations(self._script, chosen, stop_at=(reached.number, reached.iterations), why=why)
        seen.learns = self._events.progress.has_learned or self._inference.may_train
        seen.built_in_time = self._built_in_time(reached)
        seen.is_read_ahead = self._threads[reached] != threading.get_ident()
        self._instruments.ranks.note_an_answer()
        self._events.enter(
            TimeSteps(self._runner, self._instruments, seen), f"it chose loader {chosen}, {why}"
        )
        self._instruments.end_the_set_up(seen)

        if chosen is not reached:
            self._runner.stop("it would train with another loader than the chosen one")
        with self._instruments.timer.off_the_clock():
            self._read_the_training_loop(seen)
            self._instruments.watch_the_dataset(seen)
        if not self._script.measures_step:
            self._runner.stop("the step's time was given, so no step has to run")

    def _built_in_time(self, reached: SeenLoader) -> list[SeenLoader]:
        built = self._events.loaders.all[: self._built_by_first_batch[reached]]
        return [other for other in built if other.loader() is not None]

    def _refuse_if_unsupported(self, chosen: SeenLoader) -> None:
        if not chosen.fetches:
            return
        if not self._events.has_started_a_torch_iterator:
            self._runner.refuse(
                f"is unsupported: its loader {chosen} makes batches without torch's workers or iterator."
            )

    def _read_the_training_loop(self, seen: Observations) -> None:
        """Learns from the script's stack and source how long it would train."""
        stack = self._stacks.get(seen.training) or loops.current_stack()
        around_the_fetch = []
        if threading.current_thread() is threading.main_thread():
            around_the_fetch = self._events.progress.loops_in(stack)
        now = loops.current_stack()
        around_the_step = self._events.progress.loops_in(now)
        if seen.is_read_ahead or _has_fetched_ahead(around_the_fetch, around_the_step):
            stack = now
            around_the_fetch = around_the_step
        seen.length = self._run_length(seen, stack, around_the_fetch)

        has_read_a_whole_pass = seen.training.fetches > 0 and not seen.training.fetches_in_pass
        has_stored_its_batches = has_read_a_whole_pass and not around_the_fetch
        seen.is_replayed = has_stored_its_batches or _is_in_a_cycle(self._last_iterator())
        running = framework_loop_in(stack)
        seen.framework_runs_loop = bool(running)
        if running and seen.learns:
            framework, loop = running
            for used in self._runner.frameworks_validation_loaders(stack):
                seen.frameworks_loaders[used] = framework.batches_in_a_validation(
                    loop, length_of(used.loader())
                )
        theirs = [loop for loop in around_the_step if source.is_theirs(loop.frame)]
        if theirs and not running and not seen.is_replayed:
            loaders = self._events.loaders.all
            seen.rehearsal = Rehearsal(
                seen.training, loaders, now, theirs, around_the_fetch, self._events.folder
            )
        self._stacks.clear()  # Their frames would keep the script's objects alive.

    def _run_length(self, seen: Observations, stack: loops.Stack, around: list[loops.Loop]) -> RunLength:
        folder = self._events.folder
        if not seen.learns:
            their_stack = [(frame, line) for frame, line in stack if source.is_theirs(frame)]
            length = run_length(their_stack, loops.loops_in(their_stack), (), folder, by_names=False)
            return length if length.source else RunLength(1, source="its only pass")
        length = run_length(stack, around, self._script.arguments, folder)
        if length.counts_updates and length.epochs and length.steps == length_of(seen.training.loader()):
            return replace(length, steps=None)  # A variable such as `num_steps` holds one epoch's.
        return length


def _has_fetched_ahead(around_the_fetch: list[loops.Loop], around_the_step: list[loops.Loop]) -> bool:
    """Returns True if the script took its first batch just before the loop that takes the others."""
    if len(around_the_step) <= len(around_the_fetch):
        return False
    return goes_on_fetching(around_the_step[0])


def _is_in_a_cycle(iterator: Any) -> bool:
    if iterator is None:
        return False
    return any(type(holder) is itertools.cycle for holder in gc.get_referrers(iterator))


class _Training(Phase):
    """What the two phases after FindLoader have in common: the script trains, and we have an answer."""

    def __init__(self, runner: ScriptRunner, instruments: Instruments, seen: Observations) -> None:
        self._runner = runner
        self._instruments = instruments
        self._seen = seen
        self._timer = instruments.timer
        self._ranks = instruments.ranks
        self._updates_at_last_batch = 0

    def _before_a_training_batch(self) -> None:
        """May end the epoch or stop the script."""
        raise NotImplementedError

    def _end_the_epoch(self) -> NoReturn:
        raise NotImplementedError

    def pass_starting(self, used: SeenLoader, loader: internals.Loader) -> None:
        if not is_being_built(loader):
            self._seen.first_pass.setdefault(used, used.iterations)
            self._seen.note_a_pass(used)

    def next_batch(self, used: SeenLoader, iterator: Any, fetch: Fetch) -> Any:
        if used is self._seen.training:
            return self._training_batch(iterator, fetch)
        return self._other_batch(used, fetch)

    def learning(self, learner: Any) -> None:
        training = self._seen.training
        if self._timer.updates - self._updates_at_last_batch >= _MOST_UPDATES_A_BATCH:
            self._timer.drop_gap(training)
            self._runner.stop("it goes on training without asking for another batch")
        if is_optimizer(learner) and self._is_the_last_batch(training.fetches_in_pass):
            self._runner.stop("it was about to step on the last batch of an epoch or of its run")

    def last_answer(self, stop: Stop) -> object:
        return self._instruments.answer(self._seen)

    def _training_batch(self, iterator: Any, fetch: Fetch) -> Any:
        def in_step_with_other_ranks() -> Any:
            batches = self._instruments.last_batches
            # A thread that reads ahead keeps the step's pace only if it never has to wait for a batch.
            is_repeated = self._seen.is_read_ahead and training.fetches_in_pass > 0 and training in batches
            batch = batches[training] if is_repeated else fetch()
            batches[training] = batch
            self._ranks.any(True)  # Otherwise their loading would count as our step.
            return batch

        training = self._seen.training
        self._seen.note_the_passes_left()
        self._before_a_training_batch()
        self._updates_at_last_batch = self._timer.updates
        # After a first batch no worker is paused, since `next(iter(loader))` would wait for it to exit.
        iterator_to_pause = iterator if training.fetches_in_pass else None
        try:
            return self._timer.fetch(training, in_step_with_other_ranks, iterator_to_pause)
        except StopIteration:
            self._end_the_epoch()

    def _other_batch(self, used: SeenLoader, fetch: Fetch) -> Any:
        """Ends a validation pass after a few batches, which are enough to time it."""
        self._instruments.note_spawning(self._seen, used)
        self._seen.epochs_read_after.setdefault(used, set()).add(self._seen.epochs_ended)
        trains_on_it = any(gap.learned for gap in used.gaps[-_VALIDATION_BATCHES:])
        if used.fetches_in_pass >= _VALIDATION_BATCHES and not trains_on_it:
            self._seen.fed_at_will.add(used)
            raise PassCut
        return self._timer.fetch(used, fetch)

    def _is_the_last_batch(self, number: int) -> bool:
        """Returns True if that batch of this pass, counted from 1, is the last of the epoch or of the run.

        A loop that counts its batches asks for none after that one, so we could not end its epoch later.
        """
        training = self._seen.training
        length = self._seen.length
        limits = [limit for limit in (training.length, length.batches) if limit]
        if length.steps:
            in_earlier_passes = training.fetches - training.fetches_in_pass
            limits.append(length.steps - in_earlier_passes)
        return number >= min(limits, default=math.inf)

    def _is_the_last_epoch(self) -> bool:
        return self._seen.epochs_ended + 1 >= (self._seen.length.epochs or 1)

    def _why_not_to_end_the_epoch(self) -> str | None:
        seen = self._seen
        loop = self._runner.events.progress.training_loop
        if self._runner.script.loader:
            return "--loader names the only loader to tune"
        if seen.framework_runs_loop:
            return "its framework has told us about its epochs"
        if seen.length.steps:
            return "it counts steps and not epochs"
        if seen.is_replayed:
            return "it reads its loader only once"
        if loop is None or (loop.depth <= 1 and (seen.length.epochs or 0) <= 1):
            return "it has no loop over epochs"
        has_read_every_loader = all(used.fetches for used in self._runner.events.loaders.all)
        if self._is_the_last_epoch() and has_read_every_loader:
            return "this is its last epoch, and it has read all of its loaders"
        return None

    def _cut_the_epoch_short(self) -> NoReturn:
        is_last = self._is_the_last_epoch()
        self._seen.epochs_ended += 1
        self._timer.resume_workers()
        self._runner.cut_the_epoch_short(is_last)


class TimeSteps(_Training):
    """Lets the script train until its step's time is known, or until its first epoch is nearly over."""

    def pass_starting(self, used: SeenLoader, loader: internals.Loader) -> None:
        if used is self._seen.training:
            self._timer.close_gap(used)
            has_trained = len(used.gaps) > 1 and used.gaps[-1].learned
            if has_trained and not self._seen.takes_one_batch_a_pass():
                self._runner.stop("it broke its epoch off by itself")
        super().pass_starting(used, loader)

    def last_answer(self, stop: Stop) -> object:
        if stop.is_a_crash and not self._seen.fed_at_will:
            return stop.error  # We have cut no pass short yet, so the fault is the script's.
        training = self._seen.training
        has_timed_no_step = self._runner.script.measures_step and not any(
            gap.learned for gap in training.gaps
        )
        if self._seen.is_read_ahead and has_timed_no_step:
            return UserError(
                f"{self._runner.script.name} is unsupported as it stands: a background thread reads its"
                f" loader {training} far ahead, which hides how long a step takes. Give that time, as in"
                " --step-time 50ms."
            )
        return super().last_answer(stop)

    def _before_a_training_batch(self) -> None:
        training = self._seen.training
        if self._seen.is_read_ahead and self._timer.updates < _UPDATES_TO_FILL_A_QUEUE:
            training.gaps.clear()
        is_timed = steps.is_enough(training.gaps) and not self._is_a_validation_near()
        is_done = is_timed or self._is_the_last_batch(training.fetches_in_pass + 1)
        if self._ranks.any(is_done):
            self._end_the_epoch()

    def _is_a_validation_near(self) -> bool:
        """Returns True if a few more steps would show a loader that is read in the middle of an epoch."""
        training = self._seen.training
        with self._timer.off_the_clock():
            forecast = self._seen.forecast()
        if forecast is None or self._runner.script.loader:
            return False
        seconds_a_batch = statistics.median(gap.seconds + gap.waited for gap in training.gaps)
        for other, reads in forecast.others.items():
            is_built = isinstance(other, SeenLoader)
            due = next((start for start in reads.starts if start > 1), 0)
            is_within_the_epoch = due < (forecast.batches_a_pass or math.inf) - 1
            if other in self._seen.first_pass or not is_within_the_epoch or training.fetches > due + 1:
                continue
            most_seconds = _SECONDS_TO_A_VALIDATION if is_built else _SECONDS_TO_AN_UNBUILT_LOADER
            if (due - training.fetches) * seconds_a_batch < most_seconds:
                return True
        return False

    def _end_the_epoch(self) -> NoReturn:
        self._seen.step_gaps = list(self._seen.training.gaps)
        self._seen.first_epochs_batches = self._seen.training.fetches
        self._seen.forecast()  # Short epochs would upset what it learns from the script's counters.
        timed = f"{len(self._seen.step_gaps)} of its steps have been timed"
        why_not = self._why_not_to_end_the_epoch()
        if why_not:
            self._runner.stop(f"{timed}, and {why_not}")
        self._runner.events.enter(WatchEpochEnds(self._runner, self._instruments, self._seen), timed)
        self._cut_the_epoch_short()


class WatchEpochEnds(_Training):
    """Gives the script epochs of one batch. Even a crash gives an answer, since we may have caused it."""

    def __init__(self, runner: ScriptRunner, instruments: Instruments, seen: Observations) -> None:
        super().__init__(runner, instruments, seen)
        self._began = time.monotonic()
        self._updates_at_last_batch = self._timer.updates

    def pass_starting(self, used: SeenLoader, loader: internals.Loader) -> None:
        if used is self._seen.training:
            self._stop_unless_another_epoch_helps()
        super().pass_starting(used, loader)

    def tick(self) -> None:
        if time.monotonic() - self._began > _LONGEST_EPOCH_END:
            self._runner.stop(f"the ends of its epochs have taken {_LONGEST_EPOCH_END:.0f} s")

    def _before_a_training_batch(self) -> None:
        if self._seen.training.fetches_in_pass:
            self._end_the_epoch()
        self._stop_unless_another_epoch_helps()

    def _end_the_epoch(self) -> NoReturn:
        why_not = self._why_not_to_end_the_epoch()
        if why_not:
            self._runner.stop(why_not)
        self._cut_the_epoch_short()

    def _stop_unless_another_epoch_helps(self) -> None:
        """Further epochs show how often the script validates."""
        seen = self._seen
        seen.epochs_seen = seen.epochs_ended
        if any({1, 2} <= epochs for epochs in seen.epochs_read_after.values()):
            self._runner.stop("it has validated after both of its first two epochs")
        next_step_ends = time.monotonic() + seen.training.gaps[-1].seconds
        if next_step_ends >= self._began + _SHORT_EPOCHS_SECONDS:
            self._runner.stop("another short epoch would take too long")
        if seen.epochs_ended >= _MOST_SHORT_EPOCHS:
            self._runner.stop(f"{seen.epochs_ended} of its epochs have been seen to end")
        if self._runner.events.progress.is_past_the_last_epoch:
            self._runner.stop("its last epoch has ended")
