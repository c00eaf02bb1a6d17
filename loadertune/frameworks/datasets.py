"""A Hugging Face DatasetDict stands for its training split."""

from typing import Any

from loadertune.errors import LoadertuneError
from loadertune.frameworks.base import Framework, Unwrapped


class DatasetDict(Framework):
    """Lets a Hugging Face DatasetDict be a TARGET, by tuning its "train" split."""

    name = "datasets"

    def owns(self, thing: Any) -> bool:
        return isinstance(thing, dict) and type(thing).__module__.startswith("datasets.")

    def unwrap(self, thing: Any, name: str) -> Unwrapped:
        """Returns the "train" split. If there is none, it raises an error that asks the user to name one."""
        if "train" not in thing:
            splits = ", ".join(thing)
            raise LoadertuneError(f'{name} has the splits {splits}. Name one: {name}["..."]')
        return Unwrapped(thing["train"])
