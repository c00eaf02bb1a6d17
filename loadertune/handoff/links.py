"""The ways to get a batch from a producer to the consumer."""

import itertools
import time
from dataclasses import dataclass, field
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_storage

from loadertune.handoff.model import Copy, Way
from loadertune.handoff.payload import Payload, room_for, slices_of
from loadertune.remedies.by_value import printed

_SLICES = 8


@dataclass
class Envelope:
    """Travels with a batch. Times are perf_counter(), which all processes of a machine share."""

    stamp: int
    is_first: bool
    others: list[Any]
    began: float
    made: float = 0.0
    slot: int = 0
    before_put: Copy = field(default_factory=Copy)
    in_queue: Copy = field(default_factory=Copy)


def _private_bytes(tensors: list[Any]) -> int:
    return sum(len(tensor) for tensor in tensors if not tensor.is_shared())


def _pack_small_tensors() -> None:
    """Sends with the code that a tuning would print, whose own set-up acts only in a DataLoader's worker."""
    packer = printed.SmallTensorPacker()
    packer.usual_send = reduce_storage
    ForkingPickler.register(torch.UntypedStorage, packer.on_send)


@dataclass
class _PicklingProbe:
    """Unpickles as the time at which it was pickled, and the bytes not yet shared then."""

    tensors: list[torch.Tensor]

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ((time.perf_counter(), _private_bytes(self.tensors)),)


class QueueLink:
    """A new batch for each message, through one of multiprocessing's queues."""

    def __init__(self, way: Way, context: Any, depth: int) -> None:
        self._way = way
        self._queue = context.SimpleQueue() if way == "simple" else context.Queue(depth * (way == "bounded"))

    def open_producer(self) -> None:
        if self._way == "by-value":
            _pack_small_tensors()
        if self._way == "file-system":
            torch.multiprocessing.set_sharing_strategy("file_system")  # type: ignore[no-untyped-call]

    def make(self, payload: Payload, label: Envelope) -> list[torch.Tensor]:
        return payload.make(label.stamp)

    def put(self, label: Envelope, tensors: list[torch.Tensor]) -> None:
        parts: list[Any] = tensors
        if self._way == "arrays":
            parts = [tensor.numpy() for tensor in tensors]
        if self._way == "shared-slices":
            parts = [piece for tensor in tensors for piece in slices_of(tensor, _SLICES)]
        if self._way in ("shared-whole", "shared-slices"):
            private, began = _private_bytes(tensors), time.perf_counter()
            for part in parts:
                part.share_memory_()
            label.before_put = Copy(private - _private_bytes(tensors), time.perf_counter() - began)
        self._queue.put((label, _PicklingProbe(tensors), parts, _PicklingProbe(tensors)))

    def get(self) -> tuple[Envelope, list[Any]]:
        label, (began, private), parts, (ended, still_private) = self._queue.get()
        label.in_queue = Copy(private - still_private, ended - began)
        return label, parts

    def release(self, label: Envelope) -> None:
        """Nothing is reused."""


class RingLink:
    """Buffers that are shared once. Only their numbers travel: to the consumer when full, and back."""

    def __init__(self, context: Any, depth: int, payload: Payload) -> None:
        starts = list(itertools.accumulate(map(room_for, payload.sizes), initial=0))
        self._spans = [(start, start + size) for start, size in zip(starts, payload.sizes, strict=False)]
        self._buffer = torch.empty(depth, starts[-1], dtype=torch.uint8, device=payload.device)
        self._buffer.share_memory_()  # type: ignore[no-untyped-call]
        self._slots: list[list[torch.Tensor]] = []
        self._free, self._full = context.SimpleQueue(), context.SimpleQueue()
        for slot in range(depth):
            self._free.put(slot)

    def _tensors(self, slot: int) -> list[torch.Tensor]:
        self._slots = self._slots or [[row[start:end] for start, end in self._spans] for row in self._buffer]
        return self._slots[slot]

    def open_producer(self) -> None:
        self._tensors(0)

    def make(self, payload: Payload, label: Envelope) -> list[torch.Tensor]:
        label.slot = self._free.get()
        return payload.make(label.stamp, self._tensors(label.slot))

    def put(self, label: Envelope, tensors: list[torch.Tensor]) -> None:
        self._full.put(label)

    def get(self) -> tuple[Envelope, list[Any]]:
        label = self._full.get()
        return label, self._tensors(label.slot)

    def release(self, label: Envelope) -> None:
        self._free.put(label.slot)


Link = QueueLink | RingLink
