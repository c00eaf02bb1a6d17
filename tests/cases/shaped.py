"""A dataset whose samples take many shapes, dtypes and nestings, depending on a seed."""

import os
import random
import signal
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

DTYPES = torch.float32, torch.uint8, torch.int64, torch.bool, torch.bfloat16, torch.complex64


class Pair(NamedTuple):
    left: object
    right: object


class Shaped(Dataset):
    """A dataset whose samples all have one nesting of tensors, arrays and text, which `seed` chooses.

    With `varies`, the tensors' lengths change from one batch of four to the next. The process that reads
    index `dies_at` kills itself.
    """

    def __init__(self, seed, varies=False, length=48, dies_at=None):
        self.seed = seed
        self.varies = varies
        self.length = length
        self.dies_at = dies_at

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == self.dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
        rows = random.Random(index // 4).randint(20, 400) if self.varies else 100
        layout = random.Random(self.seed)
        return self._tensor(layout, index, rows), self._part(layout, index, rows, 2)

    def _tensor(self, layout, index, rows):
        """Returns a tensor of `rows` by 512 values that depend on the index.

        The generator `layout` picks its dtype.
        """
        values = (torch.arange(rows * 512) + 7 * index + layout.randrange(99)).remainder(101)
        return values.to(layout.choice(DTYPES)).view(rows, 512)

    def _part(self, layout, index, rows, depth):
        """Returns a random nest of dicts, lists and named tuples that is `depth` levels deep, or a leaf at
        depth 0.
        """

        def part():
            return self._part(layout, index, rows, depth - 1)

        leaves = [
            lambda: self._tensor(layout, index, rows),
            lambda: self._tensor(layout, index, rows).t()[3:],
            lambda: np.full((rows, 99), index, np.float64),
            lambda: torch.tensor(index),
            lambda: torch.empty(0, 3),
            lambda: f"sample {index}",
        ]
        nests = [lambda: {"a": part(), "b": part()}, lambda: [part(), part()], lambda: Pair(part(), part())]
        return layout.choice(nests if depth else leaves)()


def with_views(samples):
    """A collate function that allocates its own batch, and returns two views of one storage."""
    images = torch.stack([image for image, _ in samples])
    return images, images[1:, ::2], default_collate([rest for _, rest in samples])


def same(one, other):
    """Returns True if two batches have the same types, nesting, dtypes, shapes and values."""
    if type(one) is not type(other):
        return False
    if isinstance(one, torch.Tensor | np.ndarray):
        if one.dtype != other.dtype or one.shape != other.shape:
            return False
        return bool((one == other).all())
    if isinstance(one, dict):
        return list(one) == list(other) and same(list(one.values()), list(other.values()))
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(same, one, other))
    return one == other
