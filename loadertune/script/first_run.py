"""A script's first run finds the training loader and times its step. It then cuts a few epochs short, to
see what the script does between them.
"""

import atexit
import gc
import itertools
import math
import threading
import time
import weakref
from argparse import ArgumentParser
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from loadertune.execution.trial_process import internals
from loadertune.execution.trial_process.channel import Channel
from loadertune.execution.trial_process.peers import Peers
from loadertune.model.target import Script
from loadertune.script import loops, steps
from loadertune.script.changes.watcher import ChangeWatcher
from loadertune.script.devices import copy_seconds
from loadertune.script.flags import flags_of
from loadertune.script.hooks import Fetch, PassCut, is_being_built
from loadertune.script.intercept import Interception
from loadertune.script.loaders import SeenLoader
from loadertune.script.observations import Observations
from loadertune.script.protection.caches import CacheWatcher
from loadertune.script.run_length import run_length, trainer_in
from loadertune.script.spawning import TopLevel
from loadertune.script.step_timer import StepTimer

_MOST_UPDATES_A_BATCH = 32  # past this, the script trains on batches that it has stored
_VALIDATION_BATCHES = 5
_MOST_SHORT_EPOCHS = 10
_SHORT_EPOCHS_SECONDS = 3.0  # after which no further one begins
_LONGEST_EPOCH_END = 45.0


