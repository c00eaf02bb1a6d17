"""Reads the beginnings of many workers' shares of a long stream. `checks.comparing.shares` judges them."""

import functools
import itertools
import threading
import time

from loadertune.execution.trial_process import fields
from loadertune.execution.trial_process.building import BuiltLoader
from loadertune.execution.trial_process.posing import Poser, in_the_background, run_posed
from loadertune.model.messages import Heartbeat, ReadShares, SendHeartbeat
from loadertune.model.reading import ALONE, MANY_WORKERS, SECOND_OF_TWO, Pose, Reading, Sample

_MOST_SAMPLES, _SECONDS_EACH = 400, 0.1  # of a share, after its first sample
_FIRST_FEW = 8
_ENOUGH_SHARES, _MOST_SHARES = 32, 128  # with more, a few thousand files would still seldom meet


def _beginning(poser: Poser) -> list[Sample]:
    samples: list[Sample] = []
    begun = threading.Event()

    def read() -> None:
        try:
            poser.become_a_worker()
            for item in itertools.islice(poser.dataset, _MOST_SAMPLES):
                samples.append(fields.streamed_sample(item, poser.pose.id, may_be_a_batch=False))
                begun.set()
        finally:
            begun.set()

    thread = in_the_background(read)
    begun.wait()
    thread.join(_SECONDS_EACH)
    return samples.copy()


class SharesRun:
    """As one of very many, a worker gets a single row or file, which shows how the stream is dealt."""

    def __init__(self, built: BuiltLoader, request: ReadShares, heartbeat: SendHeartbeat) -> None:
        self._built, self._request = built, request
        self._alive = functools.partial(heartbeat, Heartbeat(starting=True))
        self._deadline = time.monotonic() + request.seconds
        self._shares: dict[Pose, list[Sample]] = {}

    def run(self) -> Reading:
        self._read([ALONE, SECOND_OF_TWO, SECOND_OF_TWO.on_first_seed()])
        length = self._built.workload.samples or 0
        # Where shares are rounded down, too many workers all get nothing.
        for workers in filter(None, (max(MANY_WORKERS, length), length, 4096, 512, 64, 8)):
            if got := self._read([Pose(number, workers) for number in range(_FIRST_FEW)]):
                self._read_more(got)
                break
        return Reading(self._request.settings, posed=self._shares)

    def _read_more(self, first: list[Pose]) -> None:
        workers = first[0].workers
        self._read([Pose(pose.id, workers, epoch=1) for pose in first[: _FIRST_FEW // 2]])
        if all(len(self._shares[pose]) <= 2 for pose in first):  # by row
            self._read([pose.on_first_seed() for pose in first[1:]])
            return
        files = len(first)
        while files % _FIRST_FEW == 0 and files < min(workers, _MOST_SHARES):
            if not (got := self._read([Pose(files + number, workers) for number in range(_FIRST_FEW)])):
                break
            files += len(got)
        epochs = range(2, 1 + _ENOUGH_SHARES // files)  # few files meet only now and then
        self._read([Pose(number, workers, epoch=epoch) for epoch in epochs for number in range(files)])

    def _read(self, poses: list[Pose]) -> list[Pose]:
        """Returns those that got a sample."""
        request = self._request
        for first in range(0, len(poses), request.at_once):
            if time.monotonic() < self._deadline:
                wave = poses[first : first + request.at_once]
                self._shares |= run_posed(
                    _beginning, self._built.loader, wave, request.context, request.first_seconds, self._alive
                )
        return [pose for pose in poses if self._shares.get(pose)]
