"""Keeps the workers that `exec` has brought from serving other data than the script's own settings would.

The tuning saw only the start of one run. Another flag or a later epoch may change the dataset, and a worker
would go on with its older copy. So a loader with new workers is looked at as training goes:

- Before an epoch, persistent workers are restarted if their copies are out of date.
- Before a batch, if the script had no workers, a change makes this process read the rest of the epoch.
- The loader gets the script's own settings back where that is not enough: if it has gained code that was not
  checked, if its workers must not restart, or if it changes within epochs again.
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
from loadertune.answer.exec.changes import Copies
from loadertune.answer.exec.messages import say_once
from loadertune.answer.exec.plan import TunedLoader
from loadertune.answer.exec.timer import classes_that_start_workers
from loadertune.results import SampleCode
from loadertune.script.inside.sample_code import SampleCodeReader
from loadertune.trial import internals, patches
from loadertune.trial.internals import Loader

logger = logging.getLogger(__name__)

# Snapshots that no glance has called for may take this long at first, and then this share of the time.
_FIRST_SECONDS = 1.0
_SHARE_OF_THE_TIME = 0.01


@dataclass
class Guarded:
    """One loader that has got its answer."""

    tuned: TunedLoader
    own_arguments: dict[str, Any]  # These give it the script's own settings back.
    known_code: SampleCode | None  # What was checked, and what the loader had when it got the answer.
    rechain: Callable[[Any], Any] | None  # Makes a worker_init_fn from the answer's and the script's.
    worker_init_fn: Any  # The one that it was last seen with.
    copies: Copies | None = None
    takeovers: int = 0
    is_given_back: bool = False
    rest_of_the_pass: weakref.WeakKeyDictionary[Any, Iterator[Any]] = field(
        default_factory=weakref.WeakKeyDictionary
    )

    @property
    def had_workers(self) -> bool:
        return bool(self.own_arguments["num_workers"])

    @property
    def had_persistent_workers(self) -> bool:
        return self.had_workers and bool(self.own_arguments["persistent_workers"])


class Guard:
    def __init__(self, reader: SampleCodeReader) -> None:
        self._reader = reader
        self._loaders: weakref.WeakKeyDictionary[Loader, Guarded] = weakref.WeakKeyDictionary()
        self._passes: weakref.WeakKeyDictionary[Any, Guarded] = weakref.WeakKeyDictionary()
        self._patched: set[type] = set()
        self._began = time.perf_counter()
        self._seconds_spent = 0.0
        self._takeovers = internals.Takeovers()
        internals.hook_iterators(self._starting, self._fetching)
        self._patch(DataLoader)

    def add(self, loader: Loader, guarded: Guarded) -> None:
        self._loaders[loader] = guarded
        for kind in classes_that_start_workers(loader):
            if kind not in self._patched:
                self._patch(kind)

    def of(self, loader: Loader) -> Guarded | None:
        return self._loaders.get(loader)

    def _patch(self, kind: Any) -> None:
        original = kind.__iter__

        @functools.wraps(original)
        def __iter__(loader: Loader) -> Any:
            guarded = self._loaders.get(loader)
            if guarded is None or guarded.is_given_back or torch.utils.data.get_worker_info():
                return original(loader)
            self._before_a_pass(loader, guarded)
            has_old_workers = internals.holds_workers(loader)
            iterator = original(loader)
            if not has_old_workers:
                # Starting workers may itself change the dataset, as pickling does by sharing its tensors.
                guarded.copies = _copies_to_watch(loader, guarded)
            return iterator

        self._patched.add(kind)
        patches.replace(kind, "__iter__", __iter__, "to restart workers whose dataset is out of date")

    def _before_a_pass(self, loader: Loader, guarded: Guarded) -> None:
        if guarded.takeovers > 1:
            self._give_back(loader, guarded, "its dataset changes within epochs")
            return
        has_workers = internals.holds_workers(loader)
        if has_workers and guarded.had_persistent_workers:
            return  # The script's own workers would not have seen a change either.
        if loader.worker_init_fn is not guarded.worker_init_fn:
            guarded.own_arguments["worker_init_fn"] = loader.worker_init_fn
            if guarded.rechain:
                loader.worker_init_fn = guarded.rechain(loader.worker_init_fn)
            guarded.worker_init_fn = loader.worker_init_fn

        changed: list[str] = []
        if has_workers:
            changed = _changes_since_the_start(guarded)
            if not changed:
                return
        obstacle = self._obstacle_to_new_workers(loader, guarded, is_a_restart=has_workers)
        is_only_from_reading = guarded.copies is not None and not guarded.copies.by_the_script(changed)
        if obstacle and has_workers and is_only_from_reading:
            return  # The running workers read their own samples, and so lack nothing.
        if obstacle:
            self._give_back(loader, guarded, obstacle)
        elif has_workers:
            logger.debug(
                "The workers at %s restart, since `%s` changed.", guarded.tuned.site.place, changed[0]
            )
            internals.stop_persistent_workers(loader)

    def _obstacle_to_new_workers(self, loader: Loader, guarded: Guarded, is_a_restart: bool) -> str | None:
        if is_a_restart and guarded.tuned.must_not_restart:
            return "its dataset has changed, and workers that restart would change its data"
        if guarded.known_code is None:
            return None
        code = self._reader.read(loader.dataset, loader.collate_fn)
        if code is None:
            return "its dataset can no longer be inspected"
        return matching.unchecked_code(code, guarded.known_code, guarded.tuned)

    def _give_back(self, loader: Loader, guarded: Guarded, why: str) -> None:
        internals.stop_persistent_workers(loader)
        internals.reconfigure(loader, guarded.own_arguments)
        guarded.is_given_back = True
        guarded.copies = None
        say_once(f"the loader at {guarded.tuned.site.place} has its own settings again, since {why}.")

    def _starting(self, iterator: Any, loader: Loader) -> None:
        guarded = self._loaders.get(loader)
        if guarded and loader.num_workers and not guarded.had_workers:
            self._passes[iterator] = guarded
            self._takeovers.follow(iterator)

    def _fetching(self, iterator: Any, fetch: Callable[[], Any]) -> Any:
        guarded = self._passes.get(iterator)
        if guarded is None:
            return fetch()
        if iterator not in guarded.rest_of_the_pass and not internals.is_exhausted(iterator):
            changed = self._changes_within_the_pass(guarded)
            if changed:
                self._take_over(iterator, guarded, changed[0] or "dataset")
        rest = guarded.rest_of_the_pass.get(iterator)
        return fetch() if rest is None else next(rest)

    def _changes_within_the_pass(self, guarded: Guarded) -> list[str]:
        began = time.perf_counter()
        allowed = _FIRST_SECONDS + _SHARE_OF_THE_TIME * (began - self._began)
        if guarded.copies is None:
            return []
        was_assigned_to = guarded.copies.was_assigned_to()
        if self._seconds_spent > allowed and not was_assigned_to:
            return []
        try:
            return guarded.copies.by_the_script(guarded.copies.changed_paths(thorough=False))
        except Exception:  # Another thread may be changing the dataset just now. The next look will tell.
            return []
        finally:
            self._seconds_spent += time.perf_counter() - began

    def _take_over(self, iterator: Any, guarded: Guarded, path: str) -> None:
        place = guarded.tuned.site.place
        guarded.copies = None
        guarded.takeovers += 1
        rest = self._takeovers.take_over(iterator)
        if rest is None:
            guarded.takeovers += 1  # There is no second chance, since nothing can mend such a pass.
            say_once(
                f"warning: `{path}` changed within an epoch of the loader at {place}, and its workers keep"
                " the old value until that epoch ends."
            )
            return
        guarded.rest_of_the_pass[iterator] = rest
        say_once(f"`{path}` changed within an epoch, so the loader at {place} ends it without workers.")


def _copies_to_watch(loader: Loader, guarded: Guarded) -> Copies | None:
    """Returns None if the workers are no staler than the script's own would be, or if we cannot look."""
    is_newly_persistent = loader.persistent_workers and not guarded.had_persistent_workers
    if not loader.num_workers or (guarded.had_workers and not is_newly_persistent):
        return None
    try:
        return Copies(loader.dataset, loader.collate_fn)
    except Exception:  # A proxy, for one, may raise at any attribute. That must not stop training.
        logger.debug("The dataset cannot be watched, so its workers restart each epoch.", exc_info=True)
        return None


def _changes_since_the_start(guarded: Guarded) -> list[str]:
    """What cannot be compared counts as changed."""
    if guarded.copies is None:
        return ["dataset"]
    try:
        return guarded.copies.changed_paths(thorough=True)
    except Exception:
        logger.debug("The dataset could not be compared with its workers' copies.", exc_info=True)
        return ["dataset"]
