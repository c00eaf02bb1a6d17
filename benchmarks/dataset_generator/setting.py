"""Defines the loader settings that are judged, and the judgement that plain DataLoader runs give each.

This module imports neither torch nor loadertune.
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Setting:
    """The loader settings to judge: a number of forked workers, which may be persistent or have a remedy."""

    workers: int
    persistent: bool = False
    snippet: str = ""  # This is the code to paste, if the setting comes with the `reseed` remedy.

    def __str__(self) -> str:
        """Returns a short name, such as "4p" for four persistent workers."""
        name = str(self.workers)
        if self.persistent:
            name += "p"
        if self.snippet:
            name += "+reseed"
        return name


@dataclass(frozen=True)
class Ruling:
    """Says whether plain DataLoader runs got the right data with one setting, and if not, what went wrong."""

    outcome: Literal["accepted", "borderline", "rejected"]
    fault: Literal["", "error", "samples", "read-back", "draws", "order", "mixing"] = ""
    reason: str = ""


ACCEPTED = Ruling("accepted")
