"""Holds the listeners that measure a script's first run in every phase, and builds the answer from them."""

import time
from dataclasses import dataclass, replace
from typing import Any

from loadertune.protocol.found import FoundLoaders
from loadertune.protocol.messages import UserError
from loadertune.script.inside import loops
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
    """The script's stack and loops during a step with one loader, and the watcher of its dataset."""

    stack: loops.Stack
    around: list[loops.Loop]
    watcher: ChangeWatcher | None = None
    listener: Listener | None = None


class Instruments:
    """The step timer, the watch over ranks, and the watchers of datasets, which all phases share."""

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
        """Start to time steps and the ends of epochs, and to watch the other ranks."""
        self._events.undo_at_uninstall(self._epoch_ends.install())
        self._events.add(self.timer, self.ranks, self._epoch_ends)

    def end_the_set_up(self, observed: Observations) -> None:
        """Record what the script's set-up, which is all that it does before its main loop, has shown.

        That is when it ended, whether workers can be spawned, and which command-line flags seem to set
        DataLoader keywords.
        """
        self.note_the_end_of_the_set_up(self._set_up_ended or time.time())
        self._events.discard(self._top_level)
        self._epoch_ends.training = observed.training if observed.learns else None
        self.note_spawning(observed, observed.training)
        with self.timer.off_the_clock():
            observed.flags = flags_of(self._parsers, observed.script.arguments)

    def note_the_end_of_the_set_up(self, moment: float) -> None:
        """Record the `time.time()` at which the script finished preparing and began its main loop.

        Files written before that may be caches, such as preprocessed data, which later runs can reuse.
        """
        self._set_up_ended = moment

    def note_spawning(self, observed: Observations, seen_loader: SeenLoader) -> None:
        """Record any reason why this loader's workers cannot use spawn or forkserver, once per loader."""
        if seen_loader not in observed.against_spawning:
            observed.against_spawning[seen_loader] = self._top_level.against_spawning(seen_loader.loader())

    def watch_the_dataset(self, observed: Observations) -> None:
        """Begin to look for changes that the script makes to the dataset of the loop that it is in.

        Workers have their own copies of the dataset, so such a change rules some settings out.
        """
        stack = loops.current_stack()
        users_stack = loops.users_part_of(stack)
        watched = _Watched(users_stack, self._events.progress.loops_in(stack))
        self._watched[observed.training] = watched
        watched.watcher = _change_watcher(observed, observed.training, watched.around)
        if watched.watcher:
            watched.listener = _ChangeListener(watched.watcher, self.timer, observed)
            self._events.add(watched.listener)

    def forget_the_passes_so_far(self) -> None:
        """Drop what was recorded about the passes before training, which were only part of the set-up.

        Their frames and batches would keep the script's objects alive.
        """
        for watched in self._watched.values():
            if watched.listener:
                self._events.discard(watched.listener)
        self._watched.clear()
        self.last_batches.clear()

    def answer(self, observed: Observations) -> FoundLoaders | UserError:
        """Return the loaders to tune, now that the script has been stopped.

        This waits until every rank has found its own, and returns an error if one never will.
        """
        self._epoch_ends.close()
        self.timer.resume_workers()
        error = self.ranks.wait_until_all_can_answer()
        if error:
            return error
        return self._found(observed)

    def _found(self, observed: Observations) -> FoundLoaders:
        """Take the last measurements of the stopped script, and return the loaders to tune."""
        loaders = self._events.loaders.all
        devices = self._events.progress.devices
        if not observed.training.timings:
            self.timer.finish_timing(observed.training)

        for seen_loader in loaders:
            self.note_spawning(observed, seen_loader)
            self._note_uses_of_the_dataset(observed, seen_loader)
        for job in (observed, *observed.further_jobs):
            last_batch = self.last_batches.get(job.training)
            job.copy_seconds = copy_seconds(last_batch, devices)

        found = observed.found(loaders, devices)
        epoch_ends = self._epoch_ends.take(found.training.step.seconds)
        self._caches.record(self._journal, self._set_up_ended)
        return replace(found, epoch_ends=epoch_ends)

    def _note_uses_of_the_dataset(self, observed: Observations, seen_loader: SeenLoader) -> None:
        """Record whether the script changes this loader's dataset, and whether it reads samples by itself.

        Workers would miss a change, and forked workers would inherit any file that a read has opened.
        """
        folder = self._events.folder
        is_training = seen_loader is observed.training or seen_loader in self._watched
        watched = self._watched.get(seen_loader)
        if watched is None:
            # This loader was not watched, so we search the source of the training loop instead.
            main = self._watched.get(observed.training) or _Watched([], [])
            watched = _Watched(main.stack, main.around)
        watcher = watched.watcher or _change_watcher(observed, seen_loader, watched.around)
        if watcher is None:
            return

        spares_own_workers = not observed.script.is_checked
        observed.changes[seen_loader] = watcher.finding(folder, is_training, spares_own_workers)
        reads = SampleReads(watcher.state, watched.stack, observed.framework_runs_loop, folder)
        others = [other for other in self._events.loaders.all if other is not seen_loader]
        observed.own_reads[seen_loader] = reads.around(seen_loader, is_training, others)


def _change_watcher(
    observed: Observations, seen_loader: SeenLoader, around: list[loops.Loop]
) -> ChangeWatcher | None:
    """Return a watcher of changes to this loader's dataset, or None if the script has dropped the loader."""
    loader = seen_loader.loader()
    if loader is None:
        return None
    return ChangeWatcher(seen_loader, loader, around, observed.framework_runs_loop)


class _ChangeListener(Listener):
    """Calls a ChangeWatcher before and after every fetch, and keeps that work out of the step's time."""

    def __init__(self, watcher: ChangeWatcher, timer: StepTimer, observed: Observations) -> None:
        self._watcher = watcher
        self._timer = timer
        self._observed = observed

    def batch_wanted(self, seen_loader: SeenLoader, iterator: Any) -> None:
        """Look for changes that the script has made to the dataset during the step that has just ended."""
        is_within_the_first_epoch = (
            self._observed.training.fetches_in_pass > 0 and not self._observed.epochs_ended
        )
        with self._timer.off_the_clock():
            self._watcher.batch_wanted(within_an_epoch=is_within_the_first_epoch)

    def learning(self, optimizer_or_loss: Any) -> None:
        self._watcher.learning(optimizer_or_loss)

    def batch_made(self, seen_loader: SeenLoader) -> None:
        """Look for changes that the dataset has made to itself while it loaded this batch."""
        with self._timer.off_the_clock():
            self._watcher.batch_made()
