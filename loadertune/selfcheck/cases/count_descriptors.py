"""Prints how many file descriptors an epoch's workers cost this process, and how many stay open afterwards.

Its arguments are the number of workers and the number of batches.
"""

import gc
import sys

import psutil
from torch.utils.data import DataLoader

from .samples import Slow


def count_during_an_epoch(workers: int, batches: int) -> int:
    """Reads an epoch with these workers, and returns the most descriptors that were open after any batch."""
    most = 0
    for _batch in DataLoader(Slow(batches), num_workers=workers):
        most = max(most, count_now())
    return most


def count_now() -> int:
    """Returns the number of file descriptors that this process has open, or of handles on Windows."""
    gc.collect()  # Objects that are garbage may still hold descriptors.
    if sys.platform == "win32":
        return psutil.Process().num_handles()
    return psutil.Process().num_fds()


def main(workers: int, batches: int) -> None:
    count_during_an_epoch(1, 1)  # The first worker also starts helper processes, which stay.
    before = count_now()
    during = count_during_an_epoch(workers, batches)
    after = count_now()
    print(during - before, after - before)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
