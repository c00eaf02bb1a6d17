"""Lets the training process finish a pass that its workers began, by using private parts of the iterator."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import dataloader
from torch.utils.data._utils import fetch, pin_memory

from loadertune.trial import patches
from loadertune.trial.internals.iterators import is_plain, shut_down
from loadertune.trial.internals.loaders import Loader


class Takeovers:
    """Can end a pass's workers and read the rest of the pass in this process, without losing a batch.

    Torch forgets the indices that it has sent to workers, so this notes each one until its batch is
    delivered.
    """

    def __init__(self) -> None:
        """Patches torch's iterators to record the indices that they send to workers, for `take_over`."""
        self._sent: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()
        base: Any = dataloader._BaseDataLoaderIter
        original = base._next_index

        def _next_index(iterator: Any) -> Any:
            """Draws the next index as torch does, notes it, and forgets those that have been delivered."""
            index = original(iterator)
            sent = self._sent.get(iterator)
            if sent is not None:
                delivered = sent.keys() - iterator._task_info.keys()
                for number in delivered:
                    del sent[number]
                sent[iterator._send_idx] = index
            return index

        self.undo = patches.replace(base, "_next_index", _next_index, "to know what workers were asked for")

    def follow(self, iterator: Any) -> None:
        """Starts to record the indices that an iterator sends to its workers, so that `take_over` can work.

        Call this as a pass begins, before its first index is drawn.
        """
        if is_plain(iterator):
            self._sent[iterator] = {}

    def take_over(self, iterator: Any) -> Iterator[Any] | None:
        """Ends an iterator's workers, and returns the remaining batches of its pass, read in-process.

        It returns None for an iterator that was not given to `follow`, and for an iterable dataset, whose
        position would be lost.
        """
        if iterator not in self._sent or iterator._dataset_kind != dataloader._DatasetKind.Map:
            return None
        sent = self._sent.pop(iterator)
        unserved = [index for number, index in sent.items() if number in iterator._task_info]
        shut_down(iterator)
        fetcher: Any = fetch._MapDatasetFetcher
        reader = fetcher(
            iterator._dataset, iterator._auto_collation, iterator._collate_fn, iterator._drop_last
        )
        remaining_indices = itertools.chain(unserved, iterator._sampler_iter)
        batches = map(reader.fetch, remaining_indices)
        if iterator._pin_memory:
            return map(pin_memory.pin_memory, batches)
        return batches


def stop_persistent_workers(loader: Loader) -> None:
    """Shuts down a loader's persistent workers, so that its next pass starts new ones."""
    if holds_workers(loader):
        shut_down(loader._iterator)
        loader._iterator = None


def is_exhausted(iterator: Any) -> bool:
    """Returns True if no batch is outstanding from any worker, so that the next fetch ends the pass."""
    return not getattr(iterator, "_task_info", True)


def holds_workers(loader: Loader) -> bool:
    """Returns True if the loader has stored an iterator with workers, which it does if they persist."""
    return hasattr(vars(loader).get("_iterator"), "_shutdown_workers")


def starts_iterators(method: Callable[..., Any]) -> bool:
    """Returns True for an `__iter__` that calls `_get_iterator` itself, and so decides when workers start."""
    code = getattr(method, "__code__", None)
    names_used = getattr(code, "co_names", ())
    return "_get_iterator" in names_used
