"""The checks. Each detects one way in which workers or ranks can change the data, or harm the run.

A check that needs only the hashed samples or the timed trials is one module. A check that needs a measurement
of its own is a folder: probe.py measures in the process that has the dataset, judge.py turns the measurement
into findings, and `__init__.py` describes the hazard. The classes `Check` and `Probe` say who calls each
method, and when.
"""

from loadertune.checks.base import Check
from loadertune.checks.changing_state.judge import ChangingState
from loadertune.checks.duplicated_samples import DuplicatedSamples
from loadertune.checks.epoch_length import EpochLength
from loadertune.checks.hash_seed.judge import HashSeed
from loadertune.checks.not_compared import NotCompared
from loadertune.checks.pickling_after_a_read.judge import PicklingAfterARead
from loadertune.checks.poorly_mixed import PoorlyMixed
from loadertune.checks.repeated_epoch import RepeatedEpoch
from loadertune.checks.repeated_randomness import RepeatedRandomness
from loadertune.checks.reused_buffer.judge import ReusedBuffer
from loadertune.checks.samples_differ import SamplesDiffer
from loadertune.checks.setters.judge import Setters
from loadertune.checks.shared_handle.judge import SharedHandle
from loadertune.checks.stale_epoch import StaleEpoch
from loadertune.checks.stored_share import StoredShare
from loadertune.checks.stream_split.judge import StreamSplit
from loadertune.checks.unequal_batches import UnequalBatches
from loadertune.checks.unsplit_between_ranks import UnsplitBetweenRanks
from loadertune.checks.worker_affinity.judge import WorkerAffinity
from loadertune.checks.worker_leak.judge import WorkerLeak
from loadertune.checks.worker_lost_rank import WorkerLostRank
from loadertune.checks.workers_on_the_gpu.judge import WorkersOnTheGpu

# The findings of one reading are shown in this order.
CHECKS: tuple[Check, ...] = (
    SharedHandle(),
    ChangingState(),
    ReusedBuffer(),
    DuplicatedSamples(),
    EpochLength(),
    RepeatedRandomness(),
    SamplesDiffer(),
    StaleEpoch(),
    Setters(),
    RepeatedEpoch(),
    StoredShare(),
    PoorlyMixed(),
    StreamSplit(),
    HashSeed(),
    NotCompared(),
    UnsplitBetweenRanks(),
    WorkerLostRank(),
    UnequalBatches(),
    WorkerLeak(),
    WorkersOnTheGpu(),
    PicklingAfterARead(),
    WorkerAffinity(),
)
