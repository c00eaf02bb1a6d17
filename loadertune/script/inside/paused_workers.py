"""Holds a loader's workers still, so that they neither take cores from the script nor read ahead."""

import time
from typing import Any

import psutil

from loadertune.machine.processes import ignore_if_gone
from loadertune.trial import internals

_LONGEST_PAUSE = 2.0


class PausedWorkers:
    def __init__(self) -> None:
        self._paused: list[psutil.Process] = []
        self._until = 0.0

    def pause(self, iterator: Any, expected_seconds: float = 0.0) -> None:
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
        """Is called from another thread, since the script may be waiting for a paused worker."""
        if time.monotonic() > self._until:
            self.resume()
