"""Times the start and the shutdown of a loader's one worker."""

import multiprocessing
import time
from dataclasses import replace
from typing import Any

from loadertune.machine.processes import cpu_seconds_of, private_memory_of
from loadertune.results import Settings, Start
from loadertune.trial import internals


class StartTimer:
    """Times a worker's start and shutdown. Call `start`, `first_batch` and `stop`, in that order."""

    def __init__(self, settings: Settings, stall_known: bool = False) -> None:
        self._start = Start(settings)
        self._stalls = internals.SlowExitCounter(stall_known)
        self._began = 0.0

    def start(self, loader: internals.Loader) -> Any:
        """Returns `iter(loader)`, and records how long the start of its worker blocked this process."""
        settings = self._start.settings
        server_seconds = 0.0
        if settings.multiprocessing_context == "forkserver":
            server_seconds = _launch_forkserver()
        self._began = time.perf_counter()
        with internals.timing_starts() as times:
            iterator = iter(loader)
        self._start = Start(settings, server_seconds, sum(times.blocked), pickling_seconds=times.pickling)
        return iterator

    def first_batch(self, iterator: Any, fetch_seconds: float) -> None:
        """Records how long the worker took to get ready, leaving out the time of its first fetch."""
        ready = time.perf_counter() - self._began - fetch_seconds - self._start.blocked_seconds
        cpu = cpu_seconds_of(internals.worker_pids(iterator))
        self._start = replace(self._start, ready_seconds=max(0.0, ready), cpu_seconds=cpu)

    def stop(self, iterator: Any, mid_stream: bool) -> Start:
        """Shuts the worker down, and returns the times of its start and shutdown, with its private memory.

        `mid_stream` says that it is in the middle of an iterable dataset, which may make it hang as it exits.
        """
        pids = internals.worker_pids(iterator)
        private_bytes = sum(private_memory_of(pid) for pid in pids)
        self._start = replace(self._start, private_bytes=private_bytes)
        self._stalls.watch(iterator)
        self._stalls.mid_stream = mid_stream
        began = time.perf_counter()
        internals.shut_down(iterator)
        seconds = max(0.0, time.perf_counter() - began + self._stalls.seconds_skipped)
        return replace(self._start, shutdown_seconds=seconds, stalled=bool(self._stalls.stalled))


def _launch_forkserver() -> float:
    """Starts the forkserver, by way of a process that does nothing, and returns the seconds that took.

    This keeps the server's launch apart from the time of a worker's start.
    """
    began = time.perf_counter()
    context: Any = multiprocessing.get_context("forkserver")
    process = context.Process()
    process.start()
    seconds = time.perf_counter() - began
    process.kill()
    process.join()
    return seconds
