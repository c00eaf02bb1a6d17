"""Reads the beginnings of many workers' shares of a stream that is too long to count.

As one of very many, a fake worker gets a single row or a single file, which shows how the stream is dealt
out. `checks.comparing.shares` judges whether the shares overlap.
"""

import functools
import itertools
import threading
import time
from collections.abc import Callable
from typing import Any

from loadertune.protocol.messages import Heartbeat, ReadShares, SendHeartbeat
from loadertune.protocol.reading import ALONE, MANY_WORKERS, SECOND_OF_TWO, FakeWorker, Reading, Sample
from loadertune.trial.building.builder import BuiltLoader
from loadertune.trial.reading import fields
from loadertune.trial.reading.fake_workers import in_the_background, run_in_fake_workers

# A share is read up to this many samples, and for this long after its first sample.
_MOST_SAMPLES = 400
_SECONDS_EACH = 0.1
_FIRST_FEW = 8
_ENOUGH_SHARES = 32
_MOST_SHARES = 128  # Even with more than this, two workers would seldom pick one of a few thousand files.


def _read_beginning(worker: FakeWorker, start_worker: Callable[[], Any]) -> list[Sample]:
    samples: list[Sample] = []
    has_begun = threading.Event()

    def read() -> None:
        try:
            dataset = start_worker()
            for item in itertools.islice(dataset, _MOST_SAMPLES):
                samples.append(fields.streamed_sample(item, worker.id, may_be_a_batch=False))
                has_begun.set()
        finally:
            has_begun.set()

    thread = in_the_background(read)
    has_begun.wait()
    thread.join(_SECONDS_EACH)
    return samples.copy()


class SharesRun:
    """Answers one `ReadShares` request."""

    def __init__(self, built: BuiltLoader, request: ReadShares, heartbeat: SendHeartbeat) -> None:
        self._built = built
        self._request = request
        self._show_progress = functools.partial(heartbeat, Heartbeat(starting=True))
        self._deadline = time.monotonic() + request.seconds
        self._shares: dict[FakeWorker, list[Sample]] = {}

    def run(self) -> Reading:
        self._read([ALONE, SECOND_OF_TWO, SECOND_OF_TWO.on_first_seed()])
        length = self._built.workload.samples or 0
        # Where shares are rounded down, too many workers all get nothing, so smaller counts follow.
        for num_workers in (max(MANY_WORKERS, length), length, 4096, 512, 64, 8):
            if num_workers == 0:
                continue
            served = self._read([FakeWorker(number, num_workers) for number in range(_FIRST_FEW)])
            if served:
                self._read_more(served)
                break
        return Reading(self._request.settings, posed=self._shares)

    def _read_more(self, first: list[FakeWorker]) -> None:
        """Reads more shares at the worker count at which the `first` few got samples."""
        num_workers = first[0].num_workers
        self._read([FakeWorker(worker.id, num_workers, epoch=1) for worker in first[: _FIRST_FEW // 2]])
        is_dealt_by_row = all(len(self._shares[worker]) <= 2 for worker in first)
        if is_dealt_by_row:
            self._read([worker.on_first_seed() for worker in first[1:]])
            return

        files = len(first)
        while files % _FIRST_FEW == 0 and files < min(num_workers, _MOST_SHARES):
            served = self._read([FakeWorker(files + number, num_workers) for number in range(_FIRST_FEW)])
            if not served:
                break
            files += len(served)

        # With few files, two workers pick the same one only in some epochs.
        in_later_epochs = []
        for epoch in range(2, 1 + _ENOUGH_SHARES // files):
            in_later_epochs += [FakeWorker(number, num_workers, epoch=epoch) for number in range(files)]
        self._read(in_later_epochs)

    def _read(self, workers: list[FakeWorker]) -> list[FakeWorker]:
        """Reads their shares, a few at a time, and returns the workers that got a sample."""
        request = self._request
        for first in range(0, len(workers), request.at_once):
            if time.monotonic() >= self._deadline:
                break
            self._shares |= run_in_fake_workers(
                _read_beginning,
                self._built.loader,
                workers[first : first + request.at_once],
                request.context,
                request.first_seconds,
                self._show_progress,
            )
        return [worker for worker in workers if self._shares.get(worker)]
