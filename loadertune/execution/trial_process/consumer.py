"""Uses a batch as training would. A shared batch's pages are mapped only once they are read."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from loadertune.execution.trial_process.accelerator import Accelerator
from loadertune.results.workload import PAGE_BYTES

_FEW_PAGES = 4 * PAGE_BYTES  # reading these would cost us more than it costs training
_DEEPEST = 6
_PLAIN = (str, bytes, int, float, type(None), np.ndarray, np.generic, type)


def consume(batch: Any, accelerator: Accelerator | None) -> None:
    tensors = _tensors_in(batch, _DEEPEST)
    if accelerator:
        accelerator.copy(tensors)
        return
    for tensor in tensors:
        is_large = tensor.numel() * tensor.element_size() > _FEW_PAGES
        if is_large and tensor.layout == torch.strided and tensor.is_cpu:
            _read_tensor(tensor)


def _tensors_in(thing: Any, depth: int) -> Iterator[torch.Tensor]:
    """This runs on the clock, so it passes over columns of plain values."""
    if isinstance(thing, torch.Tensor):
        yield thing
    elif depth and not isinstance(thing, _PLAIN):
        for part in _parts(thing):
            yield from _tensors_in(part, depth - 1)


def _parts(thing: Any) -> Any:
    if isinstance(thing, Mapping):
        return thing.values()
    if isinstance(thing, list | tuple):
        is_column = len(thing) > 8 and isinstance(thing[0], _PLAIN) and type(thing[0]) is type(thing[-1])
        return () if is_column else thing
    slots = (getattr(thing, name, None) for name in getattr(type(thing), "__slots__", None) or ())
    return [*getattr(thing, "__dict__", {}).values(), *slots]


def _read_tensor(tensor: torch.Tensor) -> None:
    """Only its own pages: without workers it may be a view of the whole dataset."""
    if tensor.is_nested:
        tensor = tensor.values()
    first = int(tensor.storage_offset()) * tensor.element_size()
    content = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage()).numpy()
    content[first : first + tensor.numel() * tensor.element_size() : PAGE_BYTES].sum()
