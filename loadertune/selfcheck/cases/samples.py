"""Datasets whose right answers are known."""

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
    return DataLoader(Slow(5, 0.0), batch_size=1, num_workers=3)


class Unsplit(IterableDataset[int]):
    """Every worker would yield this whole stream."""

    def __iter__(self) -> Iterator[int]:
        samples = Slow()
        for index in range(len(samples)):
            yield samples[index]


class OwnGenerator(Slow):
    """Every worker would draw the same numbers from its copy of the generator."""

    def __init__(self) -> None:
        super().__init__()
        self.generator = random.Random(0)

    def __getitem__(self, index: int) -> Any:
        return super().__getitem__(index) + self.generator.randrange(1 << 30)


class Mixed(Slow):
    """A sample has the types that real datasets mix. The default collate_fn makes float64 of two of them."""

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
    """A table, which can also be indexed with a whole list of rows."""

    def __init__(self) -> None:
        self.rows = torch.arange(4096 * 8.0).reshape(4096, 8)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        return self.rows[index]


class OnCuda(Slow):
    """Reading a sample uses CUDA, which a forked worker cannot do."""

    def __getitem__(self, index: int) -> Any:
        value = torch.tensor(super().__getitem__(index))
        return value.to("cuda").cpu()


def pinned() -> DataLoader[Any]:
    return DataLoader(Mixed(), batch_size=32, num_workers=1, pin_memory=True)
