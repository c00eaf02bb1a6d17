"""Keeps a numbered record of each DataLoader that a script has built so far."""

import contextlib
import weakref
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch.utils.data import IterableDataset

from loadertune import frameworks
from loadertune.results import CallSite, Settings
from loadertune.script.inside import sites, source
from loadertune.script.inside.sample_code import SampleCodeReader
from loadertune.script.inside.steps import StepTiming
from loadertune.trial import internals, sampling
from loadertune.trial.internals import Loader


@dataclass(eq=False)
class SeenLoader:
    """Our record of one of the script's DataLoaders: where it was built, and how it has been read.

    If the same code later builds a replacement, as it may in each epoch, this record covers that loader too.
    """

    number: int  # Loaders are numbered from 1, in the order in which they were built.
    site: CallSite
    dataset: str  # This is the name of the dataset's class.
    dataset_id: int
    origin: object  # This compares equal for a loader and its replacements.
    framework: str | None  # This names the framework that built the loader.
    loader: "weakref.ref[Loader]"
    built_each_epoch: bool
    last_read: Loader | None = None  # This keeps the loader alive, since torch's iterator does not.
    iterations: int = 0  # This many passes over the loader have begun.
    fetches: int = 0  # The script has taken this many batches in all.
    fetches_in_pass: int = 0
    # The next two are known from the first batch on.
    keeps_its_iterator: bool = False  # True if it reuses one iterator, and its workers, in every pass.
    length: int | None = None
    # True if we see its batches at its subclass's own `__iter__`, and not at torch's iterator.
    is_tracked_by_subclass: bool = False
    timings: list[StepTiming] = field(default_factory=list)  # There is one for the step after each batch.
    iterators: "weakref.WeakSet[Any]" = field(default_factory=weakref.WeakSet)  # These are still alive.

    def __str__(self) -> str:
        """Describe the loader for the user, as in "1 at train.py:20 (ImageFolder, shuffled)"."""
        loader = self.loader()
        details = self.dataset
        if loader is not None and sampling.is_shuffled(loader):
            details += ", shuffled"
        return f"{self.number} at {self.site.place} ({details})"

    def settings(self) -> Settings | None:
        """Return the loader's present settings, or None if the script has dropped it."""
        loader = self.loader()
        if loader is None:
            return None
        return internals.settings_of(loader)

    def looks_like_training(self) -> bool:
        """Return True if the loader shuffles or reads a stream, as a training loader usually does."""
        loader = self.loader()
        if loader is None:
            return False
        return isinstance(loader.dataset, IterableDataset) or sampling.is_shuffled(loader)

    def is_named_by(self, option: str) -> bool:
        """Return True if the value of `--loader` is this loader's number, or the line that built it."""
        if option == str(self.number):
            return True
        place = self.site.place.replace("\\", "/")
        wanted = option.removeprefix("./").replace("\\", "/")
        # Either path may have more leading folders than the other.
        return f"/{place}".endswith(f"/{wanted}") or wanted.endswith(f"/{place}")


def length_of(thing: Any) -> int | None:
    """Return `len(thing)`, or None if that raises any error."""
    with contextlib.suppress(Exception):
        return len(thing)
    return None


def _has_as_a_variable(frame: FrameType, loader: Loader) -> bool:
    """Return True if one of the frame's local variables is this very loader."""
    values = list(frame.f_locals.values())
    return any(value is loader for value in values)


class Loaders:
    """The records of all the loaders that the script has built, in the order in which it built them."""

    def __init__(self, folder: str) -> None:
        self.all: list[SeenLoader] = []
        self.reader = SampleCodeReader(folder)
        self._by_loader: weakref.WeakKeyDictionary[Loader, SeenLoader] = weakref.WeakKeyDictionary()

    def note(self, loader: Loader, dataset: Any) -> SeenLoader:
        """Return the record of this loader, which is looked up or created the first time that it is seen."""
        if loader not in self._by_loader:
            self._by_loader[loader] = self._record_for(loader, dataset)
        return self._by_loader[loader]

    def _record_for(self, loader: Loader, dataset: Any) -> SeenLoader:
        """Return the record for a loader that is being built right now, judging by the stack.

        A framework's copy of an earlier loader shares the earlier one's record. So does a loader that the
        same lines build again for a like dataset, as they may in each epoch.
        """
        frames = [frame for frame in source.frames() if source.package_of(frame) != "loadertune"]
        # The constructors of subclasses and their wrappers already hold the loader, and their callers do not.
        callers = [frame for frame in frames if not _has_as_a_variable(frame, loader)]
        package = source.package_of(callers[0]) if callers else ""
        framework = frameworks.of_package(package)

        if framework.copies_loaders:
            original = self._original_of_a_copy(dataset, callers)
            if original:
                original.loader = weakref.ref(loader)  # The script may drop its own before it reads the copy.
                return original

        dataset_name = type(dataset).__name__
        calling_lines = [(frame.f_code, frame.f_lineno) for frame in callers]
        origin = (calling_lines, dataset_name, length_of(dataset))
        for earlier in self.all:
            if earlier.origin == origin and earlier.fetches:
                earlier.dataset_id = id(dataset)
                earlier.built_each_epoch = True
                return earlier

        users_frames = [frame for frame in callers if source.is_users_code(frame)]
        users_lines = [(frame.f_code.co_filename, frame.f_lineno) for frame in users_frames]
        site = sites.site_of(frames, users_frames, dataset, framework, self.reader)
        record = SeenLoader(
            number=len(self.all) + 1,
            site=site,
            dataset=dataset_name,
            dataset_id=id(dataset),
            origin=origin,
            framework=framework.name or None,
            loader=weakref.ref(loader),
            built_each_epoch=source.in_epoch_loop(users_lines),
        )
        self.all.append(record)
        return record

    def _original_of_a_copy(self, dataset: Any, callers: list[FrameType]) -> SeenLoader | None:
        """Return the record of the loader that a framework is now copying, or None if there is none.

        The original has the same dataset, or the one that `dataset` wraps. Among several such loaders, we
        prefer one that a calling function has in a variable, and otherwise the newest.
        """
        wrapped_id = id(getattr(dataset, "dataset", None))
        dataset_ids = (id(dataset), wrapped_id)
        candidates = [record for record in reversed(self.all) if record.dataset_id in dataset_ids]
        for frame in callers:
            for value in list(frame.f_locals.values()):
                for candidate in candidates:
                    if value is not None and value is candidate.loader():
                        return candidate
        return candidates[0] if candidates else None
