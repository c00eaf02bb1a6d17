"""The Hugging Face Trainer builds its loader from fields of TrainingArguments, and takes no code."""

import sys
from dataclasses import replace
from typing import Any

from loadertune.frameworks.base import Framework, Unwrapped
from loadertune.model.workload import Destination
from loadertune.results import KEYWORDS


class Trainer(Framework):
    name = "transformers"
    makes_loaders = True
    packages = ("transformers",)
    call, keyword_prefix = "TrainingArguments", "dataloader_"

    def owns(self, thing: Any) -> bool:
        return hasattr(type(thing), "get_train_dataloader")

    def unwrap(self, thing: Any, name: str) -> Unwrapped:
        return Unwrapped(thing.get_train_dataloader())

    def describe(self, destination: Destination) -> Destination:
        if destination.framework != self.name:
            return destination
        fields = sys.modules["transformers"].TrainingArguments.__dataclass_fields__
        taken = tuple(keyword.name for keyword in KEYWORDS if self.keyword_prefix + keyword.name in fields)
        return replace(destination, keywords=taken)
