"""The loaders that a script has built so far."""

import contextlib
import weakref
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import IterableDataset

from loadertune import frameworks
from loadertune.results import CallSite, Settings
from loadertune.script.inside import sites, source
from loadertune.script.inside.sample_code import SampleCodeReader
from loadertune.script.inside.steps import Gap
from loadertune.trial import internals, sampling
from loadertune.trial.internals import Loader


@dataclass(eq=False)
class SeenLoader:
    """It also stands for those that the same code builds later in its place."""

    number: int
    site: CallSite
    dataset: str
    dataset_id: int
    origin: object  # equal for its replacements
    framework: str | None  # that built it
    loader: "weakref.ref[Loader]"
    built_each_epoch: bool
    last_read: Loader | None = None  # kept alive, since torch's iterator does not hold its loader
    iterations: int = 0
    fetches: int = 0
    fetches_in_pass: int = 0
    keeps_its_iterator: bool = False  # known from its first batch on
    length: int | None = None  # likewise
    is_heard_outside: bool = False  # of its class's own __iter__, and not at torch's iterator
    gaps: list[Gap] = field(default_factory=list)
    iterators: "weakref.WeakSet[Any]" = field(default_factory=weakref.WeakSet)  # These are still alive.

    def __str__(self) -> str:
        loader = self.loader()
        shuffled = ", shuffled" if loader is not None and sampling.is_shuffled(loader) else ""
        return f"{self.number} at {self.site.place} ({self.dataset}{shuffled})"

    def settings(self) -> Settings | None:
        loader = self.loader()
        return None if loader is None else internals.settings_of(loader)

    def looks_like_training(self) -> bool:
        loader = self.loader()
        is_stream = loader is not None and isinstance(loader.dataset, IterableDataset)
        return is_stream or (loader is not None and sampling.is_shuffled(loader))

    def is_named_by(self, option: str) -> bool:
        place, wanted = (text.replace("\\", "/") for text in (self.site.place, option.removeprefix("./")))
        is_here = f"/{place}".endswith(f"/{wanted}") or wanted.endswith(f"/{place}")
        return is_here or option == str(self.number)


def length_of(thing: Any) -> int | None:
    with contextlib.suppress(Exception):
        return len(thing)
    return None


class Loaders:
    def __init__(self, folder: str) -> None:
        self.all: list[SeenLoader] = []
        self.reader = SampleCodeReader(folder)
        self._by_loader: weakref.WeakKeyDictionary[Loader, SeenLoader] = weakref.WeakKeyDictionary()

    def note(self, loader: Loader, dataset: Any) -> SeenLoader:
        if loader not in self._by_loader:
            self._by_loader[loader] = self._new(loader, dataset)
        return self._by_loader[loader]

    def _new(self, loader: Loader, dataset: Any) -> SeenLoader:
        # Constructors of subclasses, and what frameworks wrap them in, already hold the loader.
        outside = [frame for frame in source.frames() if source.package_of(frame) != "loadertune"]
        callers = [f for f in outside if not any(value is loader for value in list(f.f_locals.values()))]
        maker = frameworks.of_package(source.package_of(callers[0]) if callers else "")
        if maker.copies_loaders:
            datasets = id(dataset), id(getattr(dataset, "dataset", None))
            same = [seen for seen in reversed(self.all) if seen.dataset_id in datasets]
            held = (value for frame in callers for value in list(frame.f_locals.values()))
            handed = (seen for value in held for seen in same if seen.loader() is value is not None)
            if original := next(handed, same[0] if same else None):
                original.loader = weakref.ref(loader)  # The script may drop its own before it reads the copy.
                return original
        theirs = list(filter(source.is_theirs, callers))
        stack = [(frame.f_code.co_filename, frame.f_lineno) for frame in theirs]
        name = type(dataset).__name__
        origin = [(frame.f_code, frame.f_lineno) for frame in callers], name, length_of(dataset)
        if replaced := next((seen for seen in self.all if seen.origin == origin and seen.fetches), None):
            replaced.dataset_id, replaced.built_each_epoch = id(dataset), True
            return replaced
        site, number = sites.site_of(outside, theirs, dataset, maker, self.reader), len(self.all) + 1
        made = maker.name or None, weakref.ref(loader), source.in_epoch_loop(stack)
        self.all.append(SeenLoader(number, site, name, id(dataset), origin, *made))
        return self.all[-1]
