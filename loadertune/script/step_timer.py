"""Times the gaps between a script's batches."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import psutil

from loadertune.execution.trial_process import internals
from loadertune.script.devices import await_devices
from loadertune.script.hooks import Fetch
from loadertune.script.loaders import SeenLoader
from loadertune.script.steps import Gap
from loadertune.system.processes import ignore_if_gone

_LONGEST_PAUSE = 2.0


class _Clocks(NamedTuple):
    seconds: float
    cpu_seconds: float
    updates: int


class StepTimer:
    def __init__(self) -> None:
        self.updates: list[int | None] = []  # each optimizer that stepped, and None for each backward pass
        self._open: dict[SeenLoader, tuple[_Clocks, float]] = {}  # as its last batch came, and that wait
        self._loading = self._loading_cpu = 0.0  # taken off the clocks
        self._paused: list[psutil.Process] = []
        self._paused_until = 0.0

    def fetch(self, used: SeenLoader, fetch: Fetch, paused_iterator: Any = None) -> Any:
        """That iterator's workers stop until the next fetch, so that the step has the cores to itself."""
        self.resume()
        began, cpu_began = time.perf_counter(), time.process_time()
        batch = fetch()
        longest = max((gap.seconds for gap in used.gaps), default=0.0)
        self._paused_until = time.monotonic() + max(_LONGEST_PAUSE, 2 * longest)
        for pid in internals.worker_pids(paused_iterator):
            with ignore_if_gone:
                self._paused.append(psutil.Process(pid))
                self._paused[-1].suspend()
        waited = time.perf_counter() - began
        self._loading += waited
        self._loading_cpu += time.process_time() - cpu_began
        self._open[used] = self._clocks(), waited
        return batch

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        began, cpu_began = time.perf_counter(), time.process_time()
        yield
        self._loading += time.perf_counter() - began
        self._loading_cpu += time.process_time() - cpu_began

    def close_gap(self, used: SeenLoader, devices: Iterable[str]) -> None:
        if used in self._open:
            opened, waited = self._open.pop(used)
            cpu_seconds = self._clocks().cpu_seconds - opened.cpu_seconds
            await_devices(devices)  # or the step would hide in the wait for the next batch
            seconds, updates = self._clocks().seconds - opened.seconds, self.updates[opened.updates :]
            stepped = frozenset(filter(None, updates))
            used.gaps.append(Gap(max(0, seconds), max(0, cpu_seconds), stepped, bool(updates), waited))

    def drop_gap(self, used: SeenLoader) -> None:
        self._open.pop(used, None)

    def _clocks(self) -> _Clocks:
        cpu_seconds = time.process_time() - self._loading_cpu
        return _Clocks(time.perf_counter() - self._loading, cpu_seconds, len(self.updates))

    def resume(self) -> None:
        paused, self._paused = self._paused, []
        for worker in paused:
            with ignore_if_gone:
                worker.resume()

    def resume_if_overdue(self) -> None:
        if time.monotonic() > self._paused_until:  # the script may be waiting for one of them
            self.resume()
