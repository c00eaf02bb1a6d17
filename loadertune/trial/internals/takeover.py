"""The private parts of a DataLoader's iterator that let the training process finish its workers' pass."""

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
    """Torch forgets the indices that it has sent to workers, so they are noted here until they are served."""

    def __init__(self) -> None:
        self._sent: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()
        base: Any = dataloader._BaseDataLoaderIter
        original = base._next_index

        def _next_index(iterator: Any) -> Any:
            index = original(iterator)
            sent = self._sent.get(iterator)
            if sent is not None:
                for number in sent.keys() - iterator._task_info.keys():
                    del sent[number]
                sent[iterator._send_idx] = index
            return index

        self.undo = patches.replace(base, "_next_index", _next_index, "to know what workers were asked for")

    def follow(self, iterator: Any) -> None:
        """Call this as a pass begins, before the first index is drawn."""
        if is_plain(iterator):
            self._sent[iterator] = {}

    def take_over(self, iterator: Any) -> Iterator[Any] | None:
        """Ends the workers, and returns the rest of their pass. A stream's place is lost, so it gets None."""
        if iterator not in self._sent or iterator._dataset_kind != dataloader._DatasetKind.Map:
            return None
        sent = self._sent.pop(iterator)
        unserved = [index for number, index in sent.items() if number in iterator._task_info]
        shut_down(iterator)
        fetcher: Any = fetch._MapDatasetFetcher
        reader = fetcher(
            iterator._dataset, iterator._auto_collation, iterator._collate_fn, iterator._drop_last
        )
        batches = map(reader.fetch, itertools.chain(unserved, iterator._sampler_iter))
        return map(pin_memory.pin_memory, batches) if iterator._pin_memory else batches


def stop_persistent_workers(loader: Loader) -> None:
    """The loader's next pass then starts new ones."""
    if holds_workers(loader):
        shut_down(loader._iterator)
        loader._iterator = None


def is_exhausted(iterator: Any) -> bool:
    """Returns True if no worker owes a batch, so that the next fetch ends the pass."""
    return not getattr(iterator, "_task_info", True)


def holds_workers(loader: Loader) -> bool:
    return hasattr(vars(loader).get("_iterator"), "_shutdown_workers")


def starts_iterators(method: Callable[..., Any]) -> bool:
    """Returns True for an `__iter__` that decides whether workers start, as torchdata's own does."""
    return "_get_iterator" in getattr(getattr(method, "__code__", None), "co_names", ())
