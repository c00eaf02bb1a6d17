"""The values that take the place of loaders and batches in a rehearsal, and the tally that they keep."""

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

_DEEPEST_WRAPPING = 5
_MOST_PARTS = 100  # An object that refers to more than this is data, and not a wrapper.

# A loader that the script has not built yet is known by the place of the call that will build it.
LoaderKey = SeenLoader | str


class Opaque(enum.Enum):
    UNKNOWN = enum.auto()
    BATCH = enum.auto()  # All that is known of a batch, or of a part of one, is that it is not None.


UNKNOWN = Opaque.UNKNOWN
BATCH = Opaque.BATCH


@dataclass
class Reads:
    """How a rehearsal read one loader."""

    batches: int = 0
    builds: int = 0
    # For each pass, this says how many batches the main loader had given before it.
    starts: list[int] = field(default_factory=list)
    batches_before_the_last_pass: int = 0
    is_sure: bool = True  # False if a pass was under a condition that is unknown.

    def for_one_of(self, loaders: int) -> "Reads":
        """Returns one loader's part, where several took turns."""
        starts = self.starts[::loaders]
        batches = self.batches * len(starts) // len(self.starts)
        return replace(self, batches=batches, starts=starts)


class Tally:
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
        return self.reads[self.main].batches

    def stand_in_for(self, thing: Any) -> "StandIn | Iterator[Opaque] | None":
        """Returns what takes the place of a real loader, or of an iterator or a wrapper that holds one."""
        if id(thing) not in self._stand_ins:
            self._stand_ins[id(thing)] = thing, self._new_stand_in(thing)
        return self._stand_ins[id(thing)][1]

    def _new_stand_in(self, thing: Any) -> "StandIn | Iterator[Opaque] | None":
        used = self._loader_inside(thing)
        if used is None:
            return None
        stand_in = StandIn(self, used)
        is_an_iterator = hasattr(type(thing), "__next__") and not hasattr(type(thing), "__len__")
        # A script that holds on to an iterator renews it when it runs out, or has one that never does.
        return stand_in.endlessly() if is_an_iterator else stand_in

    def _loader_inside(self, thing: Any) -> SeenLoader | None:
        """Returns the loader that is the fewest references away, unless several are equally near."""
        layer = [thing]
        for _ in range(_DEEPEST_WRAPPING):
            found = [used for used in self.loaders if any(_is_or_reads(part, used) for part in layer)]
            if found:
                return found[0] if len(found) == 1 else None
            layer = [part for holder in layer for part in _parts_of(holder)]
        return None


def _is_or_reads(thing: Any, used: SeenLoader) -> bool:
    return (thing is used.loader() and thing is not None) or any(thing is it for it in used.iterators)


def _parts_of(holder: Any) -> list[Any]:
    if issubclass(type(holder), type | ModuleType | FunctionType):
        return []
    parts = gc.get_referents(holder)
    is_a_modules_globals = type(holder) is dict and "__builtins__" in holder
    return [] if len(parts) > _MOST_PARTS or is_a_modules_globals else parts


def is_a_real_loader(thing: Any) -> bool:
    return not isinstance(thing, Opaque) and internals.is_loader(thing)


class StandIn:
    """Takes the place of a loader, or of a progress bar or a prefetcher around one."""

    def __init__(self, tally: Tally, key: LoaderKey) -> None:
        self.tally = tally
        self.key = key
        self.length = None if isinstance(key, str) else key.length or length_of(key.loader())
        self._open_pass: Iterator[Opaque] | None = None

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("The loader has no length.")
        return self.length

    def __iter__(self) -> Iterator[Opaque]:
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
        while True:
            yield from self

    def next_or_none(self) -> Opaque | None:
        """Does what a prefetcher's `next` method does."""
        self._open_pass = self._open_pass or iter(self)
        batch = next(self._open_pass, None)
        if batch is None:
            self._open_pass = None
        return batch
