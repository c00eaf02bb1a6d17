"""A trial is one timed run of a DataLoader. Estimates are derived from these raw figures."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from loadertune.results.settings import Settings
from loadertune.results.workload import BatchShape

# This says why a trial ran. Only older files hold "probe".
Purpose = Literal["probe", "search", "confirm", "race", "if-fixed"]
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

JOIN_TIMEOUT = 5.0  # torch waits this many seconds for each worker to exit.


@dataclass(frozen=True)
class Failure:
    """Why a trial or another request to a trial process did not finish."""

    code: FailureCode
    message: str
    traceback: str = ""
    attribute: str | None = None  # The attribute of the dataset that caused it, if that is known.
    on_lock: bool = False  # True for a hang in which the workers were waiting for a lock.

    @property
    def is_unexplained_hang(self) -> bool:
        """True for a hang with no known cause: no batch came, and no worker was seen waiting for a lock."""
        return self.code == "hang" and not self.on_lock

    def as_message(self, when: str) -> str:
        """Return the failure as an error message that begins with `when`, such as "While building X"."""
        text = f"{when}, {self.message}."
        if self.traceback:
            text += f" Its last output:\n{self.traceback}"
        return text


@dataclass(frozen=True)
class Epoch:
    """The timing of one pass over a loader, whole or cut short. Times are seconds since it began.

    This is a diagnostic, whose fields are not promised to programs.
    """

    start: float  # The time at which `iter(loader)` returned.
    first_batch: float
    # Pairs of batches done and seconds, taken at the ends of whole waves. A wave is one batch from each
    # worker.
    marks: tuple[tuple[int, float], ...]
    batches: int
    seconds: float  # The time at which the last batch had been used.
    # The further time to stop the workers. Persistent ones take it only in a trial's last epoch.
    shutdown: float
    complete: bool
    replayed: bool = False  # True if its samples had been read before, so that a cache may have held them.


@dataclass(frozen=True)
class Usage:
    """The memory and CPU time of the training process (the host) and its workers during a trial.

    They are read at an epoch's last batch, with the clock stopped. The CPU times are for `batches` batches,
    which took `seconds`. This is a diagnostic, whose fields are not promised to programs.
    """

    host_bytes: int
    worker_bytes: int
    host_cpu_seconds: float
    worker_cpu_seconds: float
    batches: int
    seconds: float
    private_bytes: int = 0  # The memory that one worker shares with no other process.
    samples_read: int = 0  # The samples that one worker had read when `private_bytes` was measured.


@dataclass(frozen=True)
class RankTiming:
    """The timing of one rank of a distributed trial, in the trial's last epoch.

    This is a diagnostic, whose fields are not promised to programs.
    """

    batches: int
    complete: bool
    seconds: float
    waited_seconds: float  # The part of `seconds` that it spent waiting for the other ranks.

    def loading_seconds(self, step_seconds: float) -> float:
        """Return this rank's time to load one batch, without the step and the wait for other ranks."""
        busy_seconds = self.seconds - self.waited_seconds
        seconds_per_batch = busy_seconds / max(1, self.batches)
        return max(0.0, seconds_per_batch - step_seconds)

    @property
    def waiting_share(self) -> float:
        """The share of its time that this rank spent waiting for the other ranks."""
        return self.waited_seconds / max(self.seconds, 1e-9)


@dataclass(frozen=True)
class Trial:
    """The raw timings of one run of a DataLoader with these settings, or the reason why it failed.

    With several ranks, the timings are those of the rank that the others waited for.
    """

    settings: Settings
    purpose: Purpose = "search"
    epochs: tuple[Epoch, ...] = ()
    setup_seconds: float = 0.0  # The time to run the snippet's own lines and to build the loader.
    usage: Usage | None = None
    batch: BatchShape = field(default_factory=BatchShape)
    pickling_seconds: float = 0.0  # The time spent pickling the dataset for workers, in the first start.
    stalled_workers: int = 0  # The workers for whose exit torch's wait timed out, in one shutdown.
    pruned: bool = False  # True if the trial was stopped early, because it could not win.
    failure: Failure | None = None
    wall_seconds: float = 0.0
    paces: tuple[RankTiming, ...] = ()  # Each rank's timing, if there are several ranks.
    # The time for which starting each further worker held the training process up.
    blocked_seconds: float = 0.0
    # The part of each step that was skipped, because the workers would only have idled.
    skipped_step_seconds: float = 0.0
    reused_workers: bool = False  # True if an earlier trial started the workers, so this one timed no start.
    # True if the workers were kept for later trials, so this one timed no shutdown.
    kept_workers: bool = False
    real_steps: bool = False  # True if the trial fed a script's own training loop.
    # The remaining fields are filled in only if `real_steps` is True.
    # The mean time from handing a batch over until the script asked for the next.
    real_step_seconds: float = 0.0
    # The time of steps in which torch compiled, which the other times leave out.
    compile_seconds: float = 0.0
    # The seconds of the script's own work after each epoch, which are left out too.
    epoch_ends: tuple[float, ...] = ()

    @property
    def ok(self) -> bool:
        """True if the trial did not fail, and timed at least one epoch."""
        return self.failure is None and bool(self.epochs)


def rank_timings_of(trials: Iterable[Trial], settings: Settings) -> tuple[RankTiming, ...]:
    """Return each rank's timing from the longest distributed trial of these settings, or () if none ran."""
    timings = [trial.paces for trial in trials if trial.settings == settings and trial.paces]
    return max(timings, key=lambda by_rank: by_rank[0].seconds, default=())
