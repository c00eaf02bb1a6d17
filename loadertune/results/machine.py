"""The machine, as far as this process may use it."""

from dataclasses import dataclass
from typing import Literal

from loadertune.results.settings import Context

Like = Literal["macos", "windows"]


def is_busy(busy_cpus: float, cpus: float) -> bool:
    """Enough to change timings."""
    return busy_cpus >= max(min(0.5, cpus / 2), 0.2 * cpus)


@dataclass(frozen=True)
class Machine:
    """Sizes are bytes. A limit of None is unknown or absent."""

    platform: str  # sys.platform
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
    accelerator: str | None = None  # only one that can pin
    like: Like | None = None
    busy_cpus: float = 0.0  # of `cpus`, that other programs were using
    device: str | None = None  # that batches were copied to

    @property
    def rules_of(self) -> str:
        """The `sys.platform` whose rules the search followed."""
        return {"macos": "darwin", "windows": "win32", None: self.platform}[self.like]


@dataclass(frozen=True)
class Node:
    """One machine, and the ranks that share it."""

    name: str
    ranks: tuple[int, ...]
    machine: Machine
