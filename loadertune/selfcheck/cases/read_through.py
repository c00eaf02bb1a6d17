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
EPOCHS = 2  # A cache serves only the second.


def leaves_of(batch: Any) -> list[Any]:
    """Returns the tensors and the plain values that a batch holds."""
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
    if isinstance(expected, torch.Tensor):
        return bool(found.dtype == expected.dtype and torch.equal(found.cpu(), expected))
    return bool(found == expected)


def main(target: str) -> None:
    module_name, class_name = target.split(":")
    make_dataset = getattr(importlib.import_module(f"{__package__}.{module_name}"), class_name)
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
    print(len(found) == len(expected) and all(map(is_same, found, expected)))


if __name__ == "__main__":
    main(sys.argv[1])
