"""torchdata's StatefulDataLoader may hold a checkpoint to resume from, which fits one worker count only."""

from typing import Any

from loadertune.frameworks.base import Copier, Framework


class StatefulLoader(Framework):
    name = "torchdata"

    def owns(self, thing: Any) -> bool:
        return "next_iter_state" in getattr(thing, "__dict__", {})

    def rebuild(self, loader: Any, arguments: dict[str, Any], copy: Copier) -> Any:
        return copy(loader, arguments | {"next_iter_state": None, "_initial_iter_for_state_dict": False})
