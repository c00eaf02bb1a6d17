"""Defines small datasets for the self-check, for which the right settings and findings are known."""

import random
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset


class Slow(Dataset[Any]):
    """Each sample is its own index, and takes a few milliseconds of waiting."""

    def __init__(self, length: int = 256, seconds: float = 0.004) -> None:
        self.length = length
        self.seconds = seconds

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        time.sleep(self.seconds)
        return index


def five_integers() -> DataLoader[Any]:
    """Returns a loader whose three workers cost far more than its five samples, so it needs none."""
    return DataLoader(Slow(5, 0.0), batch_size=1, num_workers=3)


class Unsplit(IterableDataset[int]):
    """A faulty stream that is not split between workers, so every worker would yield all of it."""

    def __iter__(self) -> Iterator[int]:
        samples = Slow()
        for index in range(len(samples)):
            yield samples[index]


class OwnGenerator(Slow):
    """A faulty dataset with its own random generator, from which every worker would draw the same numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.generator = random.Random(0)

    def __getitem__(self, index: int) -> Any:
        return super().__getitem__(index) + self.generator.randrange(1 << 30)


class Mixed(Slow):
    """A dataset whose samples mix tensors, arrays, numbers and text, as real ones do.

    The default collate_fn turns two of the fields into float64, which some devices cannot hold.
    """

    def __getitem__(self, index: int) -> Any:
        label = super().__getitem__(index)
        return {
            "image": torch.full((3, 96, 96), float(index)),
            "label": label,
            "weight": index / 7,
            "box": np.arange(4.0) + index,
            "is_even": index % 2 == 0,
            "name": f"sample {index}",
        }


class Rows(Dataset[Any]):
    """A table in memory, which can be indexed with one row or with a whole list of rows."""

    def __init__(self) -> None:
        self.rows = torch.arange(4096 * 8.0).reshape(4096, 8)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        return self.rows[index]


class OnCuda(Slow):
    """A dataset that uses CUDA to read a sample, which a forked worker cannot do."""

    def __getitem__(self, index: int) -> Any:
        value = torch.tensor(super().__getitem__(index))
        return value.to("cuda").cpu()


def pinned() -> DataLoader[Any]:
    """Returns a loader with `pin_memory=True`, so that a tuning has to time pinning."""
    return DataLoader(Mixed(), batch_size=32, num_workers=1, pin_memory=True)
