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
    """Supports PyTorch Lightning's modules, data modules and Trainer."""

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
        """Sets the module up as `Trainer.fit` would, and returns its training loader."""
        if hasattr(thing, "setup"):
            thing.setup("fit")
        return Unwrapped(thing.train_dataloader())

    def is_own_worker_init(self, function: object) -> bool:
        """Returns True for the partial of `pl_worker_init_function` with which Lightning seeds workers."""
        inside_the_partial = getattr(function, "func", None)
        return getattr(inside_the_partial, "__name__", None) == "pl_worker_init_function"

    def describe(self, workload: Workload, has_mps: bool) -> Workload:
        """Records in the workload which of Lightning's packages has been imported, if any.

        The import is enough to matter, since Lightning may seed the workers of a loader that it did not make.
        """
        for package in get_args(LightningPackage):
            if package in sys.modules:
                return workload.but(lightning=package)
        return workload

    def trains(self, thing: Any) -> bool:
        """Returns True for Lightning's Trainer."""
        return "fit_loop" in getattr(thing, "__dict__", {})

    def run_length(self, loop: Any) -> RunLength:
        """Returns how many epochs, batches and validations the Trainer still has ahead of it."""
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
        """Returns the Trainer's validation loaders, and has it build them first if it has not yet."""
        if not loop.enable_validation:
            return []
        if loop.val_dataloaders is None:  # It had no sanity check, and its first epoch does not validate.
            loop.validating = True
            loop.fit_loop.epoch_loop.val_loop.setup_data()
            loop.training = True
        loaders = loop.val_dataloaders
        if isinstance(loaders, dict):
            return list(loaders.values())
        if isinstance(loaders, list | tuple):
            return list(loaders)
        return [loaders]

    def batches_in_a_validation(self, loop: Any, length: int | None) -> int | None:
        return _limited(length, loop.limit_val_batches)

    def batches_in_this_pass(self, loop: Any, length: int | None) -> int | None:
        """Returns how many batches the Trainer's `limit_*_batches` allows in the pass that is under way."""
        if loop.predicting:
            return _limited(length, loop.limit_predict_batches)
        if loop.testing:
            return _limited(length, loop.limit_test_batches)
        return _limited(length, loop.limit_val_batches)

    def worker_init(self, workload: Workload) -> Code | None:
        """Returns code that seeds a worker as Lightning would, from the package that the user imported."""
        if workload.lightning is None:
            return None
        code = printed_code(__name__)
        top_level = code.top_level.replace("lightning.fabric", workload.lightning)
        return replace(code, top_level=top_level)


def _limited(length: int | None, limit: float) -> int | None:
    """Returns the batches that a `limit_*_batches` allows of a loader's length, or None if that is unknown.

    An int is a number of batches, and a float is a fraction of the length.
    """
    if isinstance(limit, int):
        return limit
    if not length:
        return None
    return int(length * limit)


def _count_validations(trainer: Any, epochs: int | None, steps: int | None) -> int:
    """Returns how often Lightning's Trainer validates in the epochs or steps that are left.

    If the number of batches is unknown, it counts one validation for each epoch.
    """
    batches_in_all = (epochs or math.inf) * trainer.num_training_batches
    if steps is not None:
        batches_in_all = min(steps, batches_in_all)
    if not math.isfinite(batches_in_all):
        return epochs or 0
    batches_an_epoch = min(trainer.num_training_batches, batches_in_all)
    batches_between = getattr(trainer, "val_check_batch", None) or math.inf
    if math.isinf(batches_between):
        batches_between = batches_an_epoch  # It validates by the clock, or as a stream ends.
    if trainer.check_val_every_n_epoch is None:
        return int(batches_in_all // batches_between)
    # The count of batches starts anew with each epoch.
    whole_epochs, last_batches = divmod(batches_in_all, batches_an_epoch)
    validating_epochs = whole_epochs // trainer.check_val_every_n_epoch
    validations_an_epoch = batches_an_epoch // batches_between
    validations = validating_epochs * validations_an_epoch
    if (whole_epochs + 1) % trainer.check_val_every_n_epoch == 0:
        validations += last_batches // batches_between
    return int(validations)
