"""Starts processes that pretend to be a stream's workers, a few at a time, until time is up."""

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

_MOST_UNITS = 1 << 20  # The search for a stream's number of files or rows goes up to this number.
_EMPTY_SECONDS = 2.0  # An empty share ends within this time.
_BISECTION_SECONDS = 20.0


class OutOfTime(Exception):
    """The time for testing the stream's split ran out before the test had a result."""


class FakeWorkerRunner:
    """Runs processes that pretend to be given workers of a stream. Raises `OutOfTime` after its deadline."""

    def __init__(self, loader: internals.Loader, request: ReadShares, heartbeat: SendHeartbeat) -> None:
        self._loader = loader
        self._request = request
        self._show_progress = functools.partial(heartbeat, Heartbeat(starting=True))
        self._deadline = time.monotonic() + request.seconds

    def read(self, workers: Sequence[FakeWorker], extent: Extent) -> list[Share]:
        """Returns the first samples that the stream gives each of these simulated workers, a few at a time.

        `extent` limits the samples and the seconds. A worker that gives no sample in time gets a `Share` that
        has no samples and has not ended.
        """
        shares = []
        at_once = self._request.at_once
        for first in range(0, len(workers), at_once):
            some = list(workers[first : first + at_once])
            answers = self._run(functools.partial(read_share, extent), some, extent.seconds)
            for worker in some:
                shares.append(answers.get(worker) or Share(worker))
        return shares

    def count_served(self, num_workers: int) -> int:
        """Returns how many of `num_workers` workers get any sample, assuming those have the lowest ids."""
        (last,) = self.read([FakeWorker(num_workers - 1, num_workers)], Extent(1, 0.0))
        if not last.is_empty:
            return num_workers
        worker = FakeWorker(0, num_workers)
        answers = self._run(_count_served, [worker], _BISECTION_SECONDS)
        return answers.get(worker) or num_workers

    def count_rounded_units(self) -> int | None:
        """Returns the highest worker count at which worker 0 still gets a sample, or None if that is unknown.

        If each worker gets `total // num_workers` of the stream's files or rows, that count is the total.
        """
        worker = FakeWorker(0, 1)
        return self._run(_count_rounded_units, [worker], _BISECTION_SECONDS).get(worker)

    def _run(self, task: Task[Any], workers: list[FakeWorker], seconds: float = 0.0) -> dict[FakeWorker, Any]:
        """Runs `task` in a process that poses as each worker, and returns the timely answers by worker."""
        if time.monotonic() > self._deadline:
            raise OutOfTime
        request = self._request
        longest_wait = request.first_seconds + seconds
        return run_in_fake_workers(
            task, self._loader, workers, request.context, longest_wait, self._show_progress
        )


def _count_served(worker: FakeWorker, start_worker: Callable[[], Any]) -> int | None:
    """Returns the lowest worker id that gets no sample from the stream, found by bisection.

    This runs in a process that pretends to be one worker after another.
    """

    def nth_worker(number: int) -> FakeWorker:
        return FakeWorker(number, worker.num_workers)

    return first_to_get_nothing(start_worker(), nth_worker, worker.num_workers - 1, _EMPTY_SECONDS)


def _count_rounded_units(worker: FakeWorker, start_worker: Callable[[], Any]) -> int | None:
    """Returns the highest worker count at which worker 0 gets a sample from the stream.

    If each worker gets `total // num_workers` files or rows, that count is the total. This runs in a process
    that pretends to be worker 0.
    """

    def first_of_more_than(number: int) -> FakeWorker:
        return FakeWorker(0, number + 1)

    return first_to_get_nothing(start_worker(), first_of_more_than, _MOST_UNITS, _EMPTY_SECONDS)
