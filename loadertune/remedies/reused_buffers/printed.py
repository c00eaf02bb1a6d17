import multiprocessing
import os
import threading
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

HEADER = 64  # bytes; the first says who needs the rest:
FREE, SENT, ABANDONED = range(3)
FORKS = [0]  # This counts the forks of this process.


def count_fork() -> None:
    FORKS[0] += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=count_fork)


def as_bytes(storage: Any) -> Any:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def receive_buffer(buffer: Any, size: int, number: int, sender: int) -> Any:
    """The buffer stays taken until every view of this storage is gone."""
    for worker in multiprocessing.active_children():
        if worker.pid == sender:  # keep it mapped for as long as the worker
            vars(worker)[f"buffer {number}"] = buffer
    window = buffer[HEADER : HEADER + size].numpy()
    forks_before = FORKS[0]

    def give_back() -> None:
        # A forked process has the batch too, for however long it likes.
        was_forked = FORKS[0] != forks_before
        buffer.numpy()[0] = ABANDONED if was_forked else FREE

    weakref.finalize(window, give_back).atexit = False
    return torch.from_numpy(window).untyped_storage()


class BufferPool:
    """A worker's shared memory. When it is full, torch does as usual."""

    def __init__(self, megabytes: int) -> None:
        self.room, self.lock = megabytes << 20, threading.Lock()
        self.buffers: dict[int, Any] = {}
        self.in_use: Any = weakref.WeakValueDictionary()  # by this worker
        storages: Any = torch.UntypedStorage
        self.torchs_new, storages._new_shared = storages._new_shared, self.new
        self.torchs_send = vars(ForkingPickler)["_extra_reducers"][storages]
        ForkingPickler.register(storages, self.send)

    def take(self, size: int) -> Any:
        """A storage in a buffer that neither process uses, or None."""
        with self.lock:
            sizes = {n: len(b) - HEADER for n, b in self.buffers.items()}
            free = [n for n in sizes if n not in self.in_use]
            states = {n: self.buffers[n].numpy()[0] for n in free}
            abandoned = [n for n in free if states[n] == ABANDONED]
            free = [n for n in free if states[n] == FREE]
            free.sort(key=sizes.__getitem__)
            fitting = [n for n in free if size <= sizes[n] <= 4 * size]
            if fitting:
                number = fitting[0]
            else:
                roomy = size + size // 8  # the next batch may be larger
                number, left = len(sizes), self.room - sum(sizes.values())
                if abandoned or number == 16 or roomy > left:  # replace one
                    unused = abandoned + free
                    spare = [n for n in unused if roomy <= left + sizes[n]]
                    if not spare:
                        return None
                    number = spare[0]
                buffer = as_bytes(self.torchs_new(HEADER + roomy))
                self.buffers[number] = buffer
            window = self.buffers[number][HEADER : HEADER + size].numpy()
            self.in_use[number] = window
            return torch.from_numpy(window).untyped_storage()

    def new(self, size: int, *, device: Any = "cpu") -> Any:
        """The default collate_fn stacks its samples into this."""
        is_large = size > 1 << 17 and str(device) == "cpu"
        storage = self.take(size) if is_large else None
        if storage is None:
            return self.torchs_new(size, device=device)
        return storage

    def send(self, storage: Any) -> Any:
        size = storage.nbytes()
        if size <= 1 << 17 or storage.is_shared() or storage.is_cuda:
            return self.torchs_send(storage)
        if (number := self.number_of(storage)) is None:
            if (copy := self.take(size)) is None:
                return self.torchs_send(storage)
            number = self.number_of(copy.copy_(storage))
        assert number is not None
        self.buffers[number].numpy()[0] = SENT
        buffer = self.buffers[number]
        return receive_buffer, (buffer, size, number, os.getpid())

    def number_of(self, storage: Any) -> int | None:
        """Of the buffer that holds it, unless that was sent already."""
        for number, buffer in list(self.buffers.items()):
            if buffer.data_ptr() + HEADER == storage.data_ptr():
                return None if buffer.numpy()[0] else number
        return None


def init_worker(worker_id: int) -> None:
    # Batches reuse shared memory, which is dear to set up each time.
    BufferPool(megabytes=256)
