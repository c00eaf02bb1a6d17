"""Uses a batch as training would, so that a trial pays the whole cost of receiving it.

A batch from a worker lies in shared memory, whose pages are mapped only once they are read. So its tensors
are copied to the device if there is one, and otherwise one byte of each page is read.
"""

import functools
import types
from typing import Any

import numpy as np
import torch

from loadertune.analysis.objects import children
from loadertune.results.workload import PAGE_BYTES
from loadertune.trial.timing.accelerator import Accelerator

_FEW_PAGES = 4 * PAGE_BYTES  # Reading these would cost us more than it costs training.
_DEEPEST = 6  # Tensors are looked for down to this depth in a batch.
_LONGEST_RECORD = 8  # A longer list is taken for a column, whose items are all of one kind.
_SEQUENCES = (list, tuple)
# These types are not searched for tensors. The tensors behind a method or a partial are not the batch's own.
_PLAIN = (
    str,
    bytes,
    int,
    float,
    type(None),
    np.ndarray,
    np.generic,
    type,
    types.MethodType,
    functools.partial,
)


def consume(batch: Any, accelerator: Accelerator | None) -> None:
    """Copies a batch's tensors to the accelerator, or reads the pages of those that stay on the CPU.

    A batch in shared memory costs time only once it is read, so a trial must use it as training would.
    """
    tensors: list[torch.Tensor] = []
    if isinstance(batch, torch.Tensor):
        tensors.append(batch)
    elif not isinstance(batch, _PLAIN):
        _collect_tensors(batch, _DEEPEST, tensors)
    if accelerator:
        tensors = accelerator.copy(tensors)  # Training would read on the host what the device refuses.
    for tensor in tensors:
        is_large = tensor.numel() * tensor.element_size() > _FEW_PAGES
        if is_large and tensor.layout == torch.strided and tensor.is_cpu:
            _read_tensor(tensor)


def _collect_tensors(thing: Any, depth: int, tensors: list[torch.Tensor]) -> None:
    """Adds the tensors inside a batch to the list. To be quick, it skips long lists of plain values."""
    if isinstance(thing, _SEQUENCES) and len(thing) > _LONGEST_RECORD:
        first = thing[0]
        if isinstance(first, _PLAIN) and type(first) is type(thing[-1]):
            return
    for _, child in children(thing):
        if isinstance(child, torch.Tensor):
            tensors.append(child)
        elif depth > 1 and not isinstance(child, _PLAIN):
            _collect_tensors(child, depth - 1, tensors)


def _read_tensor(tensor: torch.Tensor) -> None:
    """Reads one byte from each page of a tensor, which makes the system map those pages.

    It leaves out the rest of the storage, since without workers a batch may be a view of the whole dataset.
    """
    if tensor.is_nested:
        tensor = tensor.values()
    first_byte = int(tensor.storage_offset()) * tensor.element_size()
    end_byte = first_byte + tensor.numel() * tensor.element_size()
    storage_as_bytes = torch.empty(0, dtype=torch.uint8, device="cpu")
    storage_as_bytes.set_(tensor.untyped_storage())
    one_byte_of_each_page = storage_as_bytes.numpy()[first_byte:end_byte:PAGE_BYTES]
    one_byte_of_each_page.sum()
