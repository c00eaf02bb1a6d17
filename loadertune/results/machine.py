"""Describes the machine that a tuning ran on, and how much of it the tuning was allowed to use."""

from dataclasses import dataclass
from typing import Literal

from loadertune.results.settings import Context

Like = Literal["macos", "windows"]  # The platforms whose rules `--like` can emulate.

_BUSY_CORES = 0.5
_BUSY_SHARE = 0.2


def is_busy(busy_cpus: float, cpus: float) -> bool:
    """Return True if other programs, which use `busy_cpus` of our `cpus` cores, would change the timings.

    That takes half a core, or half of the cores if there is less than one, and also a fifth of all cores.
    """
    least_cores = min(_BUSY_CORES, cpus / 2)
    return busy_cpus >= max(least_cores, _BUSY_SHARE * cpus)


@dataclass(frozen=True)
class Machine:
    """A machine's software and usable resources. Sizes are bytes, and None is no known limit."""

    platform: str  # This is `sys.platform`.
    system: str
    processor: str
    python: str
    cpus: float
    cpus_limited_by: str
    memory_total: int
    memory_free: int
    memory_limited_by: str
    shared_memory_free: int | None
    descriptor_limit: int | None
    memory_metric: str
    default_context: Context
    torch: str = ""
    accelerator: str | None = None  # This is set only for a device for which memory can be pinned.
    like: Like | None = None
    busy_cpus: float = 0.0  # The part of `cpus` that other programs were using.
    device: str | None = None  # The device that batches were copied to.

    @property
    def rules_of(self) -> str:
        """The `sys.platform` whose rules the search followed. `--like` makes it differ from the real one."""
        if self.like == "macos":
            return "darwin"
        if self.like == "windows":
            return "win32"
        return self.platform


@dataclass(frozen=True)
class Node:
    """One machine of a distributed run, and the ranks that run on it."""

    name: str
    ranks: tuple[int, ...]
    machine: Machine
