"""Correct and faulty datasets for distributed training on several ranks."""

import os
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info


def rank_or_zero():
    """Returns this process's rank and the number of ranks, or (0, 1) if it has no process group."""
    if not dist.is_initialized():
        return 0, 1
    return dist.get_rank(), dist.get_world_size()


def worker():
    """Returns this worker's id and the number of workers, or (0, 1) outside a worker."""
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


class Rows:
    """A dataset that waits `latency` seconds for each sample, times any factor in $SLOWDOWN."""

    def __init__(self, length=512, latency=0.004):
        self.length = length
        self.latency = latency * float(os.environ.get("SLOWDOWN", 1))

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.latency)
        return torch.tensor(index)


class SlowOnRankOne(Rows):
    """A dataset that is four times slower on rank 1 than on rank 0."""

    def __init__(self):
        super().__init__(latency=0.002 + 0.006 * dist.get_rank())


def sampled():
    """Returns a correct loader, which a DistributedSampler splits between ranks."""
    rows = Rows()
    return DataLoader(rows, 16, sampler=DistributedSampler(rows))


class AsksInEverySample(Rows):
    """Asks for its rank in each sample, which fails in a spawned worker, since that has no process group."""

    def __getitem__(self, index):
        return index, dist.get_rank()


class GuessesItsRank(Rows):
    """Puts its rank in each sample, and silently takes rank 0 in a worker that has no process group."""

    def __getitem__(self, index):
        return index, rank_or_zero()[0]


class HangsOnRankOne(Rows):
    """Hangs on rank 1, but only with three workers, which is a count that no data check uses."""

    def __getitem__(self, index):
        if worker()[1] == 3 and dist.get_rank() == 1:
            time.sleep(999)
        return super().__getitem__(index)


class Dealt(IterableDataset):
    """A correct stream, split between all ranks' workers. A rank's share depends on the number of workers."""

    def __init__(self, length=192):
        self.length = length
        self.place = rank_or_zero()

    def share(self):
        """Returns the indices that this worker of this rank yields."""
        rank, ranks = self.place
        number, workers = worker()
        return range(rank * workers + number, self.length, ranks * workers)

    def __iter__(self):
        for index in self.share():
            time.sleep(0.002)
            yield index


class Unsplit(Dealt):
    """A faulty stream that is split between workers but not between ranks."""

    def share(self):
        number, workers = worker()
        return range(number, self.length, workers)


class Unequal(Dealt):
    """A faulty stream that gives rank 1 twice as many samples as rank 0."""

    def share(self):
        number, workers = worker()
        rank, _ = self.place
        return range(64 * rank, 64 + 128 * rank)[number::workers]


class AsksLate(Dealt):
    """A stream that asks for its rank only as it is read, when a spawned worker would get rank 0."""

    def share(self):
        self.place = rank_or_zero()
        return super().share()


class BrokenOnRankOne(Dealt):
    """A stream that fails on rank 1, while rank 0 may be waiting for it at a barrier."""

    def __iter__(self):
        if self.place[0] == 1:
            raise FileNotFoundError("shard 1")
        if not get_worker_info():
            dist.barrier()
        yield from super().__iter__()
