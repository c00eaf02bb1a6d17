# mypy: allow-untyped-calls
import multiprocessing

import torch

USED, WASTED, CLEARS = range(3)  # These are the places in Store.counts.
SIZE_BYTES = 8  # Each entry begins with its size.


class Store:
    """Numbered slots for bytes, in memory that all workers share.

    Entries are appended, so readers need no lock. Once the memory is full
    and replaced entries waste much of it, the store starts again empty.
    """

    def __init__(self, slots: int, megabytes: int) -> None:
        storage = torch.UntypedStorage._new_shared(megabytes << 20)
        self.memory = torch.empty(0, dtype=torch.uint8).set_(storage)
        self.starts = torch.full((slots,), -1).share_memory_()
        self.counts = torch.zeros(3, dtype=torch.int64).share_memory_()
        self.lock = multiprocessing.get_context("spawn").Lock()
        self.lock_is_lost = False

    def get(self, slot: int) -> bytes | None:
        counts = self.counts.numpy()
        clears_before = counts[CLEARS]
        start = int(self.starts.numpy()[slot])
        if start < 0:
            return None
        end = start + self._size_at(start)
        data = self.memory.numpy()[start + SIZE_BYTES : end].tobytes()
        if counts[CLEARS] != clears_before:
            return None  # It may have been overwritten as it was copied.
        return data

    def used_bytes(self) -> int:
        return int(self.counts.numpy()[USED])

    def accepts(self, slot: int) -> bool:
        """Returns False if there is no point in calling `put`."""
        has_room = self.used_bytes() < len(self.memory)
        would_replace = self.starts.numpy()[slot] >= 0
        return bool(has_room or would_replace) and not self.lock_is_lost

    def put(self, slot: int, data: bytes) -> None:
        if self.lock_is_lost or not self.lock.acquire(timeout=1):
            self.lock_is_lost = True  # A worker died while it held it.
            return
        try:
            self._discard(slot)
            self._append(slot, data)
        finally:
            self.lock.release()

    def _size_at(self, start: int) -> int:
        header = self.memory.numpy()[start : start + SIZE_BYTES]
        return int.from_bytes(header.tobytes(), "little")

    def _discard(self, slot: int) -> None:
        starts = self.starts.numpy()
        if starts[slot] >= 0:
            self.counts.numpy()[WASTED] += self._size_at(starts[slot])
            starts[slot] = -1

    def _append(self, slot: int, data: bytes) -> None:
        memory = self.memory.numpy().data
        counts = self.counts.numpy()
        size = SIZE_BYTES + len(data)
        if size > len(memory):
            return
        if counts[USED] + size > len(memory):
            if counts[WASTED] < len(memory) // 8:
                counts[USED] = len(memory)
                return
            self.starts.numpy().fill(-1)
            counts[CLEARS] += 1
            counts[USED] = 0
            counts[WASTED] = 0
        start = int(counts[USED])
        counts[USED] += size
        header = size.to_bytes(SIZE_BYTES, "little")
        memory[start : start + SIZE_BYTES] = header
        memory[start + SIZE_BYTES : start + size] = data
        # The entry is listed last, so that no reader finds half of it.
        self.starts.numpy()[slot] = start
