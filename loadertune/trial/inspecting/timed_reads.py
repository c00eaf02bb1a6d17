"""Reads a few samples from a seed, so that a wrapper's values and time can be set beside the dataset's."""

import time
from dataclasses import dataclass
from typing import Any

from loadertune.trial import seeds
from loadertune.trial.inspecting import attributes
from loadertune.trial.inspecting.watched_reads import Hashes
from loadertune.trial.reading import fields


@dataclass(frozen=True)
class TimedReads:
    seed: int
    samples: list[Hashes]
    seconds: float  # This is the mean time of one sample.


def _read(dataset: Any, keys: list[Any]) -> Any:
    is_a_wrapper = dataset is not attributes.unwrapped(dataset)
    if is_a_wrapper:
        return dataset._read_all(keys, map)
    return [dataset[key] for key in keys]


def timed_reads(dataset: Any, keys: list[Any], seed: int) -> TimedReads:
    """Reads these samples as one batch. All generators are put back afterwards, the dataset's own too."""
    with seeds.seeded(seed), attributes.generators_rewound(dataset):
        began = time.perf_counter()
        samples = _read(dataset, keys)
        seconds = time.perf_counter() - began
    return TimedReads(seed, list(map(fields.hashes_of, samples)), seconds / len(keys))
