"""Says which start methods a platform has, for real or under `--like`, and whether we run as a rank."""

import multiprocessing
import os
import sys
from dataclasses import dataclass
from typing import cast

from loadertune.errors import LoadertuneError
from loadertune.results import CONTEXTS, Context, Like

# torch.distributed needs all of these environment variables to join processes as ranks.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class Rules:
    """How workers start and share tensors on this platform, or on the one that `--like` imitates."""

    default: Context  # The start method that a DataLoader uses unless it is given one.
    searched: tuple[Context, ...]  # The start methods to try, with the default first.
    file_system_sharing: bool = False  # True if trials must switch to this sharing, the only one of macOS.
    uses_a_device: bool = True  # False if this machine's accelerator is to be ignored.


def rules_for(like: Like | None, asked: tuple[Context, ...] | None) -> Rules:
    """Returns the start methods to try, and how tensors are shared, on this or an imitated platform.

    `like` is the platform that `--like` imitates, and `asked` has the start methods that `--contexts` names.
    Either may be None. It raises LoadertuneError if this platform cannot do what they ask.
    """
    methods = multiprocessing.get_all_start_methods()  # This is documented to list the default first.
    imitates_a_mac = like == "macos"
    is_a_mac = sys.platform == "darwin"
    if imitates_a_mac and "fork" not in methods:
        raise LoadertuneError(
            "--like macos needs a POSIX system: Windows has no forkserver. Run it on Linux."
        )
    default = cast(Context, methods[0])
    if like:
        default = "spawn"

    available = [context for context in CONTEXTS if context in methods]
    if like == "windows":
        available = ["spawn"]
    if asked:
        _require_available(asked, available, like)
        wanted = set(asked)
    else:
        wanted = set(available)
        if imitates_a_mac or is_a_mac:
            wanted.discard("fork")  # Forking is unsafe on macOS.
    searched = [context for context in CONTEXTS if context in wanted]
    if default in searched:
        searched.remove(default)
        searched.insert(0, default)

    # A Mac has no device of the kind that the machine which imitates it has.
    uses_a_device = is_a_mac or not imitates_a_mac
    return Rules(default, tuple(searched), file_system_sharing=imitates_a_mac, uses_a_device=uses_a_device)


def _require_available(asked: tuple[Context, ...], available: list[Context], like: Like | None) -> None:
    """Raises LoadertuneError if `--contexts` names a start method that is not available."""
    where = "on this platform"
    if like:
        where = "under --like windows"
    choices = ", ".join(available)
    for context in asked:
        if context not in available:
            raise LoadertuneError(f"--contexts: there is no {context} {where}. Choose from {choices}.")


def torchrun_ranks() -> int | None:
    """Returns the number of ranks if torchrun or a scheduler started this process as one, or else None."""
    if not all(name in os.environ for name in _RANK_VARIABLES):
        return None
    world_size = os.environ["WORLD_SIZE"]
    if not world_size.isdecimal():
        return None
    ranks = int(world_size)
    if ranks == 1 and "TORCHELASTIC_RUN_ID" not in os.environ:
        return None  # The container runtime Enroot sets those variables for any task.
    return ranks


def incomplete_launch() -> str | None:
    """Returns a warning if this is one of several launched tasks that cannot join as ranks, or else None.

    That is so if torch.distributed's environment variables, such as MASTER_ADDR, are not all set.
    """
    missing = [name for name in _RANK_VARIABLES if name not in os.environ]
    # SLURM_NTASKS would not do, since it is also set where srun has not started any tasks.
    texts = [os.environ.get("SLURM_STEP_NUM_TASKS", "")]
    if "RANK" in os.environ:
        texts.append(os.environ.get("WORLD_SIZE", ""))
    counts = [int(text) for text in texts if text.isdecimal()]
    tasks = max(counts, default=1)
    if tasks < 2 or not missing:
        return None
    return (
        f"This is one of {tasks} tasks, and each is tuning alone. To tune them together as ranks, start"
        f" loadertune with torchrun, or set {', '.join(missing)} (docs/ranks.md)."
    )
