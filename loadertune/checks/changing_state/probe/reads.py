"""Reads small groups of samples so that the same group and the same seed always give the same result.

Before each read, the global generators and the dataset's own are all seeded. Whatever still differs must come
from state that earlier reads have left behind.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from loadertune.trial import internals, seeds
from loadertune.trial.reading import fields

Hashes = dict[str, int]  # The hash of each field of a group's samples, and of their batch.
STREAM_GROUPS = 7
_STREAM_GROUP_SIZE = 4


class Read(NamedTuple):
    group: int
    seed: int


class Reader:
    """`groups` has the indices of a map-style dataset. A stream's groups are its first samples, in turn."""

    def __init__(
        self, dataset: Any, collate_fn: Callable[[Any], Any], is_batched: bool, groups: list[Any]
    ) -> None:
        self.generators: list[Any] = []  # The dataset's own, as far as they are known.
        self.is_a_stream = isinstance(dataset, IterableDataset)
        self._dataset = dataset
        self._collate_fn = collate_fn
        self._is_batched = is_batched
        self._groups = groups

    def read(self, reads: list[Read]) -> Iterator[tuple[Read, Hashes]]:
        """Yields the hashes of each read in turn. For a stream, all these reads are from one new pass."""
        if self.is_a_stream:
            yield from self._read_stream(reads)
            return
        for read in reads:
            self._seed(read)
            data = internals.fetch_uncollated(self._dataset, self._is_batched, self._groups[read.group])
            hashes = _hashes_by_field(data, self._is_batched)
            yield read, hashes | self._collated(data)

    def _read_stream(self, reads: list[Read]) -> Iterator[tuple[Read, Hashes]]:
        """Only the collate function can be given a stream's groups in another order."""
        self._seed(Read(0, 0))
        stream = iter(self._dataset)
        fetched: list[list[Any]] = []
        size = _STREAM_GROUP_SIZE if self._is_batched else 1
        for read in reads:
            while len(fetched) <= read.group:
                self._seed(Read(len(fetched), 0))
                fetched.append(list(itertools.islice(stream, size)))
            samples = fetched[read.group]
            if samples:
                self._seed(read)
                yield read, self._collated(samples if self._is_batched else samples[0])

    def _seed(self, read: Read) -> None:
        seed = 1000 * read.seed + read.group
        seeds.seed_everything(seed)
        for generator in self.generators:
            seeds.seed_generator(generator, seed)

    def _collated(self, data: Any) -> Hashes:
        # A collate function may need a full batch.
        with contextlib.suppress(Exception):
            batch = self._collate_fn(data)
            return {f"batch{path}": value for path, value in fields.hashes_of(batch).items()}
        return {}


def _hashes_by_field(data: Any, is_batched: bool) -> Hashes:
    """Joins the hashes of a group's samples, so that a field has the same name in every group."""
    samples = data if is_batched and isinstance(data, list) else [data]
    joined: Hashes = {}
    for sample in samples:
        for path, value in fields.hashes_of(sample).items():
            name = f"sample{path}"
            joined[name] = hash((joined.get(name, 0), value))
    return joined
