"""The listeners that watch a script's first run, whatever its phase, and the answer that they add up to."""

import time
from dataclasses import dataclass, replace
from typing import Any

from loadertune.protocol.found import FoundLoaders
from loadertune.protocol.messages import UserError
from loadertune.script.inside import loops, source
from loadertune.script.inside.changes.sample_reads import SampleReads
from loadertune.script.inside.changes.watcher import ChangeWatcher
from loadertune.script.inside.devices import copy_seconds
from loadertune.script.inside.epoch_ends import EpochEnds
from loadertune.script.inside.flags import flags_of
from loadertune.script.inside.listener import Listener
from loadertune.script.inside.loaders import SeenLoader
from loadertune.script.inside.observations import Observations
from loadertune.script.inside.ranks import RankWatch
from loadertune.script.inside.runner import ScriptRunner
from loadertune.script.inside.set_up_notes import SetUpNotes
from loadertune.script.inside.step_timer import StepTimer


@dataclass
class _Watched:
    """Where the script was as it took a step with one loader, and what watches that loader's dataset."""

    stack: loops.Stack
    around: list[loops.Loop]
    watcher: ChangeWatcher | None = None
    listener: Listener | None = None


class Instruments:
    def __init__(self, runner: ScriptRunner, notes: SetUpNotes) -> None:
        self.timer = StepTimer(runner.events.progress)
        self.ranks = RankWatch(runner)
        self._epoch_ends = EpochEnds()
        self.last_batches: dict[SeenLoader, Any] = {}
        self._events = runner.events
        self._journal = runner.guard.files.journal
        self._top_level = notes.top_level
        self._caches = notes.caches
        self._parsers = notes.parsers
        self._watched: dict[SeenLoader, _Watched] = {}
        self._set_up_ended = 0.0  # This is on `time.time()`, to be compared with the times of files.

    def install(self) -> None:
        self._events.undo_with_the_rest(self._epoch_ends.install())
        self._events.add(self.timer, self.ranks, self._epoch_ends)

    def end_the_set_up(self, seen: Observations) -> None:
        self.note_the_end_of_the_set_up(self._set_up_ended or time.time())
        self._events.discard(self._top_level)
        self._epoch_ends.training = seen.training if seen.learns else None
        self.note_spawning(seen, seen.training)
        with self.timer.off_the_clock():
            seen.flags = flags_of(self._parsers, seen.script.arguments)

    def note_the_end_of_the_set_up(self, moment: float) -> None:
        """What the script has written since is no cache that a later run may start from."""
        self._set_up_ended = moment

    def note_spawning(self, seen: Observations, used: SeenLoader) -> None:
        """Notes whether this loader could spawn its workers, unless that is known already."""
        if used not in seen.against_spawning:
            seen.against_spawning[used] = self._top_level.against_spawning(used.loader())

    def watch_the_dataset(self, seen: Observations) -> None:
        """Begins to look for changes that the script makes to the dataset of the loop that it is in."""
        stack = loops.current_stack()
        their_stack = [(frame, line) for frame, line in stack if source.is_theirs(frame)]
        watched = _Watched(their_stack, self._events.progress.loops_in(stack))
        self._watched[seen.training] = watched
        watched.watcher = _change_watcher(seen, seen.training, watched.around)
        if watched.watcher:
            watched.listener = _ChangeListener(watched.watcher, self.timer, seen)
            self._events.add(watched.listener)

    def forget_the_passes_so_far(self) -> None:
        """They were only part of the set-up, and their frames would keep the script's objects alive."""
        for watched in self._watched.values():
            if watched.listener:
                self._events.discard(watched.listener)
        self._watched.clear()
        self.last_batches.clear()

    def answer(self, seen: Observations) -> FoundLoaders | UserError:
        self._epoch_ends.close()
        self.timer.resume_workers()
        return self.ranks.objection_to_an_answer() or self._found(seen)

    def _found(self, seen: Observations) -> FoundLoaders:
        """Takes the last readings, once the script has been stopped."""
        loaders = self._events.loaders.all
        devices = self._events.progress.devices
        if not seen.training.gaps:
            self.timer.close_gap(seen.training)

        main = self._watched.get(seen.training) or _Watched([], [])
        for used in loaders:
            self.note_spawning(seen, used)
            is_training = used is seen.training or used in self._watched
            watched = self._watched.get(used) or _Watched(main.stack, main.around)
            # A loader that was not watched has only the script's source to go by.
            watcher = watched.watcher or _change_watcher(seen, used, watched.around)
            if watcher:
                spares_own_workers = not seen.script.is_checked
                seen.changes[used] = watcher.finding(self._events.folder, is_training, spares_own_workers)
                reads = SampleReads(
                    watcher.state, watched.stack, seen.framework_runs_loop, self._events.folder
                )
                others = [other for other in loaders if other is not used]
                seen.own_reads[used] = reads.around(used, is_training, others)

        for job in (seen, *seen.further_jobs):
            job.copy_seconds = copy_seconds(self.last_batches.get(job.training), devices)
        found = seen.found(loaders, devices)
        found = replace(found, epoch_ends=self._epoch_ends.take(found.training.step.seconds))
        self._caches.record(self._journal, self._set_up_ended)
        return found


def _change_watcher(seen: Observations, used: SeenLoader, around: list[loops.Loop]) -> ChangeWatcher | None:
    loader = used.loader()
    if loader is None:
        return None
    return ChangeWatcher(used, loader, around, seen.framework_runs_loop)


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
