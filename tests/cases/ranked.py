"""Datasets for several ranks, right and wrong."""

import os
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info


def rank_or_zero():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def worker():
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


class Rows:
    def __init__(self, length=512, latency=0.004):
        self.length, self.latency = length, latency * float(os.environ.get("SLOWDOWN", 1))

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.latency)
        return torch.tensor(index)


class SlowOnRankOne(Rows):
    def __init__(self):
        super().__init__(latency=0.002 + 0.006 * dist.get_rank())


def sampled():
    rows = Rows()
    return DataLoader(rows, 16, sampler=DistributedSampler(rows))


class AsksInEverySample(Rows):
    def __getitem__(self, index):
        return index, dist.get_rank()


class GuessesItsRank(Rows):
    def __getitem__(self, index):
        return index, rank_or_zero()[0]


class HangsOnRankOne(Rows):
    """With three workers, which no data check uses."""

    def __getitem__(self, index):
        if worker()[1] == 3 and dist.get_rank() == 1:
            time.sleep(999)
        return super().__getitem__(index)


class Dealt(IterableDataset):
    """Right, though a rank's share depends on the worker count."""

    def __init__(self, length=192):
        self.length, self.place = length, rank_or_zero()

    def share(self):
        (rank, ranks), (number, workers) = self.place, worker()
        return range(rank * workers + number, self.length, ranks * workers)

    def __iter__(self):
        for index in self.share():
            time.sleep(0.002)
            yield index


class Unsplit(Dealt):
    def share(self):
        number, workers = worker()
        return range(number, self.length, workers)


class Unequal(Dealt):
    def share(self):
        (number, workers), rank = worker(), self.place[0]
        return range(64 * rank, 64 + 128 * rank)[number::workers]


class AsksLate(Dealt):
    def share(self):
        self.place = rank_or_zero()
        return super().share()


class BrokenOnRankOne(Dealt):
    def __iter__(self):
        if self.place[0] == 1:
            raise FileNotFoundError("shard 1")
        if not get_worker_info():
            dist.barrier()
        yield from super().__iter__()
