"""The loaders that a script has built so far."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import IterableDataset

from loadertune.host import order
from loadertune.host.internals import Loader
from loadertune.host.script import source
from loadertune.host.script.steps import Gap
from loadertune.model.workload import Site

_REBUILDERS = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning")


@dataclass
class Sighting:
    number: int
    site: Site
    dataset: str
    dataset_id: int
    for_trainer: bool
    loader: "weakref.ref[Loader]"
    built_each_epoch: bool
    iterations: int = 0
    gaps: list[Gap] = field(default_factory=list)

    def __str__(self) -> str:
        loader = self.loader()
        shuffled = ", shuffled" if loader is not None and order.is_shuffled(loader) else ""
        return f"{self.number} at {self.site.place} ({self.dataset}{shuffled})"

    def looks_like_training(self) -> bool:
        loader = self.loader()
        return loader is not None and (
            order.is_shuffled(loader) or isinstance(loader.dataset, IterableDataset)
        )

    def is_named_by(self, option: str) -> bool:
        place, wanted = (text.replace("\\", "/") for text in (self.site.place, option.removeprefix("./")))
        return (
            option == str(self.number) or f"/{place}".endswith(f"/{wanted}") or wanted.endswith(f"/{place}")
        )


class Loaders:
    def __init__(self, folder: str) -> None:
        self.all: list[Sighting] = []
        self._folder = folder
        self._by_loader: weakref.WeakKeyDictionary[Loader, Sighting] = weakref.WeakKeyDictionary()

    def sighting_of(self, loader: Loader, dataset: Any) -> Sighting:
        if loader not in self._by_loader:
            self._by_loader[loader] = self._new(loader, dataset)
        return self._by_loader[loader]

    def _new(self, loader: Loader, dataset: Any) -> Sighting:
        # Constructors of subclasses, and what frameworks wrap them in, already hold the loader.
        callers = [
            frame
            for frame in source.frames()
            if source.package_of(frame) != "loadertune"
            and not any(value is loader for value in list(frame.f_locals.values()))
        ]
        maker = source.package_of(callers[0]) if callers else ""
        if maker in _REBUILDERS:  # it stands for the loader that the framework was handed
            datasets = id(dataset), id(getattr(dataset, "dataset", None))
            same = [seen for seen in reversed(self.all) if seen.dataset_id in datasets]
            held = (value for frame in callers for value in list(frame.f_locals.values()))
            handed = (seen for value in held for seen in same if seen.loader() is value is not None)
            if original := next(handed, same[0] if same else None):
                return original
        stack = [(frame.f_code.co_filename, frame.f_lineno) for frame in callers if source.is_theirs(frame)]
        for_trainer = maker == "transformers"
        site = source.site_of(stack, for_trainer, self._folder)
        name = type(dataset).__name__
        self.all.append(
            Sighting(
                len(self.all) + 1,
                site,
                name,
                id(dataset),
                for_trainer,
                weakref.ref(loader),
                source.in_epoch_loop(stack),
            )
        )
        return self.all[-1]
