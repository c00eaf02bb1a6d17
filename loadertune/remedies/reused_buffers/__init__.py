"""Hands batches over in a pool of shared buffers, where torch would set up new ones for each."""

import math
from dataclasses import replace

from loadertune.remedies.base import Remedy
from loadertune.remedies.code import Code, printed_code
from loadertune.remedies.costs import FRESH_SECONDS_A_BYTE, LARGE_BATCH, Costs, Sharing
from loadertune.results import Settings, Workload

_HEADROOM = 1.25  # This leaves room for batches that vary. A buffer itself has an eighth to spare.
_HOPED_SAVING = 0.7  # We hope that a reused buffer saves this share of the hand-over's cost.
_SHARED_PAGE_COST = 2  # A shared page costs this many times as much to set up and free as a private one.
_MOST_BUFFERS = 16  # BufferPool makes no more than this many in one worker.


def _pool_bytes(settings: Settings, workload: Workload) -> int:
    """Returns the size of one worker's pool of buffers.

    The pool holds the worker's prefetched batches, the batch that is being trained on, and the one before.
    """
    batches = settings.prefetch_factor + 2
    return int(batches * workload.batch.shared_bytes * _HEADROOM)


def _reused_share(settings: Settings, workload: Workload) -> float:
    """Returns the fraction of batches that are sent in a shared buffer which exists already.

    The others are the first batches of each new worker, which must allocate their buffers.
    """
    batches_until_restart = workload.batches
    if settings.persistent_workers:
        batches_until_restart *= workload.epochs
    first_batches = settings.num_workers * (settings.prefetch_factor + 1)
    return max(0.0, 1 - first_batches / batches_until_restart)


class ReusedBuffers(Remedy):
    """Sends large tensors in shared memory that is reused, instead of in new memory for each batch."""

    name = "reused-buffers"
    does = "hands batches over in shared buffers that are reused"
    changes = "loading"
    is_speed_up = True
    tested_platforms = ("linux",)

    def why_useless(self, settings: Settings, workload: Workload) -> str | None:
        if workload.batch.shared_bytes < LARGE_BATCH:
            return "batches take too little shared memory for its set-up to matter"
        return super().why_useless(settings, workload)

    def costs(self, costs: Costs, settings: Settings, workload: Workload, cores: float) -> Costs:
        """Takes the time to set up shared memory off the batches that reuse a buffer."""
        reused = _reused_share(settings, workload)
        set_up_seconds = workload.batch.shared_bytes * _SHARED_PAGE_COST * FRESH_SECONDS_A_BYTE
        costs = costs.less_cpu(reused * set_up_seconds, most=reused / 2)
        share_left = 1 - reused * _HOPED_SAVING
        return replace(costs, send=costs.send * share_left, receive=costs.receive * share_left)

    def sharing(self, sharing: Sharing, settings: Settings, workload: Workload) -> Sharing:
        """Counts the memory of each worker's pool, and an open file for each of its buffers."""
        pooled_bytes = max(sharing.pooled_bytes, settings.num_workers * _pool_bytes(settings, workload))
        # The training process keeps every buffer mapped, which takes a descriptor.
        descriptors = settings.num_workers * _MOST_BUFFERS
        return replace(sharing, pooled_bytes=pooled_bytes, descriptors=sharing.descriptors + descriptors)

    def code(self, settings: Settings, workload: Workload) -> list[Code]:
        """Returns the printed code, with a pool whose size suits these batches and this prefetch factor."""
        megabytes = math.ceil(_pool_bytes(settings, workload) / 2**20)
        return [printed_code(__name__).with_arguments(megabytes=megabytes)]
