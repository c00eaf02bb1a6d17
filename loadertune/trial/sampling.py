"""Chooses the indices that a trial reads, and tells what kind of sampler a loader has.

A trial reads only a part of an epoch. If every trial read the same part, later ones would find the files in
the page cache and seem faster. So each trial process draws the same epoch from the user's sampler, and each
trial goes on from where the last one stopped. An *index* here is whatever the loader gives a worker for one
fetch, which is usually the list of a batch's keys.
"""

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

_LARGEST_PERMUTATION = 200_000  # A longer shuffle is not computed. Its indices are drawn one by one instead.
_CHEAP_SECONDS = 0.05  # A sampler that starts an epoch within this time is reshuffled after each whole one.
_TIMED_DRAWS = 4  # The sampler is timed over this many batches, after its first.
_MOST_TIMING_SECONDS = 1.0
_SLOW_DRAW = 0.001  # A sampler counts as slow if each batch takes it more seconds than this.
_GOLDEN = 0.618  # Steps of this fraction of an epoch cover it evenly, however few are taken.


def _plain_sampler(loader: Loader) -> Any:
    """Returns the sampler of single indices, or None if the loader has a batch sampler of another class."""
    batch_sampler: Any = loader.batch_sampler
    if batch_sampler is None:
        return loader.sampler
    if type(batch_sampler) is BatchSampler:
        return batch_sampler.sampler
    return None


def _innermost_sampler(loader: Loader) -> Any:
    """Returns the sampler inside the loader's batch sampler if there is one, or else the loader's own."""
    return getattr(loader.batch_sampler, "sampler", loader.sampler)


def is_shuffled(loader: Loader) -> bool:
    """Returns True if the loader has a RandomSampler, or a sampler whose `shuffle` is True."""
    sampler = _innermost_sampler(loader)
    return isinstance(sampler, RandomSampler) or getattr(sampler, "shuffle", None) is True


def reads_everything(loader: Loader) -> bool:
    """Returns True for a plain Random- or SequentialSampler, with which every rank reads all samples."""
    return type(_plain_sampler(loader)) in (RandomSampler, SequentialSampler)


def may_draw_any_index(loader: Loader) -> bool:
    """Returns True if the sampler can give every index of the dataset, in one epoch or another."""
    sampler = _plain_sampler(loader)
    if type(sampler) is DistributedSampler:
        return sampler.dataset is loader.dataset
    return reads_everything(loader) and sampler.data_source is loader.dataset


def _huge_shuffle_length(sampler: Any) -> int:
    """Returns how many indices a sampler shuffles, if they are too many to shuffle for each trial, or 0."""
    length = 0
    if type(sampler) is RandomSampler and not sampler.replacement:
        length = len(sampler.data_source)
    if type(sampler) is DistributedSampler and sampler.shuffle:
        length = len(cast(Sized, sampler.dataset))
    if length <= _LARGEST_PERMUTATION:
        return 0
    return length


def _estimate_shuffle_seconds(length: int) -> float:
    """Returns about how long torch takes to shuffle this many indices, by timing a shorter shuffle."""
    began = time.perf_counter()
    next(iter(RandomSampler(range(_LARGEST_PERMUTATION))))
    seconds = time.perf_counter() - began
    return seconds * length / _LARGEST_PERMUTATION


def _copy_if_a_list(index: Any) -> Any:
    """Returns a copy of a list of keys, since a batch sampler may fill one list again and again."""
    if type(index) is list:
        return index.copy()
    return index


def _scattered(epoch: Sequence[Any], offset: int) -> Iterator[Any]:
    """Returns every index of an epoch once, in an order in which any few in a row lie far apart.

    A short trial then sees all parts of an unshuffled dataset. It starts `offset` places into that order.
    """
    count = len(epoch)
    stride = round(_GOLDEN * count)
    while math.gcd(stride, count) != 1:  # With a common factor, the steps would miss some indices.
        stride += 1
    return (epoch[(offset + number) * stride % count] for number in range(count))


