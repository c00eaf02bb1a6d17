"""The base class of the remedies that change how a dataset's samples are read.

Whether such a wrapper keeps the data depends on what the dataset does as it reads, and only a process that
holds the dataset can see that. So the wrapper's folder has a probe.py, whose function

    def probe(inspection: Inspection) -> ItsTraits

runs once in a trial process and returns a small dataclass. The fields of all the wrappers' dataclasses are
saved side by side in the flat mapping `Workload.traits`, and each wrapper decodes its own from there.
"""

from typing import Generic, TypeVar

from loadertune.remedies.base import Remedy
from loadertune.remedies.flags import WRAP, Flag
from loadertune.results import Settings, Workload
from loadertune.results.codec import decode

TraitsT = TypeVar("TraitsT")


class ProbedWrapper(Remedy, Generic[TraitsT]):
    """A remedy that wraps the dataset, and is offered only after a probe has inspected that dataset.

    A subclass also sets `noun` and `traits_class`, and has a probe.py in its folder.
    """

    changes = "loading"
    flag: Flag | None = WRAP
    is_speed_up = True

    noun: str
    """Messages put this after "No" to say that the wrapper is ruled out, as in "No threads"."""

    traits_class: type[TraitsT]
    """The probe returns this dataclass. Each field needs a default, and a name that no other wrapper uses."""

    def traits(self, workload: Workload) -> TraitsT:
        """Returns what this wrapper's probe.py found out about the dataset, or defaults if it has not run."""
        return decode(self.traits_class, workload.traits or {})

    def why_useless(self, settings: Settings, workload: Workload) -> str | None:
        if workload.traits is None:
            return "the dataset has not been inspected"
        return None

    def excludes_other_wrappers(self, workload: Workload) -> bool:
        """Returns True if this wrapper reads the dataset so fast that the others have nothing to gain."""
        return False

    def ruled_out(self, reason: str) -> str | None:
        """Turns a reason against this wrapper into a sentence such as "No threads: ...", or "" into None."""
        if not reason:
            return None
        return f"No {self.noun}: {reason}."
