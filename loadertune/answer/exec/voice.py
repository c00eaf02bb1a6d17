"""Writes `exec`'s few lines to the process's own standard error, even if the script has replaced that."""

import contextlib
import functools
import os
import sys

import torch

from loadertune.units import printable


def say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # The script may have closed the stream.
        if sys.__stderr__:
            sys.stdout.flush()
            print(f"loadertune: {printable(text)}", file=sys.__stderr__, flush=True)


@functools.cache
def say_once(text: str) -> None:
    """Only the first rank speaks."""
    rank, _ = rank_and_ranks()
    if rank == 0:
        say(text)


def rank_and_ranks() -> tuple[int, int]:
    """Returns this process's rank, and the number of ranks."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank = os.environ.get("RANK", "")
    ranks = os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal() and ranks.isdecimal():
        return int(rank), int(ranks)
    return 0, 1
