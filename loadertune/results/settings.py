"""One point in the search space, and the table of the DataLoader keywords that it sets."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

Context = Literal["fork", "forkserver", "spawn"]

CONTEXTS: tuple[Context, ...] = ("fork", "forkserver", "spawn")  # cheapest to start first
PICKLING: tuple[Context, ...] = ("forkserver", "spawn")  # their workers import and unpickle afresh
DEFAULT_PREFETCH = 2


@dataclass(frozen=True)
class Keyword:
    """It has a field of its name in Settings, whose default is torch's."""

    name: str
    values: Sequence[Any]  # all that it can be. A study's parameter has these, so they never change
    printed: Literal["always", "with workers", "if changed"]
    tie_rank: int  # in a tie, leaving a lower rank at its default matters more
    label: Callable[[Any], str]  # for a value other than the default


_BOTH, _MOST = (False, True), 1 << 16
KEYWORDS = (
    Keyword("num_workers", range(_MOST + 1), "always", 4, lambda n: f"{n} worker{'s' * (n > 1)}"),
    Keyword("multiprocessing_context", (None, *CONTEXTS), "with workers", 1, str),
    Keyword("persistent_workers", _BOTH, "with workers", 7, lambda _: "persistent"),
    Keyword("prefetch_factor", range(1, _MOST + 1), "if changed", 5, lambda n: f"prefetch {n}"),
    Keyword("pin_memory", _BOTH, "always", 6, lambda _: "pinned"),
    Keyword("in_order", _BOTH, "if changed", 3, lambda _: "out of order"),
)
REMEDIES_TIE_RANK = 2


@dataclass(frozen=True)
class Settings:
    """DataLoader keywords plus remedies. Equal loaders compare equal: unused options are reset."""

    num_workers: int = 0
    multiprocessing_context: Context | None = None
    persistent_workers: bool = False
    pin_memory: bool = False
    prefetch_factor: int = DEFAULT_PREFETCH
    in_order: bool = True
    remedies: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.num_workers < 0 or self.prefetch_factor < 1:
            raise ValueError("num_workers must be 0 or more, and prefetch_factor 1 or more")
        if self.num_workers and self.multiprocessing_context is None:
            raise ValueError("workers need a multiprocessing_context")
        if not all(re.fullmatch("[a-z0-9-]{1,40}", name) for name in self.remedies):
            raise ValueError("remedies are named by up to 40 lower-case letters, digits and hyphens")
        object.__setattr__(self, "remedies", tuple(sorted(set(self.remedies))))
        if not self.num_workers:
            for name in self.__dataclass_fields__.keys() - {"pin_memory", "remedies"}:
                object.__setattr__(self, name, getattr(Settings, name))

    @property
    def workers_restart(self) -> bool:
        """True if there are workers, and each epoch starts new ones."""
        return self.num_workers > 0 and not self.persistent_workers

    def but(self, **changes: Any) -> "Settings":
        return replace(self, **changes)

    def adding(self, remedy: str) -> "Settings":
        return self.but(remedies=(*self.remedies, remedy))

    def without(self, remedy: str) -> "Settings":
        return self.but(remedies=tuple(r for r in self.remedies if r != remedy))

    def needs_only(self, keywords: Collection[str], default_context: Context) -> bool:
        """Whether these keywords, with no remedy, are enough to ask for it."""
        unsaid = Settings(1, default_context)
        changed = {name for name, value in vars(self).items() if value != getattr(unsaid, name)}
        return changed <= set(keywords) if self.num_workers else not self.remedies

    def _changes(self, keyword: Keyword) -> bool:
        return bool(getattr(self, keyword.name) != getattr(Settings, keyword.name))

    @property
    def keywords(self) -> dict[str, int | bool | str]:
        """The plain DataLoader keywords, in a combination that torch accepts."""
        applies = {"always": True, "with workers": self.num_workers > 0, "if changed": False}
        return {k.name: getattr(self, k.name) for k in KEYWORDS if applies[k.printed] or self._changes(k)}

    def __str__(self) -> str:
        labels = [k.label(getattr(self, k.name)) for k in KEYWORDS if self._changes(k)]
        return ", ".join([*["no workers"] * (not self.num_workers), *labels, *self.remedies])
