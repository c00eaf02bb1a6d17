"""A Hugging Face DatasetDict stands for its training split."""

from typing import Any

from loadertune.errors import LoadertuneError
from loadertune.frameworks.base import Framework, Unwrapped


class DatasetDict(Framework):
    name = "datasets"

    def owns(self, thing: Any) -> bool:
        return isinstance(thing, dict) and type(thing).__module__.startswith("datasets.")

    def unwrap(self, thing: Any, name: str) -> Unwrapped:
        if "train" not in thing:
            raise LoadertuneError(f'{name} has the splits {", ".join(thing)}. Name one: {name}["..."]')
        return Unwrapped(thing["train"])
