"""The Hugging Face Trainer builds its loader from fields of TrainingArguments.

So its answer is a set of `dataloader_*` fields. Which of them exist depends on the release of transformers,
and none of them takes code.
"""

import math
import sys
from typing import Any

from loadertune.frameworks.base import Framework, Unwrapped
from loadertune.protocol.found import RunLength
from loadertune.results import KEYWORDS, Workload


class Trainer(Framework):
    """Supports the Hugging Face Trainer, whose loader is set up through TrainingArguments."""

    name = "transformers"
    packages = ("transformers",)
    makes_loaders = True
    call = "TrainingArguments"
    keyword_prefix = "dataloader_"

    def owns(self, thing: Any) -> bool:
        return hasattr(type(thing), "get_train_dataloader")

    def unwrap(self, thing: Any, name: str) -> Unwrapped:
        return Unwrapped(thing.get_train_dataloader())

    def describe(self, workload: Workload, has_mps: bool) -> Workload:
        """Records in the workload the DataLoader keywords that the installed TrainingArguments takes."""
        if workload.framework != self.name:
            return workload
        fields = sys.modules["transformers"].TrainingArguments.__dataclass_fields__
        accepted = [keyword.name for keyword in KEYWORDS if self.keyword_prefix + keyword.name in fields]
        # On MPS, the Trainer forks two or more workers unless it is given a start method.
        return workload.but(trainer_keywords=tuple(accepted), forks_several=has_mps)

    def migrate(self, saved_workload: dict[str, Any]) -> None:
        """Marks a saved workload as the Trainer's if it has a list of accepted keywords.

        The first release named no framework, and only the Trainer limited the keywords then.
        """
        if saved_workload.get("trainer_keywords"):
            saved_workload.setdefault("framework", self.name)

    def trains(self, thing: Any) -> bool:
        """Returns True for a Trainer that has been set up far enough to have its `state`."""
        return self.owns(thing) and hasattr(thing, "state")

    def run_length(self, loop: Any) -> RunLength:
        """Returns how many epochs, batches and evaluations the Trainer is going to run."""
        steps = loop.state.max_steps * loop.args.gradient_accumulation_steps
        epochs = None
        if loop.args.max_steps <= 0:
            epochs = math.ceil(loop.args.num_train_epochs)
        validations = _count_validations(loop)
        if validations:
            validations = min(validations, steps)
        return RunLength(epochs=epochs, steps=steps, validations=validations, source="the Trainer")

    def validation_loaders(self, loop: Any) -> list[Any]:
        """Has the Trainer build a loader for each of its evaluation datasets, and returns those."""
        datasets = [loop.eval_dataset]
        if isinstance(loop.eval_dataset, dict):
            datasets = list(loop.eval_dataset.values())
        return [loop.get_eval_dataloader(dataset) for dataset in datasets if dataset is not None]

    def adopt(self, thing: Any, loader: Any, keywords: dict[str, Any]) -> None:
        """Writes the keywords that `exec` gave the loader back into the Trainer's arguments.

        Those fields also decide how workers are seeded, and whether evaluation loaders are reused.
        """
        for name, value in keywords.items():
            setattr(thing.args, self.keyword_prefix + name, value)
        if "num_workers" in getattr(loader.worker_init_fn, "keywords", ()):
            loader.worker_init_fn.keywords["num_workers"] = loader.num_workers


def _count_validations(trainer: Any) -> int | None:
    """Returns how often the whole run evaluates, or None if it has no schedule for that."""
    strategy = getattr(trainer.args, "eval_strategy", None)
    if not strategy:
        strategy = getattr(trainer.args, "evaluation_strategy", None)  # Older releases have this name.
    if strategy == "epoch":
        return int(trainer.state.num_train_epochs)
    if strategy == "steps":
        steps_between = max(1, int(trainer.state.eval_steps))
        return int(trainer.state.max_steps // steps_between)
    return None
