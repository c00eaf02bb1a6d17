import functools
import multiprocessing
import os
import sys

import torch


@functools.cache
def say_once(message: str) -> None:
    """Writes to standard error, on rank 0 only and never in a worker."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        is_first = torch.distributed.get_rank() == 0
    else:
        is_main = multiprocessing.current_process().name == "MainProcess"
        is_first = is_main and os.environ.get("RANK", "0") == "0"
    if is_first:
        print(message, file=sys.stderr)
