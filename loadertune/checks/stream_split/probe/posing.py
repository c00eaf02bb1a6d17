"""Starts the fake workers of one survey, a few at a time, until its time is up."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

from loadertune.checks.stream_split.probe.shares import Extent, Share, read_share
from loadertune.protocol.messages import Heartbeat, ReadShares, SendHeartbeat
from loadertune.protocol.reading import FakeWorker
from loadertune.trial import internals
from loadertune.trial.reading.fake_workers import Task, run_in_fake_workers
from loadertune.trial.timing.shards import first_to_get_nothing

_MOST_UNITS = 1 << 20
_EMPTY_SECONDS = 2.0  # An empty share ends within this time.
_BISECTION_SECONDS = 20.0


class OutOfTime(Exception):
    """The survey's time was up before it had shown anything."""


class Posing:
    def __init__(self, loader: internals.Loader, request: ReadShares, heartbeat: SendHeartbeat) -> None:
        self._loader = loader
        self._request = request
        self._show_progress = functools.partial(heartbeat, Heartbeat(starting=True))
        self._deadline = time.monotonic() + request.seconds

    def read(self, workers: Sequence[FakeWorker], extent: Extent) -> list[Share]:
        """A worker that gives no sample in time gets a share that is empty, but has not ended."""
        shares = []
        at_once = self._request.at_once
        for first in range(0, len(workers), at_once):
            some = list(workers[first : first + at_once])
            answers = self._run(functools.partial(read_share, extent), some, extent.seconds)
            shares += [answers.get(worker) or Share(worker) for worker in some]
        return shares

    def count_served(self, num_workers: int) -> int:
        """Returns how many of these workers get anything, if those are the first ones."""
        (last,) = self.read([FakeWorker(num_workers - 1, num_workers)], Extent(1, 0.0))
        if not last.is_empty:
            return num_workers
        worker = FakeWorker(0, num_workers)
        return self._run(_count_served, [worker], _BISECTION_SECONDS).get(worker) or num_workers

    def count_rounded_units(self) -> int | None:
        """Returns the largest worker count at which worker 0 still gets something."""
        worker = FakeWorker(0, 1)
        return self._run(_count_rounded_units, [worker], _BISECTION_SECONDS).get(worker)

    def _run(self, task: Task[Any], workers: list[FakeWorker], seconds: float = 0.0) -> dict[FakeWorker, Any]:
        if time.monotonic() > self._deadline:
            raise OutOfTime
        request = self._request
        longest_wait = request.first_seconds + seconds
        return run_in_fake_workers(
            task, self._loader, workers, request.context, longest_wait, self._show_progress
        )


def _count_served(worker: FakeWorker, start_worker: Callable[[], Any]) -> int | None:
    def nth_worker(number: int) -> FakeWorker:
        return FakeWorker(number, worker.num_workers)

    return first_to_get_nothing(start_worker(), nth_worker, worker.num_workers - 1, _EMPTY_SECONDS)


def _count_rounded_units(worker: FakeWorker, start_worker: Callable[[], Any]) -> int | None:
    def first_of_more_than(number: int) -> FakeWorker:
        return FakeWorker(0, number + 1)

    return first_to_get_nothing(start_worker(), first_of_more_than, _MOST_UNITS, _EMPTY_SECONDS)
