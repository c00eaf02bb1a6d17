"""Times how long training waits for its loaders, for both `exec` and `watch`.

Training waits in three calls, which are patched to read the clock:

1. `iter(loader)`, which starts the workers.
2. `next(iterator)`. The last call of an epoch gives no batch, but waits for the workers to end.
3. The iterator's `__del__`, which ends the workers after a loop was left early.

Only the training thread's time counts as waiting. A loader that is read inside another's dataset is part of
that other loader's time. Nothing here asks a GPU anything, since that would slow training down.
"""

import functools
import inspect
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from loadertune.trial import internals, patches
from loadertune.trial.internals import Loader


class Tally:
    """Receives the times of one loader. All times are readings of `time.perf_counter`."""

    def begin_epoch(self) -> None:
        """Is called as each pass over the loader begins, on any thread."""

    def begin_wait(self, began: float) -> None:
        """Is called as training starts to wait. `add_fetch` or `add_start_or_stop` ends that wait."""

    def add_fetch(self, began: float, ended: float, has_batch: bool) -> None:
        """Adds one call of `next` by the training thread."""

    def add_start_or_stop(self, began: float, ended: float) -> None:
        """Adds the time that the training thread took to begin an epoch, or to abandon one."""

    def add_background_fetch(self, began: float, ended: float, has_batch: bool) -> None:
        """Adds one call of `next` by another thread, which reads ahead while training goes on."""


def classes_that_start_workers(loader: Loader) -> list[type]:
    """Returns DataLoader, and each class of this loader whose `__iter__` starts workers without it.

    Each of those `__iter__` methods must be patched, to see every epoch begin.
    """
    classes = []
    for loader_class in type(loader).__mro__:
        method = vars(loader_class).get("__iter__")
        if method is not None and internals.starts_iterators(inspect.unwrap(method)):
            classes.append(loader_class)
    return classes


class WaitTimer:
    """Patches torch, and gives each loader's times to the tally that `tally_of` returns for it.

    A loader for which `tally_of` returns None is not timed.
    """

    def __init__(self, tally_of: Callable[[Loader], Tally | None], training_thread: int) -> None:
        self._tally_of = tally_of
        self._training_thread = training_thread
        self._tallies: weakref.WeakKeyDictionary[Any, Tally] = weakref.WeakKeyDictionary()  # By iterator.
        self._is_waiting = False
        self._patched_classes: set[type] = set()
        self._undos: list[patches.Undo] = []

    def install(self) -> None:
        """Patches DataLoader and its iterators, so that starting an epoch and fetching a batch are timed."""
        self._undos.append(internals.hook_iterators(self._epoch_starting, self._fetch))
        self._time_iter(DataLoader)
        if hasattr(os, "register_at_fork"):
            # A forked child must not add to its parent's tallies as it drops the iterators that it inherits.
            os.register_at_fork(after_in_child=self._tallies.clear)

    def uninstall(self) -> None:
        while self._undos:
            undo = self._undos.pop()
            undo()

    def follow_subclass(self, loader: Loader) -> None:
        """Also times this loader's `__iter__` if that does not call DataLoader's, as torchdata's does not."""
        for loader_class in classes_that_start_workers(loader):
            if loader_class not in self._patched_classes:
                self._time_iter(loader_class)

    def _is_new_wait(self) -> bool:
        """Returns True if this is the training thread, and it is not inside a call that is being timed.

        A loader that is read inside another's dataset would otherwise be counted twice.
        """
        return threading.get_ident() == self._training_thread and not self._is_waiting

    def _tally_outside_workers(self, loader: Loader) -> Tally | None:
        """Returns the object that adds up this loader's waits, or None in a worker or for an untimed one."""
        if torch.utils.data.get_worker_info():
            return None
        return self._tally_of(loader)

    def _time_iter(self, loader_class: Any) -> None:
        """Patches the class's `__iter__`, to time how long training waits for an epoch to start."""
        original = loader_class.__iter__

        @functools.wraps(original)
        def __iter__(loader: Loader) -> Any:
            tally = self._tally_outside_workers(loader)
            return self._start_or_stop(tally, functools.partial(original, loader))

        self._patched_classes.add(loader_class)
        self._undos.append(patches.replace(loader_class, "__iter__", __iter__, "to time each epoch's start"))

    def _time_del(self, iterator_class: Any) -> None:
        """Patches the iterator's `__del__`, to time the workers' shutdown after a loop was left early."""
        original = iterator_class.__del__
        is_finalizing = sys.is_finalizing

        def __del__(iterator: Any) -> None:
            if is_finalizing():  # Python may have cleared this module's variables by now.
                original(iterator)
                return
            self._start_or_stop(self._tallies.get(iterator), functools.partial(original, iterator))

        self._patched_classes.add(iterator_class)
        self._undos.append(patches.replace(iterator_class, "__del__", __del__, "to time the end of workers"))

    def _epoch_starting(self, iterator: Any, loader: Loader) -> None:
        """Records which loader this iterator's waits count for, and tells its tally that an epoch begins."""
        tally = self._tally_outside_workers(loader)
        if tally is None:
            return
        self._tallies[iterator] = tally
        tally.begin_epoch()
        iterator_class = type(iterator)
        if hasattr(iterator_class, "__del__") and iterator_class not in self._patched_classes:
            self._time_del(iterator_class)

    def _start_or_stop(self, tally: Tally | None, call: Callable[[], Any]) -> Any:
        """Makes a call that starts or stops workers, and adds its time to the loader's waiting in `tally`."""
        if tally is None or not self._is_new_wait():
            return call()
        began = time.perf_counter()
        try:
            self._is_waiting = True
            tally.begin_wait(began)
            return call()
        finally:
            self._is_waiting = False
            tally.add_start_or_stop(began, time.perf_counter())

    def _fetch(self, iterator: Any, fetch: Callable[[], Any]) -> Any:
        """Returns the next batch, and adds the time that it took to the waiting recorded for its loader."""
        tally = self._tallies.get(iterator)
        if tally is None:
            return fetch()
        if threading.get_ident() != self._training_thread:
            return _fetch_in_the_background(tally, fetch)
        if self._is_waiting:
            return fetch()

        has_batch = False
        began = time.perf_counter()
        try:
            self._is_waiting = True
            tally.begin_wait(began)
            batch = fetch()
            has_batch = True
            return batch
        finally:
            self._is_waiting = False
            tally.add_fetch(began, time.perf_counter(), has_batch)


def _fetch_in_the_background(tally: Tally, fetch: Callable[[], Any]) -> Any:
    """Returns the next batch for a thread that reads ahead, and records its time apart from the waiting."""
    has_batch = False
    began = time.perf_counter()
    try:
        batch = fetch()
        has_batch = True
        return batch
    finally:
        tally.add_background_fetch(began, time.perf_counter(), has_batch)
