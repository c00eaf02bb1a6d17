"""Defines `Settings`, which is one configuration of a DataLoader, and the keywords that it sets."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

Context = Literal["fork", "forkserver", "spawn"]

CONTEXTS: tuple[Context, ...] = ("fork", "forkserver", "spawn")  # The cheapest to start is first.
# These start methods make each worker import its modules and unpickle the dataset.
PICKLING: tuple[Context, ...] = ("forkserver", "spawn")
DEFAULT_PREFETCH = 2


@dataclass(frozen=True)
class Keyword:
    """A DataLoader keyword that is tuned. `Settings` has a field of this name, with torch's default."""

    name: str
    # All of its possible values. Saved Optuna studies hold these, so they must never change.
    values: Sequence[Any]
    printed: Literal["always", "with workers", "if changed"]  # This says when the snippet names it.
    # Between equally fast settings, defaults win. The keyword with the lowest rank counts first.
    tie_rank: int
    label: Callable[[Any], str]  # This describes a value other than the default, for a report.


def _workers_label(count: int) -> str:
    if count > 1:
        return f"{count} workers"
    return f"{count} worker"


_BOOLEANS = (False, True)
_LARGEST_COUNT = 1 << 16
KEYWORDS = (
    Keyword("num_workers", range(_LARGEST_COUNT + 1), "always", 4, _workers_label),
    Keyword("multiprocessing_context", (None, *CONTEXTS), "with workers", 1, str),
    Keyword("persistent_workers", _BOOLEANS, "with workers", 7, lambda _: "persistent"),
    Keyword("prefetch_factor", range(1, _LARGEST_COUNT + 1), "if changed", 5, lambda n: f"prefetch {n}"),
    Keyword("pin_memory", _BOOLEANS, "always", 6, lambda _: "pinned"),
    Keyword("in_order", _BOOLEANS, "if changed", 3, lambda _: "out of order"),
)
REMEDIES_TIE_RANK = 2  # The number of remedies has this place among the keywords' `tie_rank`.


@dataclass(frozen=True)
class Settings:
    """The tuned DataLoader keywords, and the names of any remedies, which are pieces of set-up code.

    Keywords that have no effect without workers are reset to their defaults, so that two settings are equal
    if they give the same loader.
    """

    num_workers: int = 0
    multiprocessing_context: Context | None = None
    persistent_workers: bool = False
    pin_memory: bool = False
    prefetch_factor: int = DEFAULT_PREFETCH
    in_order: bool = True
    remedies: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        """Reject invalid values, sort the remedies, and reset the keywords that have no effect."""
        if self.num_workers < 0 or self.prefetch_factor < 1:
            raise ValueError("num_workers must be 0 or more, and prefetch_factor 1 or more")
        if self.num_workers and self.multiprocessing_context is None:
            raise ValueError("workers need a multiprocessing_context")
        if not all(re.fullmatch("[a-z0-9-]{1,40}", name) for name in self.remedies):
            raise ValueError("remedies are named by up to 40 lower-case letters, digits and hyphens")
        object.__setattr__(self, "remedies", tuple(sorted(set(self.remedies))))
        if not self.num_workers:
            need_workers = self.__dataclass_fields__.keys() - {"pin_memory", "remedies"}
            for name in need_workers:
                default = getattr(Settings, name)
                object.__setattr__(self, name, default)

    @property
    def workers_restart(self) -> bool:
        """True if there are workers, and each epoch starts new ones."""
        return self.num_workers > 0 and not self.persistent_workers

    def but(self, **changes: Any) -> "Settings":
        """Return a copy in which these fields have other values."""
        return replace(self, **changes)

    def adding(self, remedy: str) -> "Settings":
        """Return a copy that also has this remedy."""
        return self.but(remedies=(*self.remedies, remedy))

    def without(self, remedy: str) -> "Settings":
        """Return a copy that does not have this remedy."""
        others = tuple(name for name in self.remedies if name != remedy)
        return self.but(remedies=others)

    def needs_only(self, keywords: Collection[str], default_context: Context) -> bool:
        """Return True if a call that takes only these DataLoader keywords can ask for these settings.

        Such a call takes no remedies, and uses `default_context` unless it is given a start method.
        """
        if not self.num_workers:
            return not self.remedies
        defaults = Settings(1, default_context)
        changed = {name for name, value in vars(self).items() if value != getattr(defaults, name)}
        return changed <= set(keywords)

    def _changes(self, keyword: Keyword) -> bool:
        """Return True if this keyword's value differs from torch's default."""
        return bool(getattr(self, keyword.name) != getattr(Settings, keyword.name))

    @property
    def keywords(self) -> dict[str, int | bool | str]:
        """The plain DataLoader keywords, in a combination that torch accepts."""
        is_printed = {"always": True, "with workers": self.num_workers > 0, "if changed": False}
        keywords = {}
        for keyword in KEYWORDS:
            if is_printed[keyword.printed] or self._changes(keyword):
                keywords[keyword.name] = getattr(self, keyword.name)
        return keywords

    def __str__(self) -> str:
        """Describe the settings for a report, as in "4 workers, fork, persistent"."""
        labels = []
        if not self.num_workers:
            labels.append("no workers")
        for keyword in KEYWORDS:
            if self._changes(keyword):
                value = getattr(self, keyword.name)
                labels.append(keyword.label(value))
        return ", ".join([*labels, *self.remedies])
