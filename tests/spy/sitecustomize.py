"""On PYTHONPATH, it records what each DataLoader of a script was set to, and what it delivered."""

import atexit
import json
import os

import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter as Iterator

start, take, loaders = Iterator.__init__, Iterator.__next__, {}


def starting(iterator, loader):
    context = loader.multiprocessing_context
    iterator.record = loaders.setdefault(len(loader.dataset), {"settings": [], "batches": 0, "sum": 0.0})
    settings = [loader.num_workers, context and context.get_start_method(), loader.persistent_workers]
    iterator.record["settings"] += [settings] * (settings not in iterator.record["settings"])
    start(iterator, loader)


def total(batch):
    if isinstance(batch, torch.Tensor):
        return batch.double().sum().item()
    parts = batch.values() if isinstance(batch, dict) else batch if isinstance(batch, list | tuple) else ()
    return total(batch.x) if hasattr(batch, "x") else sum(map(total, parts))


def taking(iterator):
    batch = take(iterator)
    iterator.record["batches"] += 1
    iterator.record["sum"] += total(batch)
    return batch


@atexit.register
def save():
    if loaders:
        with open(os.environ["SPY"], "w") as file:
            json.dump(loaders, file)


Iterator.__init__, Iterator.__next__ = starting, taking
