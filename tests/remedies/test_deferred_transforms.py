"""Whatever a dataset does with its transform's result, the cache gives the dataset's own samples."""

import collections
import contextlib
import random

import pytest
import torch
from caches import entries_of, epochs_of, new_store
from dataset_traits import made
from torch.utils.data import Subset

from loadertune.remedies.sample_cache.printed_heads import CachedHead

Pair = collections.namedtuple("Pair", "image label")


def add_noise(value):
    return {"image": torch.full((2, 3), value + random.random())}


def edited(result):
    result["image"][0] = 0
    return result


def scaled_in_place(result):
    image = result["image"]
    image /= 2
    return result


def forgiven(result):
    """Edits the result, and swallows even the exception with which the cache would stop that."""
    with contextlib.suppress(BaseException):
        result["image"].zero_()
    return result


def dataset_that_returns(finish):
    """Returns a dataset whose samples are `finish` applied to the result of its random transform."""

    def read(self, index):
        return finish(self.transform(index))

    return Subset(made(read, transform=add_noise), range(4))


@pytest.mark.parametrize(
    ("finish", "is_deferred"),
    [
        (lambda result: result, True),
        (lambda result: (result["image"], 1), True),
        (lambda result: Pair(result["image"].permute(1, 0) / 255, "cat"), True),
        (lambda result: {"x": [result["image"].to(torch.half)], "y": result["image"].long()}, True),
        (lambda result: result["image"].sum(), False),
        (lambda result: result["image"] + 1, False),
        (lambda result: 1 if isinstance(result, dict) else result, False),
        (lambda result: (result, "image" in result), False),
        (lambda result: (result, f"{result['image']}"), False),
        (lambda result: (result, result["image"] == 1), False),
        (lambda result: (result, hasattr(result, "keys")), False),
        (lambda result: {**result}, False),
        (lambda result: torch.clone(result["image"]), False),
        (lambda result: 0, False),
        (edited, False),
        (scaled_in_place, False),
        (forgiven, False),
    ],
)
def test_the_samples_are_the_datasets_own(finish, is_deferred):
    dataset = dataset_that_returns(finish)
    cached = CachedHead(dataset, new_store())
    assert epochs_of(cached, dataset) == epochs_of(dataset, dataset)
    assert (cached._read(0) is not None) == is_deferred
    assert entries_of(cached) == 4


def test_an_error_in_the_transform_reaches_the_datasets_own_handler():
    def read(self, index):
        try:
            return self.transform(index)
        except ZeroDivisionError:
            return "skipped"

    cached = CachedHead(made(read, transform=lambda index: 1 / index), new_store())
    assert [cached[index] for index in (0, 2, 0, 2)] == ["skipped", 0.5] * 2


def test_a_dataset_that_skips_a_bad_sample_draws_as_it_does_without_the_cache():
    def read(self, index):
        try:
            return self.transform(index)
        except ZeroDivisionError:
            return self[index + 1]

    dataset = Subset(made(read, transform=lambda index: random.random() / index), range(4))
    assert epochs_of(CachedHead(dataset, new_store()), dataset) == epochs_of(dataset, dataset)
