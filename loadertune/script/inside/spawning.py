"""What spawned workers would do to a script, since each imports it afresh."""

import os
from typing import TYPE_CHECKING, Any

from loadertune.findings.script import DEFINED_IN_MAIN, NO_MAIN_GUARD
from loadertune.results import PICKLING, Ban, Finding
from loadertune.script.inside import source
from loadertune.script.inside.listener import Listener

if TYPE_CHECKING:
    from loadertune.trial.internals import Loader

_NOT_TRIED = "Spawn and forkserver, the defaults on macOS and Windows, were not tried:"


class TopLevel(Listener):
    """Notes what the script does outside its main guard."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._rewritten: list[str] = []
        self._exit_handler: str | None = None

    def writing(self, path: str, anew: bool) -> None:
        if anew and path not in self._rewritten and source.runs_again_in_workers():
            self._rewritten.append(path)

    def registering(self, function: Any, *_: Any, **__: Any) -> None:
        """Is called with the arguments of `atexit.register`."""
        caller = next((frame for frame in source.frames() if source.package_of(frame) != "loadertune"), None)
        if caller and source.is_theirs(caller) and source.runs_again_in_workers():
            self._exit_handler = getattr(function, "__name__", "a function")

    def against_spawning(self, loader: "Loader | None") -> Finding | None:
        from loadertune.trial.internals import settings_of  # This module is imported before torch is.

        rewritten = next((path for path in self._rewritten if path.startswith(self._folder)), None)
        if source.runs_again_in_workers():
            harm = "train it all over again"
        elif loader is not None and settings_of(loader).multiprocessing_context in PICKLING:
            return None  # The script spawns already, so it lives with whatever its top level does.
        elif rewritten and os.path.isfile(rewritten):
            harm = f"write {source.shortened(rewritten, self._folder)} anew"
        elif self._exit_handler:
            harm = f"run `{self._exit_handler}` as it exits"
        else:
            return None if loader is None else _hidden_from_workers(loader)
        message = f"{_NOT_TRIED} each worker would import the script and {harm}."
        message += ' Put that under `if __name__ == "__main__":`.'
        return NO_MAIN_GUARD.finding(message, bans=[Ban(contexts=PICKLING)])


def _hidden_from_workers(loader: "Loader") -> Finding | None:
    from loadertune.trial.inspecting import attributes

    hidden = source.defined_under_the_guard()
    for _, thing in attributes.walk(loader.dataset, [loader.collate_fn, loader.worker_init_fn]):
        for named in (thing, type(thing)) if callable(thing) else (type(thing),):
            name = getattr(named, "__qualname__", None)
            if isinstance(name, str) and name in hidden and named.__module__ == "__main__":
                message = (
                    f"{_NOT_TRIED} their workers cannot import `{name}`, which is defined under `if __name__"
                    ' == "__main__":`. Move it above that line.'
                )
                return DEFINED_IN_MAIN.finding(message, bans=[Ban(contexts=PICKLING)])
    return None
