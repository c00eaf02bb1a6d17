"""Prints how many descriptors a live worker costs this process, and how many each one leaves behind."""

import gc

import psutil
from torch.utils.data import DataLoader

from .samples import Slow

WORKERS = 2


def count_during_an_epoch() -> int:
    """Returns the most descriptors that were open between two batches."""
    loader = DataLoader(Slow(8, 0.0), num_workers=WORKERS)
    most = 0
    for batch in loader:
        del batch
        most = max(most, psutil.Process().num_fds())
    return most


def count_at_rest() -> int:
    gc.collect()
    return psutil.Process().num_fds()


def main() -> None:
    count_during_an_epoch()  # The first workers also start helper processes, which last.
    before = count_at_rest()
    during = count_during_an_epoch()
    after = count_at_rest()
    print((during - before) / WORKERS, (after - before) / WORKERS)


if __name__ == "__main__":
    main()
