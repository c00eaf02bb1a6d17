"""The Hugging Face Trainer builds its loader from fields of TrainingArguments, and takes no code."""

import math
import sys
from typing import Any

from loadertune.frameworks.base import Framework, Unwrapped
from loadertune.model.found import RunLength
from loadertune.results import KEYWORDS, Workload


class Trainer(Framework):
    name = "transformers"
    makes_loaders = forks_on_mps = True
    packages = ("transformers",)
    call, keyword_prefix = "TrainingArguments", "dataloader_"

    def owns(self, thing: Any) -> bool:
        return hasattr(type(thing), "get_train_dataloader")

    def unwrap(self, thing: Any, name: str) -> Unwrapped:
        return Unwrapped(thing.get_train_dataloader())

    def adopt(self, thing: Any, loader: Any, keywords: dict[str, Any]) -> None:
        """Its fields also decide how workers are seeded, and whether evaluation loaders are reused."""
        for name, value in keywords.items():
            setattr(thing.args, self.keyword_prefix + name, value)
        if "num_workers" in getattr(loader.worker_init_fn, "keywords", ()):
            loader.worker_init_fn.keywords["num_workers"] = loader.num_workers

    def describe(self, workload: Workload) -> Workload:
        if workload.framework != self.name:
            return workload
        fields = sys.modules["transformers"].TrainingArguments.__dataclass_fields__
        taken = tuple(keyword.name for keyword in KEYWORDS if self.keyword_prefix + keyword.name in fields)
        return workload.but(trainer_keywords=taken)

    def trains(self, thing: Any) -> bool:
        return self.owns(thing) and hasattr(thing, "state")

    def run_length(self, trainer: Any) -> RunLength:
        arguments, state = trainer.args, trainer.state
        steps = state.max_steps * arguments.gradient_accumulation_steps
        epochs = None if arguments.max_steps > 0 else math.ceil(arguments.num_train_epochs)
        validations = state.num_train_epochs if _strategy(trainer) == "epoch" else None
        if _strategy(trainer) == "steps":
            validations = state.max_steps // max(1, int(state.eval_steps))
        return RunLength(
            epochs, None, steps, validations=validations and min(validations, steps), source="the Trainer"
        )

    def validation_loaders(self, trainer: Any) -> list[Any]:
        datasets = trainer.eval_dataset
        datasets = list(datasets.values()) if isinstance(datasets, dict) else [datasets]
        return [trainer.get_eval_dataloader(dataset) for dataset in datasets if dataset is not None]


def _strategy(trainer: Any) -> Any:
    return getattr(trainer.args, "eval_strategy", None) or getattr(trainer.args, "evaluation_strategy", None)
