"""Datasets with the traits of large jobs, like those in life_size.py, but small enough for a test."""

import threading
import time
from pathlib import Path

from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, get_worker_info
from workloads import Remote


class Files(Dataset):
    """Imitates cold storage: a sample is slow until any process has read it once."""

    def __init__(self, folder, n=6000):
        self.folder = Path(folder)
        self.n = n

    def __len__(self):
        return self.n

    def __getitem__(self, i):
        if not (self.folder / str(i)).exists():
            time.sleep(0.01)
            (self.folder / str(i)).touch()
        return i


class Logged(Dataset):
    """A dataset that appends each index that it reads to a file."""

    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 100_000

    def __getitem__(self, i):
        time.sleep(0.002)
        with open(self.path, "a") as log:
            log.write(f"{i}\n")
        return i


class Thinks(Sampler):
    """A sampler that takes a second before the first index of each epoch."""

    def __iter__(self):
        time.sleep(1)
        return iter(range(100_000))

    def __len__(self):
        return 100_000


def slow_sampler():
    """Returns a loader whose sampler is slow to start each epoch."""
    return DataLoader(range(100_000), 8, sampler=Thinks())


class HoldsAThread(IterableDataset):
    """A stream whose helper thread ends with the epoch, so a worker stopped earlier is slow to exit."""

    def __iter__(self):
        done = threading.Event()
        if get_worker_info():
            threading.Thread(target=done.wait, args=(60,), daemon=False).start()
        for i in range(10**6):
            time.sleep(0.001)
            yield i
        done.set()


class FirstIsLate(Dataset):
    """A dataset whose first sample takes half a second, while the others take no time."""

    def __len__(self):
        return 8

    def __getitem__(self, i):
        time.sleep(0.5 if i == 0 else 0)
        return i


def out_of_order():
    """Returns a loader with `in_order=False`, whose first batch arrives after later ones."""
    return DataLoader(FirstIsLate(), 1, num_workers=2, in_order=False)


class SortedByLength(Dataset):
    """A dataset whose samples get slower with their index, from 1 ms to 41 ms."""

    def __len__(self):
        return 20_000

    def __getitem__(self, i):
        time.sleep(0.001 + 0.04 * i / 20_000)
        return i


class Buckets:
    """A batch sampler that has no `batch_size` attribute, and takes 30 ms for each batch."""

    def __len__(self):
        return 1000

    def __iter__(self):
        for first in range(0, 16_000, 16):
            time.sleep(0.03)
            yield list(range(first, first + 16))


def slow_batches():
    """Returns a loader whose batch sampler spends time in the training process for every batch."""
    return DataLoader(Remote(16_000), batch_sampler=Buckets())
