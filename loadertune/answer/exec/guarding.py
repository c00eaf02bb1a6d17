"""Makes sure that workers which `exec` has added serve the same data as the script's own settings would.

Each worker has a copy of the dataset. The tuning saw only the start of one run, so another flag or a later
epoch may change the dataset, and a worker would go on with its older copy. The guard therefore looks for
changes as training goes:

- Before an epoch, it restarts persistent workers whose copies are out of date.
- Before a batch, if the script had no workers, a change makes this process read the rest of the epoch itself.
  That is called a takeover.
- Where that is not enough, the loader gets the script's own settings back. That happens if it has gained
  code that was not checked, if its workers must not restart, or if it needs a second takeover.
"""

import functools
import logging
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader

from loadertune.answer.exec import matching
from loadertune.answer.exec.changes import DatasetBaseline
from loadertune.answer.exec.messages import say_once
from loadertune.answer.exec.plan import TunedLoader
from loadertune.answer.exec.timer import classes_that_start_workers
from loadertune.results import SampleCode
from loadertune.script.inside.sample_code import SampleCodeReader
from loadertune.trial import internals, patches
from loadertune.trial.internals import Loader

logger = logging.getLogger(__name__)

# Within epochs, the search for changes in place may take this long, plus this share of the training time.
_FREE_SEARCH_SECONDS = 1.0
_SEARCH_SHARE = 0.01
# A loader that needs more takeovers than this gets its own settings back.
_MOST_TAKEOVERS = 1


@dataclass
class GuardedLoader:
    """What the guard knows about one loader that has got its answer."""

    tuned: TunedLoader
    # These DataLoader arguments give the loader the script's own settings back.
    own_arguments: dict[str, Any]
    # This is the sample code that was checked, with any that the loader had when it got the answer.
    known_code: SampleCode | None
    # This function puts the answer's worker set-up in front of a worker_init_fn of the script's.
    add_worker_init: Callable[[Any], Any] | None
    # The loader had this worker_init_fn when the guard last looked.
    worker_init_fn: Any
    # This is the dataset's state when the workers started. It is None if changes are not looked for.
    baseline: DatasetBaseline | None = None
    takeovers: int = 0
    has_its_own_settings_again: bool = False
    # For each iterator that was taken over, these are the remaining batches of its epoch.
    remaining_batches: weakref.WeakKeyDictionary[Any, Iterator[Any]] = field(
        default_factory=weakref.WeakKeyDictionary
    )

    @property
    def had_workers(self) -> bool:
        """True if the script's own settings have workers."""
        return bool(self.own_arguments["num_workers"])

    @property
    def had_persistent_workers(self) -> bool:
        """True if the script's own settings have workers that persist."""
        return self.had_workers and bool(self.own_arguments["persistent_workers"])


