"""What the truth and the verdict talk about. This imports neither torch nor loadertune."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Setting:
    """A number of forked workers."""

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
    """The truth about one setting."""

    outcome: Literal["accepted", "borderline", "rejected"]
    fault: Literal["", "error", "samples", "read-back", "draws", "order", "mixing"] = ""
    reason: str = ""


ACCEPTED = Ruling("accepted")
