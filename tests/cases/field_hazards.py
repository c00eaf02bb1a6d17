"""Hazards of the kinds that people report, and their correct twins."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info


def share():
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


def epoch_seed():
    """The same in all workers, and new in each epoch."""
    info = get_worker_info()
    return info.seed - info.id if info else random.getrandbits(32)


class Slow(Dataset):
    def __len__(self):
        return 512

    def __getitem__(self, i):
        time.sleep(0.004)
        return self.load(i)


class Dealt(IterableDataset):
    """Too long to count. Correct only if `alike`: otherwise each worker shuffles its own way."""

    def __init__(self, files, rows, alike=False, noisy=False):
        self.files, self.rows, self.alike, self.noisy = files, rows, alike, noisy

    def __iter__(self):
        first, stride = share()
        order = list(range(self.files))
        (np.random.default_rng(epoch_seed()) if self.alike else random).shuffle(order)
        for file in order[first::stride]:
            for row in range(file * self.rows, (file + 1) * self.rows):
                time.sleep(0.001)
                yield (row, torch.rand(2)) if self.noisy else row


class Triples(IterableDataset):
    """Already in batches, shuffled, with random negatives, and not split between workers."""

    def __len__(self):
        return 400

    def __iter__(self):
        for ids in torch.randperm(20_000).split(50):
            time.sleep(0.01)
            yield {"id": ids.clone(), "negatives": torch.randint(20_000, (50, 4))}


class Draws(IterableDataset):
    """Correct: an endless stream in which each worker samples from a seed of its own."""

    def __iter__(self):
        rng = random.Random(7 + share()[0])
        while True:
            for i in rng.sample(range(5000), 5000):
                time.sleep(0.0002)
                yield torch.full((8,), i)


_decoders = {}


class LazyDecoder(Slow):
    """Its decoder thread starts on first use, so a fork after `dataset[0]` hangs."""

    def load(self, i):
        if not _decoders:
            _decoders["pool"] = ThreadPoolExecutor(1)
        return _decoders["pool"].submit(float, i).result()


_leaked = []


class Leaky(Slow):
    """Leaks 256 KB a sample, which is freed when the worker ends."""

    def load(self, i):
        _leaked.append(np.ones(1 << 18, np.uint8))
        return i


def leaky():
    return DataLoader(Leaky(), 8, shuffle=True, num_workers=2)


class Arithmetic(Dataset):
    def __len__(self):
        return 256

    def __getitem__(self, i):
        return sum(n * n for n in range(60_000))


def confined():
    """A runtime holds forked children to one core."""
    core = min(os.sched_getaffinity(0))
    os.register_at_fork(after_in_child=lambda: os.sched_setaffinity(0, {core}))
    return Arithmetic()


class PairedFlips(Slow):
    """An image and its mask each have a generator, and the two must stay in step."""

    def __init__(self):
        self.for_images, self.for_masks = np.random.default_rng(1), np.random.default_rng(1)
        self.others = np.random.RandomState(2), random.Random(3), torch.Generator().manual_seed(4)

    def load(self, i):
        legacy, python, pytorch = self.others
        draws = legacy.rand(), python.random(), torch.rand((), dtype=torch.double, generator=pytorch)
        return self.for_images.random(), self.for_masks.random(), *draws
