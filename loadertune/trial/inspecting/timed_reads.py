"""Reads a few samples from a fixed seed, to compare a wrapper's samples and speed with the dataset's."""

import time
from dataclasses import dataclass
from typing import Any

from loadertune.trial import seeds
from loadertune.trial.inspecting import attributes
from loadertune.trial.inspecting.watched_reads import Hashes
from loadertune.trial.reading import fields


@dataclass(frozen=True)
class TimedReads:
    """The hashes of a few samples that were read from one seed, and how long each took."""

    seed: int
    samples: list[Hashes]
    seconds: float  # This is the mean time of one sample.


def _read(dataset: Any, keys: list[Any]) -> Any:
    """Returns the samples at these indices. A wrapper of ours reads them as one batch, in this thread."""
    is_a_wrapper = dataset is not attributes.unwrapped(dataset)
    if is_a_wrapper:
        return dataset._read_all(keys, map)
    return [dataset[key] for key in keys]


def timed_reads(dataset: Any, keys: list[Any], seed: int) -> TimedReads:
    """Reads the samples at these indices under a fixed seed, and returns their hashes and mean time.

    This serves to compare a wrapped dataset with the plain one. All random generators are put back
    afterwards, the dataset's own too.
    """
    with seeds.seeded(seed), attributes.generators_rewound(dataset):
        began = time.perf_counter()
        samples = _read(dataset, keys)
        seconds = time.perf_counter() - began
    hashes = [fields.hashes_of(sample) for sample in samples]
    return TimedReads(seed, hashes, seconds / len(keys))
