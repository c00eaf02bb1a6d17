import multiprocessing
import os
import threading
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

HEADER = 64  # bytes; the first is 1 while the training process needs the rest


def as_bytes(storage: Any) -> Any:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def receive_buffer(buffer: Any, size: int, number: int, sender: int) -> Any:
    """The buffer stays taken until every view of this storage is gone."""
    for worker in multiprocessing.active_children():
        if worker.pid == sender:  # keep it mapped for as long as the worker
            vars(worker)[f"buffer {number}"] = buffer
    window, owner = buffer[HEADER : HEADER + size].numpy(), os.getpid()

    def give_back() -> None:
        if os.getpid() == owner:  # not a forked copy
            buffer.numpy()[0] = 0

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
            free = [n for n in free if not self.buffers[n].numpy()[0]]
            fitting = [n for n in free if size <= sizes[n] <= 4 * size]
            if fitting:
                number = min(fitting, key=sizes.__getitem__)
            else:
                roomy = size + size // 8  # the next batch may be larger
                number, left = len(sizes), self.room - sum(sizes.values())
                if number == 16 or roomy > left:  # replace one that is free
                    spare = [n for n in free if roomy <= left + sizes[n]]
                    if not spare:
                        return None
                    number = min(spare, key=sizes.__getitem__)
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
        self.buffers[number].numpy()[0] = 1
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
