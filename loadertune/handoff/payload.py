"""The batch as producers make it and as the consumer checks it. Only sizes matter, so it is all bytes."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

_WORD = 8
_WRAP = 2**64


class Payload:
    def __init__(self, path: Path, device: str = "cpu") -> None:
        arrays, self.others = pickle.loads(path.read_bytes())
        self.device = device
        self._originals = [torch.from_numpy(array).clone().to(device) for array in arrays]
        self.sizes = [len(original) for original in self._originals]
        self._plain, once = (_checksum(self.make(stamp)) for stamp in (0, 1))
        self._per_stamp = once - self._plain

    def make(self, stamp: int, into: list[torch.Tensor] | None = None) -> list[torch.Tensor]:
        """Writes every byte. The stamp, under 256, tells this batch from the one before it."""
        tensors = into or [torch.empty_like(original) for original in self._originals]
        for tensor, original in zip(tensors, self._originals, strict=True):
            tensor.copy_(original)
            view: Any = tensor.numpy() if tensor.is_cpu else tensor
            view[0] = view[-1] = stamp
        if self.device == "cuda":
            torch.cuda.synchronize()  # the consumer's stream knows nothing of ours
        return tensors

    def check(self, parts: list[Any], stamp: int) -> None:
        """Reads every byte, so that a mapping that nobody touched cannot win."""
        if (_checksum(parts) - self._plain - stamp * self._per_stamp) % _WRAP:
            raise RuntimeError("the consumer read other data than was sent")


def slices_of(tensor: torch.Tensor, count: int) -> list[torch.Tensor]:
    """Cut at whole words, which keeps the checksum."""
    size = max(1, len(tensor) // count // _WORD) * _WORD
    return [tensor[first : first + size] for first in range(0, len(tensor), size)]


def room_for(size: int) -> int:
    """In a buffer of several tensors, each starts on a cache line."""
    return -(-size // 64) * 64


def _checksum(parts: list[Any]) -> int:
    total = 0
    for part in parts:
        whole = len(part) // _WORD * _WORD
        if isinstance(part, torch.Tensor) and not part.is_cpu:
            total += int(part[:whole].view(torch.int64).sum()) + int(part[whole:].sum())
        else:
            array = part.numpy() if isinstance(part, torch.Tensor) else part
            total += int(array[:whole].view(np.uint64).sum()) + sum(array[whole:].tolist())
    return total
