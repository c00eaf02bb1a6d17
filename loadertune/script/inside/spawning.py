"""Finds the reasons why a script's workers cannot be started with spawn or forkserver.

Each such worker imports the script afresh. It therefore repeats whatever the script does outside `if __name__
== "__main__":`, and lacks whatever the script defines inside it.
"""

import os
from types import FrameType
from typing import TYPE_CHECKING, Any

from loadertune.findings.script import DEFINED_IN_MAIN, NO_MAIN_GUARD
from loadertune.results import PICKLING, Ban, Finding
from loadertune.script.inside import source
from loadertune.script.inside.listener import Listener

if TYPE_CHECKING:
    from loadertune.trial.internals import Loader

_NOT_TRIED = "Spawn and forkserver, the defaults on macOS and Windows, were not tried:"


class TopLevel(Listener):
    """Notes what the script does outside `if __name__ == "__main__":`, which spawned workers would repeat."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._rewritten: list[str] = []
        self._exit_handler: str | None = None

    def writing(self, path: str, anew: bool) -> None:
        """Remember a file that the script overwrites outside `if __name__ == "__main__":`.

        Each spawned worker would overwrite it again. `anew` says that the file's old contents are lost.
        """
        if anew and path not in self._rewritten and source.runs_again_in_workers():
            self._rewritten.append(path)

    def registering(self, function: Any, *_: Any, **__: Any) -> None:
        """Remember an exit handler that the user's code registers outside `if __name__ == "__main__":`.

        Each spawned worker would register it too. The arguments are those of `atexit.register`.
        """
        caller = _innermost_frame_outside_loadertune()
        if caller and source.is_users_code(caller) and source.runs_again_in_workers():
            self._exit_handler = getattr(function, "__name__", "a function")

    def against_spawning(self, loader: "Loader | None") -> Finding | None:
        """Return a finding that bans spawn and forkserver for this loader, or None if they may be tried.

        Such workers import the script afresh. So they are ruled out if its top level trains, overwrites a
        file or registers an exit handler, or if they could not import a class or function that the loader
        needs.
        """
        from loadertune.trial.internals import settings_of  # This module is imported before torch is.

        in_the_project = [path for path in self._rewritten if path.startswith(self._folder)]
        rewritten = in_the_project[0] if in_the_project else None
        if source.runs_again_in_workers():
            harm = "train it all over again"
        elif loader is not None and settings_of(loader).multiprocessing_context in PICKLING:
            return None  # The script spawns already, so it lives with whatever its top level does.
        elif rewritten and os.path.isfile(rewritten):
            harm = f"write {source.shortened(rewritten, self._folder)} anew"
        elif self._exit_handler:
            harm = f"run `{self._exit_handler}` as it exits"
        elif loader is None:
            return None
        else:
            return _hidden_from_workers(loader)
        message = f"{_NOT_TRIED} each worker would import the script and {harm}."
        message += ' Put that under `if __name__ == "__main__":`.'
        return NO_MAIN_GUARD.finding(message, bans=[Ban(contexts=PICKLING)])


def _innermost_frame_outside_loadertune() -> FrameType | None:
    """Return the frame of the script or the library whose call has led into our code."""
    for frame in source.frames():
        if source.package_of(frame) != "loadertune":
            return frame
    return None


def _hidden_from_workers(loader: "Loader") -> Finding | None:
    """Return a finding if the loader needs a class or function defined under `if __name__ == "__main__":`.

    A spawned worker skips that part of the script, so it could not unpickle such an object.
    """
    from loadertune.trial.inspecting import attributes

    hidden = source.defined_under_the_guard()
    for _, thing in attributes.walk(loader.dataset, [loader.collate_fn, loader.worker_init_fn]):
        candidates: list[Any] = [type(thing)]
        if callable(thing):
            candidates.insert(0, thing)
        for candidate in candidates:
            name = getattr(candidate, "__qualname__", None)
            if isinstance(name, str) and name in hidden and candidate.__module__ == "__main__":
                message = (
                    f"{_NOT_TRIED} their workers cannot import `{name}`, which is defined under `if __name__"
                    ' == "__main__":`. Move it above that line.'
                )
                return DEFINED_IN_MAIN.finding(message, bans=[Ban(contexts=PICKLING)])
    return None
