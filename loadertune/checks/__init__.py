"""The data checks: one module for each way in which workers or ranks can change the data."""

from loadertune.checks.base import Check
from loadertune.checks.duplicated_samples import DuplicatedSamples
from loadertune.checks.epoch_length import EpochLength
from loadertune.checks.repeated_epoch import RepeatedEpoch
from loadertune.checks.repeated_randomness import RepeatedRandomness
from loadertune.checks.reused_buffer import ReusedBuffer
from loadertune.checks.samples_differ import SamplesDiffer
from loadertune.checks.shared_handle import SharedHandle
from loadertune.checks.stale_epoch import StaleEpoch
from loadertune.checks.stored_share import StoredShare
from loadertune.checks.unequal_batches import UnequalBatches
from loadertune.checks.unsplit_between_ranks import UnsplitBetweenRanks
from loadertune.checks.worker_lost_rank import WorkerLostRank

CHECKS: tuple[Check, ...] = (  # findings are shown in this order
    SharedHandle(),
    ReusedBuffer(),
    DuplicatedSamples(),
    EpochLength(),
    RepeatedRandomness(),
    SamplesDiffer(),
    StaleEpoch(),
    RepeatedEpoch(),
    StoredShare(),
    UnsplitBetweenRanks(),
    WorkerLostRank(),
    UnequalBatches(),
)
# Settings that only these rule out are still timed, to say what a fix would gain.
DATA_CODES = frozenset(check.code for check in CHECKS if not check.is_between_ranks)
