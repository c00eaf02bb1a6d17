"""The batch, as producers make it and as the consumer checks it.

Only sizes matter to the cost of sending, so every tensor is a flat array of bytes.
"""

import math
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

_WORD_BYTES = 8  # A checksum adds up words of this size, which is much quicker than adding bytes.
_CHECKSUM_MODULUS = 2**64
_CACHE_LINE_BYTES = 64


class Payload:
    """Makes copies of the saved batch to send, and checks the ones that arrive."""

    def __init__(self, path: Path, device: str = "cpu") -> None:
        """Loads the batch to send from a file, and prepares to check the copies that arrive.

        Each copy is marked with a small number, its stamp, so its expected checksum depends on that number.
        """
        arrays, self.others = pickle.loads(path.read_bytes())
        self.device = device
        self._originals = []
        for array in arrays:
            tensor = torch.from_numpy(array).clone()
            self._originals.append(tensor.to(device))
        self.sizes = [len(original) for original in self._originals]
        # The checksum is linear in the stamp, so two stamps are enough to predict it for any other.
        self._checksum_at_zero = _checksum(self.make(stamp=0))
        self._checksum_per_stamp = _checksum(self.make(stamp=1)) - self._checksum_at_zero

    def make(self, stamp: int, into: list[torch.Tensor] | None = None) -> list[torch.Tensor]:
        """Writes every byte of a batch, into new tensors or the given ones, and returns those.

        The stamp is a number under 256 that goes into each tensor's first and last byte. It tells this
        batch from the one before.
        """
        tensors = into
        if not tensors:
            tensors = [torch.empty_like(original) for original in self._originals]
        for tensor, original in zip(tensors, self._originals, strict=True):
            tensor.copy_(original)
            view: Any = tensor
            if tensor.is_cpu:
                view = tensor.numpy()  # NumPy sets single items much faster.
            view[0] = stamp
            view[-1] = stamp
        if self.device == "cuda":
            torch.cuda.synchronize()  # The consumer's CUDA stream does not wait for ours.
        return tensors

    def check(self, parts: list[Any], stamp: int) -> None:
        """Raises RuntimeError unless these parts hold the batch that was made with this stamp.

        It reads every byte, so that a way cannot look fast by mapping memory that nobody touches.
        """
        expected = self._checksum_at_zero + stamp * self._checksum_per_stamp
        difference = _checksum(parts) - expected
        if difference % _CHECKSUM_MODULUS != 0:
            raise RuntimeError("the consumer read other data than was sent")


def slices_of(tensor: torch.Tensor, count: int) -> list[torch.Tensor]:
    """Cuts a tensor of bytes into about `count` views. The cuts are at whole words, to keep the checksum."""
    words_in_a_slice = max(1, len(tensor) // count // _WORD_BYTES)
    size = words_in_a_slice * _WORD_BYTES
    return [tensor[first : first + size] for first in range(0, len(tensor), size)]


def room_for(size: int) -> int:
    """Rounds a tensor's size up to whole cache lines, so that the next one in a buffer starts on one."""
    return math.ceil(size / _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES


def _checksum(parts: list[Any]) -> int:
    """Returns the sum of all the whole words in these tensors or arrays, and of the bytes left over."""
    total = 0
    for part in parts:
        words_end = len(part) // _WORD_BYTES * _WORD_BYTES
        is_a_tensor = isinstance(part, torch.Tensor)
        if is_a_tensor and not part.is_cpu:
            words = part[:words_end].view(torch.int64)
            total += int(words.sum())
            total += int(part[words_end:].sum())
        else:
            array = part.numpy() if is_a_tensor else part
            words = array[:words_end].view(np.uint64)
            total += int(words.sum())
            total += sum(array[words_end:].tolist())
    return total
