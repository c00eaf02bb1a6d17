"""Tells a failure of one of the script's loaders from any other way in which the script may fail.

To `loadertune check`, a script that cannot start is a wrong call, but a loader that raises or hangs is the
very problem that it looks for.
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
    def __init__(self) -> None:
        self._last_used: SeenLoader | None = None
        self._waiting_since: float | None = None

    def pass_starting(self, used: SeenLoader, loader: Loader) -> None:
        self._last_used = used

    def batch_wanted(self, used: SeenLoader, iterator: Any) -> None:
        self._last_used = used
        self._waiting_since = time.monotonic()

    def fetch_ended(self, used: SeenLoader) -> None:
        self._waiting_since = None

    def loader_that_raised(self, error: Exception) -> FailedLoader | None:
        """Returns None unless the error came from starting a pass or from fetching a batch."""
        used = self._last_used
        loader = used.loader() if used else None
        if used is None or loader is None:
            return None
        failure = failure_of(error, loader)
        # Torch reports a worker's death from a signal handler, wherever the script happens to be.
        if failure.code != "worker-died" and not _came_through_a_loader(error):
            return None
        return FailedLoader(used.number, used.site.place, internals.settings_of(loader), failure)

    def loader_silent_for(self, seconds: float) -> FailedLoader | None:
        """Returns the loader for whose batch the script has been waiting that long, if there is one."""
        used = self._last_used
        waiting_since = self._waiting_since
        if used is None or waiting_since is None or time.monotonic() - waiting_since < seconds:
            return None
        settings = used.settings()
        if settings is None:
            return None
        failure = Failure("hang", f"no batch came for {format_seconds(seconds)}")
        return FailedLoader(used.number, used.site.place, settings, failure)


def _came_through_a_loader(error: Exception) -> bool:
    for frame in traceback.extract_tb(error.__traceback__):
        if frame.filename == dataloader.__file__ and frame.name in _READING_METHODS:
            return not isinstance(error, StopIteration)
    return False
