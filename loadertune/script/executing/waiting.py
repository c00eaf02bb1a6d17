"""Times how long training waits for its loaders, and says so as the process ends."""

import contextlib
import multiprocessing.util
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from loadertune.execution.trial_process import internals
from loadertune.execution.trial_process.internals import Loader
from loadertune.model.units import counted, format_seconds, printable
from loadertune.script.executing.matching import batch_size_of
from loadertune.script.executing.plan import Plan, TunedLoader


@dataclass
class _Tally:
    seconds: float = 0.0
    batches: int = 0


class Waiting:
    def __init__(self, plan: Plan, recognise: Callable[[Loader], TunedLoader | None]) -> None:
        self._plan, self._recognise = plan, recognise
        self._tallies: dict[int, _Tally] = {}  # by the id of a TunedLoader
        self._by_iterator: weakref.WeakKeyDictionary[Any, _Tally] = weakref.WeakKeyDictionary()
        self._thread = threading.get_ident()  # a thread that reads ahead keeps nobody waiting
        self._pid: int | None = None
        self._speaks = False

    def install(self) -> None:
        internals.hook_iterators(self._starting, self._fetching)
        loaders: Any = DataLoader
        start = loaders.__iter__

        def __iter__(loader: Loader) -> Any:
            began, iterator = time.perf_counter(), start(loader)
            if (tally := self._by_iterator.get(iterator)) and threading.get_ident() == self._thread:
                tally.seconds += time.perf_counter() - began
            return iterator

        loaders.__iter__ = __iter__

    def _starting(self, iterator: Any, loader: Loader) -> None:
        if torch.utils.data.get_worker_info():
            return
        rank, ranks = _rank()
        if self._pid != os.getpid():
            self._pid, self._speaks = os.getpid(), rank == 0
            multiprocessing.util.Finalize(None, self._report, exitpriority=0)  # atexit skips forked ranks
        if tuned := self._recognise(loader):
            if id(tuned) not in self._tallies and (differences := list(_differences(tuned, loader, ranks))):
                self._say(f"warning: the loader at {tuned.site.place} was tuned {' and '.join(differences)}.")
            self._by_iterator[iterator] = self._tallies.setdefault(id(tuned), _Tally())

    def _fetching(self, iterator: Any, fetch: Callable[[], Any]) -> Any:
        tally = self._by_iterator.get(iterator)
        if tally is None or threading.get_ident() != self._thread:
            return fetch()
        began = time.perf_counter()
        try:
            batch = fetch()
        finally:  # the last fetch of an epoch waits for the workers to end
            tally.seconds += time.perf_counter() - began
        tally.batches += 1
        return batch

    def _report(self) -> None:
        training, *others = self._plan.loaders
        tally = self._tallies.get(id(training))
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
        if rest := sum(self._tallies.get(id(other), _Tally()).seconds for other in others):
            line += f". Its other loaders took {format_seconds(rest)}"
        self._say(f"{line}.")

    def _say(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # the script may have closed it
            if self._speaks and sys.__stderr__:
                sys.stdout.flush()
                print(f"loadertune: {printable(text)}", file=sys.__stderr__, flush=True)


def _rank() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, ranks = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(ranks)) if rank.isdecimal() and ranks.isdecimal() else (0, 1)


def _differences(tuned: TunedLoader, loader: Loader, ranks: int) -> Iterator[str]:
    if tuned.ranks != ranks:
        yield f"for {counted(tuned.ranks, 'rank')}, not {ranks}"
    if tuned.batch_size and (size := batch_size_of(loader)) and size != tuned.batch_size:
        yield f"for batches of {tuned.batch_size}, not {size}"
