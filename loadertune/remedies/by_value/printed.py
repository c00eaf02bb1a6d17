import ctypes
from typing import Any

import torch

from loadertune.remedies.printed_handover import Handover

SMALL_TENSOR_BYTES = 64 * 1024
BLOCK_BYTES = 1024 * 1024


def copy_out(block: torch.Tensor, start: int, size: int) -> Any:
    """Copies one tensor's bytes out of a block, in the training process."""
    return block[start : start + size].clone().untyped_storage()


class SmallTensorPacker(Handover):
    """Sends many small tensors in one block of shared memory.

    torch would set up a block for each, which costs more than a copy. No part
    of a block is written twice. The bytes stay out of the queue's pipe, since
    a worker that ends during a long write would block the queue.
    """

    sizes = range(1, SMALL_TENSOR_BYTES + 1)
    free_bytes = 0  # This many bytes are unused at the end of the block.

    def allocate(self, size: int) -> Any:
        """Returns ordinary memory to collate into, since `send` copies it."""
        private: Any = torch.empty(size, dtype=torch.uint8, device="cpu")
        return private.untyped_storage()

    def send(self, storage: Any) -> Any:
        """Appends the storage to the block, and says how to get it out."""
        size = storage.nbytes()
        with self.lock:
            if size > self.free_bytes:
                self.start_a_block()
            start = BLOCK_BYTES - self.free_bytes
            self.free_bytes -= size
            destination = self.block.data_ptr() + start
            ctypes.memmove(destination, storage.data_ptr(), size)
            return copy_out, (self.block, start, size)

    def start_a_block(self) -> None:
        """Replaces the current block of shared memory with an empty one."""
        block: Any = torch.empty(BLOCK_BYTES, dtype=torch.uint8, device="cpu")
        self.block = block.share_memory_()
        self.free_bytes = BLOCK_BYTES


def init_worker(worker_id: int) -> None:
    SmallTensorPacker().install()
