"""accelerate's prepared loaders wrap the one that does the work."""

from typing import Any

from loadertune.frameworks.base import Framework, Unwrapped


class Accelerate(Framework):
    name = "accelerate"
    packages = ("accelerate",)
    copies_loaders = True

    def owns(self, thing: Any) -> bool:
        return "base_dataloader" in getattr(thing, "__dict__", {})

    def unwrap(self, thing: Any, name: str) -> Unwrapped:
        return Unwrapped(thing.base_dataloader)
