"""The figures with which the cost model predicts a run, and which a remedy may change.

They are fitted to measurements. All times are in seconds.
"""

from dataclasses import dataclass, replace

LARGE_BATCH = 1 << 20  # Past this many bytes, the size of a batch adds to its cost.
# This is the time to fault in new pages. It is the most that was seen on a virtual machine, so a saving
# that is predicted from it is a hopeful one.
FRESH_SECONDS_A_BYTE = 1.2e-9


@dataclass(frozen=True)
class Line:
    """A cost that grows linearly with the batch size: a fixed part, plus a part for each sample."""

    fixed: float = 0.0
    per_sample: float = 0.0

    def at(self, samples: int) -> float:
        """Returns the cost of a batch with this many samples."""
        return self.fixed + self.per_sample * samples


@dataclass(frozen=True)
class BatchCost:
    """The cost of making one full batch, in a process that loads alone."""

    seconds: float
    cpu: float  # This is more than `seconds` where a library runs threads.
    core_wait: float = 0.0  # The time spent waiting for a free core.
    system: float = 0.0  # The part of `cpu` that the kernel takes.

    @property
    def storage_wait(self) -> float:
        """The part of the batch's time that went neither to computing nor to waiting for a core."""
        return max(0.0, self.seconds - self.cpu - self.core_wait)

    def less_cpu(self, seconds: float, most: float) -> "BatchCost":
        """Returns this cost with `seconds` of computing saved, but at most the fraction `most` of it."""
        computing_seconds = min(self.cpu, self.seconds)
        saved = min(seconds, most * computing_seconds)
        return replace(self, seconds=self.seconds - saved, cpu=self.cpu - saved)


@dataclass(frozen=True)
class Costs:
    """The costs of one batch, from reading its samples to receiving it."""

    cold: BatchCost  # The cost when its samples are read for the first time.
    warm: BatchCost  # The cost when its samples have been read before, and something has kept them.
    send: float = 0.0  # The worker's side of the hand-over.
    receive: float = 0.0  # The training process's side of the hand-over.
    warm_up: float = 0.0  # The time before a process's first sample. A stream pays it in every epoch.
    pause: float = 0.0  # The time that a rare slow batch takes beyond the usual. `cold` includes its share.
    pause_every: float = 0.0  # The number of batches from one pause to the next.

    def less_cpu(self, seconds: float, most: float) -> "Costs":
        """Returns the costs with `seconds` saved on each batch, up to the share `most` of its CPU time."""
        return replace(self, cold=self.cold.less_cpu(seconds, most), warm=self.warm.less_cpu(seconds, most))


@dataclass(frozen=True)
class StartCost:
    """The cost of starting and stopping workers with one start method."""

    once: float = 0.0  # The time that is paid once in a run, such as for the forkserver.
    serial: float = 0.0  # The time for which each worker's start holds up the next one's.
    parallel: float = 0.0  # The time that all workers then take side by side, if each has a core.
    parallel_cpu: float = 0.0  # The CPU time that one worker uses meanwhile.
    exit: float = 0.0  # The CPU time that one worker takes to exit.
    stall: float = 0.0  # The time that the loader waits for each worker in turn, if their exits hang.

    def start_seconds(self, workers: int, cores: float) -> float:
        """Returns the time to start this many workers on this many cores."""
        one_after_another = self.serial * workers
        side_by_side = max(self.parallel, self.parallel_cpu * workers / cores)
        return one_after_another + side_by_side

    def shutdown_seconds(self, workers: int, cores: float) -> float:
        """Returns the time to stop this many workers on this many cores."""
        stalled = self.stall * workers
        if stalled:
            return stalled
        return self.exit * max(1.0, workers / cores)


FORK_START = StartCost(serial=0.005, exit=0.005)  # This is a hopeful guess, until a fork has been timed.


@dataclass(frozen=True)
class Sharing:
    """What remedies change about the memory and the open files of a loader."""

    copied_tensors: int = 0  # This many of a batch's tensors do not go through shared memory.
    shares_imports: bool = False  # True if workers share their imports, though the context is not fork.
    kept_bytes: int = 0  # Private memory that is freed, but not given back to the system.
    pooled_bytes: int = 0  # Shared memory that the queued batches use in place of their own.
    reserved_bytes: int = 0  # This rank's share of the memory that a cache holds for the whole run.
    descriptors: int = 0  # Further open files in the training process.
