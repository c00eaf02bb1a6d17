import io
import multiprocessing.reduction
import os
import sys
import threading
from typing import Any

import torch

from loadertune.remedies.printed_fallback import warn_of_fallback

# A worker normally sends each tensor to the training process in a new block
# of shared memory. The code below sends some tensors in a cheaper way, but
# only on the platforms where that has been tested.
TESTED_PLATFORMS = ("linux",)


def is_tested_here() -> bool:
    """Returns True if it is known to be safe to change how tensors travel."""
    if sys.platform not in TESTED_PLATFORMS:
        return False
    if "darwin" in TESTED_PLATFORMS:
        return True
    # Apple's GPU may still be reading a tensor after the tensor is gone.
    return not torch.backends.mps.is_available()


def collate_allocates_as_expected() -> bool:
    """Returns True if default_collate gets its memory from `_new_shared`.

    That method of torch's is private, so this collates one sample to see.
    """
    sizes = []

    def record(size: int, *, device: Any) -> Any:
        sizes.append(size)
        return storage_class(size)

    sample = torch.zeros(1, dtype=torch.int32, device="cpu")
    storage_class: Any = torch.UntypedStorage
    original = vars(storage_class).get("_new_shared")  # It may be inherited.
    storage_class._new_shared = record
    try:
        torch.utils.data.default_collate([sample])
    finally:
        del storage_class._new_shared
        if original is not None:
            storage_class._new_shared = original
    return sizes == [sample.nbytes]


class Handover:
    """Changes how a worker sends some tensors to the training process.

    A subclass defines `allocate` and `send` for the tensor storages whose size
    in bytes is in `sizes`. All other storages are left to torch, and so are
    those that are in shared memory already.
    """

    sizes: range

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.lock = threading.Lock()  # A queue sends from another thread.

    def allocate(self, size: int) -> Any:
        """Returns a storage for default_collate to stack samples into."""
        raise NotImplementedError

    def send(self, storage: Any) -> Any:
        """Returns a function that rebuilds the storage, and its arguments."""
        raise NotImplementedError

    def install(self) -> None:
        """Patches this process, unless torch is not as this code expects."""
        if not is_tested_here():
            return
        storage_class: Any = torch.UntypedStorage
        try:
            pickler = multiprocessing.reduction.ForkingPickler(io.BytesIO())
            register = pickler.register
            self.usual_send = pickler.dispatch_table[storage_class]
            self.usual_allocate = storage_class._new_shared
            is_as_expected = collate_allocates_as_expected()
            if is_as_expected:
                register(storage_class, self.on_send)
        except (AttributeError, KeyError, TypeError):
            is_as_expected = False
        if is_as_expected:
            storage_class._new_shared = self.on_allocate
        else:
            warn_of_fallback("This torch shares tensors in a new way")

    def handles(self, size: int, device: Any) -> bool:
        """Returns True if the subclass is to handle a storage like this."""
        is_the_worker = os.getpid() == self.pid  # It may have forked a child.
        return is_the_worker and size in self.sizes and str(device) == "cpu"

    def on_allocate(self, size: int, *, device: Any = "cpu") -> Any:
        """Runs in place of torch's `_new_shared`, which allocates a batch."""
        if self.handles(size, device):
            return self.allocate(size)
        return self.usual_allocate(size, device=device)

    def on_send(self, storage: Any) -> Any:
        """Runs in place of torch's function for pickling a storage."""
        is_ours = self.handles(storage.nbytes(), storage.device)
        if is_ours and not storage.is_shared():
            return self.send(storage)
        return self.usual_send(storage)
