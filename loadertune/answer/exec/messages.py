"""Writes `exec`'s few lines to the process's own standard error, even if the script has replaced that."""

import contextlib
import functools
import os
import sys

import torch

from loadertune.units import printable


def say(text: str) -> None:
    """Prints one line after whatever the script has printed so far."""
    with contextlib.suppress(OSError, ValueError):  # The script may have closed the stream.
        if sys.__stderr__:
            sys.stdout.flush()
            print(f"loadertune: {printable(text)}", file=sys.__stderr__, flush=True)


@functools.cache
def say_once(text: str) -> None:
    """Prints a line on rank 0 only, and only the first time that it is given."""
    rank, _ = rank_and_world_size()
    if rank == 0:
        say(text)


def rank_and_world_size() -> tuple[int, int]:
    """Returns this process's rank, and the number of ranks."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank = os.environ.get("RANK", "")
    world_size = os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal() and world_size.isdecimal():
        return int(rank), int(world_size)
    return 0, 1
