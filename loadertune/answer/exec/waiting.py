"""Adds up how long training waits for the tuned loaders, and says so as an `exec` process ends."""

import multiprocessing.util
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass

from loadertune.answer.exec.matching import batch_size_of
from loadertune.answer.exec.messages import rank_and_world_size, say
from loadertune.answer.exec.plan import Plan, TunedLoader
from loadertune.answer.exec.timer import Tally, WaitTimer
from loadertune.trial.internals import Loader
from loadertune.units import counted, format_seconds


@dataclass
class _Total(Tally):
    """The waiting for one tuned loader so far."""

    overlap_seconds: float  # The tuning found the device busy with the last step for this long in each fetch.
    seconds: float = 0.0
    batches: int = 0

    def add_fetch(self, began: float, ended: float, has_batch: bool) -> None:
        """Adds the time of one `next(iterator)`, less the time for which the GPU was still busy anyway."""
        self.seconds += max(0.0, ended - began - self.overlap_seconds)
        if has_batch:
            self.batches += 1

    def add_start_or_stop(self, began: float, ended: float) -> None:
        self.seconds += ended - began


class WaitReport:
    """Prints one line at exit, with the measured waiting and the time that tuning is estimated to save."""

    def __init__(self, plan: Plan, recognise: Callable[[Loader], TunedLoader | None]) -> None:
        self._plan = plan
        self._recognise = recognise
        self._totals: dict[int, _Total] = {}  # The key is the id of a TunedLoader.
        self._left_alone: set[int] = set()  # These are ids of TunedLoaders too.
        self._reporting_pid: int | None = None
        self._is_first_rank = False
        # The thread that builds the first loader is taken to be the one that trains.
        self.timer = WaitTimer(self._total_of, threading.get_ident())

    def note_left_alone(self, tuned: TunedLoader) -> None:
        """Records that the user has been told why this loader was not changed, so the report need not."""
        self._left_alone.add(id(tuned))

    def _total_of(self, loader: Loader) -> _Total | None:
        """Returns the running total of waiting for a loader that begins an epoch, or None if not tuned.

        The first call in a process arranges for the report at exit. The first call for a loader warns if its
        batch size or the number of ranks differs from the tuning's.
        """
        rank, world_size = rank_and_world_size()
        if self._reporting_pid != os.getpid():
            self._reporting_pid = os.getpid()
            self._is_first_rank = rank == 0
            # A forked rank would not run an atexit function.
            multiprocessing.util.Finalize(None, self._report, exitpriority=0)

        tuned = self._recognise(loader)
        if tuned is None:
            return None
        if id(tuned) not in self._totals:
            self._totals[id(tuned)] = _Total(tuned.overlap_seconds)
            differences = " and ".join(_differences(tuned, loader, world_size))
            if differences:
                self._say(f"warning: the loader at {tuned.site.place} was tuned {differences}.")
        return self._totals[id(tuned)]

    def _report(self) -> None:
        """Prints how long training waited for data, or why that is not known."""
        training = self._plan.loaders[0]
        total = self._totals.get(id(training))
        if total is None and id(training) in self._left_alone:
            return
        if total is None:
            self._say(
                f"the loader that was tuned at {training.site.place} was not seen, and loaders that were not"
                " recognised were left as they are. After `apply`, train without exec. If the code or the"
                " dataset is another, tune again."
            )
            return
        if not total.batches:
            self._say("the training loader was recognised, but no wait for one of its batches was seen.")
            return

        line = f"training waited {format_seconds(total.seconds)} for {counted(total.batches, 'batch')}"
        other_seconds = sum(other.seconds for other in self._totals.values() if other is not total)
        if other_seconds:
            line += f", and {format_seconds(other_seconds)} for other loaders"
        saved_seconds = _estimated_saving(training, total.batches)
        if saved_seconds > 0:
            line += f". Untuned, the run would be an estimated {format_seconds(saved_seconds)} longer"
        self._say(f"{line}.")

    def _say(self, text: str) -> None:
        if self._is_first_rank:
            say(text)


def _estimated_saving(tuned: TunedLoader, batches: int) -> float:
    """Returns the seconds that the tuning expects its settings to save on this many batches, or 0 if unknown.

    The tuning's figures are all that loading adds to a run, including steps that workers slow down. So their
    difference is a length of the run, and neither compares with the waiting that is measured here.
    """
    if tuned.wait_seconds is None or tuned.old_wait_seconds is None:
        return 0.0
    return batches * (tuned.old_wait_seconds - tuned.wait_seconds)


def _differences(tuned: TunedLoader, loader: Loader, world_size: int) -> list[str]:
    """Returns how this run differs from the tuned one. Each phrase can follow "the loader was tuned"."""
    differences = []
    if tuned.ranks != world_size:
        differences.append(f"for {counted(tuned.ranks, 'rank')}, not {world_size}")
    batch_size = batch_size_of(loader)
    if tuned.batch_size and batch_size and batch_size != tuned.batch_size:
        differences.append(f"for batches of {tuned.batch_size}, not {batch_size}")
    return differences
