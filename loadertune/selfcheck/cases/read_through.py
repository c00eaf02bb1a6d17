"""Reads a dataset through the snippet in loader_settings.py, and prints whether the data is unchanged.

Its argument names the dataset, such as samples:Mixed. Batches go to the device as they do in a training loop
that never waits for it: the copy does not block, and the batch on the host is dropped at once.
"""

import importlib
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from .devices import training_device

BATCH_SIZE = 32
EPOCHS = 2  # The first epoch only fills a cache, so it takes a second one to read from it.


def leaves_of(batch: Any) -> list[Any]:
    """Returns the tensors and plain values in a batch, as a flat list without its dicts, lists and tuples."""
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    if not isinstance(batch, list | tuple):
        return [batch]
    leaves = []
    for part in batch:
        leaves += leaves_of(part)
    return leaves


def keep_busy(device: torch.device) -> None:
    """Queues some work on a GPU, so that the next copy has to wait its turn."""
    if device.type != "cpu":
        matrix = torch.ones(1024, 1024, device=device)
        torch.mm(matrix, matrix)


def read_onto(device: torch.device, loader: Iterable[Any]) -> list[Any]:
    """Reads one epoch, and returns a flat list of everything in its batches.

    Each float32 tensor is copied to the device without waiting. This would expose any generated loading code
    that reuses a batch's memory while the device is still reading it.
    """
    copies = []
    for batch in loader:
        keep_busy(device)
        for leaf in leaves_of(batch):
            if isinstance(leaf, torch.Tensor) and leaf.dtype == torch.float32:
                copies.append(leaf.to(device, non_blocking=True, copy=True))
            else:
                copies.append(leaf)
    return copies


def is_same(found: Any, expected: Any) -> bool:
    """Returns True if two values are equal.

    Tensors must also have the same dtype, but may differ in device.
    """
    if isinstance(expected, torch.Tensor):
        return bool(found.dtype == expected.dtype and torch.equal(found.cpu(), expected))
    return bool(found == expected)


def main(target: str) -> None:
    """Prints True if two epochs with the settings in loader_settings.py give a plain DataLoader's data.

    The self-check has just generated that file. `target` names a dataset in this package, such as
    "samples:Mixed".
    """
    module_name, class_name = target.split(":")
    module = importlib.import_module(f"{__package__}.{module_name}")
    make_dataset = getattr(module, class_name)
    snippet = importlib.import_module("loader_settings")

    dataset = make_dataset()
    if hasattr(snippet, "wrap_dataset"):
        dataset = snippet.wrap_dataset(dataset)
    loader = DataLoader(dataset, batch_size=BATCH_SIZE, **snippet.loader_kwargs)
    found = []
    for _epoch in range(EPOCHS):
        found += read_onto(training_device(), loader)

    plain_batches = list(DataLoader(make_dataset(), batch_size=BATCH_SIZE))
    expected = leaves_of(plain_batches) * EPOCHS
    is_unchanged = len(found) == len(expected) and all(map(is_same, found, expected))
    print(is_unchanged)


if __name__ == "__main__":
    main(sys.argv[1])
