"""Runs inside each training process under `watch`, and records how long it waits for each loader.

A failure to record, such as a full disk, must never stop the training. The loader then goes unreported.
"""

import logging
import multiprocessing
import os
import sys
import threading
import time
from typing import Any

import torch

from loadertune.answer.exec import entry
from loadertune.answer.exec.messages import rank_and_world_size, say_once
from loadertune.answer.exec.timer import Tally, WaitTimer
from loadertune.answer.watch import records
from loadertune.answer.watch.identity import Origin, Origins
from loadertune.answer.watch.records import MOST_READINGS, Counters, Description, Identity, WatchPlan
from loadertune.trial import internals
from loadertune.trial.internals import Loader

logger = logging.getLogger(__name__)

# Each recorded loader keeps one file open. Those beyond this number share one record.
_MOST_LOADERS = 32
_OTHER_LOADERS = Origin(Identity("other lines", "any dataset", is_shuffled=False), is_built_directly=False)
_FIRST_READING_INTERVAL = 0.01


class CountingTally(Tally):
    """Adds one loader's times to its counters.

    To show how the waiting changed over the run, it takes a reading of the total at regular moments. When it
    has no room for another reading, it drops every second one and doubles the interval.
    """

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._is_first_fetch = True
        self._has_reached_an_end = False  # True once an epoch has been read to its end.
        self._reading_interval = _FIRST_READING_INTERVAL
        self._next_reading_at = 0.0
        counters.first_used_at = time.perf_counter()

    def begin_epoch(self) -> None:
        """Counts a new pass over the loader. As the second begins, it saves the totals of the first.

        `background_batches` are those that a thread other than the training thread fetched, to read ahead.
        """
        counters = self._counters
        self._is_first_fetch = True
        batches_so_far = counters.batches + counters.background_batches
        has_had_an_epoch = batches_so_far > 1 or self._has_reached_an_end
        if not has_had_an_epoch:
            # A script may look at one batch before it trains. That look counts as part of the first epoch.
            counters.epochs = 1
            return
        counters.epochs += 1
        if not counters.first_epoch_batches:
            counters.first_epoch_seconds = counters.seconds
            counters.first_epoch_batches = counters.batches

    def begin_wait(self, began: float) -> None:
        """Notes that training has begun to wait, so that the wait counts even if the process is killed."""
        self._counters.waiting_since = began

    def add_fetch(self, began: float, ended: float, has_batch: bool) -> None:
        """Adds the time that the training thread spent in one call of `next` on the loader's iterator.

        `has_batch` is False for the call that ends an epoch. That call and an epoch's first also count as
        `boundary_seconds`, since they include stopping and starting the workers.
        """
        if has_batch:
            self._counters.batches += 1
        else:
            self._has_reached_an_end = True
        if self._is_first_fetch or not has_batch:
            self._is_first_fetch = False
            self._counters.boundary_seconds += ended - began
        self._end_wait(began, ended)

    def add_start_or_stop(self, began: float, ended: float) -> None:
        """Adds the time that the training thread took to begin an epoch, or to abandon one, as waiting."""
        self._counters.boundary_seconds += ended - began
        self._end_wait(began, ended)

    def add_background_fetch(self, began: float, ended: float, has_batch: bool) -> None:
        """Adds one call of `next` by a thread that reads ahead while training goes on.

        Training need not be waiting meanwhile, so its time and its batch are counted apart from the waiting.
        `has_batch` is False for the call that ends an epoch.
        """
        counters = self._counters
        counters.background_seconds += ended - began
        counters.last_used_at = ended
        if has_batch:
            counters.background_batches += 1
        else:
            self._has_reached_an_end = True

    def _end_wait(self, began: float, ended: float) -> None:
        """Adds a finished wait to the total, and now and then saves that total to show the trend."""
        counters = self._counters
        counters.waiting_since = 0.0
        counters.seconds += ended - began
        counters.last_used_at = ended
        if ended >= self._next_reading_at:
            self._add_reading(ended)

    def _add_reading(self, moment: float) -> None:
        """Saves the total waiting up to this moment, so that the report can show how it changed over the run.

        The arrays have a fixed size. When they are full, every second entry is dropped, and entries come less
        often.
        """
        counters = self._counters
        if counters.readings == MOST_READINGS:
            half = MOST_READINGS // 2
            counters.reading_moments[:half] = counters.reading_moments[1::2]
            counters.reading_seconds[:half] = counters.reading_seconds[1::2]
            counters.readings = half
            self._reading_interval = (moment - counters.first_used_at) / half
        counters.reading_moments[counters.readings] = moment
        counters.reading_seconds[counters.readings] = counters.seconds
        counters.readings += 1
        counters.may_use_a_gpu = _may_use_a_gpu()
        self._next_reading_at = moment + self._reading_interval


