"""A trial is one timed run of a DataLoader. Estimates are derived from these raw figures."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from loadertune.results.settings import Settings
from loadertune.results.workload import BatchShape

Purpose = Literal["probe", "search", "confirm", "race", "if-fixed"]  # only older files hold probes
FailureCode = Literal[
    "error",
    "not-picklable",
    "worker-died",
    "crash",
    "hang",
    "out-of-memory",
    "shared-memory-limit",
    "descriptor-limit",
    "out-of-time",
    "device-busy",
]

JOIN_TIMEOUT = 5.0  # how long torch waits for each worker to exit


@dataclass(frozen=True)
class Failure:
    code: FailureCode
    message: str
    traceback: str = ""
    attribute: str | None = None  # the part of the dataset to blame
    on_lock: bool = False  # of a hang: the workers were waiting for one

    @property
    def is_silence(self) -> bool:
        """No batch came, and nothing showed why."""
        return self.code == "hang" and not self.on_lock

    def told(self, when: str) -> str:
        return f"{when}, {self.message}." + (f" Its last output:\n{self.traceback}" if self.traceback else "")


@dataclass(frozen=True)
class Epoch:
    """One pass, whole or cut short. Times are seconds since it began.

    This is a diagnostic, whose fields are not promised to programs.
    """

    start: float  # until iter(loader) returned
    first_batch: float
    marks: tuple[tuple[int, float], ...]  # (batches done, seconds) at the ends of whole waves
    batches: int
    seconds: float  # until the last batch had been used
    shutdown: float  # after that; persistent workers pay it in the trial's last epoch only
    complete: bool
    replayed: bool = False  # its samples had been read before, so a cache may have held them


@dataclass(frozen=True)
class Usage:
    """Read at an epoch's last batch, off the clock. CPU time covers `batches` batches and `seconds`.

    This is a diagnostic, whose fields are not promised to programs.
    """

    host_bytes: int
    worker_bytes: int
    host_cpu_seconds: float
    worker_cpu_seconds: float
    batches: int
    seconds: float
    private_bytes: int = 0  # that one worker shares with no other process
    samples_read: int = 0  # by one worker, when that was measured


@dataclass(frozen=True)
class RankTiming:
    """One rank's part in a trial's last epoch.

    This is a diagnostic, whose fields are not promised to programs.
    """

    batches: int
    complete: bool
    seconds: float
    waited_seconds: float  # for the other ranks

    def loading_seconds(self, step_seconds: float) -> float:
        """For one batch."""
        return max(0.0, (self.seconds - self.waited_seconds) / max(1, self.batches) - step_seconds)

    @property
    def waiting_share(self) -> float:
        return self.waited_seconds / max(self.seconds, 1e-9)


@dataclass(frozen=True)
class Trial:
    """With several ranks, the timings are those of the rank that the others waited for."""

    settings: Settings
    purpose: Purpose = "search"
    epochs: tuple[Epoch, ...] = ()
    setup_seconds: float = 0.0  # the snippet's own lines and building the loader
    usage: Usage | None = None
    batch: BatchShape = field(default_factory=BatchShape)
    pickling_seconds: float = 0.0  # spent pickling the dataset for workers, in the first start
    stalled_workers: int = 0  # whose exit torch waited out in vain, in one shutdown
    pruned: bool = False
    failure: Failure | None = None
    wall_seconds: float = 0.0
    paces: tuple[RankTiming, ...] = ()  # by rank, if there are several
    blocked_seconds: float = 0.0  # that starting each further worker held the training process up
    skipped_step_seconds: float = 0.0  # of each training step, where the workers would only have idled
    reused_workers: bool = False  # an earlier trial started them, so this one timed no start
    kept_workers: bool = False  # for later trials, so this one timed no shutdown
    real_steps: bool = False  # it fed a script's own loop
    # The rest is known only if it did:
    real_step_seconds: float = 0.0  # from handing a batch over until the script wanted the next, on average
    compile_seconds: float = 0.0  # of steps in which torch compiled, which are off the clock
    epoch_ends: tuple[float, ...] = ()  # the script's own work at the end of each epoch, also off the clock

    @property
    def ok(self) -> bool:
        return self.failure is None and bool(self.epochs)


def rank_timings_of(trials: Iterable[Trial], settings: Settings) -> tuple[RankTiming, ...]:
    """From the longest look at these settings."""
    own = (trial.paces for trial in trials if trial.settings == settings and trial.paces)
    return max(own, key=lambda paces: paces[0].seconds, default=())