class Guard:
    """Patches torch so that each guarded loader is examined before every epoch and every batch."""

    def __init__(self, reader: SampleCodeReader) -> None:
        self._reader = reader
        self._by_loader: weakref.WeakKeyDictionary[Loader, GuardedLoader] = weakref.WeakKeyDictionary()
        self._by_iterator: weakref.WeakKeyDictionary[Any, GuardedLoader] = weakref.WeakKeyDictionary()
        self._patched_classes: set[type] = set()
        self._began = time.perf_counter()
        self._search_seconds = 0.0
        self._takeovers = internals.Takeovers()
        internals.hook_iterators(self._epoch_starting, self._fetch)
        self._patch_iter(DataLoader)

    def add(self, loader: Loader, guarded: GuardedLoader) -> None:
        """Begins to check a tuned loader's dataset for changes that its workers' copies would miss.

        That also works for a subclass that starts workers without DataLoader's `__iter__`.
        """
        self._by_loader[loader] = guarded
        for loader_class in classes_that_start_workers(loader):
            if loader_class not in self._patched_classes:
                self._patch_iter(loader_class)

    def state_of(self, loader: Loader) -> GuardedLoader | None:
        """Returns the record that was given to `add` with this loader, or None if it was never added."""
        return self._by_loader.get(loader)

    def _patch_iter(self, loader_class: Any) -> None:
        """Patches the class's `__iter__`, so that no epoch begins with an outdated copy of the dataset.

        Whenever new workers start, it also records the dataset's state, to compare with later.
        """
        original = loader_class.__iter__

        @functools.wraps(original)
        def __iter__(loader: Loader) -> Any:
            guarded = self._by_loader.get(loader)
            if guarded is None or guarded.has_its_own_settings_again or torch.utils.data.get_worker_info():
                return original(loader)
            self._before_an_epoch(loader, guarded)
            reuses_workers = internals.holds_workers(loader)
            iterator = original(loader)
            if not reuses_workers:
                # Starting workers may itself change the dataset, as pickling does by sharing its tensors.
                guarded.baseline = _baseline_for_new_workers(loader, guarded)
            return iterator

        self._patched_classes.add(loader_class)
        patches.replace(loader_class, "__iter__", __iter__, "to restart workers whose dataset is out of date")

    def _before_an_epoch(self, loader: Loader, guarded: GuardedLoader) -> None:
        """Restarts workers whose copy of the dataset is outdated, or undoes the tuning of this loader.

        The script's own settings come back if new workers would be unsafe, or if the dataset keeps changing
        in the middle of epochs.
        """
        if guarded.takeovers > _MOST_TAKEOVERS:
            self._restore_own_settings(loader, guarded, "its dataset changes within epochs")
            return
        has_running_workers = internals.holds_workers(loader)
        if has_running_workers and guarded.had_persistent_workers:
            return  # The script's own workers would not have seen a change either.
        _follow_a_new_worker_init_fn(loader, guarded)
        if has_running_workers:
            self._restart_if_outdated(loader, guarded)
            return
        obstacle = self._obstacle_to_new_workers(loader, guarded, is_a_restart=False)
        if obstacle:
            self._restore_own_settings(loader, guarded, obstacle)

    def _restart_if_outdated(self, loader: Loader, guarded: GuardedLoader) -> None:
        """Ends a loader's persistent workers if the dataset has changed since they copied it.

        The coming epoch then starts new ones. If those would be unsafe, and the script made the change, the
        loader gets the script's own settings back.
        """
        changed = _changes_since_workers_started(guarded)
        if not changed:
            return
        obstacle = self._obstacle_to_new_workers(loader, guarded, is_a_restart=True)
        if not obstacle:
            place = guarded.tuned.site.place
            logger.debug("The workers at %s restart, since `%s` changed.", place, changed[0])
            internals.stop_persistent_workers(loader)
            return
        if guarded.baseline is not None and not guarded.baseline.changed_by_the_script(changed):
            # Only reading a sample in this process made the changes. The workers make them for themselves.
            return
        self._restore_own_settings(loader, guarded, obstacle)

    def _obstacle_to_new_workers(
        self, loader: Loader, guarded: GuardedLoader, is_a_restart: bool
    ) -> str | None:
        """Returns the reason why workers that start now might change the data, or None if they are safe."""
        if is_a_restart and guarded.tuned.must_not_restart:
            return "its dataset has changed, and workers that restart would change its data"
        if guarded.known_code is None:
            return None
        code = self._reader.read(loader.dataset, loader.collate_fn)
        if code is None:
            return "its dataset can no longer be inspected"
        return matching.unchecked_code(code, guarded.known_code, guarded.tuned)

    def _restore_own_settings(self, loader: Loader, guarded: GuardedLoader, why: str) -> None:
        """Gives a loader the script's own arguments back for the rest of the run, and tells the user why."""
        internals.stop_persistent_workers(loader)
        internals.reconfigure(loader, guarded.own_arguments)
        guarded.has_its_own_settings_again = True
        guarded.baseline = None
        say_once(f"the loader at {guarded.tuned.site.place} has its own settings again, since {why}.")

    def _epoch_starting(self, iterator: Any, loader: Loader) -> None:
        """Prepares to finish this epoch without workers, if the script itself asked for none.

        Without workers, the script would see its changes to the dataset in the very next batch. So if it
        makes one, the workers that the tuning added must give way.
        """
        guarded = self._by_loader.get(loader)
        if guarded and loader.num_workers and not guarded.had_workers:
            self._by_iterator[iterator] = guarded
            self._takeovers.follow(iterator)

    def _fetch(self, iterator: Any, fetch: Callable[[], Any]) -> Any:
        """Returns the next batch. It is read in this process once the dataset has changed in this epoch."""
        guarded = self._by_iterator.get(iterator)
        if guarded is None:
            return fetch()
        is_taken_over = iterator in guarded.remaining_batches
        if not is_taken_over and not internals.is_exhausted(iterator):
            changed = self._changes_within_the_epoch(guarded)
            if changed:
                self._take_over(iterator, guarded, changed[0] or "dataset")  # Its own path is empty.
        remaining = guarded.remaining_batches.get(iterator)
        if remaining is None:
            return fetch()
        return next(remaining)

    def _changes_within_the_epoch(self, guarded: GuardedLoader) -> list[str]:
        """Returns the attribute paths that the script has changed in the dataset since the workers started.

        This runs before every batch. An assignment is always noticed, but changes in place are searched for
        only while that search has taken less than its small share of the training time.
        """
        baseline = guarded.baseline
        if baseline is None:
            return []
        began = time.perf_counter()
        allowed_seconds = _FREE_SEARCH_SECONDS + _SEARCH_SHARE * (began - self._began)
        was_assigned_to = baseline.was_assigned_to()
        if self._search_seconds > allowed_seconds and not was_assigned_to:
            return []
        try:
            changed = baseline.changed_paths(thorough=False)
            return baseline.changed_by_the_script(changed)
        except Exception:  # Another thread may be changing the dataset just now. The next search will tell.
            return []
        finally:
            self._search_seconds += time.perf_counter() - began

    def _take_over(self, iterator: Any, guarded: GuardedLoader, changed_path: str) -> None:
        """Ends the workers and reads the rest of the epoch in this process, or warns that it cannot.

        The script has just changed the dataset's attribute at `changed_path`, which workers would not see.
        """
        place = guarded.tuned.site.place
        guarded.baseline = None
        guarded.takeovers += 1
        remaining = self._takeovers.take_over(iterator)
        if remaining is None:
            # A stream cannot be resumed, so the next epoch must not risk workers again.
            guarded.takeovers += _MOST_TAKEOVERS
            say_once(
                f"warning: `{changed_path}` changed within an epoch of the loader at {place}, and its workers"
                " keep the old value until that epoch ends."
            )
            return
        guarded.remaining_batches[iterator] = remaining
        say_once(
            f"`{changed_path}` changed within an epoch, so the loader at {place} ends it without workers."
        )


