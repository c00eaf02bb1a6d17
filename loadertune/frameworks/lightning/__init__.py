"""Lightning: a module or data module makes the loader, and Lightning seeds its workers."""

import math
import sys
from dataclasses import replace
from typing import Any, get_args

from loadertune.frameworks.base import Framework, Unwrapped
from loadertune.protocol.found import RunLength
from loadertune.remedies.code import Code, printed_code
from loadertune.results.workload import LightningPackage, Workload


class Lightning(Framework):
    name = "lightning"
    packages = ("lightning", "lightning_fabric", "pytorch_lightning")
    makes_loaders = True
    copies_loaders = True
    splits_between_ranks = True

    def owns(self, thing: Any) -> bool:
        return hasattr(type(thing), "train_dataloader")

    def prepare(self, thing: Any) -> None:
        if hasattr(thing, "prepare_data"):
            thing.prepare_data()

    def unwrap(self, thing: Any, name: str) -> Unwrapped:
        if hasattr(thing, "setup"):
            thing.setup("fit")
        return Unwrapped(thing.train_dataloader())

    def is_own_worker_init(self, function: object) -> bool:
        inside_the_partial = getattr(function, "func", None)
        return getattr(inside_the_partial, "__name__", None) == "pl_worker_init_function"

    def describe(self, workload: Workload, has_mps: bool) -> Workload:
        """Lightning may also seed the workers of a loader that it did not make, so its import is enough."""
        for package in get_args(LightningPackage):
            if package in sys.modules:
                return workload.but(lightning=package)
        return workload

    def trains(self, thing: Any) -> bool:
        return "fit_loop" in getattr(thing, "__dict__", {})

    def run_length(self, loop: Any) -> RunLength:
        epochs = None
        if (loop.max_epochs or 0) > 0:
            epochs = loop.max_epochs - loop.current_epoch
        batches = None
        if loop.num_training_batches < math.inf:
            batches = int(loop.num_training_batches)
        steps = None
        if loop.max_steps > 0:
            steps = (loop.max_steps - loop.global_step) * loop.accumulate_grad_batches
        validations = _count_validations(loop, epochs, steps)
        return RunLength(epochs, batches, steps, validations=validations, source="Lightning's Trainer")

    def validation_loaders(self, loop: Any) -> list[Any]:
        if not loop.enable_validation:
            return []
        loaders = loop.val_dataloaders
        if isinstance(loaders, dict):
            return list(loaders.values())
        if isinstance(loaders, list | tuple):
            return list(loaders)
        return [loaders]

    def worker_init(self, workload: Workload) -> Code | None:
        if workload.lightning is None:
            return None
        code = printed_code(__name__)
        return replace(code, in_worker=code.in_worker.replace("lightning.fabric", workload.lightning))


def _count_validations(trainer: Any, epochs: int | None, steps: int | None) -> int:
    """Returns how often the rest of the run validates. If its length is unknown, that is once an epoch."""
    batches_in_all = (epochs or math.inf) * trainer.num_training_batches
    if steps is not None:
        batches_in_all = min(steps, batches_in_all)
    if not math.isfinite(batches_in_all):
        return epochs or 0
    batches_between = getattr(trainer, "val_check_batch", None) or math.inf
    epochs_between = trainer.check_val_every_n_epoch or 1
    return int(batches_in_all / batches_between / epochs_between)
