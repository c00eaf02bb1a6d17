"""Defines the values that replace loaders and batches in a rehearsal, and the tally of their reads.

A rehearsal is a dry run of a script's loops. A stand-in yields placeholders instead of batches, and counts
them.
"""

import enum
import gc
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from types import FunctionType, ModuleType
from typing import Any

from loadertune.results.workload import ASSUMED_BATCHES
from loadertune.script.inside.loaders import SeenLoader, length_of
from loadertune.trial import internals

_DEEPEST_WRAPPING = 5  # A loader is looked for this many references deep inside a wrapper.
_MOST_PARTS = 100  # An object that refers to more than this is data, and not a wrapper.

# A loader that the script has not built yet is known by the place of the call that will build it.
LoaderKey = SeenLoader | str


class Opaque(enum.Enum):
    """The placeholders for values that a rehearsal does not compute."""

    UNKNOWN = enum.auto()
    BATCH = enum.auto()  # All that is known of a batch, or of a part of one, is that it is not None.


UNKNOWN = Opaque.UNKNOWN
BATCH = Opaque.BATCH


@dataclass
class Reads:
    """The batches and passes that a dry run counted for one loader, and how often it built that loader."""

    batches: int = 0
    builds: int = 0
    # For each pass, this says how many batches the main loader had given before it.
    starts: list[int] = field(default_factory=list)
    batches_before_the_last_pass: int = 0
    is_sure: bool = True  # False if a pass was under a condition that is unknown.

    def for_one_of(self, loaders: int) -> "Reads":
        """Return one loader's share of these reads, given that this many loaders took turns to make them.

        The reads of loaders that one line of the script builds are counted together, and this splits them.
        """
        starts = self.starts[::loaders]
        batches = self.batches * len(starts) // len(self.starts)
        return replace(self, batches=batches, starts=starts)


class Tally:
    """Counts the reads of each loader in one dry run of a script's loops. `main` is the training loader."""

    def __init__(self, main: SeenLoader, loaders: list[SeenLoader]) -> None:
        self.main = main
        self.loaders = loaders
        self.reads: dict[LoaderKey, Reads] = defaultdict(Reads)
        self.doubts = 0  # This many branches that may not be taken are running now.
        self.events = 0  # This grows with every use of a stand-in.
        # Each entry also keeps its object alive, so that no other gets the same id.
        self._stand_ins: dict[int, tuple[Any, StandIn | Iterator[Opaque] | None]] = {}

    @property
    def main_batches(self) -> int:
        """The number of batches that the training loader has given so far in the dry run."""
        return self.reads[self.main].batches

    def stand_in_for(self, thing: Any) -> "StandIn | Iterator[Opaque] | None":
        """Return a fake that only counts batches, for a real loader or an iterator or wrapper around one.

        The same object always gets the same fake. The result is None for an object that holds no loader.
        """
        if id(thing) not in self._stand_ins:
            self._stand_ins[id(thing)] = (thing, self._new_stand_in(thing))
        _, stand_in = self._stand_ins[id(thing)]
        return stand_in

    def _new_stand_in(self, thing: Any) -> "StandIn | Iterator[Opaque] | None":
        """Make a fake loader that only counts batches, or return None if `thing` holds no loader.

        If `thing` is an iterator, the fake is an endless iterator.
        """
        seen_loader = self._loader_inside(thing)
        if seen_loader is None:
            return None
        stand_in = StandIn(self, seen_loader)
        is_an_iterator = hasattr(type(thing), "__next__") and not hasattr(type(thing), "__len__")
        # A script that holds on to an iterator renews it when it runs out, or has one that never does.
        return stand_in.endlessly() if is_an_iterator else stand_in

    def _loader_inside(self, thing: Any) -> SeenLoader | None:
        """Return the loader that is the fewest references away from an object.

        This finds the DataLoader inside a wrapper such as a prefetcher. The result is None if no loader is
        near, or if several are equally near.
        """
        layer = [thing]
        for _ in range(_DEEPEST_WRAPPING):
            found = []
            for seen_loader in self.loaders:
                if any(_is_or_reads(part, seen_loader) for part in layer):
                    found.append(seen_loader)
            if found:
                return found[0] if len(found) == 1 else None

            next_layer = []
            for holder in layer:
                next_layer += _parts_of(holder)
            layer = next_layer
        return None


def _is_or_reads(thing: Any, seen_loader: SeenLoader) -> bool:
    """Return True if an object is this very loader, or one of its live iterators."""
    if thing is not None and thing is seen_loader.loader():
        return True
    return any(thing is iterator for iterator in seen_loader.iterators)


def _parts_of(holder: Any) -> list[Any]:
    """Return the objects that a possible wrapper refers to. Code, modules and large containers have none."""
    if issubclass(type(holder), type | ModuleType | FunctionType):
        return []
    parts = gc.get_referents(holder)
    is_a_modules_globals = type(holder) is dict and "__builtins__" in holder
    if len(parts) > _MOST_PARTS or is_a_modules_globals:
        return []
    return parts


def is_a_real_loader(thing: Any) -> bool:
    """Return True for one of the script's DataLoaders, and False for a placeholder or anything else."""
    return not isinstance(thing, Opaque) and internals.is_loader(thing)


class StandIn:
    """Takes a loader's place in a dry run of a script's loops, and counts batches without loading any.

    It also replaces a progress bar or a prefetcher around a loader.
    """

    def __init__(self, tally: Tally, key: LoaderKey) -> None:
        self.tally = tally
        self.key = key
        self.length: int | None = None
        if not isinstance(key, str):
            self.length = key.length or length_of(key.loader())
        self._open_pass: Iterator[Opaque] | None = None

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("The loader has no length.")
        return self.length

    def __iter__(self) -> Iterator[Opaque]:
        """Imitate one pass over the loader: yield a placeholder for each batch, and count it in the tally.

        A training loader without a length is endless. Any other loader without one gets an assumed length.
        """
        tally = self.tally
        reads = tally.reads[self.key]
        reads.starts.append(tally.main_batches)
        reads.batches_before_the_last_pass = reads.batches
        reads.is_sure = reads.is_sure and not tally.doubts
        if self.length is None and self.key is tally.main:
            turns: Iterator[Any] = itertools.repeat(None)
        else:
            turns = itertools.repeat(None, self.length or ASSUMED_BATCHES)
        for _ in turns:
            reads.batches += 1
            tally.events += 1
            yield BATCH

    def endlessly(self) -> Iterator[Opaque]:
        """Yield a placeholder for each batch for ever, like an iterator that restarts its loader."""
        while True:
            yield from self

    def next_or_none(self) -> Opaque | None:
        """Return the next placeholder, or None at the end of a pass, as a prefetcher's `next` method does.

        The call after that begins a new pass.
        """
        self._open_pass = self._open_pass or iter(self)
        batch = next(self._open_pass, None)
        if batch is None:
            self._open_pass = None
        return batch
