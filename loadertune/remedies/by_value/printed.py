import ctypes
import functools
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_storage


def send_small_by_value(storage: Any) -> Any:
    """Copying a small tensor is cheaper than sharing its memory."""
    size = storage.nbytes()
    if storage.device.type != "cpu" or not 0 < size <= 65536:
        return reduce_storage(storage)
    load = functools.partial(type(storage).from_buffer, dtype=torch.uint8)
    return load, (ctypes.string_at(storage.data_ptr(), size),)


def init_worker(worker_id: int) -> None:
    ForkingPickler.register(torch.UntypedStorage, send_small_by_value)
