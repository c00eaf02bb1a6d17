"""Hands batches over in a pool of shared buffers, where torch would set up new ones for each."""

import math
from dataclasses import replace

from loadertune.model.code import Code, printed_code
from loadertune.model.costs import FRESH_SECONDS_A_BYTE, LARGE_BATCH, Costs, Sharing
from loadertune.remedies.base import Remedy
from loadertune.results import Settings, Workload

_HEADROOM = 1.25  # for batches that vary; a buffer itself has an eighth to spare
_HOPED_SAVING = 0.7  # of the hand-over's cost
_SHARED_PAGES = 2  # times as dear to set up and to free as private ones


def _pool_bytes(settings: Settings, workload: Workload) -> int:
    """A worker's queue, the batch in training and the one before it."""
    return int((settings.prefetch_factor + 2) * workload.batch.shared_bytes * _HEADROOM)


class ReusedBuffers(Remedy):
    name = "reused-buffers"
    does = "hands batches over in shared buffers that are reused"
    changes = "loading"
    is_speed_up = True

    def code(self, settings: Settings, workload: Workload) -> list[Code]:
        megabytes = math.ceil(_pool_bytes(settings, workload) / 2**20)
        return [printed_code(__name__).with_arguments(megabytes=megabytes)]

    def is_safe(self, settings: Settings, platform: str) -> bool:
        return platform != "win32"  # it shares memory in a way of its own, which has not been tried

    def suits(self, settings: Settings, workload: Workload) -> bool:
        return workload.batch.shared_bytes >= LARGE_BATCH

    def costs(self, costs: Costs, settings: Settings, workload: Workload, cores: float) -> Costs:
        batches = workload.batches * (workload.epochs if settings.persistent_workers else 1)
        reused = max(0.0, 1 - settings.num_workers * (settings.prefetch_factor + 1) / batches)
        fresh = workload.batch.shared_bytes * _SHARED_PAGES * FRESH_SECONDS_A_BYTE
        costs, left = costs.less_cpu(reused * fresh, reused / 2), 1 - reused * _HOPED_SAVING
        return replace(costs, send=costs.send * left, receive=costs.receive * left)

    def sharing(self, sharing: Sharing, settings: Settings, workload: Workload) -> Sharing:
        return replace(sharing, pooled_bytes=settings.num_workers * _pool_bytes(settings, workload))
