"""The indices that a trial reads. They come from the user's sampler, unless that would skew a short trial."""

import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from operator import length_hint
from typing import Any, cast

from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from loadertune.trial.internals import Loader, index_sampler
from loadertune.trial.seeds import seeded

_LARGEST_PERMUTATION = 200_000  # a longer one is not made: its indices are drawn one by one
_CHEAP_SECONDS = 0.05
_TIMED_DRAWS = 4
_SLOW_DRAW = 0.001  # seconds a batch
_GOLDEN = 0.618  # steps of this share cover an epoch evenly, however few are taken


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


def may_draw_any_index(loader: Loader) -> bool:
    """Returns True if the sampler can give every index of the dataset, in one epoch or another."""
    sampler = _plain_sampler(loader)
    if type(sampler) is DistributedSampler:
        return sampler.dataset is loader.dataset
    return reads_everything(loader) and sampler.data_source is loader.dataset


def _huge_shuffle(sampler: Any) -> int:
    """The length of its permutation, or 0 if that is short or there is none."""
    length = 0
    if type(sampler) is RandomSampler and not sampler.replacement:
        length = len(sampler.data_source)
    if type(sampler) is DistributedSampler and sampler.shuffle:
        length = len(cast(Sized, sampler.dataset))
    return length if length > _LARGEST_PERMUTATION else 0


def sampler_name(loader: Loader) -> str:
    sampler = _plain_sampler(loader)
    return type(loader.batch_sampler if sampler is None else sampler).__name__


class Indices:
    """One epoch of the loader's own sampler. Every process draws the same one, so a trial can go on from
    where another stopped and read nothing twice. The sampler's work before its first index is not timed.
    """

    def __init__(self, loader: Loader, seed: int, is_stream: bool) -> None:
        self._loader, self._seed, self._is_stream = loader, seed, is_stream
        self._drawn: list[Any] = []
        self._rest: Iterator[Any] = iter(())
        self._error: Exception | None = None
        self.first_index_seconds = self.batch_seconds = 0.0
        self.batch_size = 0
        try:
            if not self._is_stream:
                self.first_index_seconds = self._begin()
                self._time_further_batches()
        except Exception as error:  # a fault of loading, not of building
            self._error = error

    def _time_further_batches(self) -> None:
        began = time.perf_counter()
        seconds = []
        for index in itertools.islice(self._rest, _TIMED_DRAWS):
            self._drawn.append(index)
            seconds.append(time.perf_counter() - began)
            if sum(seconds) > 1:
                break
            began = time.perf_counter()
        if seconds and min(seconds) > _SLOW_DRAW:
            self.batch_seconds = statistics.fmean(seconds)
            self.first_index_seconds = max(0.0, self.first_index_seconds - self.batch_seconds)
        if self._loader.batch_sampler is not None and self._drawn:
            self.batch_size = round(statistics.fmean(map(length_hint, self._drawn)))

    def _begin(self) -> float:
        with seeded(self._seed):
            began = time.perf_counter()
            self._rest = self._epoch()
            self._drawn = list(itertools.islice(self._rest, 1))
            seconds = time.perf_counter() - began
        if length := _huge_shuffle(_plain_sampler(self._loader)):
            began = time.perf_counter()
            next(iter(RandomSampler(range(_LARGEST_PERMUTATION))))
            return (time.perf_counter() - began) * length / _LARGEST_PERMUTATION
        return seconds

    def _epoch(self) -> Iterator[Any]:
        sampler = _plain_sampler(self._loader)
        batches: Any = self._loader.batch_sampler
        if not (length := _huge_shuffle(sampler)):  # a batch sampler may fill one list again and again
            return (index.copy() if type(index) is list else index for index in index_sampler(self._loader))
        draw = random.Random(f"{self._seed} {getattr(sampler, 'rank', 0)}").randrange
        keys = (draw(length) for _ in range(len(sampler)))
        return iter(keys if batches is None else BatchSampler(keys, batches.batch_size, batches.drop_last))

    def reshuffle(self) -> None:
        """After a whole epoch: workers' own caches must not meet the same samples again."""
        if not self._is_stream and self.first_index_seconds < _CHEAP_SECONDS:
            self._seed += 1
            if isinstance(sampler := _plain_sampler(self._loader), DistributedSampler):
                sampler.set_epoch(sampler.epoch + 1)
            self._begin()

    def starting_at(self, offset: int, scatters: bool = False) -> Iterator[Any]:
        """Each index of the epoch once, going round. Skipping to the offset is done before this returns."""
        if self._error:
            raise self._error
        if self._is_stream:
            return iter(cast(Iterable[Any], index_sampler(self._loader)))
        if scatters and (epoch := self._whole_epoch()):
            count = len(epoch)
            stride = next(n for n in itertools.count(round(_GOLDEN * count)) if math.gcd(n, count) == 1)
            return (epoch[(offset + number) * stride % count] for number in range(count))
        if self.batch_seconds:  # skipping would take as long as loading, and trials must pay for each draw
            self._seed += 1 + offset
            self._begin()
            return self._going_round(0)
        self._drawn += itertools.islice(self._rest, max(0, offset + 1 - len(self._drawn)))
        return self._going_round(offset % max(1, len(self._drawn)))

    def _going_round(self, first: int) -> Iterator[Any]:
        yield from self._drawn[first:]
        for index in self._rest:
            self._drawn.append(index)
            yield index
        yield from self._drawn[:first]

    def _whole_epoch(self) -> Sequence[Any]:
        """All of an unshuffled epoch's indices, if they are quick to get; else none."""
        loader, sampler = self._loader, _plain_sampler(self._loader)
        if type(sampler) is SequentialSampler:
            batches: Any = loader.batch_sampler
            return range(len(sampler)) if batches is None else _InOrder(len(sampler), batches)
        if self._is_stream or is_shuffled(loader) or self.batch_seconds:
            return ()
        most = _LARGEST_PERMUTATION // max(1, self.batch_size)
        self._drawn += itertools.islice(self._rest, max(0, most - len(self._drawn)))
        return self._drawn if len(self._drawn) < most else ()

    def at(self, shares: Iterable[float]) -> list[Any]:
        """The indices that far through the epoch, if `_whole_epoch` has them."""
        epoch = self._whole_epoch()
        return [epoch[int(share * len(epoch))] for share in shares] if epoch else []

    def spread(self, count: int) -> list[Any]:
        """A few indices, from all over the epoch where it is in order."""
        if type(_plain_sampler(self._loader)) is SequentialSampler:
            return self.at(number / count for number in range(count))
        return list(itertools.islice(self.starting_at(0), count))


class _InOrder(Sequence[Any]):
    """The batches of a SequentialSampler, without making them all."""

    def __init__(self, samples: int, batches: BatchSampler) -> None:
        self._samples, self._batches = range(samples), batches

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, number: Any) -> Any:
        size = self._batches.batch_size
        return list(self._samples[number * size : (number + 1) * size])


class SamplerOverride:
    """Stands in for a loader's sampler, so that we can end an epoch the way a real one ends."""

    def __init__(self, original: Any, source: Callable[[], Iterator[Any]]) -> None:
        self._original = original
        self.source = source

    def __iter__(self) -> Iterator[Any]:
        yield from self.source()  # lazily: torch calls iter() twice as it starts

    def __len__(self) -> int:
        return len(self._original)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "state_dict" in name:
            raise AttributeError(name)
        return getattr(self._original, name)
