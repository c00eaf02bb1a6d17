"""Lightning: a module or data module makes the loader, and Lightning seeds its workers."""

import sys
from dataclasses import replace
from typing import Any, get_args

from loadertune.frameworks.base import Framework, Unwrapped
from loadertune.model.code import Code, printed_code
from loadertune.model.workload import Destination
from loadertune.results.workload import LightningPackage


class Lightning(Framework):
    name = "lightning"
    makes_loaders = splits_between_ranks = copies_loaders = True
    packages = ("lightning", "lightning_fabric", "pytorch_lightning")

    def owns(self, thing: Any) -> bool:
        return hasattr(type(thing), "train_dataloader")

    def prepare(self, thing: Any) -> None:
        getattr(thing, "prepare_data", lambda: None)()

    def unwrap(self, thing: Any, name: str) -> Unwrapped:
        getattr(thing, "setup", lambda stage: None)("fit")
        return Unwrapped(thing.train_dataloader())

    def describe(self, destination: Destination) -> Destination:
        imported = (package for package in get_args(LightningPackage) if package in sys.modules)
        return replace(destination, lightning=next(imported, None))

    def is_own_worker_init(self, function: object) -> bool:
        return getattr(getattr(function, "func", None), "__name__", None) == "pl_worker_init_function"

    def worker_init(self, destination: Destination) -> Code | None:
        if destination.lightning is None:
            return None
        code = printed_code(__name__)
        return replace(code, in_worker=code.in_worker.replace("lightning.fabric", destination.lightning))
