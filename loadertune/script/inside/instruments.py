"""The listeners that watch a script's first run, whatever its phase, and the answer that they add up to."""

import time
from typing import Any

from loadertune.protocol.found import FoundLoaders
from loadertune.script.inside import loops, source
from loadertune.script.inside.changes.sample_reads import SampleReads
from loadertune.script.inside.changes.watcher import ChangeWatcher
from loadertune.script.inside.devices import copy_seconds
from loadertune.script.inside.flags import flags_of
from loadertune.script.inside.listener import Listener
from loadertune.script.inside.loaders import SeenLoader
from loadertune.script.inside.observations import Observations
from loadertune.script.inside.runner import ScriptRunner
from loadertune.script.inside.set_up_notes import SetUpNotes
from loadertune.script.inside.step_timer import StepTimer


class Instruments:
    def __init__(self, runner: ScriptRunner, notes: SetUpNotes) -> None:
        self.timer = StepTimer(runner.events.progress)
        self.last_training_batch: Any = None
        self._events = runner.events
        self._journal = runner.guard.files.journal
        self._top_level = notes.top_level
        self._caches = notes.caches
        self._parsers = notes.parsers
        self._stack_at_the_step: loops.Stack = []
        self._loops_around_the_step: list[loops.Loop] = []
        self._training_changes: ChangeWatcher | None = None
        self._set_up_ended = 0.0  # This is on `time.time()`, to be compared with the times of files.

    def install(self) -> None:
        self._events.add(self.timer)

    def end_the_set_up(self, seen: Observations) -> None:
        self._set_up_ended = time.time()
        self._events.discard(self._top_level)
        self.note_spawning(seen, seen.training)
        with self.timer.off_the_clock():
            seen.flags = flags_of(self._parsers, seen.script.arguments)

    def note_spawning(self, seen: Observations, used: SeenLoader) -> None:
        """Notes whether this loader could spawn its workers, unless that is known already."""
        if used not in seen.against_spawning:
            seen.against_spawning[used] = self._top_level.against_spawning(used.loader())

    def watch_the_dataset(self, seen: Observations) -> None:
        """Begins to look for changes that the script makes to its training dataset."""
        stack = loops.current_stack()
        self._stack_at_the_step = [(frame, line) for frame, line in stack if source.is_theirs(frame)]
        self._loops_around_the_step = self._events.progress.loops_in(stack)
        self._training_changes = self._change_watcher(seen, seen.training)
        if self._training_changes:
            self._events.add(_ChangeListener(self._training_changes, self.timer, seen))

    def _change_watcher(self, seen: Observations, used: SeenLoader) -> ChangeWatcher | None:
        loader = used.loader()
        if loader is None:
            return None
        return ChangeWatcher(used, loader, self._loops_around_the_step, seen.framework_runs_loop)

    def found(self, seen: Observations) -> FoundLoaders:
        """Takes the last readings, once the script has been stopped."""
        loaders = self._events.loaders.all
        devices = self._events.progress.devices
        if not seen.training.gaps:
            self.timer.close_gap(seen.training)
        self.timer.resume_workers()

        for used in loaders:
            self.note_spawning(seen, used)
            is_training = used is seen.training
            if is_training and self._training_changes:
                watcher: ChangeWatcher | None = self._training_changes
            else:
                watcher = self._change_watcher(seen, used)  # It has only the script's source to go by.
            if watcher:
                spares_own_workers = not seen.script.is_checked
                seen.changes[used] = watcher.finding(self._events.folder, is_training, spares_own_workers)
                reads = SampleReads(
                    watcher.state, self._stack_at_the_step, seen.framework_runs_loop, self._events.folder
                )
                others = [other for other in loaders if other is not used]
                seen.own_reads[used] = reads.around(used, is_training, others)

        seen.copy_seconds = copy_seconds(self.last_training_batch, devices)
        found = seen.found(loaders, devices)
        self._caches.record(self._journal, self._set_up_ended)
        return found


class _ChangeListener(Listener):
    """Has the training dataset compared before and after every fetch, without adding to the step's time."""

    def __init__(self, watcher: ChangeWatcher, timer: StepTimer, seen: Observations) -> None:
        self._watcher = watcher
        self._timer = timer
        self._seen = seen

    def batch_wanted(self, used: SeenLoader, iterator: Any) -> None:
        is_within_the_first_epoch = self._seen.training.fetches_in_pass > 0 and not self._seen.epochs_ended
        with self._timer.off_the_clock():
            self._watcher.batch_wanted(within_an_epoch=is_within_the_first_epoch)

    def learning(self, learner: Any) -> None:
        self._watcher.learning(learner)

    def batch_made(self, used: SeenLoader) -> None:
        with self._timer.off_the_clock():
            self._watcher.batch_made()
