import multiprocessing
import os
import sys
import weakref
from typing import Any

import torch

from loadertune.remedies.printed_handover import Handover

# A worker sends large tensors in buffers of shared memory that it reuses. The
# training process marks a buffer as free once it has dropped the tensor.
LARGE_TENSOR_BYTES = 128 * 1024
MOST_BUFFERS = 16
MOST_OVERSIZE = 4  # A buffer may be this many times as large as its content.
HEADROOM = 1.125  # A new buffer leaves room for a larger batch.

# A buffer's first byte holds its state, and its content follows the header.
HEADER_BYTES = 64
FREE = 0  # The training process does not need the content.
SENT = 1  # The training process may still be using it.
ABANDONED = 2  # A forked process may be using it, for any length of time.

# The training process keeps a worker's buffers mapped while the worker lives.
buffers_of_workers: Any = weakref.WeakKeyDictionary()
forks_so_far = 0


def count_fork() -> None:
    """Counts a fork, since the child inherits the tensors that are alive."""
    global forks_so_far
    forks_so_far += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=count_fork)


def state_of(buffer: torch.Tensor) -> int:
    """Returns FREE, SENT or ABANDONED, from the buffer's first byte."""
    return int(buffer.numpy()[0])


def set_state(buffer: torch.Tensor, state: int) -> None:
    buffer.numpy()[0] = state


def content_of(buffer: torch.Tensor, size: int) -> Any:
    """Returns the bytes after the buffer's header, as a NumPy array.

    The array stays alive for as long as any tensor that is made from it.
    """
    return buffer[HEADER_BYTES : HEADER_BYTES + size].numpy()


def give_back(buffer: torch.Tensor, forks_at_arrival: int) -> None:
    """Lets the worker reuse the buffer, unless a forked child may use it."""
    if forks_so_far == forks_at_arrival:
        set_state(buffer, FREE)
    else:
        set_state(buffer, ABANDONED)


def receive_buffer(buffer: Any, size: int, slot: int, worker_pid: int) -> Any:
    """Returns a buffer's content as a storage, in the training process.

    The buffer goes back to the worker once every tensor on it is gone.
    """
    for worker in multiprocessing.active_children():
        if worker.pid == worker_pid:
            mapped = buffers_of_workers.setdefault(worker, {})
            mapped[slot] = buffer
    content = content_of(buffer, size)
    finalizer = weakref.finalize(content, give_back, buffer, forks_so_far)
    finalizer.atexit = False
    return torch.from_numpy(content).untyped_storage()


class BufferPool(Handover):
    """Reuses a worker's shared memory, which is slow to set up each time.

    When all its buffers are taken, torch shares a batch as it usually does.
    """

    sizes = range(LARGE_TENSOR_BYTES + 1, sys.maxsize)

    def __init__(self, megabytes: int) -> None:
        super().__init__()
        self.most_bytes = megabytes * 1024 * 1024
        self.buffers: dict[int, torch.Tensor] = {}  # Each has a slot number.
        # A slot is in here for as long as this worker uses its content.
        self.in_use: Any = weakref.WeakValueDictionary()

    def allocate(self, size: int) -> Any:
        """Returns a storage to collate into, in a buffer if one is free."""
        storage = self.take(size)
        if storage is None:
            return self.usual_allocate(size, device="cpu")
        return storage

    def send(self, storage: Any) -> Any:
        """Sends a storage's buffer. One outside the pool is copied in."""
        size = storage.nbytes()
        slot = self.unsent_slot_of(storage)
        if slot is None:
            copy = self.take(size)
            if copy is None:
                return self.usual_send(storage)
            copy.copy_(storage)
            slot = self.unsent_slot_of(copy)
        assert slot is not None
        buffer = self.buffers[slot]
        set_state(buffer, SENT)
        return receive_buffer, (buffer, size, slot, self.pid)

    def unsent_slot_of(self, storage: Any) -> int | None:
        """Returns the slot of the unsent buffer that holds this storage."""
        with self.lock:
            for slot, buffer in self.buffers.items():
                address = buffer.data_ptr() + HEADER_BYTES
                if address == storage.data_ptr() and state_of(buffer) == FREE:
                    return slot
        return None

    def take(self, size: int) -> Any:
        """Returns a storage in a buffer that no process uses, or None."""
        with self.lock:
            slot = self.slot_that_fits(size)
            if slot is None:
                slot = self.add_buffer(int(size * HEADROOM))
            if slot is None:
                return None
            content = content_of(self.buffers[slot], size)
            self.in_use[slot] = content
            return torch.from_numpy(content).untyped_storage()

    def slot_that_fits(self, size: int) -> int | None:
        """Returns the slot of the smallest free buffer that holds `size`.

        It returns None if there is none, or if that one is far too large.
        """
        for slot in self.unused_slots(FREE):
            if size <= self.capacity_of(slot) <= size * MOST_OVERSIZE:
                return slot
        return None

    def add_buffer(self, capacity: int) -> int | None:
        """Makes a buffer and returns its slot, or None if the pool is full."""
        slot = self.slot_for_a_new_buffer(capacity)
        if slot is not None:
            shared = self.usual_allocate(HEADER_BYTES + capacity, device="cpu")
            buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
            self.buffers[slot] = buffer.set_(shared)
        return slot

    def slot_for_a_new_buffer(self, capacity: int) -> int | None:
        """Chooses where in `self.buffers` a new buffer of this size goes.

        It adds a slot if the pool may grow and no buffer is abandoned.
        Otherwise it picks an idle buffer to replace, abandoned ones first. It
        returns None if no choice keeps the pool within its limits.
        """
        used_bytes = sum(map(self.capacity_of, self.buffers))
        spare_bytes = self.most_bytes - used_bytes
        abandoned = self.unused_slots(ABANDONED)
        can_grow = len(self.buffers) < MOST_BUFFERS and capacity <= spare_bytes
        if can_grow and not abandoned:
            return len(self.buffers)  # Slots are numbered from 0, in order.
        for slot in abandoned + self.unused_slots(FREE):
            # Replacing a buffer gives its bytes back to the pool.
            if capacity <= spare_bytes + self.capacity_of(slot):
                return slot
        return None

    def unused_slots(self, state: int) -> list[int]:
        """Returns the idle slots in this state, the smallest buffer first."""
        slots = []
        for slot, buffer in self.buffers.items():
            if slot not in self.in_use and state_of(buffer) == state:
                slots.append(slot)
        return sorted(slots, key=self.capacity_of)

    def capacity_of(self, slot: int) -> int:
        return len(self.buffers[slot]) - HEADER_BYTES


def init_worker(worker_id: int) -> None:
    BufferPool(megabytes=256).install()
