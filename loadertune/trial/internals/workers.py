"""The private parts of a DataLoader's worker: how it fetches samples, and what it knows about itself."""

import contextlib
import functools
import traceback
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset
from torch.utils.data._utils import fetch, worker

from loadertune.trial import patches


def around_map_fetches(manager: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """Runs each fetch from a map-style dataset inside `manager()`, for the rest of this process's life."""
    fetcher: Any = fetch._MapDatasetFetcher
    # A second call replaces the first one's manager, and does not wrap it.
    original = getattr(fetcher.fetch, "__wrapped__", fetcher.fetch)

    @functools.wraps(original)
    def managed(*arguments: Any) -> Any:
        with manager():
            return original(*arguments)

    patches.replace(fetcher, "fetch", managed, "to run the data checks' code around each fetch")


def fetch_one(dataset: Any, batched: bool, index: Any) -> Any:
    """Fetches as a worker would, but only the first sample of the batch that `index` stands for."""
    if batched:
        index = list(index)[:1]
    return fetch_uncollated(dataset, batched, index)


def fetch_uncollated(dataset: Any, batched: bool, index: Any) -> Any:
    """Returns what a worker would give to the collate function for this index."""
    fetcher_class: Any = fetch._MapDatasetFetcher
    if isinstance(dataset, IterableDataset):
        fetcher_class = fetch._IterableDatasetFetcher
    fetcher = fetcher_class(dataset, auto_collation=batched, collate_fn=lambda data: data, drop_last=False)
    return fetcher.fetch(index)


def stream_being_collated() -> Any:
    """Called from within a collate_fn, returns the iterator that its samples came from."""
    for frame, _ in traceback.walk_stack(None):
        fetcher = frame.f_locals.get("self")
        if isinstance(fetcher, fetch._IterableDatasetFetcher):
            return fetcher.dataset_iter
    return None


def fake_worker_info(fields: dict[str, Any] | None) -> None:
    """Makes `get_worker_info()` return a `WorkerInfo` with these fields, or None."""
    info = None
    if fields is not None:
        info = worker.WorkerInfo(**fields)
    patches.replace(worker, "_worker_info", info, "to pose as another worker")
