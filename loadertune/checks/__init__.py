"""The checks: one module for each way in which workers or ranks can change the data, or harm the run."""

from loadertune.checks.base import Check
from loadertune.model.registry import instances

CHECKS: tuple[Check, ...] = instances(  # findings are shown in this order
    __name__,
    "shared_handle:SharedHandle",
    "reused_buffer:ReusedBuffer",
    "duplicated_samples:DuplicatedSamples",
    "epoch_length:EpochLength",
    "repeated_randomness:RepeatedRandomness",
    "samples_differ:SamplesDiffer",
    "stale_epoch:StaleEpoch",
    "repeated_epoch:RepeatedEpoch",
    "stored_share:StoredShare",
    "unsplit_between_ranks:UnsplitBetweenRanks",
    "worker_lost_rank:WorkerLostRank",
    "unequal_batches:UnequalBatches",
    "worker_leak:WorkerLeak",
    "worker_affinity:WorkerAffinity",
)
# Settings that only these rule out are still timed, to say what a fix would gain.
DATA_CODES = frozenset(check.code for check in CHECKS if check.is_about_data)
