"""Copies within one process: the plain one that is the physical limit, and those to a device."""

import statistics
import time
from collections.abc import Callable

import torch

from loadertune.handoff.model import DeviceCopies
from loadertune.handoff.payload import Payload
from loadertune.trial.timing.accelerator import Accelerator

_BUFFERS = 4  # as many as a ring cycles through, so that the cache helps both alike


def _timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _usual_seconds(work: Callable[[], object], seconds: float) -> float:
    work()
    end, timings = time.perf_counter() + seconds, [_timed(work)]
    while time.perf_counter() < end:
        timings.append(_timed(work))
    return statistics.median(timings)


def plain_copy_seconds(payload: Payload, seconds: float) -> float:
    buffers = [payload.make(0) for _ in range(_BUFFERS)]
    return _usual_seconds(lambda: [payload.make(0, buffer) for buffer in buffers], seconds) / _BUFFERS


def device_copies(payload: Payload, accelerator: Accelerator, seconds: float) -> DeviceCopies:
    def copying(tensors: list[torch.Tensor]) -> float:
        return _usual_seconds(lambda: accelerator.copy(tensors), seconds / 4)

    accelerator.claim()
    pageable = payload.make(0)
    shared = [tensor.share_memory_() for tensor in payload.make(0)]  # type: ignore[no-untyped-call]

    def pin() -> list[torch.Tensor]:
        return [tensor.pin_memory() for tensor in shared]

    first_pinning, pinning = _timed(pin), _usual_seconds(pin, seconds / 4)
    return DeviceCopies(copying(pageable), copying(shared), copying(pin()), first_pinning, pinning)
