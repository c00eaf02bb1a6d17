"""Sends copies of small tensors. Sharing one costs a file, a descriptor and a mapping, whatever its size.

The copies travel together in a shared block, and not in the queue's pipe. A write that is longer than the
pipe has room for waits with the queue's lock held. If its worker ends then, the lock is never released, which
leaks a thread for each early stop of a pinning loader. The reader also waits for the rest of the message for
ever, unless SIGCHLD interrupts it, which it does not under forkserver or in the pinning thread.
"""

from dataclasses import replace

from loadertune.findings.machine import DESCRIPTOR_LIMIT
from loadertune.remedies.base import Remedy
from loadertune.remedies.costs import Costs, Sharing, StartCost
from loadertune.results import Settings, Trial, Workload
from loadertune.results.trial_figures import receiving_share

BLOCK_BYTES = 1 << 20  # printed.py has this too, but importing it would import torch.
_MANY_TENSORS = 8  # With this many small tensors in a batch, the remedy is tried from the start.
_BUSY_RECEIVER = 0.15  # It is also tried if the training process spends this share of its time receiving.
_HOPED_SHARE = 0.3  # We hope that this share of the hand-over's cost is left.


class ByValue(Remedy):
    """Sends a batch's small tensors as copies in one shared block, instead of sharing each on its own."""

    name = "by-value"
    does = "copies small tensors through one shared block, which is cheaper than sharing each"
    changes = "loading"
    cures = DESCRIPTOR_LIMIT.code
    has_common_symptom = True
    tested_platforms = ("linux",)

    def is_needed(self, workload: Workload, start: StartCost) -> bool:
        """Returns True if a batch has many small tensors."""
        return workload.batch.small_tensors >= _MANY_TENSORS

    def symptom_shows_in(self, trial: Trial, in_process: Trial | None) -> bool:
        """Returns True if batches have small tensors, and receiving them kept the training process busy."""
        return trial.batch.small_tensors > 0 and receiving_share(trial) > _BUSY_RECEIVER

    def costs(self, costs: Costs, settings: Settings, workload: Workload, cores: float) -> Costs:
        """Predicts that sending and receiving a batch cost only a fraction of what they did."""
        return replace(costs, send=costs.send * _HOPED_SHARE, receive=costs.receive * _HOPED_SHARE)

    def sharing(self, sharing: Sharing, settings: Settings, workload: Workload) -> Sharing:
        """Returns `sharing` with the memory of the blocks into which workers pack their small tensors.

        Those tensors then no longer take a piece of shared memory each.
        """
        # Besides its queue, a worker has the block that it is filling and the rest of the one before.
        one_worker = settings.prefetch_factor * workload.batch.shared_bytes + 2 * BLOCK_BYTES
        pooled_bytes = settings.num_workers * one_worker
        return replace(sharing, copied_tensors=workload.batch.small_tensors, pooled_bytes=pooled_bytes)