def sampler_name(loader: Loader) -> str:
    """Returns the class name of the loader's sampler, or that of its batch sampler if it has a custom one."""
    sampler = _plain_sampler(loader)
    if sampler is None:
        sampler = loader.batch_sampler
    return type(sampler).__name__


class Indices:
    """One epoch of indices from the loader's own sampler, which is drawn only as far as it is needed.

    Every trial process draws the same epoch, so a trial can go on from where another stopped and read nothing
    twice. The sampler's work before its first index is measured here, and is not a part of any trial.
    """

    def __init__(self, loader: Loader, seed: int, is_stream: bool) -> None:
        self._loader = loader
        self._seed = seed
        self._is_stream = is_stream
        self._drawn: list[Any] = []  # These are the epoch's indices so far.
        self._rest: Iterator[Any] = iter(())  # This gives the indices that follow them.
        self._error: Exception | None = None
        self.first_index_seconds = 0.0  # The sampler takes this long to start an epoch.
        self.batch_seconds = 0.0  # A slow sampler takes this long for each batch. It is 0 for others.
        self.batch_size = 0  # This is the mean size of the batch sampler's first batches.
        if is_stream:
            return
        try:
            self.first_index_seconds = self._begin_epoch()
            self._time_further_batches()
        except Exception as error:
            # A broken sampler is a failure of loading and not of building, so `starting_at` raises this.
            self._error = error

    def _time_further_batches(self) -> None:
        """Draws a few more batches, to learn their size and whether the sampler is slow to make each."""
        began = time.perf_counter()
        seconds = []
        for index in itertools.islice(self._rest, _TIMED_DRAWS):
            self._drawn.append(index)
            seconds.append(time.perf_counter() - began)
            if sum(seconds) > _MOST_TIMING_SECONDS:
                break
            began = time.perf_counter()
        if seconds and min(seconds) > _SLOW_DRAW:
            self.batch_seconds = statistics.fmean(seconds)
            self.first_index_seconds = max(0.0, self.first_index_seconds - self.batch_seconds)
        if self._loader.batch_sampler is not None and self._drawn:
            sizes = [length_hint(batch) for batch in self._drawn]
            self.batch_size = round(statistics.fmean(sizes))

    def _begin_epoch(self) -> float:
        """Starts a new epoch from the seed, and returns how long the sampler takes for its first index."""
        with seeded(self._seed):
            began = time.perf_counter()
            self._rest = self._new_epoch()
            self._drawn = list(itertools.islice(self._rest, 1))
            seconds = time.perf_counter() - began
        huge_length = _huge_shuffle_length(_plain_sampler(self._loader))
        if huge_length:
            return _estimate_shuffle_seconds(huge_length)  # We skipped that shuffle, but training will not.
        return seconds

    def _new_epoch(self) -> Iterator[Any]:
        """Returns an iterator over one epoch of the loader's sampler or batch sampler.

        Shuffling a huge dataset would slow every trial, so its indices are drawn at random with replacement.
        """
        sampler = _plain_sampler(self._loader)
        huge_length = _huge_shuffle_length(sampler)
        if not huge_length:
            return (_copy_if_a_list(index) for index in index_sampler(self._loader))

        rank = getattr(sampler, "rank", 0)
        generator = random.Random(f"{self._seed} {rank}")
        keys = (generator.randrange(huge_length) for _ in range(len(sampler)))
        batch_sampler: Any = self._loader.batch_sampler
        if batch_sampler is None:
            return keys
        return iter(BatchSampler(keys, batch_sampler.batch_size, batch_sampler.drop_last))

    def reshuffle(self) -> None:
        """Draws a new epoch after a whole one has been read, unless that is slow.

        With the same order, each worker would get the same samples again, and find them in its own cache.
        """
        if self._is_stream or self.first_index_seconds >= _CHEAP_SECONDS:
            return
        self._seed += 1
        sampler = _plain_sampler(self._loader)
        if isinstance(sampler, DistributedSampler):
            sampler.set_epoch(sampler.epoch + 1)
        self._begin_epoch()

    def starting_at(self, offset: int, scatters: bool = False) -> Iterator[Any]:
        """Returns one epoch of the sampler, from batch `offset` to the end and then from the start.

        The skipping is done before this returns, so that a trial does not time it. With `scatters`, the
        indices of an unshuffled epoch come from all over it.
        """
        if self._error:
            raise self._error
        if self._is_stream:
            return iter(cast(Iterable[Any], index_sampler(self._loader)))
        if scatters:
            epoch = self._whole_epoch()
            if epoch:
                return _scattered(epoch, offset)
        if self.batch_seconds:
            # With a slow sampler, skipping would take as long as loading, and a trial must pay for each of
            # its own draws. So it gets a new epoch.
            self._seed += 1 + offset
            self._begin_epoch()
            return self._wrapping_around(0)
        self._draw_until(offset + 1)
        first = offset % max(1, len(self._drawn))  # The offset may lie beyond the epoch's end.
        return self._wrapping_around(first)

    def _draw_until(self, count: int) -> None:
        """Draws from the sampler until this many indices have been drawn in all, or the epoch ends."""
        missing = max(0, count - len(self._drawn))
        self._drawn += itertools.islice(self._rest, missing)

    def _wrapping_around(self, first: int) -> Iterator[Any]:
        """Yields the epoch's indices from place `first` to the end, and then those before that place."""
        yield from self._drawn[first:]
        for index in self._rest:
            self._drawn.append(index)
            yield index
        yield from self._drawn[:first]

    def _whole_epoch(self) -> Sequence[Any]:
        """Returns one whole epoch of an unshuffled sampler. It is empty if shuffled or slow to list."""
        sampler = _plain_sampler(self._loader)
        if type(sampler) is SequentialSampler:
            batch_sampler: Any = self._loader.batch_sampler
            if batch_sampler is None:
                return range(len(sampler))
            return _InOrder(len(sampler), batch_sampler)
        if self._is_stream or is_shuffled(self._loader) or self.batch_seconds:
            return ()
        most_batches = _LARGEST_PERMUTATION // max(1, self.batch_size)
        self._draw_until(most_batches)
        if len(self._drawn) >= most_batches:
            return ()
        return self._drawn

    def at(self, fractions: Iterable[float]) -> list[Any]:
        """Returns the batch of indices at each of these fractions of an epoch, or none if it is shuffled."""
        epoch = self._whole_epoch()
        if not epoch:
            return []
        return [epoch[int(fraction * len(epoch))] for fraction in fractions]

    def spread(self, count: int) -> list[Any]:
        """Returns `count` batches of indices: evenly spaced for a sequential sampler, or else the first."""
        if type(_plain_sampler(self._loader)) is SequentialSampler:
            fractions = [number / count for number in range(count)]
            return self.at(fractions)
        return list(itertools.islice(self.starting_at(0), count))


class _InOrder(Sequence[Any]):
    """The batches of a SequentialSampler, as a sequence that makes each batch only when it is asked for."""

    def __init__(self, samples: int, batches: BatchSampler) -> None:
        self._samples = range(samples)
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, number: Any) -> Any:
        """Returns the dataset indices of the batch with this number."""
        size = self._batches.batch_size
        return list(self._samples[number * size : (number + 1) * size])


class SamplerOverride:
    """Stands in for a loader's sampler, so that we can end an epoch the way a real one ends."""

    def __init__(self, original: Any, source: Callable[[], Iterator[Any]]) -> None:
        self._original = original
        self.source = source

    def __iter__(self) -> Iterator[Any]:
        """Yields the indices that we have chosen, in place of those of the loader's own sampler."""
        # This is a generator so that `source` is called lazily, since torch calls iter() twice as it starts.
        yield from self.source()

    def __len__(self) -> int:
        return len(self._original)

    def __getattr__(self, name: str) -> Any:
        """Passes on the original sampler's public attributes, except those that save or load its state."""
        if name.startswith("_") or "state_dict" in name:
            raise AttributeError(name)
        return getattr(self._original, name)
