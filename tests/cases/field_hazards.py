"""Faulty datasets of the kinds that PyTorch users report, and correct datasets that resemble them."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info


def share():
    """Returns this worker's id and the number of workers, or (0, 1) outside a worker."""
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


def epoch_seed():
    """Returns a seed that is the same in all workers, and new each time that they start."""
    info = get_worker_info()
    return info.seed - info.id if info else random.getrandbits(32)


class Slow(Dataset):
    """The base of datasets that wait 4 ms for each sample, and then return `self.load(index)`."""

    def __len__(self):
        return 512

    def __getitem__(self, i):
        time.sleep(0.004)
        return self.load(i)


class Dealt(IterableDataset):
    """A stream that shuffles its files, and then splits them between workers. It is too long to count.

    It is correct only if `alike`. Otherwise each worker shuffles its own way, so the shares overlap.
    """

    def __init__(self, files, rows, alike=False, noisy=False):
        self.files = files
        self.rows = rows
        self.alike = alike
        self.noisy = noisy

    def __iter__(self):
        first, stride = share()
        order = list(range(self.files))
        (np.random.default_rng(epoch_seed()) if self.alike else random).shuffle(order)
        for file in order[first::stride]:
            for row in range(file * self.rows, (file + 1) * self.rows):
                time.sleep(0.001)
                yield (row, torch.rand(2)) if self.noisy else row


class Triples(IterableDataset):
    """A faulty stream that is not split between workers.

    Its shuffled batches and random negatives hide that.
    """

    def __len__(self):
        return 400

    def __iter__(self):
        for ids in torch.randperm(20_000).split(50):
            time.sleep(0.01)
            yield {"id": ids.clone(), "negatives": torch.randint(20_000, (50, 4))}


class Draws(IterableDataset):
    """A correct endless stream, in which each worker draws samples with a seed of its own."""

    def __iter__(self):
        rng = random.Random(7 + share()[0])
        while True:
            for i in rng.sample(range(5000), 5000):
                time.sleep(0.0002)
                yield torch.full((8,), i)


_decoders = {}


class LazyDecoder(Slow):
    """A dataset whose decoder thread starts on first use, so a worker forked after `dataset[0]` hangs."""

    def load(self, i):
        if not _decoders:
            _decoders["pool"] = ThreadPoolExecutor(1)
        return _decoders["pool"].submit(float, i).result()


_leaked = []


class Leaky(Slow):
    """A dataset that leaks 256 KB for each sample, which is freed only when the worker ends."""

    def load(self, i):
        _leaked.append(np.ones(1 << 18, np.uint8))
        return i


def leaky():
    """Returns a loader with two workers that leak memory."""
    return DataLoader(Leaky(), 8, shuffle=True, num_workers=2)


class Arithmetic(Dataset):
    """A dataset whose samples take only CPU time."""

    def __len__(self):
        return 256

    def __getitem__(self, i):
        return sum(n * n for n in range(60_000))


def confined():
    """Returns a dataset that computes, and confines every forked child to one core, as some runtimes do."""
    core = min(os.sched_getaffinity(0))
    os.register_at_fork(after_in_child=lambda: os.sched_setaffinity(0, {core}))
    return Arithmetic()


class PairedFlips(Slow):
    """A dataset with two equal generators, for an image and its mask, which must stay in step.

    It also has a generator of each other kind.
    """

    def __init__(self):
        self.for_images = np.random.default_rng(1)
        self.for_masks = np.random.default_rng(1)
        self.others = np.random.RandomState(2), random.Random(3), torch.Generator().manual_seed(4)

    def load(self, i):
        legacy, python, pytorch = self.others
        draws = legacy.rand(), python.random(), torch.rand((), dtype=torch.double, generator=pytorch)
        return self.for_images.random(), self.for_masks.random(), *draws
