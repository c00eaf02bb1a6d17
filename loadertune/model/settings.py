"""One point in the search space."""

from dataclasses import dataclass, replace
from typing import Any, Literal

Context = Literal["fork", "forkserver", "spawn"]
Remedy = Literal["by-value", "one-thread", "preload", "private-descriptors"]

CONTEXTS: tuple[Context, ...] = ("fork", "forkserver", "spawn")  # cheapest to start first
PICKLING: tuple[Context, ...] = ("forkserver", "spawn")  # their workers import and unpickle afresh
REMEDIES: tuple[Remedy, ...] = ("by-value", "one-thread", "preload", "private-descriptors")
DEFAULT_PREFETCH = 2


@dataclass(frozen=True)
class Settings:
    """DataLoader keywords plus remedies. Equal loaders compare equal: unused options are reset."""

    num_workers: int = 0
    multiprocessing_context: Context | None = None
    persistent_workers: bool = False
    pin_memory: bool = False
    prefetch_factor: int = DEFAULT_PREFETCH
    in_order: bool = True
    remedies: tuple[Remedy, ...] = ()

    def __post_init__(self) -> None:
        if self.num_workers < 0 or self.prefetch_factor < 1:
            raise ValueError("num_workers must be 0 or more, and prefetch_factor 1 or more")
        if self.num_workers and self.multiprocessing_context is None:
            raise ValueError("workers need a multiprocessing_context")
        object.__setattr__(self, "remedies", tuple(r for r in REMEDIES if r in self.remedies))
        if not self.num_workers:
            for name in self.__dataclass_fields__.keys() - {"pin_memory"}:
                object.__setattr__(self, name, getattr(Settings, name))

    def but(self, **changes: Any) -> "Settings":
        return replace(self, **changes)

    def adding(self, remedy: Remedy) -> "Settings":
        return self.but(remedies=(*self.remedies, remedy))

    def without(self, remedy: Remedy) -> "Settings":
        return self.but(remedies=tuple(r for r in self.remedies if r != remedy))

    @property
    def keywords(self) -> dict[str, int | bool | str]:
        """The plain DataLoader keywords, in a combination that torch accepts."""
        keywords: dict[str, int | bool | str] = {"num_workers": self.num_workers}
        if self.multiprocessing_context:
            keywords["multiprocessing_context"] = self.multiprocessing_context
            keywords["persistent_workers"] = self.persistent_workers
        if self.prefetch_factor != DEFAULT_PREFETCH:
            keywords["prefetch_factor"] = self.prefetch_factor
        if not self.in_order:
            keywords["in_order"] = False
        keywords["pin_memory"] = self.pin_memory
        return keywords

    def __str__(self) -> str:
        workers = {0: "no workers", 1: "1 worker"}.get(self.num_workers, f"{self.num_workers} workers")
        parts = [
            workers,
            self.multiprocessing_context,
            self.persistent_workers and "persistent",
            self.prefetch_factor != DEFAULT_PREFETCH and f"prefetch {self.prefetch_factor}",
            self.pin_memory and "pinned",
            not self.in_order and "out of order",
            *self.remedies,
        ]
        return ", ".join(part for part in parts if part)
