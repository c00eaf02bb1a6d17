"""The probes of a calibration. They run beside the dataset, in a worker or in the trial process."""

import os
import time
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from loadertune.machine import processes
from loadertune.protocol.probing import Probe, ProbedFetch
from loadertune.results import Fetch
from loadertune.trial.timing.shards import count_shards

COUNT_SHARDS = "count shards"  # The plan of the fetch after which `ShardCounter` acts.


@dataclass(frozen=True)
class _Clocks:
    """The values of this process's clocks and counters at the moment when a fetch begins."""

    wall: float
    cpu: float
    core_wait: float
    bytes_read: int
    system: float


@dataclass
class TimedBatch:
    """A collated batch, and what it cost to fetch."""

    batch: Any
    fetch: Fetch


class FetchTimer(Probe):
    """A probe that reports each batch, with the cost of making it and of sending the one before."""

    def __init__(self) -> None:
        self._began: _Clocks | None = None
        self._cpu_after_fetch = 0.0
        self._send_seconds = 0.0

    def after_start(self) -> None:
        """Begins to time the worker's first fetch as soon as the worker is ready.

        Torch calls `iter(dataset)` before it asks for a sample, and that must count towards the first fetch.
        """
        self._stop_clocks()
        self._start_clocks()

    def before_fetch(self, fetch: ProbedFetch) -> None:
        """Begins to time this fetch, unless it is the first, whose timing began at the worker's start."""
        if self._began is None:
            self._start_clocks()

    def after_fetch(self, fetch: ProbedFetch) -> TimedBatch:
        """Collates the batch, and returns it with the wall time, CPU time and bytes read to make it."""
        batch = fetch.collated()
        wall = time.perf_counter()
        cpu = time.process_time()
        began = self._began
        assert began is not None
        timing = Fetch(
            samples=_samples_in(fetch),
            seconds=wall - began.wall,
            cpu_seconds=cpu - began.cpu,
            core_wait_seconds=max(0.0, processes.core_wait_seconds() - began.core_wait),
            send_seconds=self._send_seconds,
            bytes_read=max(0, processes.bytes_read() - began.bytes_read),
            system_seconds=os.times().system - began.system,
        )
        self._stop_clocks()
        return TimedBatch(batch, timing)

    def _start_clocks(self) -> None:
        """Records the wall time, CPU time and I/O counters as a fetch begins, for `after_fetch` to subtract.

        The CPU time since the last fetch ended counts as the cost of sending that batch to the main process.
        """
        self._send_seconds = time.process_time() - self._cpu_after_fetch
        # These are slow to read, so they come before the clocks that time the fetch.
        core_wait = processes.core_wait_seconds()
        bytes_read = processes.bytes_read()
        system = os.times().system
        self._began = _Clocks(time.perf_counter(), time.process_time(), core_wait, bytes_read, system)

    def _stop_clocks(self) -> None:
        """Records the CPU time as a fetch ends, to measure what sending its batch then costs the worker."""
        self._began = None
        self._cpu_after_fetch = time.process_time()


def _samples_in(fetch: ProbedFetch) -> int:
    """Returns the number of samples that a fetch has read."""
    if not fetch.is_batched:
        return 1
    if isinstance(fetch.data, list):
        return len(fetch.data)
    # `__getitems__` may return a whole batch in any form.
    return len(fetch.index)


class ShardCounter(Probe):
    """Reports how many shards a stream has. The worker keeps a false id, so this must be its last fetch."""

    def after_fetch(self, fetch: ProbedFetch) -> int | None:
        """Returns how many shards, such as files, an iterable dataset splits among workers, or None.

        It counts them only in a worker, and only after the fetch that is marked with `COUNT_SHARDS`.
        """
        if fetch.plan != COUNT_SHARDS or get_worker_info() is None:
            return None
        return count_shards(fetch.dataset)
