"""The indices that a trial reads: the loader's own, except where those would distort a sample."""

import itertools
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, cast

from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from loadertune.host.internals import Loader, index_sampler

_LARGEST_PERMUTATION = 200_000


def _plain_sampler(loader: Loader) -> Any:
    """The sampler, if it is batched by torch's own rule or not at all."""
    batches: Any = loader.batch_sampler
    return loader.sampler if batches is None else batches.sampler if type(batches) is BatchSampler else None


def _innermost_sampler(loader: Loader) -> Any:
    return getattr(loader.batch_sampler, "sampler", loader.sampler)


def is_shuffled(loader: Loader) -> bool:
    sampler = _innermost_sampler(loader)
    return isinstance(sampler, RandomSampler) or getattr(sampler, "shuffle", None) is True


def reads_everything(loader: Loader) -> bool:
    return type(_plain_sampler(loader)) in (RandomSampler, SequentialSampler)


def _huge_shuffle(sampler: Any) -> int:
    """The length of its permutation, or 0 if that is short or there is none."""
    length = 0
    if type(sampler) is RandomSampler and not sampler.replacement:
        length = len(sampler.data_source)
    if type(sampler) is DistributedSampler and sampler.shuffle:
        length = len(cast(Sized, sampler.dataset))
    return length if length > _LARGEST_PERMUTATION else 0


def shuffle_seconds(loader: Loader) -> float:
    """What the permutation that `indices` skips costs an epoch, scaled up from a small one."""
    length = _huge_shuffle(_plain_sampler(loader))
    if not length:
        return 0.0
    began = time.perf_counter()
    next(iter(RandomSampler(range(_LARGEST_PERMUTATION))))
    return (time.perf_counter() - began) * length / _LARGEST_PERMUTATION


def indices(loader: Loader, skip_batches: int = 0) -> Iterator[Any]:
    """One epoch. A huge shuffle is drawn lazily. An unshuffled pass starts where the last one stopped."""
    sampler = _plain_sampler(loader)
    batches: Any = loader.batch_sampler
    keys: Iterable[int]
    if isinstance(sampler, DistributedSampler):
        sampler.set_epoch(skip_batches)  # or every trial would read the same samples; all ranks agree on it
    if length := _huge_shuffle(sampler):
        draw = random.Random().randrange
        keys = (draw(length) for _ in range(len(sampler)))
    elif type(sampler) in (SequentialSampler, DistributedSampler) and skip_batches:
        whole = range(len(sampler)) if type(sampler) is SequentialSampler else list(sampler)
        first = skip_batches * (batches.batch_size if batches is not None else 1)
        keys = (whole[(first + i) % len(whole)] for i in range(len(whole)))
    else:
        own: Iterable[Any] = index_sampler(loader)
        return iter(own)
    return iter(keys if batches is None else BatchSampler(keys, batches.batch_size, batches.drop_last))


def spread(loader: Loader, count: int, batches: int) -> list[Any]:
    """A few of an epoch's indices, from all over it where that is cheap."""
    if type(_plain_sampler(loader)) is SequentialSampler:
        return [next(indices(loader, number * batches // count)) for number in range(count)]
    return list(itertools.islice(indices(loader), count))


class Tap:
    """Stands in for a loader's sampler, so that we can end an epoch the way a real one ends."""

    def __init__(self, original: Any, source: Callable[[], Iterator[Any]]) -> None:
        self._original = original
        self._source = source

    def __iter__(self) -> Iterator[Any]:
        yield from self._source()  # lazily: torch calls iter() twice as it starts

    def __len__(self) -> int:
        return len(self._original)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "state_dict" in name:
            raise AttributeError(name)
        return getattr(self._original, name)