def _may_use_a_gpu() -> bool:
    """Returns True if this process may have given work to a GPU. It asks in ways that start no device.

    The report then warns that the GPU may have been busy while the training thread waited.
    """
    for name in ("cuda", "xpu"):
        backend = getattr(torch, name, None)
        if backend is not None and backend.is_initialized():
            return True
    return bool(torch.backends.mps.is_built())  # MPS has no harmless way to ask whether it is in use.


class Recorder:
    """Keeps this process's waiting times, for each source line that builds loaders of one kind."""

    def __init__(self, plan: WatchPlan) -> None:
        self._plan = plan
        self._origins = Origins(plan.project)
        self._tallies: dict[Identity, CountingTally] = {}
        self._pid = os.getpid()
        self.timer = WaitTimer(self._tally_of, threading.main_thread().ident or 0)

    def built(self, loader: Loader) -> None:
        """Notes where a new loader comes from, while the line that builds it is still on the stack."""
        try:
            self._origins.of(loader)
            self.timer.follow_subclass(loader)
        except Exception as error:
            _warn_of(error)

    def _tally_of(self, loader: Loader) -> Tally | None:
        """Returns the object that adds up this loader's waiting, or None if the loader is not to be timed.

        Loaders share one if they have the same source line, dataset class and shuffling. Each keeps a file
        open, so beyond a limit all further loaders share one too.
        """
        if internals.is_importing_the_main_module():
            return None  # A spawned worker runs the script's top level before it knows that it is a worker.
        if self._pid != os.getpid():  # A forked rank needs files of its own.
            self._pid = os.getpid()
            self._tallies = {}
        try:
            origin = self._origins.of(loader)
            if origin.identity not in self._tallies and len(self._tallies) >= _MOST_LOADERS:
                origin = _OTHER_LOADERS
            if origin.identity not in self._tallies:
                self._tallies[origin.identity] = self._new_tally(loader, origin)
        except Exception as error:
            _warn_of(error)
            return None
        return self._tallies[origin.identity]

    def _new_tally(self, loader: Loader, origin: Origin) -> CountingTally:
        """Creates this process's file for a loader's waiting times, and returns what adds to it."""
        rank, world_size = rank_and_world_size()
        description = Description(
            identity=origin.identity,
            is_built_directly=origin.is_built_directly,
            workers=int(loader.num_workers),
            pid=os.getpid(),
            rank=rank,
            world_size=world_size,
            is_multiprocessing_child=multiprocessing.parent_process() is not None,
            python_arguments=sys.orig_argv[1:],
        )
        logger.debug("Rank %s begins to time the loader at %s.", rank, origin.identity.place)
        return CountingTally(records.create(self._plan.folder, description))


def _warn_of(error: Exception) -> None:
    reason = getattr(error, "strerror", None) or str(error)
    say_once(f"warning: a loader cannot be watched, and is left out of the report: {reason}")


def start(plan_fields: dict[str, Any]) -> Recorder:
    """Patches torch for `watch`. sitecustomize.py calls this once in each process that uses a DataLoader."""
    plan = WatchPlan(**plan_fields)
    entry.set_up_logging(plan.debug)
    recorder = Recorder(plan)
    recorder.timer.install()
    return recorder
