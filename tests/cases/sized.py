"""The shapes of life_size.py, scaled down so that a test can afford them."""

import threading
import time
from pathlib import Path

from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, get_worker_info
from workloads import Remote


class Files(Dataset):
    """Slow until any process has read the sample."""

    def __init__(self, folder, n=6000):
        self.folder, self.n = Path(folder), n

    def __len__(self):
        return self.n

    def __getitem__(self, i):
        if not (self.folder / str(i)).exists():
            time.sleep(0.01)
            (self.folder / str(i)).touch()
        return i


class Logged(Dataset):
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
    def __iter__(self):
        time.sleep(1)
        return iter(range(100_000))

    def __len__(self):
        return 100_000


def slow_sampler():
    return DataLoader(range(100_000), 8, sampler=Thinks())


class HoldsAThread(IterableDataset):
    """Its helper ends with the epoch, so only a worker that is stopped in the middle lingers."""

    def __iter__(self):
        done = threading.Event()
        if get_worker_info():
            threading.Thread(target=done.wait, args=(60,), daemon=False).start()
        for i in range(10**6):
            time.sleep(0.001)
            yield i
        done.set()


class FirstIsLate(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, i):
        time.sleep(0.5 * (i == 0))
        return i


def out_of_order():
    return DataLoader(FirstIsLate(), 1, num_workers=2, in_order=False)


class SortedByLength(Dataset):
    def __len__(self):
        return 20_000

    def __getitem__(self, i):
        time.sleep(0.001 + 0.04 * i / 20_000)
        return i


class Buckets:
    """A batch sampler that names no batch size, and thinks before each batch."""

    def __len__(self):
        return 1000

    def __iter__(self):
        for first in range(0, 16_000, 16):
            time.sleep(0.03)
            yield list(range(first, first + 16))


def slow_batches():
    return DataLoader(Remote(16_000), batch_sampler=Buckets())
