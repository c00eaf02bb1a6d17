"""Times how long training waits for its loaders, and says so as the process ends."""

import multiprocessing.util
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from loadertune.answer.exec.matching import batch_size_of
from loadertune.answer.exec.plan import Plan, TunedLoader
from loadertune.answer.exec.voice import rank_and_ranks, say
from loadertune.trial import internals, patches
from loadertune.trial.internals import Loader
from loadertune.units import counted, format_seconds


@dataclass
class _Tally:
    overlap_seconds: float = 0.0
    seconds: float = 0.0
    batches: int = 0

    def add_fetch(self, seconds: float) -> None:
        """A device that still works on the last step is not waiting. Asking it would slow training down."""
        self.seconds += max(0.0, seconds - self.overlap_seconds)


class Waiting:
    def __init__(self, plan: Plan, recognise: Callable[[Loader], TunedLoader | None]) -> None:
        self._plan = plan
        self._recognise = recognise
        self._tallies: dict[int, _Tally] = {}  # The key is the id of a TunedLoader.
        self._by_iterator: weakref.WeakKeyDictionary[Any, _Tally] = weakref.WeakKeyDictionary()
        self._thread = threading.get_ident()  # Another thread, which reads ahead, keeps nobody waiting.
        self._pid: int | None = None
        self._speaks = False
        self.left_alone: set[int] = (
            set()
        )  # The ids of the TunedLoaders for which `exec` has said that it did so.

    def install(self) -> None:
        internals.hook_iterators(self._starting, self._fetching)
        original_iter = DataLoader.__iter__

        def __iter__(loader: Loader) -> Any:
            began = time.perf_counter()
            iterator = original_iter(loader)
            tally = self._by_iterator.get(iterator)
            if tally and threading.get_ident() == self._thread:
                tally.seconds += time.perf_counter() - began
            return iterator

        patches.replace(DataLoader, "__iter__", __iter__, "to time the start of each epoch")

    def _starting(self, iterator: Any, loader: Loader) -> None:
        if torch.utils.data.get_worker_info():
            return
        rank, ranks = rank_and_ranks()
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self._speaks = rank == 0
            # A forked rank would not run an atexit function.
            multiprocessing.util.Finalize(None, self._report, exitpriority=0)
        tuned = self._recognise(loader)
        if tuned is None:
            return
        if id(tuned) not in self._tallies:
            self._tallies[id(tuned)] = _Tally(tuned.overlap_seconds)
            differences = " and ".join(_differences(tuned, loader, ranks))
            if differences:
                self._say(f"warning: the loader at {tuned.site.place} was tuned {differences}.")
        self._by_iterator[iterator] = self._tallies[id(tuned)]

    def _fetching(self, iterator: Any, fetch: Callable[[], Any]) -> Any:
        tally = self._by_iterator.get(iterator)
        if tally is None or threading.get_ident() != self._thread:
            return fetch()
        began = time.perf_counter()
        try:
            batch = fetch()
        finally:  # The last fetch of an epoch has no batch, but waits for the workers to end.
            tally.add_fetch(time.perf_counter() - began)
        tally.batches += 1
        return batch

    def _report(self) -> None:
        training, *others = self._plan.loaders
        tally = self._tallies.get(id(training))
        if tally is None and id(training) in self.left_alone:
            return
        if tally is None:
            self._say(
                f"the loader that was tuned at {training.site.place} was not seen, and loaders that were not"
                " recognised were left as they are. After `apply`, train without exec. If the code or the"
                " dataset is another, tune again."
            )
            return
        if not tally.batches:
            self._say("the training loader was recognised, but no wait for one of its batches was seen.")
            return
        line = f"training waited {format_seconds(tally.seconds)} for {counted(tally.batches, 'batch')}"
        if training.wait_seconds is not None:
            line += f"; projected {format_seconds(tally.batches * training.wait_seconds)}"
        if training.old_wait_seconds is not None:
            line += f", untuned {format_seconds(tally.batches * training.old_wait_seconds)}"
        rest = sum(self._tallies.get(id(other), _Tally()).seconds for other in others)
        if rest:
            line += f". Its other loaders took {format_seconds(rest)}"
        self._say(f"{line}.")

    def _say(self, text: str) -> None:
        if self._speaks:
            say(text)


def _differences(tuned: TunedLoader, loader: Loader, ranks: int) -> Iterator[str]:
    if tuned.ranks != ranks:
        yield f"for {counted(tuned.ranks, 'rank')}, not {ranks}"
    size = batch_size_of(loader)
    if tuned.batch_size and size and size != tuned.batch_size:
        yield f"for batches of {tuned.batch_size}, not {size}"
