"""torchdata's StatefulDataLoader may hold a checkpoint to resume from, which fits one worker count only."""

from typing import Any

from loadertune.frameworks.base import Copier, Framework


class StatefulLoader(Framework):
    """Supports torchdata's StatefulDataLoader."""

    name = "torchdata"

    def owns(self, thing: Any) -> bool:
        return "next_iter_state" in getattr(thing, "__dict__", {})

    def rebuild(self, loader: Any, arguments: dict[str, Any], copy: Copier) -> Any:
        """Copies the loader without any checkpoint to resume from, which fits only one worker count."""
        without_a_checkpoint = {"next_iter_state": None, "_initial_iter_for_state_dict": False}
        return copy(loader, arguments | without_a_checkpoint)
