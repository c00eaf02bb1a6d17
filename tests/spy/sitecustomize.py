"""Records the settings of each DataLoader in a script, and what it delivered.

Python runs this file at start-up if its folder is on PYTHONPATH. At exit, the records are written as JSON to
the file that $SPY names. A loader is identified by the length of its dataset.
"""

import atexit
import json
import os

import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter as Iterator

real_init = Iterator.__init__
real_next = Iterator.__next__
records = {}


def init_and_record(iterator, loader):
    """Replaces the `__init__` of a DataLoader's iterator, and records the loader's settings."""
    start_method = None
    if loader.multiprocessing_context is not None:
        start_method = loader.multiprocessing_context.get_start_method()
    settings = [loader.num_workers, start_method, loader.persistent_workers]

    iterator.record = records.setdefault(len(loader.dataset), {"settings": [], "batches": 0, "sum": 0.0})
    if settings not in iterator.record["settings"]:
        iterator.record["settings"].append(settings)
    real_init(iterator, loader)


def sum_of(batch):
    """Returns the sum of all tensor values in a batch. Of a PyG batch, only the node features `x` count."""
    if isinstance(batch, torch.Tensor):
        return batch.double().sum().item()
    if hasattr(batch, "x"):
        return sum_of(batch.x)
    if isinstance(batch, dict):
        return sum(sum_of(part) for part in batch.values())
    if isinstance(batch, list | tuple):
        return sum(sum_of(part) for part in batch)
    return 0


def next_and_record(iterator):
    """Replaces the `__next__` of a DataLoader's iterator, and adds each batch to the loader's record."""
    batch = real_next(iterator)
    iterator.record["batches"] += 1
    iterator.record["sum"] += sum_of(batch)
    return batch


@atexit.register
def save():
    """Writes the records, unless this process read no loader."""
    if records:
        with open(os.environ["SPY"], "w") as file:
            json.dump(records, file)


Iterator.__init__ = init_and_record
Iterator.__next__ = next_and_record
