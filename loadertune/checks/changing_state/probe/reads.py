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

Hashes = dict[str, int]  # This maps each field of a group's samples, and of their batch, to its hash.
STREAM_GROUPS = 7  # At most this many groups are read from a stream.
_STREAM_GROUP_SIZE = 4
_SEED_STRIDE = 1000  # This exceeds the number of groups, so no two reads get the same seed.


class Read(NamedTuple):
    """Names one read: the number of the group of samples, and the seed with which it is read."""

    group: int
    seed: int


class Reader:
    """Reads and hashes groups of samples, with all known random generators seeded before each group.

    For a map-style dataset, `groups` has the indices of each group. A stream's groups are consecutive runs of
    its first samples.
    """

    def __init__(
        self, dataset: Any, collate_fn: Callable[[Any], Any], is_batched: bool, groups: list[Any]
    ) -> None:
        self.generators: list[Any] = []  # These are the dataset's own generators, as far as they are known.
        self.is_a_stream = isinstance(dataset, IterableDataset)
        self._dataset = dataset
        self._collate_fn = collate_fn
        self._is_batched = is_batched
        self._groups = groups

    def read(self, reads: list[Read]) -> Iterator[tuple[Read, Hashes]]:
        """Loads each group of samples in `reads` with its seed, and yields that read with its fields' hashes.

        For a stream, all these groups come from one new pass.
        """
        if self.is_a_stream:
            yield from self._read_stream(reads)
            return
        for read in reads:
            self._seed(read)
            data = internals.fetch_uncollated(self._dataset, self._is_batched, self._groups[read.group])
            hashes = _hashes_by_field(data, self._is_batched)
            yield read, hashes | self._collated(data)

    def _read_stream(self, reads: list[Read]) -> Iterator[tuple[Read, Hashes]]:
        """Yields the hashes of each group's collated batch, from one new pass over the stream.

        A stream can be read only in order. So its groups are fetched in order and kept, and only the collate
        function sees them in the order of `reads`.
        """
        self._seed(Read(0, 0))
        stream = iter(self._dataset)
        fetched: list[list[Any]] = []
        size = _STREAM_GROUP_SIZE if self._is_batched else 1
        for read in reads:
            while len(fetched) <= read.group:
                self._seed(Read(len(fetched), 0))
                fetched.append(list(itertools.islice(stream, size)))
            samples = fetched[read.group]
            if not samples:
                continue
            self._seed(read)
            data = samples if self._is_batched else samples[0]
            yield read, self._collated(data)

    def _seed(self, read: Read) -> None:
        """Seeds the global generators and the dataset's own with a seed that belongs to this read."""
        seed = _SEED_STRIDE * read.seed + read.group
        seeds.seed_everything(seed)
        for generator in self.generators:
            seeds.seed_generator(generator, seed)

    def _collated(self, data: Any) -> Hashes:
        """Collates the samples and returns the hash of each field of the batch, or {} if collating fails."""
        # A collate function may need a full batch, and these groups are small.
        with contextlib.suppress(Exception):
            batch = self._collate_fn(data)
            return {f"batch{path}": value for path, value in fields.hashes_of(batch).items()}
        return {}


def _hashes_by_field(data: Any, is_batched: bool) -> Hashes:
    """Returns one hash for each field, combined over all the samples of a group."""
    samples = [data]
    if is_batched and isinstance(data, list):
        samples = data
    joined: Hashes = {}
    for sample in samples:
        for path, value in fields.hashes_of(sample).items():
            name = f"sample{path}"
            joined[name] = hash((joined.get(name, 0), value))
    return joined
