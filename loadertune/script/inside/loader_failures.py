"""Tells a failure of one of the script's loaders from any other way in which the script may fail.

`loadertune check` needs the difference. A script that cannot start is a usage error, but a loader that raises
or hangs is exactly the kind of problem that the check looks for.
"""

import time
import traceback
from typing import Any

from torch.utils.data import dataloader

from loadertune.protocol.found import FailedLoader
from loadertune.results import Failure
from loadertune.script.inside.listener import Listener
from loadertune.script.inside.loaders import SeenLoader
from loadertune.trial import internals
from loadertune.trial.failures import failure_of
from loadertune.trial.internals import Loader
from loadertune.units import format_seconds

_READING_METHODS = ("__iter__", "__next__")


class LoaderFailures(Listener):
    """Remembers which loader the script read last, so that an error or a hang can be traced to it."""

    def __init__(self) -> None:
        self._latest_loader: SeenLoader | None = None
        self._waiting_since: float | None = None

    def pass_starting(self, seen_loader: SeenLoader, loader: Loader) -> None:
        self._latest_loader = seen_loader

    def batch_wanted(self, seen_loader: SeenLoader, iterator: Any) -> None:
        self._latest_loader = seen_loader
        self._waiting_since = time.monotonic()

    def fetch_ended(self, seen_loader: SeenLoader) -> None:
        self._waiting_since = None

    def loader_that_raised(self, error: Exception) -> FailedLoader | None:
        """Return the loader that caused this error, or None if the error came from other code.

        A loader caused it if a worker died, or if it was raised while a pass started or a batch was fetched.
        """
        seen_loader = self._latest_loader
        if seen_loader is None:
            return None
        loader = seen_loader.loader()
        if loader is None:
            return None
        failure = failure_of(error, loader)
        # Torch reports a worker's death from a signal handler, wherever the script happens to be.
        if failure.code != "worker-died" and not _came_through_a_loader(error):
            return None
        return FailedLoader(
            seen_loader.number, seen_loader.site.place, internals.settings_of(loader), failure
        )

    def loader_silent_for(self, seconds: float) -> FailedLoader | None:
        """Return the loader for whose batch the script has been waiting that long, if there is one."""
        seen_loader = self._latest_loader
        waiting_since = self._waiting_since
        if seen_loader is None or waiting_since is None or time.monotonic() - waiting_since < seconds:
            return None
        settings = seen_loader.settings()
        if settings is None:
            return None
        failure = Failure("hang", f"no batch came for {format_seconds(seconds)}")
        return FailedLoader(seen_loader.number, seen_loader.site.place, settings, failure)


def _came_through_a_loader(error: Exception) -> bool:
    """Return True if the error's traceback passes through the `__iter__` or `__next__` of torch's loader."""
    for frame in traceback.extract_tb(error.__traceback__):
        if frame.filename == dataloader.__file__ and frame.name in _READING_METHODS:
            return not isinstance(error, StopIteration)
    return False