def _follow_a_new_worker_init_fn(loader: Loader, guarded: GuardedLoader) -> None:
    """Puts the tuning's worker set-up code in front of a worker_init_fn that the script has newly assigned.

    The assignment would otherwise drop that code. The new function is also recorded as the script's own.
    """
    if loader.worker_init_fn is guarded.worker_init_fn:
        return
    guarded.own_arguments["worker_init_fn"] = loader.worker_init_fn
    if guarded.add_worker_init:
        loader.worker_init_fn = guarded.add_worker_init(loader.worker_init_fn)
    guarded.worker_init_fn = loader.worker_init_fn


def _baseline_for_new_workers(loader: Loader, guarded: GuardedLoader) -> DatasetBaseline | None:
    """Returns a snapshot of the dataset that workers have just copied, to find later changes against.

    It returns None if there are no workers, if the script's own workers would miss the same changes, or if
    the dataset's state cannot be read.
    """
    if not loader.num_workers:
        return None
    is_newly_persistent = loader.persistent_workers and not guarded.had_persistent_workers
    if guarded.had_workers and not is_newly_persistent:
        return None
    try:
        return DatasetBaseline(loader.dataset, loader.collate_fn)
    except Exception:  # A proxy, for one, may raise at any attribute. That must not stop training.
        logger.debug("The dataset cannot be watched, so its workers restart each epoch.", exc_info=True)
        return None


def _changes_since_workers_started(guarded: GuardedLoader) -> list[str]:
    """Returns the attribute paths that have changed in the dataset since its workers copied it.

    A dataset that cannot be compared counts as changed.
    """
    if guarded.baseline is None:
        return ["dataset"]
    try:
        return guarded.baseline.changed_paths(thorough=True)
    except Exception:
        logger.debug("The dataset could not be compared with its workers' copies.", exc_info=True)
        return ["dataset"]
