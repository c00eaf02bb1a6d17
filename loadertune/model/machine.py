"""The machine, as far as this process may use it."""

from dataclasses import dataclass
from typing import Literal

from loadertune.model.settings import Context

Like = Literal["macos", "windows"]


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
