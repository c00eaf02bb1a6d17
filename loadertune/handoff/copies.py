"""Times copies of a batch within one process.

A plain memory copy is the limit that no way of sending can beat. The copies to a GPU are what follows the
hand-over in real training.
"""

import statistics
import time
from collections.abc import Callable

import torch

from loadertune.handoff.model import DeviceCopies
from loadertune.handoff.payload import Payload
from loadertune.trial.timing.accelerator import Accelerator

_BUFFERS = 4  # A ring cycles through as many, so the CPU's cache helps the ring and the plain copy alike.


def _timed(work: Callable[[], object]) -> float:
    """Returns the seconds that one call of `work` takes."""
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _median_seconds(work: Callable[[], object], seconds: float) -> float:
    """Calls `work` once to warm up, and then repeatedly for this long. Returns the median time of a call."""
    work()
    end = time.perf_counter() + seconds
    timings = [_timed(work)]
    while time.perf_counter() < end:
        timings.append(_timed(work))
    return statistics.median(timings)


def plain_copy_seconds(payload: Payload, seconds: float) -> float:
    """Returns the time to copy the batch into memory that is already there. It measures for `seconds`."""
    buffers = [payload.make(0) for _ in range(_BUFFERS)]

    def fill_all_buffers() -> None:
        for buffer in buffers:
            payload.make(0, into=buffer)

    return _median_seconds(fill_all_buffers, seconds) / _BUFFERS


def device_copies(payload: Payload, accelerator: Accelerator, seconds: float) -> DeviceCopies:
    """Times pinning the batch, and copying it to the device from pageable, shared and pinned memory."""
    seconds_for_each = seconds / 4

    def time_to_copy(tensors: list[torch.Tensor]) -> float:
        return _median_seconds(lambda: accelerator.copy(tensors), seconds_for_each)

    accelerator.claim()
    pageable = payload.make(0)
    shared = [tensor.share_memory_() for tensor in payload.make(0)]  # type: ignore[no-untyped-call]

    def pin() -> list[torch.Tensor]:
        return [tensor.pin_memory() for tensor in shared]

    first_pinning = _timed(pin)
    pinning = _median_seconds(pin, seconds_for_each)
    return DeviceCopies(
        pageable=time_to_copy(pageable),
        shared=time_to_copy(shared),
        pinned=time_to_copy(pin()),
        first_pinning=first_pinning,
        pinning=pinning,
    )
