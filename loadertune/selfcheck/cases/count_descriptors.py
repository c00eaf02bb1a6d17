"""Prints how many descriptors an epoch's workers cost this process, and how many they leave behind.

Its arguments are the count of workers and the count of batches.
"""

import gc
import sys

import psutil
from torch.utils.data import DataLoader

from .samples import Slow


def count_during_an_epoch(workers: int, batches: int) -> int:
    """Returns the most descriptors that were open between two batches."""
    most = 0
    for _batch in DataLoader(Slow(batches), num_workers=workers):
        most = max(most, count_now())
    return most


def count_now() -> int:
    gc.collect()
    if sys.platform == "win32":
        return psutil.Process().num_handles()
    return psutil.Process().num_fds()


def main(workers: int, batches: int) -> None:
    count_during_an_epoch(1, 1)  # The first worker also starts helper processes, which last.
    before = count_now()
    during = count_during_an_epoch(workers, batches)
    after = count_now()
    print(during - before, after - before)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
