"""A calibration is a short run on small batches, which the cost model is fitted to."""

from dataclasses import dataclass, field

from loadertune.results.settings import Settings
from loadertune.results.trial import Failure
from loadertune.results.workload import BatchShape


@dataclass(frozen=True)
class Fetch:
    """The cost of making one batch, usually a small one, as timed in the process that made it.

    This is a diagnostic, whose fields are not promised to programs.
    """

    samples: int
    seconds: float
    cpu_seconds: float = 0.0
    core_wait_seconds: float = 0.0  # The time spent ready to run but without a core. Only Linux reports it.
    send_seconds: float = 0.0  # The worker's CPU time between the previous fetch and this one.
    receive_seconds: float = 0.0  # The training process's CPU time to receive the batch and read it.
    bytes_read: int = 0
    system_seconds: float = 0.0  # The part of the CPU time that the kernel took, as for page faults.


@dataclass(frozen=True)
class Start:
    """The cost of starting and stopping one DataLoader worker.

    This is a diagnostic, whose fields are not promised to programs.
    """

    settings: Settings
    server_seconds: float = 0.0  # The time to launch a forkserver, which a run does once.
    blocked_seconds: float = 0.0  # The time in which the training process could not start the next worker.
    ready_seconds: float = 0.0  # The further time until the worker could fetch a batch.
    cpu_seconds: float = 0.0  # The CPU time that the worker had used when it was ready.
    pickling_seconds: float = 0.0
    shutdown_seconds: float = 0.0
    stalled: bool = False  # True if torch's wait for the worker to exit timed out.
    private_bytes: int = 0  # The memory that the worker shared with no other process, just before it stopped.


@dataclass(frozen=True)
class Calibration:
    """The timings of a short run without a training step, from which other runs are predicted.

    This is a diagnostic, whose fields are not promised to programs.
    """

    settings: Settings
    # The first batch. It includes a stream's warm-up, and whatever is opened on first use.
    first: Fetch | None = None
    fetches: tuple[Fetch, ...] = ()
    rereads: tuple[Fetch, ...] = ()  # The same samples, read again in the same process.
    elsewhere: tuple[Fetch, ...] = ()  # Batches from later parts of an epoch that is not shuffled.
    start: Start | None = None
    warm: bool = False  # True if another process had read these samples already.
    batches: int = 0  # The number of the epoch's batches that the samples came from.
    batch: BatchShape = field(default_factory=BatchShape)  # This is scaled up to the full batch size.
    shards: int | None = None  # The number of a stream's shards. Workers beyond that number get no data.
    failure: Failure | None = None
    wall_seconds: float = 0.0

    @property
    def ok(self) -> bool:
        """True if the calibration did not fail, and timed at least one batch besides `first`."""
        return self.failure is None and bool(self.fetches)
