"""Builds datasets from a source, which is faulty or correct, and wrappers that may hide its fault."""

import itertools
import os
import random
import time

import hazards
import numpy as np
import torch
from field_hazards import Dealt, share
from torch.utils import data


class Source(data.Dataset):
    """A slow dataset whose sample is its index together with `load(index)`."""

    def __init__(self, load):
        self.load = load

    def __len__(self):
        return hazards.LENGTH

    def __getitem__(self, i):
        time.sleep(0.001)
        return i, self.load(i)


def _in_a_closure():
    """Returns a faulty dataset whose random generator is hidden in a closure."""
    rng = np.random.RandomState(0)
    return Source(lambda _: rng.rand())


class _TorchDraws:
    """Draws from its own torch generator, so every worker would draw the same numbers."""

    def __init__(self):
        self.generator = torch.Generator()

    def __call__(self, _):
        return torch.rand(2, generator=self.generator)


class _HandleInEachProcess(hazards.LazyHandle):
    """A correct dataset, which opens its file again in each process that reads it."""

    owner = None

    def load(self, i):
        if self.owner != os.getpid():
            self.file, self.owner = None, os.getpid()
        return super().load(i)


class Rows(data.IterableDataset):
    """A slow stream of the rows that `rows(worker_id, worker_count)` gives."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        for row in self.rows(*share()):
            time.sleep(0.0002)
            yield row


class Mapped(data.Dataset):
    """Applies the function `change` to each sample of another dataset."""

    def __init__(self, inner, change):
        self.inner = inner
        self.change = change

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, i):
        return self.change(self.inner[i])


class InBatches(Mapped):
    """A Mapped dataset that also has `__getitems__`, so the DataLoader asks it for whole batches."""

    def __getitems__(self, indices):
        return [self[i] for i in indices]


class Piped(data.IterableDataset):
    """A stream that passes another stream's iterator through the function `stage`."""

    def __init__(self, inner, stage):
        self.inner = inner
        self.stage = stage

    def __iter__(self):
        yield from self.stage(iter(self.inner))


def _buffered(items):
    """Yields the items of an iterator, shuffled within each run of 16."""
    while chunk := list(itertools.islice(items, 16)):
        yield from random.sample(chunk, len(chunk))


def _named(sample):
    """Returns the sample nested in a dict."""
    return {"inputs": [sample], "weight": 1.0}


def _noisy(sample):
    """Returns the sample with random numbers beside it, which make its duplicates harder to see."""
    return sample, torch.rand(3)


# Each source has a function that builds it, and a word for what makes loading it unsafe: "several" workers,
# "persistent" workers, or "unseeded" workers that lack the reseed remedy. A correct source has None.
INDEXED = {
    "own-generator": (hazards.OwnRng, "unseeded"),
    "closure": (_in_a_closure, "unseeded"),
    "torch-generator": (lambda: Source(_TorchDraws()), "unseeded"),
    "shared-handle": (hazards.SharedHandle, "several"),
    "set-epoch": (hazards.SetEpoch, "persistent"),
    "global-generators": (hazards.GlobalRng, None),
    "seeded-by-index": (lambda: Source(lambda i: random.Random(i).random()), None),
    "handle-in-each-process": (_HandleInEachProcess, None),
}
STREAMS = {
    "unsharded": (lambda: Rows(lambda first, stride: range(400)), "several"),
    "long-unsharded": (lambda: Rows(lambda first, stride: range(10**6)), "several"),
    "cut-in-each": (lambda: Rows(lambda first, stride: range(first, 400 * stride, stride)), "several"),
    "own-row-order": (lambda: Dealt(20_000, 1), "several"),
    "own-file-order": (lambda: Dealt(24, 1000), "several"),
    "sharded": (lambda: Rows(lambda first, stride: range(first, 400, stride)), None),
    "long-sharded": (lambda: Rows(lambda first, stride: range(first, 10**5, stride)), None),
    "same-row-order": (lambda: Dealt(20_000, 1, alike=True), None),
    "same-file-order": (lambda: Dealt(24, 1000, alike=True), None),
}
INDEXED_WRAPPERS = {
    "subset": lambda inner: data.Subset(inner, range(0, len(inner), 2)),
    "concat": lambda inner: data.ConcatDataset([inner]),
    "stack": lambda inner: data.StackDataset(inner, range(len(inner))),
    "named": lambda inner: Mapped(inner, _named),
    "noisy": lambda inner: Mapped(inner, _noisy),
    "in-batches": lambda inner: InBatches(inner, _named),
}
STREAM_WRAPPERS = {
    "chain": lambda inner: data.ChainDataset([inner]),
    "named": lambda inner: Piped(inner, lambda items: map(_named, items)),
    "noisy": lambda inner: Piped(inner, lambda items: map(_noisy, items)),
    "buffered": lambda inner: Piped(inner, _buffered),
}
SOURCES = INDEXED | STREAMS


def wrappers_for(source):
    """Returns the table of wrappers that suit the named source, which is a stream or map-style."""
    return STREAM_WRAPPERS if source in STREAMS else INDEXED_WRAPPERS


def composed(source, *wrappers):
    """Builds the named source, and wraps it in each of the named wrappers in turn."""
    build, _hazard = SOURCES[source]
    dataset = build()
    for name in wrappers:
        dataset = wrappers_for(source)[name](dataset)
    return dataset