class FirstRun(Interception):
    def __init__(self, script: Script, channel: Channel) -> None:
        super().__init__(script, channel)
        self._seen: Observations | None = None  # once the training loader is chosen
        self._timer, self._top_level, self._caches = StepTimer(), TopLevel(self.folder), CacheWatcher()
        self._peers = Peers()
        self._parsers: list[ArgumentParser] = []
        self._stacks: dict[SeenLoader, loops.Stack] = {}  # as each was last asked for a batch
        self._threads: dict[SeenLoader, int] = {}  # that asked
        self._iterator: Callable[[], Any] = lambda: None  # that was asked last
        self._built_by_first_batch: dict[SeenLoader, int] = {}  # of each one's latest pass
        self._epochs_read_after: dict[SeenLoader, set[int]] = defaultdict(set)
        self._updates_at_last_batch = 0
        self._last_batch: Any = None
        self._loops: list[loops.Loop] = []  # around the step
        self._changes: ChangeWatcher | None = None
        self._first_epoch_ended = math.inf  # on time.monotonic()
        self._epochs_ended = 0
        self._set_up_ended = 0.0  # on time.time()

    def hook(self) -> None:
        super().hook()
        self.before(atexit, "register", self._top_level.registering)
        self.before(ArgumentParser, "parse_known_args", lambda parser, *_, **__: self._parsers.append(parser))
        self._caches.install()

    def writing(self, path: str, anew: bool) -> None:
        super().writing(path, anew)
        if not self._seen:
            self._top_level.writing(path, anew)

    def _choose(self, used: SeenLoader, reached: SeenLoader, why: str) -> None:
        if used.fetches and not self.torch_iterators:
            self.refuse(
                f"is unsupported: its loader {used} makes batches without torch's workers or iterator."
            )
        if used.fetches and self._threads.get(used) != threading.get_ident():
            self.refuse(
                f"is unsupported as it stands: its loader {used} is read in a background thread, which"
                " hides how long a step takes. Give that time, as in --step-time 50ms."
            )
        stop_at, self._set_up_ended = (reached.number, reached.iterations), time.time()
        self._seen = seen = Observations(self.script, used, stop_at, why, self._epochs_read_after)
        built = self.loaders.all[: self._built_by_first_batch[reached]]
        seen.built_in_time = [other for other in built if other.loader() is not None]
        self._note_spawning(used)
        with self._timer.off_the_clock():
            seen.flags = flags_of(self._parsers, self.script.arguments)
        if used is reached:
            with self._timer.off_the_clock():
                self._read_the_script(self._stacks.get(used) or loops.current_stack())
        if not self.script.measures_step or used is not reached:
            self.ending("")

    def _read_the_script(self, stack: loops.Stack) -> None:
        assert self._seen
        is_the_scripts_thread = threading.current_thread() is threading.main_thread()
        around = self.loops_in(stack) if is_the_scripts_thread else []
        self._seen.length = run_length(stack, around, self.script.arguments, self.folder)
        holders = [] if (iterator := self._iterator()) is None else gc.get_referrers(iterator)
        was_stored = self._seen.training.fetches and not self._seen.training.fetches_in_pass and not around
        self._seen.is_replayed = bool(was_stored) or any(
            type(holder) is itertools.cycle for holder in holders
        )
        self._seen.has_a_trainer = bool(trainer_in(stack))
        self._seen.frameworks_loaders = self.frameworks_validation_loaders(stack)
        self._stacks.clear()
        self._loops = self.loops_in(loops.current_stack())
        self._changes = self._watcher_of(self._seen.training)

    def _watcher_of(self, used: SeenLoader) -> ChangeWatcher | None:
        assert self._seen
        loader = used.loader()
        return None if loader is None else ChangeWatcher(used, loader, self._loops, self._seen.has_a_trainer)

    def _note_spawning(self, used: SeenLoader) -> None:
        if self._seen and used not in self._seen.against_spawning:
            self._seen.against_spawning[used] = self._top_level.against_spawning(used.loader())

    def _named(self) -> SeenLoader | None:
        option = self.script.loader
        return next((s for s in reversed(self.loaders.all) if option and s.is_named_by(option)), None)

    def _lacks_the_named(self) -> NoReturn:
        self.refuse(f"began to train with no --loader {self.script.loader}.{self.choices()}")

    def starting(self, used: SeenLoader, loader: internals.Loader) -> None:
        if self._seen and used is self._seen.training:
            if self._epochs_ended:
                self._end_unless_another_epoch_helps(used)
            else:
                self._timer.close_gap(used, self.devices)
                if len(used.gaps) > 1 and used.gaps[-1].learned and not self._seen.takes_one_batch_a_pass():
                    self.ending("")  # the script broke its epoch off
        self._timer.drop_gap(used)
        if self._seen and not is_being_built(loader):
            self._seen.first_pass.setdefault(used, used.iterations)
        super().starting(used, loader)

    def learning(self, learner: Any) -> None:
        super().learning(learner)
        if self.live and not self._seen:
            if not self.script.loader:
                self._choose(self.live, self.live, "which was live as the model learned")
            elif named := self._named():
                self._choose(named, self.live, "as --loader asks")
            else:
                self._lacks_the_named()
        is_an_optimizer = hasattr(learner, "param_groups")
        self._timer.updates.append(id(learner) if is_an_optimizer else None)
        if not self._seen:
            return
        training = self._seen.training
        if len(self._timer.updates) - self._updates_at_last_batch > _MOST_UPDATES_A_BATCH:
            self._timer.drop_gap(training)
            self.ending("")
        if is_an_optimizer and self._is_at_the_last_batch(self._seen, training.fetches_in_pass - 1):
            self.ending("")

    def fetching(self, used: SeenLoader, iterator: Any, fetch: Fetch) -> Any:
        if not self._seen:
            self._consider(used, iterator)
        self._timer.close_gap(used, self.devices)
        if not (self._changes and self._seen):
            return self._batch_of(used, iterator, fetch)
        with self._timer.off_the_clock():
            self._changes.batch_wanted(
                within_an_epoch=self._seen.training.fetches_in_pass > 0 and not self._epochs_ended
            )
        batch = self._batch_of(used, iterator, fetch)
        with self._timer.off_the_clock():
            self._changes.batch_made()
        return batch

    def _batch_of(self, used: SeenLoader, iterator: Any, fetch: Fetch) -> Any:
        if self._seen and used is self._seen.training:
            return self._training_batch(self._seen, iterator, fetch)
        if self._seen:
            self._note_spawning(used)
            self._epochs_read_after[used].add(self._epochs_ended)
            recent = used.gaps[-_VALIDATION_BATCHES:]
            if used.fetches_in_pass >= _VALIDATION_BATCHES and not any(gap.learned for gap in recent):
                self._seen.fed_at_will.add(used)
                raise PassCut
        return self._timer.fetch(used, fetch)

    def _consider(self, used: SeenLoader, iterator: Any) -> None:
        self._stacks[used], self._threads[used] = loops.current_stack(), threading.get_ident()
        self._iterator = weakref.ref(iterator)
        if not used.fetches_in_pass:
            self._built_by_first_batch[used] = len(self.loaders.all)
        named = self._named()
        if named and (named is used or not self.script.measures_step):
            self._choose(named, used, "as --loader asks")
        elif not self.script.measures_step and self._is_best_guess(used):
            if self.script.loader:
                self._lacks_the_named()
            self._choose(used, used, "a guess, since no step was run")

    def _is_best_guess(self, used: SeenLoader) -> bool:
        likely = [seen for seen in self.loaders.all if seen.looks_like_training()]
        return torch.is_grad_enabled() and (not likely or used in likely)

    def _training_batch(self, seen: Observations, iterator: Any, fetch: Fetch) -> Any:
        used = seen.training
        if self._epochs_ended:
            if used.fetches_in_pass:
                self._end_the_epoch(seen)
            self._end_unless_another_epoch_helps(used)
        elif self._peers.any(
            steps.is_enough(used.gaps) or self._is_at_the_last_batch(seen, used.fetches_in_pass)
        )[0]:
            self._end_the_epoch(seen)

        def in_step_with_other_ranks() -> Any:
            self._last_batch = batch = fetch()
            self._peers.any(True)  # or their loading would count as our step
            return batch

        self._updates_at_last_batch = len(self._timer.updates)
        try:
            # next(iter(loader)) would wait for its paused workers to exit
            return self._timer.fetch(
                used, in_step_with_other_ranks, iterator if used.fetches_in_pass else None
            )
        except StopIteration:
            self._end_the_epoch(seen)

    def _is_at_the_last_batch(self, seen: Observations, fetched: int) -> bool:
        """Of the epoch or of the run. A loop that counts its batches asks for none after it."""
        used, length = seen.training, seen.length
        in_the_epoch = min(filter(None, (used.length, length.batches)), default=math.inf)
        in_earlier_passes = used.fetches - used.fetches_in_pass
        return fetched + 1 >= min(in_the_epoch, (length.steps or math.inf) - in_earlier_passes)

    def _end_the_epoch(self, seen: Observations) -> NoReturn:
        if not self._epochs_ended:
            seen.step_gaps, self._first_epoch_ended = list(seen.training.gaps), time.monotonic()
        has_epochs = self.training_loop and (self.training_loop.depth > 1 or (seen.length.epochs or 0) > 1)
        is_last = self._epochs_ended + 1 >= (seen.length.epochs or 1)
        has_unread = any(not other.fetches for other in self.loaders.all)
        is_no_use = self.script.loader or seen.has_a_trainer or seen.length.steps or seen.is_replayed
        if is_no_use or not has_epochs or (is_last and not has_unread):
            self.ending("")
        self._epochs_ended += 1
        self.is_past_the_last_epoch = is_last
        self._timer.resume()
        self.stop_as_the_loop_ends()
        raise PassCut

    def _end_unless_another_epoch_helps(self, training: SeenLoader) -> None:
        """Further ones show how often the script validates."""
        assert self._seen
        self._seen.epochs_seen = self._epochs_ended
        is_known = any({1, 2} <= epochs for epochs in self._epochs_read_after.values())
        has_time = (
            time.monotonic() + training.gaps[-1].seconds < self._first_epoch_ended + _SHORT_EPOCHS_SECONDS
        )
        has_epochs = self._epochs_ended < _MOST_SHORT_EPOCHS and not self.is_past_the_last_epoch
        if is_known or not has_time or not has_epochs:
            self.ending("")

    def tick(self) -> None:
        self._timer.resume_if_overdue()
        if time.monotonic() > self._first_epoch_ended + _LONGEST_EPOCH_END:
            self.ending("")

    def failed(self, what: str) -> NoReturn:
        if self._epochs_ended:  # it may well be our doing
            self.ending("")
        super().failed(what)

    def ending(self, why: str) -> None:
        if not (seen := self._seen):
            return
        with self.leaving():
            if not seen.training.gaps:
                self._timer.close_gap(seen.training, self.devices)
            self._timer.resume()
            for used in self.loaders.all:
                self._note_spawning(used)
                is_training = used is seen.training
                if watcher := (is_training and self._changes) or self._watcher_of(used):
                    seen.changes[used] = watcher.finding(self.folder, is_training)
            seen.epochs_ended, seen.copy_seconds = (
                self._epochs_ended,
                copy_seconds(self._last_batch, self.devices),
            )
            found = seen.found(self.loaders.all, self.devices)
            self._caches.record(self.guard.files.journal, self._set_up_ended)
            self.send_last(found)
