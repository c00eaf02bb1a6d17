"""Lightning: a module or data module makes the loader, and Lightning seeds its workers."""

import math
import sys
from dataclasses import replace
from typing import Any, get_args

from loadertune.frameworks.base import Framework, Unwrapped
from loadertune.model.code import Code, printed_code
from loadertune.model.found import RunLength
from loadertune.results.workload import LightningPackage, Workload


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

    def describe(self, workload: Workload) -> Workload:
        imported = (package for package in get_args(LightningPackage) if package in sys.modules)
        return workload.but(lightning=next(imported, None))

    def trains(self, thing: Any) -> bool:
        return "fit_loop" in getattr(thing, "__dict__", {})

    def run_length(self, trainer: Any) -> RunLength:
        epochs = trainer.max_epochs - trainer.current_epoch if (trainer.max_epochs or 0) > 0 else None
        steps = (trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches
        batches, every = trainer.num_training_batches, getattr(trainer, "val_check_batch", None) or math.inf
        in_all = min(steps if trainer.max_steps > 0 else math.inf, (epochs or math.inf) * batches)
        validations = in_all / every / (trainer.check_val_every_n_epoch or 1) if in_all < math.inf else epochs
        return RunLength(
            epochs,
            int(batches) if batches < math.inf else None,
            steps if trainer.max_steps > 0 else None,
            validations=int(validations or 0),
            source="Lightning's Trainer",
        )

    def validation_loaders(self, trainer: Any) -> list[Any]:
        loaders = trainer.val_dataloaders if trainer.enable_validation else []
        return list(
            loaders.values()
            if isinstance(loaders, dict)
            else loaders
            if isinstance(loaders, list | tuple)
            else [loaders]
        )

    def is_own_worker_init(self, function: object) -> bool:
        return getattr(getattr(function, "func", None), "__name__", None) == "pl_worker_init_function"

    def worker_init(self, workload: Workload) -> Code | None:
        if workload.lightning is None:
            return None
        code = printed_code(__name__)
        return replace(code, in_worker=code.in_worker.replace("lightning.fabric", workload.lightning))
