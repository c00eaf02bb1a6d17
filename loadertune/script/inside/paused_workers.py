"""Suspends a loader's workers for a while, so that they neither take cores from the script nor read ahead."""

import time
from typing import Any

import psutil

from loadertune.machine.processes import ignore_if_gone
from loadertune.trial import internals

_LONGEST_PAUSE = 2.0  # This is in seconds. It is extended for a step that is expected to take long.


class PausedWorkers:
    """The worker processes that we have suspended, and the time by which they must be resumed."""

    def __init__(self) -> None:
        self._paused: list[psutil.Process] = []
        self._until = 0.0

    def pause(self, iterator: Any, expected_seconds: float = 0.0) -> None:
        """Suspend the workers of a loader's iterator, for a step that should take `expected_seconds`."""
        self._until = time.monotonic() + max(_LONGEST_PAUSE, 2 * expected_seconds)
        for pid in internals.worker_pids(iterator):
            with ignore_if_gone:
                worker = psutil.Process(pid)
                self._paused.append(worker)
                worker.suspend()

    def resume(self) -> None:
        paused = self._paused
        self._paused = []
        for worker in paused:
            with ignore_if_gone:
                worker.resume()

    def resume_if_overdue(self) -> None:
        """Resume the workers if their pause has lasted too long.

        This is called from another thread, since the script itself may be waiting for a paused worker.
        """
        if time.monotonic() > self._until:
            self.resume()
