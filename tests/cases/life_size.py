"""Correct datasets at the sizes of real training jobs.

They wait rather than compute, so two cores can stand in for many.
"""

import random
import tempfile
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler, get_worker_info


class Clips(Dataset):
    """A dataset of slow samples, such as video clips. A batch of 128 takes ten seconds."""

    def __init__(self, n=240_000):
        self.n = n

    def __len__(self):
        return self.n

    def __getitem__(self, i):
        time.sleep(0.08)
        return torch.full((256,), float(i))


class ShuffledShards(IterableDataset):
    """A stream in which each worker fills a shuffle buffer for eight seconds before its first sample."""

    def __init__(self, shards=64, size=10_000, buffer=2_000):
        self.shards = shards
        self.size = size
        self.buffer = buffer

    def __len__(self):
        return self.shards * self.size

    def __iter__(self):
        info = get_worker_info()
        first, stride = (info.id, info.num_workers) if info else (0, 1)
        waiting = []
        for shard in range(first, self.shards, stride):
            for i in range(shard * self.size, (shard + 1) * self.size):
                time.sleep(0.004)
                waiting.append(torch.full((64,), float(i)))
                if len(waiting) > self.buffer:
                    yield waiting.pop(random.randrange(len(waiting)))
        yield from waiting


class Names(Dataset):
    """A dataset that holds two million strings, whose memory forked workers copy as they read them."""

    def __init__(self, n=2_000_000):
        self.files = [f"train/class{i % 1000:04d}/photo{i:09d}.jpg" for i in range(n)]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, i):
        time.sleep(0.002)
        return len(self.files[i]), i


def weighted(n=5_000_000):
    """Returns a loader whose weighted sampler computes for seconds at the start of each epoch."""
    return DataLoader(Names(n), 32, sampler=WeightedRandomSampler(torch.rand(n, dtype=torch.double), n))


class ColdFiles(Dataset):
    """Imitates cold storage, where a sample's first read takes 10 ms and later reads take almost nothing.

    Marker files tell all processes which samples have been read. Each new name for `run` starts cold.
    """

    def __init__(self, run="first", n=20_000):
        self.n = n
        self.read = Path(tempfile.gettempdir()) / f"loadertune-case-cold-{run}"
        self.read.mkdir(exist_ok=True)

    def __len__(self):
        return self.n

    def __getitem__(self, i):
        marker = self.read / str(i)
        if not marker.exists():
            time.sleep(0.01)
            marker.touch()
        return i
