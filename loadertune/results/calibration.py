"""A calibration is a short run on small batches, which the cost model is fitted to."""

from dataclasses import dataclass, field

from loadertune.results.settings import Settings
from loadertune.results.trial import Failure
from loadertune.results.workload import BatchShape


@dataclass(frozen=True)
class Fetch:
    """One batch, usually a small one, timed where it was made.

    This is a diagnostic, whose fields are not promised to programs.
    """

    samples: int
    seconds: float
    cpu_seconds: float = 0.0
    core_wait_seconds: float = 0.0  # runnable, but off the cores; only Linux tells
    send_seconds: float = 0.0  # the worker's CPU between the fetch before and this one
    receive_seconds: float = 0.0  # the training process's CPU, to take the batch and read it
    bytes_read: int = 0
    system_seconds: float = 0.0  # the part of the CPU time that the kernel took, as for page faults


@dataclass(frozen=True)
class Start:
    """Starting and stopping one worker.

    This is a diagnostic, whose fields are not promised to programs.
    """

    settings: Settings
    server_seconds: float = 0.0  # launching a forkserver, which a run does once
    blocked_seconds: float = 0.0  # the training process could not start the next worker meanwhile
    ready_seconds: float = 0.0  # after that, until the worker could fetch
    cpu_seconds: float = 0.0  # that the worker had used by then
    pickling_seconds: float = 0.0
    shutdown_seconds: float = 0.0
    stalled: bool = False  # torch waited for its exit in vain
    private_bytes: int = 0  # that the worker shared with no other process, just before it was stopped


@dataclass(frozen=True)
class Calibration:
    """A short run with no training step.

    This is a diagnostic, whose fields are not promised to programs.
    """

    settings: Settings
    first: Fetch | None = None  # holds a stream's warm-up, or whatever is opened on first use
    fetches: tuple[Fetch, ...] = ()
    rereads: tuple[Fetch, ...] = ()  # the same samples again, in the same process
    elsewhere: tuple[Fetch, ...] = ()  # from later parts of an epoch that is not shuffled
    start: Start | None = None
    warm: bool = False  # another process had read these samples already
    batches: int = 0  # of the epoch, that its samples came from
    batch: BatchShape = field(default_factory=BatchShape)  # scaled up to the full batch size
    shards: int | None = None  # of a stream: further workers get nothing
    failure: Failure | None = None
    wall_seconds: float = 0.0

    @property
    def ok(self) -> bool:
        return self.failure is None and bool(self.fetches)
