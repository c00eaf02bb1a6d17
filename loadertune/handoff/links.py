"""The ways to get a batch from a producer process to the consumer.

Every link has the same methods. A producer calls `open_producer` once, and then `make` and `put` for each
batch. The consumer calls `get`, reads the batch, and calls `release`.
"""

import time
from dataclasses import dataclass, field
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_storage

from loadertune.handoff.model import Copy, Way
from loadertune.handoff.payload import Payload, room_for, slices_of
from loadertune.remedies.by_value import printed

_SLICES = 8  # The way "shared-slices" cuts each tensor into this many views.


@dataclass
class Envelope:
    """The facts that travel with a batch.

    Its times are from perf_counter(), whose clock all the processes of a machine share.
    """

    stamp: int  # This number is written into the batch, to tell it from the one before.
    is_first: bool  # True for a producer's first batch, which also pays for setting up.
    others: list[Any]  # The parts of the batch that are not tensors.
    began: float  # The time at which the producer began to make the batch.
    made: float = 0.0  # The time at which it was ready to be sent.
    slot: int = 0  # The number of the ring's buffer that holds it.
    before_put: Copy = field(default_factory=Copy)  # What `share_memory_()` copied before `put()`.
    in_queue: Copy = field(default_factory=Copy)  # What the queue copied as it pickled the batch.


def _private_bytes(tensors: list[Any]) -> int:
    """Returns the total size of those of these byte tensors that are not in shared memory."""
    return sum(len(tensor) for tensor in tensors if not tensor.is_shared())


def _pack_small_tensors() -> None:
    """Makes this process send small tensors packed together, and not each in its own shared memory.

    That is what the `by-value` code does, which a tuning may print. It is installed by hand here, since its
    own set-up acts only in a DataLoader's worker.
    """
    packer = printed.SmallTensorPacker()
    packer.usual_send = reduce_storage
    ForkingPickler.register(torch.UntypedStorage, packer.on_send)


@dataclass
class _PicklingProbe:
    """Unpickles as a pair: the time at which it was pickled, and the tensors' unshared bytes at that time.

    One of these on each side of the tensors in a message shows what pickling them copied, and how long
    that took.
    """

    tensors: list[torch.Tensor]

    def __reduce__(self) -> tuple[Any, ...]:
        observation = time.perf_counter(), _private_bytes(self.tensors)
        return tuple, (observation,)


class QueueLink:
    """Sends each batch in newly allocated tensors, through one of multiprocessing's queues."""

    def __init__(self, way: Way, context: Any, depth: int) -> None:
        """Makes the kind of queue that `way` asks for. Only a bounded one is limited to `depth` batches."""
        self._way = way
        if way == "simple":
            self._queue = context.SimpleQueue()
        elif way == "bounded":
            self._queue = context.Queue(maxsize=depth)
        else:
            self._queue = context.Queue()

    def open_producer(self) -> None:
        """Sets up how the calling producer process shares tensors."""
        if self._way == "by-value":
            _pack_small_tensors()
        if self._way == "file-system":
            torch.multiprocessing.set_sharing_strategy("file_system")  # type: ignore[no-untyped-call]

    def make(self, payload: Payload, envelope: Envelope) -> list[torch.Tensor]:
        """Returns the next batch in newly allocated tensors, marked with the envelope's number (`stamp`)."""
        return payload.make(envelope.stamp)

    def put(self, envelope: Envelope, tensors: list[torch.Tensor]) -> None:
        """Sends a batch through the queue, and records in its envelope what `share_memory_()` copied first.

        Only two of the ways of sending call that. The probes around the tensors show the consumer what the
        queue's own pickling copied.
        """
        parts = self._parts_to_send(tensors)
        if self._way in ("shared-whole", "shared-slices"):
            private_before = _private_bytes(tensors)
            began = time.perf_counter()
            for part in parts:
                part.share_memory_()
            copied_bytes = private_before - _private_bytes(tensors)
            envelope.before_put = Copy(copied_bytes, time.perf_counter() - began)
        self._queue.put((envelope, _PicklingProbe(tensors), parts, _PicklingProbe(tensors)))

    def _parts_to_send(self, tensors: list[torch.Tensor]) -> list[Any]:
        """Returns the batch in the form whose sending is being timed: tensors, NumPy arrays or slices."""
        if self._way == "arrays":
            return [tensor.numpy() for tensor in tensors]
        if self._way == "shared-slices":
            slices = []
            for tensor in tensors:
                slices += slices_of(tensor, _SLICES)
            return slices
        return tensors

    def get(self) -> tuple[Envelope, list[Any]]:
        """Waits for the next batch, and records in its envelope what the queue copied to send it."""
        envelope, before_pickling, parts, after_pickling = self._queue.get()
        began, private_before = before_pickling
        ended, private_after = after_pickling
        envelope.in_queue = Copy(private_before - private_after, ended - began)
        return envelope, parts

    def release(self, envelope: Envelope) -> None:
        """Does nothing, since a queue reuses no memory."""


class RingLink:
    """Sends batches in a fixed set of buffers, or slots, that are put in shared memory once.

    Only a slot's number travels: to the consumer when the slot is full, and back when it has been read.
    """

    def __init__(self, context: Any, depth: int, payload: Payload) -> None:
        """Allocates `depth` slots, each with room for all the tensors of a batch, and marks them free."""
        self._spans = []  # These say where each tensor starts and ends within a slot.
        slot_bytes = 0
        for size in payload.sizes:
            self._spans.append((slot_bytes, slot_bytes + size))
            slot_bytes += room_for(size)
        self._buffer = torch.empty(depth, slot_bytes, dtype=torch.uint8, device=payload.device)
        self._buffer.share_memory_()  # type: ignore[no-untyped-call]
        self._slots: list[list[torch.Tensor]] = []
        self._free = context.SimpleQueue()
        self._full = context.SimpleQueue()
        for slot in range(depth):
            self._free.put(slot)

    def _tensors(self, slot: int) -> list[torch.Tensor]:
        """Returns the tensors of one slot. Each process makes its views of the buffer on first use."""
        if not self._slots:
            for row in self._buffer:
                views = [row[start:end] for start, end in self._spans]
                self._slots.append(views)
        return self._slots[slot]

    def open_producer(self) -> None:
        """Makes the calling producer's views of the buffer now, so that this is not timed."""
        self._tensors(0)

    def make(self, payload: Payload, envelope: Envelope) -> list[torch.Tensor]:
        """Waits for a free shared buffer, writes a batch into it, and notes which in the envelope."""
        envelope.slot = self._free.get()
        return payload.make(envelope.stamp, into=self._tensors(envelope.slot))

    def put(self, envelope: Envelope, tensors: list[torch.Tensor]) -> None:
        """Tells the consumer which shared buffer holds a new batch. The tensors need not travel."""
        self._full.put(envelope)

    def get(self) -> tuple[Envelope, list[Any]]:
        """Waits for a shared buffer to be filled, and returns its batch's timing record and its tensors."""
        envelope = self._full.get()
        return envelope, self._tensors(envelope.slot)

    def release(self, envelope: Envelope) -> None:
        """Gives a shared buffer that has been read back to the producers, to be filled again."""
        self._free.put(envelope.slot)


Link = QueueLink | RingLink
