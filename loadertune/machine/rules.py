"""Which start methods and sharing strategy a platform has, for real or under --like."""

import multiprocessing
import os
import sys
from dataclasses import dataclass
from typing import cast

from loadertune.errors import LoadertuneError
from loadertune.results import CONTEXTS, Context, Like

_OF_A_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class Rules:
    default: Context
    searched: tuple[Context, ...]  # the default first
    file_system_sharing: bool = False  # to be switched on; macOS itself has nothing else
    uses_a_device: bool = True


def rules_for(like: Like | None, asked: tuple[Context, ...] | None) -> Rules:
    methods = multiprocessing.get_all_start_methods()  # documented to list the default first
    if like == "macos" and "fork" not in methods:
        raise LoadertuneError(
            "--like macos needs a POSIX system: Windows has no forkserver. Run it on Linux."
        )
    default = "spawn" if like else cast(Context, methods[0])
    present = [c for c in CONTEXTS if c in methods and (like != "windows" or c == "spawn")]
    for context in asked or ():
        if context not in present:
            raise LoadertuneError(
                f"--contexts: there is no {context} {'under --like windows' if like else 'on this platform'}."
                f" Choose from {', '.join(present)}."
            )
    fork_is_unsafe = like == "macos" or sys.platform == "darwin"
    wanted = asked or [c for c in present if c != "fork" or not fork_is_unsafe]
    searched = sorted(set(wanted), key=lambda c: (c != default, CONTEXTS.index(c)))
    is_a_mac = like == "macos"  # which has no device of this machine's kind
    return Rules(default, tuple(searched), is_a_mac, not is_a_mac or sys.platform == "darwin")


def torchrun_ranks() -> int | None:
    """How many ranks there are, if this process is one that torchrun or a scheduler started."""
    started = all(name in os.environ for name in _OF_A_RANK)
    ranks = int(os.environ["WORLD_SIZE"]) if started and os.environ["WORLD_SIZE"].isdecimal() else None
    is_alone = ranks == 1 and "TORCHELASTIC_RUN_ID" not in os.environ  # Enroot sets them for any task
    return None if is_alone else ranks


def incomplete_launch() -> str | None:
    """A warning, if this is one of several tasks that cannot join as ranks."""
    missing = [name for name in _OF_A_RANK if name not in os.environ]
    counts = [os.environ.get("SLURM_STEP_NUM_TASKS", "")]  # SLURM_NTASKS is set without srun too
    counts += [os.environ.get("WORLD_SIZE", "")] * ("RANK" in os.environ)
    tasks = max((int(count) for count in counts if count.isdecimal()), default=1)
    if tasks < 2 or not missing:
        return None
    return (
        f"This is one of {tasks} tasks, and each is tuning alone. To tune them together as ranks, start"
        f" loadertune with torchrun, or set {', '.join(missing)} (docs/ranks.md)."
    )
