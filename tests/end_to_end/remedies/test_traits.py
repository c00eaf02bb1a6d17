"""What rules a cache out, in a real trial process."""

import multiprocessing
import os
import random

import numpy as np
import pytest
import torch
from dataset_traits import counts, made, rarely_decodes, traits
from torch.utils.data import Subset


def rarely_random(self, i):
    return i + random.random() if i == 199 else i


def transformed(self, i):
    return self.transform(torch.full((4,), float(i))), i


class Jitter:
    """A transform that draws from a NumPy generator of its own."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, image):
        return image + self.rng.random()


@pytest.mark.parametrize(
    ("dataset", "why", "splits"),
    [
        (made(lambda self, i: i + (random.random() < 1e-9)), "random", False),
        (made(lambda self, i: i + int(np.random.default_rng().random() < 1e-9)), "random", False),
        (made(lambda self, i: i + (os.urandom(8) == b"")), "random", False),
        (made(lambda self, i: i + (self.coin() < 1e-9), coin=random.Random(0).random), "random", False),
        (made(rarely_random), "rarely", False),
        (made(lambda self, i: i * (self.epoch > 50), epoch=0), "epoch", False),
        (made(lambda self, i: i * self.level.value, level=multiprocessing.RawValue("i")), "shared", False),
        (made(lambda self, i: i * self.level, level=torch.tensor(1).share_memory_()), "shared", False),
        (made(counts, reads=0), "`reads`", False),
        (made(lambda self, i: (self.transform(i) * 2, i), transform=Jitter()), "last step", False),
        (made(lambda self, i: self.captions.sample(1) if i == 199 else i), "`sample`", False),
        (made(rarely_decodes, decode=torch.nn.Dropout()), "`dropout`", False),
        (made(rarely_decodes, decode=torch.nn.ReLU()), "", False),
        (made(lambda self, i: transformed(self, i + random.random()), transform=abs), "random", False),
        (made(transformed, transform=abs), "", False),
        (made(transformed, transform=Jitter()), "", True),
        (Subset(made(transformed, transform=lambda x: x * torch.rand(1)), range(99)), "", True),
    ],
)
def test_a_cache_is_ruled_out_by_any_randomness_or_epoch(dataset, why, splits):
    found = traits(dataset)
    assert why in found["against_cache"]
    assert bool(found["against_cache"]) == bool(why), found
    assert found["caches_reads"] == splits
